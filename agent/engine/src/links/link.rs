//! Shares one transport among all of a rank's operations. Each frame starts with a tag, and frames under one tag
//! keep their order. Whoever looks at the link moves everybody's frames and bytes, so none can block another's.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use crossdock_core::frame::Words;
use crossdock_core::{Error, Rank, Result};
use crossdock_memory::Span;

use super::bulk::{BYTES, Bulk, WRITTEN};
use crate::transport::{Frame, Transport};

/// Carries the start of a payload that is too long for one frame.
const PART: u64 = 3;
/// Frames that no operation has asked for. Of bulletins only the latest is kept, since none may ever be read.
pub(crate) const LETTER: u64 = 4;
pub(crate) const BULLETIN: u64 = 5;
pub(crate) const FIRST_FREE_TAG: u64 = 1 << 63;

type Kept = (Words, Vec<u8>);

pub(crate) struct Link {
    pub peer: Rank,
    pub wire: Box<dyn Transport>,
    pub bulk: Bulk,
    pub bulletin: Option<Words>,
    /// Set when anything moves, and when that may concern another thread. [`super::Links`] passes both on.
    pub(super) moved: bool,
    pub(super) news: bool,
    frame_limit: usize,
    /// The transport's oldest frame, which is read in place unless someone needs what is behind it.
    head: Option<Frame>,
    stash: VecDeque<Kept>,
    letters: VecDeque<Kept>,
    parts: Vec<u8>,
    /// Frames for which the transport had no room.
    backlog: VecDeque<Kept>,
}

impl Link {
    pub(super) fn new(peer: Rank, wire: Box<dyn Transport>) -> Self {
        let (bulk, stash, letters, parts, backlog) = Default::default();
        let frame_limit = wire.frame_limit();
        let (moved, news) = (true, true);
        Self {
            peer,
            wire,
            bulk,
            bulletin: None,
            moved,
            news,
            frame_limit,
            head: None,
            stash,
            letters,
            parts,
            backlog,
        }
    }

    /// Submits a frame with a copy of `payload`, of any length. It has left once [`Self::flush`] says so.
    #[inline]
    pub fn post(&mut self, words: &Words, payload: &[u8]) {
        self.moved = true;
        if payload.len() > self.frame_limit {
            return self.post_in_parts(words, payload);
        }
        let is_clear = self.backlog.is_empty() && !self.bulk.is_writing();
        // SAFETY: the payload is a slice within the limit.
        if !(is_clear && unsafe { self.wire.post(words, Span::of(payload)) }) {
            self.backlog.push_back((*words, payload.to_vec()));
        }
    }

    /// [`Self::post`], where the payload also starts a slot that this rank's links share.
    #[inline]
    pub fn post_slot(&mut self, words: &Words, payload: &[u8], slot: usize) {
        let is_clear = self.backlog.is_empty() && !self.bulk.is_writing();
        match is_clear && self.wire.sharing().is_some_and(|near| near.post_slot(words, slot, payload.len())) {
            true => self.moved = true,
            false => self.post(words, payload),
        }
    }

    /// Submits a frame within the limit only if the transport takes it now.
    #[inline]
    pub fn try_post(&mut self, words: &Words, payload: &[u8]) -> bool {
        let is_clear = payload.len() <= self.frame_limit && self.flush() && !self.bulk.is_writing();
        // SAFETY: the payload is a slice within the limit.
        let is_posted = is_clear && unsafe { self.wire.post(words, Span::of(payload)) };
        self.moved |= is_posted;
        is_posted
    }

    #[cold]
    fn post_in_parts(&mut self, words: &Words, payload: &[u8]) {
        let (parts, last) = payload.split_at((payload.len() - 1) / self.frame_limit * self.frame_limit);
        parts.chunks(self.frame_limit).for_each(|part| self.post(&[PART, 0, 0, 0, 0, 0, 0], part));
        self.post(words, last);
    }

    /// Pushes on frames and bulk bytes, and says whether every frame has left this process.
    #[inline]
    pub fn flush(&mut self) -> bool {
        if !self.backlog.is_empty() || self.bulk.has_output() {
            self.push();
        }
        self.wire.flush() && self.backlog.is_empty()
    }

    fn push(&mut self) {
        while let Some((words, payload)) = self.backlog.front().filter(|_| !self.bulk.is_writing())
            // SAFETY: the payload is a slice within the limit.
            && unsafe { self.wire.post(words, Span::of(payload)) }
        {
            self.backlog.pop_front();
            (self.moved, self.news) = (true, true);
        }
        // Frames go first, or a large block would hold up every other call.
        if (self.backlog.is_empty() || self.bulk.is_writing()) && self.bulk.push(&mut *self.wire) {
            (self.moved, self.news) = (true, true);
        }
    }

    /// Whether anything has since the link was lent.
    pub fn has_moved(&self) -> bool {
        self.moved
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The oldest frame under `tag`, if one has come. It stays the oldest until [`Self::pop`].
    #[inline(always)]
    pub fn peek(&mut self, tag: u64) -> Result<Option<(&Words, &[u8])>> {
        if let Some(at) = self.kept(tag).iter().position(|(words, _)| words[0] == tag) {
            let (words, payload) = &self.kept(tag)[at];
            return Ok(Some((words, payload)));
        }
        if self.head.as_ref().is_none_or(|head| head.words[0] != tag) && self.receive(tag)? {
            return Ok(self.kept(tag).back().map(|(words, payload)| (words, &payload[..])));
        }
        // SAFETY: the transport keeps the payload until it is popped, which needs `self` again.
        let payload =
            |frame: &Frame| unsafe { std::slice::from_raw_parts(frame.payload.pointer(), frame.payload.len) };
        Ok(self.head.as_ref().filter(|head| head.words[0] == tag).map(|head| (&head.words, payload(head))))
    }

    /// Drops the frame that [`Self::peek`] last gave for `tag`.
    #[inline]
    pub fn pop(&mut self, tag: u64) {
        self.moved = true;
        if let Some(at) = self.kept(tag).iter().position(|(words, _)| words[0] == tag) {
            self.kept(tag).remove(at);
        } else if self.head.take_if(|head| head.words[0] == tag).is_some() {
            self.wire.pop();
        }
    }

    /// [`Self::peek`] and [`Self::pop`], with the payload dropped.
    #[inline]
    pub fn take(&mut self, tag: u64) -> Result<Option<Words>> {
        let words = self.peek(tag)?.map(|(words, _)| *words);
        words.inspect(|_| self.pop(tag));
        Ok(words)
    }

    #[inline]
    fn kept(&mut self, tag: u64) -> &mut VecDeque<Kept> {
        if tag < FIRST_FREE_TAG { &mut self.letters } else { &mut self.stash }
    }

    /// Drops the frames under `tag` that nobody came for.
    pub fn forget(&mut self, tag: u64) {
        self.kept(tag).retain(|(words, _)| words[0] != tag);
    }

    /// Moves all that can move, in both directions.
    pub fn pump(&mut self) -> Result<()> {
        self.receive(PART)?;
        self.flush();
        Ok(())
    }

    /// Reads on until a frame under `wanted` is at the head, or nothing more has come. Returns true if instead it had
    /// to put that frame together, and has kept it.
    #[inline(always)]
    fn receive(&mut self, wanted: u64) -> Result<bool> {
        loop {
            if self.bulk.has_input() && !self.land() {
                return Ok(false);
            }
            if self.head.is_none() {
                self.wire.peek(&mut self.head).map_err(|error| error.or_blame(self.peer))?;
            }
            match self.head.as_ref().map(|head| head.words[0]) {
                None => return Ok(false),
                Some(tag) if tag == wanted && tag != PART && self.parts.is_empty() => return Ok(false),
                Some(tag) => {
                    self.set_aside().map_err(|error: Error| error.or_blame(self.peer))?;
                    if tag == wanted && tag != PART {
                        return Ok(true);
                    }
                }
            }
        }
    }

    /// Returns whether frames can be read again.
    fn land(&mut self) -> bool {
        if self.bulk.land(&mut *self.wire) {
            (self.moved, self.news) = (true, true);
        }
        !self.bulk.is_reading()
    }

    #[inline(never)]
    fn set_aside(&mut self) -> Result<()> {
        let Some(Frame { words, payload }) = self.head.take() else { return Ok(()) };
        // SAFETY: the transport keeps the payload until it is popped.
        self.parts.extend(unsafe { std::slice::from_raw_parts(payload.pointer(), payload.len) });
        self.wire.pop();
        (self.moved, self.news) = (true, true);
        match words[0] {
            PART => {}
            BULLETIN => self.bulletin = Some(words),
            BYTES | WRITTEN => self.bulk.announced(&words)?,
            tag => {
                let payload = std::mem::take(&mut self.parts);
                self.kept(tag).push_back((words, payload));
            }
        }
        Ok(())
    }
}
