//! The `Checksum` debug mode: each block is summed where it starts, before anything is sent, and again
//! where it ends.
#![allow(unsafe_code)]

use crossdock_core::verdict::Statement;
use crossdock_core::{Rank, Result};
use crossdock_memory::Span;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::round::Round;
use crate::{Call, Stop};

const CHUNK: usize = 4 << 20;

impl Call<'_> {
    fn checksum(&mut self, span: Span) -> Result<u64> {
        let Some(stream) = self.copier.stream.filter(|_| span.kind.gpu().is_some()) else {
            // SAFETY: the span is a checked part of the caller's host buffers.
            return Ok(xxh3_64(unsafe { std::slice::from_raw_parts(span.pointer(), span.len) }));
        };
        self.wait.until(|| stream.is_idle())?;
        let (mut hash, mut chunk) = (Xxh3::new(), vec![0; CHUNK.min(span.len)]);
        for part in (0..span.len).step_by(CHUNK).map(|offset| span.part(offset, CHUNK)) {
            self.copy(Span::of_mut(&mut chunk), part)?;
            self.finish_copies()?;
            hash.update(&chunk[..part.len]);
        }
        Ok(hash.digest())
    }

    /// The sum of each outgoing block, if the mode is on.
    #[inline]
    pub(super) fn checksums(&mut self) -> Result<Option<Vec<u64>>> {
        if !self.channel.membership.spec.memory.debug.checksum {
            return Ok(None);
        }
        (0..self.peers.len())
            .map(|index| self.checksum(self.peers[index].share.send))
            .collect::<Result<_>>()
            .map(Some)
    }

    pub(super) fn verify(&mut self, sent: &[u64]) -> Result<(), Stop> {
        self.round(Round::Checksum, |index, _, stamp| {
            Ok(Some(([stamp, sent[index], 0, 0, 0, 0, 0], Span::EMPTY)))
        })?;
        let mut sources: Vec<Rank> = Vec::new();
        for (index, own) in sent.iter().enumerate() {
            let (rank, share) = (self.peers[index].rank, &self.peers[index].share);
            if share.frame.map_or(*own, |frame| frame.words[1]) != self.checksum(share.receive)? {
                sources.push(rank);
            }
        }
        let me = self.channel.membership.rank;
        let text = sources
            .first()
            .map(|source| format!("the block from rank {source} to rank {me} does not match its checksum"));
        self.poll_objections(
            text.map(|text| Statement::Disputes { sources, text }),
            "The output must not be used",
        )
    }
}
