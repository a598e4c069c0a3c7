//! Keeps a forked child, such as a data loader's worker, from harming its parent.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};

/// One bit for each descriptor up to the kernel's default ceiling.
static GUARDED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);
static PLACEHOLDER: AtomicI32 = AtomicI32::new(-1);
static GENERATION: AtomicU64 = AtomicU64::new(0);

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    for (index, word) in GUARDED[..WORDS_USED.load(Relaxed)].iter().enumerate() {
        let mut bits = word.swap(0, Relaxed);
        while bits != 0 {
            let fd = index as i32 * 64 + bits.trailing_zeros() as i32;
            // SAFETY: dup3 is async-signal-safe. It replaces and does not close, so the number stays owned.
            unsafe { libc::dup3(PLACEHOLDER.load(Relaxed), fd, libc::O_CLOEXEC) };
            bits &= bits - 1;
        }
    }
}

fn watch_forks() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        if let Ok(fd) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) {
            PLACEHOLDER.store(fd.into_raw_fd(), SeqCst);
        }
        // SAFETY: the handler uses only atomics and dup3.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

/// Remembers the process that made something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u64);

impl Process {
    pub fn current() -> Self {
        watch_forks();
        Self(GENERATION.load(Relaxed))
    }

    /// Whether this is a child of that process. There, its threads are gone and its locks may be held.
    #[inline]
    pub fn is_forked(self) -> bool {
        GENERATION.load(Relaxed) != self.0
    }
}

/// A descriptor that a forked child does not keep open, so that peers see its owner's death at once.
#[derive(Debug)]
pub struct Private(OwnedFd);

impl Private {
    pub fn new(fd: OwnedFd) -> Self {
        watch_forks();
        let number = fd.as_raw_fd() as usize;
        if let Some(word) = GUARDED.get(number / 64) {
            WORDS_USED.fetch_max(number / 64 + 1, SeqCst);
            word.fetch_or(1 << (number % 64), SeqCst);
        }
        Self(fd)
    }
}

impl AsFd for Private {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        let number = self.0.as_raw_fd() as usize;
        if let Some(word) = GUARDED.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), SeqCst);
        }
    }
}
