//! One epoch as one rank sees it. The client feeds in what the agent says; calls read it.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use crossdock_core::spec::{GroupSpec, TransportPolicy};
use crossdock_core::{Departure, Epoch, Error, ErrorKind, Rank, Ranks};
use crossdock_memory::ledger::NAMED_PEERS;
use parking_lot::{Condvar, Mutex};

use crate::agent::Agent;
use crate::bell::Bell;
use crate::imports::Imports;
use crate::site;
use crate::socket::Socket;

/// How long a failed call waits to hear the group's first cause before it raises its own.
pub(crate) const VERDICT_PATIENCE: Duration = Duration::from_millis(1500);
/// A closed link does not say why. The coordinator does, normally within a millisecond.
pub(crate) const DEPARTURE_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
struct State {
    cause: Option<Error>,
    gone: BTreeMap<Rank, Departure>,
    arrived: HashMap<Rank, Socket>,
}

pub struct Membership {
    pub epoch: Epoch,
    pub rank: Rank,
    pub spec: GroupSpec,
    /// By pod; equal for those that can share memory.
    nodes: Arc<[u32]>,
    near_ranks: usize,
    pub(crate) agent: Arc<dyn Agent>,
    pub(crate) imports: Imports,
    /// Rung at every change.
    pub(crate) bell: Bell,
    /// Set when more ranks share this node than this one has CPUs.
    pub(crate) crowded: bool,
    /// Whether there are two CPUs for each of them.
    pub(crate) has_spare_cpu: bool,
    ended: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

impl Membership {
    /// `nodes` has an entry for each pod.
    pub fn new(
        epoch: Epoch,
        rank: Rank,
        spec: GroupSpec,
        nodes: impl Into<Arc<[u32]>>,
        agent: Arc<dyn Agent>,
    ) -> Arc<Self> {
        let (nodes, cpus) = (nodes.into(), std::thread::available_parallelism().map_or(1, usize::from));
        let own = nodes.get(spec.pod_of(rank) as usize);
        let near_ranks = nodes.iter().filter(|&node| Some(node) == own).count() * spec.ranks_per_pod as usize;
        Arc::new(Self {
            // A rank bound to one CPU has most likely been given it for itself.
            crowded: cpus > 1 && near_ranks > cpus,
            has_spare_cpu: 2 * near_ranks <= cpus,
            epoch,
            rank,
            spec,
            nodes,
            near_ranks,
            agent,
            imports: Imports::default(),
            bell: Bell::default(),
            ended: AtomicBool::new(false),
            state: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    pub(crate) fn near_ranks(&self) -> usize {
        self.near_ranks
    }

    fn node_of(&self, rank: Rank) -> u32 {
        self.nodes[self.spec.pod_of(rank) as usize]
    }

    fn is_near(&self, rank: Rank) -> bool {
        self.node_of(rank) == self.node_of(self.rank)
    }

    /// Equal for ranks that gather their traffic together: a node's, or a pod's where memory is not shared.
    pub fn island_of(&self, rank: Rank) -> u32 {
        if self.shares_memory_with(self.rank) { self.node_of(rank) } else { self.spec.pod_of(rank) }
    }

    pub fn shares_memory_with(&self, rank: Rank) -> bool {
        self.is_near(rank) && !matches!(self.spec.transport, TransportPolicy::Tcp | TransportPolicy::Rdma)
    }

    /// A peer's row in the ledger's byte counts: its own in a small group, and otherwise its class's.
    pub fn row_of(&self, rank: Rank) -> usize {
        let classes =
            [rank == self.rank, self.spec.pod_of(rank) == self.spec.pod_of(self.rank), self.is_near(rank)];
        if self.spec.size as usize <= NAMED_PEERS {
            rank.index()
        } else {
            classes.iter().take_while(|is| !**is).count()
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
        self.bell.ring(None);
    }

    /// Hands `deliver` a socket that the agents have connected, once its ends have shown each other the `key` if it
    /// has one. That takes a thread, so that neither rank need be in a call.
    pub fn secure(
        self: &Arc<Self>,
        (peer, fd): (Rank, OwnedFd),
        key: Vec<u8>,
        deliver: impl FnOnce(Socket) + Send + 'static,
    ) {
        let (socket, this) = (Socket::plain(fd), self.clone());
        if key.is_empty() {
            return deliver(socket);
        }
        let shake = move || match socket.encrypt(&key, this.rank < peer, || !this.has_ended()) {
            Ok(socket) => deliver(socket),
            Err(error) => drop(this.tampered(peer, &error)),
        };
        if let Err(error) = std::thread::Builder::new().name("crossdock-tls".into()).spawn(shake) {
            self.agent
                .report(self.epoch, &self.fatal(Error::other(format!("cannot start a thread: {error}"))));
        }
    }

    /// Proposes the epoch's end for what has come over an encrypted link, and returns that cause.
    pub fn tampered(&self, peer: Rank, error: &std::io::Error) -> Error {
        let cause = Error::tampered(peer, self.rank, error);
        self.agent.report(self.epoch, &cause);
        cause
    }

    /// Tells the agent of a mismatch or a full pool, in case the program ends for it.
    pub fn refused(&self, cause: &Error) {
        self.agent.refused(cause);
    }

    /// Why encryption keeps NCCL from these ranks. Within a pod it can be held to paths that do not leave the node.
    pub fn bars_nccl(&self, ranks: &[Rank]) -> Option<&'static str> {
        if !self.spec.is_encrypted {
            None
        } else if ranks.iter().any(|&rank| self.spec.pod_of(rank) != self.spec.pod_of(self.rank)) {
            Some("encryption is Required, and NCCL cannot encrypt what it sends between pods")
        } else {
            let is_other = site::setting("NCCL_NET").is_some_and(|net| !net.eq_ignore_ascii_case("socket"));
            is_other.then_some("encryption is Required, and NCCL_NET names a network that may leave the node")
        }
    }

    pub fn link_arrived(&self, peer: Rank, socket: Socket) {
        self.update(|state| {
            if state.cause.is_none() && peer.0 < self.spec.size {
                state.arrived.insert(peer, socket);
            }
        });
    }

    pub(crate) fn take_link(&self, peer: Rank) -> Option<Socket> {
        self.state.lock().arrived.remove(&peer)
    }

    pub(crate) fn arrived(&self) -> Vec<Rank> {
        self.state.lock().arrived.keys().copied().collect()
    }

    pub fn set_gone(&self, gone: BTreeMap<Rank, Departure>) {
        // A rank that has gone has finished every call that it took part in, or ended the epoch.
        self.imports.retain(|rank| !gone.contains_key(&rank));
        self.update(|state| state.gone = gone);
    }

    pub fn departure(&self, rank: Rank) -> Option<Departure> {
        self.state.lock().gone.get(&rank).copied()
    }

    /// Ends the epoch for this rank, unless it has ended.
    pub fn end(&self, cause: Error) {
        self.update(|state| {
            state.cause.get_or_insert(cause);
            state.arrived.clear();
            self.ended.store(true, Release);
        });
        self.imports.retain(|_| false);
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ended.load(Acquire)
    }

    /// Fails with the first cause once the epoch has ended.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        if self.has_ended() { self.state.lock().cause.clone().map_or(Ok(()), Err) } else { Ok(()) }
    }

    /// Who of `ranks` has gone, and how. A death explains a later exit better than the other way round.
    pub fn departures(&self, ranks: &[Rank]) -> Option<Error> {
        let state = self.state.lock();
        [Departure::Died, Departure::Silent, Departure::Left].into_iter().find_map(|how| {
            let gone = state.gone.iter().filter(|(rank, gone)| **gone == how && ranks.contains(rank));
            let gone: Vec<Rank> = gone.map(|(&rank, _)| rank).collect();
            (!gone.is_empty()).then(|| how.error(&gone))
        })
    }

    pub(crate) fn closed_by(&self, peer: Rank) -> Error {
        Error::new(
            ErrorKind::PeerLost,
            [peer],
            format!("{} closed its link to rank {}", Ranks(&[peer]), self.rank),
        )
    }

    fn await_departure(&self, ranks: &[Rank]) {
        let unexplained = |state: &mut State| {
            state.cause.is_none() && !ranks.iter().any(|rank| state.gone.contains_key(rank))
        };
        self.changed.wait_while_for(&mut self.state.lock(), unexplained, DEPARTURE_PATIENCE);
    }

    /// The error of a thread that needs `lost`, and was also waiting for `others`. It blocks for the explanation.
    pub fn lost(&self, lost: Rank, others: &[Rank]) -> Error {
        self.await_departure(&[lost]);
        self.departures(others).unwrap_or_else(|| self.closed_by(lost))
    }

    /// A driver's error is most often a peer's death, which the coordinator is about to report. This blocks for that.
    pub(crate) fn explain(&self, error: Error, members: &[Rank]) -> Error {
        if error.kind != ErrorKind::Other {
            return error;
        }
        self.await_departure(members);
        self.departures(members).unwrap_or(error)
    }

    /// `cause` as the end of an epoch, for which the kinds that leave a communicator usable will not do.
    pub fn fatal(&self, cause: Error) -> Error {
        match cause.kind {
            ErrorKind::PeerLost | ErrorKind::Timeout | ErrorKind::Aborted => cause,
            _ => Error { kind: ErrorKind::Aborted, ..cause }
                .or_blame(self.rank)
                .context(format_args!("rank {} failed", self.rank)),
        }
    }

    /// Ends the epoch for all, and returns the first cause: this one, or an earlier one from any rank.
    /// It blocks, and so is not for operations.
    pub fn fail(&self, cause: Error, alive: impl Fn()) -> Error {
        if !self.has_ended() {
            self.agent.report(self.epoch, &cause);
            let (started, mut state) = (Instant::now(), self.state.lock());
            while state.cause.is_none() && started.elapsed() < VERDICT_PATIENCE {
                alive();
                self.changed.wait_for(&mut state, Duration::from_millis(50));
            }
        }
        self.end(cause.clone());
        self.check().err().unwrap_or(cause)
    }
}
