//! A torch process group's call on ordinary tensors, from its entry to its handle. It does what `_entry.py`,
//! `_lane.py` and `_recorder.py` would, whose Python takes twice as long as a small call does.

use std::time::Duration;

use crossdock::{Device, Op, Reduction};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::{SmallVec, smallvec};

use crate::arguments;
use crate::call::blocking;
use crate::communicator::Communicator;
use crate::pending::Pending;
use crate::recorded::Recorded;
use crate::request::Request;
use crate::tensors::{self, Choice, Rooted, Tensor};

type Any<'py> = Bound<'py, PyAny>;
type Tensors<'py> = SmallVec<[Tensor<'py>; 1]>;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Whole(Op),
    Reduce,
    Gather,
    Scatter,
    Barrier,
}

/// What `_entry.py` has told of torch and of the backend.
#[derive(FromPyObject)]
struct Tools {
    /// Each says whether one of torch's tools must be shown the call.
    observers: Vec<Py<PyAny>>,
    uses_cuda: Py<PyAny>,
    /// Pairs of torch's reduction and Crossdock's name for it, the most usual first.
    reductions: Vec<(Py<PyAny>, Py<PyAny>)>,
    recorder: Py<PyAny>,
    /// Says whether a graph may take unfinished tensors, so that every call must block.
    must_block: Py<PyAny>,
    /// The classes of the handles.
    finished: Py<PyAny>,
    started: Py<PyAny>,
}

#[pyclass(frozen, module = "crossdock._native")]
pub struct Shortcut {
    kind: Kind,
    form: Py<PyAny>,
    tools: Tools,
}

/// What a group shows its shortcuts, for as long as they may be taken.
#[pyclass(frozen, module = "crossdock._native")]
pub struct Gate {
    comm: Py<PyAny>,
    log: Py<PyAny>,
    lane: Py<PyAny>,
    started: Py<PyAny>,
    /// Each says whether this thread is inside the lane already, as in a signal handler.
    objectors: [Py<PyAny>; 2],
    /// Acquire and release each of the lane's locks.
    turn: [Py<PyAny>; 2],
    queueing: [Py<PyAny>; 2],
}

#[pymethods]
impl Gate {
    #[new]
    fn new(comm: Py<PyAny>, log: Py<PyAny>, lane: Any<'_>) -> PyResult<Self> {
        let method = |lock: &str, name: &str| lane.getattr(lock)?.getattr(name).map(Bound::unbind);
        Ok(Self {
            comm,
            log,
            started: lane.getattr("_started")?.unbind(),
            objectors: [method("_queueing", "_is_owned")?, method("_turn", "_is_owned")?],
            turn: [method("_turn", "acquire")?, method("_turn", "release")?],
            queueing: [method("_queueing", "acquire")?, method("_queueing", "release")?],
            lane: lane.unbind(),
        })
    }
}

impl Gate {
    fn has_errands(&self, py: Python<'_>) -> PyResult<bool> {
        self.lane.bind(py).getattr(intern!(py, "_latest"))?.call_method0(intern!(py, "locked"))?.is_truthy()
    }
}

fn holding<T>(
    py: Python<'_>,
    [acquire, release]: &[Py<PyAny>; 2],
    work: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    acquire.call0(py)?;
    let result = work();
    release.call0(py).and(result)
}

/// A call's request, which a barrier lacks, and its tensors.
struct Reading<'py> {
    request: Option<Request<'py>>,
    inputs: Tensors<'py>,
    outputs: Tensors<'py>,
}

#[derive(Clone, Copy)]
struct Call<'a, 'py> {
    group: &'a Any<'py>,
    gate: &'a Gate,
    comm: &'a crossdock::Communicator,
    reading: &'a Reading<'py>,
    timeout: Option<Duration>,
}

fn lone<'py>(list: &Any<'py>) -> Option<Any<'py>> {
    list.cast_exact::<PyList>().ok().filter(|list| list.len() == 1)?.get_item(0).ok()
}

/// The tensors in a list of one list, or of none.
fn nested<'py>(lists: &Any<'py>) -> Option<Tensors<'py>> {
    if lists.cast_exact::<PyList>().ok()?.is_empty() {
        return Some(Tensors::new());
    }
    lone(lists)?.cast_exact::<PyList>().ok()?.iter().map(|tensor| Tensor::read(&tensor)).collect()
}

impl Shortcut {
    fn reduction(&self, opts: &Any<'_>) -> Option<Reduction> {
        let (py, given) = (opts.py(), opts.getattr(intern!(opts.py(), "reduceOp")).ok()?);
        let (_, name) = self.tools.reductions.iter().find(|(op, _)| given.eq(op).unwrap_or(false))?;
        arguments::reduction(name.bind(py)).ok()
    }

    fn read<'py>(&self, arguments: &[Any<'py>], comm: &crossdock::Communicator) -> Option<Reading<'py>> {
        let (opts, size) = (arguments.last()?, comm.size());
        let root = || opts.getattr(intern!(opts.py(), "rootRank")).ok()?.extract().ok();
        let rooted = || Some(Rooted { root: root()?, rank: comm.rank(), size });
        let reading =
            |request: Option<_>, inputs, outputs| Some(Reading { request: Some(request?), inputs, outputs });
        match (self.kind, arguments) {
            (Kind::Barrier, _) => {
                // With a GPU, a capture must be refused and side streams waited for.
                let uses_cuda = self.tools.uses_cuda.bind(opts.py()).call0().ok()?.is_truthy().ok()?;
                (!uses_cuda).then(|| Reading { request: None, inputs: smallvec![], outputs: smallvec![] })
            }
            (kind, [tensors, _]) => {
                let x = Tensor::read(&lone(tensors)?)?;
                let request = match kind {
                    Kind::Whole(op @ Op::Broadcast) => {
                        tensors::between(op, None, &x, Choice::Root(root()?), size)
                    }
                    Kind::Whole(op) => {
                        tensors::between(op, None, &x, Choice::Reduction(self.reduction(opts)?), size)
                    }
                    _ => rooted()?.reduce(&x, self.reduction(opts)?),
                };
                reading(request, smallvec![x.clone()], smallvec![x])
            }
            (Kind::Gather, [outputs, inputs, _]) => {
                let (x, parts) = (Tensor::read(&lone(inputs)?)?, nested(outputs)?);
                reading(rooted()?.deal(true, &x, &parts), smallvec![x], parts)
            }
            (Kind::Scatter, [outputs, inputs, _]) => {
                let (out, parts) = (Tensor::read(&lone(outputs)?)?, nested(inputs)?);
                reading(rooted()?.deal(false, &out, &parts), parts, smallvec![out])
            }
            (Kind::Whole(op), [out, x, splits @ .., _]) => {
                let (out, x) = (Tensor::read(out)?, Tensor::read(x)?);
                let choice = match splits {
                    [out_rows, x_rows] => Choice::Splits(out_rows.clone(), x_rows.clone()),
                    _ if op == Op::AllGather => Choice::None,
                    _ => Choice::Reduction(self.reduction(opts)?),
                };
                reading(tensors::between(op, Some(&out), &x, choice, size), smallvec![x], smallvec![out])
            }
            _ => None,
        }
    }

    /// Whether no tool is watching, and this thread is not inside the lane.
    fn is_clear(&self, py: Python<'_>, gate: &Gate) -> PyResult<bool> {
        for objector in self.tools.observers.iter().chain(&gate.objectors) {
            if objector.bind(py).call0()?.is_truthy()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// As `Lane.at_once`.
    fn block<'py>(&self, call: Call<'_, 'py>, written: &Any<'py>) -> PyResult<Option<Any<'py>>> {
        let (Call { gate, comm, reading, timeout, .. }, py) = (call, written.py());
        if gate.started.is_truthy(py)? || gate.has_errands(py)? {
            return Ok(None);
        }
        let recorded = self.record(gate.log.bind(py).clone(), reading)?;
        holding(py, &gate.turn, || match &reading.request {
            Some(request) => request.run(py, comm, timeout).map(drop),
            None => {
                blocking(py, timeout, |limits| comm.synchronize(limits).and_then(|()| comm.barrier(limits)))
            }
        })?;
        recorded.get().end();
        let work = self.tools.finished.bind(py).call0()?;
        let written = if self.kind == Kind::Barrier { py.None().into_bound(py) } else { written.clone() };
        // The caller may change a list of its own afterwards.
        let written = written.cast::<PyList>().map_or(written.clone(), |list| list.to_tuple().into_any());
        work.setattr(intern!(py, "_written"), written).map(|()| Some(work))
    }

    /// As `Lane.start`, for whole tensors on the host.
    fn start<'py>(&self, call: Call<'_, 'py>, arguments: &[Any<'py>]) -> PyResult<Option<Any<'py>>> {
        let (Call { group, gate, comm, reading, timeout }, py) = (call, call.group.py());
        let (Kind::Whole(_), Some(request), [Tensor { device: Device::Cpu, .. }]) =
            (self.kind, &reading.request, &reading.inputs[..])
        else {
            return Ok(None);
        };
        if self.tools.must_block.call0(py)?.is_truthy(py)? || !group.getattr(intern!(py, "_batch"))?.is_none()
        {
            return Ok(None);
        }
        let (lane, [out, x]) = (
            gate.lane.bind(py),
            lone(&arguments[0])
                .map_or_else(|| [arguments[0].clone(), arguments[1].clone()], |x| [x.clone(), x]),
        );
        let started = holding(py, &gate.queueing, || {
            if gate.has_errands(py)? || lane.getattr(intern!(py, "_is_taken"))?.is_truthy()? {
                return Ok(None);
            }
            if gate.started.is_truthy(py)? {
                lane.call_method0(intern!(py, "_forget_ended"))?;
            }
            let (recorded, owner) =
                (self.record(gate.log.bind(py).clone(), reading)?, PyTuple::new(py, [&out, &x])?);
            // SAFETY: the handle keeps the tensors until the call has ended, or has the keeper do so.
            let pending = Pending::new(
                unsafe { request.start(py, comm, timeout)? },
                Some(owner.into_any().unbind()),
                None,
            );
            let pending = Bound::new(py, pending)?;
            gate.started
                .call_method1(py, intern!(py, "append"), (&pending,))
                .map(|_| Some((recorded, pending)))
        })?;
        let Some((recorded, pending)) = started else { return Ok(None) };
        let work =
            self.tools.started.bind(py).call1(([out], pending, lane, group.getattr(intern!(py, "_job"))?))?;
        recorded.get().follow(&work).map(|()| Some(work))
    }

    fn record<'py>(&self, log: Any<'py>, reading: &Reading<'py>) -> PyResult<Bound<'py, Recorded>> {
        let (py, tensors) = (log.py(), [&reading.inputs[..], &reading.outputs]);
        Recorded::add(self.tools.recorder.bind(py), log, self.form.clone_ref(py), tensors)
    }
}

/// The call's own, or else its group's.
fn timeout(group: &Any<'_>, opts: &Any<'_>) -> PyResult<Option<Duration>> {
    let py = group.py();
    let own: f64 =
        opts.getattr(intern!(py, "timeout"))?.call_method0(intern!(py, "total_seconds"))?.extract()?;
    let seconds = if own > 0.0 {
        Some(own)
    } else {
        group.getattr(intern!(py, "_timeout"))?.extract::<Option<f64>>()?
    };
    Ok(seconds.map(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)))
}

#[pymethods]
impl Shortcut {
    #[new]
    fn new(kind: &str, form: Py<PyAny>, tools: Tools) -> PyResult<Self> {
        let whole = || Op::ALL.iter().copied().find(|op| op.label() == kind).map(Kind::Whole);
        let kind = match kind {
            "reduce" => Kind::Reduce,
            "gather" => Kind::Gather,
            "scatter" => Kind::Scatter,
            "barrier" => Kind::Barrier,
            _ => whole().ok_or_else(|| PyValueError::new_err(format!("there is no shortcut for {kind}")))?,
        };
        Ok(Self { kind, form, tools })
    }

    /// Makes the call, whose arguments are in its form, and returns its handle. `None`, having done nothing, if it
    /// needs more than this.
    fn take<'py>(&self, group: &Any<'py>, arguments: &Bound<'py, PyTuple>) -> PyResult<Option<Any<'py>>> {
        let (py, arguments) = (group.py(), arguments.iter().collect::<SmallVec<[_; 5]>>());
        let gate = group.getattr(intern!(py, "_gate"))?;
        let (Ok(gate), Some(opts)) = (gate.cast::<Gate>().map(Bound::get), arguments.last()) else {
            return Ok(None);
        };
        let comm = gate.comm.bind(py).getattr(intern!(py, "_native"))?;
        let Ok(Communicator(comm)) = comm.cast::<Communicator>().map(Bound::get) else { return Ok(None) };
        let Some(reading) = self.is_clear(py, gate)?.then(|| self.read(&arguments, comm)).flatten() else {
            return Ok(None);
        };
        let call = Call { group, gate, comm, reading: &reading, timeout: timeout(group, opts)? };
        match opts.getattr(intern!(py, "asyncOp"))?.is_truthy()? {
            true => self.start(call, &arguments),
            false => self.block(call, &arguments[0]),
        }
    }
}
