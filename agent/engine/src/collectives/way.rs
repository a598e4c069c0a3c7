//! Which ways a rank offers besides the direct exchange. One is taken only if every rank offers it.

use crossdock_core::agree::Tree;
use crossdock_core::frame::{Header, flag};
use crossdock_core::schedule::{self, Schedule};

use super::request::{Exchange, Reduce, Sends, Whole};
use crate::group::Group;

/// The most that rides from one rank within an island, and where there are several. Beyond that, the tree's few
/// links are slower than a schedule's many.
const RIDE: [usize; 2] = [16 << 10, 64 << 10];
/// Likewise for what rides from all ranks together to one, unless each rank's part is tiny.
const RIDE_IN_ALL: [usize; 2] = [1 << 20, 16 << 20];
const TINY: usize = 256;
/// The largest block, and about the most from one rank, that is gathered by island. Its speaker copies them all.
const GATHERED_BLOCK: usize = 4 << 10;
const GATHERED: usize = 128 << 10;
/// In a flat group, a schedule's extra rounds pay from here on.
const WORTH_STEPS: usize = 256 << 10;

/// The flags, and the schedule if that is known already. `peers` counts the members to which the rank sends rows.
pub(super) fn offer(
    group: &Group,
    exchange: &Exchange<'_>,
    header: &Header,
    row_bytes: usize,
    peers: impl FnOnce() -> usize,
) -> (u32, Option<Schedule>) {
    let (topology, size, largest) = (&*group.topology, group.size(), header.largest as usize);
    let (is_flat, is_spread) = (topology.is_flat(), topology.islands() > 1);
    let on_host = header.flags & (flag::IN_DEVICE | flag::OUT_DEVICE) == 0;
    let may_ride = |bytes: usize| {
        !is_flat && (bytes == 0 || (group.inline_room > 0 && bytes <= RIDE[usize::from(is_spread)]))
    };
    let may_gather = |bytes: usize| {
        may_ride(bytes) && (bytes <= TINY || bytes * size <= RIDE_IN_ALL[usize::from(is_spread)])
    };
    let by_island = match topology.has_two_levels() {
        true if Tree::of(topology).is_wide() => flag::CROSSES | flag::RIDES,
        true => flag::CROSSES,
        false => 0,
    };
    let steps = |schedule| (flag::STEPS, Some(schedule));
    match exchange.whole {
        // It checks each block of the direct exchange.
        _ if group.membership.spec.memory.debug.checksum => (0, None),
        Whole::Exchange if header.has(flag::NCCL) && exchange.expect.is_none() => (by_island, None),
        _ if !on_host => (0, None),
        Whole::Exchange if matches!(exchange.sends, Sends::Nothing) => (flag::RIDES, None),
        Whole::Exchange => {
            let sources =
                |expect: super::Expect<'_>| (0..size).filter(|&member| expect.of(member) > 0).count();
            // As in a gather or a scatter.
            let is_sparse = exchange.expect.is_some_and(|expect| sources(expect) <= 1 || peers() <= 1);
            let is_small = may_ride(largest) && largest <= (GATHERED / size).clamp(TINY, GATHERED_BLOCK);
            let sparse = flag::STEPS | if may_gather(largest) { flag::RIDES } else { 0 };
            (if is_sparse { sparse } else { 0 } | if is_small { by_island } else { 0 }, None)
        }
        Whole::Broadcast { bytes, .. } if may_ride(bytes) => (flag::RIDES, None),
        // Within an island, all can read the root's block at once.
        Whole::Broadcast { root, bytes } if !is_flat || (is_spread && size > 2 && bytes >= WORTH_STEPS) => {
            steps(Schedule::broadcast(topology, group.me, root, bytes))
        }
        Whole::Broadcast { .. } => (0, None),
        Whole::AllGather => {
            let ring = if is_spread && !is_flat { flag::STEPS } else { 0 };
            (ring | if may_gather(largest) { flag::RIDES } else { 0 }, None)
        }
        Whole::Reduce(Reduce { fold, shares, ordered, .. }) => {
            let (bytes, element) = (exchange.shape[0] * row_bytes, fold.scalar.size());
            // The direct exchange would bring such a rank a copy from each of the others.
            let is_lopsided = size > 2
                && shares.is_some()
                && largest > 2 * bytes / size
                && (!is_flat || bytes >= WORTH_STEPS);
            if if ordered { may_gather(bytes) || (may_ride(bytes) && !is_spread) } else { may_ride(bytes) } {
                (flag::RIDES, None)
            } else if is_lopsided || (is_spread && !is_flat) {
                let counts = shares
                    .map(|shares| shares.iter().map(|rows| rows * row_bytes / element).collect::<Vec<_>>());
                let (count, accumulator) = (bytes / element, fold.scalar.accumulator());
                let reduce =
                    schedule::Reduce { count, element, accumulator, ordered, shares: counts.as_deref() };
                steps(Schedule::reduce(topology, group.me, reduce))
            } else {
                (0, None)
            }
        }
    }
}
