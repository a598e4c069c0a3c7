//! Moves blocks that the ranks have agreed on.

pub(crate) mod checksum;
mod fetch;
mod lend;
pub(crate) mod nccl;
pub(crate) mod pairs;
pub(crate) mod rounds;
mod same_gpu;
pub(crate) mod steps;
mod streams;
mod trays;

pub(crate) use same_gpu::can_relay;
