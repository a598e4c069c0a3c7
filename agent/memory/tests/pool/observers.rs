//! Observers, pools on several nodes and allocations, in any order.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crossdock_core::spec::DebugModes;
use crossdock_core::{Error, Result};
use crossdock_memory::{Block, Observer, Observers, Region};
use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::{Budget, REGION, seeded};

const NODES: [u32; 3] = [0, 1, 8];

#[derive(Default)]
struct Witness {
    born: Mutex<BTreeSet<u64>>,
    ended: Mutex<BTreeSet<u64>>,
    /// Refuses the region that brings this to zero.
    countdown: AtomicU32,
}

impl Witness {
    fn living(&self) -> BTreeSet<u64> {
        &*self.born.lock() - &*self.ended.lock()
    }
}

impl Observer for Witness {
    fn born(&self, region: &Region) -> Result<()> {
        if self.countdown.fetch_sub(1, SeqCst) == 1 {
            return Err(Error::other("the NIC refused"));
        }
        assert!(self.born.lock().insert(region.id()), "told twice of a birth");
        Ok(())
    }

    fn ended(&self, region: &Region) {
        assert!(self.born.lock().contains(&region.id()), "told of an end without a birth");
        assert!(self.ended.lock().insert(region.id()), "told twice of an end");
    }
}

#[derive(Clone, Debug)]
enum Step {
    Add { refuses: u32 },
    Remove(Index),
    Allocate(Index),
    Free(Index),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        2 => (0..6u32).prop_map(|refuses| Step::Add { refuses }),
        1 => any::<Index>().prop_map(Step::Remove),
        5 => any::<Index>().prop_map(Step::Allocate),
        2 => any::<Index>().prop_map(Step::Free),
    ]
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn each_observer_knows_exactly_the_regions_that_exist(steps in prop::collection::vec(step(), 1..40)) {
        let (budget, observers) = (Budget::new(usize::MAX), Arc::<Observers>::default());
        let pools = NODES.map(|node| budget.pool_on(node, &observers, DebugModes::default()));
        let (mut kept, mut dismissed) = (Vec::<Arc<Witness>>::new(), Vec::new());
        // Each block fills a region.
        let mut blocks = Vec::<Block>::new();
        for step in steps {
            match step {
                Step::Add { refuses } => {
                    let witness = Arc::new(Witness { countdown: refuses.into(), ..Witness::default() });
                    let added = observers.add(witness.clone()).is_ok();
                    prop_assert_eq!(added, !(1..=blocks.len()).contains(&(refuses as usize)));
                    if added { kept.push(witness) } else { dismissed.push(witness) }
                }
                Step::Remove(index) if !kept.is_empty() => {
                    let witness = kept.remove(index.index(kept.len()));
                    observers.remove(&(witness.clone() as Arc<dyn Observer>));
                    dismissed.push(witness);
                }
                Step::Allocate(node) => {
                    let refused = kept.iter().any(|witness| witness.countdown.load(SeqCst) == 1);
                    match node.get(&pools).allocate(REGION, 0) {
                        Ok(block) if !refused => blocks.push(block),
                        Ok(_) => prop_assert!(false, "a refusal was ignored"),
                        Err(error) => prop_assert!(refused && error.message.ends_with("the NIC refused")),
                    }
                }
                Step::Free(index) if !blocks.is_empty() => {
                    blocks.swap_remove(index.index(blocks.len()));
                    pools.iter().for_each(|pool| pool.trim());
                }
                Step::Remove(_) | Step::Free(_) => {}
            }
            let existing: BTreeSet<u64> = blocks.iter().map(|block| block.region().id()).collect();
            prop_assert!(kept.iter().all(|witness| witness.living() == existing));
            prop_assert!(dismissed.iter().all(|witness| witness.living().is_empty()));
            prop_assert_eq!(budget.granted(), blocks.len() * REGION);
        }
        drop((blocks, pools));
        prop_assert!(kept.iter().all(|witness| witness.living().is_empty()));
        prop_assert_eq!(budget.granted(), 0);
    }
}

#[test]
fn an_observer_that_races_with_allocations_misses_none() {
    let (budget, observers) = (Budget::new(usize::MAX), Arc::<Observers>::default());
    let witnesses: [Arc<Witness>; 20] = Default::default();
    let blocks: Vec<Block> = std::thread::scope(|scope| {
        let threads = NODES.map(|node| {
            let pool = budget.pool_on(node, &observers, DebugModes::default());
            scope.spawn(move || (0..20).map(|_| pool.allocate(REGION, 0).unwrap()).collect::<Vec<_>>())
        });
        for witness in &witnesses {
            observers.add(witness.clone()).unwrap();
            std::thread::yield_now();
        }
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let existing: BTreeSet<u64> = blocks.iter().map(|block| block.region().id()).collect();
    assert!(existing.len() == 60 && witnesses.iter().all(|witness| witness.living() == existing));
}
