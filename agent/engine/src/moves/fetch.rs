//! Host blocks within a node where neither buffer is in a pool. The receiver has the kernel read the sender's
//! memory. If that is refused, as seccomp and Yama may, the block goes through the link after all.

use crossdock_core::route::Path;

use crate::call::Line;
use crate::copy::Load;
use crate::copy::foreign::{self, Permit};
use crate::leg::Leg;

/// Turns the streams that could be fetched into fetches. Returns a permit for each leg, or none. They must outlast
/// the fetches.
pub(super) fn grant(line: Line<'_>, legs: &mut [Leg]) -> Vec<Permit> {
    let could = |leg: &Leg| {
        leg.streams_on_node()
            && line.links.inspect(leg.rank, |link| link.wire.sharing().is_some_and(|near| *near.may_fetch()))
                == Some(true)
    };
    let wanted = || foreign::demanded().unwrap_or(foreign::is_faster(line.group.membership.crowded));
    if !legs.iter().any(could) || !wanted() {
        return Vec::new();
    }
    let mut permits = vec![Permit::default(); legs.len()];
    for (permit, leg) in permits.iter_mut().zip(legs).filter(|(_, leg)| could(leg)) {
        permit.grant(leg.send, line.stamp);
        leg.outgoing = Path::Fetch;
    }
    permits
}

/// The fetch of a peer's block, if its answer carried a permit.
pub(super) fn accept(leg: &mut Leg) -> Option<Load> {
    let permit = bytemuck::try_pod_read_unaligned::<Permit>(&leg.enclosed).ok()?;
    (leg.near && leg.incoming == Path::Stream).then(|| {
        leg.incoming = Path::Fetch;
        Load::fetching(leg.receive, permit)
    })
}

/// Whether the kernel refused it, which status is then told.
pub(super) fn was_refused(line: Line<'_>, load: &Load) -> bool {
    let fact = load.refusal.get().map(|cause| format!("no, so plain buffers are copied twice: {cause}"));
    fact.inspect(|fact| line.group.membership.agent.note("kernel_copy", fact, "")).is_some()
}
