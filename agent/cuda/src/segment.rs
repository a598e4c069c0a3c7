//! Memory that another allocator has mapped with cuMem, as torch does for its expandable segments. Unlike a plain
//! allocation, it may be freed while a peer has it open: it lasts until every handle is released.

use std::os::fd::{FromRawFd, OwnedFd};

use crossdock_memory::{Home, Kind, Region, Span};

use crate::Gpu;
use crate::regions::DESCRIPTOR;

/// Holds a handle, which no other allocation can then have.
pub struct Segment {
    gpu: &'static Gpu,
    handle: u64,
    /// Where it was found.
    pub span: Span,
}

impl Segment {
    /// The one that is mapped at `address`, if that is cuMem's memory.
    pub fn at(gpu: &'static Gpu, address: usize) -> Option<Self> {
        let (driver, _entered, mut handle) = (gpu.driver, gpu.enter().ok()?, 0);
        // SAFETY: the pointers are to locals, and the driver checks the address.
        unsafe {
            ((driver.cuMemRetainAllocationHandle)(&mut handle, address) == 0).then_some(())?;
            let mut segment =
                Self { gpu, handle, span: Span { kind: Kind::Device(gpu.ordinal), ..Span::EMPTY } };
            let Span { address: start, len, .. } = &mut segment.span;
            ((driver.cuMemGetAddressRange_v2)(start, len, address) == 0
                && address.wrapping_sub(*start) < *len)
                .then_some(segment)
        }
    }

    /// Whether its owner still has it there.
    pub fn is_mapped(&self) -> bool {
        Self::at(self.gpu, self.span.address).as_ref() == Some(self)
    }

    /// A region that peers can map, if its owner made it shareable. It is in no pool.
    pub fn export(&self) -> Option<Region> {
        let (_entered, mut fd) = (self.gpu.enter().ok()?, -1);
        // SAFETY: the pointer is to a local, and an exported descriptor is ours to close.
        let fd = unsafe {
            let code = (self.gpu.driver.cuMemExportToShareableHandle)(&mut fd, self.handle, DESCRIPTOR.0, 0);
            (code == 0).then(|| OwnedFd::from_raw_fd(fd))?
        };
        Some(Region::new(self.span, Home::Device { gpu: self.gpu.ordinal }, Some(fd), ()))
    }
}

impl PartialEq for Segment {
    fn eq(&self, other: &Self) -> bool {
        (self.handle, self.span) == (other.handle, other.span)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let _entered = self.gpu.enter();
        // SAFETY: this undoes the retain in `at`.
        unsafe { (self.gpu.driver.cuMemRelease)(self.handle) };
    }
}
