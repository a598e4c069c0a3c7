//! A rank's RDMA NIC: its registrations of host regions, and reliable connections for one-sided writes.
#![allow(unsafe_code)]

mod queue_pair;
mod verbs;

use std::collections::HashMap;
use std::ffi::CStr;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossdock_core::units::Bytes;
use crossdock_core::{Error, NO_RDMA_NIC, Result};
use crossdock_memory::{Home, Observer, Region};
use parking_lot::Mutex;
pub(crate) use queue_pair::{DEPTH, QueuePair};
use rustix::process::{Resource, getrlimit};
use verbs::{Context, Handle, Mr, Port, Verbs};

use crate::Agent;

/// The first port. NICs of the last ten years show each of theirs as a device.
const PORT: u8 = 1;

const NO_NIC: &str = "there is no RDMA NIC";

static OPEN: AtomicUsize = AtomicUsize::new(0);

/// How many verbs devices Crossdock itself has open.
pub(crate) fn open_devices() -> usize {
    OPEN.load(Relaxed)
}

pub(crate) fn fall_back(agent: &dyn Agent, cause: &str) {
    let reason = if cause == NO_NIC { NO_RDMA_NIC } else { "RdmaUnavailable" };
    agent.note("rdma", &format!("TCP is used instead: {cause}"), reason);
}

/// The cause of a verbs call's failure, with the limit that is most often behind it.
fn failure(what: &str) -> String {
    let (error, limit) = (io::Error::last_os_error(), getrlimit(Resource::Memlock).current);
    let hint =
        |bytes| format!("; the memlock limit is {}: raise it, or give the container IPC_LOCK", Bytes(bytes));
    format!("{what} failed: {error}{}", limit.map(hint).unwrap_or_default())
}

pub(crate) struct Nic {
    verbs: &'static Verbs,
    pub name: String,
    context: *mut Context,
    domain: Handle,
    port: Port,
    gid: (u8, [u8; 16]),
    /// Whether a region that cannot be registered is refused, or merely left to TCP.
    required: bool,
    agent: Arc<dyn Agent>,
    regions: Mutex<HashMap<u64, *mut Mr>>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Nic {}
// SAFETY: as above.
unsafe impl Sync for Nic {}

impl Nic {
    /// Opens the first of `names` whose port is up.
    pub fn open(names: &[&str], required: bool, agent: &Arc<dyn Agent>) -> Result<Arc<Self>, String> {
        let mut cause = NO_NIC.to_owned();
        for name in names {
            match Self::open_one(verbs::get()?, name, required, agent.clone()) {
                Ok(nic) => return Ok(Arc::new(nic)),
                Err(why) => cause = format!("{name}: {why}"),
            }
        }
        Err(cause)
    }

    fn open_one(
        verbs: &'static Verbs,
        name: &str,
        required: bool,
        agent: Arc<dyn Agent>,
    ) -> Result<Self, String> {
        let mut count = 0;
        // SAFETY: the list has `count` devices, and is used only until it is freed.
        let context = unsafe {
            let list = (verbs.ibv_get_device_list)(&mut count);
            if list.is_null() {
                return Err(failure("listing devices"));
            }
            let mut devices = std::slice::from_raw_parts(list, count as usize).iter();
            let device = devices.find(|&&device| {
                CStr::from_ptr((verbs.ibv_get_device_name)(device)).to_bytes() == name.as_bytes()
            });
            let context =
                device.map(|&device| (verbs.ibv_open_device)(device)).filter(|context| !context.is_null());
            (verbs.ibv_free_device_list)(list);
            context.ok_or(
                "it cannot be opened; the container needs /dev/infiniband and the NIC's provider library",
            )?
        };
        OPEN.fetch_add(1, Relaxed);
        let mut nic = Self {
            verbs,
            name: name.into(),
            context,
            domain: 0,
            port: Port::default(),
            gid: (0, [0; 16]),
            required,
            agent,
            regions: Mutex::default(),
        };
        // SAFETY: the context is open, and the port has room for what any version writes.
        unsafe {
            if (verbs.ibv_query_port)(context, PORT, &mut nic.port) != 0
                || nic.port.state != verbs::PORT_ACTIVE
            {
                return Err("its port is not active".into());
            }
            nic.domain = Some((verbs.ibv_alloc_pd)(context))
                .filter(|&domain| domain != 0)
                .ok_or_else(|| failure("setting up"))?;
        }
        nic.gid = nic.best_gid().ok_or("it has no address in this network namespace")?;
        Ok(nic)
    }

    /// On Ethernet, only RoCE v2 is routed, and IPv4 addresses are the likeliest to be.
    fn best_gid(&self) -> Option<(u8, [u8; 16])> {
        let read = |index: u8| {
            let mut gid = [0; 16];
            // SAFETY: the context is open and the pointer is to a local.
            (unsafe { (self.verbs.ibv_query_gid)(self.context, PORT, index.into(), &mut gid) } == 0
                && gid[8..] != [0; 8])
                .then_some((index, gid))
        };
        (0..self.port.gids.min(255) as u8).filter_map(read).min_by_key(|(index, gid)| {
            let kind = std::fs::read_to_string(format!(
                "/sys/class/infiniband/{}/ports/{PORT}/gid_attrs/types/{index}",
                self.name
            ));
            let address = std::net::Ipv6Addr::from(*gid);
            (
                !kind.is_ok_and(|kind| kind.contains("v2")),
                address.to_ipv4_mapped().is_none(),
                address.is_unicast_link_local(),
            )
        })
    }

    /// The local and remote keys of a region, if it is registered.
    pub fn keys(&self, region: &Region) -> Option<(u32, u32)> {
        // SAFETY: a registration in the map is live while the map is locked.
        self.regions.lock().get(&region.id()).map(|&mr| unsafe { ((*mr).lkey, (*mr).rkey) })
    }
}

impl Observer for Nic {
    fn born(&self, region: &Region) -> Result<()> {
        if !matches!(region.home(), Home::Host { .. }) {
            return Ok(());
        }
        // SAFETY: the region stays mapped until after `ended`.
        let mr = unsafe {
            (self.verbs.ibv_reg_mr)(
                self.domain,
                region.span().address,
                region.span().len,
                verbs::LOCAL_AND_REMOTE_WRITE,
            )
        };
        if !mr.is_null() {
            self.regions.lock().insert(region.id(), mr);
            return Ok(());
        }
        let cause = failure(&format!("registering {} with {}", Bytes(region.span().len as u64), self.name));
        if self.required {
            return Err(Error::other(format!("transport is Rdma, but {cause}")));
        }
        fall_back(&*self.agent, &cause);
        Ok(())
    }

    fn ended(&self, region: &Region) {
        if let Some(mr) = self.regions.lock().remove(&region.id()) {
            // SAFETY: it is live, and has just been forgotten.
            unsafe { (self.verbs.ibv_dereg_mr)(mr) };
        }
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        // SAFETY: queue pairs and pools keep the NIC alive, so none is left.
        unsafe {
            if self.domain != 0 {
                (self.verbs.ibv_dealloc_pd)(self.domain);
            }
            (self.verbs.ibv_close_device)(self.context);
        }
        OPEN.fetch_sub(1, Relaxed);
    }
}
