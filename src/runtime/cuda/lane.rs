//! One thread's stream and buffers on a GPU.
//!
//! Pinning memory is slow, and freeing it waits for the whole device. So buffers grow to what tiles need, and are kept
//! for the next job.

use std::sync::Mutex;

use super::call::{self, Prepared};
use super::driver::{Buffer, Context, Current, OnDevice, Pinned, Stream};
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
/// Up to this many plain runs are uploaded straight to their places. For more, one upload and a kernel take fewer calls.
const MOST_DIRECT_UPLOADS: usize = 3;

#[derive(Default)]
struct Buffers {
    /// Transfers take turns at these. The host fills the first while the second may be on the bus.
    staging: [Pinned; 2],
    input: OnDevice,
    output: OnDevice,
    /// What the kernels report, and then the entries.
    table: OnDevice,
    pinned_table: Pinned,
}

impl Buffers {
    /// On the device or on the host, whichever is more.
    fn size(&self) -> usize {
        let pinned = self.staging[0].size() + self.staging[1].size();
        pinned.max(self.input.size() + self.output.size()) + self.table.size()
    }

    fn is_within(&self, limits: Limits) -> bool {
        let largest = self.output.size().max(self.staging[0].size()).max(self.staging[1].size());
        self.input.size() <= limits.input && largest <= limits.output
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
        self.buffers.retain(|kept| kept.is_within(limits));
    }
}

pub struct GpuLane<'a> {
    stream: Stream,
    owns_stream: bool,
    /// Whether queued work may still use the buffers.
    is_busy: bool,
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
        Ok(Self { stream, owns_stream, is_busy: false, buffers, limits, spares, context, _current: current })
    }

    /// For all that is on the stream, the caller's work too.
    pub fn wait(&mut self) -> Result<()> {
        self.stream.wait()?;
        self.is_busy = false;
        Ok(())
    }

    /// Whether any of the moves with each flag [found something](super::check).
    ///
    /// # Safety
    /// Every address that the moves reach must be valid.
    pub unsafe fn check(&mut self, checks: &[(Move, u32)], flags: usize) -> Result<Vec<bool>> {
        let mut tables = Tables::default();
        for (movement, flag) in checks {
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
        (self.buffers.input.address, self.buffers.output.address)
    }

    /// Both grow together, so that a repeated job allocates nothing, whichever of them it begins with.
    fn grow_staging(&mut self, size: usize, limit: usize) -> Result<()> {
        if self.buffers.staging[0].size() < size {
            self.finish()?;
            for buffer in &mut self.buffers.staging {
                grow(buffer, size, limit)?;
            }
        }
        Ok(())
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

    /// It waits for the kernels only if they report any `words`, which it returns.
    unsafe fn launch(&mut self, launches: &[Launch], words: usize) -> Result<Vec<u32>> {
        if launches.is_empty() {
            return Ok(vec![0; words]);
        }
        self.finish()?;
        let report_bytes = (4 * words).next_multiple_of(16);
        let size = report_bytes + launches.iter().map(|launch| launch.bytes.len()).sum::<usize>();
        grow(&mut self.buffers.table, size, usize::MAX)?;
        grow(&mut self.buffers.pinned_table, size, usize::MAX)?;
        let (table, address) = (&mut self.buffers.pinned_table.bytes()[..size], self.buffers.table.address);
        table[..report_bytes].fill(0);
        let (mut starts, mut end) = (Vec::new(), report_bytes);
        for launch in launches {
            table[end..][..launch.bytes.len()].copy_from_slice(launch.bytes);
            starts.push(end);
            end += launch.bytes.len();
        }

        self.is_busy = true;
        // SAFETY: both tables have that size, and are next used after a wait.
        unsafe { self.stream.upload(table, address)? };
        for (&Launch { kernel, blocks, entries, first_word, .. }, start) in launches.iter().zip(starts) {
            let report = address + 4 * first_word;
            // SAFETY: the entries were just uploaded, and the caller vouches for what they address.
            unsafe { self.stream.launch(self.context, kernel, blocks, entries, address + start, report)? };
        }
        if words == 0 {
            return Ok(vec![]);
        }
        // SAFETY: the report is at the start of both tables, and the wait follows.
        unsafe { self.stream.download(address, &mut table[..report_bytes])? };
        self.wait()?;
        let report = &self.buffers.pinned_table.bytes()[..4 * words];
        Ok(report.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect())
    }

    /// Does moves that are all plain runs of the input, with no kernel.
    unsafe fn upload_runs(&mut self, moves: &[Move]) -> Result<()> {
        for movement in moves {
            let (start, length) = (movement.from.address(0, 0), movement.span());
            let to = movement.to.address(0, self.buffers.output.address);
            // SAFETY: the caller vouches for the move, and leaves this buffer alone until the next wait.
            unsafe { self.stream.upload(&self.buffers.staging[0].bytes()[start..][..length], to)? };
        }
        Ok(())
    }

    unsafe fn upload_and_launch(&mut self, moves: &[Move], input: usize) -> Result<()> {
        grow(&mut self.buffers.input, input, self.limits.input)?;
        let mut tables = Tables::default();
        for movement in moves {
            tables.add(movement, self.addresses(), None)?;
        }
        if input > 0 {
            // SAFETY: both have that many bytes, and the caller leaves them alone until the next wait.
            unsafe { self.stream.upload(&self.buffers.staging[0].bytes()[..input], self.buffers.input.address)? };
        }
        // SAFETY: the caller vouches for the moves.
        unsafe { self.launch_moves(tables, 0).map(drop) }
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
fn grow<B: Buffer>(buffer: &mut B, size: usize, limit: usize) -> Result<()> {
    if buffer.size() < size {
        // The old one goes first, so that both never count against the budget.
        *buffer = B::default();
        *buffer = B::new(size.max(SMALLEST_BUFFER).next_power_of_two().min(limit).max(size))?;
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
        if self.buffers.output.size() < output {
            self.finish()?;
            grow(&mut self.buffers.output, output, self.limits.output)?;
        }
        self.grow_staging(input, self.limits.input)?;
        Ok((self.buffers.staging[0].bytes(), &mut []))
    }

    unsafe fn execute(&mut self, moves: &[Move], input: usize) -> Result<()> {
        if moves.is_empty() {
            return Ok(());
        }
        // The last upload ran while the host was reading. After it, its buffer is free for the next reads.
        self.finish()?;
        let is_plain = |movement: &Move| matches!(movement.from, Place::Input(_)) && movement.is_one_run();
        if moves.len() <= MOST_DIRECT_UPLOADS && moves.iter().all(is_plain) {
            // SAFETY: passed on from the caller.
            unsafe { self.upload_runs(moves)? };
        } else {
            // SAFETY: passed on from the caller.
            unsafe { self.upload_and_launch(moves, input)? };
        }
        self.is_busy = true;
        if input > 0 {
            self.buffers.staging.swap(0, 1);
        }
        Ok(())
    }

    fn compute(&mut self, computation: &Computation) -> Result<Outcome> {
        let Some(call) = Prepared::new(computation, self.buffers.output.address) else { return Ok(Outcome::default()) };
        // SAFETY: a computation's matrices are all in the output buffer.
        Ok(unsafe { self.compute_all(&[call])? }[0])
    }

    fn differ(&mut self, [a, b]: [usize; 2], length: usize) -> Result<bool> {
        let axes = [Axis { extent: length, from: 1, to: 1 }].into_iter().collect();
        let movement = Move { from: Place::Output(a), to: Place::Output(b), axes, dtype: DType::U8, steps: &[] };
        // SAFETY: both ranges are tiles in the output buffer.
        Ok(unsafe { self.check(&[(movement, 0)], 1)? }[0])
    }

    fn fetch(&mut self, start: usize, length: usize) -> Result<&[u8]> {
        assert!(start + length <= self.buffers.output.size());
        self.grow_staging(length, self.limits.output)?;
        let to = &mut self.buffers.staging[0].bytes()[..length];
        // SAFETY: the range was just checked, and the wait follows.
        unsafe { self.stream.download(self.buffers.output.address + start, to)? };
        self.wait()?;
        // Downloads take turns too, since they are slower into memory that is still in a core's cache.
        self.buffers.staging.swap(0, 1);
        Ok(&self.buffers.staging[1].bytes()[..length])
    }

    fn finish(&mut self) -> Result<()> {
        if self.is_busy { self.wait() } else { Ok(()) }
    }
}
