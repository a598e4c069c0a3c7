//! Receiving: the value is copied out of its sender's pool, or read from that sender's agent.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crossdock_core::rendezvous::Address;
use crossdock_core::{DType, Error, ErrorKind, Op, Rank, Result};
use crossdock_cuda::{Gpu, Stream};
use crossdock_engine::{Device, Limits, Mapped, Record};
use crossdock_memory::fork::Private;
use crossdock_memory::ledger::{LaneSlot, now};
use crossdock_proto::v1::{self, request};

use super::fetch::Fetch;
use super::{CancelToken, Key};
use crate::uplink::{Patience, unexpected};
use crate::{Array, Communicator, Element, Placement, View};

/// Once a receiver has said that it has the value, only the agent's confirmation is outstanding.
const CONFIRMATION: Duration = Duration::from_secs(1);

/// The optional arguments of a receive.
#[derive(Clone, Copy, Default)]
pub struct Receive<'a> {
    /// Says where the value goes, given whether it was sent from a GPU. By default that is the same kind
    /// of memory.
    pub place: Option<&'a dyn Fn(bool) -> Result<Placement>>,
    /// Ends the wait with [`ErrorKind::Cancelled`].
    pub cancel: Option<&'a CancelToken>,
    /// The deadline. A receive that times out leaves the communicator usable.
    pub limits: Limits<'a>,
}

/// What a receive brings.
#[derive(Debug)]
pub struct Value {
    /// `None` for a value that was not produced.
    pub array: Option<Array>,
    /// The library whose array was sent, such as `torch`; empty for Rust.
    pub origin: String,
}

impl Communicator {
    /// Waits for the next value that `source` sends this rank under `key`.
    ///
    /// ```
    /// # mod support { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/agent.rs")); }
    /// # let _agent = support::start_agent(1);
    /// # let comm = crossdock::init()?;
    /// let key = crossdock::Key { name: "activations", step: 7 };
    /// comm.send(Some([1u16, 2][..].into()), 0, key)?;
    /// let value = comm.recv(0, key, Default::default())?;
    /// assert_eq!(value.array.unwrap().as_slice::<u16>()?, [1, 2]);
    /// comm.cleanup(7)?;
    /// # Ok::<(), crossdock::Error>(())
    /// ```
    pub fn recv(&self, source: usize, key: Key<'_>, options: Receive<'_>) -> Result<Value> {
        let (address, membership) = (self.address(source, false, key)?, &self.channel.membership);
        let (lane, started, cleaned) =
            (self.channel.memory.ledger.take_lane(), now(), Arc::new(AtomicBool::new(false)));
        let mut waiting = self.session.inbox.waiting.lock();
        waiting.retain(|(.., flag)| flag.strong_count() > 0);
        waiting.push((address.communicator, address.step, Arc::downgrade(&cleaned)));
        drop(waiting);
        let record = Record::begin(&lane, Op::Recv, self.channel.id, self.session.next_transfer(), started);
        let (timeout, source) = (options.limits.timeout.unwrap_or(membership.spec.timeout), address.source);
        let taken = Cell::new(None);
        let check = || {
            membership.check()?;
            lane.beat.set(now());
            let cancelled = |why: &str| Err(Error::new(ErrorKind::Cancelled, [], why));
            match taken.get() {
                Some(at)
                    if Duration::from_nanos(now() - at)
                        > CONFIRMATION.max(membership.spec.heartbeat_timeout) =>
                {
                    Err(membership.lost(source, &[source]))
                }
                Some(_) => Ok(()),
                None if cleaned.load(SeqCst) => cancelled("its step was cleaned up"),
                None if options.cancel.is_some_and(CancelToken::is_cancelled) => {
                    cancelled("it was cancelled")
                }
                None if options.limits.interrupted.is_some_and(|interrupted| interrupted()) => {
                    cancelled("it was interrupted")
                }
                // A value that is already there gets the time to be fetched, even with no timeout at all.
                None if Duration::from_nanos(now() - started) >= timeout.max(5 * super::fetch::NAP) => {
                    Err(Error::new(
                        ErrorKind::Timeout,
                        [source],
                        format!("nothing came within {timeout:?}; the communicator is still usable"),
                    ))
                }
                None => Ok(()),
            }
        };
        lane.set_waiting_for([source].into_iter());
        let mut offered = None;
        let result = check()
            .and_then(|()| self.fetch(address, options, &lane, &check, (&mut offered, &taken)))
            .map_err(|error| {
                let name = format!(
                    "recv of {:?} at step {} from rank {source}",
                    crossdock_core::units::clip(key.name, 100),
                    key.step
                );
                match (membership.check(), error.kind) {
                    (Err(first), _) => first,
                    (_, ErrorKind::PeerLost | ErrorKind::Aborted) => {
                        membership.fail(error.context(name), || ())
                    }
                    _ => error.context(name),
                }
            });
        lane.set_waiting_for(std::iter::empty());
        let ended = now();
        record.finish(offered.unwrap_or(ended), ended, result.as_ref().err());
        result
    }

    fn connect(&self, source: Rank, check: &dyn Fn() -> Result<()>) -> Result<Private> {
        let membership = &self.channel.membership;
        let idle = self
            .session
            .inbox
            .idle
            .lock()
            .get_mut(&(membership.epoch, membership.spec.pod_of(source)))
            .and_then(Vec::pop);
        if let Some(socket) = idle {
            return Ok(socket);
        }
        let dial =
            request::Body::Fetch(v1::Dial { epoch: membership.epoch.0, communicator: 0, peer: source.0 });
        let stopped = Cell::new(None);
        let interrupted = || check().map_err(|error| stopped.set(Some(error))).is_err();
        let patience = Patience::for_formation(
            Limits { timeout: Some(Duration::MAX), interrupted: Some(&interrupted) },
            None,
        );
        let (_, socket) = self
            .session
            .uplink
            .ask(dial, None, &patience)
            .map_err(|error| stopped.take().unwrap_or(error))?;
        socket.map(Private::new).ok_or_else(|| membership.lost(source, &[source]))
    }

    /// `times` are when the value was offered, and when this rank said that it had it.
    fn fetch(
        &self,
        address: Address,
        options: Receive<'_>,
        lane: &LaneSlot,
        check: &dyn Fn() -> Result<()>,
        times: (&mut Option<u64>, &Cell<Option<u64>>),
    ) -> Result<Value> {
        let (membership, source) = (&*self.channel.membership, address.source);
        let mut fetch =
            Fetch { socket: self.connect(source, check)?, membership, source, check, region: None };
        fetch.write(&v1::Address::from(address))?;
        let value = fetch.read_offer()?.ok_or_else(unexpected)?;
        *times.0 = Some(now());
        lane.set_waiting_for(std::iter::empty());
        let array = (!value.absent).then(|| self.bring(&mut fetch, &value, options)).transpose()?;
        times.1.set(Some(now()));
        fetch.write(&v1::Nothing {})?;
        fetch.read_offer()?;
        lane.count(
            &lane.received[membership.row_of(source)][self.transport_of(source, &value) as usize],
            value.bytes,
        );
        self.session
            .inbox
            .idle
            .lock()
            .entry((membership.epoch, membership.spec.pod_of(source)))
            .or_default()
            .push(fetch.socket);
        Ok(Value { array, origin: value.origin })
    }

    fn bring(&self, fetch: &mut Fetch<'_>, value: &v1::Value, options: Receive<'_>) -> Result<Array> {
        let (dtype, len) = (DType::new(value.dtype.clone(), value.item_size as usize), value.bytes as usize);
        let shape: Vec<usize> = value.shape.iter().map(|&len| len as usize).collect();
        if dtype.bytes(&shape) != Some(len) {
            return Err(unexpected());
        }
        let own_gpu = || Gpu::in_use().unwrap_or(0);
        let place = match options.place {
            Some(place) => place(value.sent_from_gpu)?,
            None => if value.sent_from_gpu { Device::Cuda(own_gpu()) } else { Device::Cpu }.into(),
        };
        // SAFETY: whoever made the placement vouched for the stream.
        let stream = unsafe {
            self.channel.memory.stream_for(place.device.kind(), place.device.kind(), place.stream)?
        };
        // The copy will follow the caller's stream, and must not wait for it without a deadline.
        while !stream.map_or(Ok(true), Stream::is_idle)? {
            (fetch.check)()?;
            std::thread::sleep(Duration::from_micros(50));
        }
        if len > 0 && fetch.source == fetch.membership.rank {
            return self.take_own(value, dtype, &shape, place);
        }
        let mut array = self.empty_on(&shape, &dtype, place)?;
        if let Some(region) = fetch.region.take() {
            let gpu = (value.gpu != 0).then(|| Gpu::find(value.gpu)).transpose()?;
            let mapped = Mapped::new(&region, value.region_bytes as usize, gpu)?;
            let span = mapped.span().get(value.offset as usize, len).ok_or_else(unexpected)?;
            // SAFETY: the span was checked against the mapping, which outlives the copy.
            let from = unsafe {
                View::from_raw(span.address, &dtype, &shape, crossdock_engine::Raw::from(span).device, 0)?
            };
            self.copy(&mut array, from)?;
        } else if array.device() == Device::Cpu {
            fetch.read_exactly(array.as_mut_bytes()?)?;
        } else if len > 0 {
            let mut staging = self.empty_on(&[len], u8::DTYPE, Device::Cpu)?;
            fetch.read_exactly(staging.as_mut_slice()?)?;
            self.copy(&mut array, &staging)?;
        }
        Ok(array)
    }

    /// A value from this same rank is in its pool already.
    fn take_own(&self, value: &v1::Value, dtype: DType, shape: &[usize], place: Placement) -> Result<Array> {
        let lies_on = if value.gpu == 0 { Device::Cpu } else { Device::Cuda(Gpu::find(value.gpu)?.ordinal) };
        // Allocated first, so that a full pool leaves the value where it is.
        let moved = (lies_on != place.device).then(|| self.empty_on(shape, &dtype, place)).transpose()?;
        let gone = || Error::new(ErrorKind::Cancelled, [], "its step was cleaned up");
        let block = Some(self.session.outbox.take(value.id).ok_or_else(gone)?);
        let mut array = Array {
            block,
            dtype,
            shape: shape.into(),
            device: lies_on,
            stream: if moved.is_some() { 0 } else { place.stream },
        };
        array.fence_on([array.stream])?;
        let Some(mut moved) = moved else { return Ok(array) };
        self.copy(&mut moved, &array).map(|()| moved)
    }
}
