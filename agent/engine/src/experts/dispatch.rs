//! Brings each token to the rows of its experts.

use std::ops::Range;

use crossdock_core::experts::{Record, Slot, rank_of};
use crossdock_core::plan::integers;
use crossdock_core::verdict::Statement;
use crossdock_core::{Direction, Error, Result};
use crossdock_memory::Span;
use crossdock_memory::ledger::now;

use super::islands::{self, Islands, take};
use super::routing::{self, Routing};
use super::{Done, Job, Order, arithmetic, flag};
use crate::agree::{self, NOTHING_EXCHANGED};
use crate::call::Call;
use crate::copy::bypass;
use crate::executor::Stop;

/// The least row that is worth writing around the cache.
const LONG_ROW: usize = 2048;
/// How finely two threads share the tokens.
const PARTS: usize = 32;

/// # Safety
/// Both are valid and apart, and `to` is writable.
#[inline]
unsafe fn copy(to: Span, from: Span, around_cache: bool) {
    // SAFETY: the caller vouches for them.
    unsafe {
        match to.len.min(from.len) {
            len if around_cache && len >= LONG_ROW => bypass::copy(to.pointer(), from.pointer(), len),
            len => to.pointer().copy_from_nonoverlapping(from.pointer(), len),
        }
    }
}

/// Writes a record for each of `tokens` that has a slot.
unsafe fn stage(order: &Order, inputs: [Span; 4], slots: &[Slot], tray: Span, tokens: Range<usize>) {
    let (Order { k, bytes, .. }, [x, scales, _, weights]) = (order, inputs);
    let (record, x_bytes) = (order.record(), x.len.checked_div(order.tokens).unwrap_or(0));
    for (token, slots) in slots.chunks(*k).enumerate().take(tokens.end).skip(tokens.start) {
        let to = tray.part(token * record.len, record.len);
        // SAFETY: the caller vouches for the inputs, and the tray has a record for each token.
        unsafe {
            for (choice, &slot) in slots.iter().enumerate().take_while(|_| order.has(flag::FRESH)) {
                let weight = || arithmetic::float(weights.address, token * k + choice, order.weight_scalar);
                to.pointer().cast::<f64>().add(choice).write(if weights.len > 0 { weight() } else { 1.0 });
                to.pointer().add(8 * k).cast::<Slot>().add(choice).write(slot);
            }
            if order.has(flag::QUANTIZES) {
                arithmetic::quantize(
                    record.at.map(|at| to.address + at),
                    x.address + token * x_bytes,
                    order.scalar,
                    order.width,
                );
            } else if slots.iter().any(|&slot| slot >= 0) {
                copy(to.part(record.at[0], bytes[0]), x.part(token * bytes[0], bytes[0]), false);
                copy(to.part(record.at[1], bytes[1]), scales.part(token * bytes[1], bytes[1]), false);
            }
        }
    }
}

/// For each member that holds this rank's tokens on another island, the tokens that are needed there.
pub(super) fn abroad(
    islands: &Islands,
    slots: &[Slot],
    k: usize,
    (me, size): (usize, usize),
) -> Vec<Vec<usize>> {
    let mut lists = vec![Vec::new(); size];
    for (token, slots) in slots.chunks(k).enumerate().take_while(|_| islands.count() > 1) {
        for island in slots
            .iter()
            .filter_map(|&slot| Some(islands.of(rank_of(slot)?)))
            .filter(|&island| island != islands.own)
        {
            let list = &mut lists[islands.holder(me, island)];
            list.extend((list.last() != Some(&token)).then_some(token));
        }
    }
    lists
}

struct Prepared {
    tray: Span,
    /// The records for other islands, and how many go to each member.
    packed: Span,
    splits: Vec<usize>,
}

unsafe fn prepare(
    call: &mut Call<'_>,
    job: &Job<'_>,
    islands: &Islands,
    earlier: Option<&Routing<'_>>,
) -> Result<Prepared> {
    let (group, order, ids) = (call.line.group, &job.order, job.inputs[2]);
    let slots = match earlier {
        Some(routing) => routing.slots_of(group.me).to_vec(),
        None => {
            // SAFETY: the caller vouches for the ids.
            let ids =
                integers(unsafe { std::slice::from_raw_parts(ids.pointer(), ids.len) }, order.kind as i32);
            ids.enumerate()
                .map(|(entry, id)| job.deal.slot(id, group.me, entry / order.k))
                .collect::<Result<_>>()?
        }
    };
    if slots.len() > order.tokens * order.k {
        return Err(Error::invalid("x has fewer tokens than its routing"));
    }
    let (len, lists) = (order.record().len, abroad(islands, &slots, order.k, (group.me, group.size())));
    let splits: Vec<_> = lists.iter().map(Vec::len).collect();
    let tray = call.scratch(slots.len() / order.k * len, false)?;
    let packed = call.scratch(splits.iter().sum::<usize>() * len, false)?;
    // SAFETY: the caller vouches for the inputs, and the call holds the rest.
    call.aside(|_| unsafe {
        let (helper, inputs) = (&group.engine.helper, job.inputs);
        helper.divide(tray.len, slots.len() / order.k, PARTS, |tokens| {
            stage(order, inputs, &slots, tray, tokens)
        });
        let mut rest = packed;
        lists
            .iter()
            .flatten()
            .for_each(|token| copy(take(&mut rest, len), tray.part(token * len, len), false));
    });
    Ok(Prepared { tray, packed, splits })
}

/// Reads each of `tokens` that has rows here once, and writes those.
unsafe fn spread(
    order: &Order,
    routing: &Routing<'_>,
    (batches, tokens): (&[Span], Range<usize>),
    (me, around_cache): (usize, bool),
    to: [Span; 2],
) {
    let record = order.record();
    for (part, (to, bytes)) in
        to.into_iter().zip(order.bytes).enumerate().filter(|(_, (_, bytes))| *bytes > 0)
    {
        for (source, batch) in batches.iter().enumerate() {
            let own = routing.tokens_of(source);
            for token in own.start.max(tokens.start)..own.end.min(tokens.end) {
                let from = batch.part((token - own.start) * record.len + record.at[part], bytes);
                for choice in routing.choices(token).filter(|choice| choice.rank == me) {
                    // SAFETY: `part` keeps both inside their spans, which the caller vouches for.
                    unsafe { copy(to.part(choice.row * bytes, bytes), from, around_cache) };
                }
            }
        }
    }
}

unsafe fn zero_gaps(order: &Order, routing: &Routing<'_>, to: [Span; 2]) {
    for (to, bytes) in to.into_iter().zip(order.bytes) {
        for gap in routing.gaps().chain(order.has(flag::ZEROES_REST).then_some(routing.used..order.rows)) {
            let gap = to.part(gap.start.saturating_mul(bytes), gap.len() * bytes);
            // SAFETY: `part` keeps it inside its span, which the caller vouches for.
            unsafe { gap.pointer().write_bytes(0, gap.len) };
        }
    }
}

/// Makes the outputs. A failure here is this rank's alone, which the closing round tells the others of.
unsafe fn receive<'a>(
    call: &mut Call<'_>,
    job: &Job<'_>,
    batches: &[Span],
    earlier: Option<Routing<'a>>,
) -> Result<(Done, Routing<'a>, Span)> {
    let (group, mut order, mut blocks) = (call.line.group, job.order, Default::default());
    let (record @ Record { len, .. }, mut counts) = (order.record(), Span::EMPTY);
    let routing = match earlier {
        Some(routing) => routing,
        None => {
            let entries = batches.iter().map(|batch| batch.len / len * order.k).sum();
            order.entries = if order.has(flag::FIXED) { order.entries } else { entries };
            if entries > order.entries.min(i32::MAX as usize) {
                return Err(Error::invalid("the ranks have made too many choices for one call"));
            }
            let (table, layout) =
                (job.output(call, &order, 2, &mut blocks)?, order.table(job.deal, group.size()));
            let terms = (order.k, order.align, group.me, ((call.sequence - 1) % i32::MAX as u64) as i32 + 1);
            // SAFETY: the table is as long as its layout, and outlives the call.
            unsafe {
                let used = routing::lay_out(table, layout, (batches, record), terms)?;
                order.rows = if order.has(flag::FIXED) { order.rows } else { used };
                counts = job.output(call, &order, 3, &mut blocks)?;
                Routing::read(table, layout, order.k, group.me, order.rows)?
            }
        }
    };
    let to = [job.output(call, &order, 0, &mut blocks)?, job.output(call, &order, 1, &mut blocks)?];
    let (started, bytes) = (now(), routing.used * (order.bytes[0] + order.bytes[1]));
    // SAFETY: the batches stay mapped, and the outputs are the call's.
    call.aside(|_| unsafe {
        let (tokens, way) = (routing.tokens_of(group.size() - 1).end, (group.me, bytes >= group.cache_room));
        group
            .engine
            .helper
            .divide(bytes, tokens, PARTS, |tokens| spread(&order, &routing, (batches, tokens), way, to));
        zero_gaps(&order, &routing, to);
    });
    call.copier.time_each = true;
    call.copier.count(Direction::HostToHost, bytes, now() - started);
    Ok((Done { blocks, order, used: routing.used }, routing, counts))
}

/// # Safety
/// As for [`super::run`].
pub(super) async unsafe fn run(call: &mut Call<'_>, job: &Job<'_>) -> Result<Done, Stop> {
    let (group, order) = (call.line.group, &job.order);
    let (me, size, len, mut islands) = (group.me, group.size(), order.record().len, Islands::new(group));
    // SAFETY: the caller vouches for the inputs.
    let mut prepared = || unsafe {
        let read = || Routing::read(job.inputs[2], order.table(job.deal, size), order.k, me, order.rows);
        let earlier = (!order.has(flag::FRESH)).then(read).transpose()?;
        let serial = earlier.as_ref().map_or(0, |routing| routing.serial);
        Ok(((prepare(call, job, &islands, earlier.as_ref())?, earlier), serial))
    };
    let prepared = prepared();
    let (Prepared { tray, packed, splits }, earlier) =
        super::agree(call, order.digest, job.words, prepared).await?;
    let mut held = vec![(me, tray)];
    if islands.count() > 1 {
        // SAFETY: the call holds the records.
        held.extend(
            unsafe { islands::cross(call, (packed, len), &splits, None).await? }.into_iter().enumerate(),
        );
    }
    let mut batches = vec![Span::EMPTY; size];
    for (_, source, batch) in islands.swap(call, &held, false).await? {
        batches[source] = batch.part(0, batch.len / len.max(1) * len);
    }
    // SAFETY: the caller vouches for the outputs.
    let received = unsafe { receive(call, job, &batches, earlier) };
    islands.check(call).await;
    let objection = received.as_ref().err().cloned().map(Statement::refusal);
    agree::poll_objections(call.line, objection, NOTHING_EXCHANGED).await?;
    let (done, routing, counts) = received?;
    let (mut sent, mut taken, bytes) = (vec![0; size], vec![0; size], order.bytes[0] + order.bytes[1]);
    for (source, holder) in (0..size).map(|source| (source, islands.holder(source, islands.own))) {
        for (rank, _) in routing.tokens_of(source).flat_map(|token| routing.shares(token)) {
            sent[rank] += bytes * usize::from(holder == me && islands.of(rank) == islands.own);
            taken[holder] += bytes * usize::from(rank == me);
        }
    }
    islands::count(group, &sent, &taken);
    if order.has(flag::FRESH) {
        job.load.add(routing.counts());
        // SAFETY: there is room for a count for each local expert.
        routing
            .counts()
            .enumerate()
            .for_each(|(at, count)| unsafe { counts.pointer().cast::<u64>().add(at).write(count) });
    }
    Ok(done)
}
