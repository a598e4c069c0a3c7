//! Times a host pool, and measures what it reserves beyond its use.
//!
//! `cargo run --release -p crossdock-memory --example pool_bench`

use std::hint::black_box;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crossdock_core::spec::{DebugModes, NumaPolicy};
use crossdock_core::units::Bytes;
use crossdock_core::{Error, Result};
use crossdock_memory::ledger::Ledger;
use crossdock_memory::numa::Topology;
use crossdock_memory::{Block, Grants, HostSource, Pool, Refusal, sealed_memfd};

const MANY: usize = 100_000;

/// Rounds as the agent does, and has no limit.
#[derive(Default)]
struct Unlimited {
    largest: AtomicUsize,
}

impl Grants for Unlimited {
    fn grant(&self, _: usize, wanted: usize) -> Result<(OwnedFd, usize), Refusal> {
        let len = wanted.next_multiple_of(2 << 20);
        self.largest.fetch_max(len, Relaxed);
        Ok((sealed_memfd("pool-bench", len).map_err(|error| Error::other(error.to_string()))?, len))
    }

    fn give_back(&self, _: usize) {}
}

fn new_pool(grants: Arc<Unlimited>) -> Result<Arc<Pool>> {
    let topology = Arc::new(Topology::read(Path::new("/")));
    let node = topology.default_node(None, rustix::thread::sched_getcpu());
    let ledger = Ledger::create().map_err(|error| Error::other(error.to_string()))?;
    let source = HostSource { grants, topology, node, policy: NumaPolicy::Preferred };
    Ok(Pool::new(source, Arc::default(), DebugModes::default(), ledger.take_pool(u64::MAX)))
}

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    /// From 256 bytes to `256 << doublings`, each doubling as likely as any other.
    fn size(&mut self, doublings: usize) -> usize {
        let least = 256 << self.below(doublings);
        least + self.below(least)
    }
}

/// The median over batches of the nanoseconds for one allocation and its free.
fn time_pairs(pool: &Arc<Pool>) -> Result<f64> {
    let mut random = Random(1);
    let sizes: Vec<usize> = (0..10_000).map(|_| random.size(8)).collect();
    let batch = |_| {
        let started = Instant::now();
        sizes.iter().try_for_each(|&len| pool.allocate(len, 0).map(|block| drop(black_box(block))))?;
        Ok(started.elapsed().as_nanos() as f64 / sizes.len() as f64)
    };
    let mut times = (0..101).map(batch).collect::<Result<Vec<f64>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn speed() -> Result<()> {
    let (pool, mut random) = (new_pool(Arc::default())?, Random(2));
    let warm = time_pairs(&pool)?;
    println!("warm allocate and free: {warm:.0} ns (target: under 200)");
    // Half are freed again, so that the live ones have holes between them.
    let mut live = (0..2 * MANY).map(|_| pool.allocate(random.size(3), 0)).collect::<Result<Vec<_>>>()?;
    while live.len() > MANY {
        live.swap_remove(random.below(live.len()));
    }
    let crowded = time_pairs(&pool)?;
    println!("with {} live blocks: {crowded:.0} ns, {:.2}x (target: at most 2x)", live.len(), crowded / warm);
    Ok(())
}

/// Each call replaces one of `held` blocks.
fn fragmentation(held: usize, doublings: usize) -> Result<()> {
    let grants = Arc::<Unlimited>::default();
    let (pool, mut random) = (new_pool(grants.clone())?, Random(3));
    let mut live: Vec<Option<Block>> = (0..held).map(|_| None).collect();
    let mut most = 0;
    for _ in 0..MANY {
        live[random.below(held)] = Some(pool.allocate(random.size(doublings), 0)?);
        most = most.max(pool.gauges().reserved.get());
    }
    let (peak, region) = (pool.gauges().peak.get(), grants.largest.load(Relaxed) as u64);
    println!(
        "{MANY} random sizes up to {}, {held} held: at most {} reserved for a peak of {}, {:.2}x (target: 1.5x plus a region of {}, {})",
        Bytes(256 << doublings),
        Bytes(most),
        Bytes(peak),
        most as f64 / peak as f64,
        Bytes(region),
        Bytes(peak * 3 / 2 + region),
    );
    Ok(())
}

fn main() -> Result<()> {
    speed()?;
    [(4096, 12), (256, 16), (8, 18)]
        .into_iter()
        .try_for_each(|(held, doublings)| fragmentation(held, doublings))
}
