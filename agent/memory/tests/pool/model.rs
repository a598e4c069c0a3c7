//! Random use of a pool, against lists of the ranges that must not be handed out.

use std::collections::BTreeMap;
use std::sync::Arc;

use crossdock_core::spec::DebugModes;
use crossdock_core::{ErrorKind, Result};
use crossdock_memory::{Block, Observer, Observers, Pool, Region, Span};
use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::{ALIGN, Budget, Gate, KIB, bytes, seeded};

#[derive(Clone, Debug)]
enum Step {
    Allocate(usize),
    Free(Index),
    FreeFenced(Index),
    FreeTainted(Index),
    Truncate(Index, Index),
    Open(Index),
    Trim,
}

fn steps(fences: bool) -> impl Strategy<Value = Vec<Step>> {
    let deferred = move |index| if fences { Step::FreeFenced(index) } else { Step::FreeTainted(index) };
    let step = prop_oneof![
        4 => (0..3 * KIB).prop_map(Step::Allocate),
        4 => (0..90 * KIB).prop_map(Step::Allocate),
        4 => any::<Index>().prop_map(Step::Free),
        1 => any::<Index>().prop_map(deferred),
        1 => any::<Index>().prop_map(Step::FreeTainted),
        2 => any::<(Index, Index)>().prop_map(|(block, len)| Step::Truncate(block, len)),
        2 => any::<Index>().prop_map(Step::Open),
        1 => Just(Step::Trim),
    ];
    prop::collection::vec(step, 1..120)
}

#[derive(Default)]
struct Regions(Mutex<BTreeMap<u64, Span>>);

impl Observer for Regions {
    fn born(&self, region: &Region) -> Result<()> {
        self.0.lock().insert(region.id(), region.span());
        Ok(())
    }

    fn ended(&self, region: &Region) {
        self.0.lock().remove(&region.id());
    }
}

fn extent(span: Span) -> Span {
    Span { len: span.len.max(1).next_multiple_of(ALIGN), ..span }
}

struct Model {
    limit: usize,
    /// The debug modes pad blocks, so with them only the rules that hold for any layout are checked.
    exact: bool,
    budget: Arc<Budget>,
    pool: Arc<Pool>,
    regions: Arc<Regions>,
    /// Each is filled with its byte.
    live: Vec<(Block, u8)>,
    parked: Vec<(Span, Gate)>,
}

impl Model {
    fn new(limit: usize, modes: DebugModes) -> Self {
        let (budget, observers, regions) =
            (Budget::new(limit), Arc::<Observers>::default(), Arc::<Regions>::default());
        observers.add(regions.clone()).unwrap();
        let (pool, exact) = (budget.pool_on(0, &observers, modes), modes == DebugModes::default());
        Self { limit, exact, budget, pool, regions, live: Vec::new(), parked: Vec::new() }
    }

    fn regions(&self) -> Vec<Span> {
        self.regions.0.lock().values().copied().collect()
    }

    fn taken(&self) -> impl Iterator<Item = Span> {
        self.live
            .iter()
            .map(|(block, _)| block.span())
            .chain(self.parked.iter().map(|(span, _)| *span))
            .map(extent)
    }

    fn in_use(&self) -> usize {
        self.live.iter().map(|(block, _)| extent(block.span()).len).sum()
    }

    fn largest_gap(&self) -> usize {
        let within = |region: Span| {
            let mut edges = vec![region.address, region.address + region.len];
            let inside = self.taken().filter(|span| span.overlaps(region));
            edges.extend(inside.flat_map(|span| [span.address, span.address + span.len]));
            edges.sort_unstable();
            edges.chunks(2).map(|gap| gap[1] - gap[0]).max()
        };
        self.regions().into_iter().filter_map(within).max().unwrap_or(0)
    }

    fn allocate(&mut self, len: usize, fill: u8) {
        let (needed, before) = (len.max(1).next_multiple_of(ALIGN), self.regions());
        let fits = needed <= self.largest_gap();
        match self.pool.allocate(len, 0) {
            Ok(mut block) => {
                let span = block.span();
                assert_eq!((span.len, span.address % ALIGN), (len, 0));
                assert!(self.taken().all(|other| !other.overlaps(extent(span))), "{span:?} is taken");
                let holder = Region::containing(span.address, len).map(|region| region.id());
                assert_eq!(holder, Some(block.region().id()));
                assert!(!(self.exact && fits) || self.regions() == before, "it grew though a gap fitted");
                bytes(&mut block).fill(fill);
                self.live.push((block, fill));
            }
            Err(error) => {
                assert_eq!(error.kind, ErrorKind::OutOfMemory, "{error}");
                self.check_trimmed();
                if self.exact {
                    assert!(!fits && self.budget.granted() + needed > self.limit, "there was room: {error}");
                    assert_eq!(figures(&error.message), [len, self.limit, self.in_use(), self.largest_gap()]);
                }
            }
        }
    }

    fn take(&mut self, index: Index) -> Block {
        let (mut block, fill) = self.live.swap_remove(index.index(self.live.len()));
        let expected = vec![fill; block.span().len];
        assert!(bytes(&mut block) == expected, "a live block was overwritten");
        block
    }

    fn park(&mut self, index: Index, hold: impl Fn(&Gate, &mut Block)) {
        let (mut block, gate) = (self.take(index), Gate::default());
        // No one can write to an empty block, so nothing holds it back.
        if block.span().len > 0 {
            hold(&gate, &mut block);
            self.parked.push((block.span(), gate));
        }
        block.free().unwrap();
    }

    fn check_trimmed(&self) {
        for region in self.regions() {
            assert!(self.taken().any(|span| span.overlaps(region)), "an idle region was kept");
        }
    }

    fn step(&mut self, step: Step, fill: u8) {
        match step {
            Step::Allocate(len) => self.allocate(len, fill),
            Step::Trim => {
                self.pool.trim();
                self.check_trimmed();
            }
            Step::Open(_) if self.parked.is_empty() => {}
            Step::Open(index) => self.parked.swap_remove(index.index(self.parked.len())).1.open(),
            _ if self.live.is_empty() => {}
            Step::Free(index) => self.take(index).free().unwrap(),
            Step::FreeFenced(index) => self.park(index, Gate::fence),
            Step::FreeTainted(index) => self.park(index, |gate, block| gate.taint(block)),
            Step::Truncate(index, len) => {
                let (block, _) = index.get_mut(&mut self.live);
                let len = len.index(block.span().len + 1);
                block.truncate(len);
                assert_eq!(block.span().len, len);
            }
        }
        let (gauges, regions) = (self.pool.gauges(), self.regions());
        let reserved: usize = regions.iter().map(|region| region.len).sum();
        assert_eq!((gauges.reserved.get() as usize, self.budget.granted()), (reserved, reserved));
        assert!(!self.exact || gauges.in_use.get() as usize == self.in_use());
        assert!(self.taken().all(|span| regions.iter().any(|region| region.overlaps(span))));
    }

    fn run(mut self, steps: Vec<Step>) {
        steps.into_iter().zip(1..).for_each(|(step, fill)| self.step(step, fill));
        self.parked.drain(..).for_each(|(_, gate)| gate.open());
        self.live.drain(..).for_each(|(block, _)| block.free().unwrap());
        self.pool.trim();
        assert_eq!((self.budget.granted(), self.pool.gauges().in_use.get()), (0, 0));
    }
}

impl Drop for Model {
    /// A pool waits for its fences when dropped, which would turn a failure into a hang.
    fn drop(&mut self) {
        self.parked.iter().for_each(|(_, gate)| gate.open());
    }
}

/// Each `(N bytes)` of a message.
pub fn figures(message: &str) -> Vec<usize> {
    message.split('(').filter_map(|part| part.split_once(" bytes)")?.0.parse().ok()).collect()
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_pool_reuses_only_what_nothing_can_write(steps in steps(true)) {
        Model::new(usize::MAX, DebugModes::default()).run(steps);
    }

    // No fences here: a full pool would wait for them.
    #[test]
    fn a_pool_fails_only_when_it_is_full_and_gives_the_true_figures(steps in steps(false), limit in 1..1600usize) {
        Model::new(limit * ALIGN, DebugModes::default()).run(steps);
    }

    #[test]
    fn the_debug_modes_accuse_no_correct_program(steps in steps(true), (guard, nan_fill, passthrough) in any::<(bool, bool, bool)>()) {
        Model::new(usize::MAX, DebugModes { guard, nan_fill, passthrough, ..DebugModes::default() }).run(steps);
    }
}
