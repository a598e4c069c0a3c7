//! One process's tenure of one rank, across epochs and agent restarts.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crossdock_core::spec::GroupSpec;
use crossdock_core::version::SPOKEN;
use crossdock_core::{CommId, Epoch, Error, ErrorKind, Rank, Result};
use crossdock_engine::{Channel, Limits, Memory};
use crossdock_memory::fork::Process;
use crossdock_memory::ledger::Ledger;
use crossdock_proto::v1::{self, event, request};
use parking_lot::Mutex;

use crate::rendezvous::{Inbox, Outbox};
use crate::uplink::{Closing, Patience, Uplink, unexpected};
use crate::{Communicator, environment};

/// The agent answers these requests from its own state.
const LOCAL_ANSWER: Duration = Duration::from_secs(5);

pub(crate) struct Session {
    rank: Rank,
    spec: GroupSpec,
    pub uplink: Arc<Uplink>,
    pub outbox: Arc<Outbox>,
    pub inbox: Inbox,
    transfers: AtomicU64,
    memory: Arc<Memory>,
    process: Process,
    closed: AtomicBool,
    /// Held while joining.
    world: Mutex<Option<Arc<Channel>>>,
    pub subgroups: Mutex<HashMap<CommId, Arc<Channel>>>,
}

/// Takes the rank, and returns the pod's host limit.
fn hello(uplink: &Uplink, rank: Rank, ledger: &Ledger, patience: &Patience<'_>) -> Result<u64> {
    let hello = v1::Hello {
        versions: Some(SPOKEN.into()),
        rank: rank.0,
        container_memory: environment::container_memory(),
        host_limit: environment::host_limit()?,
        held: uplink.held(),
    };
    match uplink.ask(request::Body::Hello(hello), Some(ledger.fd()), patience)? {
        (event::Body::Welcome(welcome), _) => Ok(welcome.host_limit),
        _ => Err(unexpected()),
    }
}

impl Session {
    pub fn open(uplink: Closing, rank: Rank, spec: GroupSpec) -> Result<Arc<Self>> {
        let ledger =
            Ledger::create().map_err(|error| Error::other(format!("cannot make shared memory: {error}")))?;
        let host_limit = hello(&uplink, rank, &ledger, &Patience::brief(LOCAL_ANSWER))?;
        let memory = Arc::new(Memory::new(&spec, host_limit, ledger, uplink.shared(), uplink.shared()));
        memory.check_transport(spec.transport, rank)?;
        let uplink = uplink.keep();
        let outbox = Arc::<Outbox>::default();
        uplink.serve(rank, &memory, &outbox);
        Ok(Arc::new(Self {
            rank,
            spec,
            uplink,
            outbox,
            inbox: Inbox::default(),
            transfers: AtomicU64::new(0),
            memory,
            process: Process::current(),
            closed: AtomicBool::new(false),
            world: Mutex::default(),
            subgroups: Mutex::default(),
        }))
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        if self.closed.load(SeqCst) { Err(Self::closed_error()) } else { Ok(()) }
    }

    /// Numbers sends and receives, for status.
    pub fn next_transfer(&self) -> u64 {
        self.transfers.fetch_add(1, SeqCst) + 1
    }

    fn closed_error() -> Error {
        Error::other("the communicator is closed; call init again")
    }

    /// Returns the communicator of a live epoch later than `after`, waiting for one if need be.
    pub fn join(self: &Arc<Self>, after: Option<Epoch>, limits: Limits<'_>) -> Result<Communicator> {
        let patience = Patience::for_formation(limits, Some(self.spec.formation_timeout));
        let mut world = patience.until(|nap| Ok(self.world.try_lock_for(nap)))?;
        self.check_open()?;
        let live = world
            .clone()
            .filter(|world| !world.membership.has_ended() && Some(world.membership.epoch) > after);
        let channel = match live {
            Some(channel) => channel,
            None => self.form(&patience).map_err(|error| {
                let error = self.uplink.explain_timeout(error, &patience);
                self.uplink.tell(request::Body::Leave(v1::Nothing {}));
                error.context(format_args!("rank {} cannot join group {}", self.rank, self.spec.key))
            })?,
        };
        *world = Some(channel.clone());
        Ok(Communicator { session: self.clone(), channel })
    }

    fn form(&self, patience: &Patience<'_>) -> Result<Arc<Channel>> {
        let stale = "this communicator's epoch is over; use the one that rejoin returned";
        self.uplink.leave_epoch(Error::new(ErrorKind::Aborted, [], stale));
        self.subgroups.lock().clear();
        let membership = loop {
            self.check_open()?;
            match self.reconnect(patience).and_then(|()| self.uplink.join(patience)) {
                Err(error) if error.kind == ErrorKind::PeerLost && !self.uplink.is_connected() => {
                    patience.check()?
                }
                result => break result?,
            }
        };
        // Only now is it certain that no receiver can take them for whole.
        drop(self.outbox.take_all());
        self.inbox.clear();
        self.memory.look_for_gpu();
        let members = (0..membership.spec.size).map(Rank).collect();
        Channel::new(membership, self.memory.clone(), CommId(0), members)
    }

    /// A sidecar is restarted in place, and the kubelet may take a while over it.
    fn reconnect(&self, patience: &Patience<'_>) -> Result<()> {
        if !self.uplink.is_connected() {
            patience.until(|nap| {
                self.check_open()?;
                std::thread::sleep(nap / 5);
                Ok(self.uplink.reconnect().ok())
            })?;
            hello(&self.uplink, self.rank, &self.memory.ledger, patience)?;
            self.uplink.repeat_facts();
        }
        Ok(())
    }

    pub fn close(&self) {
        if self.closed.swap(true, SeqCst) {
            return;
        }
        let membership = self.uplink.membership().inspect(|membership| self.outbox.flush(membership));
        let delivers = membership.is_some_and(|membership| !membership.has_ended());
        self.uplink.leave_epoch(Self::closed_error());
        self.inbox.clear();
        self.subgroups.lock().clear();
        self.memory.close();
        // Once this is answered, another process can take the rank at once.
        let _ = self.uplink.ask(
            request::Body::Leave(v1::Nothing {}),
            None,
            &Patience::brief(Duration::from_secs(1)),
        );
        self.uplink.disconnect();
        let unreceived = self.outbox.take_all();
        if delivers {
            // The agent goes on serving them, so their memory must stay as it is.
            std::mem::forget(unreceived);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.process.is_forked() {
            std::mem::forget((
                self.world.get_mut().take(),
                std::mem::take(self.subgroups.get_mut()),
                self.memory.clone(),
            ));
        } else {
            self.close();
        }
    }
}
