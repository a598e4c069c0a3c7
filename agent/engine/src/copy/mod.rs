//! Copies, each counted under the direction that its memory gives, never one from a flag.
#![allow(unsafe_code)]

pub mod bypass;
pub mod foreign;
mod helper;
mod load;
mod queue;

use crossdock_core::Direction;
use crossdock_cuda::Range;
use crossdock_memory::Span;
use crossdock_memory::ledger::LaneSlot;
pub(crate) use helper::Helper;
pub(crate) use load::Load;
pub(crate) use queue::Queue;

/// Copies as much of `from` as fits to the start of `to`. `around_cache` is for an output that is too large for the cache.
///
/// # Safety
/// Both are valid host memory, and apart; `to` is writable.
#[inline]
pub(crate) unsafe fn host(to: Span, from: Span, around_cache: bool) {
    let (from, _range) = (from.part(0, to.len), Range::new(Direction::HostToHost.label()));
    // SAFETY: the caller vouches for the spans.
    unsafe {
        match around_cache && from.len >= bypass::LEAST {
            true => bypass::copy(to.pointer(), from.pointer(), from.len),
            false => to.pointer().copy_from_nonoverlapping(from.pointer(), from.len),
        }
    }
}

#[inline]
pub(crate) fn count(lane: &LaneSlot, direction: Direction, bytes: usize, nanos: u64) {
    lane.count(&lane.copy_bytes[direction as usize], bytes as u64);
    lane.count(&lane.copy_nanos[direction as usize], nanos);
}
