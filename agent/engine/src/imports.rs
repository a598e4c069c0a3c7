//! The regions that peers on this node have shared with this rank.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use crossdock_core::frame::Place;
use crossdock_core::{Error, Rank, Result};
use crossdock_cuda::{Gpu, Imported};
use crossdock_memory::{Mapping, Span};
use parking_lot::Mutex;

/// Keeps a peer's region mapped.
pub enum Mapped {
    Host(Mapping),
    Device(Imported),
}

enum Entry {
    /// Not mapped until first used, when it is known on which GPU.
    Offered {
        fd: OwnedFd,
        len: usize,
        device: bool,
    },
    Mapped(Arc<Mapped>),
}

#[derive(Default)]
pub(crate) struct Imports(Mutex<HashMap<(Rank, u64), Entry>>);

impl Mapped {
    pub fn new(fd: &OwnedFd, len: usize, gpu: Option<&'static Gpu>) -> Result<Self> {
        match gpu {
            Some(gpu) => Imported::new(gpu, fd.as_fd(), len).map(Self::Device),
            None => Mapping::new(fd, len).map(Self::Host).map_err(|error| Error::other(error.to_string())),
        }
    }

    pub fn span(&self) -> Span {
        match self {
            Self::Host(mapping) => mapping.span(),
            Self::Device(imported) => imported.span(),
        }
    }
}

impl Imports {
    pub fn offer(&self, owner: Rank, region: u64, fd: OwnedFd, len: usize, device: bool) {
        self.0.lock().entry((owner, region)).or_insert(Entry::Offered { fd, len, device });
    }

    pub fn forget(&self, owner: Rank, region: u64) {
        let _unmapped_after_the_lock = self.0.lock().remove(&(owner, region));
    }

    pub fn retain(&self, keep: impl Fn(Rank) -> bool) {
        let _unmapped_after_the_lock: Vec<_> =
            self.0.lock().extract_if(|(owner, _), _| !keep(*owner)).collect();
    }

    /// The `len` bytes at `place`, checked to lie inside the region, and what keeps them mapped.
    /// `None` if there is no such region, as when its owner has just died.
    pub fn resolve(
        &self,
        owner: Rank,
        place: Place,
        len: usize,
        gpu: Option<&'static Gpu>,
    ) -> Result<Option<(Span, Arc<Mapped>)>> {
        let mut entries = self.0.lock();
        let Some(entry) = entries.get_mut(&(owner, place.region)) else { return Ok(None) };
        let mapped = match entry {
            Entry::Mapped(mapped) => mapped.clone(),
            Entry::Offered { fd, len, device } => {
                let mapped = Mapped::new(fd, *len, gpu.filter(|_| *device));
                let mapped =
                    Arc::new(mapped.map_err(|error| {
                        error.context(format_args!("cannot map the memory of rank {owner}"))
                    })?);
                if let Mapped::Host(mapping) = &*mapped {
                    mapping.prefault();
                }
                *entry = Entry::Mapped(mapped.clone());
                mapped
            }
        };
        let span = mapped.span().get(place.offset as usize, len);
        let outside =
            || Error::other(format!("rank {owner} named memory outside its region")).or_blame(owner);
        Ok(Some((span.ok_or_else(outside)?, mapped)))
    }
}
