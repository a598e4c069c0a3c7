//! Blocks on one GPU where neither buffer is in a pool, but the input's allocation can be shared. The receiver then
//! reads it in place, which saves a window's second copy and its round of switches between contexts.
#![allow(unsafe_code)]

use std::sync::Arc;

use crossdock_core::frame::Place;
use crossdock_core::route::Path;
use crossdock_core::{Error, Result};

use crate::call::Call;
use crate::executor::Stop;
use crate::leg::Leg;

/// A region, an offset in it and a length.
pub(super) type Stretch = [u64; 3];

/// Turns the windows that can be done without into loans. Returns each leg's stretches, or none.
pub(super) fn grant(call: &mut Call<'_>, legs: &mut [Leg]) -> Result<Vec<Vec<Stretch>>> {
    let (line, has_windows) = (call.line, legs.iter().any(|leg| leg.outgoing == Path::Window));
    let Some(gpu) = call.gpu.filter(|_| has_windows).and_then(|_| call.copier.device.gpu()) else {
        return Ok(Vec::new());
    };
    let mut all = vec![Vec::new(); legs.len()];
    for (stretches, leg) in all.iter_mut().zip(legs).filter(|(_, leg)| leg.outgoing == Path::Window) {
        let (agent, loans) = (&*line.group.membership.agent, &line.group.engine.loans);
        let Some(parts) = call.aside(|_| loans.of(gpu, leg.send, agent)) else { continue };
        let mut link = line.links.known(leg.rank)?;
        let export = |(region, _): &(_, _)| link.wire.sharing().map_or(Ok(()), |near| near.export(region));
        if let Err(cause) = parts.iter().try_for_each(export) {
            loans.tell(agent, Err(&cause.message));
            continue;
        }
        for (region, part) in parts {
            stretches.push([region.id(), (part.address - region.span().address) as u64, part.len as u64]);
            call.held.mapped.push(region as Arc<_>);
        }
        leg.outgoing = Path::Loan;
    }
    Ok(all)
}

/// Queues the copy of a peer's block, if its answer carried a loan.
pub(super) fn read(call: &mut Call<'_>, leg: &mut Leg) -> Result<(), Stop> {
    if leg.incoming != Path::Window || leg.enclosed.is_empty() {
        return Ok(());
    }
    leg.incoming = Path::Loan;
    let mut rest = leg.receive;
    for stretch in leg.enclosed.chunks_exact(size_of::<Stretch>()) {
        let [region, offset, len]: Stretch = bytemuck::pod_read_unaligned(stretch);
        let from = call.reach(leg.rank, Place { region, offset }, len as usize)?;
        // SAFETY: a checked part of the output, and of a region that stays mapped until the call's copies have ended.
        unsafe { call.copier.copy(rest, from)? };
        rest = rest.part(from.len, usize::MAX);
    }
    match rest.len {
        0 => Ok(()),
        _ => Err(Error::other("a peer lent less than its block").or_blame(leg.rank).into()),
    }
}
