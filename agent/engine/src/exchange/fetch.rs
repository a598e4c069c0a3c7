//! Host blocks within a node where neither buffer is in a pool. The receiver has the kernel read the sender's
//! memory. If that is refused, as seccomp and Yama may, the block goes through the ring after all.
#![allow(unsafe_code)]

use std::io;

use crossdock_core::Result;
use crossdock_core::frame::flag::OUT_DEVICE;
use crossdock_memory::ledger::now;

use super::transfer::STRIDE;
use super::{Path, Share};
use crate::Call;
use crate::channel::Peer;
use crate::copy::foreign::{self, Permit};

impl Call<'_> {
    /// Turns the streams that could be fetched into fetches. Returns a permit for each peer, or none.
    pub(super) fn grant_permits(&mut self) -> Vec<Permit> {
        let could = |peer: &Peer| {
            let Share { outgoing, send, header, .. } = peer.share;
            peer.may_fetch && outgoing == Path::Stream && send.kind.gpu().is_none() && !header.has(OUT_DEVICE)
        };
        let wanted = || foreign::demanded().unwrap_or(foreign::is_faster(self.channel.membership.crowded));
        if !self.peers.iter().any(could) || !wanted() {
            return Vec::new();
        }
        let mut permits = vec![Permit::default(); self.peers.len()];
        for (permit, peer) in permits.iter_mut().zip(self.peers.iter_mut()).filter(|(_, peer)| could(peer)) {
            permit.grant(peer.share.send, self.stamp);
            peer.share.outgoing = Path::Fetch;
        }
        permits
    }

    /// Fetches a peer's block, if its answer carried a permit. Returns why that failed, if it did.
    pub(super) fn fetch(&mut self, index: usize) -> Result<Option<io::Error>> {
        let Peer { near: true, share, .. } = &mut self.peers[index] else { return Ok(None) };
        let Share { incoming: Path::Stream, frame: Some(frame), receive, .. } = *share else {
            return Ok(None);
        };
        // SAFETY: the link keeps a payload valid until the exchange ends.
        let payload = unsafe { std::slice::from_raw_parts(frame.payload.pointer(), frame.payload.len) };
        let Ok(permit) = bytemuck::try_pod_read_unaligned::<Permit>(payload) else { return Ok(None) };
        share.incoming = Path::Fetch;
        for offset in (0..receive.len).step_by(STRIDE) {
            if offset > 0 {
                self.wait.check(now(), Vec::new)?;
            }
            let fetched = match foreign::demanded() {
                Some(false) => Err(io::Error::other("CROSSDOCK_KERNEL_COPY is 0")),
                // SAFETY: it is a checked part of the output.
                _ => unsafe { self.copier.fetch(receive.part(offset, STRIDE), &permit, offset) },
            };
            if let Err(cause) = fetched {
                self.peers[index].share.unfetched = true;
                return Ok(Some(cause));
            }
        }
        Ok(None)
    }

    /// After the round that ends the fetches: streams the blocks for which they failed, here for `cause`.
    pub(super) fn stream_unfetched(&mut self, cause: Option<io::Error>) -> Result<()> {
        if let Some(cause) = cause {
            let fact = format!("no, so plain buffers are copied twice: {cause}");
            self.channel.membership.agent.note("kernel_copy", &fact, "");
        }
        let refused = |share: &Share| {
            [
                share.outgoing == Path::Fetch && share.frame.is_some_and(|done| done.words[1] != 0),
                share.unfetched,
            ]
        };
        if !self.peers.iter().any(|peer| refused(&peer.share).contains(&true)) {
            return Ok(());
        }
        self.peers.iter_mut().for_each(|peer| peer.may_fetch &= !refused(&peer.share)[0]);
        let mut flows = self.flows_for(refused)?;
        self.stream(&mut flows, None)
    }
}
