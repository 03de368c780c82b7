//! `Reshard` and `Buckets`, whose messages Python carries.

use std::sync::Arc;

use pyo3::prelude::*;
use serde_json::json;

use super::{Plan, Tensors, interruptibly, options, parse};
use crate::threads::lock;
use crate::{Live, Message, Progress, Result};

/// The peer and size of each message.
type Sizes = Vec<(usize, u64)>;

enum Planned {
    Own(Box<crate::Reshard>),
    InBucket(Arc<crate::Buckets>, usize),
}

#[pyclass(frozen)]
pub struct Reshard(Planned);

impl Reshard {
    fn planned(&self) -> &crate::Reshard {
        match &self.0 {
            Planned::Own(reshard) => reshard,
            Planned::InBucket(all, index) => &all.buckets[*index].reshard,
        }
    }

    fn round(&self, index: usize) -> (&[Message], &[Message]) {
        self.planned().rounds().nth(index).unwrap_or_default()
    }
}

fn only<'l, 'a>(buffers: &'l mut [Live<'a>]) -> Result<&'l mut Live<'a>> {
    buffers.first_mut().ok_or_else(|| err!(Usage, "there is no buffer"))
}

#[pymethods]
impl Reshard {
    #[new]
    fn new(py: Python, from: &Plan, to: &Plan, holdings: &str, me: usize, given: &str) -> PyResult<Self> {
        let plan = || crate::Reshard::new(&from.0, &to.0, &parse::<Vec<_>>(holdings)?, me, &options(given)?);
        interruptibly(py, &Progress::default(), plan).map(|reshard| Self(Planned::Own(reshard.into())))
    }

    /// For each round, the messages to send, and those to receive.
    fn rounds(&self) -> Vec<(Sizes, Sizes)> {
        let sizes = |messages: &[Message]| messages.iter().map(|message| (message.peer, message.bytes)).collect();
        self.planned().rounds().map(|(sent, received)| (sizes(sent), sizes(received))).collect()
    }

    #[staticmethod]
    fn check_holding(plan: &Plan, holding: &str) -> PyResult<()> {
        Ok(parse::<crate::Holding>(holding)?.check_against(&plan.0)?)
    }

    fn check_sources(&self, py: Python, sources: &Tensors, given: &str) -> PyResult<()> {
        let resources = &options(given)?.resources;
        interruptibly(py, &resources.progress, || self.planned().check_sources(&lock(&sources.0), resources))
    }

    fn copy_own(&self, py: Python, sources: &Tensors, targets: &Tensors, given: &str) -> PyResult<()> {
        let resources = &options(given)?.resources;
        let copy = || self.planned().copy_checked(&lock(&sources.0), &mut lock(&targets.0), resources);
        interruptibly(py, &resources.progress, copy)
    }

    fn pack(&self, py: Python, round: usize, sources: &Tensors, buffer: &Tensors, given: &str) -> PyResult<()> {
        let (resources, (sent, _)) = (&options(given)?.resources, self.round(round));
        Ok(py.detach(|| self.planned().pack_all(sent, &lock(&sources.0), only(&mut lock(&buffer.0))?, resources))?)
    }

    fn unpack(&self, py: Python, round: usize, buffer: &Tensors, targets: &Tensors, given: &str) -> PyResult<()> {
        let (resources, (_, received)) = (&options(given)?.resources, self.round(round));
        Ok(py.detach(|| {
            self.planned().unpack_all(received, only(&mut lock(&buffer.0))?, &mut lock(&targets.0), resources)
        })?)
    }
}

#[pyclass(frozen)]
pub struct Buckets(Arc<crate::Buckets>);

#[pymethods]
impl Buckets {
    #[new]
    fn new(py: Python, plan: &Plan, holdings: &str, receivers: Vec<usize>, me: usize, given: &str) -> PyResult<Self> {
        let plan = || crate::Buckets::new(&plan.0, &parse::<Vec<_>>(holdings)?, &receivers, me, &options(given)?);
        interruptibly(py, &Progress::default(), plan).map(|buckets| Self(buckets.into()))
    }

    fn facts(&self) -> String {
        let crate::Buckets { buckets, quantization_config, warnings } = &*self.0;
        let buckets: Vec<_> =
            buckets.iter().map(|bucket| json!({"bytes": bucket.bytes, "tensors": bucket.tensors()})).collect();
        json!({"buckets": buckets, "quantization_config": quantization_config, "warnings": warnings}).to_string()
    }

    fn reshards(&self) -> Vec<Reshard> {
        (0..self.0.buckets.len()).map(|index| Reshard(Planned::InBucket(self.0.clone(), index))).collect()
    }

    fn compute(&self, py: Python, index: usize, buffer: &Tensors, given: &str) -> PyResult<()> {
        let resources = &options(given)?.resources;
        let bucket = self.0.buckets.get(index).ok_or_else(|| err!(Usage, "there is no bucket {index}"))?;
        interruptibly(py, &resources.progress, || bucket.compute(only(&mut lock(&buffer.0))?, resources))
    }
}
