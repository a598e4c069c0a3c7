//! The CUDA driver, loaded at run time so that one build serves machines with and without a GPU.
//! Everything runs in each GPU's primary context, which is the one that PyTorch uses.
#![allow(unsafe_code)]

pub mod board;
mod driver;
mod gpu;
mod graph;
mod kernels;
pub mod nccl;
mod pin;
mod pointer;
mod regions;
mod segment;
mod stream;
mod table;
mod trace;

pub use gpu::Gpu;
pub use graph::Graph;
pub use kernels::{Kernel, Module, Piece};
pub use pin::{Pinned, Pinning};
pub use pointer::classify;
pub use regions::{DeviceSource, Imported, Plain};
pub use segment::Segment;
pub use stream::{Event, PER_THREAD, SideStream, Stream, StreamFence};
pub use trace::Range;

#[doc(hidden)]
pub use libloading;
