//! Pools over real memfds, against simple models.
#![allow(unsafe_code)]

mod debug;
mod limits;
mod model;
mod observers;
mod reuse;
mod support;
