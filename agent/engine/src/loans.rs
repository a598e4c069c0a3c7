//! Other allocators' GPU memory that this rank has let its peers map. A loan keeps the memory alive, so a thread ends
//! it soon after its owner has let go.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossdock_cuda::{Gpu, Segment};
use crossdock_memory::{Region, Span};
use parking_lot::Mutex;

use crate::agent::Agent;

/// Each takes three descriptors here, and one in every peer. torch's segments have 20 MiB.
const MOST: usize = 64;
/// Keeps one call's notices well within a link's socket.
const MOST_FOR_A_BLOCK: usize = 32;
const LOOK: Duration = Duration::from_millis(20);
/// After this, one that has not been used makes room.
const IDLE: Duration = Duration::from_secs(10);

struct Loan {
    segment: Segment,
    region: Arc<Region>,
    used: Instant,
}

#[derive(Default)]
struct State {
    loans: Vec<Loan>,
    is_watched: bool,
    /// The cause that status was last told of, or that there was none.
    told: Option<Option<String>>,
}

#[derive(Default)]
pub(crate) struct Loans(Arc<Mutex<State>>);

impl Loans {
    /// The regions that `block` lies in, each with its part. Status is told why, if there are none.
    pub fn of(&self, gpu: &'static Gpu, block: Span, agent: &dyn Agent) -> Option<Vec<(Arc<Region>, Span)>> {
        let parts = self.find(&mut self.0.lock(), gpu, block);
        self.tell(agent, parts.as_ref().map(drop).map_err(|cause| *cause));
        parts.ok()
    }

    /// Tells status whether the latest block was lent, if that is news.
    pub fn tell(&self, agent: &dyn Agent, outcome: Result<(), &str>) {
        let mut state = self.0.lock();
        if state.told.as_ref().is_none_or(|told| told.as_deref() != outcome.err()) {
            state.told = Some(outcome.err().map(Into::into));
            drop(state);
            let refusal = |cause| format!("no, so plain arrays on a shared GPU are copied twice: {cause}");
            agent.note("gpu_in_place", &outcome.map_or_else(refusal, |()| "yes".into()), "");
        }
    }

    fn find(
        &self,
        state: &mut State,
        gpu: &'static Gpu,
        mut rest: Span,
    ) -> Result<Vec<(Arc<Region>, Span)>, &'static str> {
        const PRIVATE: &str =
            "peers cannot map them; with torch, set PYTORCH_ALLOC_CONF=expandable_segments:True";
        const FULL: &str = "they lie in too many segments";
        let mut parts = Vec::new();
        while rest.len > 0 {
            let segment = Segment::at(gpu, rest.address).ok_or(PRIVATE)?;
            let part = rest.part(0, segment.span.address + segment.span.len - rest.address);
            let known = state.loans.iter().position(|loan| loan.segment == segment);
            if parts.len() == MOST_FOR_A_BLOCK || (known.is_none() && state.loans.len() == MOST) {
                return Err(FULL);
            }
            if known.is_none() {
                let region = Arc::new(segment.export().ok_or(PRIVATE)?);
                self.watch(state, gpu).ok_or(FULL)?;
                state.loans.push(Loan { segment, region, used: Instant::now() });
            }
            let index = known.unwrap_or(state.loans.len() - 1);
            state.loans[index].used = Instant::now();
            parts.push((state.loans[index].region.clone(), part));
            rest = rest.part(part.len, usize::MAX);
        }
        Ok(parts)
    }

    fn watch(&self, state: &mut State, gpu: &'static Gpu) -> Option<()> {
        let shared = Arc::downgrade(&self.0);
        let look = move || {
            std::thread::sleep(LOOK);
            let shared = shared.upgrade()?;
            let mut state = shared.lock();
            state.loans.retain(|loan| loan.used.elapsed() < IDLE && loan.segment.is_mapped());
            state.is_watched = !state.loans.is_empty();
            state.is_watched.then_some(())
        };
        if !state.is_watched {
            let thread = std::thread::Builder::new().name("crossdock-loans".into());
            let watch = move || {
                gpu.allow_queries_during_capture();
                while look().is_some() {}
            };
            thread.spawn(watch).ok()?;
            state.is_watched = true;
        }
        Some(())
    }
}
