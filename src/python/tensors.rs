//! Live tensors, read straight from the package's objects. Every call has thousands, so they do not go through JSON.

use std::collections::BTreeMap;
use std::sync::Mutex;

use pyo3::prelude::*;
use serde_json::json;

use super::parse;
use crate::live::Description;
use crate::mesh::Slot;
use crate::threads::lock;
use crate::{DType, Device, Extent, Holding, Live, Rank, Result};

/// `mapc._holding.Held`.
#[derive(FromPyObject)]
struct Held {
    name: String,
    rank: BTreeMap<String, u32>,
    whole_shape: Option<Vec<u64>>,
    extent: Option<Start>,
    is_optional: bool,
}

#[derive(FromPyObject)]
enum Start {
    Box {
        #[pyo3(item("box"))]
        corner: Vec<u64>,
    },
    Flat {
        #[pyo3(item("flat"))]
        offset: u64,
    },
}

/// `mapc._memory.Memory`.
#[derive(FromPyObject)]
struct Memory {
    address: usize,
    dtype: String,
    shape: Vec<u64>,
    strides: Vec<u64>,
    gpu: Option<u32>,
    is_writable: bool,
}

/// The Python side keeps their memory alive for as long as it uses this.
#[pyclass(frozen)]
pub struct Tensors(pub Mutex<Vec<Live<'static>>>);

#[pymethods]
impl Tensors {
    /// Each is a `Held`, its `Memory` and its identity.
    #[new]
    fn new(py: Python, described: Vec<Bound<PyAny>>) -> PyResult<Self> {
        let mut tensors = Vec::new();
        for each in described {
            let (held, memory, identity) = each.extract().map_err(|error| unusable(py, error))?;
            tensors.push(live(held, memory, identity)?);
        }
        Ok(Self(tensors.into()))
    }

    fn holding(&self, rank: &str) -> PyResult<String> {
        Ok(json!(Holding::of(parse(rank)?, &lock(&self.0))).to_string())
    }
}

fn unusable(py: Python, mut error: PyErr) -> crate::Error {
    while let Some(cause) = error.cause(py) {
        error = cause;
    }
    err!(Usage, "a tensor's name has to be text, and its rank whole numbers from 0 up: {}", error.value(py))
}

fn live(held: Held, memory: Memory, identity: u64) -> Result<Live<'static>> {
    let along = |axis: &str| held.rank.get(axis).copied().unwrap_or(0);
    let rank = Rank { vp: along("vp"), pp: along("pp"), ep: along("ep"), tp: along("tp") };
    let Some(dtype) = DType::from_torch(&memory.dtype) else {
        bail!(Usage, "{} has the dtype {}, which mapc does not know", held.name, memory.dtype);
    };
    let description = Description {
        slot: Slot { name: held.name, rank },
        dtype,
        whole_shape: held.whole_shape.unwrap_or_else(|| memory.shape.clone()),
        shape: memory.shape,
        strides: memory.strides,
        extent: match held.extent {
            None => Extent::Whole,
            Some(Start::Box { corner }) => Extent::Box(corner),
            Some(Start::Flat { offset }) => Extent::Flat(offset),
        },
        is_optional: held.is_optional,
        identity,
    };
    let device = memory.gpu.map_or(Device::Cpu, Device::Cuda);
    // SAFETY: `mapc._holding.Bound` takes these from objects that it holds on to, after checking their storage.
    unsafe { Live::described(description, memory.address, device, memory.is_writable) }
}
