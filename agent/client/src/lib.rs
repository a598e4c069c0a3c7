//! Variable-split all-to-all for ranks that Crossdock has placed, in a pod or under `crossdock run`.
//!
//! ```
//! fn rank() -> crossdock::Result<()> {
//!     let comm = crossdock::init()?;
//!     // Rank r sends r + 1 numbers to every rank.
//!     let splits = vec![comm.rank() + 1; comm.size()];
//!     let input = vec![comm.rank() as i32; splits.iter().sum()];
//!     let (output, received) = comm.all_to_all(&input[..], Some(&splits))?;
//!     assert_eq!(received[0], 1);
//!     assert_eq!(output.as_slice::<i32>()?[0], 0);
//!     Ok(())
//! }
//! // With no agent, `init` fails at once and says how to get one.
//! if let Err(error) = rank() {
//!     assert!(error.to_string().contains("crossdock run"));
//! }
//! ```
#![warn(missing_docs)]

mod all_to_all;
mod array;
mod collectives;
mod communicator;
mod environment;
mod init;
mod rendezvous;
mod session;
mod subgroup;
mod uplink;

pub use all_to_all::AllToAll;
pub use array::{Array, Element, View, ViewMut};
pub use collectives::{InPlace, Out};
pub use communicator::{Communicator, Placement};
pub use crossdock_core::{DType, Epoch, Error, ErrorKind, Op, Rank, Reduction, Result, Transport};
pub use crossdock_engine::{Device, Limits};
pub use init::{Init, Pod, init};
pub use rendezvous::{CancelToken, Key, Receive, Value};
