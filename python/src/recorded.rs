//! The flight recorder's entry for a call that took a shortcut.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyWeakrefReference};
use smallvec::SmallVec;

use crate::tensors::{Shape, Tensor};

fn time_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

type Described = SmallVec<[(Shape, Py<PyAny>); 1]>;

/// It reads as `Call` of `_recorder.py` does.
#[pyclass(frozen, module = "crossdock._native")]
pub struct Recorded {
    #[pyo3(get)]
    log: Py<PyAny>,
    #[pyo3(get)]
    form: Py<PyAny>,
    #[pyo3(get)]
    numbers: (u64, u64),
    tensors: [Described; 2],
    #[pyo3(get)]
    thread: u64,
    #[pyo3(get)]
    made: u64,
    ended: AtomicU64,
    work: OnceLock<Py<PyWeakrefReference>>,
}

impl Recorded {
    /// Counts a call in its group's `log`, and adds it to the `recorder` module's latest.
    pub fn add<'py>(
        recorder: &Bound<'py, PyAny>,
        log: Bound<'py, PyAny>,
        form: Py<PyAny>,
        tensors: [&[Tensor<'py>]; 2],
    ) -> PyResult<Bound<'py, Self>> {
        let py = log.py();
        let number = |name| log.getattr(name)?.extract::<u64>();
        let numbers = (number(intern!(py, "collectives"))? + 1, number(intern!(py, "messages"))?);
        log.setattr(intern!(py, "collectives"), numbers.0)?;
        let describe = |tensor: &Tensor<'_>| (tensor.shape.clone(), tensor.kind.clone().unbind());
        let recorded = Self {
            log: log.unbind(),
            form,
            numbers,
            tensors: tensors.map(|tensors| tensors.iter().map(describe).collect()),
            // SAFETY: it has no preconditions. This is what `threading.get_ident` gives.
            thread: unsafe { libc::pthread_self() } as u64,
            made: time_ns(),
            ended: AtomicU64::new(0),
            work: OnceLock::new(),
        };
        let (recorded, calls) = (Bound::new(py, recorded)?, recorder.getattr(intern!(py, "calls"))?);
        calls.call_method1(intern!(py, "append"), (&recorded,)).map(|_| recorded)
    }

    /// A blocking call has returned.
    pub fn end(&self) {
        self.ended.store(time_ns(), Relaxed);
    }

    /// An asynchronous one has, with this handle.
    pub fn follow(&self, work: &Bound<'_, PyAny>) -> PyResult<()> {
        PyWeakrefReference::new(work).map(|work| _ = self.work.set(work.unbind()))
    }
}

#[pymethods]
impl Recorded {
    #[getter]
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        PyList::new(py, self.tensors[0].iter().map(|(shape, kind)| (&shape[..], kind)))
    }

    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        PyList::new(py, self.tensors[1].iter().map(|(shape, kind)| (&shape[..], kind)))
    }

    #[getter]
    fn frames(&self) -> Vec<u64> {
        Vec::new()
    }

    #[getter]
    fn ended(&self) -> Option<u64> {
        Some(self.ended.load(Relaxed)).filter(|&ended| ended > 0)
    }

    #[getter]
    fn work(&self) -> Option<&Py<PyWeakrefReference>> {
        self.work.get()
    }
}
