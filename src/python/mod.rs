//! `mapc._native`. Arguments other than tensors, and results, cross as JSON, and `python/mapc` gives them their types.

mod commands;
mod options;
mod sync;
mod tensors;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use pyo3::prelude::*;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::threads::lock;
use crate::{Adam, Error, Live, Options, ParameterGroup, Progress, Result, Wanted};
use options::options;
use tensors::Tensors;

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let details =
            json!({"kind": error.kind(), "text": error.to_string(), "diagnostics": error.diagnostics()}).to_string();
        Python::attach(|py| {
            py.import("mapc.errors")
                .and_then(|errors| errors.call_method1("from_native", (details,)))
                .map_or_else(|failure| failure, Self::from_value)
        })
    }
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let text = crate::format::config::without_non_finite(text);
    serde_json::from_str(&text).map_err(|error| err!(Usage, "an argument is not usable: {error}"))
}

/// Runs `work` without the GIL, on a thread of its own, so that this one can notice Ctrl-C.
fn interruptibly<T: Send>(py: Python, progress: &Progress, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(|| {
        std::thread::scope(|scope| {
            let (sender, receiver) = mpsc::channel();
            std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, move || sender.send(work()).ok())?;
            loop {
                match receiver.recv_timeout(Duration::from_millis(50)) {
                    Ok(result) => return Ok(result?),
                    Err(mpsc::RecvTimeoutError::Disconnected) => {
                        return Err(err!(Io, "mapc's worker thread ended unexpectedly").into());
                    }
                    Err(mpsc::RecvTimeoutError::Timeout) => {
                        Python::attach(|py| py.check_signals()).inspect_err(|_| progress.cancel())?
                    }
                }
            }
        })
    })
}

/// An optimizer's tensors and a trainer's further state, to save or to fill.
#[pyclass(frozen)]
struct Training {
    tensors: Option<Py<Tensors>>,
    state: BTreeMap<String, Vec<u8>>,
    facts: TrainingFacts,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TrainingFacts {
    groups: Vec<ParameterGroup>,
    step: Option<u64>,
    copies: Option<u32>,
    required: Option<Vec<String>>,
}

#[pymethods]
impl Training {
    #[new]
    fn new(tensors: Option<Py<Tensors>>, state: BTreeMap<String, Vec<u8>>, facts: &str) -> PyResult<Self> {
        Ok(Self { tensors, state, facts: parse(facts)? })
    }
}

impl Training {
    fn to_save<T>(&self, save: impl FnOnce(&crate::Training) -> T) -> T {
        let (lives, facts) = (self.tensors.as_ref().map(|tensors| lock(&tensors.get().0)), &self.facts);
        let optimizer = lives.as_ref().map(|tensors| Adam { tensors, groups: facts.groups.clone(), step: facts.step });
        save(&crate::Training { optimizer, state: self.state.clone(), copies: facts.copies })
    }
}

/// What a process saves, then its place and the save's id.
#[derive(FromPyObject)]
struct Part(Py<Tensors>, Py<Training>, String, String);

#[pyclass(frozen)]
struct Plan(crate::Plan);

#[pymethods]
impl Plan {
    #[new]
    fn new(
        py: Python,
        map: PathBuf,
        config: &str,
        mesh: &str,
        axes: &str,
        settings: &str,
        folders: Vec<PathBuf>,
    ) -> PyResult<Self> {
        let compile = || {
            crate::Plan::compile_on(
                &commands::open_map(&map, &folders)?,
                &crate::format::config::from_json(config)?,
                parse(mesh)?,
                &parse(axes)?,
                &parse(settings)?,
            )
        };
        interruptibly(py, &Progress::default(), compile).map(Self)
    }

    #[staticmethod]
    fn read(py: Python, path: PathBuf) -> PyResult<Self> {
        Ok(Self(py.detach(|| crate::Plan::read(path))?))
    }

    #[staticmethod]
    fn from_bytes(bytes: &[u8]) -> PyResult<Self> {
        Ok(Self(crate::Plan::from_bytes(bytes)?))
    }

    fn to_bytes(&self) -> PyResult<&[u8]> {
        Ok(self.0.to_bytes()?)
    }

    fn write(&self, py: Python, path: PathBuf) -> PyResult<()> {
        Ok(py.detach(|| self.0.write(path))?)
    }

    fn inverse(&self) -> Self {
        Self(self.0.inverse())
    }

    fn facts(&self) -> String {
        let plan = &self.0;
        let layout = plan.map.program().ok().and_then(|program| program.layout_name().map(String::from));
        json!({"map": plan.map.name, "layout": layout, "mesh": plan.mesh(), "axes": plan.axes(), "is_plain": plan.mesh.is_plain(), "gathers": plan.gathers(&Options::default()), "warnings": plan.warnings()}).to_string()
    }

    fn ranks(&self) -> String {
        json!(self.0.ranks()).to_string()
    }

    fn rank(&self, coordinates: &str) -> PyResult<String> {
        Ok(json!(self.0.rank(&parse(coordinates)?)?).to_string())
    }

    fn tensors(&self, py: Python, rank: &str) -> PyResult<String> {
        interruptibly(py, &Progress::default(), || Ok(json!(self.0.tensors_or_fault(parse(rank)?)?).to_string()))
    }

    /// Returns what was found, and apart from that the state's entries.
    fn load(
        &self,
        py: Python,
        path: PathBuf,
        tensors: &Tensors,
        training: &Training,
        process: &str,
        given: &str,
    ) -> PyResult<(String, BTreeMap<String, Vec<u8>>)> {
        let options = &options(given)?;
        let load = || {
            let mut lives = training.tensors.as_ref().map(|tensors| lock(&tensors.get().0));
            let optimizer = lives.as_mut().map(|lives| &mut lives[..]);
            let wanted = Wanted { optimizer, state: training.facts.required.clone(), copies: training.facts.copies };
            self.0.load_training(path, &mut lock(&tensors.0), wanted, parse(process)?, options)
        };
        interruptibly(py, &options.resources.progress, load).map(|resumed| (json!(resumed).to_string(), resumed.state))
    }

    fn save(&self, py: Python, path: PathBuf, part: Part, given: &str) -> PyResult<String> {
        let (options, Part(tensors, training, process, id)) = (&options(given)?, part);
        let (tensors, training) = (tensors.get(), training.get());
        let save = || {
            training.to_save(|training| {
                self.0.save_training(path, &lock(&tensors.0), training, parse(&process)?, &parse(&id)?, options)
            })
        };
        interruptibly(py, &options.resources.progress, save).map(|warnings| json!(warnings).to_string())
    }

    fn snapshot(&self, py: Python, path: PathBuf, part: Part, given: &str) -> PyResult<Snapshot> {
        let (options, Part(tensors, training, process, id)) = (&options(given)?, part);
        let (tensors, training) = (tensors.get(), training.get());
        let take = || {
            training.to_save(|training| {
                self.0.snapshot_training(path, &lock(&tensors.0), training, parse(&process)?, &parse(&id)?, options)
            })
        };
        interruptibly(py, &options.resources.progress, take).map(|snapshot| Snapshot(Some(snapshot).into()))
    }

    fn finish(&self, py: Python, path: PathBuf, id: &str, given: &str) -> PyResult<String> {
        let options = &options(given)?;
        interruptibly(py, &options.resources.progress, || self.0.finish(path, &parse(id)?, options))
            .map(|report| json!(report).to_string())
    }

    /// `allocate` is told the outputs, and returns `Tensors` for them.
    fn apply(&self, py: Python, inputs: &Tensors, allocate: &Bound<PyAny>, given: &str) -> PyResult<String> {
        let (options, guard) = (&options(given)?, lock(&inputs.0));
        let inputs: &[Live] = &guard;
        let transform = interruptibly(py, &options.resources.progress, || self.0.transform(inputs, options))?;
        let outputs =
            allocate.call1((json!(transform.outputs().collect::<Vec<_>>()).to_string(),))?.cast_into::<Tensors>()?;
        let outputs = outputs.get();
        interruptibly(py, &options.resources.progress, || transform.run(&mut lock(&outputs.0)))
            .map(|warnings| json!(warnings).to_string())
    }
}

#[pyclass(frozen)]
struct Snapshot(Mutex<Option<crate::Snapshot>>);

#[pymethods]
impl Snapshot {
    fn write(&self, py: Python) -> PyResult<String> {
        let snapshot = lock(&self.0).take();
        Ok(json!(py.detach(|| snapshot.map_or(Ok(vec![]), crate::Snapshot::write))?).to_string())
    }
}

#[pyfunction]
fn read_config(py: Python, path: PathBuf) -> PyResult<(String, String)> {
    let inputs = crate::io::Inputs::default();
    let config = py.detach(|| crate::convert::read_config_with(&path, &inputs))?;
    Ok((config.to_string(), json!(inputs.warnings()).to_string()))
}

#[pyfunction]
fn memory_in(given: &str) -> PyResult<u64> {
    Ok(options(given)?.resources.memory)
}

#[pyfunction]
fn run_command(py: Python, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| crate::run_command(arguments))
}

/// Free the device memory and pinned host memory that mapc keeps between calls.
#[pyfunction]
fn release_gpu_buffers(py: Python) -> PyResult<()> {
    Ok(py.detach(crate::release_gpu_buffers)?)
}

fn empty_torchs_cache() {
    // If this fails, so does the allocation that asked for it, and that error names the cause.
    Python::try_attach(|py| drop(py.import("mapc._memory").and_then(|memory| memory.call_method0("release_cache"))));
}

#[pymodule(name = "_native")]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::commands::{apply, average, check, convert, diff, inspect};
    #[pymodule_export]
    use super::sync::{Buckets, Reshard};
    #[pymodule_export]
    use super::{Plan, Snapshot, Tensors, Training, memory_in, read_config, release_gpu_buffers, run_command};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &Bound<PyModule>) -> PyResult<()> {
        crate::runtime::when_out_of_memory(super::empty_torchs_cache);
        Ok(())
    }
}
