//! Serves library ranks over the packet socket.

mod regions;
mod tenancy;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use crossdock_core::{Epoch, Error, Rank, Result};
use crossdock_proto::packet::{self, MAX_PACKET};
use crossdock_proto::v1::{self, event, request};
use futures::FutureExt;
use prost::Message;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::agent::Agent;
use crate::state::Outbox;
use crate::{coordinator, failure, listen, peers, rendezvous, status};

/// Enough for an error that names every rank.
const MAX_REQUEST: usize = 32 << 10;
const FIRST_REQUEST: Duration = Duration::from_secs(10);

/// tokio has no packet sockets, but its stream types only wait for readiness here.
pub(crate) async fn serve(agent: Arc<Agent>, listener: UnixListener) {
    loop {
        let (socket, _) = listen::accept(|| listener.accept()).await;
        tokio::spawn(converse(agent.clone(), socket));
    }
}

struct Client {
    agent: Arc<Agent>,
    outbox: Outbox,
    rank: Option<Rank>,
    /// Answers that take a while. They end with the connection.
    pending: JoinSet<()>,
}

async fn converse(agent: Arc<Agent>, socket: UnixStream) {
    let (outbox, mut events) = mpsc::unbounded_channel();
    let mut client = Client { agent, outbox, rank: None, pending: JoinSet::new() };
    // A stopped rank reads nothing; its events wait here while everything else goes on.
    let write = async {
        while let Some((event, fd)) = events.recv().await {
            if send(&socket, &event, fd).await.is_err() {
                // Its last requests may still be unread.
                std::future::pending::<()>().await;
            }
        }
    };
    let outcome = tokio::select! {
        outcome = client.read(&socket) => outcome,
        () = write => Ok(()),
    };
    if let Err(error) = outcome {
        let refusal =
            v1::Event { id: 0, body: Some(event::Body::Refused((&Error::other(error.to_string())).into())) };
        let _ = packet::send(&socket, &refusal.encode_to_vec(), None);
    }
    client.vacate();
}

/// A message that fills a packet goes on in the next, and its descriptor comes with the last.
async fn send(socket: &UnixStream, event: &v1::Event, fd: Option<OwnedFd>) -> io::Result<()> {
    let mut bytes = event.encode_to_vec();
    if bytes.len().is_multiple_of(MAX_PACKET) {
        // An empty packet would read as a close. A field that comes twice is harmless.
        prost::encoding::uint64::encode(1, &event.id, &mut bytes);
    }
    for chunk in bytes.chunks(MAX_PACKET) {
        let fd = fd.as_ref().filter(|_| chunk.len() < MAX_PACKET).map(AsFd::as_fd);
        socket.async_io(Interest::WRITABLE, || packet::send(socket, chunk, fd)).await?;
    }
    Ok(())
}

impl Client {
    async fn read(&mut self, socket: &UnixStream) -> io::Result<()> {
        let mut buffer = vec![0; MAX_REQUEST];
        tokio::time::timeout(FIRST_REQUEST, socket.readable())
            .await
            .map_err(|_| io::Error::other("no request came within 10 s"))??;
        loop {
            let (len, fd) =
                match socket.async_io(Interest::READABLE, || packet::receive(socket, &mut buffer)).await {
                    Ok((0, _)) => return Ok(()),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionReset => continue,
                    received => received?,
                };
            let v1::Request { id, body } = v1::Request::decode(&buffer[..len])
                .map_err(|_| io::Error::other("that is not a Crossdock request"))?;
            while self.pending.try_join_next().is_some() {}
            if let Err(error) = self.handle(id, body, fd).await {
                self.reply(id, event::Body::Refused((&error).into()));
            }
        }
    }

    fn reply(&self, id: u64, body: event::Body) {
        let _ = self.outbox.send((v1::Event { id, body: Some(body) }, None));
    }

    fn reply_later(
        &mut self,
        id: u64,
        answer: impl Future<Output = Result<(event::Body, Option<OwnedFd>)>> + Send + 'static,
    ) {
        let outbox = self.outbox.clone();
        self.pending.spawn(async move {
            let (body, fd) =
                answer.await.unwrap_or_else(|error| (event::Body::Refused((&error).into()), None));
            let _ = outbox.send((v1::Event { id, body: Some(body) }, fd));
        });
    }

    async fn handle(&mut self, id: u64, body: Option<request::Body>, fd: Option<OwnedFd>) -> Result<()> {
        let agent = self.agent.clone();
        let rank = self.rank.ok_or_else(|| Error::other("that request needs a rank; send Hello first"));
        match body.ok_or_else(|| Error::other("this agent does not know that request; upgrade the chart"))? {
            request::Body::Describe(versions) => {
                let versions = tenancy::agree(Some(versions))?;
                self.reply_later(id, async move {
                    Ok((event::Body::Welcome(tenancy::describe(&agent, versions).await), None))
                });
            }
            request::Body::Hello(hello) => {
                let welcome = self.move_in(hello, fd).await?;
                self.reply(id, event::Body::Welcome(welcome));
            }
            request::Body::Missing(_) => self.reply_later(id, async move {
                Ok((event::Body::Missing(coordinator::missing(&agent).await), None))
            }),
            request::Body::Status(_) => self.reply_later(id, async move {
                Ok((event::Body::Status(status::of_group(&agent).await), None))
            }),
            request::Body::Join(_) => self.join(rank?, id),
            request::Body::Leave(_) => {
                self.leave(rank?);
                self.reply(id, event::Body::Done(v1::Nothing {}));
            }
            request::Body::Dial(dial) => drop(self.pending.spawn(peers::dial(agent, rank?, dial))),
            request::Body::Fail(v1::Failure { epoch, cause }) => {
                rank?;
                tokio::spawn(failure::propose(agent, Epoch(epoch), cause.unwrap_or_default().into()));
            }
            request::Body::NewRegion(request) => self.reply_later(id, regions::grant(agent, rank?, request)),
            request::Body::DropRegion(bytes) => regions::give_back(&agent, rank?, bytes),
            request::Body::Post(post) => {
                rank.map(|rank| agent.write(|state| rendezvous::post(state, rank, post, fd)))?
            }
            request::Body::Fetch(dial) => {
                let socket = peers::dial_table(agent, rank?, dial);
                self.reply_later(id, async move { Ok((event::Body::Done(v1::Nothing {}), socket.await)) });
            }
            request::Body::Cleanup(cleanup) => {
                let cleanup = v1::Cleanup { rank: rank?.0, ..cleanup };
                agent.write(|state| rendezvous::clean_here(state, &cleanup));
                let elsewhere = rendezvous::clean_elsewhere(agent, cleanup);
                self.reply_later(id, elsewhere.map(|()| Ok((event::Body::Done(v1::Nothing {}), None))));
            }
            request::Body::GpuOf(peer) => {
                self.reply_later(id, async move {
                    Ok((event::Body::Gpu(status::gpu_of(&agent, Rank(peer)).await.unwrap_or_default()), None))
                });
            }
            request::Body::Trimmed(_) => regions::trimmed(&agent, rank?),
            request::Body::Fact(fact) => self.note(rank?, fact),
        }
        Ok(())
    }
}
