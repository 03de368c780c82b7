//! Carries out copies and comparisons within a memory budget. It never sees a tensor's name.
//!
//! `tiling` cuts tasks into boxes, `batch` turns a box into reads, strided moves and writes, and a
//! [`Lane`] of the CPU or of a GPU does the moves. Where a box has pieces of a `node`, `computation` adds the arithmetic.

mod batch;
mod computation;
pub mod cpu;
mod cuda;
#[cfg(test)]
mod formula_properties;
mod gaps;
pub mod node;
pub mod overflow;
#[cfg(test)]
mod properties;
mod reads;
pub mod sample;
mod task;
mod tiling;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub use cuda::release_gpu_buffers;
#[cfg(feature = "python")]
pub use cuda::when_out_of_memory;
pub use task::{Region, Sink, Source, Target, Task};

use crate::error::{Error, Result};
use crate::tensor::Tensor;
use crate::text;
use crate::threads::{self, Crew};
use batch::{Batch, Delivery, Limits, Move, Place};
use computation::Computation;
use node::Outcome;
use tiling::Group;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Where tensors are, or where the work on them is done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// This process's own memory.
    #[default]
    Cpu,
    /// The GPU of that ordinal.
    Cuda(u32),
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text::numbers_in(text, "cuda:#")) {
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some([ordinal])) => Ok(Self::Cuda(ordinal)),
            _ => Err(err!(Usage, "unknown device `{text}`").help("use cpu, cuda or cuda:N")),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// Lets another thread watch a job, or stop it. Clones share their state.
#[derive(Debug, Clone, Default)]
pub struct Progress(Arc<(AtomicU64, AtomicU64, AtomicBool)>);

impl Progress {
    /// Bytes done, and bytes known to be needed.
    pub fn bytes(&self) -> (u64, u64) {
        (self.0.0.load(Ordering::Relaxed), self.0.1.load(Ordering::Relaxed))
    }

    /// Makes the job fail soon with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn cancel(&self) {
        self.0.2.store(true, Ordering::Relaxed);
    }

    pub(crate) fn expect(&self, bytes: u64) {
        self.0.1.fetch_add(bytes, Ordering::Relaxed);
    }

    fn advance(&self, bytes: u64) {
        self.0.0.fetch_add(bytes, Ordering::Relaxed);
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.0.2.load(Ordering::Relaxed) { Err(err!(Interrupted, "interrupted")) } else { Ok(()) }
    }
}

/// What a job may use.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Resources {
    /// The most bytes for all buffers together; 256 MiB by default.
    pub memory: u64,
    /// By default one for each core, up to 16, and more where storage keeps them waiting.
    pub threads: Option<usize>,
    /// Where files are worked on. Tensors that are on a GPU are always handled there.
    pub device: Device,
    /// The `CUstream` that orders the caller's work on its GPU tensors; 0 is the default stream.
    pub stream: usize,
    /// Shared with whoever watches or cancels the job.
    pub progress: Progress,
}

impl Default for Resources {
    fn default() -> Self {
        Self { memory: 256 << 20, threads: None, device: Device::Cpu, stream: 0, progress: Progress::default() }
    }
}

impl Resources {
    /// Fails if the device cannot be used, before any output is begun.
    pub(crate) fn check(&self) -> Result<()> {
        if self.memory < 4096 || self.threads == Some(0) {
            bail!(Usage, "--memory must be at least 4KiB, and --threads at least 1");
        }
        if let Device::Cuda(ordinal) = self.device { cuda::Gpu::get(ordinal).map(drop) } else { Ok(()) }
    }

    /// How many lanes to run, and what each may hold.
    fn share(&self, device: Device, tasks: &[&Task], cores: usize) -> (Crew, Limits) {
        let memory = usize::try_from(self.memory).unwrap_or(usize::MAX);
        let computes = || tasks.iter().flat_map(|task| task.tensors()).any(Tensor::is_computed);
        let (usual, preferred, largest) = match device {
            // Requests wait far longer than they work, so their number depends on the memory and not on the cores.
            _ if tasks.iter().any(|task| task.is_remote()) => ((memory / (16 * MIB)).clamp(4, 64), 4 * MIB, 16 * MIB),
            Device::Cpu => (cores.min(16), 512 * KIB, if computes() { 24 * MIB } else { 32 * MIB }),
            // While one lane reads, a second can be on the bus and a third writing. An adapter's factor can take MiBs.
            Device::Cuda(_) if computes() => (cores.clamp(3, 8), 8 * MIB, 16 * MIB),
            // It takes a dozen cores to fill the bus from the page cache, but smaller tiles would lose what they gain.
            Device::Cuda(_) => (cores.clamp(3, (memory / (16 * MIB)).clamp(8, 16)), 2 * MIB, 8 * MIB),
        };
        let lanes = self.threads.unwrap_or(usual).clamp(1, (memory / (256 * KIB)).max(1));
        // A GPU's lane has as much pinned memory as it has on the device.
        let each = (memory / lanes / if device == Device::Cpu { 1 } else { 2 }).min(largest);
        let input = if preferred > MIB { each / 2 } else { (each / 3).min(8 * MIB) };
        let may_grow = self.threads.is_none() && device == Device::Cpu;
        let crew =
            Crew { first: lanes, most: if may_grow { (memory / each).clamp(lanes, lanes.max(32)) } else { lanes } };
        (
            crew,
            Limits { input, output: each - input, preferred: preferred.min(input), remote_gap: gaps::REMOTE, device },
        )
    }
}

/// One thread's buffers, and the processor that moves bytes between them.
trait Lane {
    /// Where reads land, and where tiles are put together, with at least those sizes. A buffer that has to grow may
    /// lose its contents. The second is empty if the host cannot reach it.
    fn buffers(&mut self, input: usize, output: usize) -> Result<(&mut [u8], &mut [u8])>;

    /// Does `moves`, which draw on the first `input` bytes of the input buffer. They may still be under way afterwards,
    /// so the next reads have to ask for a buffer again.
    ///
    /// # Safety
    /// Every address that the moves reach must be valid, and those written must not be in use elsewhere.
    unsafe fn execute(&mut self, moves: &[Move], input: usize) -> Result<()>;

    /// Computes results in the output buffer from the operands that are there.
    fn compute(&mut self, computation: &Computation) -> Result<Outcome>;

    /// Whether two ranges of the output buffer differ.
    fn differ(&mut self, starts: [usize; 2], length: usize) -> Result<bool>;

    /// A range of the output buffer, with all moves done.
    fn fetch(&mut self, start: usize, length: usize) -> Result<&[u8]>;

    /// Waits for the moves that are under way.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Runs all of `tasks`, in no particular order.
pub fn run(tasks: &[Task], resources: &Resources) -> Result<()> {
    run_with_gap(tasks, resources, |_| gaps::REMOTE)
}

/// The same for tasks that want only a share of their files, which they keep to as far as requests allow.
pub fn run_share(tasks: &[Task], resources: &Resources) -> Result<()> {
    run_with_gap(tasks, resources, gaps::for_a_share)
}

fn run_with_gap(tasks: &[Task], resources: &Resources, remote_gap: fn(&[&Task]) -> usize) -> Result<()> {
    let mut tasks: Vec<&Task> = tasks.iter().filter(|task| task.bytes() > 0).collect();
    let mut devices = tasks.iter().flat_map(|task| task.devices()).filter(|device| *device != Device::Cpu);
    let device = devices.next().unwrap_or(resources.device);
    if let Some(other) = devices.find(|other| *other != device) {
        return Err(err!(Usage, "tensors are on both {device} and {other}").help("move them to one GPU"));
    }
    let (lanes, mut limits) = resources.share(device, &tasks, threads::cores());
    limits.remote_gap = remote_gap(&tasks.iter().copied().filter(|task| task.is_remote()).collect::<Vec<_>>());
    match device {
        Device::Cpu => run_tiles(&tasks, lanes, limits, &resources.progress, || Ok(cpu::CpuLane::default())),
        Device::Cuda(ordinal) => {
            let gpu = cuda::Gpu::get(ordinal)?;
            tasks = gpu.run_resident(tasks, resources)?;
            run_tiles(&tasks, lanes, limits, &resources.progress, || gpu.lane(limits))
        }
    }
}

fn run_tiles<L: Lane>(
    tasks: &[&Task],
    lanes: Crew,
    limits: Limits,
    progress: &Progress,
    lane: impl Fn() -> Result<L> + Sync,
) -> Result<()> {
    let groups = tiling::group(tasks, limits);
    let ends: Vec<usize> = groups
        .iter()
        .scan(0, |end, group| {
            *end += group.tiles();
            Some(*end)
        })
        .collect();
    let work = |lane: &mut L, tile: usize| {
        progress.check()?;
        let index = ends.partition_point(|end| *end <= tile);
        let group: &Group = &groups[index];
        let (start, shape) = group.tile(tile + group.tiles() - ends[index]);
        run_tile(group, &start, &shape, limits, progress, lane)
    };
    threads::for_each_and_finish(ends.last().copied().unwrap_or(0), lanes, lane, work, L::finish)
}

/// A tile whose operands are too large for the lane is done in parts.
fn run_tile(
    group: &Group,
    start: &[u64],
    shape: &[u64],
    limits: Limits,
    progress: &Progress,
    lane: &mut impl Lane,
) -> Result<()> {
    let batch = group.plan(start, shape, limits);
    if batch.fits() {
        run_batch(&batch, lane)?;
        progress.advance(batch.bytes);
        return Ok(());
    }
    let Some((axis, length)) = group.halve(shape) else {
        let (name, needed) = (&batch.computations[0].node.name, text::size(batch.output as u64));
        return Err(err!(Usage, "the smallest part of {name} that can be computed takes {needed}")
            .note(format!("each thread has {} for that", text::size(limits.output as u64)))
            .help("raise --memory, or lower --threads"));
    };
    drop(batch);
    let (mut start, mut part) = (start.to_vec(), shape.to_vec());
    part[axis] = length;
    run_tile(group, &start, &part, limits, progress, lane)?;
    start[axis] += length;
    part[axis] = shape[axis] - length;
    run_tile(group, &start, &part, limits, progress, lane)
}

fn run_batch(batch: &Batch, lane: &mut impl Lane) -> Result<()> {
    for stage in &batch.stages {
        let (input, output) = lane.buffers(stage.input, batch.output)?;
        let (input, output) = (input.as_mut_ptr_range(), output.as_mut_ptr_range());
        let [input, output] = [input, output].map(|buffer| buffer.start as usize..buffer.end as usize);
        let are_requests = stage.reads.len() > 1 && stage.reads.iter().any(|read| read.is_remote());
        threads::call_each(&stage.reads, are_requests, |read| {
            let start = read.to.address(input.start, output.start);
            let room = match read.to {
                Place::Input(_) => input.end,
                Place::Output(_) => output.end,
                Place::Address(_) => usize::MAX,
            };
            assert!(start + read.bytes() <= room, "a read was planned outside its lane's buffers");
            // SAFETY: it is inside a buffer of this lane, or is a run inside a target's region, which `Target::memory`
            // checked. No other read of the stage, and no other tile, has any of its bytes.
            read.perform(unsafe { std::slice::from_raw_parts_mut(start as *mut u8, read.bytes()) })
        })?;
        // SAFETY: moves stay inside this lane's buffers and the tasks' regions, and tiles do not overlap.
        unsafe { lane.execute(&stage.moves, stage.input)? };
    }
    for computation in batch.computations.iter().rev() {
        computation.node.take_in(lane.compute(computation)?, computation.shape().iter().product())?;
        // SAFETY: these go from the results, in the output buffer, to places like those of the stages' moves.
        unsafe { lane.execute(&computation.moves, 0)? };
    }
    for delivery in &batch.deliveries {
        match delivery {
            Delivery::Write { tensor, cause, sink, from, length, runs } => {
                let bytes = match *from {
                    // SAFETY: this is a run inside a source's region, which lives as long as its task.
                    Place::Address(at) => unsafe { std::slice::from_raw_parts(at as *const u8, *length) },
                    Place::Input(at) | Place::Output(at) => lane.fetch(at, *length)?,
                };
                for (run, offset) in bytes.chunks(runs.length).zip(runs.offsets()) {
                    if let Some(cause) = cause {
                        overflow::check(tensor, cause, run, offset)?;
                    }
                    if let Some(sink) = sink {
                        sink.write_at(run, offset)?;
                    }
                }
            }
            Delivery::Scatter { at, length, movement } => {
                let tile = lane.fetch(*at, *length)?;
                // SAFETY: the move reads this dense tile, and writes its own box of a checked target.
                unsafe { cpu::perform(movement, tile.as_ptr(), movement.to.address(0, 0) as *mut u8) };
            }
            Delivery::Compare { starts, length, differs } => {
                if lane.differ(*starts, *length)? {
                    let both = lane.fetch(starts[0], starts[1] - starts[0] + length)?;
                    differs(&both[..*length], &both[both.len() - length..])?;
                }
            }
        }
    }
    Ok(())
}

/// The bytes of a tensor that is small enough to hold.
pub fn read(tensor: &Tensor<Source>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; tensor.bytes() as usize];
    let task = Task::Write { tensor: tensor.clone(), target: Target::slice(&mut bytes, tensor)? };
    // Buffers grow only to what a tile needs, which for a computed tensor can be far more than its own size.
    run(&[task], &Resources { threads: Some(1), ..Resources::default() })?;
    Ok(bytes)
}

/// The same, as numbers. Types that mapc cannot cast give nothing.
pub fn read_numbers(tensor: &Tensor<Source>) -> Result<Vec<f64>> {
    Ok(cpu::numbers(&read(tensor)?, tensor.dtype).collect())
}
