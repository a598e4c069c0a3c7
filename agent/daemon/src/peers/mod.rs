//! Calls between the agents of one epoch, and the links that they open for their ranks.

mod answer;
pub(crate) mod handshake;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use answer::{serve_tcp, serve_unix};
use crossdock_core::spec::TransportPolicy;
use crossdock_core::{Epoch, Rank};
use crossdock_proto::v1::{self, errand, event};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, sleep, timeout};

use crate::agent::Agent;
use crate::listen::neighbour_socket;
use crate::rendezvous;
use crate::state::{Entered, State};

/// The longest that either side gives a handshake.
const HANDSHAKE: Duration = Duration::from_secs(5);

fn shares_memory(entered: &Entered) -> bool {
    !matches!(entered.spec.transport, TransportPolicy::Tcp | TransportPolicy::Rdma)
}

/// Runs an errand at another pod's agent, and returns its reply and the connection.
pub(crate) async fn call(
    agent: &Agent,
    entered: &Entered,
    pod: u32,
    body: errand::Body,
) -> io::Result<(v1::Reply, OwnedFd)> {
    let is_link = matches!(body, errand::Body::Link(_) | errand::Body::Fetch(_));
    let errand = v1::Errand { pod, body: Some(body) };
    let neighbour = entered.neighbours.get(&pod).zip(agent.config.shared_dir.as_ref());
    let attempt = async {
        if let Some((&incarnation, directory)) = neighbour.filter(|_| is_link && shares_memory(entered)) {
            let mut stream = UnixStream::connect(neighbour_socket(directory, incarnation)).await?;
            let reply = handshake::knock(&mut stream, &entered.key, entered.epoch, &errand).await?;
            return Ok((reply, stream.into_std()?.into()));
        }
        let mut stream =
            TcpStream::connect(entered.addresses.get(pod as usize).ok_or(io::ErrorKind::NotFound)?).await?;
        stream.set_nodelay(true)?;
        let reply = handshake::knock(&mut stream, &entered.key, entered.epoch, &errand).await?;
        Ok((reply, stream.into_std()?.into()))
    };
    timeout(HANDSHAKE, attempt).await?
}

/// Hands a link to a rank. If the rank has gone the socket closes, which tells the other end.
fn deliver(state: &mut State, epoch: Epoch, communicator: u64, rank: Rank, peer: Rank, socket: OwnedFd) {
    if let (Some(_), Some(slot)) = (state.live(epoch), state.slot(rank).filter(|slot| slot.is_active())) {
        slot.send(
            0,
            event::Body::Link(v1::Dial { epoch: epoch.0, communicator, peer: peer.0 }),
            Some(socket),
        );
    }
}

/// Opens a link for `rank`, trying for as long as the epoch and the peer last.
pub(crate) async fn dial(agent: Arc<Agent>, rank: Rank, request: v1::Dial) {
    let (epoch, peer, communicator) = (Epoch(request.epoch), Rank(request.peer), request.communicator);
    let (started, mut pause) = (Instant::now(), Duration::from_millis(10));
    while let Some(entered) = agent.read(|state| {
        state.live(epoch).filter(|entered| peer.0 < entered.spec.size && !state.gone.contains_key(&peer))
    }) {
        let pod = entered.spec.pod_of(peer);
        let opened = if pod == entered.pod && shares_memory(&entered) {
            UnixStream::pair().and_then(|(near, far)| {
                let far = far.into_std()?.into();
                agent.write(|state| deliver(state, epoch, communicator, peer, rank, far));
                Ok(near.into_std()?.into())
            })
        } else {
            let link = v1::LinkRequest { communicator, from: rank.0, to: peer.0 };
            call(&agent, &entered, pod, errand::Body::Link(link)).await.map(|(_, socket)| socket)
        };
        let key = format!("unreachable {pod}");
        match opened {
            Ok(socket) => {
                return agent.write(|state| {
                    state.warnings.remove(&key);
                    deliver(state, epoch, communicator, rank, peer, socket);
                });
            }
            Err(error) if started.elapsed() >= Duration::from_secs(1) => {
                let message = format!(
                    "pod {} cannot reach pod {pod} at {}: {error}",
                    entered.pod, entered.addresses[pod as usize]
                );
                agent.write(|state| state.live(epoch).map(|_| state.warn(&key, "PeerUnreachable", message)));
            }
            Err(_) => {}
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}

/// A connection for `rank` to the agent that holds `peer`'s values. `None` if that agent has gone with its ranks.
pub(crate) async fn dial_table(agent: Arc<Agent>, rank: Rank, request: v1::Dial) -> Option<OwnedFd> {
    let (epoch, peer) = (Epoch(request.epoch), Rank(request.peer));
    loop {
        let entered = agent.read(|state| state.live(epoch)).filter(|entered| peer.0 < entered.spec.size)?;
        let (pod, had_gone) = (entered.spec.pod_of(peer), agent.read(|state| state.gone.contains_key(&peer)));
        if pod == entered.pod && shares_memory(&entered) {
            let (near, far) = UnixStream::pair().ok()?;
            tokio::spawn(rendezvous::serve(agent, epoch, rank, far.into_std().ok()?.into()));
            return Some(near.into_std().ok()?.into());
        }
        match call(&agent, &entered, pod, errand::Body::Fetch(rank.0)).await {
            Ok((_, socket)) => return Some(socket),
            Err(_) if had_gone => return None,
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}
