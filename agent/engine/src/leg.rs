//! What passes between this rank and one member in one exchange.

use crossdock_core::frame::{Answer, Header, flag};
use crossdock_core::route::Path;
use crossdock_core::{Rank, Transport};
use crossdock_memory::Span;

use crate::group::Group;

/// How far a leg is in the round that is under way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Fresh,
    Posted,
    Heard,
    Done,
}

pub(crate) struct Leg {
    pub member: usize,
    pub rank: Rank,
    pub near: bool,
    pub is_own: bool,
    pub stage: Stage,
    pub send: Span,
    pub receive: Span,
    pub outgoing: Path,
    pub incoming: Path,
    /// What carried the outgoing and the incoming block.
    pub carried: [Transport; 2],
    /// The member's header. Until that has come, its rows are those that go to the member.
    pub header: Header,
    /// The bytes that came with the header, which wait in the link.
    pub inline: usize,
    pub answer: Answer,
    /// What came with the answer.
    pub enclosed: Vec<u8>,
    /// What came with the latest signal.
    pub word: u64,
}

impl Leg {
    #[inline]
    pub fn new(group: &Group, member: usize, send: Span) -> Self {
        Self {
            member,
            rank: group.members[member],
            near: group.is_near(member),
            is_own: member == group.me,
            stage: Stage::Fresh,
            send,
            receive: Span::EMPTY,
            outgoing: Path::Nothing,
            incoming: Path::Nothing,
            carried: [group.plain_transport(member); 2],
            header: Header::default(),
            inline: 0,
            answer: Answer::default(),
            enclosed: Vec::new(),
            word: 0,
        }
    }

    /// Whether the outgoing block would be streamed from host memory to host memory on this node.
    pub fn streams_on_node(&self) -> bool {
        let on_host = self.send.kind.gpu().is_none() && !self.header.has(flag::OUT_DEVICE);
        self.near && self.outgoing == Path::Stream && on_host
    }
}
