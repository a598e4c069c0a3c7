//! A link within a node. Frames go through a mailbox. The Unix socket beside it carries descriptors, wakes
//! a sleeping peer, and closes when the peer dies.

mod mailbox;
mod ordering;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use crossdock_core::frame::{Place, Words};
use crossdock_core::{Error, Rank, Result, Transport as Label};
use crossdock_cuda::Gpu;
use crossdock_memory::fork::Private;
use crossdock_memory::{Mapping, Region, Span, sealed_memfd};
use crossdock_proto::packet;
pub(super) use mailbox::Layout;
pub(crate) use mailbox::SLOTS;
use mailbox::{COMMON, FRAME_LIMIT, Mailbox};
use rustix::event::PollFlags;
use rustix::thread::sched_getcpu;

use super::{Frame, Reached, Sharing, Transport, malformed};
use crate::copy;
use crate::membership::Membership;

/// A notice is three words: one of these, a region's id or a half's offset, and a length.
pub(super) const WAKE: u64 = 0;
pub(super) const MAILBOX: u64 = 1;
pub(super) const HOST_REGION: u64 = 2;
pub(super) const DEVICE_REGION: u64 = 3;
pub(super) const FORGET: u64 = 4;
/// This follows a device region, whose memory only the last to unmap it frees.
const LIFELINE: u64 = 5;
/// Keeps a burst of notices well within the socket's buffer.
const FORGETS_AT_ONCE: usize = 32;

/// Room for this rank's common, and then its half of every mailbox. Only the halves that are used take memory.
pub(super) struct Arena {
    fd: OwnedFd,
    mapping: Arc<Mapping>,
    used: usize,
}

pub(super) struct Shm {
    socket: Arc<Private>,
    closed: bool,
    peer: Rank,
    membership: Arc<Membership>,
    layout: Layout,
    mailbox: Mailbox,
    arena: Arc<Mapping>,
    /// The peer's half and its common.
    _theirs: Option<[Mapping; 2]>,
    /// What counts towards the pod's limit: the half, and for the first link the common too.
    charged: i64,
    /// Something was published or made room for, and a sleeping peer has not been rung.
    unrung: bool,
    notices_read: u64,
    may_fetch: bool,
    offered: Vec<(u64, Weak<Region>)>,
}

fn failed(error: io::Error) -> Error {
    Error::other(format!("cannot share memory with a peer: {error}"))
}

impl Shm {
    pub fn new(
        socket: Arc<Private>,
        peer: Rank,
        membership: &Arc<Membership>,
        arena: &mut Option<Arena>,
    ) -> Result<Self> {
        let layout = Layout::new(membership.near_ranks());
        let arena = match arena {
            Some(arena) => arena,
            None => {
                let len = COMMON + layout.half() * membership.near_ranks();
                let fd = sealed_memfd("crossdock-mailbox", len).map_err(failed)?;
                arena.insert(Arena {
                    mapping: Arc::new(Mapping::new(&fd, len).map_err(failed)?),
                    fd,
                    used: COMMON,
                })
            }
        };
        let (offset, len) = (arena.used, layout.half());
        let ours = arena.mapping.span().get(offset, len).ok_or_else(|| malformed("a second link"))?;
        arena.used += len;
        let charged = if offset == COMMON { arena.used } else { len } as i64;
        membership.agent.charge(charged);
        let mut shm = Self {
            socket,
            closed: false,
            peer,
            membership: membership.clone(),
            layout,
            // SAFETY: no other link has this part of the arena, which `arena` keeps mapped.
            mailbox: unsafe { Mailbox::new(layout, ours) },
            arena: arena.mapping.clone(),
            charged,
            _theirs: None,
            unrung: false,
            notices_read: 0,
            may_fetch: true,
            offered: Vec::new(),
        };
        shm.notify([MAILBOX, offset as u64, len as u64], Some(arena.fd.as_fd())).map(|()| shm)
    }

    fn notify(&mut self, notice: [u64; 3], fd: Option<BorrowedFd<'_>>) -> Result<()> {
        match packet::send(&*self.socket, bytemuck::bytes_of(&notice), fd) {
            // The next wait finds the link closed and names the peer.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {}
            result => drop(result.map_err(failed)?),
        }
        self.mailbox.side().count_notice();
        Ok(())
    }

    /// Reads what is on the socket.
    #[cold]
    fn drain(&mut self) -> Result<()> {
        while !self.closed {
            let mut notice = [0u64; 3];
            let fd = match packet::receive(&*self.socket, bytemuck::bytes_of_mut(&mut notice)) {
                Ok((24, fd)) => fd,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // The peer closed with a wake-up unread. Its own notices may still be queued.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => continue,
                Err(error) => return Err(failed(error)),
                Ok((0, _)) => {
                    self.closed = true;
                    break;
                }
                Ok(_) => return Err(malformed("a cut notice")),
            };
            self.notices_read += u64::from(notice[0] != WAKE);
            let imports = &self.membership.imports;
            match (notice, fd) {
                ([WAKE, ..], None) => {}
                ([MAILBOX, offset, _], Some(fd)) if !self.mailbox.is_complete() => {
                    let half = Mapping::part_of(&fd, offset, self.layout.half()).map_err(failed)?;
                    let [half, common] =
                        self._theirs.insert([half, Mapping::new(fd, COMMON).map_err(failed)?]);
                    // SAFETY: `_theirs` keeps them mapped.
                    unsafe { self.mailbox.complete(half.span(), common.span()) };
                    self.unrung = true;
                }
                ([kind @ (HOST_REGION | DEVICE_REGION), id, len], Some(fd)) => {
                    imports.offer(self.peer, id, fd, len as usize, kind == DEVICE_REGION);
                }
                ([LIFELINE, id, _], Some(fd)) => imports.tie(self.peer, id, fd)?,
                ([FORGET, id, _], None) => imports.forget(self.peer, id),
                _ => return Err(malformed("an unknown notice")),
            }
        }
        Ok(())
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        self.membership.agent.charge(-self.charged);
    }
}

impl Transport for Shm {
    fn label(&self) -> Label {
        Label::Shm
    }

    fn frame_limit(&self) -> usize {
        FRAME_LIMIT
    }

    unsafe fn post(&mut self, words: &Words, payload: Span) -> bool {
        // SAFETY: the caller vouches for the payload.
        let posted = unsafe { self.mailbox.post(words, payload) };
        self.mailbox.side().show_cpu(sched_getcpu());
        // A refusal may only mean that the peer's half, with its count, has yet to be read off the socket.
        self.unrung |= posted || !self.mailbox.is_complete();
        posted
    }

    /// Wakes the peer if it sleeps.
    fn flush(&mut self) -> bool {
        if !std::mem::take(&mut self.unrung) {
            return true;
        }
        // A peer sends its half before it first sleeps. An error here comes again at the next look.
        let is_unknown = !self.mailbox.is_complete() && self.drain().is_err();
        if is_unknown || self.mailbox.side().must_ring() {
            // A full socket wakes the peer as well, and a closed one is noticed by the next wait.
            let _ = packet::send(&*self.socket, bytemuck::bytes_of(&[WAKE, 0, 0]), None);
        }
        true
    }

    fn peek(&mut self, frame: &mut Option<Frame>) -> Result<()> {
        if !self.mailbox.is_complete() {
            self.drain()?;
        }
        self.mailbox.peek(frame)
    }

    fn pop(&mut self) {
        self.mailbox.pop();
    }

    unsafe fn write(&mut self, bytes: Span) -> usize {
        let room = self.mailbox.writable().part(0, bytes.len);
        if room.len > 0 {
            // SAFETY: the caller vouches for the bytes, and the peer has read this part of the ring.
            unsafe { copy::host(room, bytes, false) };
            self.mailbox.side().count_written(room.len);
            self.unrung = true;
        }
        self.flush();
        room.len
    }

    unsafe fn read(&mut self, bytes: Span, around_cache: bool) -> usize {
        let unread = self.mailbox.readable().part(0, bytes.len);
        if unread.len > 0 {
            // SAFETY: the caller vouches for the bytes, and the peer has written this part of the ring.
            unsafe { copy::host(bytes, unread, around_cache) };
            self.mailbox.side().count_read(unread.len);
            self.unrung = true;
            self.flush();
        }
        unread.len
    }

    fn is_closed(&self) -> bool {
        self.closed
    }

    fn hides_input(&self) -> bool {
        self.mailbox.has_input()
    }

    fn socket(&self) -> Option<(&Arc<Private>, PollFlags)> {
        Some((&self.socket, PollFlags::IN))
    }

    fn on_ready(&mut self) -> Result<()> {
        self.drain()
    }

    fn set_asleep(&mut self, asleep: bool) {
        if asleep { self.mailbox.side().fall_asleep() } else { self.mailbox.side().wake_up() }
    }

    fn fence(&mut self) {
        self.mailbox.side().give_up();
    }

    fn sharing(&mut self) -> Option<&mut dyn Sharing> {
        Some(self)
    }
}

impl Sharing for Shm {
    /// Also tells the peer of regions that have ended.
    fn export(&mut self, region: &Arc<Region>) -> Result<()> {
        let ended = self.offered.extract_if(.., |(_, offered)| offered.strong_count() == 0);
        for (id, _) in ended.take(FORGETS_AT_ONCE).collect::<Vec<_>>() {
            self.notify([FORGET, id, 0], None)?;
        }
        if let Some(fd) = region.fd().filter(|_| self.offered.iter().all(|(id, _)| *id != region.id())) {
            let kind = if region.span().kind.gpu().is_some() { DEVICE_REGION } else { HOST_REGION };
            self.notify([kind, region.id(), region.span().len as u64], Some(fd))?;
            if kind == DEVICE_REGION {
                self.notify([LIFELINE, region.id(), 0], Some(region.lifeline().map_err(failed)?))?;
            }
            self.offered.push((region.id(), Arc::downgrade(region)));
        }
        Ok(())
    }

    fn reach(&mut self, place: Place, len: usize, gpu: Option<&'static Gpu>) -> Result<Option<Reached>> {
        // Only if the peer has sent a notice, so that a steady call makes no system call.
        if self.mailbox.side().notices() > self.notices_read {
            self.drain()?;
        }
        let reached = self.membership.imports.resolve(self.peer, place, len, gpu)?;
        Ok(reached.map(|(span, mapped)| (span, mapped as _)))
    }

    fn slot(&self, slot: usize) -> Span {
        self.arena.span().part(slot * FRAME_LIMIT, FRAME_LIMIT)
    }

    fn pins(&mut self, slot: usize) -> bool {
        self.mailbox.pins(slot)
    }

    fn post_slot(&mut self, words: &Words, slot: usize, len: usize) -> bool {
        let posted = self.mailbox.post_common(words, slot, len);
        self.mailbox.side().show_cpu(sched_getcpu());
        self.unrung |= posted;
        posted
    }

    fn peer_gave_up(&self) -> bool {
        self.mailbox.side().peer_gave_up()
    }

    fn may_fetch(&mut self) -> &mut bool {
        &mut self.may_fetch
    }

    fn shares_cpu(&self) -> bool {
        self.mailbox.side().peer_ran_on(sched_getcpu())
    }
}
