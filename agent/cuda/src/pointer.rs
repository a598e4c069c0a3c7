//! Asks the driver what a pointer really is.

use std::ffi::c_void;

use crossdock_memory::Kind;
use cudarc::driver::sys::CUmemorytype::{CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST};
use cudarc::driver::sys::CUpointer_attribute::{
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
};

use crate::driver::loaded;

/// `None` where the process has not started CUDA, and so has only pageable memory.
#[inline]
pub fn classify(address: usize) -> Option<Kind> {
    let driver = loaded().as_ref().ok()?;
    let asked = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    ];
    let mut values = [0u32; 3];
    let slots = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    // SAFETY: each slot holds 32 bits, which none of these attributes exceeds. An unknown address is no error.
    if unsafe {
        (driver.cuPointerGetAttributes)(3, asked.map(|a| a as i32).as_ptr(), slots.as_ptr(), address)
    } != 0
    {
        return None;
    }
    Some(match values {
        [_, managed, gpu] if managed != 0 => Kind::Managed(gpu),
        [memory, _, gpu] if memory == CU_MEMORYTYPE_DEVICE as u32 => Kind::Device(gpu),
        [memory, ..] if memory == CU_MEMORYTYPE_HOST as u32 => Kind::Pinned,
        _ => Kind::Pageable,
    })
}
