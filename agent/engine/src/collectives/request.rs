//! What one rank asks for. Every collective is stated as an exchange: each rank sends each member some rows of its
//! input, and receives blocks in source order. [`Whole`] says what that is for, so that a better way can be taken.

use std::fmt::Display;

use crossdock_core::DType;
use crossdock_memory::{Block, Span};

use crate::fold::Fold;
use crate::memory::Raw;

/// Which rows of the input go to whom.
#[derive(Clone, Copy)]
pub enum Sends<'a> {
    /// Consecutive runs of these lengths, one for each rank.
    Splits(&'a [usize]),
    /// An equal run for each rank.
    Equal,
    /// All of them to every rank.
    ToAll,
    /// All of them to every rank but this one.
    ToOthers,
    Nothing,
}

/// The rows that each rank must turn out to send this one.
#[derive(Clone, Copy)]
pub enum Expect<'a> {
    Counts(&'a [usize]),
    Each(usize),
    Only { from: usize, rows: usize },
}

impl Expect<'_> {
    #[inline]
    pub(super) fn of(self, member: usize) -> usize {
        match self {
            Self::Counts(counts) => counts[member],
            Self::Each(rows) => rows,
            Self::Only { from, rows } => rows * usize::from(from == member),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Whole<'a> {
    /// Nothing but itself.
    Exchange,
    Broadcast {
        root: usize,
        bytes: usize,
    },
    AllGather,
    Reduce(Reduce<'a>),
}

#[derive(Clone, Copy)]
pub struct Reduce<'a> {
    pub(super) to: Span,
    pub(super) fold: Fold,
    /// The rows that each rank gets. Absent, each gets all.
    pub(super) shares: Option<&'a [usize]>,
    /// The ranks must be added up in their order.
    pub(super) ordered: bool,
    /// As [`crossdock_core::frame::flag::SHARES_OUT`].
    pub(super) shares_out: bool,
}

/// One rank's part in an exchange.
#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    pub dtype: &'a DType,
    /// The input's shape; the first entry counts its rows.
    pub shape: &'a [usize],
    pub input: Raw,
    pub sends: Sends<'a>,
    pub expect: Option<Expect<'a>>,
    /// Absent, the output comes from the pool of the input's device.
    pub out: Option<Raw>,
    /// The rows in `out`, which its size does not tell where a row has no bytes.
    pub out_rows: Option<usize>,
    /// The CUDA stream whose work the exchange follows.
    pub stream: usize,
    /// Anything else on which ranks must agree, such as a root: its digest, and its wording.
    pub terms: Option<(u64, &'a dyn Display)>,
    #[doc(hidden)]
    pub whole: Whole<'a>,
    /// `out` is a block of this call's, which the caller gets only if the call succeeds.
    #[doc(hidden)]
    pub owns_out: bool,
}

impl Exchange<'static> {
    /// An exchange of nothing, which is a barrier.
    pub const EMPTY: Self = Self {
        dtype: &DType::named("", 0),
        shape: &[0],
        input: Raw::EMPTY,
        sends: Sends::Nothing,
        expect: None,
        out: None,
        out_rows: None,
        stream: 0,
        terms: None,
        whole: Whole::Exchange,
        owns_out: false,
    };
}

pub struct Received {
    /// The output, where it came from the pool and is not empty.
    pub block: Option<Block>,
    /// The rows from each rank; nothing for a barrier.
    pub rows: Vec<usize>,
    pub(super) outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Exchanged,
    /// The whole reduction is done, so there are no blocks to fold.
    Reduced,
    /// Only some ranks shared a reduction out, so nothing was exchanged.
    Void,
}
