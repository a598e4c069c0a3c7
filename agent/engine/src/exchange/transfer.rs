//! Moves the blocks, once every rank has agreed.
#![allow(unsafe_code)]

use crossdock_core::frame::Place;
use crossdock_core::{Error, Result};
use crossdock_memory::Span;
use crossdock_memory::ledger::now;

use super::answer::Scratch;
use super::round::Round;
use super::{Path, Plan, Share};
use crate::Call;

/// Host bytes copied between looks at the deadline and the epoch: a few milliseconds' worth.
const STRIDE: usize = 32 << 20;

impl Call<'_> {
    #[inline]
    pub(super) fn copy(&mut self, to: Span, from: Span) -> Result<()> {
        let len = from.len.min(to.len);
        let stride = if to.kind.gpu().or(from.kind.gpu()).is_some() { usize::MAX } else { STRIDE };
        for offset in (0..len).step_by(stride) {
            if offset > 0 {
                self.wait.check(now(), Vec::new)?;
            }
            // SAFETY: each span is a checked part of the caller's buffers, of a link, or of a peer's
            // region that this call keeps mapped; and the call waits for its copies before it returns.
            unsafe { self.copier.copy(to.part(offset, stride), from.part(offset, stride))? };
        }
        Ok(())
    }

    #[inline]
    pub(super) fn copy_inline(&mut self) -> Result<()> {
        for index in 0..self.peers.len() {
            if let Share { incoming: Path::Inline, receive, inline, .. } = self.peers[index].share {
                self.copy(receive, inline)?;
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn copy_own(&mut self) -> Result<()> {
        let Share { receive, send, .. } = self.peers[self.channel.me].share;
        self.copy(receive, send)
    }

    /// Waits for the GPU copies made so far.
    pub(super) fn finish_copies(&mut self) -> Result<()> {
        let ticket = self.copier.flush()?;
        self.wait.until(|| self.copier.has_finished(ticket))
    }

    /// A part of a peer's region, which stays mapped until the call ends.
    pub(super) fn reach(&mut self, index: usize, place: Place, len: usize) -> Result<Span> {
        let (membership, peer) = (&self.channel.membership, &mut self.peers[index]);
        peer.shm().map(|link| link.catch_up(&membership.imports)).transpose()?;
        let reached =
            membership.imports.resolve(peer.rank, place, len, self.copier.stream.map(|stream| stream.gpu))?;
        let (span, mapped) = reached.ok_or_else(|| membership.lost(peer.rank, &[peer.rank]))?;
        self.mapped.push(mapped);
        Ok(span)
    }

    /// Fails if a peer whose input this rank has read may have changed it meanwhile.
    pub(super) fn check_sources(&mut self) -> Result<()> {
        for peer in
            self.peers.iter_mut().filter(|peer| matches!(peer.share.incoming, Path::Pull | Path::Delegated))
        {
            if peer.shm().is_some_and(|link| link.peer_gave_up()) {
                // It has reported its cause, which will be the group's.
                self.wait.until(|| Ok(false))?;
            }
        }
        Ok(())
    }

    pub(super) fn transfer(&mut self, plan: &Plan, mut scratch: Scratch) -> Result<()> {
        let (size, me) = (self.peers.len(), self.channel.me);
        if self.peers[me].share.incoming == Path::Delegated {
            return self.delegate(plan);
        }
        self.copy_inline()?;
        for index in (me + 1..size).chain(0..me) {
            let Share { send, receive, answer, outgoing, incoming, .. } = self.peers[index].share;
            if outgoing == Path::Push {
                let to = self.reach(index, answer.write_to, send.len)?;
                self.copy(to, send)?;
            }
            if incoming == Path::Pull {
                let from = self.reach(index, answer.read_from, receive.len)?;
                self.copy(receive, from)?;
            }
        }
        self.fill_windows(0)?;
        self.copy_own()?;
        self.copier.flush()?;
        self.write_rdma(&scratch.offers)?;
        self.stream(&mut scratch.flows)?;
        self.finish_copies()?;
        self.check_sources()?;
        self.signal(Round::Done, 0, |_, peer| {
            peer.share.outgoing.is_direct() || peer.share.incoming.is_direct()
        })?;
        self.unload_rdma(&scratch.offers)?;
        self.drain_windows(&scratch.windows)
    }

    /// Writes each window's `pass`th load.
    fn fill_windows(&mut self, pass: usize) -> Result<()> {
        for index in 0..self.peers.len() {
            let Share { outgoing: Path::Window, send, answer, .. } = self.peers[index].share else {
                continue;
            };
            let window = answer.window as usize;
            if window == 0 {
                return Err(Error::other("a peer offered an empty window").or_blame(self.peers[index].rank));
            }
            let load = send.part(pass.saturating_mul(window), window);
            if load.len > 0 {
                let to = self.reach(index, answer.write_to, load.len)?;
                self.copy(to, load)?;
            }
        }
        Ok(())
    }

    /// Empties the windows, and has them filled again until every block has passed.
    fn drain_windows(&mut self, windows: &[Span]) -> Result<()> {
        for pass in 0.. {
            for (index, &window) in windows.iter().enumerate() {
                self.copy(self.peers[index].share.receive.part(pass * window.len, window.len), window)?;
            }
            self.finish_copies()?;
            let more = |index: usize, share: &Share| {
                (share.incoming == Path::Window && share.receive.len > (pass + 1) * windows[index].len)
                    || (share.outgoing == Path::Window
                        && share.send.len > (pass + 1).saturating_mul(share.answer.window as usize))
            };
            if !self.peers.iter().enumerate().any(|(index, peer)| more(index, &peer.share)) {
                break;
            }
            self.signal(Round::Drained, 0, |index, peer| more(index, &peer.share))?;
            self.fill_windows(pass + 1)?;
            self.finish_copies()?;
            self.signal(Round::Done, 0, |index, peer| more(index, &peer.share))?;
        }
        Ok(())
    }
}
