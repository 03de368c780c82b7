//! Moves on an NVIDIA GPU. Each lane has its own stream and pinned buffers, so lanes overlap I/O, transfers and kernels.

mod call;
mod check;
mod driver;
mod entry;
#[cfg(test)]
mod every_kernel;
mod in_place;
mod lane;
mod self_test;
mod table;
#[cfg(test)]
mod test_buffer;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::batch::{Batch, Limits};
use super::{Device, Resources, Source, Target, Task, run_batch};
use crate::error::Result;
use crate::threads::lock;
#[cfg(feature = "python")]
pub use driver::when_out_of_memory;
use driver::{Context, Stream};
use lane::{GpuLane, Spares};
#[cfg(test)]
pub use test_buffer::TestBuffer;

/// Padding and computed buffers up to this size travel with the table.
const SMALL_BYTES: u64 = 64 << 10;

pub struct Gpu {
    ordinal: u32,
    context: Context,
    spares: Mutex<Spares>,
}

static OPEN: Mutex<BTreeMap<u32, Arc<Gpu>>> = Mutex::new(BTreeMap::new());

/// Frees the device memory and pinned host memory that mapc keeps between calls. It may wait for those GPUs.
pub fn release_gpu_buffers() -> Result<()> {
    for gpu in lock(&OPEN).values() {
        let _current = gpu.context.enter()?;
        lock(&gpu.spares).free_buffers();
    }
    Ok(())
}

impl Gpu {
    /// On first use, it loads the kernels and tests them against the CPU.
    pub fn get(ordinal: u32) -> Result<Arc<Self>> {
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let context = Context::open(ordinal)?;
        // If the test fails, its buffers are freed within the context.
        let _current = context.enter()?;
        let gpu = Arc::new(Self { ordinal, context, spares: Mutex::default() });
        self_test::run(&gpu)?;
        open.insert(ordinal, gpu.clone());
        Ok(gpu)
    }

    pub(super) fn lane(&self, limits: Limits) -> Result<GpuLane<'_>> {
        let _current = self.context.enter()?;
        // An earlier job may have had a larger budget, or fewer lanes to share it.
        lock(&self.spares).free_buffers_beyond(limits);
        GpuLane::new(self.context, &self.spares, None, limits)
    }

    /// Does what lies wholly on this GPU on the caller's stream, waits for that stream, and
    /// returns the other tasks. Among those are the checks that found something, to be looked at tile by tile.
    pub(super) fn run_resident<'a>(
        &self,
        tasks: Vec<&'a Task<'a>>,
        resources: &Resources,
    ) -> Result<Vec<&'a Task<'a>>> {
        let device = Device::Cuda(self.ordinal);
        if !tasks.iter().any(|task| task.devices().any(|other| other == device)) {
            return Ok(tasks);
        }
        let is_here = |source: &Source| match source {
            Source::Memory(region) => region.device == device,
            Source::Stored(blob, _) => blob.size() <= SMALL_BYTES,
            Source::Computed(..) => false,
        };
        let limits = Limits { input: usize::MAX, output: 0, preferred: 1 << 19, remote_gap: 0, device };
        let mut batch = Batch::new(limits);
        let (mut rest, mut checked, mut checks) = (Vec::new(), Vec::new(), Vec::new());
        for task in tasks {
            let shape = task.tensors()[0].shape();
            match (task, check::moves_of(task, device)) {
                (Task::Write { target: Target::Memory { device: there, .. }, .. }, _)
                    if *there == device && task.sources().all(is_here) =>
                {
                    batch.add(task, &vec![0; shape.len()], shape);
                }
                (_, Some(moves)) => {
                    checks.extend(moves.into_iter().map(|movement| (movement, checked.len() as u32)));
                    checked.push(task);
                }
                _ => rest.push(task),
            }
        }
        batch.plan_reads();
        let mut lane = GpuLane::new(self.context, &self.spares, Some(Stream::borrowed(resources.stream)), limits)?;
        run_batch(&batch, &mut lane)?;
        resources.progress.advance(batch.bytes);
        let mut rest = in_place::run(rest, device, &mut lane, &resources.progress)?;
        // SAFETY: the moves lie inside the regions of the tasks' tensors.
        let findings = unsafe { lane.check(&checks, checked.len())? };
        // Even if nothing was launched, since the other tasks use other streams.
        lane.wait()?;
        rest.extend(checked.into_iter().zip(findings).filter(|(_, has_found)| *has_found).map(|(task, _)| task));
        Ok(rest)
    }
}
