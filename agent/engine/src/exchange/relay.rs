//! Small calls among ranks that share a GPU, with inputs and outputs from outside the pools. A window would
//! wake every context twice. Copies to and from pinned memory run on the copy engines, which wake none.
#![allow(unsafe_code)]

use crossdock_core::frame::{Tally, flag};
use crossdock_core::{Error, Result};
use crossdock_cuda::StreamFence;
use crossdock_memory::Span;

use super::round::Round;
use super::{Path, Plan, Share};
use crate::{Buffer, Call, Memory};

/// The largest output for which the bus is faster than the switches between contexts.
const MOST: u64 = 2 << 20;

/// Copies of the input and the output in the host pool.
pub(super) struct Relay {
    pub buffer: Buffer,
    /// The address in the input that the start of `down` mirrors.
    origin: usize,
    down: Span,
    up: Span,
}

impl Relay {
    pub fn mirror(&self, block: Span) -> Span {
        self.down.part(block.address.saturating_sub(self.origin), block.len)
    }
}

/// Whether this rank could relay any call of `size` ranks. An input has at most `size` blocks of the largest size.
pub(super) fn is_possible(memory: &Memory, size: usize) -> bool {
    let room = MOST as usize * (size + 1);
    size > 1 && memory.spec.pinned && memory.host_budget(room) == room
}

#[inline]
pub(super) fn applies(tally: &Tally) -> bool {
    const NEEDED: u32 = flag::IN_DEVICE | flag::OUT_DEVICE | flag::ONE_NODE | flag::CAN_RELAY;
    tally.one_gpu
        && tally.all & (NEEDED | flag::IN_SHARED | flag::OUT_SHARED) == NEEDED
        && (1..=MOST).contains(&tally.most_bytes())
}

impl Call<'_> {
    /// Finds room in the host pool, where the call is relayed.
    pub(super) fn relay_room(&mut self) -> Result<Option<Relay>> {
        let (Path::Relay, Some(stream)) = (self.peers[self.channel.me].share.incoming, self.copier.stream)
        else {
            return Ok(None);
        };
        let sends = || self.peers.iter().map(|peer| peer.share.send).filter(|send| send.len > 0);
        let origin = sends().map(|send| send.address).min().unwrap_or(0);
        let down = sends().map(|send| send.address + send.len - origin).max().unwrap_or(0);
        let up: usize = self.peers.iter().map(|peer| peer.share.receive.len).sum();
        let mut block = self.channel.memory.allocate_host(down.next_multiple_of(256) + up, None)?;
        block.set_fence(Box::new(StreamFence::new([stream])));
        let (buffer, span) = (Buffer::of(&block), block.span());
        self.held.push(block);
        Ok(Some(Relay {
            buffer,
            origin,
            down: span.part(0, down),
            up: span.part(down.next_multiple_of(256), up),
        }))
    }

    /// Before the answers, which tell the peers that they may read.
    pub(super) fn relay_down(&mut self, plan: &Plan, relay: &Relay) -> Result<()> {
        let input = plan.input.span;
        self.copy_now(relay.down, input.part(relay.origin.saturating_sub(input.address), relay.down.len))
    }

    pub(super) fn relay_up(&mut self, plan: &Plan, relay: &Relay) -> Result<()> {
        let mut rest = relay.up;
        for index in 0..self.peers.len() {
            let Share { send, receive, answer, .. } = self.peers[index].share;
            let from = match receive.len {
                0 => continue,
                _ if index == self.channel.me => relay.mirror(send),
                len => self.reach(index, answer.read_from, len)?,
            };
            if from.kind.gpu().is_some() {
                return Err(Error::other("a peer relayed from GPU memory").or_blame(self.peers[index].rank));
            }
            self.copy(rest, from)?;
            rest = rest.part(receive.len, usize::MAX);
        }
        self.check_sources()?;
        self.copy_now(plan.output().span, relay.up)?;
        self.signal(Round::Done, |_, _| Some(0))
    }

    fn copy_now(&mut self, to: Span, from: Span) -> Result<()> {
        // SAFETY: each is a part of the caller's buffers or of the relay's block, which has a fence.
        unsafe { self.copier.copy_and_wait(to, from, &mut self.wait) }
    }
}
