//! The one error type that reaches users.

use crate::Rank;

/// What went wrong, and so what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A rank's arguments are invalid, or ranks disagree. The communicator is still usable.
    Mismatch,
    /// A pool's limit would be passed. The communicator is still usable.
    OutOfMemory,
    /// A needed rank or its agent died or left. Rejoin.
    PeerLost,
    /// Ranks did not arrive in time. Rejoin.
    Timeout,
    /// A rank called `abort`, or the group was deleted. Rejoin.
    Aborted,
    /// A receive was cancelled. The communicator is still usable.
    Cancelled,
    /// Anything else: no agent, a setting that cannot be met, a driver's failure.
    Other,
}

impl ErrorKind {
    /// Every kind. The positions are part of the wire and shared-memory formats.
    pub const ALL: [Self; 7] = [
        Self::Mismatch,
        Self::OutOfMemory,
        Self::PeerLost,
        Self::Timeout,
        Self::Aborted,
        Self::Cancelled,
        Self::Other,
    ];

    /// The kind at this position of [`Self::ALL`]; one from a newer release reads as `Other`.
    pub fn from_code(code: usize) -> Self {
        Self::ALL.get(code).copied().unwrap_or(Self::Other)
    }

    /// The metric label.
    pub fn label(self) -> &'static str {
        match self {
            Self::Mismatch => "mismatch",
            Self::OutOfMemory => "out_of_memory",
            Self::PeerLost => "peer_lost",
            Self::Timeout => "timeout",
            Self::Aborted => "aborted",
            Self::Cancelled => "cancelled",
            Self::Other => "other",
        }
    }
}

/// What happened, who did it and what to do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// Decides whether the communicator is still usable.
    pub kind: ErrorKind,
    /// The ranks at fault, sorted, and numbered as in the whole group.
    pub ranks: Vec<Rank>,
    /// The cause, in words.
    pub message: String,
}

/// A result whose error is Crossdock's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error that blames `ranks`.
    pub fn new(kind: ErrorKind, ranks: impl IntoIterator<Item = Rank>, message: impl Into<String>) -> Self {
        let mut ranks: Vec<Rank> = ranks.into_iter().collect();
        ranks.sort_unstable();
        ranks.dedup();
        Self { kind, ranks, message: message.into() }
    }

    /// An error of kind [`ErrorKind::Other`] that blames no rank.
    pub fn other(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Other, [], message)
    }

    /// A bad argument, before it is known whose.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Mismatch, [], message)
    }

    /// Puts `context` in front of the message.
    pub fn context(mut self, context: impl std::fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Blames `rank`, unless someone is blamed already.
    pub fn or_blame(mut self, rank: Rank) -> Self {
        if self.ranks.is_empty() {
            self.ranks.push(rank);
        }
        self
    }
}
