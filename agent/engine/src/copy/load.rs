//! One copy into host memory, which can be made in pieces and on any thread.

use std::io;
use std::sync::OnceLock;

use crossdock_memory::Span;

use super::foreign::Permit;

enum Source {
    Memory(Span),
    Foreign(Permit),
}

pub(crate) struct Load {
    pub to: Span,
    from: Source,
    around_cache: bool,
    /// Why the kernel did not fill it.
    pub refusal: OnceLock<io::Error>,
}

impl Load {
    pub fn new(to: Span, from: Span, around_cache: bool) -> Self {
        Self { to: to.part(0, from.len), from: Source::Memory(from), around_cache, refusal: OnceLock::new() }
    }

    pub fn fetching(to: Span, permit: Permit) -> Self {
        Self { to, from: Source::Foreign(permit), around_cache: false, refusal: OnceLock::new() }
    }

    /// # Safety
    /// Its spans are valid host memory and apart, and `to` is writable.
    pub unsafe fn make(&self, offset: usize, len: usize) {
        let to = self.to.part(offset, len);
        // SAFETY: the caller vouches for the spans.
        unsafe {
            match &self.from {
                Source::Memory(from) => super::host(to, from.part(offset, len), self.around_cache),
                Source::Foreign(_) if self.refusal.get().is_some() => {}
                Source::Foreign(permit) => {
                    _ = permit.read(to, offset).map_err(|cause| self.refusal.set(cause))
                }
            }
        }
    }
}
