//! Blocks that go through their link. GPU memory passes through pinned chunks, so that the copy down, the
//! transfer and the copy up overlap in bounded memory.
#![allow(unsafe_code)]

use crossdock_core::Result;
use crossdock_cuda::StreamFence;
use crossdock_memory::Span;

use super::{Path, Share};
use crate::Call;
use crate::copy::{Copier, Ticket};
use crate::link::Link;
use crate::wait::Step;

/// The most pinned memory for all of a call's chunks, unless that would make them too small to be fast.
const STAGING: usize = 32 << 20;
const CHUNK: std::ops::RangeInclusive<usize> = 32 << 10..=2 << 20;
/// A few microseconds' work, so that a link that becomes ready does not wait long.
const OWN_PIECE: usize = 64 << 10;

/// One direction of one pair.
struct Half {
    block: Span,
    /// Bytes that have gone through the link.
    moved: usize,
    /// Two chunks, where the block is on the GPU.
    staging: Span,
    /// Bytes whose copy down has been queued.
    staged: usize,
    /// The last copy that used each chunk.
    tickets: [Ticket; 2],
}

pub(super) struct Flow {
    outgoing: Half,
    incoming: Half,
}

impl Flow {
    /// Drops the blocks that have found another path since the flow was made.
    pub fn keep_streams(&mut self, share: &Share) {
        for (half, path) in [(&mut self.outgoing, share.outgoing), (&mut self.incoming, share.incoming)] {
            if path != Path::Stream {
                half.block = Span::EMPTY;
            }
        }
    }
}

impl Half {
    fn new(block: Span, streamed: bool) -> Self {
        let block = if streamed { block } else { Span::EMPTY };
        Self { block, moved: 0, staging: Span::EMPTY, staged: 0, tickets: [0; 2] }
    }

    fn needs_staging(&self) -> bool {
        self.block.len > 0 && self.block.kind.gpu().is_some()
    }

    /// The chunk that holds byte `offset`: its number, and its rest from there.
    fn chunk_at(&self, offset: usize) -> (usize, Span) {
        let chunk = self.staging.len / 2;
        let number = offset / chunk % 2;
        (number, self.staging.part(number * chunk, chunk).part(offset % chunk, self.block.len - offset))
    }

    fn advance(&mut self, len: usize) -> Step {
        self.moved += len;
        if len > 0 { Step::Moved } else { Step::Idle }
    }

    /// # Safety
    /// The block and the chunks stay valid until the queued copies have finished.
    unsafe fn send(&mut self, link: &mut Link, copier: &mut Copier) -> Result<Step> {
        let mut next = self.block.part(self.moved, usize::MAX);
        if self.needs_staging() {
            let chunk = self.staging.len / 2;
            while self.staged < self.block.len.min((self.moved / chunk + 2) * chunk) {
                let (number, room) = self.chunk_at(self.staged);
                // SAFETY: the caller vouches for both, and the chunk's last load has been sent.
                unsafe { copier.copy(room, self.block.part(self.staged, chunk))? };
                self.tickets[number] = copier.flush()?;
                self.staged += room.len;
            }
            let (number, rest) = self.chunk_at(self.moved);
            if !copier.has_finished(self.tickets[number])? {
                return Ok(Step::Busy);
            }
            next = rest;
        }
        // SAFETY: it is host memory, by the choice above.
        Ok(self.advance(unsafe { link.write(next, copier)? }))
    }

    /// # Safety
    /// As for [`Self::send`].
    unsafe fn receive(&mut self, link: &mut Link, copier: &mut Copier) -> Result<Step> {
        if !self.needs_staging() {
            // SAFETY: the caller vouches for the block.
            return Ok(self.advance(unsafe { link.read(self.block.part(self.moved, usize::MAX), copier)? }));
        }
        let (number, rest) = self.chunk_at(self.moved);
        if !copier.has_finished(self.tickets[number])? {
            return Ok(Step::Busy);
        }
        let start = self.moved - self.moved % (self.staging.len / 2);
        // SAFETY: the caller vouches for both, and the chunk's last load has been copied up.
        unsafe {
            let len = link.read(rest, copier)?;
            if len == rest.len {
                copier.copy(self.block.part(start, usize::MAX), self.chunk_at(start).1)?;
                self.tickets[number] = copier.flush()?;
            }
            Ok(self.advance(len))
        }
    }

    fn is_done(&self) -> bool {
        self.moved == self.block.len
    }
}

impl Call<'_> {
    /// A flow for each peer, with its chunks; none if `picks` streams no outgoing or incoming block.
    pub(super) fn flows_for(&mut self, picks: impl Fn(&Share) -> [bool; 2]) -> Result<Vec<Flow>> {
        let shares = || self.peers.iter().map(|peer| &peer.share);
        if !shares().any(|share| picks(share).contains(&true)) {
            return Ok(Vec::new());
        }
        let flow = |share: &Share| Flow {
            outgoing: Half::new(share.send, picks(share)[0]),
            incoming: Half::new(share.receive, picks(share)[1]),
        };
        let mut flows: Vec<Flow> = shares().map(flow).collect();
        let halves = flows.iter_mut().flat_map(|flow| [&mut flow.outgoing, &mut flow.incoming]);
        let staged: Vec<&mut Half> = halves.filter(|half| half.needs_staging()).collect();
        if let (false, Some(stream)) = (staged.is_empty(), self.copier.stream) {
            let budget = self.channel.memory.host_budget(STAGING);
            let most = (budget / (2 * staged.len())).clamp(*CHUNK.start(), *CHUNK.end());
            let len = |half: &Half| 2 * most.min(half.block.len).next_multiple_of(256);
            let mut block =
                self.channel.memory.allocate_host(staged.iter().map(|half| len(half)).sum(), None)?;
            block.set_fence(Box::new(StreamFence::new([stream])));
            let mut rest = block.span();
            for half in staged {
                half.staging = rest.part(0, len(half));
                rest = rest.part(half.staging.len, usize::MAX);
            }
            self.held.push(block);
        }
        Ok(flows)
    }

    /// Whenever a link is not ready, copies a piece of `own`, and takes that off its target and source.
    pub(super) fn stream(&mut self, flows: &mut [Flow], mut own: Option<&mut [Span; 2]>) -> Result<()> {
        if flows.is_empty() {
            return Ok(());
        }
        let Self { peers, copier, wait, channel, .. } = self;
        wait.drive(peers, channel.me, |index, peer| {
            let (Flow { outgoing, incoming }, Some(link)) = (&mut flows[index], &mut peer.link) else {
                return Ok(Step::Idle);
            };
            // SAFETY: the call holds the chunks, and waits for its copies before it returns.
            let (sent, received) = unsafe {
                (
                    if outgoing.is_done() { Step::Idle } else { outgoing.send(link, copier)? },
                    if incoming.is_done() { Step::Idle } else { incoming.receive(link, copier)? },
                )
            };
            match (sent.max(received), &mut own) {
                _ if outgoing.is_done() && incoming.is_done() => Ok(Step::Done),
                (Step::Idle, Some([to, from])) if from.len > 0 => {
                    // SAFETY: they are checked parts of the caller's buffers.
                    unsafe { copier.deliver(*to, from.part(0, OWN_PIECE))? };
                    (*to, *from) = (to.part(OWN_PIECE, usize::MAX), from.part(OWN_PIECE, usize::MAX));
                    Ok(Step::Moved)
                }
                (step, _) => Ok(step),
            }
        })
    }
}
