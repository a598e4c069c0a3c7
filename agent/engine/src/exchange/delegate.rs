//! Ranks that share a GPU pay about 145 µs whenever it switches between their contexts. Where all their
//! buffers are in pools, one of them copies every block in one launch, and the GPU does not switch.
#![allow(unsafe_code)]

use crossdock_core::frame::{Place, Tally, flag};
use crossdock_core::verdict::MAX_STATEMENT;
use crossdock_core::{Direction, Error, Result};
use crossdock_cuda::Piece;
use crossdock_memory::Span;

use super::round::Round;
use super::{Path, Plan};
use crate::Call;
use crate::channel::Peer;

pub(super) const LEADER: usize = 0;

/// For one peer: where its block starts in the input, where the block from it starts in the output, and
/// that block's length.
type Row = [u64; 3];

#[inline]
pub(super) fn applies(tally: &Tally, size: usize) -> bool {
    const NEEDED: u32 =
        flag::IN_DEVICE | flag::OUT_DEVICE | flag::IN_SHARED | flag::OUT_SHARED | flag::ONE_NODE;
    // The table must fit the smallest slot.
    tally.one_gpu && tally.all & NEEDED == NEEDED && (2..=MAX_STATEMENT / size_of::<Row>()).contains(&size)
}

/// What a rank tells the leader; empty where the call is not delegated.
pub(super) fn table(peers: &[Peer], input: Span, output: Span) -> Vec<Row> {
    let row = |peer: &Peer| {
        let (send, receive) = (peer.share.send, peer.share.receive);
        [
            send.address.saturating_sub(input.address),
            receive.address.saturating_sub(output.address),
            receive.len,
        ]
        .map(|n| n as u64)
    };
    peers.iter().take_while(|peer| peer.share.incoming == Path::Delegated).map(row).collect()
}

impl Call<'_> {
    pub(super) fn delegate(&mut self, plan: &Plan) -> Result<()> {
        let leads = self.channel.me == LEADER;
        let mut picos_per_byte = if leads { self.copy_for_all(plan)? } else { 0 };
        self.signal(Round::Done, |index, _| (leads || index == LEADER).then_some(picos_per_byte))?;
        if let Some(frame) = self.peers[LEADER].share.frame {
            picos_per_byte = frame.words[1];
        }
        // Each rank counts the blocks that it sent, and their share of the launch's time.
        let bytes: u64 = self.peers.iter().map(|peer| peer.share.send.len as u64).sum();
        self.copier.count(
            Direction::DeviceToDevice,
            bytes,
            (bytes as f64 * f64::from_bits(picos_per_byte) / 1e3) as u64,
        );
        Ok(())
    }

    /// Returns the bits of the picoseconds that the GPU took for each byte.
    fn copy_for_all(&mut self, plan: &Plan) -> Result<u64> {
        let (size, input, output) = (self.peers.len(), plan.input.span, plan.output().span);
        let mut tables = table(self.peers, input, output);
        for peer in &self.peers[1..] {
            let payload = peer.share.frame.map_or(Span::EMPTY, |frame| frame.payload);
            if payload.len != size * size_of::<Row>() {
                return Err(Error::other("a peer sent a table of the wrong size").or_blame(peer.rank));
            }
            // SAFETY: the link keeps a payload valid until the exchange ends.
            let bytes = unsafe { std::slice::from_raw_parts(payload.pointer(), payload.len) };
            tables.extend(bytes.chunks_exact(size_of::<Row>()).map(bytemuck::pod_read_unaligned::<Row>));
        }
        let (mut pieces, mut bytes) = (Vec::with_capacity(size * size), 0);
        for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
            let ([source, ..], [_, target, len]) = (tables[from * size + to], tables[to * size + from]);
            if len > 0 {
                let source = self.part(from, input, self.peers[from].share.answer.read_from, source, len)?;
                pieces.push(Piece::new(
                    self.part(to, output, self.peers[to].share.answer.write_to, target, len)?,
                    source,
                ));
                bytes += len;
            }
        }
        if bytes == 0 {
            return Ok(0);
        }
        // SAFETY: each piece was checked against its region, which stays mapped until the call ends.
        self.copier.queue(None, |stream| unsafe { stream.copy_pieces(&pieces) })?;
        self.finish_copies()?;
        self.check_sources()?;
        Ok((self.copier.last_nanos as f64 * 1e3 / bytes as f64).to_bits())
    }

    /// A part of a rank's input or output: `own` for the leader's, and at `place` for another's.
    fn part(&mut self, index: usize, own: Span, place: Place, offset: u64, len: u64) -> Result<Span> {
        if index == LEADER {
            return own
                .get(offset as usize, len as usize)
                .ok_or_else(|| Error::other("a peer asked for rows that the input lacks"));
        }
        self.reach(index, Place { offset: place.offset.saturating_add(offset), ..place }, len as usize)
    }
}
