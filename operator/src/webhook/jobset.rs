//! Numbers a JobSet's pods across its replicated jobs. The jobs differ in size, and a pod's labels do
//! not tell the others' sizes, so the JobSet itself is read.

use crossdock_crds::names::{GROUP_LABEL, INDEX_ANNOTATION};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client};
use serde_json::Value;

use super::inject::items;
use crate::Error;
use crate::error::within;
use crate::pod::JOB_INDEX;

const SET_NAME: &str = "jobset.sigs.k8s.io/jobset-name";
const REPLICATED_JOB: &str = "jobset.sigs.k8s.io/replicatedjob-name";
const REPLICA: &str = "jobset.sigs.k8s.io/job-index";

/// `None` for a pod that is not a JobSet's, or that states its own index.
pub async fn index(client: &Client, namespace: &str, pod: &Value) -> Result<Option<u64>, String> {
    let metadata = &pod["metadata"];
    let name =
        metadata["labels"][SET_NAME].as_str().filter(|_| metadata["annotations"][INDEX_ANNOTATION].is_null());
    let Some(name) = name else { return Ok(None) };
    // Labels are validated only after this webhook, and this one goes into a URL.
    if !name.starts_with(char::is_alphanumeric)
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
    {
        return Err(format!("the label {SET_NAME} is not the name of a JobSet"));
    }
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("jobset.x-k8s.io", "v1alpha2", "JobSet"));
    let sets = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
    let set = within(5, async { sets.get(name).await.map_err(Error::api(format!("read JobSet {name}"))) });
    let set = set.await.map_err(|error| error.to_string())?;
    let unplaced = || format!("cannot number this pod within JobSet {name}; its jobs must be Indexed");
    position(&set.data, metadata).map(Some).ok_or_else(unplaced)
}

/// Counts, in the JobSet's order, only the pods that join the same group.
fn position(set: &Value, pod: &Value) -> Option<u64> {
    let jobs: Vec<&Value> = items(&set["spec"]["replicatedJobs"]).collect();
    let own = jobs.iter().position(|job| job["name"] == pod["labels"][REPLICATED_JOB])?;
    let group = |job: &Value| job["template"]["spec"]["template"]["metadata"]["labels"][GROUP_LABEL].clone();
    let pods = |job: &Value| {
        let spec = &job["template"]["spec"];
        spec["completions"].as_u64().or(spec["parallelism"].as_u64()).unwrap_or(1)
    };
    let number = |text: &Value| text.as_str()?.parse::<u64>().ok();
    let within_own = number(&pod["labels"][REPLICA])?.checked_mul(pods(jobs[own]))?;
    let mut earlier = jobs[..own].iter().filter(|job| group(job) == group(jobs[own]));
    earlier.try_fold(within_own.checked_add(number(&pod["annotations"][JOB_INDEX])?)?, |sum, job| {
        sum.checked_add(job["replicas"].as_u64().unwrap_or(1).checked_mul(pods(job))?)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pods_are_numbered_across_the_jobs_of_their_group() {
        let job = |name, replicas, completions, group: Option<&str>| {
            let pod = json!({"metadata": {"labels": {GROUP_LABEL: group}}});
            json!({"name": name, "replicas": replicas, "template": {"spec": {"completions": completions, "template": pod}}})
        };
        let jobs =
            [job("loader", 1, 5, None), job("leader", 1, 1, Some("g")), job("workers", 2, 3, Some("g"))];
        let set = json!({"spec": {"replicatedJobs": jobs}});
        let at = |job, replica, index: Option<&str>| {
            position(
                &set,
                &json!({"labels": {REPLICATED_JOB: job, REPLICA: replica}, "annotations": {JOB_INDEX: index}}),
            )
        };
        assert_eq!(at("leader", "0", Some("0")), Some(0));
        assert_eq!(at("workers", "0", Some("0")), Some(1));
        assert_eq!(at("workers", "1", Some("2")), Some(6));
        assert_eq!([at("workers", "1", None), at("other", "0", Some("0"))], [None, None]);
    }
}
