//! Opens the agent's sockets, and removes their files afterwards.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// Removes a socket's file when dropped.
pub(crate) struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Listens at `path` for any uid: who may connect is up to the directory, which only the pod mounts.
pub(crate) fn unix(path: &Path, kind: SocketType) -> io::Result<(OwnedFd, SocketFile)> {
    let open =
        || net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None);
    let listen = || {
        let (socket, address) = (open()?, SocketAddrUnix::new(path)?);
        // A restarted sidecar finds its predecessor's file.
        if path.metadata().is_ok_and(|file| file.file_type().is_socket())
            && net::connect(open()?, &address) == Err(rustix::io::Errno::CONNREFUSED)
        {
            std::fs::remove_file(path)?;
        }
        net::bind(&socket, &address)?;
        let file = SocketFile(path.into());
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o666))?;
        net::listen(&socket, 4096)?;
        Ok((socket, file))
    };
    listen().map_err(|error: io::Error| {
        io::Error::new(error.kind(), format!("cannot listen at {path:?}: {error}"))
    })
}

pub(crate) fn tcp(address: std::net::SocketAddr, purpose: &str) -> io::Result<tokio::net::TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() {
            tokio::net::TcpSocket::new_v4()
        } else {
            tokio::net::TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    listen().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot listen for {purpose} on {address}: {error}"))
    })
}

/// Equal for two agents exactly when they see the same directory under the same kernel.
pub(crate) fn node_id(directory: &Path) -> io::Result<u64> {
    let (file, mut identity) = (directory.metadata()?, std::fs::read("/proc/sys/kernel/random/boot_id")?);
    identity.extend([file.dev(), file.ino()].map(u64::to_le_bytes).as_flattened());
    Ok(xxhash_rust::xxh3::xxh3_64(&identity).max(1))
}

pub(crate) fn neighbour_socket(directory: &Path, incarnation: u64) -> PathBuf {
    directory.join(format!("{incarnation:016x}.sock"))
}

/// The next connection. Running out of descriptors must neither end the listener nor make it spin.
pub(crate) async fn accept<T, F: Future<Output = io::Result<T>>>(attempt: impl Fn() -> F) -> T {
    loop {
        match attempt().await {
            Ok(connection) => return connection,
            Err(error) => tracing::warn!(%error, "cannot accept a connection"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
