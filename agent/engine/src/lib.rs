//! The collectives and their transports, over sockets and memory that the agent handed the rank.
//!
//! A module uses only those in the rows below its own, so a call can be followed to the wire by reading downward.
//!
//! | Modules | Job |
//! |---|---|
//! | `sim` | Tests only: whole groups over a simulated transport and a scripted device |
//! | `plans` | Calls that stay on the GPU: making a plan, its proxy and its watcher |
//! | `experts` | Dispatch and combine on the host |
//! | `channel`, `collectives` | A call's turn, deadline and record; each collective, and which way it takes |
//! | `moves` | Blocks on their way: pair by pair, by a schedule, or through NCCL |
//! | `agree` | One verdict for all ranks |
//! | `call` | What a call may use, and what it holds |
//! | `leg` | What passes between two ranks in one exchange |
//! | `group` | Who is in a communicator, and where |
//! | `engine` | What a rank's communicators share |
//! | `values` | Keyed values, which keep no order with the collectives |
//! | `pipe` | One block through a link |
//! | `device`, `executor` | The GPU behind a trait; advancing and stopping operations |
//! | `board`, `links`, `local_copy`, `nccl` | Calls queued on the GPU; one link for each peer, shared by all operations; copies within the rank; NCCL's watchdog |
//! | `transport` | Shared memory, TCP and RDMA behind a trait |
//! | `membership`, `memory` | The epoch; the pools |
//! | `loans`, `rdma` | Other allocators' GPU memory that peers may map; the NIC |
//! | `agent`, `bell`, `copy`, `fabric`, `fold`, `imports`, `launches`, `limits`, `load`, `pulse`, `record`, `site`, `socket` | Know nothing of the rest |

mod agent;
mod agree;
mod bell;
mod board;
mod call;
mod channel;
pub mod collectives;
mod copy;
mod device;
mod engine;
mod executor;
pub mod experts;
mod fabric;
mod fold;
mod group;
mod imports;
mod launches;
mod leg;
mod limits;
mod links;
mod load;
mod loans;
mod local_copy;
mod membership;
mod memory;
mod moves;
mod nccl;
mod pipe;
pub mod plans;
mod pulse;
mod rdma;
mod record;
#[cfg(test)]
mod sim;
mod site;
mod socket;
mod transport;
pub mod values;

pub use agent::Agent;
pub use call::Call;
pub use channel::{Channel, Reservation};
pub use engine::Engine;
pub use executor::{Pending, Stop};
pub use group::Group;
pub use imports::Mapped;
pub use limits::Limits;
pub use local_copy::PendingCopy;
pub use membership::Membership;
pub use memory::{Buffer, Device, Memory, Raw, time_left, when_gpu_is_full};
pub use record::Record;
pub use socket::Socket;
