//! `crossdock._native`. The Python half describes arrays and wraps results; this half makes the calls.
#![allow(unsafe_code)]

mod allocator;
mod arguments;
mod array;
mod call;
mod communicator;
mod dlpack;
mod experts;
mod keeper;
mod loan;
mod numpy_arrays;
mod pending;
mod plan;
mod recorded;
mod rendezvous;
mod request;
mod reservation;
mod shortcut;
mod snapshots;
mod tensors;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `crossdock` command. `program` is how to start it again.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>, program: Vec<OsString>) -> u8 {
    py.detach(|| crossdock_cli::main(arguments, &program))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    crossdock::when_gpu_is_full(allocator::empty_caches);
    module.add_class::<loan::Loan>()?;
    module.add_class::<pending::Pending>()?;
    module.add_class::<experts::Experts>()?;
    module.add_function(wrap_pyfunction!(experts::propose_placement, module)?)?;
    module.add_class::<plan::Plan>()?;
    module.add_class::<shortcut::Gate>()?;
    module.add_class::<shortcut::Shortcut>()?;
    module.add_class::<reservation::Reservation>()?;
    module.add_class::<arguments::DType>()?;
    module.add_class::<array::Array>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_function(wrap_pyfunction!(allocator::serve_torch_allocator, module)?)?;
    module.add_function(wrap_pyfunction!(communicator::is_elastic, module)?)?;
    module.add_function(wrap_pyfunction!(communicator::init, module)?)?;
    module.add_function(wrap_pyfunction!(communicator::init_launched, module)?)?;
    module.add_function(wrap_pyfunction!(dlpack::read_capsule, module)?)?;
    module.add_function(wrap_pyfunction!(numpy_arrays::use_numpy, module)?)?;
    module.add_function(wrap_pyfunction!(tensors::use_torch, module)?)?;
    module.add_class::<rendezvous::CancelToken>()?;
    module.add_class::<rendezvous::Posted>()?;
    module.add_function(wrap_pyfunction!(rendezvous::cleanup, module)?)?;
    module.add_function(wrap_pyfunction!(rendezvous::recv, module)?)?;
    module.add_function(wrap_pyfunction!(rendezvous::send, module)?)?;
    module.add_function(wrap_pyfunction!(snapshots::keep, module)?)?;
    module.add_function(wrap_pyfunction!(snapshots::restore, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
