//! Adds up each token's rows, on each rank, then on each island, and last at its source.

use std::ops::Range;
use std::sync::OnceLock;

use crossdock_core::{Direction, Error, Result};
use crossdock_memory::Span;
use crossdock_memory::ledger::now;

use super::arithmetic::{Term, sum};
use super::dispatch::abroad;
use super::islands::{self, Islands, take};
use super::routing::Routing;
use super::{Done, Job, Order, flag};
use crate::agree::{self, NOTHING_EXCHANGED};
use crate::call::Call;
use crate::copy::Helper;
use crate::executor::Stop;

struct Sums<'a> {
    order: &'a Order,
    routing: Routing<'a>,
    y: Span,
    me: usize,
    helper: &'a Helper,
}

impl Sums<'_> {
    /// A lone row travels as it is, and its reader weighs it.
    fn bytes(&self, is_several: bool) -> usize {
        if is_several { self.order.sum_bytes() } else { self.order.bytes[0] }
    }

    fn term(&self, address: usize, weight: f64) -> Term {
        Term { address, is_wide: false, weight: if self.order.has(flag::WEIGHS) { weight } else { 1.0 } }
    }

    /// What `rank` has for the holder of `source`'s tokens.
    fn share_bytes(&self, rank: usize, source: usize) -> usize {
        let shares = self.routing.tokens_of(source).flat_map(|token| self.routing.shares(token));
        shares.filter(|share| share.0 == rank).map(|(_, is_several)| self.bytes(is_several)).sum()
    }

    /// # Safety
    /// `to` is writable and has [`Self::share_bytes`].
    unsafe fn reduce(&self, source: usize, mut to: Span) {
        let (Order { bytes: [bytes, _], scalar, width, .. }, mut terms) = (*self.order, Vec::new());
        for token in self.routing.tokens_of(source) {
            let own = self.routing.choices(token).filter(|choice| choice.rank == self.me);
            terms.clear();
            terms.extend(own.map(|choice| self.term(self.y.address + choice.row * bytes, choice.weight)));
            // SAFETY: the routing's rows were checked against `y`.
            unsafe {
                match terms[..] {
                    [] => {}
                    [lone] => take(&mut to, bytes)
                        .pointer()
                        .copy_from_nonoverlapping(std::ptr::with_exposed_provenance(lone.address), bytes),
                    _ => sum(wide(take(&mut to, self.bytes(true))), &terms, scalar, width),
                }
            }
        }
    }

    /// Adds up `source`'s tokens, in the order of their choices, into the rows of `to`. `shares` has what each member
    /// of the island holds out, and what each other island's holder has sent.
    ///
    /// # Safety
    /// `to` is writable and has a row for each token, and `shares` are readable.
    unsafe fn gather(&self, source: usize, islands: &Islands, shares: &[Span], to: Span) -> Result<()> {
        let (failure, tokens) = (OnceLock::new(), self.routing.tokens_of(source).len());
        // Few parts, since each must walk the tokens before it to find its rows.
        self.helper.divide(to.len, tokens, 4, |part| {
            // SAFETY: the caller vouches for the memory.
            let outcome = unsafe { self.gather_part((source, part), islands, &mut shares.to_vec(), to) };
            outcome.unwrap_or_else(|error| _ = failure.set(error));
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    unsafe fn gather_part(
        &self,
        (source, part): (usize, Range<usize>),
        islands: &Islands,
        shares: &mut [Span],
        to: Span,
    ) -> Result<()> {
        let (Order { bytes: [bytes, _], scalar, width, .. }, is_own) = (*self.order, source == self.me);
        let (mut terms, mut seen) = (Vec::new(), Vec::new());
        for (index, token) in self.routing.tokens_of(source).enumerate().take(part.end) {
            terms.clear();
            seen.clear();
            for choice in self.routing.choices(token) {
                let island = islands.of(choice.rank);
                let from = if island == islands.own { choice.rank } else { islands.holder(source, island) };
                if from == self.me {
                    terms.push(self.term(self.y.address + choice.row * bytes, choice.weight));
                } else if (is_own || island == islands.own) && !seen.contains(&from) {
                    seen.push(from);
                    let is_wide = island != islands.own
                        || self.routing.choices(token).filter(|other| other.rank == from).count() > 1;
                    let row = take(&mut shares[from], self.bytes(is_wide));
                    if row.len != self.bytes(is_wide) {
                        return Err(Error::other("a peer has too few rows for its routing"));
                    }
                    terms.push(if is_wide { wide(row) } else { self.term(row.address, choice.weight) });
                }
            }
            let to =
                Term { address: to.address + index * self.bytes(!is_own), is_wide: !is_own, weight: 1.0 };
            if index >= part.start {
                // SAFETY: the caller vouches for `to`, and each term was checked.
                unsafe { sum(to, &terms, scalar, width) };
            }
        }
        Ok(())
    }
}

fn wide(row: Span) -> Term {
    Term { address: row.address, is_wide: true, weight: 1.0 }
}

/// # Safety
/// As for [`super::run`].
pub(super) async unsafe fn run(call: &mut Call<'_>, job: &Job<'_>) -> Result<Done, Stop> {
    let (group, order, mut blocks) = (call.line.group, &job.order, Default::default());
    let (me, size, mut islands, started) = (group.me, group.size(), Islands::new(group), now());
    let holders: Vec<_> = (0..size).map(|source| islands.holder(source, islands.own)).collect();
    let mut prepare = || {
        let (y, layout) = (job.inputs[0], order.table(job.deal, size));
        let rows = y.len.checked_div(order.bytes[0]).unwrap_or(order.rows);
        // SAFETY: the caller vouches for the table.
        let routing = unsafe { Routing::read(job.inputs[2], layout, order.k, me, rows)? };
        let sums = Sums { order, routing, y, me, helper: &group.engine.helper };
        if sums.routing.tokens_of(me).len() > order.tokens {
            return Err(Error::invalid("the routing has been changed"));
        }
        let lengths: Vec<_> = (0..size)
            .map(|source| if holders[source] == me { 0 } else { sums.share_bytes(me, source) })
            .collect();
        let mut tray = call.scratch(lengths.iter().sum(), false)?;
        let parts: Vec<_> = lengths.iter().map(|&len| take(&mut tray, len)).enumerate().collect();
        let homeward = |source| {
            if source != me && holders[source] == me { sums.routing.tokens_of(source).len() } else { 0 }
        };
        let splits: Vec<_> = (0..size).map(homeward).collect();
        let packed = call.scratch(splits.iter().sum::<usize>() * order.sum_bytes(), false)?;
        let out = job.output(call, order, 0, &mut blocks)?;
        // SAFETY: each part was measured for that.
        let reduce = |&(source, part): &(usize, Span)| unsafe { sums.reduce(source, part) };
        let some =
            |sources: Range<usize>| parts[sources].iter().filter(|part| part.1.len > 0).for_each(reduce);
        call.aside(|_| sums.helper.divide(lengths.iter().sum(), size, size, some));
        let serial = sums.routing.serial;
        Ok(((sums, parts, splits, packed, out), serial))
    };
    let prepared = prepare();
    let mut nanos = now() - started;
    let (sums, parts, splits, packed, out) = super::agree(call, order.digest, job.words, prepared).await?;
    let offered = islands.swap(call, &parts, true).await?;
    let shares_for = |wanted: usize, mut shares: Vec<Span>| {
        offered
            .iter()
            .filter(|(_, source, _)| *source == wanted)
            .for_each(|&(member, _, span)| shares[member] = span);
        shares
    };
    let mut from_abroad = vec![Span::EMPTY; size];
    if islands.count() > 1 {
        let mut rest = packed;
        let gather = |(source, &tokens): (usize, &usize)| {
            let (to, shares) =
                (take(&mut rest, tokens * order.sum_bytes()), shares_for(source, vec![Span::EMPTY; size]));
            // SAFETY: the call holds `to`, and the islands keep the shares mapped.
            unsafe { sums.gather(source, &islands, &shares, to) }
        };
        call.aside(|_| splits.iter().enumerate().filter(|(_, tokens)| **tokens > 0).try_for_each(gather))?;
        islands.check(call).await;
        let expected: Vec<_> =
            abroad(&islands, sums.routing.slots_of(me), order.k, (me, size)).iter().map(Vec::len).collect();
        // SAFETY: the call holds the rows.
        from_abroad =
            unsafe { islands::cross(call, (packed, order.sum_bytes()), &splits, Some(&expected)).await? };
    }
    let (rest, started) = (out.part(sums.routing.tokens_of(me).len() * order.bytes[0], usize::MAX), now());
    // SAFETY: the output has a row for each token, and the shares are kept as above.
    call.aside(|_| unsafe {
        rest.pointer().write_bytes(0, rest.len);
        sums.gather(me, &islands, &shares_for(me, from_abroad), out)
    })?;
    nanos += now() - started;
    islands.check(call).await;
    // Until this round, a peer may be reading the tray.
    agree::poll_objections(call.line, None, NOTHING_EXCHANGED).await?;
    let (mut sent, mut received) = (vec![0; size], vec![0; size]);
    parts.iter().for_each(|(source, part)| sent[holders[*source]] += part.len);
    offered.iter().for_each(|(member, _, span)| received[*member] += span.len);
    islands::count(group, &sent, &received);
    call.copier.time_each = true;
    call.copier.count(Direction::HostToHost, sent.iter().sum::<usize>() + out.len, nanos);
    Ok(Done { blocks, order: *order, used: order.tokens })
}
