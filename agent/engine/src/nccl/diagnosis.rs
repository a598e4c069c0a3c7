//! NCCL has silent slow paths of its own. This finds them, for `crossdock status`.

use std::path::Path;

use crossdock_core::spec::GpuDirect;
use crossdock_core::units::Bytes;
use crossdock_core::{Error, Rank, Ranks};
use crossdock_cuda::Gpu;
use crossdock_cuda::nccl::Nccl;
use rustix::process::{Resource, getrlimit};

use crate::Channel;
use crate::fabric::Fabric;

/// What a container gets by default is 64 MiB, which a few ranks' buffers fill.
const ENOUGH_SHM: u64 = 256 << 20;
const SHM_REMEDY: &str = "mount an emptyDir with medium Memory at /dev/shm";

/// Equal for processes under one kernel.
pub(crate) fn machine_id() -> u64 {
    xxhash_rust::xxh3::xxh3_64(&std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default())
}

fn small_shm() -> (u64, bool) {
    let bytes = rustix::fs::statvfs("/dev/shm").map_or(0, |shm| shm.f_blocks * shm.f_frsize);
    (bytes, bytes < ENOUGH_SHM)
}

/// For an error at NCCL's start.
pub(crate) fn with_remedy(error: Error) -> Error {
    match small_shm() {
        (bytes, true) if error.ranks.is_empty() => {
            Error { message: format!("{error}. /dev/shm has only {}; {SHM_REMEDY}", Bytes(bytes)), ..error }
        }
        _ => error,
    }
}

/// Sets NCCL's GPUDirect policy, unless the user has. NCCL has no other way in than the environment.
#[allow(unsafe_code)]
pub(crate) fn apply_policy(channel: &Channel, gpu: &Gpu) {
    let policy = channel.membership.spec.gpu_direct;
    let level = match policy {
        GpuDirect::Never => "LOC",
        // Up to one CPU's own host bridges, and never across sockets.
        GpuDirect::Auto => "PHB",
        GpuDirect::Always => "SYS",
    };
    let user = ["NCCL_NET_GDR_LEVEL", "NCCL_IB_GDR_LEVEL"]
        .into_iter()
        .find(|name| std::env::var_os(name).is_some_and(|value| value != level));
    if user.is_none() && std::env::var_os("NCCL_NET_GDR_LEVEL").is_none() {
        // SAFETY: glibc's setenv may move the table under a concurrent getenv in C. This happens once in a
        // process, and before NCCL has threads of its own for this communicator.
        unsafe { std::env::set_var("NCCL_NET_GDR_LEVEL", level) };
    }
    let mut verdict =
        Fabric::read(Path::new("/")).gpu_direct(Some(&gpu.bus_id), gpu.supports_dma_buf(), policy);
    verdict.extend(user.map(|name| format!("; {name} overrides this")));
    channel.membership.agent.note("gpudirect", &verdict, "");
}

/// NCCL does not say which network it chose, but it keeps a verbs device open only if it chose that.
fn uses_verbs() -> bool {
    let fds = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open =
        fds.filter(|fd| fd.path().read_link().is_ok_and(|file| file.starts_with("/dev/infiniband"))).count();
    open > crate::rdma::open_devices()
        && !std::env::var("NCCL_NET").is_ok_and(|network| network.eq_ignore_ascii_case("socket"))
}

/// `neighbours` says of each other rank whether it is on this machine.
pub(crate) fn describe(channel: &Channel, nccl: &Nccl, neighbours: &[(Rank, bool)]) {
    let (membership, verbs) = (&channel.membership, uses_verbs());
    let note = |name, value: String, warning: Option<&str>| {
        membership.agent.note(name, &value, warning.unwrap_or_default())
    };
    let elsewhere = neighbours
        .iter()
        .filter(|(rank, _)| membership.spec.pod_of(*rank) != membership.spec.pod_of(membership.rank));
    let networked = elsewhere.clone().next().is_some();
    let network = if verbs { "InfiniBand or RoCE" } else { "sockets" };
    note(
        "nccl",
        format!("version {}, network {network}", nccl.version),
        (networked && !verbs).then_some("NcclSockets"),
    );
    let memlock = getrlimit(Resource::Memlock).current;
    let limit = memlock.map_or("unlimited".into(), |bytes| Bytes(bytes).to_string());
    note("memlock", limit, (verbs && memlock.is_some_and(|bytes| bytes < 1 << 30)).then_some("LowMemlock"));
    let (bytes, small) = small_shm();
    note(
        "/dev/shm",
        if small { format!("{}; {SHM_REMEDY}", Bytes(bytes)) } else { Bytes(bytes).to_string() },
        small.then_some("SmallDevShm"),
    );
    let mut apart: Vec<Rank> = elsewhere.filter(|(_, here)| *here).map(|(rank, _)| *rank).collect();
    apart.sort_unstable();
    // Under `crossdock run`, pods are only processes, and NCCL sees one host.
    if !apart.is_empty() && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        note(
            "nvlink",
            format!("none to {}, on this node but in another pod; raise ranksPerPod", Ranks(&apart)),
            Some("NoNvLink"),
        );
    }
}
