//! What all of a rank's communicators share during one epoch.

use std::sync::{Arc, Weak};

use crossdock_core::{Error, Result};
use parking_lot::Mutex;

use crate::board::Board;
use crate::copy::Helper;
use crate::device::Nccl;
use crate::executor::Executor;
use crate::launches::Launches;
use crate::loans::Loans;
use crate::membership::Membership;
use crate::memory::Memory;
use crate::transport::{Dialer, Sockets};
use crate::values::Values;

pub struct Engine {
    pub membership: Arc<Membership>,
    pub memory: Arc<Memory>,
    pub values: Arc<Values>,
    pub(crate) executor: Arc<Executor>,
    pub(crate) launches: Launches,
    pub(crate) helper: Helper,
    pub(crate) loans: Loans,
    /// They outlive their channels until NCCL has shut down.
    nccl: Mutex<Vec<Weak<dyn Nccl>>>,
    boards: Mutex<Vec<Weak<Board>>>,
}

impl Engine {
    pub fn start(membership: Arc<Membership>, memory: Arc<Memory>) -> Result<Arc<Self>> {
        let sockets = Sockets::new(membership.clone(), memory.clone());
        let engine = Self::over(Box::new(sockets), membership, memory);
        engine.executor.start_thread().map(|()| engine)
    }

    pub(crate) fn over(
        dialer: Box<dyn Dialer>,
        membership: Arc<Membership>,
        memory: Arc<Memory>,
    ) -> Arc<Self> {
        let executor = Executor::new(membership.clone(), dialer);
        let values = Values::new(executor.clone(), memory.clone());
        Arc::new(Self {
            helper: Helper::new(membership.has_spare_cpu),
            loans: Loans::default(),
            membership,
            memory,
            values,
            executor,
            launches: Launches::default(),
            nccl: Mutex::default(),
            boards: Mutex::default(),
        })
    }

    pub(crate) fn adopt(&self, nccl: &Arc<dyn Nccl>) {
        let mut all = self.nccl.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(nccl));
    }

    pub(crate) fn adopt_board(&self, board: &Arc<Board>) {
        let mut all = self.boards.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(board));
    }

    /// Ends the epoch for this rank, but first gives what was sent the time to arrive.
    pub fn leave(&self, cause: Error) {
        let boards: Vec<_> = self.boards.lock().iter().filter_map(Weak::upgrade).collect();
        boards.iter().for_each(|board| board.close());
        let mut all: Vec<_> = self.nccl.lock().iter().filter_map(Weak::upgrade).collect();
        all.extend(self.values.close().into_iter().map(|nccl| nccl as Arc<dyn Nccl>));
        // All at once, since NCCL's shutdown waits for the peers', which may come in another order.
        all.iter().for_each(|nccl| nccl.close());
        all.iter().for_each(|nccl| nccl.await_closed());
        self.executor.leave(cause);
        self.values.clear();
    }

    /// The same for an epoch that has failed.
    pub fn end(&self, cause: Error) {
        self.membership.end(cause);
        self.executor.rouse();
        self.values.clear();
    }
}
