//! What the group's ranks are doing. It is read from their ledgers, so it works while they hang.

mod render;

use std::collections::BTreeMap;
use std::time::Duration;

use crossdock_core::blame::{WaitsFor, late_ranks};
use crossdock_core::coordinator::Standing;
use crossdock_core::units::Bytes;
use crossdock_core::{Departure, ErrorKind, Op, Rank};
use crossdock_memory::ledger::{self, Call, Lane, Ledger, RECENT, state};
use crossdock_proto::v1::{self, errand};
use futures::StreamExt;
pub use render::render;
use tokio::time::{Instant, timeout_at};

use crate::agent::Agent;
use crate::metrics::Totals;
use crate::state::{Entered, Slot, State};
use crate::{coordinator, peers};

/// A sleeping call wakes every 50 ms; one that has not for this long is not running.
const STALE_NANOS: u64 = 400_000_000;
const SURVEYS_AT_ONCE: usize = 256;

fn call_status(lane: &Lane, call: &Call, now: u64) -> v1::CallStatus {
    let (started, mut waiting_for) = (call.started.get(), Vec::new());
    let (state, until) = match call.state.get() {
        state::RUNNING => {
            waiting_for = if lane.beat.get() >= started { lane.awaited() } else { Vec::new() };
            let fresh = now.saturating_sub(lane.beat.get()) < STALE_NANOS;
            (
                if waiting_for.is_empty() {
                    "running"
                } else if fresh {
                    "waiting"
                } else {
                    "stopped"
                },
                now,
            )
        }
        state::COMPLETED => ("completed", call.ended.get()),
        state::ENQUEUED => ("enqueued", call.ended.get()),
        failed => {
            (ErrorKind::from_code(failed.wrapping_sub(state::FAILED) as usize).label(), call.ended.get())
        }
    };
    v1::CallStatus {
        op: Op::ALL.get(call.op.get() as usize).map_or("unknown", |op| op.label()).into(),
        communicator: call.communicator.get(),
        sequence: call.sequence.get(),
        seconds: until.saturating_sub(started) as f64 / 1e9,
        state: state.into(),
        waiting_for: waiting_for.iter().map(|rank| rank.0).collect(),
    }
}

/// A rank's calls in flight, and the latest that have returned.
pub(crate) fn calls(ledger: &Ledger) -> (Vec<v1::CallStatus>, Vec<v1::CallStatus>) {
    let all = ledger
        .lanes()
        .iter()
        .flat_map(|lane| lane.calls.iter().map(move |call| (call.started.get(), lane, call)));
    let mut all: Vec<_> = all.filter(|(_, _, call)| call.state.get() != state::UNUSED).collect();
    all.sort_by_key(|(started, ..)| std::cmp::Reverse(*started));
    let (running, returned): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|(_, _, call)| call.state.get() == state::RUNNING);
    let now = ledger::now();
    let status = |(_, lane, call)| call_status(lane, call, now);
    (running.into_iter().map(status).collect(), returned.into_iter().take(RECENT).map(status).collect())
}

fn rank_status(agent: &Agent, rank: Rank, slot: &Slot, size: u32) -> v1::RankStatus {
    let state = match (slot.tenant.as_ref().and_then(|tenant| tenant.joining), slot.standing) {
        (Some(_), _) => "joining",
        (None, Standing::Outside) => "absent",
        (None, Standing::Active) => "active",
        (None, Standing::Gone(Departure::Left)) => "left",
        (None, Standing::Gone(_)) => "died",
    };
    let mut facts: BTreeMap<_, _> =
        slot.facts.iter().map(|(name, fact)| (name.clone(), fact.value.clone())).collect();
    for (index, pool) in slot.ledger.iter().flat_map(|ledger| ledger.pools()).enumerate() {
        let (memory, node) = pool.labels();
        let placement =
            pool.achieved().map(|placement| format!(" ({})", placement.label())).unwrap_or_default();
        let usage = format!("{} in use of {} reserved", Bytes(pool.in_use.get()), Bytes(pool.reserved.get()));
        facts.insert(
            format!("pool {index}"),
            format!("{memory} memory on NUMA node {node}{placement}, {usage}"),
        );
    }
    let (mut calls, recent) = slot.ledger.as_deref().map(calls).unwrap_or_default();
    if slot.tenant.is_none() {
        calls.iter_mut().for_each(|call| call.state = "stopped".into());
    }
    let totals = Totals::of(slot);
    let sent = Totals::traffic(&totals.sent, size).map(|(peer, transport, bytes)| v1::Traffic {
        peer,
        transport: transport.to_string(),
        bytes,
    });
    v1::RankStatus {
        rank: rank.0,
        pod: agent.config.pod_name.clone(),
        state: state.into(),
        facts,
        calls,
        recent,
        sent: sent.collect(),
        call_seconds: totals.ops.iter().map(|op| op.nanos as f64 / 1e9).sum(),
        wait_seconds: totals.ops.iter().map(|op| op.wait_nanos as f64 / 1e9).sum(),
    }
}

pub(crate) fn of_pod(agent: &Agent, state: &State) -> Vec<v1::RankStatus> {
    let size = state.seat.as_ref().map_or(0, |seat| seat.spec.size);
    state.ranks().map(|(rank, slot)| rank_status(agent, rank, slot, size)).collect()
}

/// Asks `pods` about their ranks. Those of a pod that does not answer in time are `unreachable`.
pub(crate) async fn survey(
    agent: &Agent,
    entered: &Entered,
    pods: Vec<u32>,
    deadline: Instant,
) -> Vec<v1::RankStatus> {
    let ask = |pod: u32| async move {
        if pod == entered.pod {
            return agent.read(|state| of_pod(agent, state));
        }
        let unreachable = |rank: Rank| v1::RankStatus {
            rank: rank.0,
            pod: format!("pod {pod}"),
            state: "unreachable".into(),
            ..Default::default()
        };
        match timeout_at(deadline, peers::call(agent, entered, pod, errand::Body::Status(v1::Nothing {})))
            .await
        {
            Ok(Ok((v1::Reply { status: Some(status), .. }, _))) => status.ranks,
            _ => entered.spec.ranks_of(pod).map(unreachable).collect(),
        }
    };
    let mut ranks = futures::stream::iter(pods).map(ask).buffer_unordered(SURVEYS_AT_ONCE).concat().await;
    ranks.sort_by_key(|rank| rank.rank);
    ranks
}

/// How a rank has described its GPU, if it has.
pub(crate) async fn gpu_of(agent: &Agent, rank: Rank) -> Option<String> {
    let entered = agent.read(|state| state.entered.clone()).filter(|entered| rank.0 < entered.spec.size)?;
    let ranks =
        survey(agent, &entered, vec![entered.spec.pod_of(rank)], Instant::now() + Duration::from_millis(300))
            .await;
    ranks.into_iter().find(|status| status.rank == rank.0)?.facts.remove("gpu")
}

pub(crate) fn waits_for(ranks: &[v1::RankStatus]) -> WaitsFor {
    let awaited = |rank: &v1::RankStatus| {
        let waiting = rank.calls.iter().filter(|call| call.state == "waiting");
        (Rank(rank.rank), waiting.flat_map(|call| call.waiting_for.iter().copied().map(Rank)).collect())
    };
    ranks.iter().map(awaited).collect()
}

pub(crate) async fn of_group(agent: &Agent) -> v1::GroupStatus {
    let (mut status, entered) = agent.read(|state| {
        let mut status = v1::GroupStatus {
            epoch: state.epoch().0,
            failure: state.ended.as_ref().or(state.refusal.as_ref()).map(Into::into),
            ranks: of_pod(agent, state),
            warnings: state.all_warnings().map(|warning| warning.message).collect(),
            ..Default::default()
        };
        if let Some(seat) = &state.seat {
            (status.group, status.key, status.size) = (seat.group.clone(), seat.spec.key, seat.spec.size);
        }
        (status, state.entered.clone())
    });
    if let Some(entered) = &entered {
        let patience = Duration::from_secs(1) + Duration::from_millis(1) * entered.spec.pods();
        status.ranks =
            survey(agent, entered, (0..entered.spec.pods()).collect(), Instant::now() + patience).await;
        let gone = agent.read(|state| state.gone.clone());
        let finished = |rank: &&mut v1::RankStatus| {
            rank.state == "unreachable" && gone.get(&Rank(rank.rank)) == Some(&Departure::Left)
        };
        status.ranks.iter_mut().filter(finished).for_each(|rank| rank.state = "left".into());
        let waits = waits_for(&status.ranks);
        status.late = late_ranks(&waits.values().flatten().copied().collect::<Vec<_>>(), &waits)
            .iter()
            .map(|rank| rank.0)
            .collect();
    }
    let missing = coordinator::missing(agent).await;
    if entered.is_none() || status.ranks.iter().any(|rank| rank.state == "joining") {
        status.missing = missing.ranks;
    }
    if !missing.trouble.is_empty() {
        status.warnings.push(format!("this pod cannot reach the coordinator: {}", missing.trouble));
    }
    status
}
