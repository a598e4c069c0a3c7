//! The connection to the agent. A thread reads it, so that a failure reaches calls that are waiting.

mod events;
mod patience;
mod services;

use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossdock_core::{Error, ErrorKind, Rank, Ranks, Result};
use crossdock_engine::{Membership, Memory};
use crossdock_memory::fork::Private;
use crossdock_proto::packet;
use crossdock_proto::v1::{self, event, request};
use parking_lot::{Condvar, Mutex};
pub(crate) use patience::Patience;
use prost::Message;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use crate::environment::HOW_TO_GET_AN_AGENT;
use crate::rendezvous::Outbox;

/// A stopped agent lets the socket fill, and must not hold a call for ever.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

/// Linux releases a dead process's files from the highest number down, and a GPU's take hundreds of
/// milliseconds. From above them, this socket tells the agent of a death at once.
const HIGH_DESCRIPTOR: i32 = 4000;

pub(crate) type Answer = (event::Body, Option<OwnedFd>);

#[derive(Default)]
struct State {
    socket: Option<Arc<Private>>,
    last_id: u64,
    /// A key is present while its asker waits.
    answers: HashMap<u64, Option<Answer>>,
    rank: Option<Rank>,
    memory: Weak<Memory>,
    outbox: Weak<Outbox>,
    membership: Option<Arc<Membership>>,
    /// What a restarted agent must be told again.
    facts: BTreeMap<String, v1::Fact>,
    held: u64,
}

pub(crate) struct Uplink {
    path: PathBuf,
    state: Mutex<State>,
    answered: Condvar,
}

/// Disconnects when dropped, unless it is kept.
pub(crate) struct Closing(Arc<Uplink>, bool);

impl Closing {
    pub fn shared(&self) -> Arc<Uplink> {
        self.0.clone()
    }

    pub fn keep(mut self) -> Arc<Uplink> {
        self.1 = false;
        self.0.clone()
    }
}

impl Deref for Closing {
    type Target = Uplink;

    fn deref(&self) -> &Uplink {
        &self.0
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        if self.1 {
            self.0.disconnect();
        }
    }
}

pub(crate) fn unexpected() -> Error {
    Error::other("the agent gave an answer that this version does not understand")
}

impl Uplink {
    pub fn connect(path: PathBuf) -> Result<Arc<Self>> {
        packet::raise_file_limit();
        let uplink = Arc::new(Self { path, state: Mutex::default(), answered: Condvar::new() });
        uplink.reconnect().map(|()| uplink)
    }

    pub fn closing(self: Arc<Self>) -> Closing {
        Closing(self, true)
    }

    pub fn reconnect(self: &Arc<Self>) -> Result<()> {
        let connect = || -> std::io::Result<()> {
            let socket =
                net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
            sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(SEND_TIMEOUT))?;
            net::connect(&socket, &SocketAddrUnix::new(packet::rank_socket(&self.path))?)?;
            let socket = rustix::io::fcntl_dupfd_cloexec(&socket, HIGH_DESCRIPTOR).unwrap_or(socket);
            let (socket, uplink, mut state) =
                (Arc::new(Private::new(socket)), self.clone(), self.state.lock());
            let read = socket.clone();
            std::thread::Builder::new().name("crossdock".into()).spawn(move || uplink.read_events(&read))?;
            state.socket = Some(socket);
            Ok(())
        };
        connect().map_err(|error| {
            Error::other(format!(
                "there is no agent at CROSSDOCK_SOCKET={:?} ({error}); {HOW_TO_GET_AN_AGENT}",
                self.path
            ))
        })
    }

    pub fn is_connected(&self) -> bool {
        self.state.lock().socket.is_some()
    }

    pub fn disconnect(&self) {
        if let Some(socket) = self.state.lock().socket.take() {
            let _ = net::shutdown(&*socket, net::Shutdown::Both);
        }
        self.answered.notify_all();
    }

    /// From now on, events are for this rank.
    pub fn serve(&self, rank: Rank, memory: &Arc<Memory>, outbox: &Arc<Outbox>) {
        let mut state = self.state.lock();
        (state.rank, state.memory, state.outbox) =
            (Some(rank), Arc::downgrade(memory), Arc::downgrade(outbox));
    }

    /// Bytes in the host regions that agents have granted.
    pub fn held(&self) -> u64 {
        self.state.lock().held
    }

    fn agent_lost(&self) -> Error {
        let rank = self.state.lock().rank;
        let whose = rank.map_or("this pod".into(), |rank| format!("rank {rank}"));
        Error::new(ErrorKind::PeerLost, rank, format!("the agent of {whose} has died"))
    }

    fn send(&self, id: u64, body: request::Body, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        let socket = self.state.lock().socket.clone();
        let bytes = v1::Request { id, body: Some(body) }.encode_to_vec();
        if socket.is_some_and(|socket| packet::send(&*socket, &bytes, fd).is_ok()) {
            return Ok(());
        }
        // A lost request could leave a peer waiting, so the agent counts as lost.
        self.disconnect();
        Err(self.agent_lost())
    }

    /// Sends a request that has no answer. The reader thread ends the epoch if the agent is gone.
    pub fn tell(&self, body: request::Body) {
        self.tell_with(body, None);
    }

    pub fn tell_with(&self, body: request::Body, fd: Option<BorrowedFd<'_>>) {
        let _ = self.send(0, body, fd);
    }

    pub fn membership(&self) -> Option<Arc<Membership>> {
        self.state.lock().membership.clone()
    }

    pub fn ask(
        &self,
        body: request::Body,
        fd: Option<BorrowedFd<'_>>,
        patience: &Patience<'_>,
    ) -> Result<Answer> {
        let id = {
            let mut state = self.state.lock();
            state.last_id += 1;
            let id = state.last_id;
            state.answers.insert(id, None);
            id
        };
        let answer = self.send(id, body, fd).and_then(|()| {
            patience.until(|nap| {
                let mut state = self.state.lock();
                let waiting = |state: &mut State| {
                    state.socket.is_some() && matches!(state.answers.get(&id), Some(None))
                };
                self.answered.wait_while_for(&mut state, waiting, nap);
                let (answer, connected) =
                    (state.answers.get_mut(&id).and_then(Option::take), state.socket.is_some());
                drop(state);
                if answer.is_none() && !connected { Err(self.agent_lost()) } else { Ok(answer) }
            })
        });
        self.state.lock().answers.remove(&id);
        match answer? {
            (event::Body::Refused(error), _) => Err(error.into()),
            answer => Ok(answer),
        }
    }

    /// Waits for the next epoch.
    pub fn join(&self, patience: &Patience<'_>) -> Result<Arc<Membership>> {
        self.ask(request::Body::Join(v1::Nothing {}), None, patience)?;
        self.membership().ok_or_else(unexpected)
    }

    pub fn leave_epoch(&self, cause: Error) {
        // It goes on hearing of failures while it waits for its last calls.
        self.membership().inspect(|membership| membership.leave(cause));
        self.state.lock().membership = None;
    }

    /// Turns a timeout while forming into one that says who or what is missing.
    pub fn explain_timeout(&self, error: Error, patience: &Patience<'_>) -> Error {
        if error.kind != ErrorKind::Timeout {
            return error;
        }
        let answer =
            self.ask(request::Body::Missing(v1::Nothing {}), None, &Patience::brief(Duration::from_secs(1)));
        let Ok((event::Body::Missing(missing), _)) = answer else { return error };
        let ranks: Vec<Rank> = missing.ranks.into_iter().map(Rank).collect();
        let cause = match &ranks[..] {
            _ if !missing.trouble.is_empty() => format!("the coordinator ({})", missing.trouble),
            [] => "the coordinator to start the epoch".into(),
            ranks => format!("{} to call init or rejoin", Ranks(ranks)),
        };
        Error::new(ErrorKind::Timeout, ranks, format!("waited {:.1?} for {cause}", patience.timeout))
    }
}
