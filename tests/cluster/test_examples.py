"""Every manifest in examples/.

The JobSet and LeaderWorkerSet controllers are not in the test cluster. Their resources get a bare
definition, and the functions here make the Jobs and pods that they would, with the labels that they set.
"""

import copy
import json
import re

import pytest
from kubectl import EXAMPLE_IMAGE, IMAGE, KUBECONFIG, REPO, run, system, until
from manifests import INDEX, agent_of, name_of

EXAMPLES = sorted((REPO / "examples").glob("**/*.yaml"))
FOREIGN = {"JobSet": "jobset.x-k8s.io/v1alpha2", "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1"}
DRA = "resource.k8s.io/v1"
# What the scheduler misses in a cluster without the hardware.
LACKING = {"gpus.yaml": "nvidia.com/gpu", "gpus-dra.yaml": "gpu.nvidia.com", "gpus-rdma.yaml": "rdma/hca"}


@pytest.fixture(scope="module")
def stand_ins():
    """The kinds whose controllers this cluster lacks."""
    made = {}
    for kind, api_version in FOREIGN.items():
        (api_group, version), plural = api_version.split("/"), f"{kind.lower()}s"
        name = f"{plural}.{api_group}"
        if run("kubectl", "get", "crd", name, "--ignore-not-found"):
            continue
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": api_group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        system.apply({**head, "metadata": {"name": name}, "spec": spec})
        made[kind] = name
        until(name, lambda name=name: system.get(name))
    yield made
    for name in made.values():
        run("kubectl", "delete", "crd", name)


def jobs_of(jobset):
    for job in jobset["spec"]["replicatedJobs"]:
        for replica in range(job["replicas"]):
            spec = copy.deepcopy(job["template"]["spec"]) | {"completionMode": "Indexed"}
            spec["template"]["metadata"]["labels"] |= {
                "jobset.sigs.k8s.io/jobset-name": name_of(jobset),
                "jobset.sigs.k8s.io/replicatedjob-name": job["name"],
                "jobset.sigs.k8s.io/job-index": str(replica),
            }
            name = f"{name_of(jobset)}-{job['name']}-{replica}"
            yield {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def pods_of(lws):
    shape = lws["spec"]["leaderWorkerTemplate"]
    for replica in range(lws["spec"]["replicas"]):
        for worker in range(shape["size"]):
            pod = copy.deepcopy(shape["workerTemplate"]) | {"apiVersion": "v1", "kind": "Pod"}
            pod["metadata"]["name"] = f"{name_of(lws)}-{replica}" + (f"-{worker}" if worker else "")
            pod["metadata"]["labels"] |= {
                "leaderworkerset.sigs.k8s.io/group-index": str(replica),
                "leaderworkerset.sigs.k8s.io/worker-index": str(worker),
                "apps.kubernetes.io/pod-index": str(worker or replica),
            }
            yield pod


def check_gpu_pods(ns, group, lacking):
    until("both pods", lambda: len(ns.pods(group)) == 2)
    for pod in ns.pods(group):
        (main,), agent = pod["spec"]["containers"], agent_of(pod)
        assert "/dev/shm" in [mount["mountPath"] for mount in main["volumeMounts"]]
        assert {"name": "PET_NPROC_PER_NODE", "value": "8"} in main["env"]
        assert agent["resources"] == {"requests": {"cpu": "10m", "memory": "32Mi"}}
        assert agent["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    if not KUBECONFIG:
        why = rf"waiting for ranks 0-15: pod {group}-\S+ is unschedulable: .*{re.escape(lacking)}"
        assert ns.says("Ready", why, group)["reason"] == "Unschedulable"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_example_runs(path, namespaces, stand_ins):
    text = path.read_text().replace(EXAMPLE_IMAGE, IMAGE)
    if DRA in text and DRA not in run("kubectl", "api-versions").split():
        pytest.skip(f"this cluster does not serve {DRA}")
    ns = namespaces("privileged" if "IPC_LOCK" in text else "restricted")
    applied = json.loads(ns("apply", "-o", "json", "-f", "-", text=text))
    objects = {item["kind"]: item for item in applied.get("items", [applied])}
    group = name_of(objects["CommunicatorGroup"])
    for kind, expand in [("JobSet", jobs_of), ("LeaderWorkerSet", pods_of)]:
        if kind in objects and kind in stand_ins:
            ns.apply(*expand(objects[kind]))

    if path.name in LACKING:
        check_gpu_pods(ns, group, LACKING[path.name])
    elif IMAGE not in text:
        # It needs the user's image, so it gets as far as pods with their agents.
        assert until("its pods", lambda: ns.pods(group))[0]["spec"]["initContainers"]
    elif "LeaderWorkerSet" in objects:
        ns.reaches(group, phase="Ready", readyRanks=4)
        assert [ns.status(f"{group}-{replica}")["readyRanks"] for replica in range(2)] == [2, 2]
        if "LeaderWorkerSet" in stand_ins:
            ns("delete", "pods", "-l", "leaderworkerset.sigs.k8s.io/group-index=1")
            ns.reaches(group, phase="Ready", readyRanks=2)
            assert [name_of(item) for item in ns.get("cg")["items"]] == [group, f"{group}-0"]
    else:
        assert ns.reaches(group, phase="Ready" if "StatefulSet" in objects else "Succeeded")["epoch"] == 1
    if "JobSet" in objects:
        assert [pod["metadata"]["annotations"][INDEX] for pod in sorted(ns.pods(group), key=name_of)] == ["0", "1", "2"]
