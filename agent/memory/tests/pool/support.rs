//! A stand-in for the agent's limit, and a fence that the test opens.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crossdock_core::NumaNode;
use crossdock_core::spec::{DebugModes, NumaPolicy};
use crossdock_memory::ledger::Ledger;
use crossdock_memory::numa::Topology;
use crossdock_memory::{Block, Fence, Grants, HostSource, Observers, Pool, Refusal, sealed_memfd};
use proptest::test_runner::{Config, RngSeed};

pub const KIB: usize = 1024;
pub const ALIGN: usize = 256;
/// Small, so that a short test makes many regions.
pub const REGION: usize = 64 * KIB;

pub fn seeded(cases: u32) -> Config {
    Config { rng_seed: RngSeed::Fixed(1), cases, failure_persistence: None, ..Config::default() }
}

pub struct Budget {
    limit: usize,
    granted: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, granted: AtomicUsize::new(0) })
    }

    pub fn granted(&self) -> usize {
        self.granted.load(SeqCst)
    }

    pub fn pool(self: &Arc<Self>, modes: DebugModes) -> Arc<Pool> {
        self.pool_on(0, &Arc::default(), modes)
    }

    /// Under `Preferred` the node need not exist.
    pub fn pool_on(self: &Arc<Self>, node: u32, observers: &Arc<Observers>, modes: DebugModes) -> Arc<Pool> {
        let source = HostSource {
            grants: self.clone(),
            topology: Arc::new(Topology::read(Path::new("/"))),
            node: NumaNode(node),
            policy: NumaPolicy::Preferred,
        };
        Pool::new(source, observers.clone(), modes, Ledger::create().unwrap().take_pool(self.limit as u64))
    }
}

impl Grants for Budget {
    fn grant(&self, least: usize, wanted: usize) -> Result<(OwnedFd, usize), Refusal> {
        let room = self.limit - self.granted();
        if least > room {
            return Err(Refusal::Full { setting: "the budget", limit: self.limit as u64, in_use: None });
        }
        let len = wanted.min(REGION).min(room).max(least);
        self.granted.fetch_add(len, SeqCst);
        Ok((sealed_memfd("test", len).unwrap(), len))
    }

    fn give_back(&self, len: usize) {
        assert!(self.granted.fetch_sub(len, SeqCst) >= len, "more came back than was granted");
    }
}

pub fn plain_pool(limit: usize) -> (Arc<Budget>, Arc<Pool>) {
    let budget = Budget::new(limit);
    (budget.clone(), budget.pool(DebugModes::default()))
}

/// Work on a stream, or a peer's late write, that ends when the test says so.
#[derive(Clone, Default)]
pub struct Gate {
    open: Arc<AtomicBool>,
    stream: Option<usize>,
}

impl Gate {
    pub fn on_stream(stream: usize) -> Self {
        Self { stream: Some(stream), ..Self::default() }
    }

    pub fn open(&self) {
        self.open.store(true, SeqCst);
    }

    pub fn fence(&self, block: &mut Block) {
        block.set_fence(Box::new(self.clone()));
    }

    pub fn taint(&self, block: &Block) {
        let open = self.open.clone();
        block.region().taint(block.span(), move || open.load(SeqCst));
    }
}

impl Fence for Gate {
    fn passed(&mut self) -> bool {
        self.open.load(SeqCst)
    }

    fn precedes(&self, stream: usize) -> bool {
        self.stream == Some(stream)
    }
}

pub fn bytes(block: &mut Block) -> &mut [u8] {
    // SAFETY: the block is mapped host memory, and is borrowed for as long as the slice.
    unsafe { std::slice::from_raw_parts_mut(block.span().pointer(), block.span().len) }
}
