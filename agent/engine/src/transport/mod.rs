//! What joins two ranks: frames in order, and between frames a stream of bytes. Nothing here blocks.
//!
//! A new transport is one file that implements [`Transport`], and an arm in [`Sockets::open`].
#![allow(unsafe_code)]

#[cfg(test)]
mod fuzz;
mod rdma;
mod shm;
mod tcp;

use std::any::Any;
use std::sync::Arc;

use crossdock_core::frame::{Place, Words};
use crossdock_core::spec::TransportPolicy;
use crossdock_core::{Error, Rank, Result, Transport as Label};
use crossdock_cuda::Gpu;
use crossdock_memory::fork::Private;
use crossdock_memory::{Region, Span};
use rustix::event::PollFlags;

pub(crate) use self::shm::SLOTS;
use crate::membership::Membership;
use crate::memory::Memory;

/// A frame's first word says what it is for. A transport may use this one for frames of its own.
const OWN_TAG: u64 = 0;

#[derive(Clone, Copy)]
pub struct Frame {
    pub words: Words,
    pub payload: Span,
}

pub trait Transport: Send {
    fn label(&self) -> Label;

    /// The most payload in a frame.
    fn frame_limit(&self) -> usize;

    /// Submits a frame. False, having done nothing, if there is no room for it yet.
    ///
    /// # Safety
    /// `payload` is readable host memory within the limit.
    unsafe fn post(&mut self, words: &Words, payload: Span) -> bool;

    /// Pushes on what was posted, and says whether all of it has gone.
    fn flush(&mut self) -> bool;

    /// Sets `frame` to the oldest that has come. Returning it would cost a small call a tenth of its time in moves.
    fn peek(&mut self, frame: &mut Option<Frame>) -> Result<()>;

    /// Drops the frame that was peeked at. Its payload is valid until then.
    fn pop(&mut self);

    /// Streams a start of `bytes` behind the frames posted so far, and returns its length.
    ///
    /// # Safety
    /// `bytes` is readable host memory.
    unsafe fn write(&mut self, bytes: Span) -> usize;

    /// Fills a start of `bytes` from the stream behind the frame last popped, and returns its length.
    ///
    /// # Safety
    /// `bytes` is writable host memory.
    unsafe fn read(&mut self, bytes: Span, around_cache: bool) -> usize;

    /// Whether the peer has closed its end. What it sent before can still be received.
    fn is_closed(&self) -> bool;

    /// What closed it, if that was not the peer.
    fn fault(&self) -> Option<Error> {
        None
    }

    /// Whether input may wait that the socket does not show.
    fn hides_input(&self) -> bool;

    /// What a sleeper polls, and for what.
    fn socket(&self) -> Option<(&Arc<Private>, PollFlags)>;

    /// The socket was found ready.
    fn on_ready(&mut self) -> Result<()> {
        Ok(())
    }

    /// Says whether the peer must make the socket ready with whatever it does next.
    fn set_asleep(&mut self, _asleep: bool) {}

    /// After this the peer neither writes this rank's memory nor trusts what it reads of it, if that can be had.
    fn fence(&mut self) {}

    fn sharing(&mut self) -> Option<&mut dyn Sharing> {
        None
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        None
    }
}

/// Keeps a part of a peer's memory mapped.
pub type Reached = (Span, Arc<dyn Any + Send + Sync>);

/// What two ranks on one node can do besides.
pub trait Sharing {
    /// Lets the peer reach `region`.
    fn export(&mut self, region: &Arc<Region>) -> Result<()>;

    /// `None` if the peer has no such region, as when it has just died.
    fn reach(&mut self, place: Place, len: usize, gpu: Option<&'static Gpu>) -> Result<Option<Reached>>;

    /// One of [`SLOTS`] that all of this rank's peers on the node can read, for a payload that several are to get.
    fn slot(&self, _slot: usize) -> Span {
        Span::EMPTY
    }

    /// Whether this peer may still read it.
    fn pins(&mut self, _slot: usize) -> bool {
        false
    }

    /// As [`Transport::post`], with the start of the slot as its payload.
    fn post_slot(&mut self, _words: &Words, _slot: usize, _len: usize) -> bool {
        false
    }

    /// Ask after reading the peer's memory: if it has fenced, what was read cannot be trusted.
    fn peer_gave_up(&self) -> bool;

    /// Whether the peer last ran on this CPU, so that spinning only keeps it from running.
    fn shares_cpu(&self) -> bool;

    /// Set until the kernel has refused the peer a read of this process's ordinary memory.
    fn may_fetch(&mut self) -> &mut bool;
}

/// A NIC that writes from one pool into another.
pub trait OneSided {
    /// Connects, if that has not been tried. `None` until it is known whether the two can use it.
    fn connect(&mut self) -> Result<Option<bool>>;

    /// How the peer's NIC names `span`, if it can write there.
    fn offer(&self, span: Span) -> Option<Place>;

    /// Starts a write and its mark. False, having done nothing, if too many are in flight.
    ///
    /// # Safety
    /// `bytes` could be offered, and stays allocated until the write has finished or the transport is fenced.
    unsafe fn write(&mut self, bytes: Span, to: Place) -> bool;

    /// How many writes have not finished. They finish in order.
    fn in_flight(&mut self) -> usize;

    /// True once for each of the peer's writes, when this process can see all of it.
    fn take_mark(&mut self) -> bool;
}

/// Where a rank's transports come from.
pub trait Dialer: Send {
    /// Starts to connect. `alone` says that the peer may not be asking too.
    fn ask(&mut self, peer: Rank, alone: bool);

    /// The transport to `peer`, once it is there.
    fn open(&mut self, peer: Rank) -> Result<Option<Box<dyn Transport>>>;

    /// The peers for which [`Self::open`] has one, asked for or not.
    fn arrived(&self) -> Vec<Rank>;
}

/// Makes transports of the sockets that the agent connects.
pub(crate) struct Sockets {
    membership: Arc<Membership>,
    memory: Arc<Memory>,
    arena: Option<shm::Arena>,
}

impl Sockets {
    pub fn new(membership: Arc<Membership>, memory: Arc<Memory>) -> Self {
        Self { membership, memory, arena: None }
    }
}

impl Dialer for Sockets {
    fn ask(&mut self, peer: Rank, alone: bool) {
        if alone || self.membership.rank < peer {
            self.membership.agent.connect(self.membership.epoch, peer);
        }
    }

    fn open(&mut self, peer: Rank) -> Result<Option<Box<dyn Transport>>> {
        let Self { membership, memory, arena } = self;
        let Some(socket) = membership.take_link(peer) else { return Ok(None) };
        if membership.shares_memory_with(peer) {
            return Ok(Some(Box::new(shm::Shm::new(socket.fd, peer, membership, arena)?)));
        }
        let tcp = tcp::Tcp::new(socket, peer, membership.clone());
        Ok(Some(match membership.spec.transport {
            TransportPolicy::Auto | TransportPolicy::Rdma if !membership.spec.is_encrypted => {
                Box::new(rdma::Rdma::new(tcp, peer, membership.clone(), memory.clone()))
            }
            _ => Box::new(tcp),
        }))
    }

    fn arrived(&self) -> Vec<Rank> {
        self.membership.arrived()
    }
}

pub(crate) fn malformed(what: &str) -> Error {
    Error::other(format!("a peer sent {what}"))
}
