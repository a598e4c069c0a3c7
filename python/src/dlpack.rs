//! Makes and reads DLPack capsules.

use std::ffi::CStr;

use crossdock::Device;
use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLPackVersion, DLTensor,
};
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::array::Array;

const PLAIN: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

/// The consumer gets a pointer to `managed`, and so to the whole.
#[repr(C)]
struct Exported<M> {
    managed: M,
    /// The shape, then the strides.
    extents: Vec<i64>,
    owner: Py<Array>,
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: `export` boxed it, and DLPack calls the deleter once.
    let exported = std::mem::ManuallyDrop::new(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
    // Once Python has shut down it is left to the operating system.
    Python::try_attach(|_| drop(std::mem::ManuallyDrop::into_inner(exported)));
}

/// A consumer renames the capsule when it takes over, so one that still has its name was never taken.
unsafe extern "C" fn delete_untaken(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule that `export` made, whose name tells its type.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, PLAIN.as_ptr()) == 1 {
            delete::<DLManagedTensor>(ffi::PyCapsule_GetPointer(capsule, PLAIN.as_ptr()).cast());
        } else if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) == 1 {
            delete::<DLManagedTensorVersioned>(ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast());
        }
    }
}

fn export<'py, M>(
    array: Bound<'py, Array>,
    name: &'static CStr,
    managed: M,
    extents: Vec<i64>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = array.py();
    let exported = Box::into_raw(Box::new(Exported { managed, extents, owner: array.unbind() }));
    // SAFETY: the capsule owns the box from here on, and its name is static.
    unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            ffi::PyCapsule_New(exported.cast(), name.as_ptr(), Some(delete_untaken)),
        )
    }
}

pub fn capsule(array: Bound<'_, Array>, code: u8, bits: u8, versioned: bool) -> PyResult<Bound<'_, PyAny>> {
    let inner = &array.get().inner;
    if usize::from(bits) != 8 * inner.dtype().size() {
        return Err(PyTypeError::new_err(format!("{} does not have {bits} bits", inner.dtype())));
    }
    let shape = inner.shape();
    let stride =
        |axis: usize| shape[axis + 1..].iter().fold(1usize, |stride, &len| stride.saturating_mul(len.max(1)));
    let mut extents: Vec<i64> =
        shape.iter().copied().chain((0..shape.len()).map(stride)).map(|n| n as i64).collect();
    let dl_tensor = DLTensor {
        data: std::ptr::with_exposed_provenance_mut(
            if inner.byte_len() == 0 && inner.device() != Device::Cpu { 0 } else { inner.address() },
        ),
        device: match inner.device() {
            Device::Cpu => DLDevice { device_type: DLDeviceType::CPU, device_id: 0 },
            Device::Cuda(gpu) => DLDevice { device_type: DLDeviceType::CUDA, device_id: gpu as i32 },
        },
        ndim: shape.len() as i32,
        dtype: DLDataType { code: DLDataTypeCode(code), bits, lanes: 1 },
        shape: extents.as_mut_ptr(),
        strides: extents.as_mut_ptr().wrapping_add(shape.len()),
        byte_offset: 0,
    };
    let manager_ctx = std::ptr::null_mut();
    if versioned {
        let version = DLPackVersion { major: 1, minor: 0 };
        let managed = DLManagedTensorVersioned {
            version,
            manager_ctx,
            deleter: Some(delete),
            flags: dlpark::DlpackFlags::empty(),
            dl_tensor,
        };
        export(array, VERSIONED, managed, extents)
    } else {
        export(array, PLAIN, DLManagedTensor { dl_tensor, manager_ctx, deleter: Some(delete) }, extents)
    }
}

/// Address, shape, strides, (code, bits, lanes), (device type, ordinal), and whether it is read-only.
type Description = (usize, Vec<i64>, Option<Vec<i64>>, (u8, u8, u16), (u32, i32), bool);

/// Describes a capsule's tensor without taking it over, so the capsule keeps it alive.
#[pyfunction]
pub fn read_capsule(capsule: &Bound<'_, PyAny>) -> PyResult<Description> {
    // SAFETY: a capsule with one of these names holds that struct, whose arrays have `ndim` entries.
    unsafe {
        let pointer = |name: &CStr| {
            (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) == 1)
                .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
        };
        let (tensor, read_only) = match (
            pointer(PLAIN),
            pointer(VERSIONED).map(|pointer| &*pointer.cast::<DLManagedTensorVersioned>()),
        ) {
            (Some(pointer), _) => (&(*pointer.cast::<DLManagedTensor>()).dl_tensor, false),
            (_, Some(managed)) if managed.version.major == 1 => {
                (&managed.dl_tensor, managed.flags.bits() & 1 == 1)
            }
            _ => {
                return Err(PyTypeError::new_err(
                    "__dlpack__ did not give an unused DLPack 0.x or 1.x capsule",
                ));
            }
        };
        let extents = |first: *mut i64| {
            (!first.is_null())
                .then(|| std::slice::from_raw_parts(first, tensor.ndim.max(0) as usize).to_vec())
        };
        let (dtype, device) = (tensor.dtype, tensor.device);
        let address = tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize);
        let shape = extents(tensor.shape).unwrap_or_default();
        Ok((
            address,
            shape,
            extents(tensor.strides),
            (dtype.code.0, dtype.bits, dtype.lanes),
            (device.device_type.0, device.device_id),
            read_only,
        ))
    }
}
