//! Decides who an agent is. It is believed in nothing: the API server says which pod its token is
//! bound to, and that pod's own labels say which group and index are its.

use std::sync::Arc;
use std::time::Duration;

use crossdock_coordinator::{Admission, Group, Seat};
use crossdock_crds::names::GROUP_LABEL;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::Api;
use kube::api::PostParams;
use tokio::sync::Semaphore;
use tonic::Status;

use crate::config::AUDIENCE;
use crate::error::within;
use crate::members::Members;
use crate::{Context, Error};

const MAX_TOKEN: usize = 8 * 1024;
/// Keeps thousands of agents, or a flood of bad tokens, from becoming as many calls at once.
const CONCURRENT_REVIEWS: usize = 64;
/// How long an agent waits for its group's worker to catch up with the cache.
const PATIENCE: Duration = Duration::from_secs(2);

/// What a group's worker last decided.
#[derive(Default)]
pub enum Door {
    #[default]
    Unattended,
    Shut(String),
    Open(Group, Arc<Members>),
}

pub struct TokenAdmission {
    context: Arc<Context>,
    reviews: Semaphore,
}

#[derive(Debug, PartialEq, Eq)]
struct BoundPod {
    namespace: String,
    name: String,
    uid: String,
}

impl TokenAdmission {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, reviews: Semaphore::new(CONCURRENT_REVIEWS) }
    }

    async fn review(&self, token: &str) -> Result<BoundPod, Status> {
        if token.is_empty() || token.len() > MAX_TOKEN {
            return Err(Status::unauthenticated("the token is empty or over 8 KiB"));
        }
        let spec = TokenReviewSpec { token: Some(token.into()), audiences: Some(vec![AUDIENCE.into()]) };
        let (api, review) =
            (Api::all(self.context.client.clone()), TokenReview { spec, ..TokenReview::default() });
        let reviewed = within(20, async {
            let _turn = self.reviews.acquire().await;
            api.create(&PostParams::default(), &review).await.map_err(Error::api("review the token"))
        });
        let reviewed = reviewed.await.map_err(|error| Status::unavailable(error.to_string()))?;
        bound_pod(reviewed.status.unwrap_or_default()).map_err(Status::unauthenticated)
    }

    async fn seat(&self, token: &str) -> Result<Seat, Status> {
        let BoundPod { namespace, name, uid } = self.review(token).await?;
        let cache = &self.context.cache;
        let pod = cache.pod(&namespace, &name).filter(|pod| pod.uid == uid).ok_or_else(|| {
            Status::permission_denied(format!(
                "pod {name} has no label {GROUP_LABEL}, or its namespace is not watched"
            ))
        })?;
        let slot = cache.slot(&namespace, &pod.group).ok_or_else(|| {
            Status::not_found(format!("there is no CommunicatorGroup {} in namespace {namespace}", pod.group))
        })?;
        let decide = |door: &Door| match door {
            Door::Unattended => None,
            Door::Shut(why) => Some(Err(Status::failed_precondition(why))),
            Door::Open(group, members) => members.seats.get(&uid).map(|seat| match seat {
                Ok(index) => Ok(Seat { group: group.clone(), pod: *index, holder: uid.clone() }),
                Err(why) => Err(Status::permission_denied(why)),
            }),
        };
        let mut door = slot.door.subscribe();
        let decided = tokio::time::timeout(PATIENCE, door.wait_for(|door| decide(door).is_some())).await;
        let decision = decided.ok().and_then(Result::ok).and_then(|door| decide(&door));
        decision.unwrap_or_else(|| Err(Status::unavailable("the operator has not placed this pod yet")))
    }
}

#[tonic::async_trait]
impl Admission for TokenAdmission {
    async fn admit(&self, token: &str) -> Result<Seat, Status> {
        let seat = self.seat(token).await;
        let result = if seat.is_ok() { "admitted" } else { "refused" };
        self.context.metrics.admissions.with_label_values(&[result]).inc();
        seat.inspect_err(|refusal| tracing::debug!(cause = refusal.message(), "refused an agent"))
    }
}

fn bound_pod(review: TokenReviewStatus) -> Result<BoundPod, String> {
    // An authenticator that knows nothing of audiences accepts the token and lists none.
    let is_for_us = review.audiences.iter().flatten().any(|audience| audience == AUDIENCE);
    if review.authenticated != Some(true) || !is_for_us {
        return Err(format!("the token is not valid for the audience {AUDIENCE}"));
    }
    let user = review.user.unwrap_or_default();
    let extra =
        |key| user.extra.as_ref()?.get(&format!("authentication.kubernetes.io/{key}"))?.first().cloned();
    let account = user.username.as_deref().and_then(|name| name.strip_prefix("system:serviceaccount:"));
    match (account.and_then(|account| account.split_once(':')), extra("pod-name"), extra("pod-uid")) {
        (Some((namespace, _)), Some(name), Some(uid)) => {
            Ok(BoundPod { namespace: namespace.into(), name, uid })
        }
        _ => Err("the token is not bound to a pod".into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn reviewed(changes: Value) -> Result<BoundPod, String> {
        let extra = json!({"authentication.kubernetes.io/pod-name": ["p"], "authentication.kubernetes.io/pod-uid": ["u"]});
        let user = json!({"username": "system:serviceaccount:team:default", "extra": extra});
        let mut review = json!({"authenticated": true, "audiences": [AUDIENCE], "user": user});
        json_patch::merge(&mut review, &changes);
        bound_pod(serde_json::from_value(review).unwrap())
    }

    #[test]
    fn only_a_pods_token_for_our_audience_names_a_pod() {
        assert_eq!(
            reviewed(json!({})),
            Ok(BoundPod { namespace: "team".into(), name: "p".into(), uid: "u".into() })
        );
        for changes in
            [json!({"authenticated": false}), json!({"audiences": null}), json!({"audiences": ["api"]})]
        {
            assert!(reviewed(changes).unwrap_err().contains("not valid for the audience"));
        }
        for changes in [json!({"user": {"extra": null}}), json!({"user": {"username": "team:default"}})] {
            assert_eq!(reviewed(changes).unwrap_err(), "the token is not bound to a pod");
        }
    }
}
