//! A range of memory together with what it really is.

use crossdock_core::Direction;

/// What lies behind a pointer. The number is the GPU's ordinal in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pageable,
    Pinned,
    Device(u32),
    Managed(u32),
}

impl Kind {
    /// The GPU that copies to and from this memory, unless it is the host's.
    #[inline]
    pub fn gpu(self) -> Option<u32> {
        match self {
            Self::Pageable | Self::Pinned => None,
            Self::Device(gpu) | Self::Managed(gpu) => Some(gpu),
        }
    }

    /// The direction of a copy from this kind to `to`.
    #[inline]
    pub fn towards(self, to: Self) -> Direction {
        match (self.gpu(), to.gpu()) {
            (None, None) => Direction::HostToHost,
            (None, Some(_)) => Direction::HostToDevice,
            (Some(_), None) => Direction::DeviceToHost,
            (Some(_), Some(_)) => Direction::DeviceToDevice,
        }
    }
}

/// Like a raw slice pointer, it is safe to hold and unsafe to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub address: usize,
    pub len: usize,
    pub kind: Kind,
}

impl Span {
    pub const EMPTY: Self = Self { address: 1, len: 0, kind: Kind::Pageable };

    /// Ordinary host memory that is only read.
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr().expose_provenance(), len: bytes.len(), kind: Kind::Pageable }
    }

    /// Ordinary host memory that may be written.
    #[inline]
    pub fn of_mut(bytes: &mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr().expose_provenance(), len: bytes.len(), kind: Kind::Pageable }
    }

    /// The part at `offset`, if it lies inside. Offsets from a peer go through here.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self {
            address: self.address + offset,
            len,
            kind: self.kind,
        })
    }

    /// At most `len` bytes from `offset`, cut to what lies inside.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { address: self.address + offset, len: len.min(self.len - offset), kind: self.kind }
    }

    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < (self.address + self.len).min(other.address + other.len)
    }

    #[inline]
    pub fn pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}
