//! The two C functions through which torch's allocator takes its segments from a device pool.

use std::io::Write;

use crossdock::{Array, Element, Error, Placement};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::communicator::Communicator;

static SERVING: Mutex<Option<crossdock::Communicator>> = Mutex::new(None);

/// From now on, torch's segments come from this rank's pools.
#[pyfunction]
pub fn serve_torch_allocator(communicator: &Communicator) {
    let _earlier = SERVING.lock().replace(communicator.0.clone());
}

/// C has no way to carry the cause.
fn complain(error: Error) {
    let _ = writeln!(std::io::stderr(), "crossdock: {error}");
}

/// Returns null on failure, which torch raises as its own out-of-memory error.
///
/// # Safety
/// `stream` is one of torch's streams on that GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn crossdock_allocate(bytes: usize, gpu: i32, stream: usize) -> usize {
    let Some(communicator) = SERVING.lock().clone() else { return 0 };
    // SAFETY: torch never destroys its streams.
    let place = unsafe { Placement::stream(gpu as u32, stream) };
    communicator.empty_on(&[bytes], u8::DTYPE, place).map(Array::into_address).map_err(complain).unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn crossdock_free(address: usize, _bytes: usize, _gpu: i32, _stream: usize) {
    Array::from_address(address).and_then(Array::free).unwrap_or_else(complain);
}
