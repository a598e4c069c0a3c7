//! The memory that two ranks share for one link: shared-memory version 1.
//!
//! ```text
//! mailbox = half written by the lower rank, half written by the higher
//! half    = control (4 × 128 B) | 4 slots | stream ring
//! slot    = mark | 7 words | payload          mark = frame number << 32 | payload length
//! ```
//! Slots need no flow control: a side sends a frame only after it has received all but one of those that
//! answer its earlier ones, so the peer is done with the slot that is reused.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossdock_core::Result;
use crossdock_core::frame::Words;
use crossdock_memory::{Mapping, Span};

use super::{Frame, inline_limit, malformed};

const SLOTS: u32 = 4;
const FRAME: usize = 64;

/// Two cache lines, because CPUs fetch them in pairs.
#[repr(C, align(128))]
pub(super) struct Line(pub AtomicU64, pub AtomicU64);

#[repr(C)]
pub(super) struct Control {
    /// Set while the half's writer sleeps; the peer clears it and rings. Then the CPU it last posted from, plus one.
    pub asleep: Line,
    /// Whether the writer has given up its call, and how many notices it has sent.
    pub news: Line,
    /// Stream bytes written to this half, and read from the other.
    pub written: Line,
    pub read: Line,
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    inline: usize,
    pub ring: usize,
}

impl Layout {
    /// The rings of a rank's links together stay near the size of a core's own cache.
    pub fn new(size: usize) -> Self {
        Self { inline: inline_limit(true, size), ring: ((1 << 20) / size.next_power_of_two()).max(64 << 10) }
    }

    fn slot(self) -> usize {
        2 * FRAME + self.inline
    }

    fn half(self) -> usize {
        (size_of::<Control>() + SLOTS as usize * self.slot() + self.ring).next_multiple_of(4096)
    }

    pub fn len(self) -> usize {
        2 * self.half()
    }
}

pub(super) struct Mailbox {
    _mapping: Mapping,
    layout: Layout,
    ours: Span,
    theirs: Span,
    posted: u32,
    received: u32,
}

impl Mailbox {
    pub fn open(fd: impl AsFd, layout: Layout, lower: bool) -> std::io::Result<Self> {
        let mapping = Mapping::new(fd, layout.len())?;
        let half = |second: bool| mapping.span().part(usize::from(second) * layout.half(), layout.half());
        // Frame numbers start just short of wrapping, so that every run exercises it. A new slot's mark
        // of zero is overwritten before frame zero is awaited.
        let first = 0u32.wrapping_sub(16 * SLOTS);
        Ok(Self {
            ours: half(!lower),
            theirs: half(lower),
            _mapping: mapping,
            layout,
            posted: first,
            received: first,
        })
    }

    #[inline]
    pub fn ours(&self) -> &Control {
        // SAFETY: a half is page-aligned, starts with a `Control` of atomics, and lives as long as `self`.
        unsafe { &*self.ours.pointer().cast() }
    }

    #[inline]
    pub fn theirs(&self) -> &Control {
        // SAFETY: as in `ours`.
        unsafe { &*self.theirs.pointer().cast() }
    }

    #[inline]
    fn slot(&self, half: Span, number: u32) -> (&[AtomicU64; 8], Span) {
        let slot = half
            .part(size_of::<Control>() + (number % SLOTS) as usize * self.layout.slot(), self.layout.slot());
        // SAFETY: the slot is aligned and inside the mapping, and its first line is used only as atomics.
        (unsafe { &*slot.pointer().cast() }, slot.part(FRAME, self.layout.inline))
    }

    /// Where the next frame's payload goes.
    #[inline]
    pub fn next_payload(&self) -> Span {
        self.slot(self.ours, self.posted).1
    }

    #[inline]
    pub fn post(&mut self, words: &Words, payload: usize) {
        let ([mark, rest @ ..], _) = self.slot(self.ours, self.posted);
        rest.iter().zip(words).for_each(|(slot, &word)| slot.store(word, Relaxed));
        // Release: the words and the payload, before the mark that `receive` acquires.
        mark.store(u64::from(self.posted) << 32 | payload as u64, Release);
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline]
    pub fn receive(&mut self) -> Result<Option<Frame>> {
        let ([mark, rest @ ..], room) = self.slot(self.theirs, self.received);
        let mark = mark.load(Acquire);
        if (mark >> 32) as u32 != self.received {
            return Ok(None);
        }
        let payload =
            room.get(0, mark as u32 as usize).ok_or_else(|| malformed("a frame larger than its slot"))?;
        let frame = Frame { words: rest.each_ref().map(|word| word.load(Relaxed)), payload };
        self.received = self.received.wrapping_add(1);
        Ok(Some(frame))
    }

    /// At most a quarter of the ring, so that the two sides work at once.
    fn ring_part(&self, half: Span, position: u64, len: usize) -> Span {
        let ring = self.layout.ring;
        half.part(half.len - ring, ring).part(position as usize % ring, len.min(ring / 4))
    }

    /// Free space in the outgoing ring.
    pub fn writable(&self) -> Span {
        let written = self.ours().written.0.load(Relaxed);
        // Acquire: the peer's reads, before this side overwrites them.
        let unread = written.wrapping_sub(self.theirs().read.0.load(Acquire));
        self.ring_part(self.ours, written, self.layout.ring.saturating_sub(unread as usize))
    }

    /// Unread bytes in the incoming ring.
    pub fn readable(&self) -> Span {
        let read = self.ours().read.0.load(Relaxed);
        // Acquire: the bytes that the peer's count covers.
        self.ring_part(self.theirs, read, self.theirs().written.0.load(Acquire).wrapping_sub(read) as usize)
    }
}

impl Line {
    /// Adds to a count that only this side writes, releasing the bytes that it covers.
    pub fn advance(&self, bytes: usize) {
        self.0.store(self.0.load(Relaxed).wrapping_add(bytes as u64), Release);
    }
}
