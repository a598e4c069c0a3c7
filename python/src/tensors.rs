//! Turns a torch collective on ordinary tensors into a request, at a fraction of what Python takes.
//!
//! Each function gives `None` for all that needs a copy, a cast or an error, which `torch/_collectives.py` sees to.
//! Ranks may take different ways through one call, so both must make the same request.

use std::mem::MaybeUninit;
use std::sync::OnceLock;

use crossdock::{Device, Op, Reduction};
use dlpark::ffi::{DLDeviceType, DLPackDLTensorFromPyObjectNoSync, DLPackExchangeAPI};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict, PyList, PyTuple};
use smallvec::{SmallVec, smallvec};

use crate::arguments::{self, Counts, DType, Operand};
use crate::request::Request;

type Any<'py> = Bound<'py, PyAny>;

/// What `torch_tensors.py` has told of torch, which this crate does not link to.
#[derive(FromPyObject)]
pub struct Torch {
    /// The classes whose values are just their elements' bytes.
    classes: Py<PyTuple>,
    /// DLPack's table of C functions, which reads a tensor in a tenth of the time that its attributes take.
    exchange: Py<PyAny>,
    /// The dtypes that are neither complex nor quantized.
    dtypes: Py<PyDict>,
    current_stream: Py<PyAny>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
static DESCRIBE: OnceLock<DLPackDLTensorFromPyObjectNoSync> = OnceLock::new();

#[pyfunction]
pub fn use_torch(py: Python<'_>, torch: Torch) {
    let capsule = torch.exchange.bind(py).cast::<PyCapsule>().ok();
    let table = capsule.and_then(|capsule| capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok());
    // SAFETY: a capsule of that name holds the table, which lasts as long as the process. Its version comes first.
    let table = table.map(|table| unsafe { table.cast::<DLPackExchangeAPI>().as_ref() });
    DESCRIBE.get_or_init(|| {
        table.filter(|table| table.header.version.major == 1)?.dltensor_from_py_object_no_sync
    });
    TORCH.get_or_init(py, || torch);
}

pub fn current_stream(py: Python<'_>) -> Option<Py<PyAny>> {
    TORCH.get(py).map(|torch| torch.current_stream.clone_ref(py))
}

pub type Shape = SmallVec<[usize; 4]>;

/// A contiguous tensor, as a flat run of elements.
#[derive(Clone)]
pub struct Tensor<'py> {
    pub shape: Shape,
    /// torch's, and Crossdock's for it.
    pub kind: Any<'py>,
    dtype: Bound<'py, DType>,
    address: usize,
    count: usize,
    pub device: Device,
}

/// What a call has besides its tensors.
pub enum Choice<'py> {
    None,
    Root(usize),
    Reduction(Reduction),
    /// The output's and the input's.
    Splits(Any<'py>, Any<'py>),
}

impl<'py> Tensor<'py> {
    pub fn read(value: &Any<'py>) -> Option<Self> {
        let (py, class, mut described) = (value.py(), value.get_type(), MaybeUninit::uninit());
        let (torch, describe) = (TORCH.get(py)?, (*DESCRIBE.get()?)?);
        if !torch.classes.bind(py).iter_borrowed().any(|known| known.is(&class))
            || value.call_method0(intern!(py, "is_neg")).ok()?.is_truthy().ok()?
        {
            return None;
        }
        let kind = value.getattr(intern!(py, "dtype")).ok()?;
        let dtype = torch.dtypes.bind(py).get_item(&kind).ok()??.cast_into().ok()?;
        // SAFETY: the value is a tensor. What is described has `ndim` extents and strides, until Python next runs.
        let (tensor, [extents, strides]) = unsafe {
            // It fails for a sparse or nested tensor.
            if describe(value.as_ptr().cast(), described.as_mut_ptr()) != 0 {
                return PyErr::take(py).and(None);
            }
            let tensor = described.assume_init();
            let read = |first: *mut i64| {
                if tensor.ndim > 0 { std::slice::from_raw_parts(first, tensor.ndim as usize) } else { &[] }
            };
            (tensor, [tensor.shape, tensor.strides].map(read))
        };
        let device = match tensor.device.device_type {
            DLDeviceType::CPU => Device::Cpu,
            DLDeviceType::CUDA => Device::Cuda(tensor.device.device_id as u32),
            _ => return None,
        };
        let follows =
            |count: i64, (&len, &stride): (&i64, &i64)| (len == 1 || stride == count).then(|| count * len);
        let count = if extents.contains(&0) {
            0
        } else {
            extents.iter().zip(strides).rev().try_fold(1, follows)? as usize
        };
        let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
        let shape = extents.iter().map(|&len| len as usize).collect();
        let tensor = Self { shape, kind, dtype, address, count, device };
        // Where the storage has been freed, the address is only the view's offset, and so a low one.
        let offset = || value.call_method0(intern!(py, "storage_offset")).ok()?.extract::<usize>().ok();
        (count == 0 || address >= 1 << 40 || address > offset()? * tensor.dtype.get().0.size())
            .then_some(tensor)
    }

    fn end(&self) -> usize {
        self.address + self.count * self.dtype.get().0.size()
    }

    fn is_like(&self, other: &Self) -> bool {
        self.dtype.is(&other.dtype) && self.device == other.device
    }

    fn can_receive(&self, x: &Self) -> bool {
        self.is_like(x) && (self.end() <= x.address || x.end() <= self.address)
    }

    /// All of `parts` as one, where each follows the one before it in memory, as those of `chunk` do.
    fn joined(parts: &[Self]) -> Option<Self> {
        let follow =
            parts.windows(2).all(|pair| pair[0].is_like(&pair[1]) && pair[0].end() == pair[1].address);
        let count = parts.iter().map(|part| part.count).sum();
        parts.first().filter(|_| follow).map(|first| Self { count, ..first.clone() })
    }

    fn reduction(&self, reduction: Reduction) -> Option<Reduction> {
        (self.dtype.get().0.name() != "bool").then_some(reduction)
    }

    /// The elements in each rank's block, from its rows. No splits means equal ones.
    fn elements(&self, splits: &Any<'_>, size: usize) -> Option<Counts> {
        let rows = *self.shape.first()?;
        let splits = splits.cast_exact::<PyList>().ok()?;
        if splits.is_empty() {
            return rows.is_multiple_of(size).then(|| smallvec![self.count / size; size]);
        }
        let mut splits: Counts = splits.iter().map(|rows| rows.extract().ok()).collect::<Option<_>>()?;
        let total = splits.iter().try_fold(0usize, |sum, &rows| sum.checked_add(rows))?;
        (splits.len() == size && total == rows).then(|| {
            let width = self.count.checked_div(rows).unwrap_or(0);
            splits.iter_mut().for_each(|rows| *rows *= width);
            splits
        })
    }

    fn at_root(&self, root: usize, size: usize) -> Option<Counts> {
        (root < size).then(|| (0..size).map(|rank| if rank == root { self.count } else { 0 }).collect())
    }

    fn stream(&self) -> Option<usize> {
        let (Device::Cuda(gpu), py) = (self.device, self.kind.py()) else { return Some(0) };
        TORCH.get(py)?.current_stream.call1(py, (gpu,)).ok()?.extract(py).ok()
    }

    fn operand(&self, stream: usize) -> Operand<'py> {
        Operand::new(self.dtype.clone(), self.address, smallvec![self.count], self.device, stream)
    }
}

/// `choice` is the root, the reduction's name, or the pair of an all-to-all's output and input splits.
pub fn request<'py>(
    op: Op,
    out: &Any<'py>,
    x: &Any<'py>,
    choice: &Any<'py>,
    size: usize,
) -> Option<Request<'py>> {
    let choice = match op {
        Op::AllGather => Choice::None,
        Op::Broadcast => Choice::Root(choice.extract().ok()?),
        Op::AllReduce | Op::ReduceScatter => Choice::Reduction(arguments::reduction(choice).ok()?),
        _ => choice.extract().ok().map(|(out_rows, x_rows)| Choice::Splits(out_rows, x_rows))?,
    };
    let apart = if matches!(op, Op::Broadcast | Op::AllReduce) { None } else { Some(Tensor::read(out)?) };
    between(op, apart.as_ref(), &Tensor::read(x)?, choice, size)
}

/// With no tensor `apart`, the call is in place.
pub fn between<'py>(
    op: Op,
    apart: Option<&Tensor<'py>>,
    x: &Tensor<'py>,
    choice: Choice<'py>,
    size: usize,
) -> Option<Request<'py>> {
    let (out, stream) = (apart.map_or(Some(x), |out| out.can_receive(x).then_some(out))?, x.stream()?);
    let mut request = Request::new(op, x.operand(stream), Some(out.operand(stream)));
    let parts = |whole: &Tensor<'_>, part: &Tensor<'_>| {
        (part.count.checked_mul(size) == Some(whole.count)).then(|| smallvec![part.count; size])
    };
    match choice {
        Choice::None => request.recv_splits = Some(parts(out, x)?),
        Choice::Root(root) => request.root = (root < size).then_some(root)?,
        Choice::Reduction(reduction) => {
            request.reduction = x.reduction(reduction)?;
            request.splits = if op == Op::ReduceScatter { Some(parts(x, out)?) } else { None };
        }
        Choice::Splits(out_rows, x_rows) => {
            request.splits = Some(x.elements(&x_rows, size)?);
            request.recv_splits = Some(out.elements(&out_rows, size)?);
        }
    }
    Some(request)
}

/// Where a rank stands in a call that has a root.
#[derive(Clone, Copy)]
pub struct Rooted {
    pub root: usize,
    pub rank: usize,
    pub size: usize,
}

impl Rooted {
    pub fn reduce<'py>(self, x: &Tensor<'py>, reduction: Reduction) -> Option<Request<'py>> {
        let out = (self.rank == self.root).then(|| x.operand(0));
        let mut request = Request::new(Op::ReduceScatter, x.operand(0), out);
        (request.splits, request.reduction) =
            (Some(x.at_root(self.root, self.size)?), x.reduction(reduction)?);
        (x.device == Device::Cpu).then_some(request)
    }

    /// A gather of every rank's `own` into the root's `parts`, or a scatter from them.
    pub fn deal<'py>(self, gathers: bool, own: &Tensor<'py>, parts: &[Tensor<'py>]) -> Option<Request<'py>> {
        let (whole, counts) = match self.rank == self.root {
            true if parts.len() == self.size => {
                let whole = Tensor::joined(parts).filter(|whole| whole.can_receive(own))?;
                (whole, parts.iter().map(|part| part.count).collect())
            }
            false if parts.is_empty() => (Tensor { count: 0, ..own.clone() }, smallvec![0; self.size]),
            _ => return None,
        };
        let mut sides = [(own.operand(0), own.at_root(self.root, self.size)?), (whole.operand(0), counts)];
        sides.rotate_left(usize::from(!gathers));
        let [(x, splits), (out, recv_splits)] = sides;
        let mut request = Request::new(Op::AllToAll, x, Some(out));
        (request.splits, request.recv_splits) = (Some(splits), Some(recv_splits));
        (own.device == Device::Cpu).then_some(request)
    }
}

/// Ordinary tensors with their shapes, all on the first one's current stream.
pub fn operands<'py>(values: [&Any<'py>; 4]) -> Option<[Operand<'py>; 4]> {
    let mut stream = None;
    let operands = values.map(|value| {
        let tensor = Tensor::read(value)?;
        let shape = Counts::from_slice(&tensor.shape);
        if stream.is_none() && tensor.device != Device::Cpu {
            stream = Some(tensor.stream()?);
        }
        Some(Operand::new(tensor.dtype, tensor.address, shape, tensor.device, stream.unwrap_or(0)))
    });
    operands.into_iter().collect::<Option<SmallVec<[_; 4]>>>()?.into_inner().ok()
}
