//! The exchange in which each rank deals with every other.
//!
//! 1. Headers, with small blocks riding along. All ranks get the same tally; a small call ends here.
//! 2. Answers, and then the bytes, each pair's by its own path.
#![allow(unsafe_code)]

use crossdock_core::agree::Tally;
use crossdock_core::frame::{Header, Words, flag};
use crossdock_core::route::{Path, are_distinct};
use crossdock_core::verdict::Statement;
use crossdock_core::{Direction, Error, Result};
use crossdock_memory::Span;
use crossdock_memory::ledger::now;

use super::agreed;
use super::plan::{Plan, bytes_of};
use super::request::{Outcome, Received, Reduce, Sends};
use crate::agree;
use crate::call::{Call, Line, Round};
use crate::executor::Stop;
use crate::leg::Leg;
use crate::links::{Link, Slotted};
use crate::moves::pairs::{self, Transfer};
use crate::moves::rounds::round;
use crate::moves::{checksum, nccl};

const LEAST_SLOTTED: u32 = 256;

#[inline]
pub(super) async fn run(call: &mut Call<'_>, plan: &Plan<'_>) -> Result<Received, Stop> {
    let (line, mut legs) = (call.line, std::mem::take(call.spare_legs));
    legs.clear();
    legs.extend(plan.sends(line.group).enumerate().map(|(member, (rows, block))| {
        let mut leg = Leg::new(line.group, member, block);
        leg.header = Header { rows: rows as u64, ..plan.header };
        leg.outgoing = if plan.is_inline(line.group, member, block) { Path::Inline } else { Path::Nothing };
        leg
    }));
    let checks = line.group.membership.spec.memory.debug.checksum;
    let sums = if checks { Some(Box::pin(checksum::of_sent(call, &legs)).await?) } else { None };
    headers(line, slot_for(line, plan), &mut legs).await?;
    call.gathered.get_or_insert_with(now);
    let mut tally = Tally::of(&legs[0].header);
    legs[1..].iter().for_each(|leg| tally.add(&Tally::of(&leg.header)));
    let counted = if matches!(plan.exchange.sends, Sends::Nothing) { 0 } else { legs.len() };
    let rows: Vec<usize> = legs[..counted].iter().map(|leg| leg.header.rows as usize).collect();
    if (tally.any ^ tally.all) & flag::SHARES_OUT != 0 && !tally.disagrees() {
        drop_inline(line, &mut legs);
        return Ok(Received { outcome: Outcome::Void, ..plan.received(call, rows, false) });
    }
    let mut reduced = false;
    if tally.is_on_host() && tally.has(flag::ALL_INLINE) && !tally.has(flag::STEPS) && !tally.disagrees() {
        if !tally.settled() {
            let objection = plan.accept(call, &rows).err();
            pairs::object(line, &mut legs, objection).await.inspect_err(|_| drop_inline(line, &mut legs))?;
        }
        if let Some(reduce) = plan.folds_inline(line.group) {
            fold_inline(line, reduce, &mut legs)?;
            reduced = true;
        } else {
            plan.lay_out(call, &rows)?;
            place(call, plan, &rows, &mut legs);
            copy_inline(call, &mut legs)?;
            let own = &legs[line.group.me];
            // SAFETY: they are checked parts of the caller's buffers.
            unsafe { call.copier.copy(own.receive, own.send)? };
        }
        pairs::count(call, &legs);
    } else {
        let outcome = Box::pin(carry_on(call, plan, &tally, &rows, &mut legs)).await;
        drop_inline(line, &mut legs);
        reduced = outcome?;
    }
    if let Some(sums) = sums {
        Box::pin(checksum::verify(call, &mut legs, &sums)).await?;
    }
    *call.spare_legs = legs;
    Ok(plan.received(call, rows, reduced))
}

/// A small block for several peers on the node is written once, which saves taking its lines from each of their caches.
#[inline]
fn slot_for(line: Line<'_>, plan: &Plan<'_>) -> Option<Slotted> {
    let is_for_all =
        matches!(plan.exchange.sends, Sends::ToAll | Sends::ToOthers) && plan.header.has(flag::ALL_INLINE);
    let is_worth_it = line.group.one_node && line.group.size() > 2 && plan.header.largest >= LEAST_SLOTTED;
    (is_for_all && is_worth_it)
        .then(|| line.links.put_in_slot(bytes_of(plan.input.part(0, plan.header.largest as usize))))?
}

/// Sends each leg's header, and puts the peer's in its place.
#[inline]
fn headers(line: Line<'_>, slotted: Option<Slotted>, legs: &mut [Leg]) -> impl Future<Output = Result<()>> {
    let say = move |_, leg: &mut Leg, link: &mut Link, tag| {
        let inline = if leg.outgoing == Path::Inline { leg.send } else { Span::EMPTY };
        match slotted.and_then(|slotted| line.links.slot_of(slotted)) {
            Some(slot) => link.post_slot(&leg.header.encode(tag), bytes_of(inline), slot),
            None => link.post(&leg.header.encode(tag), bytes_of(inline)),
        }
        if leg.near {
            line.group
                .lane
                .count(&line.group.lane.copy_bytes[Direction::HostToHost as usize], inline.len as u64);
        }
        Ok(true)
    };
    let hear = |leg: &mut Leg, words: &Words, payload: &[u8]| {
        (leg.header, leg.inline) = (Header::decode(words), payload.len());
        leg.inline > 0
    };
    round(line, Round::Header, legs, say, hear)
}

/// The first round of a rank whose arguments are bad.
pub(super) async fn refuse(line: Line<'_>, header: Header) -> Result<()> {
    let leg = |member| Leg { header, ..Leg::new(line.group, member, Span::EMPTY) };
    let mut legs: Vec<_> = (0..line.group.size()).map(leg).collect();
    headers(line, None, &mut legs).await?;
    drop_inline(line, &mut legs);
    Ok(())
}

#[inline]
fn place(call: &Call<'_>, plan: &Plan<'_>, rows: &[usize], legs: &mut [Leg]) {
    legs.iter_mut().zip(plan.receives(call, rows)).for_each(|(leg, block)| leg.receive = block);
}

fn wrong_size(leg: &Leg) -> Error {
    Error::other(format!("rank {} sent a block of the wrong size", leg.rank)).or_blame(leg.rank)
}

/// Takes the blocks that came with the headers out of their links.
#[inline]
fn copy_inline(call: &mut Call<'_>, legs: &mut [Leg]) -> Result<()> {
    let (links, tag) = (call.line.links, call.line.tag(Round::Header));
    for leg in
        legs.iter_mut().filter(|leg| !leg.is_own && matches!(leg.incoming, Path::Nothing | Path::Inline))
    {
        if leg.inline != leg.receive.len {
            return Err(wrong_size(leg));
        }
        if std::mem::take(&mut leg.inline) > 0 {
            let mut link = links.known(leg.rank)?;
            let (_, payload) = link.peek(tag)?.ok_or_else(|| wrong_size(leg))?;
            // SAFETY: it is a checked part of the output. The driver has read pageable memory when a copy returns.
            unsafe { call.copier.copy(leg.receive, Span::of(payload))? };
            link.pop(tag);
        }
    }
    Ok(())
}

/// Adds up the blocks that came with the headers where they lie.
#[inline]
fn fold_inline(line: Line<'_>, Reduce { to, fold, .. }: Reduce<'_>, legs: &mut [Leg]) -> Result<()> {
    for leg in legs.iter_mut() {
        leg.receive = match leg.inline {
            _ if leg.is_own => leg.send,
            0 => Span::EMPTY,
            _ => line
                .links
                .known(leg.rank)?
                .peek(line.tag(Round::Header))?
                .map_or(Span::EMPTY, |(_, payload)| Span::of(payload)),
        };
        if leg.receive.len != to.len {
            return Err(wrong_size(leg));
        }
    }
    if to.len > 0 {
        // SAFETY: the output was checked, and a link keeps a payload in its place until that is popped.
        unsafe { fold.blocks(to, legs.len(), |member| legs[member].receive) };
    }
    drop_inline(line, legs);
    Ok(())
}

fn drop_inline(line: Line<'_>, legs: &mut [Leg]) {
    for leg in legs.iter_mut().filter(|leg| leg.inline > 0) {
        line.links.inspect(leg.rank, |link| link.pop(line.tag(Round::Header)));
        leg.inline = 0;
    }
}

/// A call that the headers did not finish. Returns whether a reduction was done whole.
async fn carry_on(
    call: &mut Call<'_>,
    plan: &Plan<'_>,
    tally: &Tally,
    rows: &[usize],
    legs: &mut [Leg],
) -> Result<bool, Stop> {
    let line = call.line;
    if tally.disagrees() {
        return Err(Box::pin(agree::explain(line, plan.describe(call))).await);
    }
    if tally.has(flag::STEPS) && plan.schedule.is_some() {
        return Box::pin(agreed::by_steps(call, plan, tally, rows)).await;
    }
    let distinct = || are_distinct(legs.iter().map(|leg| leg.header.gpu));
    if !tally.is_on_host() && nccl::choose(call, tally, distinct).await? {
        let reduced = Box::pin(agreed::by_nccl(call, plan, tally, rows)).await?;
        place(call, plan, rows, legs);
        return Ok(reduced);
    }
    call.copier.time_each = true;
    if legs.len() == 1 && tally.has(flag::IN_DEVICE | flag::OUT_DEVICE) {
        Box::pin(copy_alone(call, plan, tally, rows, legs)).await?;
    } else {
        line.links.pulse.leave_to_driver().await;
        // Peers are about to read the input and write the output, outside this stream's order.
        call.await_stream().await?;
        match prepare(call, plan, tally, rows, legs).await? {
            Ok(mut transfer) => {
                transfer.answer(call, legs).await?;
                copy_inline(call, legs)?;
                transfer.run(call, legs).await?;
            }
            Err(objection) => pairs::object(line, legs, Some(objection)).await?,
        }
    }
    pairs::count(call, legs);
    Ok(false)
}

/// With no peer to wait for, a copy within the GPU is left to the stream. A later call counts its time.
async fn copy_alone(
    call: &mut Call<'_>,
    plan: &Plan<'_>,
    tally: &Tally,
    rows: &[usize],
    legs: &mut [Leg],
) -> Result<(), Stop> {
    agreed::accept(call, plan, tally, rows).await?;
    place(call, plan, rows, legs);
    // SAFETY: the caller's buffers are ordered by its stream, and the pool's by their fences.
    unsafe { call.copier.copy(legs[0].receive, legs[0].send)? };
    let ticket = call.copier.device.flush()?;
    Ok(call.copier.device.has_finished(ticket).map(drop)?)
}

/// Readies the output and each leg's path, or else an objection.
async fn prepare(
    call: &mut Call<'_>,
    plan: &Plan<'_>,
    tally: &Tally,
    rows: &[usize],
    legs: &mut [Leg],
) -> Result<Result<Transfer, Statement>> {
    if let Err(objection) = plan.accept(call, rows) {
        return Ok(Err(objection));
    }
    place(call, plan, rows, legs);
    let for_all = Path::for_all(tally, legs.len());
    for leg in legs.iter_mut() {
        (leg.outgoing, leg.incoming) = match for_all {
            Some(path) => (path, path),
            None if leg.is_own => (Path::Nothing, Path::Nothing),
            None => (
                if leg.outgoing == Path::Inline {
                    Path::Inline
                } else {
                    Path::between(&plan.header, &leg.header, leg.near)
                },
                match leg.inline {
                    len if len == leg.receive.len => Path::Inline,
                    0 if !leg.header.has(flag::ALL_INLINE) => {
                        Path::between(&leg.header, &plan.header, leg.near)
                    }
                    _ => return Err(wrong_size(leg)),
                },
            ),
        };
    }
    let bytes = |block: fn(&Leg) -> Span| legs.iter().map(|leg| block(leg).len).sum::<usize>();
    let is_large = bytes(|leg| leg.send).max(bytes(|leg| leg.receive)) >= call.line.group.cache_room;
    call.copier.outgrows_cache = is_large && for_all.is_none();
    let buffers = [plan.input, plan.output(call)];
    Ok(Transfer::prepare(call, legs, buffers).await?.map_err(Statement::refusal))
}
