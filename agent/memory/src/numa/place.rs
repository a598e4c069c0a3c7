//! Puts a new mapping's pages on a node, and says what was achieved.

use std::io;

use crossdock_core::spec::NumaPolicy;
use crossdock_core::units::Bytes;
use crossdock_core::{Error, NumaNode, Result};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::Topology;
use crate::{Mapping, Span};

/// How pages came to be where they are, from least to most certain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Placement {
    Unknown,
    /// Touched by a thread bound to the node's CPUs, because seccomp refuses `mbind`.
    FirstTouch,
    Bound,
}

impl Placement {
    pub const ALL: [Self; 3] = [Self::Unknown, Self::FirstTouch, Self::Bound];

    pub fn label(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::FirstTouch => "first_touch",
            Self::Bound => "bound",
        }
    }
}

/// The node of each of up to `most` pages spread over `span`, by `move_pages`.
pub fn nodes_of(span: Span, most: usize) -> io::Result<Vec<i32>> {
    let page = rustix::param::page_size();
    let stride = span.len.div_ceil(most.max(1)).next_multiple_of(page).max(page);
    let pages: Vec<usize> = (span.address..span.address + span.len).step_by(stride).collect();
    let mut nodes = vec![0i32; pages.len()];
    // SAFETY: both arrays have `pages.len()` entries, and with no target nodes nothing is moved.
    let status = unsafe {
        libc::syscall(libc::SYS_move_pages, 0, pages.len(), pages.as_ptr(), 0usize, nodes.as_mut_ptr(), 0)
    };
    if status == 0 { Ok(nodes) } else { Err(io::Error::last_os_error()) }
}

fn mbind(span: Span, node: NumaNode, mode: i32) -> io::Result<()> {
    let mut mask = vec![0u64; node.0 as usize / 64 + 1];
    mask[node.0 as usize / 64] = 1 << (node.0 % 64);
    // SAFETY: the kernel reads one bit fewer than it is told, which is the whole mask; contents are unchanged.
    let status = unsafe {
        libc::syscall(libc::SYS_mbind, span.address, span.len, mode, mask.as_ptr(), mask.len() * 64 + 1, 0)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Touches the pages from a thread bound to `cpus`. `None` if no thread can be bound there.
fn touch_from(mapping: &Mapping, cpus: &[usize]) -> Option<io::Result<()>> {
    let mut set = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
    std::thread::scope(|scope| {
        let touch = || sched_setaffinity(None, &set).ok().map(|()| mapping.touch());
        std::thread::Builder::new().spawn_scoped(scope, touch).ok()?.join().ok()?
    })
}

pub(crate) fn place(
    mapping: &Mapping,
    topology: &Topology,
    node: NumaNode,
    policy: NumaPolicy,
) -> Result<Placement> {
    let touched = |result: io::Result<()>| {
        result.map_err(|error| Error::other(format!("its pages cannot be had: {error}")))
    };
    let refused = |cause: String| {
        Error::other(format!(
            "numaPolicy is Required, but memory cannot be placed on NUMA node {node}: {cause}"
        ))
    };
    // A full node does not fail: bound pages wake the OOM killer, and touched ones spill unseen.
    let len = mapping.span().len as u64;
    if policy == NumaPolicy::Required
        && let Some(available) = topology.available(node).filter(|&available| available < len)
    {
        return Err(refused(format!("{} are needed, and it has {} available", Bytes(len), Bytes(available))));
    }
    let mode = match policy {
        NumaPolicy::Disabled => return touched(mapping.touch()).map(|()| Placement::Unknown),
        NumaPolicy::Preferred => libc::MPOL_PREFERRED,
        NumaPolicy::Required => libc::MPOL_BIND,
    };
    let mut outcome = match mbind(mapping.span(), node, mode) {
        Ok(()) => touched(mapping.touch()).map(|()| Ok(Placement::Bound))?,
        Err(refusal) => match touch_from(mapping, topology.cpus(node)) {
            Some(result) => touched(result).map(|()| Ok(Placement::FirstTouch))?,
            None => {
                touched(mapping.touch())?;
                Err(format!("mbind failed ({refusal}), and this process may run on none of the node's CPUs"))
            }
        },
    };
    if let Ok(nodes) = nodes_of(mapping.span(), 64)
        && let Some(other) = nodes.iter().find(|&&other| other >= 0 && other != node.0 as i32)
    {
        outcome = outcome.and(Err(format!("the kernel put pages on node {other}")));
    }
    match outcome {
        Err(cause) if policy == NumaPolicy::Required => Err(refused(cause)),
        outcome => Ok(outcome.unwrap_or(Placement::Unknown)),
    }
}
