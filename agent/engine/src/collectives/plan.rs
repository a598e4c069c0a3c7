//! What a rank works out alone: whether its arguments are sound, its header, and where its output goes.
#![allow(unsafe_code)]

use crossdock_core::frame::{Header, flag, mix, pair_digest};
use crossdock_core::schedule::Schedule;
use crossdock_core::spec::TransportPolicy;
use crossdock_core::units::clip;
use crossdock_core::verdict::Statement;
use crossdock_core::{Error, Rank, Result, splits};
use crossdock_memory::{Block, Kind, Span};

use super::request::{Exchange, Expect, Outcome, Received, Reduce, Sends, Whole};
use super::way;
use crate::call::Call;
use crate::group::Group;
use crate::memory::NO_STREAM;
use crate::moves::can_relay;

pub(super) struct Plan<'a> {
    pub exchange: &'a Exchange<'a>,
    pub header: Header,
    pub row_bytes: usize,
    /// The rows for each member, unless the splits say.
    each: usize,
    pub input: Span,
    /// The caller's output. Otherwise the call holds one, which may be larger than needed until the counts are in.
    given: Option<Span>,
    out_kind: Kind,
    /// What the rank follows if all ranks can, with its scratch.
    pub schedule: Option<Box<(Schedule, Span)>>,
}

#[inline]
fn bit(set: bool, flag: u32) -> u32 {
    if set { flag } else { 0 }
}

/// A block's bytes, where it is the host's.
#[inline]
pub(super) fn bytes_of<'a>(block: Span) -> &'a [u8] {
    let block = if block.kind.gpu().is_none() { block } else { Span::EMPTY };
    // SAFETY: it is a checked part of the input, which outlasts the call.
    unsafe { std::slice::from_raw_parts(block.pointer(), block.len) }
}

impl<'a> Plan<'a> {
    /// # Safety
    /// For GPU memory, the exchange's stream is one of that GPU's.
    #[inline(always)]
    pub unsafe fn new(call: &mut Call<'_>, exchange: &'a Exchange<'a>) -> Result<Self> {
        let group = call.line.group;
        let [rows, row_shape @ ..] = exchange.shape else {
            return Err(Error::invalid("the input has no dimensions, so it has no rows to send"));
        };
        let row_bytes =
            exchange.dtype.bytes(row_shape).ok_or_else(|| Error::invalid("a row is too large"))?;
        let locate = |raw| group.memory.locate(raw, &group.lane);
        let (input, given) = (locate(exchange.input)?, exchange.out.map(locate).transpose()?);
        if given.as_ref().is_some_and(|out| out.span.overlaps(input.span)) {
            return Err(Error::invalid("out overlaps the input"));
        }
        let each = match exchange.sends {
            Sends::Splits(splits) => splits::check(splits, *rows, group.size()).map(|()| 0)?,
            Sends::Equal => splits::equal(*rows, group.size())?,
            _ => *rows,
        };
        if rows.checked_mul(row_bytes).is_none_or(|len| len > input.span.len) {
            return Err(Error::invalid("the input is smaller than its shape says"));
        }
        let mut signature = mix(call.op as u64, exchange.dtype.id());
        signature = row_shape.iter().fold(signature, |hash, &len| mix(hash, len as u64));
        signature ^= exchange.terms.map_or(0, |(digest, _)| mix(1, digest));
        let out_kind = given.as_ref().map_or(exchange.input.device.kind(), |out| out.span.kind);
        // SAFETY: the caller vouches for the stream.
        unsafe { call.enter(input.span.kind, out_kind, exchange.stream)? };
        signature ^= u64::from(call.is_captured());
        let pool_shared = out_kind.gpu().is_none() || call.gpu.is_some_and(|gpu| gpu.shares_pool);
        // A peer that is stopped cannot be kept from writing once it wakes, so none may write what the caller holds.
        let is_open = given.as_ref().map(|out| out.is_shared() && (exchange.owns_out || out.span.len == 0));
        let flags = bit(input.span.kind.gpu().is_some(), flag::IN_DEVICE)
            | bit(input.is_shared(), flag::IN_SHARED)
            | bit(out_kind.gpu().is_some(), flag::OUT_DEVICE)
            | bit(is_open.unwrap_or(pool_shared), flag::OUT_SHARED)
            | bit(given.is_some(), flag::OUT_GIVEN)
            | bit(exchange.expect.is_some(), flag::EXPECTS)
            | bit(matches!(exchange.whole, Whole::Reduce(Reduce { shares_out: true, .. })), flag::SHARES_OUT)
            | bit(group.one_node, flag::ONE_NODE);
        let header = Header { signature, flags, ..Header::default() };
        let (input, given) = (input.span, given.map(|out| out.span));
        let mut plan = Self { exchange, header, row_bytes, each, input, given, out_kind, schedule: None };
        plan.measure(group);
        if let Some(gpu) = call.gpu {
            plan.header.gpu = gpu.id;
            plan.header.flags |= bit(gpu.shares_pool, flag::POOL_SHARED)
                | bit(can_relay(&group.memory, group.size()), flag::CAN_RELAY)
                | bit(plan.offers_nccl(call)?, flag::NCCL);
        }
        if let Some(Expect::Counts(counts)) = exchange.expect {
            splits::total("recv_splits", counts, group.size())?;
        }
        plan.offer_ways(call)?;
        // Where another way does a whole reduction no blocks arrive; where none does, the second round finds them room.
        let may_reduce_whole = plan.header.flags & (flag::NCCL | flag::RIDES | flag::STEPS) != 0;
        if !(may_reduce_whole && matches!(exchange.whole, Whole::Reduce(_))) {
            plan.header.room = plan.make_room(call)?;
        }
        Ok(plan)
    }

    /// The rows for each member in turn, and their bytes.
    #[inline]
    pub fn sends(&self, group: &Group) -> impl Iterator<Item = (usize, Span)> + use<'a> {
        let (sends, each, row_bytes, input, me) =
            (self.exchange.sends, self.each, self.row_bytes, self.input, group.me);
        let mut offset = 0;
        (0..group.size()).map(move |member| {
            let rows = match sends {
                Sends::Splits(splits) => splits[member],
                Sends::ToOthers if member == me => 0,
                Sends::Nothing => 0,
                _ => each,
            };
            let block = input.part(offset, rows * row_bytes);
            if matches!(sends, Sends::Splits(_) | Sends::Equal) {
                offset += block.len;
            }
            (rows, block)
        })
    }

    /// Whether a block rides with its header.
    #[inline]
    pub fn is_inline(&self, group: &Group, member: usize, block: Span) -> bool {
        let may = block.kind.gpu().is_none() && !self.header.has(flag::STEPS);
        block.len == 0 || (may && block.len <= group.inline_limit(member))
    }

    /// The reduction, if its result is simply the fold of the blocks that this rank gets, and they are the host's.
    #[inline]
    pub fn folds_inline(&self, group: &Group) -> Option<Reduce<'a>> {
        let Whole::Reduce(reduce) = self.exchange.whole else { return None };
        let is_whole = reduce.shares.is_some() || matches!(self.exchange.sends, Sends::ToAll);
        (is_whole && reduce.to.kind.gpu().is_none() && !group.membership.spec.memory.debug.checksum)
            .then_some(reduce)
    }

    #[inline]
    fn measure(&mut self, group: &Group) {
        let (mut largest, mut all_inline) = (0, true);
        for (member, (_, block)) in self.sends(group).enumerate().take_while(|_| self.input.len > 0) {
            largest = largest.max(block.len);
            all_inline &= self.is_inline(group, member, block);
        }
        self.header.largest = largest.try_into().unwrap_or(u32::MAX);
        self.header.flags |= bit(all_inline, flag::ALL_INLINE);
    }

    fn offers_nccl(&self, call: &Call<'_>) -> Result<bool> {
        let policy = call.line.group.membership.spec.transport;
        let (demanded, on_gpu) =
            (policy == TransportPolicy::Nccl, self.header.has(flag::IN_DEVICE | flag::OUT_DEVICE));
        if demanded && !on_gpu {
            return Err(Error::invalid(
                "transport is Nccl, so input and output must both be on the GPU, or neither",
            ));
        }
        let allowed = matches!(policy, TransportPolicy::Auto | TransportPolicy::Nccl | TransportPolicy::Rdma);
        match (on_gpu && allowed && call.line.group.size() > 1).then(|| call.copier.device.lacks_nccl()) {
            Some(Some(cause)) if demanded => Err(Error::other(format!("transport is Nccl, but {cause}"))),
            lack => Ok(lack == Some(None)),
        }
    }

    /// Offers the ways that beat a direct exchange.
    #[inline]
    fn offer_ways(&mut self, call: &mut Call<'_>) -> Result<()> {
        let group = call.line.group;
        if group.topology.is_flat()
            && (self.header.has(flag::ALL_INLINE) || matches!(self.exchange.whole, Whole::Exchange))
        {
            return Ok(());
        }
        let peers = || self.sends(group).filter(|(rows, _)| *rows > 0).count();
        let (flags, schedule) = way::offer(group, self.exchange, &self.header, self.row_bytes, peers);
        self.header.flags |= flags;
        if self.header.has(flag::STEPS) && self.header.largest > 0 {
            self.header.flags &= !flag::ALL_INLINE;
        }
        if let Some(schedule) = schedule {
            let scratch = call.scratch(schedule.scratch, false)?;
            self.schedule = Some(Box::new((schedule, scratch)));
        }
        Ok(())
    }

    /// Returns how many bytes this rank is sure to have room for.
    #[inline]
    fn make_room(&mut self, call: &mut Call<'_>) -> Result<u32> {
        let (group, me) = (call.line.group, call.line.group.me);
        if let Some(expect) = self.exchange.expect {
            let mut rows = 0usize;
            for (member, (sent, _)) in self.sends(group).enumerate() {
                let term =
                    pair_digest(me, member, sent).wrapping_sub(pair_digest(member, me, expect.of(member)));
                (self.header.digest, rows) =
                    (self.header.digest.wrapping_add(term), rows.saturating_add(expect.of(member)));
            }
            let bytes = self.bytes_for(rows)?;
            // A full pool is reported in the second round, after any dispute over the counts that may be its cause.
            let needs_none = self.header.has(flag::ALL_INLINE) && self.folds_inline(group).is_some();
            return Ok(if needs_none || self.allocate_output(call, bytes).is_ok() {
                Header::ENOUGH
            } else {
                0
            });
        }
        if self.row_bytes == 0 {
            // Rows without bytes always fit, but there can be too many to count, or for `out`'s shape.
            let may_not_fit = self.exchange.out_rows.is_some() || self.exchange.shape[0] >= 1 << 50;
            self.header.largest = may_not_fit.into();
            return Ok(if may_not_fit { 0 } else { Header::ENOUGH });
        }
        if self.given.is_none() && self.header.has(flag::ALL_INLINE) && self.out_kind.gpu().is_none() {
            call.held.output = group.memory.host_pool(None)?.allocate_warm(group.inline_room, NO_STREAM);
        }
        Ok(self.output(call).len.min(Header::ENOUGH as usize - 1) as u32)
    }

    #[inline]
    pub fn output(&self, call: &Call<'_>) -> Span {
        let pooled = || call.held.output.as_ref().map(Block::span);
        self.given.or_else(pooled).unwrap_or(Span { kind: self.out_kind, ..Span::EMPTY })
    }

    #[inline]
    fn bytes_for(&self, rows: usize) -> Result<usize> {
        let holds = self.given.and_then(|out| out.len.checked_div(self.row_bytes).or(self.exchange.out_rows));
        if let Some(holds) = holds.filter(|&holds| rows > holds) {
            return Err(Error::invalid(format!("out holds {holds} rows, but {rows} are to be received")));
        }
        let bytes = rows.checked_mul(self.row_bytes).filter(|_| isize::try_from(rows).is_ok());
        bytes.ok_or_else(|| Error::invalid(format!("an output of {rows} rows is too large to describe")))
    }

    #[inline]
    fn allocate_output(&self, call: &mut Call<'_>, bytes: usize) -> Result<()> {
        if self.given.is_none() && self.output(call).len < bytes {
            call.held.output = None;
            call.held.output = Some(call.allocate(bytes, self.out_kind.gpu().is_some())?);
        }
        Ok(())
    }

    /// Finds room for the rows that come from each member.
    #[inline]
    pub fn lay_out(&self, call: &mut Call<'_>, rows: &[usize]) -> Result<()> {
        let bytes = self.bytes_for(rows.iter().fold(0usize, |sum, &rows| sum.saturating_add(rows)))?;
        self.allocate_output(call, bytes)?;
        call.held.output.iter_mut().for_each(|block| block.truncate(bytes));
        Ok(())
    }

    /// Each member's place in the output, once that is laid out.
    #[inline]
    pub fn receives<'r>(&self, call: &Call<'_>, rows: &'r [usize]) -> impl Iterator<Item = Span> + use<'r> {
        let (mut rest, row_bytes) = (self.output(call), self.row_bytes);
        rows.iter().map(move |rows| {
            let block = rest.part(0, rows * row_bytes);
            rest = rest.part(block.len, usize::MAX);
            block
        })
    }

    /// Lays the output out, or says why this rank cannot take `rows`.
    pub fn accept(&self, call: &mut Call<'_>, rows: &[usize]) -> Result<(), Statement> {
        let group = call.line.group;
        let wrong =
            |expect: Expect<'a>| (0..rows.len()).filter(move |&member| rows[member] != expect.of(member));
        let Some((expect, first)) =
            self.exchange.expect.and_then(|expect| Some((expect, wrong(expect).next()?)))
        else {
            return self.lay_out(call, rows).map_err(Statement::refusal);
        };
        let (me, source, sent, expected) =
            (group.membership.rank, group.members[first], rows[first], expect.of(first));
        let sources: Vec<Rank> = wrong(expect).map(|member| group.members[member]).collect();
        let unit = if self.exchange.shape.len() == 1 { "elements" } else { "rows" };
        let text =
            format!("rank {source} sends {sent} {unit} to rank {me}, whose recv_splits expect {expected}");
        Err(Statement::Disputes { sources, text })
    }

    #[inline]
    pub fn received(&self, call: &mut Call<'_>, rows: Vec<usize>, reduced: bool) -> Received {
        let outcome = if reduced { Outcome::Reduced } else { Outcome::Exchanged };
        Received { block: call.held.output.take().filter(|block| block.span().len > 0), rows, outcome }
    }

    pub fn describe(&self, call: &Call<'_>) -> Statement {
        let (exchange, mut text) = (self.exchange, call.op.to_string());
        if !exchange.dtype.name().is_empty() {
            let shape = format!("{:?}", &exchange.shape[1..]);
            text += &format!(" with {} rows of shape {}", exchange.dtype, clip(&shape, 400));
        }
        if let Some((_, terms)) = exchange.terms {
            text += &format!(" {terms}");
        }
        if call.is_captured() {
            text += " during CUDA graph capture";
        }
        Statement::Called { signature: self.header.signature, text }
    }
}
