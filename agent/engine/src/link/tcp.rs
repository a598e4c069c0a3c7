//! A link over a TCP socket that the agents connected and authenticated. A frame is eight little-endian
//! words, the first being its payload's length.
#![allow(unsafe_code)]

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use crossdock_core::Result;
use crossdock_core::frame::Words;
use crossdock_memory::Span;
use crossdock_memory::fork::Private;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};

use super::{Frame, inline_limit, malformed};
use crate::copy::Copier;

const FRAME: usize = 64;
/// Read with a frame in the hope that it is the whole payload, which saves a system call.
const READ_AHEAD: usize = 16 << 10;
/// The most for one system call, so that the other direction and the other peers get their turn.
const BURST: usize = 2 << 20;
/// The most that waits in the socket without having been sent. More would only leave the cache before its
/// turn. Unlike a small send buffer, this does not limit what is in flight on a long link.
const BACKLOG: libc::c_int = 64 << 10;

pub(crate) struct TcpLink {
    pub(super) socket: Private,
    pub(super) closed: bool,
    inline: usize,
    /// What was posted but did not fit in the socket.
    unsent: Vec<u8>,
    /// Two buffers in turn, so that a header's payload outlives the answer that follows it.
    inbox: [Vec<u8>; 2],
    current: usize,
    /// The bytes at the start of the current buffer that have been consumed.
    consumed: usize,
    wants_read: bool,
    wants_write: bool,
}

impl TcpLink {
    pub fn new(socket: Private, size: usize) -> Self {
        let (fd, value) = (socket.as_fd().as_raw_fd(), std::ptr::from_ref(&BACKLOG).cast());
        // SAFETY: the option takes an int. Only speed depends on it.
        unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, value, 4) };
        Self {
            socket,
            closed: false,
            inline: inline_limit(false, size),
            unsent: Vec::new(),
            inbox: [Vec::new(), Vec::new()],
            current: 0,
            consumed: 0,
            wants_read: false,
            wants_write: false,
        }
    }

    pub(super) fn interest(&self) -> PollFlags {
        let flag = |wanted, flag| if wanted { flag } else { PollFlags::empty() };
        flag(self.wants_read, PollFlags::IN) | flag(self.wants_write, PollFlags::OUT)
    }

    fn send(&mut self, parts: &[IoSlice<'_>]) -> usize {
        let result =
            net::sendmsg(&self.socket, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL);
        self.closed |= result.is_err_and(|error| error != Errno::AGAIN && error != Errno::INTR);
        self.wants_write = result != Ok(parts.iter().map(|part| part.len()).sum());
        result.unwrap_or(0)
    }

    /// # Safety
    /// `into` is writable and not empty.
    unsafe fn recv(&mut self, into: Span) -> usize {
        // SAFETY: the caller vouches for the span.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(into.pointer().cast::<MaybeUninit<u8>>(), into.len) };
        let result = net::recv(&self.socket, bytes, RecvFlags::empty()).map(|(_, len)| len);
        self.closed |= !matches!(result, Ok(1..) | Err(Errno::AGAIN | Errno::INTR));
        self.wants_read = result.unwrap_or(0) == 0;
        result.unwrap_or(0)
    }

    pub(super) unsafe fn post(&mut self, words: &Words, payload: Span, _: &mut Copier) -> Result<()> {
        let frame: [u64; 8] =
            std::array::from_fn(|i| if i == 0 { payload.len as u64 } else { words[i - 1] }.to_le());
        // SAFETY: the caller vouches for the payload.
        let parts = [bytemuck::bytes_of(&frame), unsafe {
            std::slice::from_raw_parts(payload.pointer(), payload.len)
        }];
        let mut sent = if self.unsent.is_empty() { self.send(&parts.map(IoSlice::new)) } else { 0 };
        for part in parts {
            self.unsent.extend(&part[sent.min(part.len())..]);
            sent = sent.saturating_sub(part.len());
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> bool {
        if !self.unsent.is_empty() {
            let mut unsent = std::mem::take(&mut self.unsent);
            unsent.drain(..self.send(&[IoSlice::new(&unsent)]));
            self.unsent = unsent;
        }
        self.unsent.is_empty()
    }

    pub(super) fn receive(&mut self) -> Result<Option<Frame>> {
        if self.consumed > 0 {
            let [first, second] = &mut self.inbox;
            let (old, new) = if self.current == 0 { (first, second) } else { (second, first) };
            new.clear();
            new.extend(&old[self.consumed..]);
            (self.current, self.consumed) = (1 - self.current, 0);
        }
        loop {
            let inbox = &mut self.inbox[self.current];
            let frame = inbox
                .first_chunk::<FRAME>()
                .map(|bytes| bytemuck::pod_read_unaligned::<[u64; 8]>(bytes).map(u64::from_le));
            let wanted = match frame {
                None => FRAME + READ_AHEAD.min(self.inline),
                Some([len, ..]) if len > self.inline as u64 => {
                    return Err(malformed("a frame over the inline limit"));
                }
                Some([len, words @ ..]) if inbox.len() >= FRAME + len as usize => {
                    self.consumed = FRAME + len as usize;
                    self.wants_read = false;
                    return Ok(Some(Frame { words, payload: Span::of(&inbox[FRAME..self.consumed]) }));
                }
                Some([len, ..]) => FRAME + len as usize,
            };
            let have = inbox.len();
            inbox.reserve(wanted - have);
            let room = Span {
                address: inbox.as_mut_ptr().expose_provenance() + have,
                len: wanted - have,
                ..Span::EMPTY
            };
            // SAFETY: the room was just reserved, and the length grows by what the kernel wrote there.
            unsafe {
                match self.recv(room) {
                    0 => return Ok(None),
                    len => self.inbox[self.current].set_len(have + len),
                }
            }
        }
    }

    pub(super) unsafe fn write(&mut self, bytes: Span, _: &mut Copier) -> Result<usize> {
        // SAFETY: the caller vouches for the bytes.
        let bytes = unsafe { std::slice::from_raw_parts(bytes.pointer(), bytes.len.min(BURST)) };
        Ok(if self.flush() { self.send(&[IoSlice::new(bytes)]) } else { 0 })
    }

    pub(super) unsafe fn read(&mut self, bytes: Span, copier: &mut Copier) -> Result<usize> {
        let ahead = Span::of(&self.inbox[self.current][self.consumed..]).part(0, bytes.len);
        self.consumed += ahead.len;
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            if ahead.len == 0 {
                return Ok(self.recv(bytes.part(0, BURST)));
            }
            copier.copy(bytes, ahead)?;
        }
        Ok(ahead.len)
    }
}
