//! The debug modes that act on each allocation and free.

use std::io::Write;

use crossdock_core::spec::DebugModes;
use crossdock_core::{Error, Result};

use crate::bestfit::ALIGN;
use crate::pool::Lease;
use crate::{Source, Span};

const GUARD_BYTE: u8 = 0xA5;
/// All ones is a NaN in every IEEE format, in bfloat16 and in the usual float8 formats.
const NAN_BYTE: u8 = 0xFF;

pub(crate) fn log(line: std::fmt::Arguments<'_>) {
    // One write, so that ranks' lines do not mix. A closed stderr is no reason to fail.
    let _ = std::io::stderr().write_all(format!("crossdock: {line}\n").as_bytes());
}

pub(crate) struct Checks<'a> {
    pub modes: DebugModes,
    pub source: &'a dyn Source,
}

/// Guard bytes on each side of a block.
pub(crate) fn margin(modes: DebugModes) -> usize {
    if modes.guard { ALIGN } else { 0 }
}

/// The second guard starts right after the last byte, so that an overrun of one is caught.
fn guards(span: Span) -> [(&'static str, Span); 2] {
    let at = |address| Span { address, len: ALIGN, kind: span.kind };
    [("before its start", at(span.address - ALIGN)), ("past its end", at(span.address + span.len))]
}

impl Checks<'_> {
    fn record(&self, action: &str, lease: &Lease) {
        if self.modes.record {
            let (name, Span { address, len, .. }) = (self.source.name(), lease.span);
            log(format_args!("{action} id={} bytes={len} address={address:#x} pool=\"{name}\"", lease.id));
        }
    }

    fn guard(&self, span: Span) -> Result<()> {
        // SAFETY: with guards on, the block's extent includes both margins.
        guards(span)
            .iter()
            .filter(|_| self.modes.guard)
            .try_for_each(|(_, at)| unsafe { self.source.fill(*at, GUARD_BYTE) })
    }

    fn poison(&self, span: Span) -> Result<()> {
        // SAFETY: the block belongs to the pool while it is being allocated or freed.
        if self.modes.nan_fill { unsafe { self.source.fill(span, NAN_BYTE) } } else { Ok(()) }
    }

    pub fn allocated(&self, lease: &Lease) -> Result<()> {
        self.record("allocate", lease);
        self.guard(lease.span)?;
        self.poison(lease.span)
    }

    /// Moves the guards to the new end, after a look at the old ones.
    pub fn truncated(&self, lease: &Lease, len: usize) -> Result<()> {
        self.inspect(lease).and(self.guard(lease.span.part(0, len)))
    }

    pub fn freed(&self, lease: &Lease) -> Result<()> {
        self.record("free", lease);
        self.poison(lease.span)?;
        self.inspect(lease)
    }

    fn inspect(&self, lease: &Lease) -> Result<()> {
        for (place, at) in guards(lease.span).into_iter().filter(|_| self.modes.guard) {
            let mut bytes = [0; ALIGN];
            // SAFETY: as in `guard`.
            unsafe { self.source.read(at, &mut bytes)? };
            let damaged = bytes.iter().filter(|&&byte| byte != GUARD_BYTE).count();
            if damaged > 0 {
                return Err(Error::other(format!(
                    "allocation {} ({} bytes at {:#x} in {}) was overrun: {damaged} guard bytes {place} were overwritten",
                    lease.id,
                    lease.span.len,
                    lease.span.address,
                    self.source.name(),
                )));
            }
        }
        Ok(())
    }
}
