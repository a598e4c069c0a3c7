//! Seeded fuzzing of what a link parses, over real sockets.

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use crossdock_core::frame::{Place, Words};
use crossdock_core::spec::GroupSpec;
use crossdock_core::{Epoch, Error, Rank};
use crossdock_memory::Span;
use crossdock_memory::fork::Private;
use crossdock_memory::sealed_memfd;
use crossdock_proto::packet;
use proptest::prelude::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use super::shm::{DEVICE_REGION, FORGET, HOST_REGION, Layout, MAILBOX, SLOTS, Shm, WAKE};
use super::tcp::{FRAME_LIMIT, Tcp};
use super::{Frame, Sharing, Transport};
use crate::agent::Agent;
use crate::membership::Membership;

const PEER: Rank = Rank(0);
const SIZE: usize = 2;
const PAGE: usize = 4096;

struct Deaf;

impl Agent for Deaf {
    fn watch(&self, _: Epoch, _: Rank) {}
    fn connect(&self, _: Epoch, _: Rank) {}
    fn charge(&self, _: i64) {}
    fn report(&self, _: Epoch, _: &Error) {}
    fn note(&self, _: &str, _: &str, _: &str) {}
}

fn socket_pair() -> (OwnedFd, OwnedFd) {
    socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
        .unwrap()
}

fn membership() -> Arc<Membership> {
    Membership::new(Epoch(1), Rank(1), GroupSpec::new(1, SIZE as u32), [0; SIZE], Arc::new(Deaf))
}

fn shm(socket: OwnedFd) -> Shm {
    Shm::new(Arc::new(Private::new(socket)), PEER, &membership(), &mut None).unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Descriptor {
    None,
    Sealed(usize),
    /// It could shrink under a mapping.
    File,
}

impl Descriptor {
    fn open(self) -> Option<OwnedFd> {
        match self {
            Self::None => None,
            Self::Sealed(len) => Some(sealed_memfd("fuzz", len).unwrap()),
            Self::File => {
                let file = tempfile::tempfile().unwrap();
                file.set_len(Layout::new(SIZE).half() as u64).unwrap();
                Some(file.into())
            }
        }
    }

    fn holds(self, len: u64) -> bool {
        matches!(self, Self::Sealed(size) if (1..=size as u64).contains(&len))
    }
}

/// Its words, the bytes of them that are sent, and what comes with it. Most are nearly right.
fn notice() -> impl Strategy<Value = ([u64; 4], usize, Descriptor)> {
    let kind = prop_oneof![9 => WAKE..=FORGET, 1 => any::<u64>()];
    let len = prop_oneof![Just(PAGE as u64), 0..2 * PAGE as u64, any::<u64>()];
    let descriptor = prop::sample::select(vec![
        Descriptor::None,
        Descriptor::Sealed(PAGE),
        Descriptor::Sealed(Layout::new(SIZE).half()),
        Descriptor::File,
    ]);
    (kind, 0..3u64, len, prop_oneof![9 => Just(24), 1 => 1..=32usize], descriptor)
        .prop_map(|(kind, id, len, bytes, descriptor)| ([kind, id, len, 0], bytes, descriptor))
}

/// A frame's words, and the payload length that it claims.
fn frame() -> impl Strategy<Value = (Words, u64)> {
    let limit = FRAME_LIMIT as u64;
    (
        any::<Words>(),
        prop_oneof![6 => 0..100u64, 6 => 0..3000u64, 2 => limit - 1..limit + 2, 1 => any::<u64>()],
    )
}

fn await_bytes(link: &Tcp) {
    let patience = Timespec { tv_sec: 30, tv_nsec: 0 };
    assert_eq!(poll(&mut [PollFd::new(&**link.socket().unwrap().0, PollFlags::IN)], Some(&patience)), Ok(1));
}

/// Takes the frames that have come. False once the link has refused one.
fn take_frames(link: &mut dyn Transport, most: usize, into: &mut Vec<(Words, Vec<u8>)>) -> bool {
    for _ in 0..most {
        let mut frame = None;
        let outcome = link.peek(&mut frame);
        let Some(Frame { words, payload }) = frame else { return outcome.is_ok() };
        // SAFETY: a payload stays valid until its frame is popped.
        into.push((words, unsafe { std::slice::from_raw_parts(payload.pointer(), payload.len) }.to_vec()));
        link.pop();
    }
    true
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn only_sound_notices_are_accepted_and_only_sound_regions_mapped(
        notices in prop::collection::vec(notice(), 1..24),
        (offset, wanted) in (prop_oneof![4 => 0..PAGE as u64, 1 => any::<u64>()], 0..PAGE),
    ) {
        let (ours, theirs) = socket_pair();
        let mut link = shm(ours);
        let (mut has_mailbox, mut offered) = (false, [None; 3]);
        for (words, bytes, descriptor) in notices {
            let fd = descriptor.open();
            packet::send(&theirs, &bytemuck::bytes_of(&words)[..bytes], fd.as_ref().map(AsFd::as_fd)).unwrap();
            let [kind, id, len, _] = words;
            let sound = bytes == 24 && match kind {
                WAKE | FORGET => fd.is_none(),
                MAILBOX => !has_mailbox && id == 0 && descriptor.holds(Layout::new(SIZE).half() as u64),
                HOST_REGION | DEVICE_REGION => fd.is_some(),
                _ => false,
            };
            prop_assert_eq!(link.on_ready().is_ok(), sound);
            match kind {
                MAILBOX if sound => has_mailbox = true,
                HOST_REGION | DEVICE_REGION if sound => _ = offered[id as usize].get_or_insert((descriptor, len)),
                FORGET if sound => offered[id as usize] = None,
                _ => {}
            }
        }
        for (region, offer) in (0..).zip(offered) {
            let reached = link.reach(Place { region, offset }, wanted, None);
            let expected = match offer {
                None => Ok(None),
                Some((descriptor, len)) if descriptor.holds(len) && offset.saturating_add(wanted as u64) <= len => Ok(Some(wanted)),
                Some(_) => Err(()),
            };
            prop_assert_eq!(reached.map(|found| found.map(|(span, _)| span.len)).map_err(drop), expected);
        }
        drop(theirs);
        prop_assert!(link.on_ready().is_ok() && link.is_closed());
    }

    #[test]
    fn a_mailbox_refuses_what_it_has_no_room_for_and_loses_nothing(
        turns in prop::collection::vec((0..2usize, 0..400usize, prop_oneof![0..70usize, 0..=16usize << 10], 0..400usize), 1..12),
    ) {
        let (mut ends, mut sent, mut received) = (<[_; 2]>::from(socket_pair()).map(shm), [vec![], vec![]], [vec![], vec![]]);
        for (side, posts, len, takes) in turns.into_iter().chain([(0, 0, 0, usize::MAX), (1, 0, 0, usize::MAX)]) {
            prop_assert!(ends[side].on_ready().is_ok());
            for number in (sent[side].len()..).take(posts) {
                let (words, payload) = ([number as u64; 7], vec![number as u8; len]);
                // SAFETY: it is a slice within the limit.
                if !unsafe { ends[side].post(&words, Span::of(&payload)) } {
                    prop_assert!(received[side].len() < sent[side].len());
                    break;
                }
                sent[side].push((words, payload));
            }
            prop_assert!(take_frames(&mut ends[1 - side], takes, &mut received[side]));
        }
        prop_assert!(received == sent);
    }

    #[test]
    fn a_slot_is_pinned_exactly_until_its_frame_is_popped(
        turns in prop::collection::vec((0..=SLOTS, 1..=16usize << 10, 0..3usize), 1..600),
    ) {
        let ([mut ours, mut theirs], mut sent, mut received) = (<[_; 2]>::from(socket_pair()).map(shm), vec![], vec![]);
        let mut latest = [None; SLOTS];
        prop_assert!(ours.on_ready().is_ok());
        for (slot, len, takes) in turns {
            let (words, payload) = ([sent.len() as u64; 7], vec![sent.len() as u8; len]);
            // SAFETY: the payload is a slice within the limit, and a slot has room for it.
            let is_posted = unsafe {
                if slot == SLOTS {
                    ours.post(&words, Span::of(&payload))
                } else {
                    prop_assert_eq!(ours.pins(slot), latest[slot].is_some_and(|frame| frame >= received.len()));
                    !ours.pins(slot) && {
                        ours.slot(slot).pointer().copy_from_nonoverlapping(payload.as_ptr(), len);
                        ours.post_slot(&words, slot, len) && latest[slot].replace(sent.len()) != Some(sent.len())
                    }
                }
            };
            sent.extend(is_posted.then_some((words, payload)));
            prop_assert!(take_frames(&mut theirs, takes, &mut received));
        }
        prop_assert!(take_frames(&mut theirs, usize::MAX, &mut received) && received == sent);
    }

    #[test]
    fn whole_frames_arrive_however_they_are_cut_and_an_oversized_one_is_refused(
        frames in prop::collection::vec(frame(), 1..8),
        pieces in prop::collection::vec(prop_oneof![1..80usize, 1..5000usize], 0..12),
        missing in prop_oneof![Just(0usize), 1..64usize],
    ) {
        let limit = FRAME_LIMIT as u64;
        let (mut wire, mut sent) = (Vec::new(), Vec::new());
        for (words, len) in frames {
            wire.extend([len].iter().chain(&words).flat_map(|word| word.to_le_bytes()));
            let payload = (len <= limit).then(|| (0..len).map(|at| (at % 251) as u8 ^ words[0] as u8).collect::<Vec<_>>());
            wire.extend(payload.iter().flatten());
            sent.push((words, payload));
        }
        // The peer dies in the middle of its last frame.
        wire.truncate(wire.len() - missing);
        sent.truncate(sent.len() - usize::from(missing > 0));
        let expected: Vec<_> = sent.iter().cloned().map_while(|(words, payload)| Some((words, payload?))).collect();

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (ours, _) = listener.accept().unwrap();
        ours.set_nonblocking(true).and(theirs.set_nodelay(true)).unwrap();
        let (mut link, mut received) = (Tcp::new(crate::socket::Socket::plain(ours.into()), PEER, membership()), Vec::new());
        let mut rest = &wire[..];
        for piece in pieces {
            theirs.write_all(rest.split_off(..piece.min(rest.len())).unwrap()).unwrap();
            take_frames(&mut link, usize::MAX, &mut received);
        }
        let rest = rest.to_vec();
        std::thread::spawn(move || theirs.write_all(&rest).and(theirs.shutdown(Shutdown::Write)));
        while take_frames(&mut link, usize::MAX, &mut received) && !link.is_closed() {
            await_bytes(&link);
        }
        prop_assert_eq!(link.peek(&mut None).is_err(), expected.len() < sent.len());
        prop_assert_eq!(received, expected);
    }
}
