//! Ends an epoch. The coordinator picks the first cause; without one, agents tell each other.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crossdock_core::blame::{WaitsFor, late_ranks};
use crossdock_core::{Epoch, Error, ErrorKind, Rank, Ranks};
use crossdock_proto::v1::{Nothing, errand};
use futures::future::join_all;
use tokio::time::{Instant, timeout};

use crate::agent::Agent;
use crate::state::{Entered, State};
use crate::{peers, status};

const COORDINATOR_PATIENCE: Duration = Duration::from_millis(500);
const SURVEY_PATIENCE: Duration = Duration::from_millis(300);
const GOSSIP_PATIENCE: Duration = Duration::from_millis(50);

/// Follows who waits for whom from `awaited`, and returns the ranks at the ends of those chains.
pub(crate) async fn find_late(agent: &Agent, entered: &Entered, awaited: &[Rank]) -> Vec<Rank> {
    let (deadline, mut asked, mut waits) =
        (Instant::now() + SURVEY_PATIENCE, BTreeSet::new(), WaitsFor::new());
    loop {
        let late = late_ranks(awaited, &waits);
        let pods: Vec<u32> =
            late.iter().map(|&rank| entered.spec.pod_of(rank)).filter(|&pod| asked.insert(pod)).collect();
        if pods.is_empty() {
            return late;
        }
        waits.extend(status::waits_for(&status::survey(agent, entered, pods, deadline).await));
    }
}

/// Proposes `cause` as the end of `epoch`.
pub(crate) async fn propose(agent: Arc<Agent>, epoch: Epoch, mut cause: Error) {
    let Some(entered) = agent.read(|state| state.live(epoch)) else { return };
    cause.ranks.retain(|rank| rank.0 < entered.spec.size);
    if cause.kind == ErrorKind::Timeout {
        let late = find_late(&agent, &entered, &cause.ranks).await;
        if let Some(start) = cause.message.strip_suffix(&Ranks(&cause.ranks).to_string()) {
            cause.message = format!("{start}{}", Ranks(&late));
        }
        cause.ranks = late;
    }
    if !agent.write(|state| record(state, epoch, &cause)) {
        return;
    }
    settle(agent, entered, cause).await;
}

/// Returns whether `cause` is this agent's first for the epoch.
pub(crate) fn record(state: &mut State, epoch: Epoch, cause: &Error) -> bool {
    let first = state.live(epoch).is_some() && state.proposed.is_none();
    if first {
        state.proposed = Some(cause.clone());
    }
    first
}

/// Gives the coordinator a moment to rule on a recorded cause, and otherwise lets it stand.
pub(crate) async fn settle(agent: Arc<Agent>, entered: Arc<Entered>, cause: Error) {
    let over = |state: &State| state.live(entered.epoch).is_none();
    agent
        .within(COORDINATOR_PATIENCE, |state| (over(state) || !state.coordinator.connected).then_some(()))
        .await;
    if agent.read(over) {
        return;
    }
    // Peers hear first, so that they do not take this pod's closing links for the cause.
    let _ =
        timeout(GOSSIP_PATIENCE, tokio::spawn(gossip(agent.clone(), entered.clone(), cause.clone()))).await;
    agent.write(|state| state.live(entered.epoch).map(|_| state.end(cause)));
}

/// Logs the group's status, unless another agent will: if all did, each would survey all the others. The task
/// falls to the first pod that answers, and those at fault come last, since their logs may soon be deleted.
pub(crate) async fn report(agent: Arc<Agent>, entered: Arc<Entered>, cause: Error) {
    let at_fault: BTreeSet<u32> = cause.ranks.iter().map(|&rank| entered.spec.pod_of(rank)).collect();
    // Only the pod that proposed a cause with no ranks knows that it was a failure.
    if !at_fault.is_empty() {
        let sound = (0..entered.spec.pods()).filter(|pod| !at_fault.contains(pod));
        for pod in sound.chain(at_fault.iter().copied()).take_while(|&pod| pod != entered.pod) {
            let ping = peers::call(&agent, &entered, pod, errand::Body::Ping(Nothing {}));
            if let Ok(Ok(_)) = timeout(SURVEY_PATIENCE, ping).await {
                return;
            }
        }
    }
    let status = status::of_group(&agent).await;
    tracing::warn!(group = status.group, epoch = entered.epoch.0, "{}", status::render(&status));
}

/// Tells the pods 1, 2, 4, ... places on. Each does the same, so all hear within a few hops.
pub(crate) async fn gossip(agent: Arc<Agent>, entered: Arc<Entered>, cause: Error) {
    let pods = entered.spec.pods();
    let targets = (0..32)
        .map(|power| 1 << power)
        .take_while(|&step| step < pods)
        .map(|step| (entered.pod + step) % pods);
    join_all(targets.map(|pod| peers::call(&agent, &entered, pod, errand::Body::Failed((&cause).into()))))
        .await;
}
