//! Tells CUDA, NCCL and NICs of each region's birth and end, whichever of them comes first.

use std::sync::Arc;

use crossdock_core::Result;
use parking_lot::Mutex;

use crate::Region;

/// Something that must register memory before use. It hears of each region exactly once.
pub trait Observer: Send + Sync {
    /// An error rolls the region back.
    fn born(&self, region: &Region) -> Result<()>;
    fn ended(&self, region: &Region);
}

/// The observers of all of a rank's pools, on every node.
#[derive(Default)]
pub struct Observers(Mutex<State>);

#[derive(Default)]
struct State {
    observers: Vec<Arc<dyn Observer>>,
    regions: Vec<Arc<Region>>,
}

/// Does each step, or else undoes those that were done.
fn all_or_none<T>(items: &[T], step: impl Fn(&T) -> Result<()>, undo: impl Fn(&T)) -> Result<()> {
    for (done, item) in items.iter().enumerate() {
        step(item).inspect_err(|_| items[..done].iter().rev().for_each(&undo))?;
    }
    Ok(())
}

impl Observers {
    /// Shows `observer` the regions that exist, and then keeps it. If it refuses one it is not kept.
    pub fn add(&self, observer: Arc<dyn Observer>) -> Result<()> {
        let mut state = self.0.lock();
        all_or_none(&state.regions, |region| observer.born(region), |region| observer.ended(region))?;
        state.observers.push(observer);
        Ok(())
    }

    /// Ends every region for `observer` alone, and forgets it.
    pub fn remove(&self, observer: &Arc<dyn Observer>) {
        let mut state = self.0.lock();
        if let Some(index) = state.observers.iter().position(|other| Arc::ptr_eq(other, observer)) {
            state.observers.remove(index);
            state.regions.iter().for_each(|region| observer.ended(region));
        }
    }

    pub(crate) fn born(&self, region: &Arc<Region>) -> Result<()> {
        let mut state = self.0.lock();
        all_or_none(&state.observers, |observer| observer.born(region), |observer| observer.ended(region))?;
        state.regions.push(region.clone());
        Ok(())
    }

    pub(crate) fn ended(&self, region: &Region) {
        let mut state = self.0.lock();
        state.regions.retain(|other| other.id() != region.id());
        state.observers.iter().rev().for_each(|observer| observer.ended(region));
    }
}
