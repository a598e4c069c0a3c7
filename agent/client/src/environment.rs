//! What the process's environment says about it.

use std::path::{Path, PathBuf};

use crossdock_core::units::{clip, parse_bytes};
use crossdock_core::{Error, Result};

pub(crate) const HOW_TO_GET_AN_AGENT: &str = "start the program with `crossdock run -n N -- COMMAND`, or in a pod that \
     a CommunicatorGroup made or that has the label crossdock.dev/group";

fn text(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|value| value.to_string_lossy().trim().to_owned())
        .filter(|value| !value.is_empty())
}

pub(crate) fn socket() -> Result<PathBuf> {
    let path = std::env::var_os("CROSSDOCK_SOCKET").filter(|path| !path.is_empty());
    path.map(PathBuf::from).ok_or_else(|| {
        Error::other(format!("there is no agent: CROSSDOCK_SOCKET is not set; {HOW_TO_GET_AN_AGENT}"))
    })
}

pub(crate) fn number(name: &str) -> Result<Option<i64>> {
    let parse = |value: String| {
        value.parse().map_err(|_| {
            format!("{name} is {:?}, which is not a whole number; correct or unset it", clip(&value, 64))
        })
    };
    text(name).map(parse).transpose().map_err(Error::other)
}

pub(crate) fn host_limit() -> Result<Option<u64>> {
    text("CROSSDOCK_HOST_LIMIT")
        .map(|value| parse_bytes(&value))
        .transpose()
        .map_err(|cause| Error::other(cause).context("CROSSDOCK_HOST_LIMIT"))
}

/// The tightest memory limit of this process's cgroups, or else the machine's memory.
pub(crate) fn container_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limits(&groups, Path::new("/sys/fs/cgroup"))
        .into_iter()
        .fold(machine.totalram * u64::from(machine.mem_unit), u64::min)
}

fn cgroup_limits(groups: &str, mount: &Path) -> Vec<u64> {
    let mut limits = Vec::new();
    for line in groups.lines() {
        let (root, file, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (mount.to_owned(), "memory.max", path),
            [_, "memory", path] => (mount.join("memory"), "memory.limit_in_bytes", path),
            _ => continue,
        };
        // A container may see its own group as the root, whatever path the kernel gives.
        let read = |group: &Path| {
            std::fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse::<u64>().ok()
        };
        limits.extend(Path::new(path.trim_start_matches('/')).ancestors().filter_map(read));
    }
    limits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_found_in_both_cgroup_versions() {
        let mount = tempfile::tempdir().unwrap();
        for (path, limit) in [
            ("pod/app/memory.max", "max"),
            ("pod/memory.max", "700"),
            ("memory/memory.limit_in_bytes", "500"),
        ] {
            let path = mount.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{limit}\n")).unwrap();
        }
        assert_eq!(cgroup_limits("0::/pod/app\n", mount.path()), [700]);
        assert_eq!(cgroup_limits("5:cpu:/x\n4:memory:/kubepods/unseen\n", mount.path()), [500]);
    }
}
