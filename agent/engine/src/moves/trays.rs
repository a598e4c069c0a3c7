//! Host blocks within a node that pass through the sender's pool, a piece at a time. A tray holds two pieces, so the
//! sender fills one while its peers read the other, and a block that goes to several peers is staged only once.
#![allow(unsafe_code)]

use crossdock_core::route::Path;
use crossdock_core::{Error, ErrorKind, Result};
use crossdock_memory::Span;

use super::rounds::signal;
use crate::call::{Call, Round};
use crate::copy::Load;
use crate::executor::Stop;
use crate::leg::Leg;

/// What a rank stages between two rounds: about the size of a core's own cache.
const PASS: usize = 2 << 20;
/// Where ranks outnumber cores, each round waits for the scheduler.
const CROWDED_PASS: usize = 4 << 20;
/// A Xeon copies pieces of 32 KiB between cores a quarter slower than these.
const PIECE: std::ops::RangeInclusive<usize> = 128 << 10..=512 << 10;
/// With less, the link's ring is as fast.
const LEAST_PIECE: usize = 32 << 10;

struct Tray {
    block: Span,
    room: Span,
}

#[derive(Default)]
pub(super) struct Trays {
    trays: Vec<Tray>,
    piece: usize,
}

/// Whether several peers on the node are all to be streamed the same block.
pub(super) fn is_repeated(legs: &[Leg]) -> bool {
    let mut blocks = legs.iter().filter(|leg| leg.streams_on_node()).map(|leg| leg.send);
    blocks
        .next()
        .is_some_and(|first| blocks.try_fold(0, |n, block| (block == first).then_some(n + 1)) > Some(0))
}

impl Trays {
    /// Takes over the blocks that would be streamed within the node, if the pool has room.
    pub fn new(call: &mut Call<'_>, legs: &mut [Leg]) -> Result<Self> {
        let (group, is_repeated) = (call.line.group, is_repeated(legs));
        let mut blocks: Vec<_> =
            legs.iter().filter(|leg| leg.streams_on_node()).map(|leg| leg.send).collect();
        blocks.dedup();
        // The ring's copies fill the time in which a network is not ready.
        let has_far_streams =
            legs.iter().any(|leg| !leg.near && [leg.outgoing, leg.incoming].contains(&Path::Stream));
        if blocks.is_empty() || (has_far_streams && !is_repeated) {
            return Ok(Self::default());
        }
        let wanted = match group.membership.crowded {
            true => CROWDED_PASS / blocks.len(),
            // Readers wait for the first piece.
            false if is_repeated => (blocks[0].len / 4).clamp(*PIECE.start(), PASS / 2),
            false => (PASS / blocks.len()).min(*PIECE.end()),
        };
        let piece = wanted.max(LEAST_PIECE).min(group.memory.host_budget(usize::MAX) / (2 * blocks.len()))
            / 4096
            * 4096;
        let len = |block: &Span| block.len.min(2 * piece).next_multiple_of(256);
        let mut rest = match (piece >= LEAST_PIECE).then(|| call.scratch(blocks.iter().map(len).sum(), false))
        {
            None | Some(Err(Error { kind: ErrorKind::OutOfMemory, .. })) => {
                let fact = "the host pool had no room for them in a call, whose blocks took a slower way";
                group.membership.agent.note("trays", fact, "");
                return Ok(Self::default());
            }
            Some(room) => room?,
        };
        legs.iter_mut().filter(|leg| leg.streams_on_node()).for_each(|leg| leg.outgoing = Path::Tray);
        let tray = |block| {
            let room = rest.part(0, len(&block));
            rest = rest.part(room.len, usize::MAX);
            Tray { block, room }
        };
        Ok(Self { trays: blocks.into_iter().map(tray).collect(), piece })
    }

    /// The tray of a leg that has one, and the size of its pieces.
    pub fn of(&self, leg: &Leg) -> Option<(Span, usize)> {
        let tray = self.trays.iter().find(|tray| leg.outgoing == Path::Tray && tray.block == leg.send)?;
        Some((tray.room, self.piece))
    }

    /// The copies that stage each block's `number`th piece. The first go before the answers.
    pub fn staging(&self, number: usize) -> impl Iterator<Item = Load> {
        let (from, to) = (number * self.piece, number % 2 * self.piece);
        let load = move |tray: &Tray| {
            Load::new(tray.room.part(to, self.piece), tray.block.part(from, self.piece), false)
        };
        self.trays.iter().map(load)
    }

    /// Reads the peers' trays and refills this rank's, until every block has passed. It also takes a part of `own`, a
    /// target and a source, into each pass, which evens out the work of two threads.
    pub async fn run(&self, call: &mut Call<'_>, legs: &mut [Leg], own: &mut [Span; 2]) -> Result<(), Stop> {
        let mut theirs = Vec::new();
        for leg in legs.iter().filter(|leg| leg.incoming == Path::Tray) {
            let piece = leg.answer.piece as usize;
            let room = call.reach(leg.rank, leg.answer.read_from, leg.receive.len.min(2 * piece))?;
            if room.kind.gpu().or(leg.receive.kind.gpu()).is_some() {
                return Err(Error::other("a peer offered a tray for GPU memory").or_blame(leg.rank).into());
            }
            theirs.push((leg.receive, room, piece));
        }
        let around_cache = call.copier.outgrows_cache;
        for pass in 0.. {
            let read = |&(block, room, piece): &(Span, Span, usize)| {
                Load::new(block.part(pass * piece, piece), room.part(pass % 2 * piece, piece), around_cache)
            };
            let mut loads: Vec<_> = self.staging(pass + 1).chain(theirs.iter().map(read)).collect();
            loads.push(Load::new(own[0].part(0, self.piece), own[1], around_cache));
            *own = own.map(|span| span.part(self.piece, usize::MAX));
            // SAFETY: each is between a checked part of the caller's buffers and a tray that the call holds or keeps
            // mapped. The round before has said that peers are done with what is overwritten, and have filled what is read.
            unsafe { call.make(&loads).await };
            let more = |_, leg: &Leg| {
                let sends = leg.outgoing == Path::Tray && leg.send.len > (pass + 1) * self.piece;
                let receives =
                    leg.incoming == Path::Tray && leg.receive.len > (pass + 1) * leg.answer.piece as usize;
                (sends || receives).then_some(0)
            };
            if legs.iter().all(|leg| more(0, leg).is_none()) {
                break;
            }
            signal(call.line, Round::Drained, legs, more).await?;
            if pass % 16 == 15 {
                call.line.links.pulse.breathe().await;
            }
        }
        Ok(())
    }
}
