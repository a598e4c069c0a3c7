//! A copy within one rank, outside any collective.
#![allow(unsafe_code)]

use std::sync::Arc;

use crossdock_core::{Error, Result};
use crossdock_cuda::Stream;

use crate::copy::{Copier, Ticket};
use crate::{Memory, Raw};

/// Work that the GPU may not have finished.
pub struct PendingCopy {
    copier: Copier,
    ticket: Ticket,
}

impl PendingCopy {
    /// No copy: only what is already queued on `stream`.
    pub fn after(memory: &Memory, stream: Option<Stream>) -> Result<Self> {
        let mut copier = Copier::new(Arc::new(memory.ledger.take_lane()));
        copier.stream = stream;
        stream.map(|_| copier.queue(None, |_| Ok(()))).transpose()?;
        Ok(Self { ticket: copier.flush()?, copier })
    }

    pub fn is_done(&mut self) -> Result<bool> {
        self.copier.has_finished(self.ticket)
    }

    pub fn wait(&mut self) -> Result<()> {
        self.copier.stream.map(Stream::synchronize).transpose()?;
        self.copier.has_finished(self.ticket).map(drop)
    }
}

impl Memory {
    /// Starts a copy, after the work on `stream`.
    ///
    /// # Safety
    /// Until it is done, `from` is readable and `to` is writable. `stream` is as for [`Stream::new`].
    pub unsafe fn start_copy(&self, to: Raw, from: Raw, stream: usize) -> Result<PendingCopy> {
        let lane = Arc::new(self.ledger.take_lane());
        let (to, from) = (self.locate(to, &lane)?.span, self.locate(from, &lane)?.span);
        if to.len != from.len || to.overlaps(from) {
            return Err(Error::invalid(format!(
                "cannot copy {} bytes to {} bytes, or onto themselves",
                from.len, to.len
            )));
        }
        let mut copier = Copier::new(lane);
        copier.time_each = true;
        // SAFETY: the caller vouches for all three.
        unsafe {
            copier.stream = self.stream_for(from.kind, to.kind, stream)?;
            copier.copy(to, from)?;
        }
        Ok(PendingCopy { ticket: copier.flush()?, copier })
    }
}
