"""For the benchmark: speaks for the agent of every pod in a namespace, each with its own TLS connection
and its pod's real token. Runs inside the test cluster's network until it is ended."""

import asyncio
import base64
import http.client
import json
import os
import resource
import ssl
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from kubectl import RELEASE, REPO, SYSTEM, Namespace, Object, system

HEARTBEAT_SECONDS = 20


def tokens(ns: Namespace, pods: list[Object]) -> list[str]:
    """Over one connection: starting kubectl for each would take minutes."""
    pki = Path(os.environ["KUBECONFIG"]).with_name("pki")
    context = ssl.create_default_context(cafile=pki / "ca.crt")
    context.load_cert_chain(pki / "admin.crt", pki / "admin.key")
    server = ns("config", "view", "-o", "jsonpath={.clusters[0].cluster.server}")
    api = http.client.HTTPSConnection(urlsplit(server).netloc, context=context)

    def token(pod: Object) -> str:
        bound = {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]}
        body = json.dumps({"spec": {"audiences": ["crossdock.dev/coordinator"], "boundObjectRef": bound}})
        path = f"/api/v1/namespaces/{ns.name}/serviceaccounts/default/token"
        api.request("POST", path, body, {"Content-Type": "application/json"})
        return json.load(api.getresponse())["status"]["token"]

    return [token(pod) for pod in pods]


async def attend(wire: Any, stub: Any, token: str, incarnation: int, starting: asyncio.Semaphore) -> None:
    versions = {"oldest_protocol": 1, "newest_protocol": 1, "oldest_shared_memory": 1, "newest_shared_memory": 1}
    async with starting:
        call = stub.Attend(metadata=[("authorization", f"Bearer {token}")])
        await call.write(wire.AgentMessage(versions=versions))
        ranks = (await call.read()).seat.spec.ranks_per_pod
    # The coordinator knocks at this address when the stream ends: a closed port on its own loopback.
    where = {"incarnation": incarnation, "address": "127.0.0.1:1"}
    await call.write(wire.AgentMessage(report={**where, "ranks": [{"joining": versions}] * ranks}))
    while not (view := (await call.read()).view).HasField("roster"):
        pass
    active = [{"standing": "STANDING_ACTIVE"}] * ranks
    await call.write(wire.AgentMessage(report={**where, "epoch": view.epoch, "ranks": active}))
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        await call.write(wire.AgentMessage())
        await call.read()


async def main(ns: Namespace) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.path.append(str(REPO / "proto"))
    wire, services = grpc.protos_and_services("crossdock/v1/coordinator.proto")
    name = f"{RELEASE}-coordinator"
    address = system.get("endpointslice", name)["endpoints"][0]["addresses"][0]
    trust = grpc.ssl_channel_credentials(base64.b64decode(system.get("secret", f"{RELEASE}-tls")["data"]["ca.crt"]))
    options = [
        ("grpc.ssl_target_name_override", f"{name}.{SYSTEM}.svc"),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
    ]
    starting, agents = asyncio.Semaphore(32), []
    for incarnation, token in enumerate(tokens(ns, ns.get("pods")["items"]), 1):
        stub = services.CoordinatorStub(grpc.aio.secure_channel(f"{address}:7464", trust, options))
        agents.append(attend(wire, stub, token, incarnation, starting))
    await asyncio.gather(*agents)


if __name__ == "__main__":
    asyncio.run(main(Namespace(sys.argv[1])))
