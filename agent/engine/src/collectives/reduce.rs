//! The reductions. Stated as exchanges, each rank receives the blocks of its share and folds them.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;

use crossdock_core::reduce::Scalar;
use crossdock_core::{Error, Reduction, Result, splits};
use crossdock_memory::{Block, Span};

use super::request::{Exchange, Expect, Outcome, Received, Reduce, Sends, Whole};
use super::terms::Terms;
use super::{exchange, refuse};
use crate::call::Call;
use crate::executor::Stop;
use crate::fold::Fold;

/// Up to this many bytes in all, every rank gathers every input, which takes one exchange and not two.
const GATHERED: usize = 256 << 10;

/// Between the cores of one node, a second exchange takes as long as reading this many bytes does.
const SECOND_EXCHANGE: usize = 12 << 10;

/// The order in which a reduction adds up floats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// That of the ranks, wherever they run.
    #[default]
    Ranks,
    /// Whichever is fastest. Every rank still gets the same bits, as does every run with its ranks in the same places.
    Any,
}

#[derive(Clone, Copy)]
struct Choice(Reduction, Order);

impl Choice {
    fn digest(self) -> u64 {
        self.0 as u64 | (self.1 as u64) << 8
    }

    fn reduce<'a>(self, scalar: Scalar, to: Span, shares: Option<&'a [usize]>) -> Reduce<'a> {
        let ordered = scalar.is_float() && self.1 == Order::Ranks;
        Reduce { to, fold: Fold { scalar, reduction: self.0 }, shares, ordered, shares_out: false }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0, if self.1 == Order::Any { " in any order" } else { "" })
    }
}

/// Returns the pool's output, and its rows.
///
/// # Safety
/// As the parent module says.
pub async unsafe fn reduce_scatter(
    call: &mut Call<'_>,
    array: &Exchange<'_>,
    given: Option<&[usize]>,
    reduction: Reduction,
    order: Order,
) -> Result<(Option<Block>, usize), Stop> {
    let (size, me, choice) = (call.line.group.size(), call.line.group.me, Choice(reduction, order));
    let mut prepare = || {
        let [rows, row_shape @ ..] = array.shape else {
            return Err(Error::invalid("the input has no dimensions, so it has no rows to scatter"));
        };
        let splits = match given {
            Some(given) => splits::check(given, *rows, size).map(|()| given.to_vec())?,
            None => vec![splits::equal(*rows, size)?; size],
        };
        let bytes = splits[me] * array.dtype.bytes(row_shape).unwrap_or(0);
        // SAFETY: the caller vouches for the stream.
        Ok((Scalar::of(array.dtype, reduction)?, unsafe { target(call, array, bytes)? }, splits))
    };
    let (scalar, to, splits) = match prepare() {
        Ok(prepared) => prepared,
        Err(error) => return Err(refuse(call, error).await),
    };
    let terms = Terms { name: "splits", numbers: &splits, choice: ("op", &choice) };
    let reduce = choice.reduce(scalar, to, Some(&splits));
    let shares = Exchange {
        sends: Sends::Splits(&splits),
        expect: Some(Expect::Each(splits[me])),
        out: None,
        terms: terms.with(choice.digest()),
        whole: Whole::Reduce(reduce),
        ..*array
    };
    // SAFETY: the caller vouches for the array, and the target is its `out` or a block of this call.
    unsafe {
        if let Received { block: Some(blocks), outcome: Outcome::Exchanged, .. } =
            exchange(call, &shares).await?
        {
            fold(call, reduce.fold, to, blocks.span()).await?;
        }
    }
    Ok((call.held.result.take(), splits[me]))
}

/// # Safety
/// As the parent module says, but `out` may be the input itself.
pub async unsafe fn all_reduce(
    call: &mut Call<'_>,
    array: &Exchange<'_>,
    reduction: Reduction,
    order: Order,
) -> Result<Option<Block>, Stop> {
    let (size, choice) = (call.line.group.size(), Choice(reduction, order));
    // SAFETY: the caller vouches for the stream.
    let prepared = Scalar::of(array.dtype, reduction)
        .and_then(|scalar| Ok((scalar, unsafe { target(call, array, array.input.len)? })));
    let reduce = match prepared {
        Ok((scalar, to)) => choice.reduce(scalar, to, None),
        Err(error) => return Err(refuse(call, error).await),
    };
    let (group, len) = (call.line.group, array.input.len);
    let is_small = len.saturating_mul(size) <= GATHERED;
    // Only this rank knows where its array is. On a shared GPU or core, each exchange costs a round of switches.
    let is_near = group.one_node
        && group.topology.is_flat()
        && reduce.to.kind.gpu().is_none()
        && !group.membership.crowded;
    let shares_out =
        is_small && is_near && len * (size - 1) * size.saturating_sub(2) / size > SECOND_EXCHANGE;
    let mut attempt = Reduce { shares_out, ..reduce };
    // SAFETY: the caller vouches for the array.
    while !unsafe { reduce_to_all(call, array, choice, attempt, is_small && !attempt.shares_out).await? } {
        attempt.shares_out = false;
    }
    Ok(call.held.result.take())
}

/// With `gathers`, every rank gets every input whole. Returns false if the exchange was void.
///
/// # Safety
/// As for [`all_reduce`].
#[inline]
async unsafe fn reduce_to_all(
    call: &mut Call<'_>,
    array: &Exchange<'_>,
    choice: Choice,
    reduce: Reduce<'_>,
    gathers: bool,
) -> Result<bool, Stop> {
    let (size, me, count) =
        (call.line.group.size(), call.line.group.me, array.shape.iter().product::<usize>());
    let share = |rank: usize| count / size + usize::from(rank < count % size);
    let splits: Vec<usize> = (0..if gathers { 0 } else { size }).map(share).collect();
    let terms = Terms { name: "shape", numbers: array.shape, choice: ("op", &choice) };
    let first = Exchange {
        shape: &[count],
        sends: if gathers { Sends::ToAll } else { Sends::Splits(&splits) },
        expect: Some(Expect::Each(if gathers { count } else { share(me) })),
        out: None,
        terms: terms.with(choice.digest()),
        whole: Whole::Reduce(reduce),
        ..*array
    };
    // SAFETY: the caller vouches for the array; the rest is memory that this call holds.
    unsafe {
        let blocks = match exchange(call, &first).await? {
            Received { block, outcome: Outcome::Exchanged, .. } => block,
            Received { outcome, .. } => return Ok(outcome == Outcome::Reduced),
        };
        let all = blocks.as_ref().map_or(reduce.to.part(0, 0), Block::span);
        call.held.scratch.extend(blocks);
        // This rank's share of the result takes the place of the first block.
        let own = if gathers { reduce.to } else { all.part(0, share(me) * array.dtype.size()) };
        fold(call, reduce.fold, own, all).await?;
        if !gathers {
            let second = Exchange {
                shape: &[share(me)],
                input: own.into(),
                sends: Sends::ToAll,
                expect: Some(Expect::Counts(&splits)),
                out: Some(reduce.to.into()),
                owns_out: call.held.result.is_some(),
                terms: None,
                whole: Whole::Exchange,
                ..first
            };
            Box::pin(exchange(call, &second)).await?;
        }
    }
    Ok(true)
}

/// The array's `out`, or else `bytes` from the pool of its device, which the call holds as its result.
///
/// # Safety
/// For GPU memory, the array's stream is one of that GPU's.
unsafe fn target(call: &mut Call<'_>, array: &Exchange<'_>, bytes: usize) -> Result<Span> {
    let (group, kind) = (call.line.group, array.input.device.kind());
    if let Some(out) = array.out {
        if out.len != bytes {
            return Err(Error::invalid(format!("out has {} bytes, but the result has {bytes}", out.len)));
        }
        let span = group.memory.locate(out, &group.lane)?.span;
        let input = Span { address: array.input.address, len: array.input.len, kind };
        if span.overlaps(input) && (out.address, out.len) != (input.address, input.len) {
            return Err(Error::invalid("out overlaps a part of the input"));
        }
        if span.kind.gpu() != kind.gpu() {
            return Err(Error::invalid("a reduction's out must be on the same device as its input"));
        }
        return Ok(span);
    }
    if bytes == 0 {
        return Ok(Span { kind, ..Span::EMPTY });
    }
    if kind.gpu().is_some() {
        // SAFETY: the caller vouches for the stream.
        unsafe { call.enter(kind, kind, array.stream)? };
    }
    let block = call.allocate(bytes, kind.gpu().is_some())?;
    Ok(call.held.result.insert(block).span())
}

/// # Safety
/// `blocks` is a pool block on `to`'s device, whose fence keeps it until a kernel has run. `to` is writable, and apart
/// from it or its first block.
async unsafe fn fold(call: &mut Call<'_>, fold: Fold, to: Span, blocks: Span) -> Result<()> {
    let (helper, ranks) = (&call.line.group.engine.helper, call.line.group.size());
    // SAFETY: the caller vouches for both.
    let part = |at, len| unsafe {
        fold.blocks(to.part(at, len), ranks, |rank| blocks.part(rank * to.len + at, len))
    };
    match to.kind.gpu() {
        _ if to.len == 0 => {}
        // SAFETY: as above.
        Some(_) => unsafe { call.copier.device.fold(to, blocks, fold.scalar, fold.reduction)? },
        None if blocks.len <= GATHERED => part(0, to.len),
        None => {
            call.line.links.pulse.leave_to_driver().await;
            // By pages, which hold whole elements.
            let pages = |run: Range<usize>| part(run.start * 4096, run.len() * 4096);
            call.aside(|_| helper.divide(blocks.len, to.len.div_ceil(4096), 16, pages));
        }
    }
    Ok(())
}
