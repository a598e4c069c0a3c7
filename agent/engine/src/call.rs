//! A call in flight: what it may use, and what it holds until it has ended.
#![allow(unsafe_code)]

use std::any::Any;
use std::os::fd::AsFd;
use std::sync::Arc;

use crossdock_core::frame::Place;
use crossdock_core::{Direction, Error, Op, Rank, Result, Transport};
use crossdock_memory::fork::Private;
use crossdock_memory::{Block, Kind, Region, Span};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::copy::Load;
use crate::device::{Copier, Traits};
use crate::executor::Stop;
use crate::group::Group;
use crate::launches;
use crate::leg::Leg;
use crate::links::Links;
use crate::memory::{DEADLINE, NO_STREAM};
use crossdock_memory::ledger::now;

/// Host bytes copied between looks at the deadline and the epoch: a few milliseconds' worth.
pub(crate) const STRIDE: usize = 32 << 20;
/// From this size a copy is made without the lock, so that other threads' calls go on.
const LONG_COPY: usize = 256 << 10;

/// What a frame of a call is for.
#[derive(Clone, Copy)]
pub(crate) enum Round {
    Header,
    Answer,
    /// This rank has finished with the peer's memory, or has filled its window.
    Done,
    /// The window or the tray may be filled again.
    Drained,
    Checksum,
    Climb,
    /// NCCL has failed to start somewhere.
    Alarm,
    /// A pipe's, which uses the next tag too.
    Bytes,
}

/// How a call reaches its peers.
#[derive(Clone, Copy)]
pub(crate) struct Line<'a> {
    pub group: &'a Group,
    pub links: &'a Links,
    /// Ties frames to this epoch, communicator and call. Its low four bits are free.
    pub stamp: u64,
}

impl Line<'_> {
    #[inline]
    pub fn tag(&self, round: Round) -> u64 {
        self.stamp + round as u64
    }

    /// A failure that is most often the death of one of `suspects`.
    pub fn unexplained(&self, error: Error, suspects: &[Rank]) -> Stop {
        Stop::Unexplained { error, suspects: suspects.to_vec(), awaited: suspects.to_vec() }
    }
}

/// What must outlast a failed call's future, since a peer, a NIC or the GPU may still be using it.
#[derive(Default)]
pub(crate) struct Holdings {
    /// An exchange's output, and a reduction's, where they come from the pool.
    pub output: Option<Block>,
    pub result: Option<Block>,
    pub scratch: Vec<Block>,
    /// Memory that peers have been told to write, and those peers' sockets.
    pub exposed: Vec<Span>,
    pub writers: Vec<Arc<Private>>,
    pub mapped: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Holdings {
    /// Keeps what peers were told to write from reuse until they have closed their links, since a stopped one may
    /// wake and write.
    pub fn quarantine(&mut self) {
        let writers = Arc::new(std::mem::take(&mut self.writers));
        for span in self.exposed.drain(..) {
            let writers = writers.clone();
            let cleared = move || writers.iter().all(|socket| has_hung_up(socket));
            Region::containing(span.address, span.len).inspect(|region| region.taint(span, cleared));
        }
    }
}

fn has_hung_up(socket: &Private) -> bool {
    let mut fds = [PollFd::from_borrowed_fd(socket.as_fd(), PollFlags::RDHUP)];
    poll(&mut fds, Some(&Timespec::default())) == Ok(1)
}

/// What carried the outgoing blocks of a call, where that was not the link's frames or stream.
#[derive(Default)]
pub(crate) struct Carried {
    pub by_nccl: bool,
    pub others: Vec<(usize, Transport)>,
}

pub struct Call<'a> {
    pub(crate) line: Line<'a>,
    pub(crate) op: Op,
    pub(crate) sequence: u64,
    pub(crate) deadline: u64,
    pub(crate) place: launches::Place,
    pub(crate) copier: Copier<'a>,
    /// Set once the call has a GPU.
    pub(crate) gpu: Option<Traits>,
    /// Kept from call to call, so that a small one allocates none.
    pub(crate) spare_legs: &'a mut Vec<Leg>,
    pub(crate) carried: &'a mut Carried,
    /// When the last rank was seen to have arrived.
    pub(crate) gathered: Option<u64>,
    /// The call has left work with NCCL.
    pub(crate) is_enqueued: bool,
    pub(crate) held: Holdings,
}

impl Call<'_> {
    /// The call's number in its communicator.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Runs what may wait for the agent, or call the user's code, without the lock and within the deadline.
    pub(crate) fn aside<T>(&mut self, work: impl FnOnce(&mut Copier<'_>) -> T) -> T {
        let outer = DEADLINE.replace(self.deadline);
        let result = self.line.links.pulse.aside(|| work(&mut self.copier));
        DEADLINE.set(outer);
        result
    }

    /// Takes the GPU, if either kind of memory is a GPU's.
    ///
    /// # Safety
    /// `stream` is then a stream of that GPU's primary context.
    #[inline]
    pub(crate) unsafe fn enter(&mut self, from: Kind, to: Kind, stream: usize) -> Result<()> {
        if from.gpu().or(to.gpu()).is_none() {
            self.line.group.engine.launches.leave(self.place);
        } else if self.gpu.is_none() {
            // SAFETY: the caller vouches for the stream.
            self.gpu = Some(self.aside(|copier| unsafe { copier.device.enter(from, to, stream) })?);
        }
        if self.is_captured() {
            let (group, on_gpu) = (self.line.group, from.gpu().and(to.gpu()).is_some());
            if !on_gpu
                || self.op == Op::Plan
                || group.running_nccl().is_none()
                || group.memory.spec.debug.checksum
            {
                return Err(Error::invalid(
                    "the call was made during CUDA graph capture, which only a plan's calls allow, and collectives \
                     once an earlier one has gone through NCCL",
                ));
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_captured(&self) -> bool {
        self.gpu.is_some_and(|gpu| gpu.is_captured)
    }

    /// Memory from the GPU's pool, or the host's.
    #[inline]
    pub(crate) fn allocate(&mut self, len: usize, on_gpu: bool) -> Result<Block> {
        let memory = &self.line.group.memory;
        match on_gpu {
            true => self.aside(|copier| copier.device.allocate(len)),
            false => match memory.host_pool(None)?.allocate_warm(len, NO_STREAM) {
                Some(block) => Ok(block),
                None => self.aside(|_| memory.allocate_host(len, None)),
            },
        }
    }

    /// Memory for the call's own use, which it holds.
    pub(crate) fn scratch(&mut self, len: usize, on_gpu: bool) -> Result<Span> {
        if len == 0 {
            return Ok(Span::EMPTY);
        }
        let mut block = self.allocate(len, on_gpu)?;
        if self.gpu.is_some() && !on_gpu {
            self.copier.device.fence(&mut block);
        }
        let span = block.span();
        self.held.scratch.push(block);
        Ok(span)
    }

    /// Copies into an output.
    ///
    /// # Safety
    /// As for [`Copier::copy`]. The call waits for its copies before it ends.
    pub(crate) async unsafe fn deliver(&mut self, to: Span, from: Span) -> Result<()> {
        // SAFETY: the caller vouches for the spans.
        unsafe {
            if from.len.min(to.len) < LONG_COPY || to.kind.gpu().or(from.kind.gpu()).is_some() {
                return self.copier.deliver(to, from);
            }
            self.make(&[Load::new(to, from, self.copier.outgrows_cache)]).await;
        }
        Ok(())
    }

    /// Makes and counts host copies, in any order.
    ///
    /// # Safety
    /// As for [`Load::make`], and none touches what another writes.
    pub(crate) async unsafe fn make(&mut self, loads: &[Load]) {
        let (helper, bytes) = (&self.line.group.engine.helper, loads.iter().map(|load| load.to.len).sum());
        if bytes == 0 {
            return;
        }
        let shared = helper.piece_of(bytes);
        let piece = shared.unwrap_or(STRIDE / 8);
        let starts = loads.iter().flat_map(|load| (0..load.to.len).step_by(piece).map(move |at| (load, at)));
        let mut nanos = 0;
        for (number, starts) in starts.collect::<Vec<_>>().chunks(STRIDE / piece).enumerate() {
            if number > 0 {
                self.line.links.pulse.breathe().await;
            }
            // SAFETY: the caller vouches for the loads.
            let (make, started) = (|at: usize| unsafe { starts[at].0.make(starts[at].1, piece) }, now());
            match shared {
                Some(_) => self.aside(|_| helper.share(starts.len(), make)),
                None if bytes >= LONG_COPY => self.aside(|_| (0..starts.len()).for_each(make)),
                None => (0..starts.len()).for_each(make),
            }
            nanos += now() - started;
        }
        let made = loads.iter().filter(|load| load.refusal.get().is_none()).map(|load| load.to.len);
        self.copier.count(Direction::HostToHost, made.sum(), nanos);
    }

    /// Waits for the GPU copies made so far.
    pub(crate) async fn finish_copies(&mut self) -> Result<()> {
        let device = &mut self.copier.device;
        let ticket = device.flush()?;
        self.line.links.pulse.until(|| device.has_finished(ticket)).await
    }

    /// Waits for all that is on the call's stream, if it has one.
    pub(crate) async fn await_stream(&mut self) -> Result<()> {
        self.line.links.pulse.until(|| self.gpu.map_or(Ok(true), |_| self.copier.device.is_idle())).await
    }

    /// A part of a peer's region, which stays mapped until the transfer ends.
    pub(crate) fn reach(&mut self, peer: Rank, place: Place, len: usize) -> Result<Span, Stop> {
        let (line, gpu) = (self.line, self.gpu.and_then(|_| self.copier.device.gpu()));
        let reached = line.links.known(peer)?.wire.sharing().map(|near| near.reach(place, len, gpu));
        let gone = || line.unexplained(line.group.membership.closed_by(peer), &[peer]);
        let (span, mapped) = reached.transpose()?.flatten().ok_or_else(gone)?;
        self.held.mapped.push(mapped);
        Ok(span)
    }
}
