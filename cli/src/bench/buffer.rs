//! The benchmark's arrays, in each kind of memory.
#![allow(unsafe_code)]

use anyhow::{Context, Result};
use crossdock::{Array, Communicator, Device, Element, View, ViewMut};
use crossdock_cuda::{Gpu, Plain};

pub enum Buffer {
    Heap(Vec<u64>),
    Pool(Array),
    /// What a framework's own allocator gives.
    Gpu(Plain, u32, usize),
}

pub fn zeros<T: Clone + Default>(count: usize) -> Result<Vec<T>> {
    let mut heap = Vec::new();
    heap.try_reserve_exact(count)
        .with_context(|| format!("cannot allocate {} bytes", count.saturating_mul(size_of::<T>())))?;
    heap.resize(count, T::default());
    Ok(heap)
}

impl Buffer {
    pub fn new(comm: &Communicator, device: Device, pooled: bool, words: usize) -> Result<Self> {
        Ok(match device {
            _ if pooled => Self::Pool(comm.empty_on(&[words], u64::DTYPE, device)?),
            Device::Cpu => Self::Heap(zeros(words)?),
            Device::Cuda(gpu) => {
                Self::Gpu(Plain::new(Gpu::get(gpu)?, (words * 8).max(1), false)?, gpu, words)
            }
        })
    }

    pub fn view(&self) -> Result<View<'_>> {
        Ok(match self {
            Self::Heap(words) => words[..].into(),
            Self::Pool(array) => array.into(),
            // SAFETY: the allocation holds that many words and lives as long as `self`.
            Self::Gpu(memory, gpu, words) => unsafe {
                View::from_raw(memory.span().address, u64::DTYPE, &[*words], Device::Cuda(*gpu), 0)?
            },
        })
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        Ok(match self {
            Self::Heap(words) => (&mut words[..]).into(),
            Self::Pool(array) => array.into(),
            // SAFETY: `self` is borrowed exclusively.
            Self::Gpu(..) => unsafe { ViewMut::assume_writable(self.view()?) },
        })
    }

    pub fn address(&mut self) -> usize {
        match self {
            Self::Heap(words) => words.as_mut_ptr().expose_provenance(),
            Self::Pool(array) => array.address(),
            Self::Gpu(memory, ..) => memory.span().address,
        }
    }

    pub fn write(&mut self, comm: &Communicator, fill: impl FnOnce(&mut [u64])) -> Result<()> {
        match self {
            Self::Heap(words) => fill(words),
            Self::Pool(array) if array.device() == Device::Cpu => fill(array.as_mut_slice()?),
            _ => {
                let mut words = zeros(self.view()?.shape().iter().product())?;
                fill(&mut words);
                comm.copy(self.view_mut()?, &words[..])?;
            }
        }
        Ok(())
    }

    pub fn read<T>(&self, comm: &Communicator, look: impl FnOnce(&[u64]) -> T) -> Result<T> {
        Ok(match self {
            Self::Heap(words) => look(words),
            Self::Pool(array) if array.device() == Device::Cpu => look(array.as_slice()?),
            _ => {
                let mut words = zeros(self.view()?.shape().iter().product())?;
                comm.copy(&mut words[..], self.view()?)?;
                look(&words)
            }
        })
    }
}
