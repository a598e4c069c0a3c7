//! Keeps a group's epoch in its status. A lease is no fence, so the resource version is: of two
//! leaders that both form epoch N, only one can write it, and only that one hands it out.

use std::sync::{Arc, OnceLock, Weak};

use crossdock_coordinator::EpochStore;
use crossdock_core::Epoch;
use crossdock_crds::CommunicatorGroup;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::Error;
use crate::cache::Slot;
use crate::error::within;

/// A status write may come between the read and the write. The coordinator's own retry is slower.
const ATTEMPTS: usize = 4;

pub struct StatusEpochs {
    groups: Api<CommunicatorGroup>,
    slot: Weak<Slot>,
    overtaken_by: OnceLock<Epoch>,
}

impl StatusEpochs {
    pub fn new(client: Client, slot: &Arc<Slot>) -> Self {
        Self {
            groups: Api::namespaced(client, &slot.namespace),
            slot: Arc::downgrade(slot),
            overtaken_by: OnceLock::new(),
        }
    }

    /// An epoch that another coordinator may have handed out. This one must then be replaced.
    pub fn overtaken_by(&self) -> Option<Epoch> {
        self.overtaken_by.get().copied()
    }

    /// Returns whether this call wrote `epoch`.
    async fn write(&self, slot: &Slot, epoch: Epoch) -> Result<bool, Error> {
        let group = self.groups.get(&slot.name).await.map_err(Error::api("read the group"))?;
        let stored = Epoch(group.status.as_ref().map_or(0, |status| status.epoch.max(0) as u64));
        if group.uid().as_ref() != Some(&slot.uid) {
            return Ok(false);
        } else if stored >= epoch {
            let _ = self.overtaken_by.set(stored);
            slot.wake.notify_one();
            return Ok(false);
        }
        let patch =
            json!({"metadata": {"resourceVersion": group.resource_version()}, "status": {"epoch": epoch.0}});
        let written =
            self.groups.patch_status(&slot.name, &PatchParams::default(), &Patch::Merge(patch)).await;
        written.map(|_| true).map_err(Error::api("write the epoch"))
    }
}

#[tonic::async_trait]
impl EpochStore for StatusEpochs {
    async fn store(&self, epoch: Epoch) -> Result<(), String> {
        let slot = self.slot.upgrade().ok_or("the group was deleted")?;
        for _ in 0..ATTEMPTS {
            match within(5, self.write(&slot, epoch)).await {
                Ok(true) => return Ok(()),
                Ok(false) => return Err("the group was replaced, or already has this epoch".into()),
                Err(error) if error.code() == Some(409) => {}
                Err(error) => return Err(error.to_string()),
            }
        }
        Err("the group kept changing while the epoch was written".into())
    }
}
