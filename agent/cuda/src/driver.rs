//! The driver's entry points. Results stay integers, since a newer driver has codes that no enum knows.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use crossdock_core::{Error, ErrorKind, Result};
use cudarc::driver::sys::{CUmemAccessDesc, CUmemAllocationProp};

/// A context, stream, event, graph, module or function.
pub type Handle = usize;
pub type Address = usize;

pub const OUT_OF_MEMORY: c_int = 2;
pub const NOT_READY: c_int = 600;
/// A stream that does not wait for the default one.
pub const NON_BLOCKING: c_uint = 1;

crate::function_table! {
    pub struct Driver {
        fn cuInit(c_uint) -> c_int;
        fn cuGetErrorName(c_int, *mut *const c_char) -> c_int;
        fn cuDeviceGetCount(*mut c_int) -> c_int;
        fn cuDeviceGet(*mut c_int, c_int) -> c_int;
        fn cuDeviceGetUuid(*mut [u8; 16], c_int) -> c_int;
        fn cuDeviceGetUuid_v2(*mut [u8; 16], c_int) -> c_int;
        fn cuDeviceGetName(*mut u8, c_int, c_int) -> c_int;
        fn cuDeviceGetPCIBusId(*mut u8, c_int, c_int) -> c_int;
        fn cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
        fn cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> c_int;
        fn cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int) -> c_int;
        fn cuCtxGetCurrent(*mut Handle) -> c_int;
        fn cuCtxGetDevice(*mut c_int) -> c_int;
        fn cuCtxPushCurrent_v2(Handle) -> c_int;
        fn cuCtxPopCurrent_v2(*mut Handle) -> c_int;
        fn cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, Address) -> c_int;
        fn cuMemGetInfo_v2(*mut usize, *mut usize) -> c_int;
        fn cuMemAlloc_v2(*mut Address, usize) -> c_int;
        fn cuMemAllocManaged(*mut Address, usize, c_uint) -> c_int;
        fn cuMemFree_v2(Address) -> c_int;
        fn cuMemHostRegister_v2(Address, usize, c_uint) -> c_int;
        fn cuMemHostUnregister(Address) -> c_int;
        fn cuMemHostGetDevicePointer_v2(*mut Address, Address, c_uint) -> c_int;
        fn cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, c_uint) -> c_int;
        fn cuMemCreate(*mut u64, usize, *const CUmemAllocationProp, u64) -> c_int;
        fn cuMemRetainAllocationHandle(*mut u64, Address) -> c_int;
        fn cuMemGetAddressRange_v2(*mut Address, *mut usize, Address) -> c_int;
        fn cuMemRelease(u64) -> c_int;
        fn cuMemExportToShareableHandle(*mut c_int, u64, c_uint, u64) -> c_int;
        fn cuMemImportFromShareableHandle(*mut u64, usize, c_uint) -> c_int;
        fn cuMemAddressReserve(*mut Address, usize, usize, Address, u64) -> c_int;
        fn cuMemAddressFree(Address, usize) -> c_int;
        fn cuMemMap(Address, usize, usize, u64, u64) -> c_int;
        fn cuMemUnmap(Address, usize) -> c_int;
        fn cuMemSetAccess(Address, usize, *const CUmemAccessDesc, usize) -> c_int;
        fn cuMemcpyAsync(Address, Address, usize, Handle) -> c_int;
        fn cuMemsetD8Async(Address, u8, usize, Handle) -> c_int;
        fn cuStreamCreate(*mut Handle, c_uint) -> c_int;
        fn cuStreamCreateWithPriority(*mut Handle, c_uint, c_int) -> c_int;
        fn cuStreamQuery(Handle) -> c_int;
        fn cuStreamSynchronize(Handle) -> c_int;
        fn cuStreamIsCapturing(Handle, *mut c_int) -> c_int;
        fn cuThreadExchangeStreamCaptureMode(*mut c_int) -> c_int;
        fn cuStreamWaitEvent(Handle, Handle, c_uint) -> c_int;
        fn cuStreamWaitValue32_v2(Handle, Address, u32, c_uint) -> c_int;
        fn cuStreamWriteValue32_v2(Handle, Address, u32, c_uint) -> c_int;
        fn cuStreamBeginCapture_v2(Handle, c_int) -> c_int;
        fn cuStreamEndCapture(Handle, *mut Handle) -> c_int;
        fn cuStreamGetCaptureInfo_v2(Handle, *mut c_int, *mut u64, *mut Handle, usize, usize) -> c_int;
        fn cuUserObjectCreate(*mut Handle, *mut c_void, unsafe extern "C" fn(*mut c_void), c_uint, c_uint) -> c_int;
        fn cuGraphRetainUserObject(Handle, Handle, c_uint, c_uint) -> c_int;
        fn cuGraphInstantiateWithFlags(*mut Handle, Handle, u64) -> c_int;
        fn cuGraphUpload(Handle, Handle) -> c_int;
        fn cuGraphLaunch(Handle, Handle) -> c_int;
        fn cuGraphDestroy(Handle) -> c_int;
        fn cuGraphExecDestroy(Handle) -> c_int;
        fn cuEventCreate(*mut Handle, c_uint) -> c_int;
        fn cuEventRecord(Handle, Handle) -> c_int;
        fn cuEventQuery(Handle) -> c_int;
        fn cuEventElapsedTime(*mut f32, Handle, Handle) -> c_int;
        fn cuModuleLoadData(*mut Handle, *const c_char) -> c_int;
        fn cuModuleGetFunction(*mut Handle, Handle, *const c_char) -> c_int;
        fn cuLaunchKernel(
            Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *const *const c_void, *const c_void
        ) -> c_int;
    }
}

/// Loads the library without initialising it, which would break CUDA in a child forked later.
#[inline]
pub fn loaded() -> &'static Result<Driver, String> {
    static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
    DRIVER.get_or_init(|| {
        // SAFETY: loading the driver runs nothing that depends on this process's state.
        let library =
            unsafe { libloading::Library::new("libcuda.so.1") }.map_err(|_| "libcuda.so.1 was not found")?;
        Driver::load(Box::leak(Box::new(library)))
            .map_err(|cause| format!("the driver needs CUDA 12.1 or later: {cause}"))
    })
}

pub fn driver() -> Result<&'static Driver> {
    loaded().as_ref().map_err(|cause| Error::other(format!("CUDA is not available: {cause}")))
}

impl Driver {
    pub fn check(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut name = c"an unknown error".as_ptr();
        // SAFETY: on success the driver stores a pointer to a static string.
        let known = unsafe { (self.cuGetErrorName)(code, &mut name) } == 0;
        // SAFETY: as above.
        let name = known.then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned());
        let name = name.unwrap_or_else(|| code.to_string());
        let kind = if code == OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Other };
        Err(Error::new(kind, [], format!("{function} failed with {name}")))
    }
}

/// Calls a driver function inside the caller's `unsafe` block and checks its result.
macro_rules! cu {
    ($driver:expr, $function:ident($($argument:expr),*)) => {
        $driver.check(stringify!($function), ($driver.$function)($($argument),*))
    };
}
pub(crate) use cu;
