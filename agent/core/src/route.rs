//! How each block travels. Every rank decides from the same headers, so all decide alike.

use crate::agree::Tally;
use crate::frame::{Header, flag};
use crate::spec::TransportPolicy;
use crate::verdict::MAX_STATEMENT;

/// The largest output for which the bus is faster than a shared GPU's switches between contexts.
pub const MOST_RELAYED: u64 = 2 << 20;
/// The most ranks for which one copies every block.
const MOST_DELEGATING: usize = 85;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Nothing,
    /// With the header.
    Inline,
    /// The sender writes into the receiver's pool.
    Push,
    /// The receiver reads from the sender's pool.
    Pull,
    /// On one GPU with neither buffer in a pool: through a bounded window in the receiver's pool.
    Window,
    /// On one GPU with every buffer in a pool: the first rank copies all blocks in one launch.
    Delegated,
    /// On one GPU with small buffers outside the pools: through the sender's host pool.
    Relay,
    /// The kernel reads the sender's ordinary memory for the receiver.
    Fetch,
    /// The sender copies its ordinary memory into its host pool piece by piece, and the receiver reads it there.
    Tray,
    /// On one GPU: the receiver maps the sender's own allocation, which is in no pool, and reads that.
    Loan,
    /// By the link's transport, and for GPU memory through pinned chunks at that end.
    Stream,
}

impl Path {
    /// For a block that does not ride with its header. `near` says that the two ranks share memory.
    pub fn between(from: &Header, to: &Header, near: bool) -> Self {
        let on_host = !from.has(flag::IN_DEVICE) && !to.has(flag::OUT_DEVICE);
        let one_gpu = from.has(flag::IN_DEVICE) && to.has(flag::OUT_DEVICE) && from.gpu == to.gpu;
        match (from.has(flag::IN_SHARED), to.has(flag::OUT_SHARED)) {
            _ if !near || !(on_host || one_gpu) => Self::Stream,
            (true, true) if to.has(flag::OUT_GIVEN) => Self::Pull,
            (_, true) => Self::Push,
            (true, false) => Self::Pull,
            (false, false) if one_gpu && to.has(flag::POOL_SHARED) => Self::Window,
            (false, false) => Self::Stream,
        }
    }

    /// The path of every block, where ranks that share a GPU do better together than pair by pair.
    #[inline]
    pub fn for_all(tally: &Tally, size: usize) -> Option<Self> {
        if !tally.one_gpu() || !tally.has(flag::IN_DEVICE | flag::OUT_DEVICE | flag::ONE_NODE) {
            None
        } else if tally.has(flag::IN_SHARED | flag::OUT_SHARED) {
            (2..=MOST_DELEGATING).contains(&size).then_some(Self::Delegated)
        } else {
            let is_plain = tally.all & (flag::IN_SHARED | flag::OUT_SHARED) == 0;
            let is_small = (1..=MOST_RELAYED).contains(&tally.most_bytes());
            (is_plain && is_small && tally.has(flag::CAN_RELAY)).then_some(Self::Relay)
        }
    }

    /// Whether one side touches the other's memory, and must say when it has finished.
    pub fn is_direct(self) -> bool {
        matches!(self, Self::Push | Self::Pull | Self::Window | Self::Fetch | Self::Tray | Self::Loan)
    }
}

/// The most payload that rides with a header in a communicator of `size` ranks. A round costs a fraction of a
/// microsecond in shared memory and ten or more over TCP; these are about the sizes whose extra copy costs as much.
pub fn inline_limit(near: bool, size: usize) -> usize {
    ((1 << 20) / size.next_power_of_two()).clamp(MAX_STATEMENT, if near { 16 << 10 } else { 128 << 10 })
}

/// What moves a call's GPU blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mover {
    Nccl,
    /// Each pair's own [`Path`].
    Pairs,
    /// The same, which is slow and must be reported: NCCL refuses ranks that share a GPU.
    StagedForSharing,
    /// Likewise, because some rank did not offer NCCL.
    StagedForLack,
    /// The group demands NCCL, but only some ranks have their arrays on a GPU.
    Nobody,
}

impl Mover {
    /// `distinct` is asked only where it matters whether each rank has a GPU of its own.
    pub fn of(policy: TransportPolicy, tally: &Tally, distinct: impl FnOnce() -> bool) -> Self {
        let offered = tally.has(flag::NCCL);
        match policy {
            TransportPolicy::Nccl if offered => Self::Nccl,
            TransportPolicy::Nccl if tally.any & flag::NCCL != 0 => Self::Nobody,
            TransportPolicy::Auto | TransportPolicy::Rdma
                if tally.has(flag::IN_DEVICE) && !tally.one_gpu() =>
            {
                match (distinct(), offered) {
                    (false, _) => Self::StagedForSharing,
                    (true, false) => Self::StagedForLack,
                    (true, true) => Self::Nccl,
                }
            }
            _ => Self::Pairs,
        }
    }
}

pub fn are_distinct(gpus: impl Iterator<Item = u64>) -> bool {
    let mut seen = std::collections::HashSet::new();
    gpus.into_iter().all(|gpu| seen.insert(gpu))
}
