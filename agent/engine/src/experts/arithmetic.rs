//! The host's sums and conversions, which give the GPU's bits. Nothing here need be aligned.

use std::ops::{Add, Mul};

use crossdock_core::experts::GROUP;
use crossdock_core::reduce::Scalar;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// This many sums stay in the first-level cache.
const TILE: usize = 1024;
const F16: usize = Scalar::F16 as usize;
const BF16: usize = Scalar::Bf16 as usize;
const F32: usize = Scalar::F32 as usize;

/// A row to be added.
#[derive(Clone, Copy)]
pub(super) struct Term {
    pub address: usize,
    /// It holds partial sums, and not the call's elements.
    pub is_wide: bool,
    pub weight: f64,
}

/// # Safety
/// `address` has `count` of them.
#[inline(always)]
unsafe fn elements<T>(address: usize, first: usize, count: usize) -> impl Iterator<Item = T> {
    // SAFETY: the caller vouches for the range.
    (0..count).map(move |at| unsafe {
        std::ptr::with_exposed_provenance::<T>(address).add(first + at).read_unaligned()
    })
}

#[inline(always)]
unsafe fn put<T>(address: usize, first: usize, values: impl Iterator<Item = T>) {
    for (at, value) in values.enumerate() {
        // SAFETY: the caller vouches for the range.
        unsafe { std::ptr::with_exposed_provenance_mut::<T>(address).add(first + at).write_unaligned(value) };
    }
}

#[inline(always)]
fn add<S: Copy + Add<Output = S> + Mul<Output = S>>(
    sums: &mut [S],
    weight: S,
    values: impl Iterator<Item = S>,
) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = *sum + weight * value);
}

#[inline(always)]
fn from_bfloat(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Without the branches that keep the library's from being vectorised.
#[inline(always)]
fn to_bfloat(value: f32) -> u16 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fc0 } else { (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
}

#[inline(always)]
unsafe fn sum_narrow(to: Term, terms: &[Term], scalar: usize, width: usize) {
    for first in (0..width).step_by(TILE) {
        let count = TILE.min(width - first);
        let sums = &mut [0f32; TILE][..count];
        // SAFETY: the caller vouches for the rows.
        unsafe {
            for &Term { address, is_wide, weight } in terms {
                match if is_wide { F32 } else { scalar } {
                    BF16 => add(sums, weight as f32, elements(address, first, count).map(from_bfloat)),
                    F16 => {
                        let (halves, floats) = (&mut [f16::ZERO; TILE][..count], &mut [0f32; TILE][..count]);
                        halves
                            .iter_mut()
                            .zip(elements(address, first, count))
                            .for_each(|(half, value)| *half = value);
                        halves.convert_to_f32_slice(floats);
                        add(sums, weight as f32, floats.iter().copied());
                    }
                    _ => add(sums, weight as f32, elements(address, first, count)),
                }
            }
            match if to.is_wide { F32 } else { scalar } {
                BF16 => put(to.address, first, sums.iter().copied().map(to_bfloat)),
                F16 => {
                    let halves = &mut [f16::ZERO; TILE][..count];
                    halves.convert_from_f32_slice(sums);
                    put(to.address, first, halves.iter().copied());
                }
                _ => put(to.address, first, sums.iter().copied()),
            }
        }
    }
}

#[inline(always)]
unsafe fn sum_plainly(to: Term, terms: &[Term], scalar: usize, width: usize) {
    // SAFETY: the caller vouches for the rows.
    unsafe {
        if scalar != Scalar::F64 as usize {
            return sum_narrow(to, terms, scalar, width);
        }
        for first in (0..width).step_by(TILE) {
            let sums = &mut [0f64; TILE][..TILE.min(width - first)];
            terms.iter().for_each(|term| {
                add(sums, term.weight, elements(term.address, first, TILE.min(width - first)))
            });
            put(to.address, first, sums.iter().copied());
        }
    }
}

/// Defines `$name` as `$body`, compiled for the widest vectors that the CPU turns out to have.
macro_rules! vectorised {
    ($(#[$doc:meta])* $name:ident = $body:ident($($argument:ident: $type:ty),*)) => {
        $(#[$doc])*
        pub(super) unsafe fn $name($($argument: $type),*) {
            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "avx512f,avx512bw")]
                unsafe fn widest($($argument: $type),*) {
                    // SAFETY: the caller vouches for the arguments.
                    unsafe { $body($($argument),*) }
                }
                #[target_feature(enable = "avx2")]
                unsafe fn wide($($argument: $type),*) {
                    // SAFETY: as above.
                    unsafe { $body($($argument),*) }
                }
                if is_x86_feature_detected!("avx512bw") {
                    // SAFETY: as above, and the CPU has the feature.
                    return unsafe { widest($($argument),*) };
                } else if is_x86_feature_detected!("avx2") {
                    // SAFETY: as above.
                    return unsafe { wide($($argument),*) };
                }
            }
            // SAFETY: the caller vouches for the arguments.
            unsafe { $body($($argument),*) }
        }
    };
}

vectorised! {
    /// Sets the row `to` to the weighted sum of `terms`, in their order.
    ///
    /// # Safety
    /// Each is a row of `width` elements of `scalar`, or of its sums, and `to` is writable.
    sum = sum_plainly(to: Term, terms: &[Term], scalar: usize, width: usize)
}

/// # Safety
/// `address` has that element.
#[inline(always)]
pub(super) unsafe fn float(address: usize, index: usize, scalar: usize) -> f64 {
    // SAFETY: the caller vouches for it.
    unsafe {
        match scalar {
            F16 => elements(address, index, 1).map(f16::to_f64).last(),
            BF16 => elements(address, index, 1).map(bf16::to_f64).last(),
            F32 => elements::<f32>(address, index, 1).map(f64::from).last(),
            _ => elements(address, index, 1).last(),
        }
    }
    .unwrap_or(0.0)
}

/// With 4 bits of exponent and 3 of mantissa, to the nearest and then the even.
#[inline(always)]
fn to_float8(value: f32) -> u8 {
    let size = value.abs().min(448.0);
    let normal = ((size.to_bits() + 0x7ffff + (size.to_bits() >> 20 & 1)) >> 20).wrapping_sub(120 << 3);
    // The sum's last place is the least float8.
    let code = if size < 0.015625 { (size + 16384.0).to_bits() & 15 } else { normal };
    if value.is_nan() { 0x7f } else { (value.to_bits() >> 24 & 0x80 | code) as u8 }
}

#[inline(always)]
unsafe fn quantize_plainly(to: [usize; 2], from: usize, scalar: usize, width: usize) {
    for group in 0..width / GROUP {
        let (mut values, first) = ([0f32; GROUP], group * GROUP);
        // SAFETY: the caller vouches for the rows.
        unsafe {
            match scalar {
                BF16 => values
                    .iter_mut()
                    .zip(elements(from, first, GROUP))
                    .for_each(|(to, bits)| *to = from_bfloat(bits)),
                F32 => {
                    values.iter_mut().zip(elements(from, first, GROUP)).for_each(|(to, value)| *to = value)
                }
                _ => {
                    (first..).zip(&mut values).for_each(|(index, to)| *to = float(from, index, scalar) as f32)
                }
            }
            let most = values.iter().fold(1e-4f32, |most, value| most.max(value.abs()));
            put(to[0], first, values.iter().map(|value| to_float8(value * (448.0 / most))));
            put(to[1], group, std::iter::once(most / 448.0));
        }
    }
}

vectorised! {
    /// Makes a float8 row and its scales.
    ///
    /// # Safety
    /// `from` is a row of `width` elements of `scalar`, and `to` has room for both.
    quantize = quantize_plainly(to: [usize; 2], from: usize, scalar: usize, width: usize)
}
