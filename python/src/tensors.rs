//! Turns a torch collective on ordinary tensors into a request, at a fraction of what Python takes.
//!
//! Each function gives `None` for all that needs a copy, a cast or an error, which `torch/_collectives.py` sees to.
//! Ranks may take different ways through one call, so both must make the same request.

use crossdock::{Device, Op, Reduction};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyTuple};
use smallvec::{SmallVec, smallvec};

use crate::arguments::{self, Counts, DType, Operand};
use crate::request::Request;

type Any<'py> = Bound<'py, PyAny>;

/// What `torch_tensors.py` has told of torch, which this crate does not link to.
#[derive(FromPyObject)]
pub struct Torch {
    /// The classes whose values are just their elements' bytes.
    classes: Py<PyTuple>,
    /// The dtypes that are neither complex nor quantized.
    dtypes: Py<PyDict>,
    current_stream: Py<PyAny>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

#[pyfunction]
pub fn use_torch(py: Python<'_>, torch: Torch) {
    TORCH.get_or_init(py, || torch);
}

pub fn current_stream(py: Python<'_>) -> Option<Py<PyAny>> {
    TORCH.get(py).map(|torch| torch.current_stream.clone_ref(py))
}

/// A contiguous tensor, as a flat run of elements.
#[derive(Clone)]
pub struct Tensor<'py> {
    pub shape: Bound<'py, PyTuple>,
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
        let (py, class) = (value.py(), value.get_type());
        let (get, ask) = (|name| value.getattr(name).ok(), |name| value.call_method0(name).ok());
        let (torch, is_true) = (TORCH.get(py)?, |answer: Option<Any<'_>>| answer?.is_truthy().ok());
        let is_ordinary = torch.classes.bind(py).iter_borrowed().any(|known| known.is(&class))
            && is_true(ask(intern!(py, "is_contiguous")))?
            && !is_true(ask(intern!(py, "is_neg")))?;
        if !is_ordinary {
            return None;
        }
        let device = if is_true(get(intern!(py, "is_cpu")))? {
            Device::Cpu
        } else if is_true(get(intern!(py, "is_cuda")))? {
            Device::Cuda(ask(intern!(py, "get_device"))?.extract().ok()?)
        } else {
            return None;
        };
        let kind = get(intern!(py, "dtype"))?;
        let dtype = torch.dtypes.bind(py).get_item(&kind).ok()??.cast_into().ok()?;
        // The first raises for every layout but the strided one, and the second for a nested tensor.
        let address = ask(intern!(py, "data_ptr"))?.extract().ok()?;
        let shape = get(intern!(py, "shape"))?.cast_into::<PyTuple>().ok()?;
        let count =
            shape.iter_borrowed().try_fold(1usize, |count, len| count.checked_mul(len.extract().ok()?))?;
        (address != 0 || count == 0).then_some(Self { shape, kind, dtype, address, count, device })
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
        let rows: usize = self.shape.get_borrowed_item(0).ok()?.extract().ok()?;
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
        let shape = tensor.shape.iter_borrowed().map(|len| len.extract().ok()).collect::<Option<_>>()?;
        if stream.is_none() && tensor.device != Device::Cpu {
            stream = Some(tensor.stream()?);
        }
        Some(Operand::new(tensor.dtype, tensor.address, shape, tensor.device, stream.unwrap_or(0)))
    });
    operands.into_iter().collect::<Option<SmallVec<[_; 4]>>>()?.into_inner().ok()
}
