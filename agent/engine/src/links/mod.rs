//! A rank's links: one to each peer, opened on first use and shared by all of its communicators.

mod bulk;
mod link;
mod parting;

use std::cell::{Cell, RefCell, RefMut};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crossdock_core::{Error, Rank, Result};
use crossdock_memory::fork::Private;
pub(crate) use link::{BULLETIN, FIRST_FREE_TAG, LETTER, Link};
pub(crate) use parting::Parting;
use rustix::event::PollFlags;
use rustix::net::{Shutdown, shutdown};

pub(crate) use self::bulk::Moved;
use crate::pulse::{Progress, Pulse};
use crate::transport::{Dialer, SLOTS};

/// What [`Table::places`] says of a peer that has no link yet. From `OPEN` up it is that plus the link's index.
const UNASKED: u16 = 0;
const ASKED: u16 = 1;
const ASKED_ALONE: u16 = 2;
const OPEN: u16 = 3;

struct Table {
    dialer: Box<dyn Dialer>,
    places: Vec<u16>,
    open: Vec<Link>,
}

/// Used only under the pulse's lock.
pub(crate) struct Links {
    pub pulse: Pulse,
    table: RefCell<Table>,
    halted: Cell<bool>,
    /// How many payloads have been put in slots.
    slotted: Cell<usize>,
}

/// A payload that was put in a slot.
#[derive(Clone, Copy)]
pub(crate) struct Slotted(usize);

/// A borrowed link. Give it back before pausing.
pub(crate) struct Lent<'a>(RefMut<'a, Link>, &'a Pulse);

impl Deref for Lent<'_> {
    type Target = Link;

    #[inline]
    fn deref(&self) -> &Link {
        &self.0
    }
}

impl DerefMut for Lent<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Link {
        &mut self.0
    }
}

impl Drop for Lent<'_> {
    #[inline]
    fn drop(&mut self) {
        report(&mut self.0, self.1);
    }
}

#[inline]
fn report(link: &mut Link, pulse: &Pulse) {
    if std::mem::take(&mut link.moved) {
        pulse.note(Progress::Moved);
        pulse.news.set(pulse.news.get() | std::mem::take(&mut link.news));
    } else if link.bulk.is_busy() {
        pulse.note(Progress::Busy);
    }
}

/// A socket that a sleeper waits on.
pub(crate) type Watched = (Rank, Arc<Private>, PollFlags);

impl Table {
    #[cold]
    fn connect(&mut self, peer: Rank, asking: u16) -> Result<()> {
        if let Some(wire) = self.dialer.open(peer)? {
            self.places[peer.index()] = OPEN + self.open.len() as u16;
            self.open.push(Link::new(peer, wire));
        } else if self.places[peer.index()] < asking {
            self.places[peer.index()] = asking;
            self.dialer.ask(peer, asking == ASKED_ALONE);
        }
        Ok(())
    }
}

impl Links {
    pub fn new(size: usize, dialer: Box<dyn Dialer>) -> Self {
        let table = Table { dialer, places: vec![UNASKED; size], open: Vec::new() };
        Self {
            pulse: Pulse::new(),
            table: RefCell::new(table),
            halted: Cell::new(false),
            slotted: Cell::new(0),
        }
    }

    /// The link to a peer that will want it too. `None` until it is open, and once the links are halted.
    #[inline(always)]
    pub fn to(&self, peer: Rank) -> Result<Option<Lent<'_>>> {
        self.lend(peer, ASKED)
    }

    /// The same, where the peer may be in no call.
    pub fn reaching(&self, peer: Rank) -> Result<Option<Lent<'_>>> {
        self.lend(peer, ASKED_ALONE)
    }

    /// The link, if either rank has asked for it.
    #[inline]
    pub fn opened(&self, peer: Rank) -> Result<Option<Lent<'_>>> {
        self.lend(peer, UNASKED)
    }

    /// The link to a peer that has been heard from.
    #[inline(always)]
    pub fn known(&self, peer: Rank) -> Result<Lent<'_>> {
        self.lend(peer, UNASKED)?.ok_or_else(|| Error::other("another call has failed"))
    }

    #[inline(always)]
    fn lend(&self, peer: Rank, asking: u16) -> Result<Option<Lent<'_>>> {
        if self.halted.get() {
            return Ok(None);
        }
        let mut table = self.table.borrow_mut();
        if table.places[peer.index()] < OPEN {
            table.connect(peer, asking)?;
        }
        let Some(index) = table.places[peer.index()].checked_sub(OPEN) else { return Ok(None) };
        Ok(Some(Lent(RefMut::map(table, |table| &mut table.open[index as usize]), &self.pulse)))
    }

    /// Looks at a link without opening it, even once they are halted.
    pub fn inspect<T>(&self, peer: Rank, look: impl FnOnce(&mut Link) -> T) -> Option<T> {
        let table = &mut *self.table.borrow_mut();
        table.open.get_mut(table.places[peer.index()].checked_sub(OPEN)? as usize).map(look)
    }

    pub fn for_each(&self, visit: impl FnMut(&mut Link)) {
        self.table.borrow_mut().open.iter_mut().for_each(visit);
    }

    /// Copies `payload` to where all peers on the node can read it, unless they are still reading what is there.
    #[inline]
    #[allow(unsafe_code)]
    pub fn put_in_slot(&self, payload: &[u8]) -> Option<Slotted> {
        let (number, table) = (self.slotted.get() + 1, &mut *self.table.borrow_mut());
        // A slot that one slow peer holds is passed over.
        self.slotted.set(number);
        let mut room = None;
        for near in table.open.iter_mut().filter_map(|link| link.wire.sharing()) {
            if near.pins(number % SLOTS) {
                return None;
            }
            room.get_or_insert_with(|| near.slot(number % SLOTS));
        }
        let room = room?.get(0, payload.len())?;
        // SAFETY: the links keep it mapped, and no peer reads it now.
        unsafe { room.pointer().copy_from_nonoverlapping(payload.as_ptr(), room.len) };
        Some(Slotted(number))
    }

    /// Its slot, unless a later payload may have taken that.
    #[inline]
    pub fn slot_of(&self, Slotted(number): Slotted) -> Option<usize> {
        (number == self.slotted.get()).then_some(number % SLOTS)
    }

    /// Takes the links that peers have opened, and moves what can move on every link, for whomever it is. `ready`
    /// are the peers whose sockets were found so.
    pub fn tend(&self, ready: &[Rank]) -> Result<()> {
        if self.halted.get() {
            return Ok(());
        }
        let table = &mut *self.table.borrow_mut();
        for peer in table.dialer.arrived() {
            table.connect(peer, UNASKED)?;
        }
        for link in &mut table.open {
            let is_ready = ready.binary_search(&link.peer).is_ok();
            if is_ready {
                link.wire.on_ready().map_err(|error| error.or_blame(link.peer))?;
                self.pulse.news.set(true);
            }
            if is_ready || link.wire.hides_input() || link.bulk.has_input() {
                link.pump()?;
            }
            link.flush();
            report(link, &self.pulse);
        }
        Ok(())
    }

    /// The sockets that could bring news, sorted by peer.
    pub fn sockets(&self) -> Vec<Watched> {
        let table = self.table.borrow();
        let live = table.open.iter().filter(|link| !self.halted.get() && !link.wire.is_closed());
        let watched =
            |link: &Link| link.wire.socket().map(|(socket, flags)| (link.peer, socket.clone(), flags));
        let mut sockets: Vec<_> = live.filter_map(watched).collect();
        sockets.sort_unstable_by_key(|(peer, ..)| *peer);
        sockets
    }

    /// Stops all traffic for good, so that the memory which operations have lent the links is theirs again. The links
    /// stay open, or peers would take their closing for the cause.
    pub fn halt(&self) {
        if !self.halted.replace(true) {
            self.for_each(|link| link.wire.fence());
        }
    }

    /// No operation may be under way: a peer takes this to mean that nothing here still writes its memory.
    pub fn close(&self, in_order: bool) -> Parting {
        self.halted.set(true);
        let links = std::mem::take(&mut self.table.borrow_mut().open);
        let sockets =
            links.iter().filter_map(|link| Some((link.wire.label(), link.wire.socket()?.0.clone())));
        let sockets: Vec<_> = sockets.collect();
        // Queue pairs and mailboxes go first.
        drop(links);
        sockets.iter().for_each(|(_, socket)| _ = shutdown(&**socket, Shutdown::Write));
        Parting::new(sockets.into_iter().filter(|_| in_order))
    }
}
