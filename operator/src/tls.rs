//! TLS listeners whose certificate can be replaced while they run.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use parking_lot::RwLock;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_stream::wrappers::ReceiverStream;

use crate::{Context, Error};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Every agent of the largest group may knock at once after a change of leader.
const BACKLOG: u32 = 4096;

/// ring, as in the agent. rustls prefers aws-lc for its post-quantum key exchange, at a far longer build.
#[allow(deprecated)]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The operator's certificate, and the authorities that its clients should trust.
#[derive(Debug, Default)]
pub struct Identity(RwLock<Option<(Arc<CertifiedKey>, String)>>);

impl Identity {
    pub fn set(&self, key: CertifiedKey, authorities: String) {
        *self.0.write() = Some((Arc::new(key), authorities));
    }

    /// In PEM.
    pub fn authorities(&self) -> String {
        self.0.read().as_ref().map(|(_, authorities)| authorities.clone()).unwrap_or_default()
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().as_ref().map(|(key, _)| key.clone())
    }
}

/// Listens on every address of the pod's own family.
pub fn listen(pod_ip: IpAddr, port: u16) -> Result<TcpListener, Error> {
    let bind = || {
        let (socket, any): (_, IpAddr) = match pod_ip {
            IpAddr::V4(_) => (TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into()),
            IpAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::UNSPECIFIED.into()),
        };
        socket.set_reuseaddr(true)?;
        socket.bind((any, port).into())?;
        socket.listen(BACKLOG)
    };
    bind().map_err(|error| Error::Listen(port, error))
}

/// Yields connections whose handshake is done. A slow handshake holds up no other.
pub struct Listener {
    address: SocketAddr,
    connections: mpsc::Receiver<(TlsStream<TcpStream>, SocketAddr)>,
}

impl Listener {
    pub fn bind(context: &Context, port: u16, protocol: &[u8]) -> Result<Self, Error> {
        let listener = listen(context.config.pod_ip, port)?;
        let mut config = rustls::ServerConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(context.identity.clone());
        config.alpn_protocols = vec![protocol.to_vec()];
        let (ready, connections) = mpsc::channel(64);
        let address = listener.local_addr()?;
        tokio::spawn(async move {
            tokio::select! {
                () = ready.closed() => {}
                () = accept(listener, TlsAcceptor::from(Arc::new(config)), &ready) => {}
            }
        });
        Ok(Self { address, connections })
    }

    pub fn into_stream(self) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
        ReceiverStream::new(self.connections).map(|(stream, _)| Ok(stream))
    }
}

async fn accept(
    listener: TcpListener,
    acceptor: TlsAcceptor,
    ready: &mpsc::Sender<(TlsStream<TcpStream>, SocketAddr)>,
) {
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(connection) => connection,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let _ = stream.set_nodelay(true);
        let (handshake, ready) = (timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)), ready.clone());
        tokio::spawn(async move {
            match handshake.await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(stream) => drop(ready.send((stream, peer)).await),
                Err(error) => tracing::debug!(%peer, %error, "a TLS handshake failed"),
            }
        });
    }
}

impl axum::serve::Listener for Listener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        match self.connections.recv().await {
            Some(connection) => connection,
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }
}
