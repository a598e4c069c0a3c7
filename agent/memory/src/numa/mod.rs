//! Which NUMA nodes there are, and how pages get onto one.

mod place;
mod topology;

pub(crate) use place::place;
pub use place::{Placement, nodes_of};
pub use topology::Topology;
