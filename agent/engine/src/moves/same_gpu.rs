//! Ranks that share a GPU pay about 145 µs whenever it switches between their contexts. These are the three ways
//! of moving their blocks with few switches. Each has a leg for every member, in order.
#![allow(unsafe_code)]

use crossdock_core::frame::Place;
use crossdock_core::route::{MOST_RELAYED, Path};
use crossdock_core::{Direction, Error, Result};
use crossdock_memory::Span;
use crossdock_memory::ledger::now;

use super::rounds::{check_sources, signal};
use crate::call::{Call, Round};
use crate::executor::Stop;
use crate::leg::Leg;
use crate::memory::Memory;

/// Where all buffers are in pools, this member copies every block in one launch.
pub(super) const LEADER: usize = 0;
/// The most device memory that all of a call's windows take.
const WINDOWS: usize = 256 << 20;

/// For one peer: where its block starts in the input, where the block from it starts in the output, and that block's
/// length.
type Row = [u64; 3];

/// What a rank tells the leader; empty where the call is not delegated.
pub(super) fn table(legs: &[Leg], [input, output]: [Span; 2]) -> Vec<Row> {
    let row = |Leg { send, receive, .. }: &Leg| {
        [
            send.address.saturating_sub(input.address),
            receive.address.saturating_sub(output.address),
            receive.len,
        ]
        .map(|number| number as u64)
    };
    legs.iter().take_while(|leg| leg.incoming == Path::Delegated).map(row).collect()
}

pub(super) async fn delegate(call: &mut Call<'_>, legs: &mut [Leg], buffers: [Span; 2]) -> Result<(), Stop> {
    let leads = legs[LEADER].is_own;
    let own = if leads { copy_for_all(call, legs, buffers).await?.to_bits() } else { 0 };
    signal(call.line, Round::Done, legs, |index, _| (leads || index == LEADER).then_some(own)).await?;
    // Each rank counts the blocks that it sent, and their share of the launch's time.
    let nanos_per_byte = f64::from_bits(if leads { own } else { legs[LEADER].word });
    let bytes: usize = legs.iter().map(|leg| leg.send.len).sum();
    call.copier.count(Direction::DeviceToDevice, bytes, (bytes as f64 * nanos_per_byte) as u64);
    Ok(())
}

/// Returns the nanoseconds that the GPU took for each byte.
async fn copy_for_all(call: &mut Call<'_>, legs: &[Leg], [input, output]: [Span; 2]) -> Result<f64, Stop> {
    let (size, mut tables) = (legs.len(), table(legs, [input, output]));
    for leg in &legs[1..] {
        if leg.enclosed.len() != size * size_of::<Row>() {
            return Err(Error::other("a peer sent a table of the wrong size").or_blame(leg.rank).into());
        }
        tables.extend(leg.enclosed.chunks_exact(size_of::<Row>()).map(bytemuck::pod_read_unaligned::<Row>));
    }
    let mut part = |leg: &Leg, own: Span, place: Place, offset: u64, len: u64| match leg.is_own {
        true => own
            .get(offset as usize, len as usize)
            .ok_or_else(|| Error::other("a peer asked for rows that the input lacks").into()),
        false => {
            call.reach(leg.rank, Place { offset: place.offset.saturating_add(offset), ..place }, len as usize)
        }
    };
    let mut pieces = Vec::with_capacity(size * size);
    for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
        let ([source, ..], [_, target, len]) = (tables[from * size + to], tables[to * size + from]);
        if len > 0 {
            let source = part(&legs[from], input, legs[from].answer.read_from, source, len)?;
            pieces.push((part(&legs[to], output, legs[to].answer.write_to, target, len)?, source));
        }
    }
    if pieces.is_empty() {
        return Ok(0.0);
    }
    // SAFETY: each piece was checked against its region, which stays mapped until the call ends.
    unsafe { call.copier.device.copy_for_others(&pieces)? };
    call.finish_copies().await?;
    check_sources(call.line, legs.iter()).await;
    Ok(call.copier.device.last_nanos() as f64 / pieces.iter().map(|(_, from)| from.len).sum::<usize>() as f64)
}

/// Copies of a small call's input and output in the host pool. Copies to and from pinned memory run on the copy
/// engines, which wake no context.
pub(super) struct Relay {
    /// The address in the input that the start of `down` mirrors.
    origin: usize,
    down: Span,
    up: Span,
}

/// Whether this rank could relay any call of `size` ranks. An input has at most `size` blocks of the largest size.
pub(crate) fn can_relay(memory: &Memory, size: usize) -> bool {
    let room = MOST_RELAYED as usize * (size + 1);
    size > 1 && memory.spec.pinned && memory.host_budget(room) == room
}

impl Relay {
    pub fn new(call: &mut Call<'_>, legs: &[Leg]) -> Result<Self> {
        let sends = || legs.iter().map(|leg| leg.send).filter(|send| send.len > 0);
        let origin = sends().map(|send| send.address).min().unwrap_or(0);
        let down = sends().map(|send| send.address + send.len - origin).max().unwrap_or(0);
        let (gap, up) = (down.next_multiple_of(256), legs.iter().map(|leg| leg.receive.len).sum());
        let room = call.scratch(gap + up, false)?;
        Ok(Self { origin, down: room.part(0, down), up: room.part(gap, up) })
    }

    pub fn mirror(&self, block: Span) -> Span {
        self.down.part(block.address.saturating_sub(self.origin), block.len)
    }

    /// Before the answers, which tell the peers that they may read.
    pub async fn down(&self, call: &mut Call<'_>, input: Span) -> Result<()> {
        copy_now(call, self.down, input.part(self.origin.saturating_sub(input.address), self.down.len)).await
    }

    pub async fn up(&self, call: &mut Call<'_>, legs: &mut [Leg], output: Span) -> Result<(), Stop> {
        let mut rest = self.up;
        for leg in legs.iter().filter(|leg| leg.receive.len > 0) {
            let from = match leg.is_own {
                true => self.mirror(leg.send),
                false => call.reach(leg.rank, leg.answer.read_from, leg.receive.len)?,
            };
            if from.kind.gpu().is_some() {
                return Err(Error::other("a peer relayed from GPU memory").or_blame(leg.rank).into());
            }
            // SAFETY: each is a part of a relay's block, and the call holds its own and keeps the peer's mapped.
            unsafe { call.deliver(rest, from).await? };
            rest = rest.part(leg.receive.len, usize::MAX);
        }
        check_sources(call.line, legs.iter()).await;
        copy_now(call, output, self.up).await?;
        Ok(signal(call.line, Round::Done, legs, |_, _| Some(0)).await?)
    }
}

/// A copy on an idle stream, timed by the host.
async fn copy_now(call: &mut Call<'_>, to: Span, from: Span) -> Result<()> {
    if from.len > 0 {
        let started = now();
        // SAFETY: each is a part of the caller's buffers or of the relay's block, which has a fence.
        unsafe { call.copier.device.copy_unmarked(to.part(0, from.len), from)? };
        call.await_stream().await?;
        call.copier.count(from.kind.towards(to.kind), from.len, now() - started);
    }
    Ok(())
}

/// Bounded parts of the device pool through which large blocks pass, where neither buffer is in a pool. By leg;
/// empty where no incoming path is a window.
#[derive(Default)]
pub(super) struct Windows(pub Vec<Span>);

impl Windows {
    pub fn new(call: &mut Call<'_>, legs: &[Leg]) -> Result<Self> {
        let count = legs.iter().filter(|leg| leg.incoming == Path::Window).count();
        if count == 0 {
            return Ok(Self::default());
        }
        let limit = call.line.group.memory.spec.device_limit;
        let each = (limit.map_or(WINDOWS, |limit| WINDOWS.min(limit as usize / 4)) / count)
            .next_multiple_of(256)
            .max(256);
        let len = |leg: &Leg| {
            if leg.incoming == Path::Window { leg.receive.len.next_multiple_of(256).min(each) } else { 0 }
        };
        let mut rest = call.scratch(legs.iter().map(len).sum(), true)?;
        let window = |leg| {
            let window = rest.part(0, len(leg));
            rest = rest.part(window.len, usize::MAX);
            window
        };
        Ok(Self(legs.iter().map(window).collect()))
    }

    /// Writes the `pass`th load of each peer's window.
    pub fn fill(call: &mut Call<'_>, legs: &[Leg], pass: usize) -> Result<(), Stop> {
        for leg in legs.iter().filter(|leg| leg.outgoing == Path::Window) {
            let window = leg.answer.window as usize;
            if window == 0 {
                return Err(Error::other("a peer offered an empty window").or_blame(leg.rank).into());
            }
            let load = leg.send.part(pass.saturating_mul(window), window);
            if load.len > 0 {
                let to = call.reach(leg.rank, leg.answer.write_to, load.len)?;
                // SAFETY: both are checked, and the call waits for its copies before it lets go of the mapping.
                unsafe { call.copier.copy(to, load)? };
            }
        }
        Ok(())
    }

    /// Empties the windows, and has them filled again until every block has passed.
    pub async fn drain(&self, call: &mut Call<'_>, legs: &mut [Leg]) -> Result<(), Stop> {
        // A peer that lends its block leaves its window unused.
        let used: Vec<_> = legs.iter().map(|leg| leg.incoming == Path::Window).collect();
        let window = |index: usize| self.0.get(index).copied().filter(|window| window.len > 0 && used[index]);
        for pass in 0.. {
            for (index, leg) in legs.iter().enumerate() {
                if let Some(window) = window(index) {
                    // SAFETY: a checked part of the output, and memory that the call holds.
                    unsafe { call.copier.copy(leg.receive.part(pass * window.len, window.len), window)? };
                }
            }
            call.finish_copies().await?;
            let more = |index: usize, leg: &Leg| {
                let outlasts = |block: Span, window: usize| block.len > (pass + 1).saturating_mul(window);
                let incoming = window(index).is_some_and(|window| outlasts(leg.receive, window.len));
                let outgoing = leg.outgoing == Path::Window && outlasts(leg.send, leg.answer.window as usize);
                (incoming || outgoing).then_some(0)
            };
            if legs.iter().enumerate().all(|(index, leg)| more(index, leg).is_none()) {
                break;
            }
            signal(call.line, Round::Drained, legs, more).await?;
            Self::fill(call, legs, pass + 1)?;
            call.finish_copies().await?;
            signal(call.line, Round::Done, legs, more).await?;
        }
        Ok(())
    }
}
