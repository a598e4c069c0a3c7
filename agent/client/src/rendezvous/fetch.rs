//! A receiver's connection to the sender's agent, and how it waits on it.

use std::io::ErrorKind::WouldBlock;
use std::os::fd::OwnedFd;
use std::time::Duration;

use crossdock_core::{Departure, Error, Rank, Result};
use crossdock_engine::Membership;
use crossdock_memory::fork::Private;
use crossdock_proto::{packet, v1};
use prost::Message;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::uplink::unexpected;

/// Bounds how late a cancellation or the epoch's end is seen.
pub(super) const NAP: Duration = Duration::from_millis(10);
const MAX_OFFER: usize = 64 << 10;

pub(super) struct Fetch<'a> {
    pub socket: Private,
    pub membership: &'a Membership,
    pub source: Rank,
    /// Fails if the wait must end.
    pub check: &'a dyn Fn() -> Result<()>,
    pub region: Option<OwnedFd>,
}

impl Fetch<'_> {
    fn lost(&self) -> Error {
        self.membership.lost(self.source, &[self.source])
    }

    fn wait(&self, ready: PollFlags) -> Result<()> {
        (self.check)()?;
        if self.membership.departure(self.source) == Some(Departure::Silent) {
            return Err(self.lost());
        }
        let _ = poll(&mut [PollFd::new(&self.socket, ready)], Timespec::try_from(NAP).ok().as_ref());
        Ok(())
    }

    pub fn write(&self, message: &impl Message) -> Result<()> {
        let body = message.encode_to_vec();
        let mut rest = &[&(body.len() as u32).to_be_bytes()[..], &body].concat()[..];
        while !rest.is_empty() {
            match packet::send(&self.socket, rest, None) {
                Ok(sent) => rest = &rest[sent..],
                Err(error) if error.kind() == WouldBlock => self.wait(PollFlags::OUT)?,
                Err(_) => return Err(self.lost()),
            }
        }
        Ok(())
    }

    pub fn read_exactly(&mut self, mut rest: &mut [u8]) -> Result<()> {
        while !rest.is_empty() {
            match packet::receive(&self.socket, rest) {
                Ok((len @ 1.., fd)) => {
                    self.region = fd.or(self.region.take());
                    rest = &mut rest[len..];
                }
                Err(error) if error.kind() == WouldBlock => self.wait(PollFlags::IN)?,
                _ => return Err(self.lost()),
            }
        }
        Ok(())
    }

    pub fn read_offer(&mut self) -> Result<Option<v1::Value>> {
        let mut length = [0; 4];
        self.read_exactly(&mut length)?;
        let mut body = vec![
            0;
            Some(u32::from_be_bytes(length) as usize)
                .filter(|&len| len <= MAX_OFFER)
                .ok_or_else(unexpected)?
        ];
        self.read_exactly(&mut body)?;
        let offer = v1::Offer::decode(&body[..]).map_err(|_| unexpected())?;
        offer.error.map_or(Ok(offer.value), |error| Err(error.into()))
    }
}
