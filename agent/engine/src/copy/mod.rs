//! The one place that makes every copy. It takes the direction from the memory, never from a flag.
#![allow(unsafe_code)]

pub mod bypass;
pub mod foreign;

use std::collections::VecDeque;
use std::sync::Arc;

use crossdock_core::{Direction, Error, Result};
use crossdock_cuda::{Event, Piece, Range, Stream};
use crossdock_memory::Span;
use crossdock_memory::ledger::{LaneSlot, now};
use foreign::Permit;

use crate::wait::Wait;

/// Counts the GPU copies queued so far. One has finished once [`Copier::has_finished`] says so.
pub(crate) type Ticket = u64;

struct InFlight {
    start: Event,
    end: Event,
    /// Absent where the copy was made for other ranks, who count it.
    direction: Option<Direction>,
}

pub(crate) struct Copier {
    lane: Arc<LaneSlot>,
    /// Where GPU copies go, so that they follow the caller's work.
    pub stream: Option<Stream>,
    /// Reading the clock costs more than a small copy, so small calls time theirs together.
    pub time_each: bool,
    /// Off while a round's own words, which are no one's payload, are copied.
    pub counts: bool,
    /// Whether the call's output is too large for the cache.
    pub outgrows_cache: bool,
    batch: Vec<Piece>,
    in_flight: VecDeque<InFlight>,
    finished: Ticket,
    /// What the GPU measured for the latest copy that finished.
    pub last_nanos: u64,
}

impl Copier {
    pub fn new(lane: Arc<LaneSlot>) -> Self {
        Self {
            lane,
            stream: None,
            time_each: false,
            counts: true,
            outgrows_cache: false,
            batch: Vec::new(),
            in_flight: VecDeque::new(),
            finished: 0,
            last_nanos: 0,
        }
    }

    /// Copies `from` to the start of `to`. A copy within the host is done on return; one within the GPU
    /// is gathered with others until [`Self::flush`]; the rest are queued.
    ///
    /// # Safety
    /// The spans are valid and apart, `to` is writable, and they stay so until the copy has finished.
    #[inline]
    pub unsafe fn copy(&mut self, to: Span, from: Span) -> Result<()> {
        // SAFETY: the caller vouches for the spans.
        unsafe { self.copy_by(to, from, false) }
    }

    /// [`Self::copy`] into an output, which nothing reads until the call has ended.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    #[inline]
    pub unsafe fn deliver(&mut self, to: Span, from: Span) -> Result<()> {
        // SAFETY: the caller vouches for the spans.
        unsafe { self.copy_by(to, from, self.outgrows_cache) }
    }

    #[inline(always)]
    unsafe fn copy_by(&mut self, to: Span, from: Span, around_cache: bool) -> Result<()> {
        let from = from.part(0, to.len);
        if from.len == 0 {
            return Ok(());
        }
        let direction = from.kind.towards(to.kind);
        let (_range, mut nanos) = (Range::new(direction.label()), 0);
        match direction {
            Direction::HostToHost => {
                let started = self.time_each.then(now);
                // SAFETY: the caller vouches for the spans.
                unsafe {
                    match around_cache && from.len >= bypass::LEAST {
                        true => bypass::copy(to.pointer(), from.pointer(), from.len),
                        false => to.pointer().copy_from_nonoverlapping(from.pointer(), from.len),
                    }
                }
                nanos = started.map_or(0, |started| now() - started);
            }
            // SAFETY: as above.
            _ => unsafe { self.copy_on_gpu(to, from, direction)? },
        }
        if self.counts {
            self.count(direction, from.len as u64, nanos);
        }
        Ok(())
    }

    #[inline(never)]
    unsafe fn copy_on_gpu(&mut self, to: Span, from: Span, direction: Direction) -> Result<()> {
        if direction == Direction::DeviceToDevice {
            self.batch.push(Piece::new(to, from));
            return Ok(());
        }
        // SAFETY: the caller vouches for the spans.
        self.queue(Some(direction), |stream| unsafe { stream.copy(to, from) })
    }

    /// Fills `to` from `offset` in another process's block.
    ///
    /// # Safety
    /// `to` is writable.
    pub unsafe fn fetch(&mut self, to: Span, permit: &Permit, offset: usize) -> std::io::Result<()> {
        let (_range, started) = (Range::new(Direction::HostToHost.label()), now());
        // SAFETY: the caller vouches for the span.
        unsafe { permit.read(to, offset)? };
        self.count(Direction::HostToHost, to.len as u64, now() - started);
        Ok(())
    }

    /// A copy to or from the GPU on an idle stream, timed by the host. After a small copy up, the event
    /// that would time the next copy costs a shared GPU a switch between contexts.
    ///
    /// # Safety
    /// As for [`Self::copy`], and `to` is at least as long as `from`.
    pub unsafe fn copy_and_wait(&mut self, to: Span, from: Span, wait: &mut Wait<'_>) -> Result<()> {
        if from.len == 0 {
            return Ok(());
        }
        let (direction, stream) = (from.kind.towards(to.kind), self.stream()?);
        let (_range, started) = (Range::new(direction.label()), now());
        // SAFETY: the caller vouches for the spans.
        unsafe { stream.copy(to, from)? };
        // A failed call waits for what is in flight, so it must find this.
        wait.until(|| stream.is_idle()).inspect_err(|_| drop(self.queue(None, |_| Ok(()))))?;
        self.count(direction, from.len as u64, now() - started);
        Ok(())
    }

    fn stream(&self) -> Result<Stream> {
        self.stream.ok_or_else(|| Error::other("GPU memory turned up in a call that has no GPU"))
    }

    #[inline]
    pub fn count(&self, direction: Direction, bytes: u64, nanos: u64) {
        self.lane.count(&self.lane.copy_bytes[direction as usize], bytes);
        self.lane.count(&self.lane.copy_nanos[direction as usize], nanos);
    }

    /// Queues GPU work between two events, by which the GPU times it.
    pub fn queue(
        &mut self,
        direction: Option<Direction>,
        work: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<()> {
        let stream = self.stream()?;
        let (_range, start) = (Range::new("launch"), stream.record()?);
        work(stream)?;
        self.in_flight.push_back(InFlight { start, end: stream.record()?, direction });
        Ok(())
    }

    /// Launches the gathered copies as one, and returns the ticket of all that is queued.
    pub fn flush(&mut self) -> Result<Ticket> {
        if !self.batch.is_empty() {
            let mut batch = std::mem::take(&mut self.batch);
            // SAFETY: the callers of `copy` vouched for these.
            self.queue(Some(Direction::DeviceToDevice), |stream| unsafe { stream.copy_pieces(&batch) })?;
            batch.clear();
            self.batch = batch;
        }
        Ok(self.finished + self.in_flight.len() as u64)
    }

    /// Drops the copies that were gathered but not launched.
    pub fn abandon(&mut self) {
        self.batch.clear();
    }

    pub fn has_finished(&mut self, ticket: Ticket) -> Result<bool> {
        while self.finished < ticket {
            let Some(oldest) = self.in_flight.front() else { break };
            if !oldest.end.has_passed()? {
                return Ok(false);
            }
            self.last_nanos = oldest.end.nanos_since(&oldest.start)?;
            if let Some(direction) = oldest.direction {
                self.count(direction, 0, self.last_nanos);
            }
            self.in_flight.pop_front();
            self.finished += 1;
        }
        Ok(true)
    }
}
