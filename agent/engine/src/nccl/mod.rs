//! One communicator's NCCL communicator, and the thread that watches the work which calls leave with it.
//!
//! Only that thread aborts or frees it. Either can hang, and so nothing waits for it without a deadline.
#![allow(unsafe_code)]

mod diagnosis;

use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossdock_core::{Departure, Error, ErrorKind, Op, Rank, Result};
use crossdock_cuda::nccl::{Communicator, Operation};
use crossdock_cuda::{Event, Gpu, Stream};
use crossdock_memory::ledger::{LaneSlot, RECENT, now, state};
use crossdock_memory::{Home, Observer, Observers, Region, Span};
pub(crate) use diagnosis::{apply_policy, describe, machine_id, with_remedy};
use parking_lot::{Condvar, Mutex};

use crate::{Channel, Membership};

const LOOK: Duration = Duration::from_millis(5);
/// How long a leaving rank gives NCCL to flush and free.
const SHUTDOWN: Duration = Duration::from_secs(5);

/// A call that has returned, but whose work the GPU has not finished.
pub(crate) struct Unconfirmed {
    pub event: Event,
    pub op: Op,
    pub sequence: u64,
    pub deadline: u64,
}

#[derive(Default)]
struct State {
    communicator: Option<Communicator>,
    unconfirmed: VecDeque<Unconfirmed>,
    /// By region. A region is registered by the next launch, when NCCL is known to be idle.
    regions: HashMap<u64, (Span, Option<usize>)>,
    closing: bool,
    closed: bool,
}

pub(crate) struct NcclLink {
    pub gpu: &'static Gpu,
    membership: Arc<Membership>,
    members: Vec<Rank>,
    lane: Arc<LaneSlot>,
    state: Mutex<State>,
    changed: Condvar,
}

impl NcclLink {
    pub fn start(channel: &Channel, communicator: Communicator, gpu: &'static Gpu) -> Result<Arc<Self>> {
        let link = Arc::new(Self {
            gpu,
            membership: channel.membership.clone(),
            members: channel.members.clone(),
            lane: channel.lane.clone(),
            state: Mutex::new(State { communicator: Some(communicator), ..State::default() }),
            changed: Condvar::new(),
        });
        let (watched, memory) = (link.clone(), channel.memory.clone());
        let watch = move || {
            watched.watch(|| memory.exits_on_unconfirmed_failure.load(Relaxed));
            memory.observers.remove(&(watched as Arc<dyn Observer>));
        };
        std::thread::Builder::new()
            .name("crossdock-nccl".into())
            .spawn(watch)
            .map_err(|error| Error::other(format!("cannot start a thread: {error}")))?;
        Ok(link)
    }

    pub fn observe(self: &Arc<Self>, observers: &Observers) -> Result<()> {
        observers.add(self.clone())
    }

    fn ended(&self) -> Error {
        self.membership.check().err().unwrap_or_else(|| Error::other("NCCL has been shut down"))
    }

    pub fn is_ready(&self) -> Result<bool> {
        let ready = self.state.lock().communicator.as_ref().map(Communicator::is_ready);
        ready.ok_or_else(|| self.ended())?.map_err(|error| self.membership.explain(error, &self.members))
    }

    /// # Safety
    /// As for [`Communicator::launch`].
    pub unsafe fn launch(&self, operation: Operation<'_>, stream: Stream) -> Result<()> {
        let mut state = self.state.lock();
        let State { communicator: Some(communicator), regions, .. } = &mut *state else {
            return Err(self.ended());
        };
        for (span, registration) in regions.values_mut().filter(|(_, registration)| registration.is_none()) {
            // SAFETY: `ended` deregisters it.
            let outcome = unsafe { communicator.register(*span) };
            let warn = |error: Error| {
                self.membership.agent.note("nccl registration", &error.message, "NcclUnregistered")
            };
            *registration = Some(outcome.map_err(warn).unwrap_or(0));
        }
        // SAFETY: the caller vouches for the operation.
        unsafe { communicator.launch(operation, stream) }
    }

    pub fn leave_unconfirmed(&self, call: Unconfirmed) {
        self.lane.calls[call.sequence as usize % RECENT].state.set(state::ENQUEUED);
        self.state.lock().unconfirmed.push_back(call);
    }

    /// Whether the GPU has finished every call. An aborted kernel finishes too, so ask the epoch afterwards.
    pub fn confirm(&self) -> Result<bool> {
        let mut state = self.state.lock();
        while let Some(call) = state.unconfirmed.front() {
            let passed = call.event.has_passed()?;
            state.communicator.as_ref().ok_or_else(|| self.ended())?.is_ready()?;
            if !passed {
                return Ok(false);
            }
            self.settle(call, state::COMPLETED);
            state.unconfirmed.pop_front();
        }
        Ok(true)
    }

    fn settle(&self, call: &Unconfirmed, outcome: u64) {
        let entry = &self.lane.calls[call.sequence as usize % RECENT];
        if entry.sequence.get() == call.sequence {
            entry.state.set(outcome);
        }
    }

    /// Why the oldest unconfirmed call will never finish, if it will not.
    fn trouble(&self) -> Option<Error> {
        let confirmed = self.confirm();
        let (op, sequence, deadline) =
            self.state.lock().unconfirmed.front().map(|call| (call.op, call.sequence, call.deadline))?;
        let is_lost =
            |rank: &Rank| self.membership.departure(*rank).is_some_and(|how| how != Departure::Left);
        let lost: Vec<Rank> = self.members.iter().copied().filter(is_lost).collect();
        let cause = match confirmed {
            Err(error) => self.membership.explain(error, &self.members),
            Ok(_) if !lost.is_empty() => self.membership.lost(lost[0], &lost),
            Ok(_) if now() >= deadline => {
                let others = self.members.iter().copied().filter(|&rank| rank != self.membership.rank);
                Error::new(ErrorKind::Timeout, others, "the GPU did not finish it by its deadline")
            }
            Ok(_) => return None,
        };
        Some(self.membership.fatal(cause).context(format_args!(
            "{op} #{sequence} in group {}, after it had returned",
            self.membership.spec.key
        )))
    }

    fn watch(&self, exits: impl Fn() -> bool) {
        self.gpu.allow_queries_during_capture();
        loop {
            if let Some(cause) = self.trouble() {
                self.membership.fail(cause, || ());
            }
            let mut state = self.state.lock();
            if self.membership.has_ended() || (state.closing && state.unconfirmed.is_empty()) {
                break;
            }
            self.changed.wait_for(&mut state, LOOK);
        }
        let _ = self.confirm();
        let mut state = self.state.lock();
        let (communicator, unconfirmed, closing) =
            (state.communicator.take(), std::mem::take(&mut state.unconfirmed), state.closing);
        drop(state);
        let cause = self.ended();
        unconfirmed.iter().for_each(|call| self.settle(call, state::FAILED + cause.kind as u64));
        if !unconfirmed.is_empty() && exits() {
            let _ = writeln!(
                std::io::stderr(),
                "crossdock: {cause}; ending the process, so that nothing uses that call's output"
            );
            // SAFETY: nothing else must run: exit handlers would release the stream or wait for it.
            unsafe { libc::_exit(1) };
        }
        if let Some(mut communicator) = communicator {
            let orderly = closing && unconfirmed.is_empty() && finalize(&mut communicator);
            if orderly { communicator.destroy() } else { communicator.abort() }
        }
        self.state.lock().closed = true;
        self.changed.notify_all();
    }

    /// Lets the unconfirmed calls finish, each within its deadline, and then shuts NCCL down.
    pub fn close(&self, wait: bool) {
        let mut state = self.state.lock();
        state.closing = true;
        self.changed.notify_all();
        while wait && !state.unconfirmed.is_empty() && !self.membership.has_ended() {
            self.changed.wait_for(&mut state, LOOK);
        }
        self.changed.wait_while_for(
            &mut state,
            |state| wait && !state.closed,
            if self.membership.has_ended() { SHUTDOWN / 5 } else { SHUTDOWN },
        );
    }
}

/// Whether NCCL shut down in time and without an error.
fn finalize(communicator: &mut Communicator) -> bool {
    let deadline = now() + SHUTDOWN.as_nanos() as u64;
    let mut ready = communicator.finalize().and_then(|()| communicator.is_ready());
    while ready == Ok(false) && now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
        ready = communicator.is_ready();
    }
    ready == Ok(true)
}

impl Observer for NcclLink {
    fn born(&self, region: &Region) -> Result<()> {
        if region.home() == (Home::Device { gpu: self.gpu.ordinal }) {
            self.state.lock().regions.insert(region.id(), (region.span(), None));
        }
        Ok(())
    }

    fn ended(&self, region: &Region) {
        let mut state = self.state.lock();
        let Some((_, Some(registration @ 1..))) = state.regions.remove(&region.id()) else { return };
        // A launch from another thread may be under way inside NCCL.
        while state.communicator.as_ref().is_some_and(|communicator| communicator.is_ready() == Ok(false)) {
            self.changed.wait_for(&mut state, Duration::from_micros(100));
        }
        if let Some(communicator) = &mut state.communicator {
            // SAFETY: it was this communicator's, and has just been forgotten.
            unsafe { communicator.deregister(registration) };
        }
    }
}
