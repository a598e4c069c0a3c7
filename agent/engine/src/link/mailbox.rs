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

use crossdock_core::Result;
use crossdock_core::frame::Words;
use crossdock_memory::{Mapping, Span};

use super::ordering::{Control, Head, SLOTS, Side};
use super::{Frame, inline_limit, malformed};

const FRAME: usize = 64;
const _: () = assert!(size_of::<Head>() == FRAME && size_of::<Control>() == 4 * 128);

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

/// Starts a payload on its way from the peer's cache while the headers are checked.
#[inline]
fn prefetch(_payload: Span) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0.._payload.len.min(1024)).step_by(FRAME) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has it, and it cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(_payload.pointer().wrapping_add(offset).cast()) };
    }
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
    pub fn side(&self) -> Side<'_> {
        // SAFETY: a half is page-aligned, starts with a `Control` of atomics, and lives as long as `self`.
        unsafe { Side { ours: &*self.ours.pointer().cast(), theirs: &*self.theirs.pointer().cast() } }
    }

    #[inline]
    fn slot(&self, half: Span, number: u32) -> (&Head, Span) {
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
        self.slot(self.ours, self.posted).0.publish(self.posted, words, payload);
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline]
    pub fn receive(&mut self, frame: &mut Option<Frame>) -> Result<()> {
        let (head, room) = self.slot(self.theirs, self.received);
        let Some((words, len)) = head.receive(self.received) else { return Ok(()) };
        let payload = room.get(0, len).ok_or_else(|| malformed("a frame larger than its slot"))?;
        prefetch(payload);
        self.received = self.received.wrapping_add(1);
        *frame = Some(Frame { words, payload });
        Ok(())
    }

    /// At most a quarter of the ring, so that the two sides work at once.
    fn ring_part(&self, half: Span, (offset, len): (usize, usize)) -> Span {
        let ring = self.layout.ring;
        half.part(half.len - ring, ring).part(offset, len.min(ring / 4))
    }

    /// Free space in the outgoing ring.
    pub fn writable(&self) -> Span {
        self.ring_part(self.ours, self.side().writable(self.layout.ring))
    }

    /// Unread bytes in the incoming ring.
    pub fn readable(&self) -> Span {
        self.ring_part(self.theirs, self.side().readable(self.layout.ring))
    }
}
