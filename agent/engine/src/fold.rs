//! Reduces on the host, with the GPU kernel's arithmetic. Nothing here need be aligned.
#![allow(unsafe_code)]

use crossdock_core::Reduction;
use crossdock_core::reduce::Scalar;
use crossdock_memory::Span;
use half::{bf16, f16};

/// This many words of accumulators stay in the first-level cache.
const TILE: usize = 1024;

trait Number: Copy + Default + PartialOrd {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn divide(self, by: usize) -> Self;
}

macro_rules! numbers {
    ($($type:ty),*: |$a:ident, $b:ident| $add:expr, $multiply:expr, $divide:expr) => {$(
        impl Number for $type {
            fn add(self, $b: Self) -> Self { let $a = self; $add }
            fn multiply(self, $b: Self) -> Self { let $a = self; $multiply }
            fn divide(self, $b: usize) -> Self { let $a = self; $divide }
        }
    )*};
}

numbers!(i8, u8, i16, u16, i32, u32, i64, u64: |a, b| a.wrapping_add(b), a.wrapping_mul(b), (i128::from(a) / b as i128) as Self);
numbers!(f32, f64: |a, b| a + b, a * b, a / b as Self);

/// A boolean that may have come from a peer as any byte.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Truth(u8);

numbers!(Truth: |a, b| Truth(a.0 | b.0), Truth(a.0 & b.0), Truth(a.0 & u8::from(b > 0)));

/// Runs `apply` with the function that takes a partial sum and the next value to the new sum.
macro_rules! combining {
    ($reduction:expr, $value:ty, $apply:expr) => {{
        // NaN is the one value that does not compare with itself, and it wins.
        let is_nan = |value: $value| value.partial_cmp(&value).is_none();
        match $reduction {
            Reduction::Sum | Reduction::Avg => $apply(<$value>::add),
            Reduction::Prod => $apply(<$value>::multiply),
            Reduction::Min => $apply(|sum, next| if next < sum || is_nan(next) { next } else { sum }),
            Reduction::Max => $apply(|sum, next| if next > sum || is_nan(next) { next } else { sum }),
        }
    }};
}

/// Sets each `T` of `to` from itself and from the `F` at its place in `from`.
///
/// # Safety
/// Both are valid host memory, and `to` is writable.
#[inline(always)]
unsafe fn zip<T: Copy, F: Copy>(to: Span, from: Span, each: impl Fn(T, F) -> T) {
    let count = (to.len / size_of::<T>()).min(from.len / size_of::<F>());
    let (to, from) = (to.pointer().cast::<T>(), from.pointer().cast::<F>());
    for index in 0..count {
        // SAFETY: the index is inside both.
        unsafe {
            to.add(index)
                .write_unaligned(each(to.add(index).read_unaligned(), from.add(index).read_unaligned()))
        };
    }
}

#[derive(Clone, Copy)]
enum Stage {
    Start,
    Add,
    Merge,
    /// With the number of ranks.
    Finish(usize),
}

/// One stage over elements `S` and accumulators `V`.
unsafe fn run<S: Copy, V: Number>(
    (stage, reduction, to, from): (Stage, Reduction, Span, Span),
    load: impl Fn(S) -> V + Copy,
    store: impl Fn(V) -> S,
) {
    #[inline(always)]
    unsafe fn add<S: Copy, V: Copy>(to: Span, from: Span, load: impl Fn(S) -> V, with: impl Fn(V, V) -> V) {
        // SAFETY: the caller vouches for the spans.
        unsafe { zip(to, from, |sum, next| with(sum, load(next))) }
    }
    // SAFETY: the caller vouches for the spans.
    unsafe {
        match stage {
            Stage::Start => zip(to, from, |_, first| load(first)),
            Stage::Add => combining!(reduction, V, |with| add(to, from, load, with)),
            Stage::Merge => combining!(reduction, V, |with| add(to, from, |other: V| other, with)),
            Stage::Finish(ranks) if reduction == Reduction::Avg => {
                zip(to, from, |_, sum: V| store(sum.divide(ranks)))
            }
            Stage::Finish(_) => zip(to, from, |_, sum| store(sum)),
        }
    }
}

/// For each method, both spans are valid host memory, the first is writable, and they are apart.
#[derive(Clone, Copy)]
pub struct Fold {
    pub scalar: Scalar,
    pub reduction: Reduction,
}

impl Fold {
    unsafe fn apply(self, stage: Stage, to: Span, from: Span) {
        unsafe fn plain<T: Number>(task: (Stage, Reduction, Span, Span)) {
            // SAFETY: the caller vouches for the spans.
            unsafe { run::<T, T>(task, |value| value, |value| value) }
        }
        let task = (stage, self.reduction, to, from);
        // SAFETY: the caller vouches for the spans.
        unsafe {
            match self.scalar {
                Scalar::Bool => run(task, |byte: u8| Truth((byte != 0).into()), |truth| truth.0),
                Scalar::I8 => plain::<i8>(task),
                Scalar::U8 => plain::<u8>(task),
                Scalar::I16 => plain::<i16>(task),
                Scalar::U16 => plain::<u16>(task),
                Scalar::I32 => plain::<i32>(task),
                Scalar::U32 => plain::<u32>(task),
                Scalar::I64 => plain::<i64>(task),
                Scalar::U64 => plain::<u64>(task),
                Scalar::F16 => run(task, f16::to_f32, f16::from_f32),
                Scalar::Bf16 => run(task, bf16::to_f32, bf16::from_f32),
                Scalar::F32 => plain::<f32>(task),
                Scalar::F64 => plain::<f64>(task),
            }
        }
    }

    /// The bytes in the partial sums of `len` bytes of elements.
    pub(crate) fn widened(self, len: usize) -> usize {
        len / self.scalar.size() * self.scalar.accumulator()
    }

    pub(crate) unsafe fn start(self, sum: Span, elements: Span) {
        // SAFETY: the caller vouches for the spans.
        unsafe { self.apply(Stage::Start, sum, elements) }
    }

    pub(crate) unsafe fn add(self, sum: Span, elements: Span) {
        // SAFETY: as above.
        unsafe { self.apply(Stage::Add, sum, elements) }
    }

    pub(crate) unsafe fn merge(self, sum: Span, other: Span) {
        // SAFETY: as above.
        unsafe { self.apply(Stage::Merge, sum, other) }
    }

    pub(crate) unsafe fn finish(self, elements: Span, sum: Span, ranks: usize) {
        // SAFETY: as above.
        unsafe { self.apply(Stage::Finish(ranks), elements, sum) }
    }

    /// Sets `to` to the fold of what `block` gives for each of `ranks` ranks, in their order. It may be one of them.
    #[inline]
    pub(crate) unsafe fn blocks(self, to: Span, ranks: usize, block: impl Fn(usize) -> Span) {
        let mut tile = [std::mem::MaybeUninit::<u64>::uninit(); TILE];
        let each = size_of_val(&tile) / self.scalar.accumulator() * self.scalar.size();
        tile[..self.widened(to.len.min(each)).div_ceil(8)].fill(std::mem::MaybeUninit::new(0));
        let address = tile.as_mut_ptr().expose_provenance();
        for offset in (0..to.len).step_by(each) {
            let to_part = to.part(offset, each);
            let sum = Span { address, len: self.widened(to_part.len), ..Span::EMPTY };
            let block = |rank: usize| block(rank).part(offset, to_part.len);
            // SAFETY: the caller vouches for all of them, and the sums fit the tile.
            unsafe {
                self.start(sum, block(0));
                (1..ranks).for_each(|rank| self.add(sum, block(rank)));
                self.finish(to_part, sum, ranks);
            }
        }
    }
}
