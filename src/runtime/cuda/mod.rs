//! Moves on an NVIDIA GPU. Each lane has its own stream and pinned buffers, so lanes overlap I/O, transfers and kernels.

mod driver;
mod self_test;
mod table;

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::batch::{Axis, Batch, Limits, Move, Place, moves};
use super::{Device, Lane, Resources, Source, Target, Task, run_batch};
use crate::dtype::DType;
use crate::error::Result;
use crate::threads::lock;
use driver::{Context, Current, Mirror, Stream};
use table::Table;

/// Padding and computed buffers up to this size travel with the table.
const SMALL_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub struct Gpu {
    ordinal: u32,
    context: Context,
}

impl Gpu {
    /// On first use, it loads the kernel and tests it against the CPU.
    pub fn get(ordinal: u32) -> Result<Self> {
        static OPEN: Mutex<BTreeMap<u32, Gpu>> = Mutex::new(BTreeMap::new());
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(*gpu);
        }
        let gpu = Self { ordinal, context: Context::open(ordinal)? };
        self_test::run(gpu)?;
        open.insert(ordinal, gpu);
        Ok(gpu)
    }

    pub(super) fn lane(self, limits: Limits) -> Result<GpuLane> {
        self.lane_on(Stream::new, limits.input, limits.output)
    }

    fn lane_on(self, stream: impl FnOnce() -> Result<Stream>, input: usize, output: usize) -> Result<GpuLane> {
        let current = self.context.enter()?;
        let (stream, input, output, table) = (stream()?, Mirror::new(input)?, Mirror::new(output)?, Mirror::new(0)?);
        Ok(GpuLane { stream, input, output, table, context: self.context, _current: current })
    }

    /// Does what lies wholly on this GPU in one launch on the caller's stream, waits for that stream, and
    /// returns the other tasks. Among those are comparisons that failed, to be looked at tile by tile.
    pub(super) fn run_resident<'a>(self, tasks: Vec<&'a Task<'a>>, resources: &Resources) -> Result<Vec<&'a Task<'a>>> {
        let device = Device::Cuda(self.ordinal);
        if !tasks.iter().any(|task| task.devices().any(|other| other == device)) {
            return Ok(tasks);
        }
        let is_here = |source: &Source| match source {
            Source::Memory(region) => region.device == device,
            Source::Stored(blob, _) => blob.size() <= SMALL_BYTES,
        };
        let mut batch = Batch::new(Limits { input: usize::MAX, output: 0, preferred: 1 << 19, device });
        let (mut rest, mut compared, mut comparisons) = (Vec::new(), Vec::new(), Vec::new());
        for task in tasks {
            let shape = task.tensors()[0].shape();
            match (task, comparison(task, device)) {
                (Task::Write { target: Target::Memory { device: there, .. }, .. }, _)
                    if *there == device && task.sources().all(is_here) =>
                {
                    batch.add(task, &vec![0; shape.len()], shape);
                }
                (_, Some(moves)) => {
                    comparisons.extend(moves.into_iter().map(|movement| (movement, compared.len() as u32)));
                    compared.push(task);
                }
                _ => rest.push(task),
            }
        }
        batch.plan_reads();
        let input = batch.stages.iter().map(|stage| stage.input).max().unwrap_or(0);
        let mut lane = self.lane_on(|| Ok(Stream::borrowed(resources.stream)), input, 0)?;
        run_batch(&batch, &mut lane)?;
        resources.progress.advance(batch.bytes);
        // SAFETY: the moves lie inside the regions of the tasks' tensors.
        let differing = unsafe { lane.compare(&comparisons, compared.len())? };
        lane.stream.wait()?;
        rest.extend(compared.into_iter().zip(differing).filter(|(_, differs)| *differs).map(|(task, _)| task));
        Ok(rest)
    }
}

/// The moves that compare two tensors where they lie, if one of them is an ordinary strided tensor.
fn comparison<'a>(task: &'a Task, device: Device) -> Option<Vec<Move<'a>>> {
    let Task::Compare { tensors: [a, b], .. } = task else { return None };
    let (term, offset, strides) = b.view.as_strided().filter(|(term, ..)| term.steps.is_empty())?;
    let address = |source: &Source| {
        if let Source::Memory(region) = source {
            Some(region.address()).filter(|_| region.device == device)
        } else {
            None
        }
    };
    let bytes = |elements: u64| (elements * b.dtype.size()) as usize;
    let (to, strides) =
        (Place::Address(address(&term.data)? + bytes(offset)), strides.into_iter().map(bytes).collect::<Vec<_>>());
    let placed = moves(a, &vec![0; strides.len()], a.shape(), to, &strides).into_iter().map(|(source, movement)| {
        let from = Place::Address(movement.from.address(address(source)?, 0));
        movement.steps.is_empty().then_some(Move { from, ..movement })
    });
    placed.collect()
}

/// Fields drop in this order: the stream finishes before its buffers go, and the context is left last.
pub(super) struct GpuLane {
    stream: Stream,
    input: Mirror,
    output: Mirror,
    /// The comparisons' flags, and then the entries.
    table: Mirror,
    context: Context,
    _current: Current,
}

impl GpuLane {
    /// Launches `table` and waits, so that the host may reuse every buffer. It returns which flags were set.
    unsafe fn launch(&mut self, table: &Table, flags: usize) -> Result<Vec<bool>> {
        if table.entries.is_empty() {
            return Ok(vec![false; flags]);
        }
        let (start, entries): (_, &[u8]) = ((4 * flags).next_multiple_of(16), bytemuck::cast_slice(&table.entries));
        let end = start + entries.len();
        if self.table.size() < end {
            self.table = Mirror::new(end.next_multiple_of(16 << 10))?;
        }
        self.table.host()[..start].fill(0);
        self.table.host()[start..end].copy_from_slice(entries);
        self.stream.upload(&mut self.table, end)?;
        // SAFETY: the table was just uploaded, and the caller vouches for what it addresses.
        unsafe {
            self.stream.launch(
                self.context,
                table.blocks,
                self.table.device + start,
                table.entries.len() as u32,
                self.table.device,
            )?
        };
        if flags > 0 {
            self.stream.download(&mut self.table, 0, start)?;
        }
        self.stream.wait()?;
        Ok(self.table.host()[..4 * flags].chunks(4).map(|flag| flag != [0; 4]).collect())
    }

    /// Whether any of the moves with each flag found a difference.
    unsafe fn compare(&mut self, comparisons: &[(Move, u32)], flags: usize) -> Result<Vec<bool>> {
        let mut table = Table::default();
        comparisons.iter().try_for_each(|(movement, flag)| {
            table.add(movement, (self.input.device, self.output.device), Some(*flag))
        })?;
        // SAFETY: the caller vouches for the moves.
        unsafe { self.launch(&table, flags) }
    }
}

impl Lane for GpuLane {
    fn buffers(&mut self, _: usize, _: usize) -> (&mut [u8], &mut [u8]) {
        (self.input.host(), self.output.host())
    }

    unsafe fn execute(&mut self, moves: &[Move], input: usize) -> Result<()> {
        let mut table = Table::default();
        moves.iter().try_for_each(|movement| table.add(movement, (self.input.device, self.output.device), None))?;
        self.stream.upload(&mut self.input, input)?;
        // SAFETY: the caller vouches for the moves.
        unsafe { self.launch(&table, 0).map(drop) }
    }

    fn differ(&mut self, [a, b]: [usize; 2], length: usize) -> Result<bool> {
        let axes = [Axis { extent: length, from: 1, to: 1 }].into_iter().collect();
        let movement = Move { from: Place::Output(a), to: Place::Output(b), axes, dtype: DType::U8, steps: &[] };
        // SAFETY: both ranges are tiles in the output buffer.
        Ok(unsafe { self.compare(&[(movement, 0)], 1)? }[0])
    }

    fn fetch(&mut self, start: usize, length: usize) -> Result<&[u8]> {
        self.stream.download(&mut self.output, start, length)?;
        self.stream.wait()?;
        Ok(&self.output.host()[start..][..length])
    }
}

/// Device memory that a test owns, as a trainer would.
#[cfg(test)]
pub struct TestBuffer(GpuLane);

#[cfg(test)]
impl TestBuffer {
    pub fn new(ordinal: u32, bytes: &[u8]) -> Self {
        let mut lane = Gpu::get(ordinal).unwrap().lane_on(|| Ok(Stream::borrowed(0)), 0, bytes.len()).unwrap();
        lane.output.host().copy_from_slice(bytes);
        // Nothing waits for it here: the runtime has to.
        lane.stream.upload(&mut lane.output, bytes.len()).unwrap();
        Self(lane)
    }

    pub fn address(&self) -> usize {
        self.0.output.device
    }

    pub fn size(&self) -> u64 {
        self.0.output.size() as u64
    }

    /// Through a stream of its own, so that work which is still queued elsewhere shows as missing.
    pub fn bytes(&mut self) -> Vec<u8> {
        let (stream, size) = (Stream::new().unwrap(), self.0.output.size());
        stream.download(&mut self.0.output, 0, size).and_then(|()| stream.wait()).unwrap();
        self.0.output.host().to_vec()
    }
}
