//! GPUs whose streams run late and one thing at a time, and an NCCL whose kernels wait for each other.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossdock_core::reduce::Scalar;
use crossdock_core::{Error, Op, Rank, Reduction, Result};
use crossdock_cuda::Gpu;
use crossdock_cuda::nccl::{Operation, UniqueId};
use crossdock_memory::ledger::Ledger;
use crossdock_memory::{
    Block, Fence, Home, Kind, Mapping, Pool, Refusal, Region, Source, Span, sealed_memfd,
};
use parking_lot::Mutex;

use super::net::{Dice, bytes};
use crate::device::{Device, Nccl, Seat, Ticket, Traits};
use crate::fold::Fold;
use crate::membership::Membership;

/// A rank's GPU, and what is wrong with it.
#[derive(Clone, Copy, Default)]
pub struct Script {
    pub gpu: u64,
    /// Differs from `gpu` for a MIG slice.
    pub card: u64,
    pub lacks_nccl: bool,
    pub fails_to_start: bool,
}

enum Work {
    Copy(Span, Span),
    /// The driver has read pageable memory when a copy returns.
    Write(Span, Vec<u8>),
    Fold(Span, Span, Fold),
    Kernel {
        id: u64,
        members: Arc<[Rank]>,
        blocks: Vec<(Span, Span)>,
        reduce: Option<(Span, Span, Fold)>,
    },
}

#[derive(Default)]
struct Stream {
    queue: VecDeque<Work>,
    finished: u64,
}

pub struct Gpus {
    streams: Mutex<(Dice, Vec<Stream>)>,
    /// Peers can map the first. The second stands for the caller's own allocator.
    pub pools: [Arc<Pool>; 2],
    /// The id of each NCCL communicator, once for each rank that has started it.
    starts: Mutex<Vec<u64>>,
}

struct Cards(bool);

impl Source for Cards {
    fn name(&self) -> String {
        "a scripted GPU".into()
    }

    fn create(&self, least: usize, wanted: usize) -> Result<Region, Refusal> {
        let fd = sealed_memfd("gpu", least.max(wanted)).unwrap();
        let mapping = Mapping::new(&fd, least.max(wanted)).unwrap();
        Ok(Region::new(mapping.span(), Home::Device { gpu: 0 }, self.0.then_some(fd), mapping))
    }

    fn release(&self, _: &Region) {}

    unsafe fn fill(&self, _: Span, _: u8) -> Result<()> {
        unreachable!("only the debug modes fill")
    }

    unsafe fn read(&self, _: Span, _: &mut [u8]) -> Result<()> {
        unreachable!("only the debug modes read")
    }
}

impl Gpus {
    pub fn new(seed: u64, size: usize, ledger: &Arc<Ledger>) -> Arc<Self> {
        let pool =
            |shared| Pool::new(Cards(shared), Arc::default(), Default::default(), ledger.take_pool(u64::MAX));
        let streams = Mutex::new((Dice(seed), (0..size).map(|_| Stream::default()).collect()));
        Arc::new(Self { streams, pools: [true, false].map(pool), starts: Mutex::default() })
    }

    fn push(&self, rank: usize, work: Work) {
        self.streams.lock().1[rank].queue.push_back(work);
    }

    pub fn is_idle(&self, rank: usize) -> bool {
        self.streams.lock().1[rank].queue.is_empty()
    }

    /// Runs the rank's next piece of work, if it can run.
    pub fn step(&self, rank: usize) -> bool {
        let streams = &mut self.streams.lock().1;
        let ranks: Vec<usize> = match streams[rank].queue.front() {
            None => return false,
            Some(Work::Kernel { id, members, .. }) => {
                let is_next = |rank: &Rank| matches!(streams[rank.index()].queue.front(), Some(Work::Kernel { id: other, .. }) if other == id);
                if !members.iter().all(is_next) {
                    return false;
                }
                members.iter().map(|rank| rank.index()).collect()
            }
            Some(_) => vec![rank],
        };
        ranks.iter().for_each(|&rank| streams[rank].finished += 1);
        run(&ranks.iter().filter_map(|&rank| streams[rank].queue.pop_front()).collect::<Vec<_>>());
        true
    }

    fn maybe_step(&self, rank: usize) {
        if self.streams.lock().0.below(2) == 0 {
            self.step(rank);
        }
    }

    pub fn has_nccl(&self) -> bool {
        !self.starts.lock().is_empty()
    }
}

/// One piece of work, or one kernel of every member.
fn run(works: &[Work]) {
    let input = |work: &Work| match work {
        Work::Kernel { reduce: Some((from, ..)), .. } => bytes(*from).to_vec(),
        _ => Vec::new(),
    };
    let mut all: Vec<u8> = works.iter().flat_map(input).collect();
    for (me, work) in works.iter().enumerate() {
        match work {
            Work::Copy(to, from) => bytes(*to).copy_from_slice(bytes(*from)),
            Work::Write(to, from) => bytes(*to).copy_from_slice(from),
            // SAFETY: the engine vouched for both.
            Work::Fold(to, blocks, fold) => unsafe { fold.stacked(*to, *blocks) },
            Work::Kernel { reduce: Some((from, to, fold)), .. } => {
                let mut sum = vec![0; from.len];
                // SAFETY: both are slices.
                unsafe { fold.stacked(Span::of_mut(&mut sum), Span::of_mut(&mut all)) };
                bytes(*to).copy_from_slice(&sum[if to.len < from.len { me * to.len } else { 0 }..][..to.len]);
            }
            Work::Kernel { blocks, .. } => {
                for (peer, (_, receive)) in works.iter().zip(blocks) {
                    let Work::Kernel { blocks: theirs, .. } = peer else { unreachable!() };
                    assert_eq!(theirs[me].0.len, receive.len, "NCCL would hang");
                    // A root may broadcast onto its own input.
                    let sent = bytes(theirs[me].0).to_vec();
                    bytes(*receive).copy_from_slice(&sent);
                }
            }
        }
    }
}

#[derive(Clone)]
pub struct Scripted {
    pub gpus: Arc<Gpus>,
    pub script: Script,
    pub membership: Arc<Membership>,
    pub members: Arc<[Rank]>,
}

impl Scripted {
    fn rank(&self) -> usize {
        self.membership.rank.index()
    }
}

struct Drained(std::sync::Weak<Gpus>, usize);

impl Fence for Drained {
    fn passed(&mut self) -> bool {
        self.0.upgrade().is_none_or(|gpus| gpus.is_idle(self.1))
    }

    fn precedes(&self, _: usize) -> bool {
        false
    }
}

impl Device for Scripted {
    unsafe fn enter(&mut self, _: Kind, _: Kind, _: usize) -> Result<Traits> {
        Ok(Traits { is_captured: false, id: self.script.gpu, shares_pool: true })
    }

    fn gpu(&self) -> Option<&'static Gpu> {
        None
    }

    fn allocate(&self, len: usize) -> Result<Block> {
        let mut block = self.gpus.pools[0].allocate(len, 0)?;
        self.fence(&mut block);
        Ok(block)
    }

    fn fence(&self, block: &mut Block) {
        block.set_fence(Box::new(Drained(Arc::downgrade(&self.gpus), self.rank())));
    }

    fn is_idle(&self) -> Result<bool> {
        self.gpus.maybe_step(self.rank());
        Ok(self.gpus.is_idle(self.rank()))
    }

    unsafe fn copy(&mut self, to: Span, from: Span) -> Result<()> {
        let is_pageable = Region::containing(from.address, from.len).is_none();
        self.gpus.push(
            self.rank(),
            if is_pageable { Work::Write(to, bytes(from).to_vec()) } else { Work::Copy(to, from) },
        );
        Ok(())
    }

    unsafe fn copy_unmarked(&mut self, to: Span, from: Span) -> Result<()> {
        // SAFETY: the caller vouches for the spans.
        unsafe { self.copy(to, from) }
    }

    unsafe fn copy_for_others(&mut self, pieces: &[(Span, Span)]) -> Result<()> {
        // SAFETY: as above.
        pieces.iter().try_for_each(|&(to, from)| unsafe { self.copy(to, from) })
    }

    unsafe fn fold(&mut self, to: Span, blocks: Span, scalar: Scalar, reduction: Reduction) -> Result<()> {
        self.gpus.push(self.rank(), Work::Fold(to, blocks, Fold { scalar, reduction }));
        Ok(())
    }

    fn flush(&mut self) -> Result<Ticket> {
        let stream = &self.gpus.streams.lock().1[self.rank()];
        Ok(stream.finished + stream.queue.len() as u64)
    }

    fn has_finished(&mut self, ticket: Ticket) -> Result<bool> {
        self.gpus.maybe_step(self.rank());
        Ok(self.gpus.streams.lock().1[self.rank()].finished >= ticket)
    }

    fn last_nanos(&self) -> u64 {
        0
    }

    fn abandon(&mut self) -> Result<Ticket> {
        // The real one's watchdog aborts them.
        self.gpus.streams.lock().1[self.rank()].queue.retain(|work| !matches!(work, Work::Kernel { .. }));
        self.flush()
    }

    fn lacks_nccl(&self) -> Option<String> {
        self.script.lacks_nccl.then(|| "the library is missing".into())
    }

    fn prepare_nccl(&mut self) -> Result<Seat> {
        Ok(Seat { machine: 0, host: 0, card: self.script.card })
    }

    fn nccl_id(&self) -> Result<UniqueId> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Ok(UniqueId(bytemuck::cast([NEXT.fetch_add(1, Relaxed); 16])))
    }

    fn start_nccl(&mut self, id: UniqueId, _: Vec<Seat>) -> Result<Arc<dyn Nccl>> {
        if self.script.fails_to_start {
            return Err(Error::other("the script says so"));
        }
        let id = bytemuck::pod_read_unaligned(&id.0[..8]);
        self.gpus.starts.lock().push(id);
        Ok(Arc::new(Communicator { device: self.clone(), id }))
    }
}

struct Communicator {
    device: Scripted,
    id: u64,
}

impl Nccl for Communicator {
    fn gpu(&self) -> u64 {
        self.device.script.gpu
    }

    /// As the real one does, it waits for ever for a rank that failed to start.
    fn is_ready(&self) -> Result<bool> {
        let Scripted { gpus, members, .. } = &self.device;
        let is_slow = gpus.streams.lock().0.below(2) == 0;
        Ok(!is_slow && gpus.starts.lock().iter().filter(|&&id| id == self.id).count() == members.len())
    }

    fn settle(&self, _: bool) {}

    unsafe fn launch(&self, operation: Operation<'_>, _: usize) -> Result<()> {
        let (members, own) = (self.device.members.clone(), self.device.membership.rank);
        let each = |block: &dyn Fn(usize) -> (Span, Span)| (0..members.len()).map(block).collect();
        let (blocks, reduce) = match operation {
            Operation::Exchange(blocks) => (blocks.to_vec(), None),
            Operation::AllGather { from, to } => {
                (each(&|peer| (from, to.part(peer * from.len, from.len))), None)
            }
            Operation::Broadcast { from, to, root } => {
                let only = |is: bool, span: Span| if is { span } else { Span::EMPTY };
                (each(&|peer| (only(members[root] == own, from), only(peer == root, to))), None)
            }
            Operation::Reduce { from, to, scalar, reduction } => {
                (Vec::new(), Some((from, to, Fold { scalar, reduction })))
            }
        };
        self.device.gpus.push(own.index(), Work::Kernel { id: self.id, members, blocks, reduce });
        Ok(())
    }

    unsafe fn watch(&self, _: usize, _: Op, _: u64, _: u64) -> Result<()> {
        self.device.membership.check()
    }

    fn confirm(&self) -> Result<bool> {
        self.device.is_idle()
    }

    fn may_still_launch(&self) -> bool {
        false
    }

    fn close(&self) {}

    fn await_closed(&self) {}
}

impl Fold {
    /// As the kernel takes them: one after another.
    unsafe fn stacked(self, to: Span, blocks: Span) {
        // SAFETY: the caller vouches for both.
        unsafe { self.blocks(to, blocks.len / to.len, |rank| blocks.part(rank * to.len, to.len)) }
    }
}
