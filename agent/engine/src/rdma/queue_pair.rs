//! One reliable connection. Dropping it stops the peer's writes, so none can land late.

use std::ffi::CStr;
use std::sync::Arc;

use crossdock_core::{Error, Result};
use crossdock_memory::Span;
use crossdock_memory::fork::Process;

use super::verbs::{self, Completion, Handle, Piece, Qp, QpAttributes, QpSetup, Route, Write};
use super::{Nic, PORT, failure};

/// The most writes in flight.
pub(crate) const DEPTH: usize = 2;

/// What the peer needs in order to connect: the number, LID and MTU, then the GID. Zero means none.
pub(crate) type Endpoint = [u64; 3];

pub(crate) struct QueuePair {
    pub nic: Arc<Nic>,
    completions: Handle,
    qp: *mut Qp,
    in_flight: usize,
    process: Process,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    pub fn new(nic: Arc<Nic>) -> Result<Self, String> {
        // SAFETY: the context is open.
        let completions = unsafe { (nic.verbs.ibv_create_cq)(nic.context, 2 * DEPTH as i32, 0, 0, 0) };
        let mut pair =
            Self { nic, completions, qp: std::ptr::null_mut(), in_flight: 0, process: Process::current() };
        if completions != 0 {
            let (capacity, kind) = ([DEPTH as u32, 1, 1, 1, 0], verbs::RELIABLE_CONNECTION);
            let mut setup =
                QpSetup { completion_queues: [completions; 2], capacity, kind, ..QpSetup::default() };
            // SAFETY: the domain and the queue are live, and the pointer is to a local.
            pair.qp = unsafe { (pair.nic.verbs.ibv_create_qp)(pair.nic.domain, &mut setup) };
        }
        if pair.qp.is_null() { Err(failure("making a queue pair")) } else { Ok(pair) }
    }

    pub fn endpoint(&self) -> Endpoint {
        // SAFETY: the queue pair is live.
        let (number, port, gid) =
            (unsafe { (*self.qp).number }, &self.nic.port, u128::from_be_bytes(self.nic.gid.1));
        [
            u64::from(number) << 32 | u64::from(port.lid) << 16 | u64::from(port.mtu),
            (gid >> 64) as u64,
            gid as u64,
        ]
    }

    pub fn connect(&mut self, [packed, high, low]: Endpoint) -> Result<(), String> {
        let route = Route {
            gid: (u128::from(high) << 64 | u128::from(low)).to_be_bytes(),
            source_gid_index: self.nic.gid.0,
            hop_limit: 255,
            lid: (packed >> 16) as u16,
            is_global: (self.nic.port.link_layer == verbs::ETHERNET).into(),
            port: PORT,
            ..Route::default()
        };
        let attributes = QpAttributes {
            mtu: self.nic.port.mtu.min((packed as u16).into()),
            peer: (packed >> 32) as u32,
            access: verbs::LOCAL_AND_REMOTE_WRITE as u32,
            route,
            atomics: [1, 1],
            not_ready_timer: 12,
            port: PORT,
            // About half a second a try.
            timeout: 17,
            retries: [7, 7],
            ..QpAttributes::default()
        };
        for (state, mask) in [verbs::INIT, verbs::READY_TO_RECEIVE, verbs::READY_TO_SEND] {
            // SAFETY: the queue pair is live and the pointer is to a local.
            let code = unsafe {
                (self.nic.verbs.ibv_modify_qp)(self.qp, &QpAttributes { state, ..attributes }, mask)
            };
            if code != 0 {
                return Err(format!("connecting failed: {}", std::io::Error::from_raw_os_error(code)));
            }
        }
        Ok(())
    }

    /// Starts a write of under 2 GiB, while fewer than [`DEPTH`] are in flight.
    ///
    /// # Safety
    /// `bytes` is registered under `lkey`, and stays allocated until the write has finished or this is dropped.
    pub unsafe fn write(&mut self, bytes: Span, lkey: u32, remote_address: u64, rkey: u32) -> Result<()> {
        let piece = Piece { address: bytes.address, len: bytes.len as u32, lkey };
        let write = Write {
            pieces: &piece,
            count: (bytes.len > 0).into(),
            flags: verbs::SIGNALLED,
            remote_address,
            rkey,
            ..Write::default()
        };
        // SAFETY: the request is copied before this returns, and the caller vouches for the bytes.
        match unsafe { ((*self.nic.context).post_send)(self.qp, &write, &mut std::ptr::null()) } {
            0 => self.in_flight += 1,
            code => {
                return Err(Error::other(format!(
                    "an RDMA write was refused: {}",
                    std::io::Error::from_raw_os_error(code)
                )));
            }
        }
        Ok(())
    }

    /// How many writes the peer has not yet acknowledged.
    pub fn in_flight(&mut self) -> Result<usize> {
        let mut completion = Completion::default();
        // SAFETY: the queue is live, the pointer is to a local, and a status's name is static.
        unsafe {
            while self.in_flight > 0
                && ((*self.nic.context).poll_cq)(self.completions, 1, &mut completion) == 1
            {
                if completion.status != 0 {
                    let status = CStr::from_ptr((self.nic.verbs.ibv_wc_status_str)(completion.status))
                        .to_string_lossy();
                    return Err(Error::other(format!("an RDMA write on {} failed: {status}", self.nic.name)));
                }
                self.in_flight -= 1;
            }
        }
        Ok(self.in_flight)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.process.is_forked() {
            return std::mem::forget(self.nic.clone());
        }
        // SAFETY: each is destroyed once, and only if it was made.
        unsafe {
            if !self.qp.is_null() {
                (self.nic.verbs.ibv_destroy_qp)(self.qp);
            }
            if self.completions != 0 {
                (self.nic.verbs.ibv_destroy_cq)(self.completions);
            }
        }
    }
}
