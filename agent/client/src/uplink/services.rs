//! What the engine and the pools ask of the agent.

use std::os::fd::OwnedFd;
use std::time::Duration;

use crossdock_core::{CommId, Epoch, Error, Rank};
use crossdock_engine::Agent;
use crossdock_memory::{Grants, Refusal};
use crossdock_proto::v1::{self, event, request};

use super::{Patience, Uplink, unexpected};

impl Uplink {
    pub fn repeat_facts(&self) {
        let facts = self.state.lock().facts.clone();
        facts.into_values().for_each(|fact| self.tell(request::Body::Fact(fact)));
    }
}

impl Agent for Uplink {
    fn dial(&self, epoch: Epoch, communicator: CommId, peer: Rank) {
        self.tell(request::Body::Dial(v1::Dial {
            epoch: epoch.0,
            communicator: communicator.0,
            peer: peer.0,
        }));
    }

    fn report(&self, epoch: Epoch, cause: &Error) {
        self.tell(request::Body::Fail(v1::Failure { epoch: epoch.0, cause: Some(cause.into()) }));
    }

    fn note(&self, name: &str, value: &str, warning: &str) {
        let fact = v1::Fact { name: name.into(), value: value.into(), warning: warning.into() };
        if self.state.lock().facts.insert(name.into(), fact.clone()).as_ref() != Some(&fact) {
            self.tell(request::Body::Fact(fact));
        }
    }
}

impl Grants for Uplink {
    fn grant(&self, least: usize, wanted: usize) -> Result<(OwnedFd, usize), Refusal> {
        let request =
            request::Body::NewRegion(v1::RegionRequest { least: least as u64, wanted: wanted as u64 });
        match self.ask(
            request,
            None,
            &Patience::brief(
                crossdock_engine::time_left().clamp(Duration::from_millis(100), Duration::from_secs(5)),
            ),
        )? {
            (event::Body::Region(region), Some(fd)) => {
                self.state.lock().held += region.bytes;
                Ok((fd, region.bytes as usize))
            }
            (event::Body::Region(region), None) => Err(Refusal::Full {
                setting: "memory.hostLimit",
                limit: region.limit,
                in_use: Some(region.in_use),
            }),
            _ => Err(unexpected().into()),
        }
    }

    fn give_back(&self, len: usize) {
        self.state.lock().held -= len as u64;
        self.tell(request::Body::DropRegion(len as u64));
    }
}
