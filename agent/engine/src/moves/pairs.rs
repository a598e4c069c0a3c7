//! Moves each leg's blocks by its own path. First each side answers with where to write and read, or objects; no
//! one writes before it has every answer.
#![allow(unsafe_code)]

use std::sync::Arc;

use crossdock_core::frame::{Answer, Place, Words};
use crossdock_core::route::Path;
use crossdock_core::verdict::Statement;
use crossdock_core::{Result, Transport};
use crossdock_memory::{Region, Span};

use super::rounds::{check_sources, round, signal};
use super::same_gpu::{self, LEADER, Relay, Windows};
use super::streams::Streams;
use super::trays::{self, Trays};
use super::{fetch, lend};
use crate::agree::{self, NOTHING_EXCHANGED};
use crate::call::{Call, Line, Round};
use crate::copy::Load;
use crate::copy::foreign::Permit;
use crate::executor::Stop;
use crate::leg::Leg;
use crate::links::Link;

/// What a transfer needs besides its buffers. The call holds the memory.
pub(crate) struct Transfer {
    /// The whole input and output, where the legs are parts of one each.
    buffers: [Span; 2],
    /// How many scratch blocks the call held before.
    earlier: usize,
    streams: Streams,
    windows: Windows,
    relay: Option<Relay>,
    permits: Vec<Permit>,
    trays: Trays,
    loans: Vec<Vec<lend::Stretch>>,
}

/// Lets the peer reach `span`, if that is in a pool, and says where it is.
pub(crate) fn share(link: &mut Link, span: Span) -> Result<Place> {
    let region: Option<Arc<Region>> = Region::containing(span.address, span.len).filter(|_| span.len > 0);
    let Some((region, near)) = region.zip(link.wire.sharing()) else { return Ok(Place::default()) };
    near.export(&region)?;
    Ok(Place { region: region.id(), offset: (span.address - region.span().address) as u64 })
}

fn hear(leg: &mut Leg, words: &Words, payload: &[u8]) -> bool {
    (leg.answer, leg.enclosed) = (Answer::decode(words), payload.to_vec());
    false
}

/// Fails with the verdict if any rank objected.
fn judge(line: Line<'_>, legs: &[Leg], own: Option<&[u8]>) -> Result<(), Stop> {
    let objections = legs.iter().filter(|leg| leg.answer.objects).map(|leg| (leg.rank, &leg.enclosed[..]));
    let mut said = objections.chain(own.map(|own| (line.group.membership.rank, own))).peekable();
    match said.peek() {
        Some(_) => Err(agree::still_usable(agree::judge(said)?, NOTHING_EXCHANGED)),
        None => Ok(()),
    }
}

/// Answers every member with an objection, or where no block is left to move, that it has none.
pub(crate) async fn object(line: Line<'_>, legs: &mut [Leg], own: Option<Statement>) -> Result<(), Stop> {
    own.as_ref().map(|own| agree::check_fit_to_say(line, own)).transpose()?;
    let (answer, own) = (Answer { objects: own.is_some(), ..Answer::default() }, own.map(|own| own.encode()));
    let say = |_, _: &mut Leg, link: &mut Link, tag| {
        link.post(&answer.encode(tag), own.as_deref().unwrap_or_default());
        Ok(true)
    };
    round(line, Round::Answer, legs, say, hear).await?;
    judge(line, legs, own.as_deref())
}

/// Counts the legs' bytes under what carried them.
#[inline]
pub(crate) fn count(call: &mut Call<'_>, legs: &[Leg]) {
    let group = call.line.group;
    for leg in legs {
        group.count_sent(leg.member, leg.carried[0], leg.send.len);
        group.count_received(leg.member, leg.carried[1], leg.receive.len);
        let noted = (leg.member, leg.carried[0]);
        if matches!(noted.1, Transport::Cuda | Transport::Rdma) && !call.carried.others.contains(&noted) {
            call.carried.others.push(noted);
        }
    }
}

impl Transfer {
    /// The inner error is this rank's lack of memory, to which the others have not yet committed themselves.
    pub async fn prepare(call: &mut Call<'_>, legs: &mut [Leg], buffers: [Span; 2]) -> Result<Result<Self>> {
        let (earlier, mut streams) = (call.held.scratch.len(), Streams::connect(call.line, legs).await?);
        // Several kernel reads of the same pages hold each other up, so a block for several peers prefers a tray.
        let is_repeated = trays::is_repeated(legs);
        let permits = if is_repeated { Vec::new() } else { fetch::grant(call.line, legs) };
        let (is_relayed, loans) =
            (legs.iter().any(|leg| leg.incoming == Path::Relay), lend::grant(call, legs)?);
        Ok(streams.allocate(call).and_then(|()| {
            let (windows, trays) = (Windows::new(call, legs)?, Trays::new(call, legs)?);
            let permits = if is_repeated { fetch::grant(call.line, legs) } else { permits };
            let relay = is_relayed.then(|| Relay::new(call, legs)).transpose()?;
            Ok(Self { buffers, earlier, streams, windows, relay, permits, trays, loans })
        }))
    }

    pub async fn answer(&mut self, call: &mut Call<'_>, legs: &mut [Leg]) -> Result<(), Stop> {
        let Self { buffers: [input, output], streams, windows, relay, permits, trays, loans, .. } = self;
        // SAFETY: from checked parts of the input, to trays that the call holds.
        unsafe { call.make(&trays.staging(0).collect::<Vec<_>>()).await };
        if let Some(relay) = relay {
            relay.down(call, *input).await?;
        }
        let (line, table) = (call.line, same_gpu::table(legs, [*input, *output]));
        let (held, around_cache) = (&mut call.held, call.copier.outgrows_cache);
        let say = |index: usize, leg: &mut Leg, link: &mut Link, tag| {
            let (to_leader, mut answer) =
                (leg.incoming == Path::Delegated && index == LEADER, Answer::default());
            let write_to = match leg.incoming {
                Path::Push => Some(leg.receive),
                Path::Window => Some(windows.0[index]),
                _ => to_leader.then_some(*output),
            };
            if let Some(span) = write_to {
                held.exposed.extend((span.len > 0).then_some(span));
                held.writers.extend(link.wire.socket().map(|(socket, _)| socket.clone()));
                (answer.write_to, answer.window) = (share(link, span)?, span.len as u64);
            } else if leg.incoming == Path::Stream {
                let landing = streams.open(index, leg, link, line.tag(Round::Bytes), around_cache);
                (answer.write_to, answer.window) = (landing.place, landing.window as u64);
            }
            let read_from = match leg.outgoing {
                Path::Pull => Some(leg.send),
                Path::Tray => {
                    trays.of(leg).inspect(|(_, piece)| answer.piece = *piece as u32).map(|(tray, _)| tray)
                }
                Path::Relay => relay.as_ref().map(|relay| relay.mirror(leg.send)),
                _ => to_leader.then_some(*input),
            };
            answer.read_from = read_from.map_or(Ok(Place::default()), |span| share(link, span))?;
            let enclosed = match leg.outgoing {
                Path::Fetch => bytemuck::bytes_of(&permits[index]),
                Path::Loan => bytemuck::cast_slice(&loans[index]),
                _ if to_leader => bytemuck::cast_slice(&table),
                _ => &[],
            };
            link.post(&answer.encode(tag), enclosed);
            Ok(true)
        };
        round(line, Round::Answer, legs, say, hear).await?;
        judge(line, legs, None).inspect_err(|_| streams.close(line, legs))
    }

    pub async fn run(mut self, call: &mut Call<'_>, legs: &mut [Leg]) -> Result<(), Stop> {
        match &self.relay {
            Some(relay) => Box::pin(relay.up(call, legs, self.buffers[1])).await?,
            None if legs.iter().any(|leg| leg.incoming == Path::Delegated) => {
                Box::pin(same_gpu::delegate(call, legs, self.buffers)).await?;
            }
            None => self.pair_by_pair(call, legs).await?,
        }
        for leg in legs.iter_mut().filter(|leg| !leg.is_own) {
            let halves = [(leg.outgoing, leg.send), (leg.incoming, leg.receive)];
            for (carried, (path, block)) in leg.carried.iter_mut().zip(halves) {
                if block.kind.gpu().is_some()
                    && matches!(path, Path::Push | Path::Pull | Path::Window | Path::Loan | Path::Delegated)
                {
                    *carried = Transport::Cuda;
                }
            }
        }
        let held = &mut call.held;
        held.scratch
            .drain(self.earlier..)
            .filter(|block| block.span().kind.gpu().is_none())
            .for_each(|mut block| block.clear_fence());
        held.exposed.clear();
        held.writers.clear();
        held.mapped.clear();
        Ok(())
    }

    async fn pair_by_pair(&mut self, call: &mut Call<'_>, legs: &mut [Leg]) -> Result<(), Stop> {
        let (line, first) = (call.line, call.line.group.me.min(legs.len()));
        let mut own =
            legs.iter().find(|leg| leg.is_own).map_or([Span::EMPTY; 2], |leg| [leg.receive, leg.send]);
        let (mut copies, mut loads, mut fetched) = (Vec::new(), Vec::new(), Vec::new());
        for index in (first..legs.len()).chain(0..first) {
            let leg = &mut legs[index];
            // Only the answer says that the block is in a tray, or in a step that it is in a pool.
            if leg.incoming == Path::Stream && leg.near && leg.answer.read_from.region != 0 {
                leg.incoming = if leg.answer.piece > 0 { Path::Tray } else { Path::Pull };
            }
            if leg.outgoing == Path::Push {
                copies.push([call.reach(leg.rank, leg.answer.write_to, leg.send.len)?, leg.send]);
            }
            if leg.incoming == Path::Pull {
                copies.push([leg.receive, call.reach(leg.rank, leg.answer.read_from, leg.receive.len)?]);
            }
            lend::read(call, leg)?;
            loads.extend(fetch::accept(leg).inspect(|_| fetched.push(index)));
        }
        let takes = |path| legs.iter().any(|leg| leg.outgoing == path || leg.incoming == path);
        let has_trays = takes(Path::Tray);
        // Trays and streams make this copy bit by bit.
        if call.gpu.is_some() || !(has_trays || takes(Path::Stream)) {
            copies.push(std::mem::replace(&mut own, [Span::EMPTY; 2]));
        }
        // SAFETY: each span is a checked part of the caller's buffers, or of a region that the call keeps mapped.
        unsafe {
            for [to, from] in copies {
                match to.kind.gpu().or(from.kind.gpu()) {
                    Some(_) => call.copier.deliver(to, from)?,
                    None => loads.push(Load::new(to, from, call.copier.outgrows_cache)),
                }
            }
            Windows::fill(call, legs, 0)?;
            call.gpu.map(|_| call.copier.device.flush()).transpose()?;
            call.make(&loads).await;
        }
        let refused = fetched.into_iter().zip(&loads).filter(|(_, load)| fetch::was_refused(line, load));
        let unfetched: Vec<_> = refused.map(|(index, _)| index).collect();
        if has_trays {
            Box::pin(self.trays.run(call, legs, &mut own)).await?;
        }
        let streamed = |_, leg: &Leg| [leg.outgoing, leg.incoming].map(|path| path == Path::Stream);
        self.streams.run(call, legs, streamed, &mut own).await?;
        // SAFETY: they are checked parts of the caller's buffers.
        unsafe { call.deliver(own[0], own[1]).await? };
        if call.gpu.is_some() {
            call.finish_copies().await?;
        }
        let was_read =
            |leg: &&Leg| matches!(leg.incoming, Path::Pull | Path::Fetch | Path::Tray | Path::Loan);
        check_sources(line, legs.iter().filter(was_read)).await;
        let is_direct = |leg: &Leg| leg.outgoing.is_direct() || leg.incoming.is_direct();
        signal(line, Round::Done, legs, |index, leg| {
            is_direct(leg).then(|| unfetched.contains(&index).into())
        })
        .await?;
        let refused =
            |index, leg: &Leg| [leg.outgoing == Path::Fetch && leg.word != 0, unfetched.contains(&index)];
        for (_, leg) in legs.iter().enumerate().filter(|(index, leg)| refused(*index, leg)[0]) {
            line.links.inspect(leg.rank, |link| link.wire.sharing().map(|near| *near.may_fetch() = false));
        }
        if !(self.permits.is_empty() && unfetched.is_empty()) {
            Box::pin(self.streams.run(call, legs, refused, &mut [Span::EMPTY; 2])).await?;
        }
        self.streams.close(line, legs);
        if legs.iter().any(|leg| [leg.outgoing, leg.incoming].contains(&Path::Window)) {
            Box::pin(self.windows.drain(call, legs)).await?;
        }
        Ok(())
    }
}
