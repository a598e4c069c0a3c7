//! The collectives and their transports. The engine runs on the caller's thread, over sockets and memory
//! that the agent handed it.

mod channel;
mod copy;
mod exchange;
mod imports;
mod link;
mod membership;
mod memory;
mod wait;

pub use channel::{Call, Channel, Limits, Stop};
pub use exchange::{Exchange, Received, Sends};
pub use membership::{Agent, Membership};
pub use memory::{Buffer, Device, Memory, Raw};
