//! Crossdock's vocabulary and protocol machines. Nothing here does I/O or reads a clock.
#![forbid(unsafe_code)]

mod error;
mod ids;
pub mod spec;
pub mod units;

pub use error::{Error, ErrorKind, Result};
pub use ids::{CommId, Epoch, NumaNode, Rank, Ranks};
