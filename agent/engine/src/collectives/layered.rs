//! How a call begins in a group that is not flat: the ranks agree along the tree, and small blocks ride with that.
#![allow(unsafe_code)]

use crossdock_core::agree::{Bundle, Parcel, Parcels, Tally, To, Tree};
use crossdock_core::frame::flag;
use crossdock_core::route::are_distinct;
use crossdock_core::{Error, Result};
use crossdock_memory::Span;
use crossdock_memory::ledger::now;

use super::agreed;
use super::plan::{Plan, bytes_of};
use super::request::{Received, Reduce, Sends, Whole};
use crate::agree::{self, garbled};
use crate::call::Call;
use crate::executor::Stop;
use crate::group::Group;
use crate::moves::nccl;

/// Each block of a plain exchange, for its member.
fn addressed(group: &Group, plan: &Plan<'_>) -> Parcels {
    let mut parcels = Parcels::default();
    let sends = plan.sends(group).enumerate().take_while(|_| plan.exchange.shape[0] > 0);
    for (member, (rows, block)) in sends.filter(|(_, (rows, _))| *rows > 0) {
        parcels.push(Parcel {
            from: group.me,
            to: To::Member(member),
            rows: rows as u64,
            bytes: bytes_of(block),
        });
    }
    parcels
}

/// What this rank sends up with its header.
fn pack(group: &Group, plan: &Plan<'_>) -> Parcels {
    let (rides, from, rows) = (plan.header.has(flag::RIDES), group.me, plan.exchange.shape[0] as u64);
    let bytes = if rides { bytes_of(plan.input.part(0, rows as usize * plan.row_bytes)) } else { &[] };
    let mut parcels = Parcels::default();
    match plan.exchange.whole {
        Whole::Exchange if rides => parcels = addressed(group, plan),
        Whole::Broadcast { root, .. } if rides && root == from => {
            parcels.push(Parcel { from, to: To::Everyone, rows, bytes })
        }
        Whole::AllGather => parcels.push(Parcel { from, to: To::Everyone, rows, bytes }),
        Whole::Reduce(Reduce { fold, .. }) if rides => {
            let mut sum = vec![0; fold.widened(bytes.len())];
            // SAFETY: both are slices.
            unsafe { fold.start(Span::of_mut(&mut sum), Span::of(bytes)) };
            parcels.push(Parcel { from, to: To::Tops, rows, bytes: &sum });
        }
        _ => {}
    }
    if plan.header.has(flag::IN_DEVICE) {
        parcels.push(Parcel { from, to: To::Tops, rows: plan.header.gpu, bytes: &[] });
    }
    parcels
}

fn has_ridden(tally: &Tally) -> bool {
    tally.has(flag::RIDES) && !tally.is_overloaded() && !tally.disagrees()
}

/// Adds up a reduction on its way, and at the top finds out whether ranks share GPUs.
fn condense(group: &Group, plan: &Plan<'_>, Bundle { tally, parcels }: &mut Bundle, is_top: bool) {
    if is_top && tally.has(flag::IN_DEVICE) && !tally.is_overloaded() {
        let gpus = parcels.iter().filter(|parcel| parcel.to == To::Tops).map(|parcel| parcel.rows);
        tally.all |= if are_distinct(gpus) { flag::DISTINCT_GPUS } else { 0 };
    }
    let Whole::Reduce(Reduce { fold, shares, ordered, .. }) = plan.exchange.whole else { return };
    let (parts, len) = (parcels.by_source(To::Tops), plan.exchange.shape[0] * plan.row_bytes);
    let is_sound = !parts.is_empty() && parts.iter().all(|part| part.bytes.len() == fold.widened(len));
    if !has_ridden(tally) || (ordered && !is_top) || !is_sound {
        return;
    }
    let (mut sum, mut result, mut condensed) =
        (parts[0].bytes.to_vec(), vec![0; len * usize::from(is_top)], Parcels::default());
    // SAFETY: all are slices.
    unsafe {
        parts[1..].iter().for_each(|part| fold.merge(Span::of_mut(&mut sum), Span::of(part.bytes)));
        fold.finish(Span::of_mut(&mut result), Span::of(&sum), group.size());
    }
    let mut push = |to, bytes| condensed.push(Parcel { from: group.me, to, rows: 0, bytes });
    match shares {
        _ if !is_top => push(To::Tops, &sum),
        None => push(To::Everyone, &result),
        Some(shares) => {
            let mut rest = &result[..];
            for (member, rows) in shares.iter().enumerate().filter(|(_, rows)| **rows > 0) {
                push(To::Member(member), rest.split_off(..rows * plan.row_bytes).unwrap_or_default());
            }
        }
    }
    *parcels = condensed;
}

fn for_me<'a>(group: &Group, parcels: &'a Parcels) -> impl Iterator<Item = Parcel<'a>> + use<'a> {
    let me = group.me;
    parcels.iter().filter(move |parcel| parcel.to == To::Everyone || parcel.to == To::Member(me))
}

/// `None` where the ranks agree, but must go on to the direct exchange.
pub(super) async fn run(call: &mut Call<'_>, plan: &Plan<'_>) -> Result<Option<Received>, Stop> {
    let (line, group, whole) = (call.line, call.line.group, plan.exchange.whole);
    let (own, is_plain) = (Bundle::new(&plan.header, pack(group, plan)), matches!(whole, Whole::Exchange));
    let on_the_way = |bundle: &mut Bundle, is_top| condense(group, plan, bundle, is_top);
    let Bundle { tally, mut parcels } =
        agree::climb(line, Tree::of(&group.topology), own, !is_plain, on_the_way).await?;
    call.gathered.get_or_insert_with(now);
    if tally.disagrees() {
        return Err(agree::explain(line, plan.describe(call)).await);
    }
    let may_go_on =
        !group.membership.spec.memory.debug.checksum && (tally.is_on_host() || !tally.is_overloaded());
    if !may_go_on
        || (!tally.is_on_host() && !nccl::choose(call, &tally, || tally.has(flag::DISTINCT_GPUS)).await?)
    {
        return Ok(None);
    }
    let crosses = !has_ridden(&tally) && tally.has(flag::CROSSES);
    if crosses {
        let own = Bundle { tally: Tally::of(&plan.header), parcels: addressed(group, plan) };
        parcels = agree::climb(line, Tree::wide(&group.topology), own, false, |_, _| ()).await?.parcels;
    }
    let has_parcels = crosses || has_ridden(&tally);
    let counted = if matches!(plan.exchange.sends, Sends::Nothing) { 0 } else { group.size() };
    let expected = |expect: super::Expect<'_>| (0..counted).map(|member| expect.of(member)).collect();
    let rows: Vec<usize> = match (whole, plan.exchange.expect) {
        (Whole::Broadcast { .. } | Whole::Reduce(_), Some(expect)) => expected(expect),
        (_, Some(expect)) if tally.knows_counts() => expected(expect),
        _ if has_parcels || (matches!(whole, Whole::AllGather) && !tally.is_overloaded()) => {
            let mut rows = vec![0; counted];
            for parcel in for_me(group, &parcels) {
                *rows.get_mut(parcel.from).ok_or_else(|| garbled(group.members[parcel.from]))? =
                    parcel.rows as usize;
            }
            rows
        }
        _ => return Ok(None),
    };
    let reduced = match whole {
        _ if !tally.is_on_host() => agreed::by_nccl(call, plan, &tally, &rows).await?,
        Whole::Reduce(reduce) if has_parcels => unpack_result(call, &parcels, reduce.to).map(|()| true)?,
        _ if has_parcels => {
            agreed::accept(call, plan, &tally, &rows).await?;
            unpack(call, plan, &parcels, &rows).map(|()| false)?
        }
        _ if tally.has(flag::STEPS) => agreed::by_steps(call, plan, &tally, &rows).await?,
        _ => return Ok(None),
    };
    Ok(Some(plan.received(call, rows, reduced)))
}

fn unpack_result(call: &mut Call<'_>, parcels: &Parcels, to: Span) -> Result<()> {
    let result = for_me(call.line.group, parcels).next().map_or(&[][..], |parcel| parcel.bytes);
    if result.len() != to.len {
        return Err(Error::other("a peer sent a garbled part of the reduction"));
    }
    // SAFETY: `to` is the reduction's checked output, on the host.
    unsafe { call.copier.copy(to, Span::of(result)) }
}

fn unpack(call: &mut Call<'_>, plan: &Plan<'_>, parcels: &Parcels, rows: &[usize]) -> Result<()> {
    let (group, whole) = (call.line.group, plan.exchange.whole);
    let (places, mut filled) = (plan.receives(call, rows).collect::<Vec<_>>(), 0);
    for parcel in for_me(group, parcels) {
        // A root that broadcasts in place has nowhere to put its own.
        let place = places
            .get(parcel.from)
            .filter(|place| place.len == parcel.bytes.len() || parcel.from == group.me);
        let place = *place.ok_or_else(|| garbled(group.members[parcel.from]))?;
        // SAFETY: it is a checked part of a host output.
        unsafe { call.copier.copy(place, Span::of(parcel.bytes))? };
        filled += place.len;
    }
    if filled != places.iter().map(|place| place.len).sum::<usize>() {
        return Err(Error::other("a block was lost on its way through a peer"));
    }
    // Whichever ranks passed them on, these blocks count as traffic between their two ends.
    for (member, ((_, send), place)) in
        plan.sends(group).zip(places).enumerate().filter(|_| matches!(whole, Whole::Exchange))
    {
        group.count_sent(member, group.plain_transport(member), send.len);
        group.count_received(member, group.plain_transport(member), place.len);
    }
    Ok(())
}
