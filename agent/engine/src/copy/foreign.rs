//! Has the kernel copy from another process's ordinary memory, where it allows that.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use crossdock_memory::Span;

/// Leave to read one block of a process. It is sent to the reader, and also stays where it was made.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Permit {
    /// Unique to the call, so that no other process holds the same permit.
    stamp: u64,
    namespace: u64,
    pid: u64,
    /// The permit's own address, and the block's.
    home: u64,
    block: u64,
}

/// Names this process's PID namespace. A process id means nothing in another.
fn namespace() -> Option<u64> {
    static INODE: OnceLock<Option<u64>> = OnceLock::new();
    *INODE.get_or_init(|| std::fs::metadata("/proc/self/ns/pid").ok().map(|file| file.ino()))
}

/// What `CROSSDOCK_KERNEL_COPY` demands, if anything.
pub fn demanded() -> Option<bool> {
    static SETTING: OnceLock<Option<bool>> = OnceLock::new();
    *SETTING.get_or_init(|| match std::env::var("CROSSDOCK_KERNEL_COPY").as_deref() {
        Ok("0") => Some(false),
        Ok("1") => Some(true),
        _ => None,
    })
}

/// Whether this beats two copies through shared memory. On AMD's CPUs it does not, unless ranks lack cores, when
/// each turn there waits for the scheduler.
pub fn is_faster(crowded: bool) -> bool {
    static AMD: OnceLock<bool> = OnceLock::new();
    crowded || !*AMD.get_or_init(is_amd)
}

fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl Permit {
    /// Fills it in for `block`. It must not move afterwards.
    pub fn grant(&mut self, block: Span, stamp: u64) {
        *self = Self {
            stamp,
            namespace: namespace().unwrap_or(0),
            pid: std::process::id().into(),
            home: std::ptr::from_ref(self).expose_provenance() as u64,
            block: block.address as u64,
        };
    }

    /// Fills `to` from `offset` in the block. After an error it holds anything.
    ///
    /// # Safety
    /// `to` is writable host memory.
    pub unsafe fn read(&self, to: Span, offset: usize) -> io::Result<()> {
        if demanded() == Some(false) {
            return Err(io::Error::other("CROSSDOCK_KERNEL_COPY is 0"));
        }
        if namespace() != Some(self.namespace) {
            return Err(io::Error::other("the ranks are in different PID namespaces"));
        }
        let run = |address: usize, iov_len| libc::iovec {
            iov_base: std::ptr::with_exposed_provenance_mut(address),
            iov_len,
        };
        // Finding the permit there proves that the id is still the sender's.
        let (mut found, len) = (Self::default(), size_of::<Self>());
        let local = [run(to.address, to.len), run((&raw mut found).expose_provenance(), len)];
        let remote = [run((self.block as usize).wrapping_add(offset), to.len), run(self.home as usize, len)];
        // SAFETY: the kernel checks the remote runs, and the local ones are `to` and `found`.
        match unsafe { libc::process_vm_readv(self.pid as i32, local.as_ptr(), 2, remote.as_ptr(), 2, 0) } {
            ..0 => Err(io::Error::last_os_error()),
            read if read as usize == to.len + len && found == *self => Ok(()),
            _ => Err(io::Error::other("the kernel could not read all of a block")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_permit_that_its_process_still_holds_gives_bytes() {
        let (block, mut out, mut held) = ([1u8, 2, 3], [0u8; 2], Box::<Permit>::default());
        held.grant(Span::of(&block), 7);
        // SAFETY: `out` is writable.
        let mut read = |permit: Permit| unsafe { permit.read(Span::of_mut(&mut out), 1) };
        assert!(read(Permit { stamp: 8, ..*held }).is_err());
        assert!(read(Permit { block: 0, ..*held }).is_err());
        assert!(read(Permit { namespace: 1, ..*held }).is_err());
        match read(*held) {
            Ok(()) => assert_eq!(out, [2, 3]),
            Err(error) => {
                assert!(matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)), "{error}")
            }
        }
    }
}
