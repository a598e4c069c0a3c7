//! Copies that go around the cache. An output too large to stay there gains nothing from passing through,
//! and an ordinary store first reads the line that it overwrites.

use std::sync::OnceLock;

/// Below this, the fence at the end costs more than is saved.
pub const LEAST: usize = 16 << 10;

fn cache_size(level: &str) -> Option<usize> {
    let read = |index: usize, name: &str| {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}")).ok()
    };
    let index = (0..8).find(|&index| read(index, "level").is_some_and(|text| text.trim() == level))?;
    read(index, "size")?.trim().strip_suffix('K')?.parse::<usize>().ok().map(|kibibytes| kibibytes << 10)
}

/// The output size from which to go around the cache, for one of `ranks` ranks on this node.
pub fn threshold(ranks: usize) -> usize {
    static CACHES: OnceLock<[usize; 2]> = OnceLock::new();
    let [own, shared] =
        *CACHES.get_or_init(|| [cache_size("2").unwrap_or(1 << 20), cache_size("3").unwrap_or(32 << 20)]);
    // The input needs as much room. A large shared cache has other tenants, so only some of it is counted on.
    (shared / (2 * ranks.max(1))).clamp(own, 8 * own)
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the CPU has the feature, and the caller vouches for the rest.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512f") {
            return x86::by_lines(to, from, len);
        } else if is_x86_feature_detected!("avx2") {
            return x86::by_halves(to, from, len);
        }
        to.copy_from_nonoverlapping(from, len)
    }
}

/// Stores of 16 bytes, which every x86-64 has, are slower than `memcpy`. A Xeon's of 64 are a fifth faster than 32.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    const LINE: usize = 64;

    #[inline(always)]
    unsafe fn stream(to: *mut u8, from: *const u8, len: usize, line: impl Fn(*mut u8, *const u8)) {
        let start = (to.addr().wrapping_neg() % LINE).min(len);
        let end = len - (len - start) % LINE;
        // SAFETY: every access is within `len`. The fence orders the stores before whatever tells another thread of them.
        unsafe {
            to.copy_from_nonoverlapping(from, start);
            for offset in (start..end).step_by(LINE) {
                line(to.add(offset), from.add(offset));
            }
            to.add(end).copy_from_nonoverlapping(from.add(end), len - end);
            _mm_sfence();
        }
    }

    #[target_feature(enable = "avx2")]
    pub unsafe fn by_halves(to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller vouches for the memory, each line's `to` is aligned, and a prefetch cannot fault.
        unsafe {
            stream(to, from, len, |to, from| {
                _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(2048).cast());
                let halves = [_mm256_loadu_si256(from.cast()), _mm256_loadu_si256(from.add(32).cast())];
                _mm256_stream_si256(to.cast(), halves[0]);
                _mm256_stream_si256(to.add(32).cast(), halves[1]);
            })
        }
    }

    #[target_feature(enable = "avx512f")]
    pub unsafe fn by_lines(to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: as above.
        unsafe {
            stream(to, from, len, |to, from| {
                _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(4096).cast());
                _mm512_stream_si512(to.cast(), _mm512_loadu_si512(from.cast()));
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_copies_at_every_alignment_and_touches_nothing_else() {
        let source: Vec<u8> = (0..1200).map(|n| (n % 251 + 1) as u8).collect();
        for (to, from) in (0..70).flat_map(|to| [(to, 0), (to, 13)]) {
            for len in [0, 1, 63, 64, 65, 127, 128, 1001] {
                let (mut target, mut expected) = (vec![0; 1200], vec![0; 1200]);
                expected[to..][..len].copy_from_slice(&source[from..][..len]);
                // SAFETY: both ranges are inside their vectors.
                unsafe { copy(target[to..].as_mut_ptr(), source[from..].as_ptr(), len) };
                assert_eq!(target, expected, "{len} bytes from {from} to {to}");
            }
        }
    }
}
