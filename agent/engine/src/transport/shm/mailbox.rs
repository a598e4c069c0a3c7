//! The memory that two ranks share for one link. Each makes and writes one half, so neither waits for the other.
//!
//! ```text
//! half = control (4 × 128 B) | 256 heads | ring of payloads | ring of the stream
//! head = mark | 7 words          mark = frame number << 48 | frames popped << 32 | payload length
//! ```
//! Payloads lie one after another, each from the start of a cache line. One that would pass the ring's end goes to
//! its start. Each mark says how many of the peer's frames have been popped, so a steady call reads no other line.
//!
//! A payload that goes to several peers may instead lie in a slot of the sender's *common*, which all of them map.

use crossdock_core::Result;
use crossdock_core::frame::Words;
use crossdock_memory::Span;

use super::ordering::{Control, Head, Side};
use crate::transport::{Frame, malformed};

const LINE: usize = 64;
const HEADS: usize = 256;
pub(super) const FRAME_LIMIT: usize = 16 << 10;
const PAYLOADS: usize = 4 * FRAME_LIMIT;
/// Set in a mark's length if the payload went to the ring's start though there was room after the last.
const REWOUND: usize = 1 << 31;
/// Set there, with the slot's number, if it is in the common.
const IN_COMMON: usize = 1 << 30;
const SLOT_SHIFT: usize = 28;
pub(crate) const SLOTS: usize = 4;
pub(super) const COMMON: usize = SLOTS * FRAME_LIMIT;
/// A multiple of every common page size, since halves are mapped one by one.
const GRAIN: usize = 64 << 10;
const FIRST_PAYLOAD: usize = size_of::<Control>() + HEADS * LINE;
const _: () =
    assert!(size_of::<Head>() == LINE && size_of::<Control>() == 4 * 128 && COMMON.is_multiple_of(GRAIN));

#[derive(Clone, Copy)]
pub(in crate::transport) struct Layout {
    ring: usize,
}

impl Layout {
    /// The rings of a rank's links together stay near the size of a core's own cache.
    pub fn new(ranks: usize) -> Self {
        Self { ring: ((1 << 20) / ranks.next_power_of_two()).max(64 << 10) }
    }

    pub fn half(self) -> usize {
        (FIRST_PAYLOAD + PAYLOADS + self.ring).next_multiple_of(GRAIN)
    }
}

/// Where a payload of `len` bytes starts, if the one before it ended at `end`. Both count from the link's first.
#[inline]
fn start_after(end: u32, len: usize, rewinds: bool) -> u32 {
    let offset = end as usize % PAYLOADS;
    if rewinds || offset + len > PAYLOADS { end.wrapping_add((PAYLOADS - offset) as u32) } else { end }
}

#[inline]
fn end_of(start: u32, len: usize) -> u32 {
    start.wrapping_add(len.next_multiple_of(LINE) as u32)
}

/// Starts a payload on its way from the peer's cache while the headers are checked.
#[inline]
fn prefetch(_payload: Span) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0.._payload.len.min(4096)).step_by(LINE) {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        let line = _payload.pointer().wrapping_add(offset).cast();
        // SAFETY: every x86-64 has it, and it cannot fault. The second level can have more lines on their way.
        unsafe {
            if offset < 512 { _mm_prefetch::<_MM_HINT_T0>(line) } else { _mm_prefetch::<_MM_HINT_T1>(line) }
        };
    }
}

/// Its owner keeps both halves mapped.
pub(super) struct Mailbox {
    layout: Layout,
    ours: Span,
    /// Absent until the peer has opened the link too.
    theirs: Option<Span>,
    their_common: Span,
    /// For each slot of this rank's common, the latest frame that lies there, until the peer has popped it.
    pins: [Option<u16>; SLOTS],
    /// Stands in for the peer's until then.
    blank: Box<Control>,
    posted: u16,
    /// How many of those the peer is known to have popped.
    acknowledged: u16,
    /// By head: where the payloads before that frame's end.
    ends: [u32; HEADS],
    popped: u16,
    /// Where the popped payloads end, and where the one that was peeked at does.
    read_end: u32,
    peeked_end: u32,
}

/// Frame numbers start just short of wrapping, so that every run exercises it. A new head's mark of zero is
/// overwritten before frame zero is awaited.
const FIRST: u16 = 0u16.wrapping_sub(2 * HEADS as u16);

impl Mailbox {
    /// # Safety
    /// `ours` is a zeroed half that starts a page and outlives this.
    pub unsafe fn new(layout: Layout, ours: Span) -> Self {
        Self {
            layout,
            ours,
            theirs: None,
            their_common: Span::EMPTY,
            pins: [None; SLOTS],
            blank: Box::default(),
            posted: FIRST,
            acknowledged: FIRST,
            ends: [0; HEADS],
            popped: FIRST,
            read_end: 0,
            peeked_end: 0,
        }
    }

    /// # Safety
    /// `theirs` is a half that starts a page, `common` is a whole one, and both outlive this.
    pub unsafe fn complete(&mut self, theirs: Span, common: Span) {
        (self.theirs, self.their_common) = (Some(theirs), common);
    }

    #[inline]
    pub fn is_complete(&self) -> bool {
        self.theirs.is_some()
    }

    #[inline]
    pub fn side(&self) -> Side<'_> {
        // SAFETY: a half is page-aligned, starts with a `Control` of atomics, and lives as long as `self`.
        let control = |half: Span| unsafe { &*half.pointer().cast() };
        Side { ours: control(self.ours), theirs: self.theirs.map_or(&self.blank, control) }
    }

    #[inline]
    fn head(&self, half: Span, number: u16) -> &Head {
        // SAFETY: the head is aligned and inside the half, and is used only as atomics.
        unsafe { &*half.pointer().add(size_of::<Control>() + number as usize % HEADS * LINE).cast() }
    }

    #[inline]
    fn payload(half: Span, start: u32, len: usize) -> Span {
        half.part(FIRST_PAYLOAD + start as usize % PAYLOADS, len)
    }

    /// Believes a count only as far as it lies between what was known and what was posted.
    #[inline]
    fn acknowledge(&mut self, popped: u16) {
        if popped.wrapping_sub(self.acknowledged) <= self.posted.wrapping_sub(self.acknowledged) {
            self.acknowledged = popped;
        }
    }

    #[inline]
    fn has_room(&self, end: u32) -> bool {
        (self.posted.wrapping_sub(self.acknowledged) as usize) < HEADS - 1
            && end.wrapping_sub(self.ends[self.acknowledged as usize % HEADS]) as usize <= PAYLOADS
    }

    /// # Safety
    /// `payload` is readable, and within the limit.
    #[inline]
    pub unsafe fn post(&mut self, words: &Words, payload: Span) -> bool {
        let before = self.ends[self.posted as usize % HEADS];
        // Calls that take turns then keep to a few lines, which stay in the cores' nearest caches.
        let rewinds = payload.len > 0
            && before as usize % PAYLOADS >= 4 * payload.len.next_multiple_of(LINE)
            && self.posted.wrapping_sub(self.acknowledged) <= 1
            && self.has_room(end_of(start_after(before, payload.len, true), payload.len));
        let start = start_after(before, payload.len, rewinds);
        let end = end_of(start, payload.len);
        if !self.has_room(end) {
            self.acknowledge(FIRST.wrapping_add(self.side().peer_popped() as u16));
            if !self.has_room(end) {
                return false;
            }
        }
        let room = Self::payload(self.ours, start, payload.len);
        // SAFETY: the caller vouches for the payload, and the peer is done with this part of the ring.
        unsafe { room.pointer().copy_from_nonoverlapping(payload.pointer(), room.len) };
        self.head(self.ours, self.posted).publish(
            self.posted,
            self.popped,
            words,
            payload.len | if rewinds { REWOUND } else { 0 },
        );
        self.posted = self.posted.wrapping_add(1);
        self.ends[self.posted as usize % HEADS] = end;
        true
    }

    /// Posts the `len` bytes that start a slot of the common.
    #[inline]
    pub fn post_common(&mut self, words: &Words, slot: usize, len: usize) -> bool {
        let end = self.ends[self.posted as usize % HEADS];
        if !self.has_room(end) {
            return false;
        }
        self.head(self.ours, self.posted).publish(
            self.posted,
            self.popped,
            words,
            IN_COMMON | slot << SLOT_SHIFT | len,
        );
        (self.pins[slot], self.posted) = (Some(self.posted), self.posted.wrapping_add(1));
        self.ends[self.posted as usize % HEADS] = end;
        true
    }

    /// Whether the peer may still read that slot.
    #[inline]
    pub fn pins(&mut self, slot: usize) -> bool {
        let Some(frame) = self.pins[slot] else { return false };
        // A frame so old that its number has come round again only keeps the slot for a moment longer.
        let is_unread =
            |this: &Self| frame.wrapping_sub(this.acknowledged) < this.posted.wrapping_sub(this.acknowledged);
        if is_unread(self) {
            self.acknowledge(FIRST.wrapping_add(self.side().peer_popped() as u16));
        }
        self.pins[slot] = is_unread(self).then_some(frame);
        self.pins[slot].is_some()
    }

    #[inline]
    pub fn peek(&mut self, frame: &mut Option<Frame>) -> Result<()> {
        let Some(theirs) = self.theirs else { return Ok(()) };
        let Some((words, popped, len)) = self.head(theirs, self.popped).receive(self.popped) else {
            return Ok(());
        };
        let (marks, len) = (len, len % (1 << SLOT_SHIFT));
        if len > FRAME_LIMIT {
            return Err(malformed("a frame over the limit"));
        }
        let start = start_after(self.read_end, len, marks & REWOUND != 0);
        let (payload, end) = match marks & IN_COMMON {
            0 => (Self::payload(theirs, start, len), end_of(start, len)),
            _ => (self.their_common.part((marks >> SLOT_SHIFT) % SLOTS * FRAME_LIMIT, len), self.read_end),
        };
        prefetch(payload);
        self.acknowledge(popped);
        self.peeked_end = end;
        *frame = Some(Frame { words, payload });
        Ok(())
    }

    /// Whether a frame waits.
    pub fn has_input(&self) -> bool {
        self.theirs.is_some_and(|theirs| self.head(theirs, self.popped).receive(self.popped).is_some())
    }

    #[inline]
    pub fn pop(&mut self) {
        (self.popped, self.read_end) = (self.popped.wrapping_add(1), self.peeked_end);
        self.side().count_popped();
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
        self.theirs
            .map_or(Span::EMPTY, |theirs| self.ring_part(theirs, self.side().readable(self.layout.ring)))
    }
}
