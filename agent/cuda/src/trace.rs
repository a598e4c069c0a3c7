//! NVTX ranges, for a profiler's timeline.

use std::sync::LazyLock;

/// Profilers attach through this variable. Without one, a range costs one load.
static PROFILED: LazyLock<bool> = LazyLock::new(|| std::env::var_os("NVTX_INJECTION64_PATH").is_some());

/// A range on this thread, which ends when dropped.
pub struct Range(bool);

impl Range {
    #[inline]
    pub fn new(name: &'static str) -> Self {
        if *PROFILED {
            nvtx::range_push!("crossdock {name}");
        }
        Self(*PROFILED)
    }
}

impl Drop for Range {
    #[inline]
    fn drop(&mut self) {
        if self.0 {
            nvtx::range_pop!();
        }
    }
}
