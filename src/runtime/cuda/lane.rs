//! One thread's stream and buffers on a GPU.
//!
//! Pinning memory is slow, and freeing it waits for the whole device. So buffers grow to what tiles need, and are kept
//! for the next job.

use std::sync::Mutex;

use super::call::{self, Prepared};
use super::driver::{Context, Current, Mirror, Stream};
use super::entry::Kernel;
use super::table::Tables;
use crate::dtype::DType;
use crate::error::Result;
use crate::runtime::Lane;
use crate::runtime::batch::{Axis, Limits, Move, Place};
use crate::runtime::computation::Computation;
use crate::runtime::node::Outcome;
use crate::threads::lock;

/// The most that is kept between jobs, on the device and again on the host.
const KEPT_BYTES: usize = 144 << 20;
const SMALLEST_BUFFER: usize = 16 << 10;

#[derive(Default)]
struct Buffers {
    input: Mirror,
    output: Mirror,
    /// What the kernels report, and then the entries.
    table: Mirror,
}

impl Buffers {
    fn size(&self) -> usize {
        self.input.size() + self.output.size() + self.table.size()
    }
}

/// What lanes have left for later ones.
#[derive(Default)]
pub struct Spares {
    streams: Vec<Stream>,
    buffers: Vec<Buffers>,
}

impl Spares {
    /// The context must be current.
    pub fn free_buffers(&mut self) {
        self.buffers.clear();
    }

    /// Frees those that a lane with `limits` could not have. The context must be current.
    pub fn free_buffers_beyond(&mut self, limits: Limits) {
        self.buffers.retain(|kept| kept.input.size() <= limits.input && kept.output.size() <= limits.output);
    }
}

pub struct GpuLane<'a> {
    stream: Stream,
    owns_stream: bool,
    buffers: Buffers,
    limits: Limits,
    spares: &'a Mutex<Spares>,
    context: Context,
    /// Last, so that the buffers are freed within the context.
    _current: Current,
}

impl<'a> GpuLane<'a> {
    /// Without the caller's `stream`, it has one of its own.
    pub fn new(context: Context, spares: &'a Mutex<Spares>, stream: Option<Stream>, limits: Limits) -> Result<Self> {
        let current = context.enter()?;
        let owns_stream = stream.is_none();
        let stream = match stream.or_else(|| lock(spares).streams.pop()) {
            Some(stream) => stream,
            None => Stream::new()?,
        };
        let buffers = lock(spares).buffers.pop().unwrap_or_default();
        Ok(Self { stream, owns_stream, buffers, limits, spares, context, _current: current })
    }

    pub fn wait(&self) -> Result<()> {
        self.stream.wait()
    }

    /// Whether any of the moves with each flag found a difference.
    ///
    /// # Safety
    /// Every address that the moves reach must be valid.
    pub unsafe fn compare(&mut self, comparisons: &[(Move, u32)], flags: usize) -> Result<Vec<bool>> {
        let mut tables = Tables::default();
        for (movement, flag) in comparisons {
            tables.add(movement, self.addresses(), Some(*flag))?;
        }
        // SAFETY: the caller vouches for the moves.
        unsafe { self.launch_moves(tables, flags) }
    }

    /// Launches all of them before it waits.
    ///
    /// # Safety
    /// Their matrices must be valid, and none may read what another writes.
    pub unsafe fn compute_all(&mut self, calls: &[Prepared]) -> Result<Vec<Outcome>> {
        let (mut launches, mut words) = (Vec::new(), 0);
        for call in calls {
            let Prepared { kernel, blocks, .. } = *call;
            launches.push(Launch { kernel, blocks, entries: 1, bytes: call.arguments(), first_word: words });
            words += call.words;
        }
        // SAFETY: passed on from the caller.
        let report = unsafe { self.launch(&launches, words)? };
        Ok(launches
            .iter()
            .zip(calls)
            .map(|(launch, call)| call::outcome(&report[launch.first_word..][..call.words]))
            .collect())
    }

    fn addresses(&self) -> (usize, usize) {
        (self.buffers.input.device, self.buffers.output.device)
    }

    /// It returns which flags were set.
    unsafe fn launch_moves(&mut self, tables: Tables, flags: usize) -> Result<Vec<bool>> {
        let tables = tables.finish();
        let launches = tables.iter().map(|(kernel, table)| Launch {
            kernel: *kernel,
            blocks: table.blocks,
            entries: table.entries.len() as u32,
            bytes: bytemuck::cast_slice(&table.entries),
            first_word: 0,
        });
        // SAFETY: the caller vouches for what the tables address.
        let words = unsafe { self.launch(&launches.collect::<Vec<_>>(), flags)? };
        Ok(words.into_iter().map(|word| word != 0).collect())
    }

    /// Launches kernels and waits, so that the host may reuse every buffer. It returns the `words` that they report.
    unsafe fn launch(&mut self, launches: &[Launch], words: usize) -> Result<Vec<u32>> {
        if launches.is_empty() {
            return Ok(vec![0; words]);
        }
        let (mirror, report_bytes) = (&mut self.buffers.table, (4 * words).next_multiple_of(16));
        let entry_bytes: usize = launches.iter().map(|launch| launch.bytes.len()).sum();
        grow(mirror, report_bytes + entry_bytes, usize::MAX)?;
        mirror.host()[..report_bytes].fill(0);
        let (mut starts, mut end) = (Vec::new(), report_bytes);
        for launch in launches {
            mirror.host()[end..][..launch.bytes.len()].copy_from_slice(launch.bytes);
            starts.push(end);
            end += launch.bytes.len();
        }
        self.stream.upload(mirror, end)?;

        for (&Launch { kernel, blocks, entries, first_word, .. }, start) in launches.iter().zip(starts) {
            let report = mirror.device + 4 * first_word;
            // SAFETY: the entries were just uploaded, and the caller vouches for what they address.
            unsafe { self.stream.launch(self.context, kernel, blocks, entries, mirror.device + start, report)? };
        }
        if words > 0 {
            self.stream.download(mirror, 0, report_bytes)?;
        }
        self.stream.wait()?;
        Ok(mirror.host()[..4 * words].as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect())
    }
}

struct Launch<'a> {
    kernel: Kernel,
    blocks: u32,
    entries: u32,
    bytes: &'a [u8],
    /// Where among the reported words its own begin.
    first_word: usize,
}

/// Makes room for `size` bytes, and within `limit` for more, so that it is seldom needed. The contents may be lost.
fn grow(mirror: &mut Mirror, size: usize, limit: usize) -> Result<()> {
    if mirror.size() < size {
        // The old one goes first, so that both never count against the budget.
        *mirror = Mirror::default();
        *mirror = Mirror::new(size.max(SMALLEST_BUFFER).next_power_of_two().min(limit).max(size))?;
    }
    Ok(())
}

impl Drop for GpuLane<'_> {
    fn drop(&mut self) {
        // After an error, work may still be queued on the buffers.
        if self.stream.wait().is_err() {
            return;
        }
        let mut spares = lock(self.spares);
        if self.owns_stream {
            spares.streams.push(self.stream);
        }
        let kept: usize = spares.buffers.iter().map(Buffers::size).sum();
        if kept + self.buffers.size() <= KEPT_BYTES {
            spares.buffers.push(std::mem::take(&mut self.buffers));
        }
    }
}

impl Lane for GpuLane<'_> {
    fn buffers(&mut self, input: usize, output: usize) -> Result<(&mut [u8], &mut [u8])> {
        grow(&mut self.buffers.input, input, self.limits.input)?;
        grow(&mut self.buffers.output, output, self.limits.output)?;
        Ok((self.buffers.input.host(), self.buffers.output.host()))
    }

    unsafe fn execute(&mut self, moves: &[Move], input: usize) -> Result<()> {
        let mut tables = Tables::default();
        for movement in moves {
            tables.add(movement, self.addresses(), None)?;
        }
        self.stream.upload(&mut self.buffers.input, input)?;
        // SAFETY: the caller vouches for the moves.
        unsafe { self.launch_moves(tables, 0).map(drop) }
    }

    fn compute(&mut self, computation: &Computation) -> Result<Outcome> {
        let Some(call) = Prepared::new(computation, self.buffers.output.device) else { return Ok(Outcome::default()) };
        // SAFETY: a computation's matrices are all in the output buffer.
        Ok(unsafe { self.compute_all(&[call])? }[0])
    }

    fn differ(&mut self, [a, b]: [usize; 2], length: usize) -> Result<bool> {
        let axes = [Axis { extent: length, from: 1, to: 1 }].into_iter().collect();
        let movement = Move { from: Place::Output(a), to: Place::Output(b), axes, dtype: DType::U8, steps: &[] };
        // SAFETY: both ranges are tiles in the output buffer.
        Ok(unsafe { self.compare(&[(movement, 0)], 1)? }[0])
    }

    fn fetch(&mut self, start: usize, length: usize) -> Result<&[u8]> {
        self.stream.download(&mut self.buffers.output, start, length)?;
        self.stream.wait()?;
        Ok(&self.buffers.output.host()[start..][..length])
    }
}
