//! The work of one tile: long reads, strided moves in memory, and long writes.

use std::sync::Arc;

use smallvec::SmallVec;

use super::computation::Computation;
use super::reads::Read;
use super::task::{Differs, Sink, Source, Target, Task};
use super::{Device, overflow};
use crate::dtype::DType;
use crate::tensor::{Cause, Step, Tensor};
use crate::view::{PieceIndex, dense_strides};

pub const ALIGNMENT: usize = 64;

/// What one lane may hold, in bytes.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub input: usize,
    pub output: usize,
    /// The size of a tile, unless a larger one saves much I/O.
    pub preferred: usize,
    /// The widest gap that a request over the network reads through.
    pub remote_gap: usize,
    /// Whose memory moves can reach.
    pub device: Device,
}

/// What a tile needs to know of a tensor with many pieces, and cannot afford to find out.
pub struct Index<'a> {
    pieces: PieceIndex,
    cause: Option<&'a Cause>,
}

/// By the tensors' addresses.
pub type Indexes<'a> = foldhash::HashMap<usize, Index<'a>>;

pub fn indexes<'a>(tensors: impl Iterator<Item = &'a Tensor<Source>>) -> Indexes<'a> {
    let entry = |tensor: &'a Tensor<Source>| {
        let index = Index { pieces: PieceIndex::new(&tensor.view)?, cause: overflow::cause(tensor) };
        Some((std::ptr::from_ref(tensor).addr(), index))
    };
    tensors.filter_map(entry).collect()
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Place {
    Input(usize),
    Output(usize),
    Address(usize),
}

impl Place {
    pub fn plus(self, bytes: usize) -> Self {
        match self {
            Self::Input(at) => Self::Input(at + bytes),
            Self::Output(at) => Self::Output(at + bytes),
            Self::Address(at) => Self::Address(at + bytes),
        }
    }

    pub fn address(self, input: usize, output: usize) -> usize {
        match self {
            Self::Input(at) => input + at,
            Self::Output(at) => output + at,
            Self::Address(at) => at,
        }
    }
}

/// One loop of a move, with its strides in bytes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Axis {
    pub extent: usize,
    pub from: usize,
    pub to: usize,
}

/// A strided copy of elements of `dtype`, which go through `steps` on the way.
#[derive(Debug, Clone)]
pub struct Move<'a> {
    pub from: Place,
    pub to: Place,
    /// By falling stride in the destination.
    pub axes: SmallVec<[Axis; 4]>,
    pub dtype: DType,
    pub steps: &'a [Step],
}

impl Move<'_> {
    pub fn result(&self) -> DType {
        self.steps.iter().fold(self.dtype, |dtype, step| step.result(dtype))
    }

    /// The bytes of an element before and after.
    pub fn sizes(&self) -> (usize, usize) {
        (self.dtype.size() as usize, self.result().size() as usize)
    }

    /// Whether its steps do anything. A lone cast to the elements' own dtype does nothing.
    pub fn changes_values(&self) -> bool {
        match self.steps {
            [] => false,
            [Step::Cast { .. }] => self.dtype != self.result(),
            _ => true,
        }
    }

    pub fn elements(&self) -> usize {
        self.axes.iter().map(|axis| axis.extent).product()
    }

    /// Orders the axes, and fuses those that run on without a break on both sides.
    pub fn tidy(mut self) -> Self {
        self.axes.retain(|axis| axis.extent > 1);
        self.axes.sort_unstable_by_key(|axis| std::cmp::Reverse(axis.to));
        self.axes.dedup_by(|inner, outer| {
            let fuses = (outer.from, outer.to) == (inner.from * inner.extent, inner.to * inner.extent);
            if fuses {
                *outer = Axis { extent: outer.extent * inner.extent, ..*inner };
            }
            fuses
        });
        self
    }

    /// The same move in parts of `extent` iterations of one axis.
    pub fn chunks(&self, axis: usize, extent: usize) -> impl Iterator<Item = Self> {
        let whole = self.axes[axis];
        (0..whole.extent).step_by(extent).map(move |first| {
            let mut part =
                Self { from: self.from.plus(first * whole.from), to: self.to.plus(first * whole.to), ..self.clone() };
            part.axes[axis].extent = extent.min(whole.extent - first);
            part.axes.retain(|axis| axis.extent > 1);
            part
        })
    }

    pub fn is_one_run(&self) -> bool {
        let size = self.sizes().0;
        self.steps.is_empty() && self.axes.iter().all(|axis| (axis.from, axis.to) == (size, size))
    }

    /// From the first byte read to the last.
    pub fn span(&self) -> usize {
        self.sizes().0 + self.axes.iter().map(|axis| (axis.extent - 1) * axis.from).sum::<usize>()
    }
}

/// Equally long runs at `first` and at each step of some loops, outermost first.
#[derive(Debug, Clone)]
pub struct Runs {
    pub first: u64,
    pub length: usize,
    pub(super) loops: SmallVec<[(usize, u64); 2]>,
}

impl Runs {
    pub fn one(first: u64, length: usize) -> Self {
        Self { first, length, loops: SmallVec::new() }
    }

    /// Repeats them `extent` times, `stride` bytes apart, and says whether that only made the one run longer, as it does
    /// if the gaps are at most `gap`. The narrowest strides come first.
    pub fn repeat(&mut self, extent: usize, stride: usize, gap: usize) -> bool {
        let reads_through = self.loops.is_empty() && stride <= self.length + gap;
        if reads_through {
            self.length += (extent - 1) * stride;
        } else {
            self.loops.insert(0, (extent, stride as u64));
        }
        reads_through
    }

    pub fn count(&self) -> usize {
        self.loops.iter().map(|(extent, _)| extent).product()
    }

    pub fn offsets(&self) -> impl Iterator<Item = u64> {
        let step = |(offset, rest): (u64, usize), &(extent, stride): &(usize, u64)| {
            (offset + (rest % extent) as u64 * stride, rest / extent)
        };
        (0..self.count()).map(move |index| self.loops.iter().rev().fold((self.first, index), step).0)
    }
}

/// One filling of the input buffer, and the moves that empty it.
#[derive(Default)]
pub struct Stage<'a> {
    pub reads: Vec<Read<'a>>,
    pub moves: Vec<Move<'a>>,
    pub input: usize,
}

/// What becomes of a finished tile.
pub enum Delivery<'a> {
    Write {
        tensor: &'a Tensor<Source>,
        /// Why it is watched for overflow, if it is.
        cause: Option<&'a Cause>,
        sink: Option<&'a dyn Sink>,
        from: Place,
        length: usize,
        runs: Runs,
    },
    /// Into the host's memory, from a GPU.
    Scatter {
        at: usize,
        length: usize,
        movement: Move<'a>,
    },
    Compare {
        starts: [usize; 2],
        length: usize,
        differs: &'a Differs<'a>,
    },
}

pub struct Batch<'a> {
    pub stages: Vec<Stage<'a>>,
    /// They follow the stages, from the last to the first: each is planned before those that it needs.
    pub computations: Vec<Computation<'a>>,
    pub deliveries: Vec<Delivery<'a>>,
    pub bytes: u64,
    pub(super) limits: Limits,
    pub(super) indexes: Option<Arc<Indexes<'a>>>,
    /// How much of the output buffer it takes.
    pub output: usize,
    /// Moves whose source has to be read or computed first. They come `from` an offset in it.
    pub(super) wanted: Vec<(&'a Source, Move<'a>)>,
}

impl<'a> Batch<'a> {
    pub fn new(limits: Limits) -> Self {
        let stages = vec![Stage::default()];
        Self {
            stages,
            computations: vec![],
            deliveries: vec![],
            bytes: 0,
            limits,
            indexes: None,
            output: 0,
            wanted: vec![],
        }
    }

    fn index_of(&self, tensor: &Tensor<Source>) -> Option<&Index<'a>> {
        self.indexes.as_ref()?.get(&std::ptr::from_ref(tensor).addr())
    }

    /// Whether a lane has room for it. Tiles are cut to fit, but for the operands of what they compute.
    pub fn fits(&self) -> bool {
        self.computations.is_empty() || self.output <= self.limits.output
    }

    /// The time that its I/O and arithmetic take, in bytes read.
    pub fn cost(&self) -> usize {
        let writes = self
            .deliveries
            .iter()
            .map(|delivery| if let Delivery::Write { runs, .. } = delivery { runs.count() << 14 } else { 0 });
        let arithmetic = self.computations.iter().map(|computation| computation.shape().iter().product());
        self.cost_of_reads() + writes.chain(arithmetic).sum::<usize>()
    }

    pub fn add(&mut self, task: &'a Task<'a>, start: &[u64], shape: &[u64]) {
        let first = &task.tensors()[0];
        let size = first.dtype.size() as usize;
        let length = shape.iter().product::<u64>() as usize * size;
        let dense: Vec<usize> = dense_strides(shape).iter().map(|&stride| stride as usize * size).collect();
        let assemble = |batch: &mut Self, tensor: &'a Tensor<Source>| {
            let at = batch.reserve(length);
            batch.gather(tensor, start, shape, Place::Output(at), &dense);
            at
        };
        self.bytes += length as u64;
        let delivery = match task {
            Task::Compare { tensors: [a, b], differs } => {
                Delivery::Compare { starts: [assemble(self, a), assemble(self, b)], length, differs: &**differs }
            }
            Task::Write { tensor, target: target @ (Target::Sink(_) | Target::Nowhere) } => {
                let from = self
                    .contiguous_in_host(tensor, start, shape, &dense)
                    .unwrap_or_else(|| Place::Output(assemble(self, tensor)));
                Delivery::Write {
                    tensor,
                    cause: self.index_of(tensor).map_or_else(|| overflow::cause(tensor), |index| index.cause),
                    sink: if let Target::Sink(sink) = target { Some(&**sink) } else { None },
                    from,
                    length,
                    runs: runs_of_box(tensor.shape(), start, shape, size as u64),
                }
            }
            Task::Write { tensor, target: Target::Memory { address, strides, device, .. } } => {
                let to = Place::Address(
                    address + start.iter().zip(strides).map(|(&at, stride)| at as usize * stride).sum::<usize>(),
                );
                if *device == self.limits.device {
                    return self.gather(tensor, start, shape, to, strides);
                }
                let axes = (0..shape.len())
                    .map(|k| Axis { extent: shape[k] as usize, from: dense[k], to: strides[k] })
                    .collect();
                let at = assemble(self, tensor);
                Delivery::Scatter {
                    at,
                    length,
                    movement: Move { from: Place::Output(at), to, axes, dtype: tensor.dtype, steps: &[] }.tidy(),
                }
            }
        };
        self.deliveries.push(delivery);
    }

    /// Where the box is, if it can be written straight from the caller's memory.
    fn contiguous_in_host(
        &self,
        tensor: &Tensor<Source>,
        start: &[u64],
        shape: &[u64],
        dense: &[usize],
    ) -> Option<Place> {
        let [piece] = &tensor.view.pieces[..] else { return None };
        let Source::Memory(region) = &piece.source.data else { return None };
        let moves = moves(tensor, start, shape, Place::Output(0), dense);
        let [(Source::Memory(_), only)] = moves.as_slice() else { return None };
        let is_plain = region.device == Device::Cpu && only.is_one_run();
        is_plain.then(|| Place::Address(only.from.address(region.address(), 0)))
    }

    pub(super) fn gather(
        &mut self,
        tensor: &'a Tensor<Source>,
        start: &[u64],
        shape: &[u64],
        to: Place,
        strides: &[usize],
    ) {
        let index = self.index_of(tensor).map(|index| &index.pieces);
        for (source, movement) in indexed_moves(tensor, index, start, shape, to, strides) {
            if let Some(address) = source.address_on(self.limits.device) {
                let from = Place::Address(movement.from.address(address, 0));
                self.stages[0].moves.push(Move { from, ..movement });
            } else {
                self.wanted.push((source, movement));
            }
        }
    }
}

/// The moves that put a box of `tensor` at `to`. Each comes from `Place::Input` of an offset in its source.
pub fn moves<'a>(
    tensor: &'a Tensor<Source>,
    start: &[u64],
    shape: &[u64],
    to: Place,
    strides: &[usize],
) -> Vec<(&'a Source, Move<'a>)> {
    indexed_moves(tensor, None, start, shape, to, strides)
}

fn indexed_moves<'a>(
    tensor: &'a Tensor<Source>,
    index: Option<&PieceIndex>,
    start: &[u64],
    shape: &[u64],
    to: Place,
    strides: &[usize],
) -> Vec<(&'a Source, Move<'a>)> {
    let pieces = tensor.view.borrowed_window(start, shape, index).into_iter().map(|piece| {
        let (term, size) = (piece.source, piece.source.dtype.size());
        let axes = piece.loops.iter().map(|l| Axis {
            extent: l.extent as usize,
            from: (l.stride * size) as usize,
            to: l.step as usize * strides[l.axis],
        });
        let from = Place::Input((term.data.identity().1 + piece.offset * size) as usize);
        let to = to.plus(piece.start.iter().zip(strides).map(|(&at, stride)| at as usize * stride).sum());
        (&term.data, Move { from, to, axes: axes.collect(), dtype: term.dtype, steps: &term.steps }.tidy())
    });
    pieces.collect()
}

/// Where a box's rows are in a row-major tensor of shape `whole`.
fn runs_of_box(whole: &[u64], start: &[u64], shape: &[u64], size: u64) -> Runs {
    let strides = dense_strides(whole);
    let cut = (0..shape.len()).rfind(|&axis| shape[axis] != whole[axis]).unwrap_or(0);
    Runs {
        first: start.iter().zip(&strides).map(|(at, stride)| at * stride * size).sum(),
        length: (shape[cut..].iter().product::<u64>() * size) as usize,
        loops: (0..cut).map(|axis| (shape[axis] as usize, strides[axis] * size)).collect(),
    }
}
