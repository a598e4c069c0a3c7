//! Device regions. They are shared as cuMem descriptors, which need neither a common PID namespace nor
//! ptrace rights.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossdock_core::spec::MemorySpec;
use crossdock_core::{Error, ErrorKind, Result};
use crossdock_memory::{Home, Kind, Refusal, Region, Source, Span};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
};
use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemAllocationProp_st__bindgen_ty_1, CUmemAllocationType, CUmemAttach_flags, CUmemLocation,
    CUmemLocationType,
};

use crate::Gpu;
use crate::driver::cu;

pub(crate) const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

fn location(gpu: &Gpu) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: gpu.device }
}

/// A cuMem allocation, mapped into this process.
pub struct Imported {
    gpu: &'static Gpu,
    handle: u64,
    address: usize,
    len: usize,
}

impl Imported {
    /// Maps a region that another process on this GPU exported.
    pub fn new(gpu: &'static Gpu, fd: BorrowedFd<'_>, len: usize) -> Result<Self> {
        let (_entered, mut handle) = (gpu.enter()?, 0);
        // SAFETY: the driver takes the descriptor's number in place of a pointer, and checks it.
        unsafe {
            cu!(
                gpu.driver,
                cuMemImportFromShareableHandle(&mut handle, fd.as_raw_fd() as usize, DESCRIPTOR.0)
            )?
        };
        Self::map(gpu, handle, len)
    }

    /// Takes over `handle`. The context must be current.
    fn map(gpu: &'static Gpu, handle: u64, len: usize) -> Result<Self> {
        let mut mapped = Self { gpu, handle, address: 0, len };
        let access = CUmemAccessDesc {
            location: location(gpu),
            flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the range is freshly reserved, and the driver refuses a length that the handle lacks.
        unsafe {
            cu!(gpu.driver, cuMemAddressReserve(&mut mapped.address, len, 0, 0, 0))?;
            cu!(gpu.driver, cuMemMap(mapped.address, len, 0, handle, 0))?;
            cu!(gpu.driver, cuMemSetAccess(mapped.address, len, &access, 1))?;
        }
        Ok(mapped)
    }

    pub fn span(&self) -> Span {
        Span { address: self.address, len: self.len, kind: Kind::Device(self.gpu.ordinal) }
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        let (driver, _entered) = (self.gpu.driver, self.gpu.enter());
        // SAFETY: these undo `map`, and no copy is in flight; a step that was never done only fails.
        unsafe {
            if self.address != 0 {
                (driver.cuMemUnmap)(self.address, self.len);
                (driver.cuMemAddressFree)(self.address, self.len);
            }
            (driver.cuMemRelease)(self.handle);
        }
    }
}

/// Memory from `cuMemAlloc` or `cuMemAllocManaged`, which cannot be shared.
pub struct Plain(&'static Gpu, Span);

impl Plain {
    pub fn new(gpu: &'static Gpu, len: usize, managed: bool) -> Result<Self> {
        let (_entered, mut address) = (gpu.enter()?, 0);
        // SAFETY: the pointer is to a local.
        let kind = unsafe {
            if managed {
                cu!(
                    gpu.driver,
                    cuMemAllocManaged(&mut address, len, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32)
                )?;
                Kind::Managed(gpu.ordinal)
            } else {
                cu!(gpu.driver, cuMemAlloc_v2(&mut address, len))?;
                Kind::Device(gpu.ordinal)
            }
        };
        Ok(Self(gpu, Span { address, len, kind }))
    }

    pub fn span(&self) -> Span {
        self.1
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        let _entered = self.0.enter();
        // SAFETY: the address came from this context's allocator and is no longer used.
        unsafe { (self.0.driver.cuMemFree_v2)(self.1.address) };
    }
}

/// The regions of one GPU's pool.
pub struct DeviceSource {
    gpu: &'static Gpu,
    limit: Option<u64>,
    managed: bool,
    /// Absent where regions are plain allocations.
    shared: Option<CUmemAllocationProp>,
    granularity: usize,
    reserved: AtomicUsize,
}

// SAFETY: the only pointer in the properties is null.
unsafe impl Send for DeviceSource {}
// SAFETY: as above.
unsafe impl Sync for DeviceSource {}

impl DeviceSource {
    pub fn new(gpu: &'static Gpu, spec: &MemorySpec) -> Result<Self> {
        let properties = CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: DESCRIPTOR,
            location: location(gpu),
            win32HandleMetaData: std::ptr::null_mut(),
            allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
                compressionType: 0,
                gpuDirectRDMACapable: gpu
                    .supports(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
                    .into(),
                usage: 0,
                reserved: [0; 4],
            },
        };
        let can_share = gpu.supports(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
        let shared = (can_share && !spec.managed && !spec.debug.passthrough).then_some(properties);
        let mut granularity = if spec.debug.passthrough { 1 } else { 256 };
        if shared.is_some() {
            // SAFETY: the pointers are to locals.
            unsafe { cu!(gpu.driver, cuMemGetAllocationGranularity(&mut granularity, &properties, 0))? };
        }
        Ok(Self {
            gpu,
            limit: spec.device_limit,
            managed: spec.managed,
            shared,
            granularity,
            reserved: AtomicUsize::new(0),
        })
    }

    /// Whether other processes can map the regions.
    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    fn allocate(&self, len: usize) -> Result<Region> {
        let (gpu, _entered) = (self.gpu, self.gpu.enter()?);
        let (mut handle, mut fd) = (0, -1);
        // SAFETY: the pointers are to locals, and an exported descriptor is ours to close.
        unsafe {
            if let Some(properties) = &self.shared {
                cu!(gpu.driver, cuMemCreate(&mut handle, len, properties, 0))?;
                let mapped = Imported::map(gpu, handle, len)?;
                cu!(gpu.driver, cuMemExportToShareableHandle(&mut fd, handle, DESCRIPTOR.0, 0))?;
                return Ok(Region::new(
                    mapped.span(),
                    Home::Device { gpu: gpu.ordinal },
                    Some(OwnedFd::from_raw_fd(fd)),
                    mapped,
                ));
            }
            let plain = Plain::new(gpu, len, self.managed)?;
            if !self.managed {
                return Ok(Region::new(plain.span(), Home::Device { gpu: gpu.ordinal }, None, plain));
            }
            // Untouched managed memory reads as free, which would defeat the cap.
            self.fill(plain.span(), 0)?;
            Ok(Region::new(plain.span(), Home::Managed { gpu: gpu.ordinal }, None, plain))
        }
    }
}

impl Source for DeviceSource {
    fn name(&self) -> String {
        format!("the device pool of {}", self.gpu.uuid)
    }

    fn create(&self, least: usize, wanted: usize) -> Result<Region, Refusal> {
        let (reserved, (free, _)) = (self.reserved.load(Relaxed), self.gpu.memory()?);
        let card = (reserved + free) as u64;
        let full = |setting, limit| Refusal::Full { setting, limit, in_use: None };
        let (setting, limit) = match self.limit {
            Some(limit) if limit <= card => ("memory.deviceLimit", limit),
            _ => ("what the card has free", card),
        };
        let room = (limit as usize).saturating_sub(reserved) / self.granularity * self.granularity;
        if least > room {
            return Err(full(setting, limit));
        }
        let len = wanted.min(room / 4).max(least).next_multiple_of(self.granularity);
        let region = self.allocate(len).map_err(|error: Error| match error.kind {
            ErrorKind::OutOfMemory => full("what the card has free", card),
            _ => error.into(),
        })?;
        self.reserved.fetch_add(len, Relaxed);
        Ok(region)
    }

    fn release(&self, region: &Region) {
        self.reserved.fetch_sub(region.span().len, Relaxed);
    }

    unsafe fn fill(&self, span: Span, byte: u8) -> Result<()> {
        let stream = self.gpu.own_stream();
        // SAFETY: the caller vouches for the span, and the fill ends before this returns.
        unsafe { stream.fill(span, byte)? };
        stream.synchronize()
    }

    unsafe fn read(&self, span: Span, into: &mut [u8]) -> Result<()> {
        let stream = self.gpu.own_stream();
        // SAFETY: as in `fill`.
        unsafe { stream.copy(Span::of_mut(into), span)? };
        stream.synchronize()
    }
}
