//! Plans the reads of a tile: which moves share one, and which gaps are skipped.

use smallvec::SmallVec;

use super::batch::{ALIGNMENT, Axis, Batch, Move, Place, Runs, Stage};
use super::task::Source;
use super::{Device, gaps};
use crate::error::Result;
use crate::threads;

/// Reads runs of a source, and lays them end to end.
pub struct Read<'a> {
    source: &'a Source,
    runs: Runs,
    pub to: Place,
}

impl Read<'_> {
    pub fn bytes(&self) -> usize {
        self.runs.length * self.runs.count()
    }

    pub fn is_remote(&self) -> bool {
        self.source.is_remote()
    }

    pub fn perform(&self, buffer: &mut [u8]) -> Result<()> {
        let runs = buffer.chunks_mut(self.runs.length).zip(self.runs.offsets());
        threads::call_each(runs, self.is_remote(), |(run, offset)| self.source.read_at(run, offset))
    }
}

fn offset(movement: &Move) -> usize {
    movement.from.address(0, 0)
}

impl<'a> Batch<'a> {
    /// The bytes that could be read in the time that one more call takes.
    fn call_cost(&self, source: &Source) -> usize {
        if source.is_remote() { self.limits.remote_gap } else { gaps::LOCAL }
    }

    /// The time that its reads take, in bytes.
    pub(super) fn cost_of_reads(&self) -> usize {
        let reads = self.stages.iter().flat_map(|stage| &stage.reads);
        reads.map(|read| read.bytes() + read.runs.count() * self.call_cost(read.source)).sum()
    }

    pub fn plan_reads(&mut self) {
        self.plan_computations();
        let mut wanted = std::mem::take(&mut self.wanted);
        wanted.sort_by_key(|(source, movement)| (source.identity().0, offset(movement)));
        let mut rest = wanted.as_slice();
        while let [(source, first), ..] = rest {
            // Moves that interleave in their source, as the column slices of one matrix do, share a read.
            // Over the network, so do those that are merely near.
            let call = self.call_cost(source);
            let (start, reach) = (offset(first), if source.is_remote() { call } else { 0 });
            let (mut end, mut apart, mut count) = (start + 1, 0, 0);
            for (_, movement) in rest.iter().take_while(|(other, _)| other.identity().0 == source.identity().0) {
                let (from, to) = (offset(movement), offset(movement) + movement.span());
                let is_near = from < end || from < end + reach && to - start <= self.limits.input;
                let is_aligned = movement.dtype == first.dtype && (from - start).is_multiple_of(first.sizes().0);
                if !is_near || !is_aligned {
                    break;
                }
                let (runs, _) = runs_of(movement, call);
                (end, apart, count) = (end.max(to), apart + (runs.length + call) * runs.count(), count + 1);
            }
            let (cluster, later) = rest.split_at(count);
            rest = later;
            if count > 1 && end - start <= apart.min(self.limits.input) {
                let (stage, at) = self.read(source, Runs::one(start as u64, end - start));
                for (_, movement) in cluster {
                    stage.moves.push(Move { from: Place::Input(at + offset(movement) - start), ..movement.clone() });
                }
            } else {
                cluster.iter().for_each(|(source, movement)| self.read_alone(source, movement.clone()));
            }
        }
    }

    fn read_alone(&mut self, source: &'a Source, mut movement: Move<'a>) {
        if movement.is_one_run() && self.limits.device == Device::Cpu {
            let runs = Runs::one(offset(&movement) as u64, movement.span());
            return self.stages[0].reads.push(Read { source, runs, to: movement.to });
        }
        let (runs, packed) = runs_of(&movement, self.call_cost(source));
        let (bytes, room) = (runs.length * runs.count(), self.room());
        let outermost = (0..movement.axes.len()).max_by_key(|&axis| movement.axes[axis].from);
        if let Some(outermost) = outermost.filter(|_| bytes > room) {
            let extent = (movement.axes[outermost].extent / bytes.div_ceil(room)).max(1);
            let extent = if extent > 32 { extent - extent % 32 } else { extent };
            return movement.chunks(outermost, extent).for_each(|part| self.read_alone(source, part));
        }
        let (stage, at) = self.read(source, runs);
        (movement.from, movement.axes) = (Place::Input(at), packed);
        stage.moves.push(movement);
    }

    /// How much of the input buffer to fill at a time, so that it is still in the cache when it is moved.
    fn room(&self) -> usize {
        self.limits.input.min(self.limits.preferred.saturating_mul(2))
    }

    fn read(&mut self, source: &'a Source, runs: Runs) -> (&mut Stage<'a>, usize) {
        let bytes = runs.length * runs.count();
        let used = self.stages[self.stages.len() - 1].input;
        let mut at = used.next_multiple_of(ALIGNMENT);
        if used > 0 && at + bytes > self.room() {
            self.stages.push(Stage::default());
            at = 0;
        }
        let last = self.stages.len() - 1;
        let stage = &mut self.stages[last];
        stage.input = at + bytes;
        stage.reads.push(Read { source, runs, to: Place::Input(at) });
        (stage, at)
    }
}

/// The runs that a move needs if gaps of up to `gap` are read through, and its axes once those lie end to end.
fn runs_of(movement: &Move, gap: usize) -> (Runs, SmallVec<[Axis; 4]>) {
    let mut order: SmallVec<[usize; 4]> = (0..movement.axes.len()).collect();
    order.sort_unstable_by_key(|&axis| movement.axes[axis].from);
    let (mut runs, mut packed) = (Runs::one(offset(movement) as u64, movement.sizes().0), movement.axes.clone());
    for axis in order {
        let Axis { extent, from, .. } = movement.axes[axis];
        let bytes = runs.length * runs.count();
        if !runs.repeat(extent, from, gap) {
            packed[axis].from = bytes;
        }
    }
    (runs, packed)
}
