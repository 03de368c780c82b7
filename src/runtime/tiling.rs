//! Groups the tasks that read the same bytes, and picks the tile shape that costs least I/O.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::batch::{self, ALIGNMENT, Batch, Indexes, Limits};
use super::node::Node;
use super::task::{Source, Task};
use crate::view::unravel;

/// Below this, a member's share of a tile makes its writes too short.
const SHORTEST_WRITE: usize = 256 << 10;
/// Enough for all experts that lie side by side on one axis.
const MOST_MEMBERS: usize = 4096;

/// Tasks of one shape, which are tiled together so that what they share is read once.
pub struct Group<'a> {
    tasks: Vec<&'a Task<'a>>,
    /// The scales of the codes that the first task computes, with how many codes there are to one on each axis.
    scales: Option<(&'a Task<'a>, [u64; 2])>,
    tile: Vec<u64>,
    indexes: Option<Arc<Indexes<'a>>>,
}

pub fn group<'a>(tasks: &[&'a Task<'a>], limits: Limits) -> Vec<Group<'a>> {
    let most_members = (limits.output / (16 * ALIGNMENT)).clamp(1, MOST_MEMBERS);
    let mut groups: Vec<Group> = Vec::new();
    let mut readers = HashMap::<(usize, &[u64]), Vec<(u64, u64, usize)>>::default();
    let (scales, others): (Vec<&Task>, _) = tasks.iter().partition(|task| matches!(whole_result(task), Some((_, 1..))));
    for task in others {
        let tensor = &task.tensors()[0];
        let (source, Range { start, end }) = tensor.main_span().unwrap_or_default();
        // Tasks that share bytes come from one rule, so they are never far apart among a source's readers.
        let earlier = readers.entry((source, tensor.shape())).or_default();
        let mut sharing =
            earlier.iter().rev().take(256).filter(|other| other.0 < end && start < other.1).map(|other| other.2);
        match sharing.find(|&index| groups[index].tasks.len() < most_members) {
            Some(index) => groups[index].tasks.push(task),
            None => {
                earlier.push((start, end, groups.len()));
                groups.push(Group::of(task));
            }
        }
    }
    add_scales(&mut groups, scales);
    for group in &mut groups {
        let indexes = batch::indexes(group.tasks.iter().flat_map(|task| task.tensors()));
        group.indexes = (!indexes.is_empty()).then(|| indexes.into());
        group.tile = group.cheapest_tile(limits);
    }
    groups
}

/// The node and the index of its result, if the task writes just that.
fn whole_result<'a>(task: &'a Task) -> Option<(&'a Node, usize)> {
    let Task::Write { tensor, .. } = task else { return None };
    let [piece] = &tensor.view.pieces[..] else { return None };
    let Source::Computed(node, result) = &piece.source.data else { return None };
    (tensor.shape() == node.result_shape(*result)).then_some((node, *result))
}

/// Scales go with their codes, so that a weight is read and quantised once for both.
fn add_scales<'a>(groups: &mut Vec<Group<'a>>, scales: Vec<&'a Task<'a>>) {
    let mut codes = HashMap::<*const Node, usize>::default();
    for (index, group) in groups.iter().enumerate() {
        codes.extend(whole_result(group.tasks[0]).map(|(node, _)| (std::ptr::from_ref(node), index)));
    }
    for task in scales {
        if let Some((node, result)) = whole_result(task)
            && let Some(index) = codes.remove(&std::ptr::from_ref(node))
        {
            let ratio = [0, 1].map(|axis| node.results[result].1[axis] / node.results[0].1[axis]);
            groups[index].scales = Some((task, ratio));
        } else {
            groups.push(Group::of(task));
        }
    }
}

impl<'a> Group<'a> {
    fn of(task: &'a Task<'a>) -> Self {
        Self { tasks: vec![task], scales: None, tile: vec![], indexes: None }
    }

    /// The box of size `shape` at `start` in each task, and the scales of the blocks that begin in it.
    pub fn plan(&self, start: &[u64], shape: &[u64], limits: Limits) -> Batch<'a> {
        let mut batch = Batch::new(limits);
        batch.indexes.clone_from(&self.indexes);
        for task in &self.tasks {
            batch.add(task, start, shape);
        }
        if let Some((task, ratio)) = self.scales {
            let first = [0, 1].map(|axis| start[axis].div_ceil(ratio[axis]));
            let count = [0, 1].map(|axis| (start[axis] + shape[axis]).div_ceil(ratio[axis]) - first[axis]);
            if !count.contains(&0) {
                batch.add(task, &first, &count);
            }
        }
        batch.plan_reads();
        batch
    }

    /// How to make a tile smaller: an axis, and a shorter length for it. Rows stay whole for as long as they can.
    pub fn halve(&self, tile: &[u64]) -> Option<(usize, u64)> {
        if let Some(axis) = (0..tile.len()).find(|&axis| tile[axis] > self.grain(axis)) {
            return Some((axis, (tile[axis] / 2).next_multiple_of(self.grain(axis))));
        }
        let axis = tile.iter().position(|length| *length > 1)?;
        Some((axis, tile[axis] / 2))
    }

    /// The length along `axis` of the blocks that are computed as one.
    fn grain(&self, axis: usize) -> u64 {
        let piece = self.first_piece();
        let Source::Computed(node, result) = &piece.source.data else { return 1 };
        let along = match piece.loops.iter().find(|l| l.axis == axis && l.step == 1) {
            Some(innermost) if innermost.stride == node.result_shape(*result)[1] => 0,
            Some(innermost) if innermost.stride == 1 => 1,
            _ => return 1,
        };
        node.grain()[along].div_ceil(node.results[*result].1[along]) * node.span()[along]
    }

    /// Shrinks `tile` until a lane has room for the operands of what the first one computes.
    fn fitted(&self, mut tile: Vec<u64>, limits: Limits) -> Vec<u64> {
        while !self.plan(&vec![0; tile.len()], &tile, limits).fits()
            && let Some((axis, length)) = self.halve(&tile)
        {
            tile[axis] = length;
        }
        tile
    }

    fn shape(&self) -> &[u64] {
        self.tasks[0].tensors()[0].shape()
    }

    fn grid(&self) -> Vec<u64> {
        self.shape().iter().zip(&self.tile).map(|(size, tile)| size.div_ceil(*tile)).collect()
    }

    pub fn tiles(&self) -> usize {
        self.shape().iter().zip(&self.tile).map(|(size, tile)| size.div_ceil(*tile) as usize).product()
    }

    /// The start and shape of a tile.
    pub fn tile(&self, index: usize) -> (Vec<u64>, Vec<u64>) {
        let position = unravel(index as u64, &self.grid());
        let axes = position.iter().zip(&self.tile).zip(self.shape());
        axes.map(|((at, tile), size)| (at * tile, (size - at * tile).min(*tile))).unzip()
    }

    fn cheapest_tile(&self, limits: Limits) -> Vec<u64> {
        let tensors = || self.tasks.iter().flat_map(|task| task.tensors());
        let members = tensors().count();
        let width: usize = tensors().map(|tensor| tensor.dtype.size() as usize).sum();
        let read_width: usize = tensors().map(|tensor| tensor.view.pieces[0].source.dtype.size() as usize).sum();
        let most = (limits.output.saturating_sub(members * ALIGNMENT) / width).max(1) as u64;
        let usual_bytes = limits.preferred.max(members * SHORTEST_WRITE).min(limits.input);
        let usual = ((usual_bytes / width.max(read_width)) as u64).clamp(1, most);

        let rows: Vec<usize> = (0..self.shape().len()).collect();
        let plain = self.slab(&rows, usual);
        if plain == self.shape() {
            return plain;
        }
        let is_computed = matches!(self.first_piece().source.data, Source::Computed(..));
        let fitted = |tile: Vec<u64>| if is_computed { self.fitted(tile, limits) } else { tile };
        let (plain, origin) = (fitted(plain), vec![0; rows.len()]);
        let cost = |tile: &[u64]| {
            let bytes = tile.iter().product::<u64>() as f64 * read_width as f64;
            // A tile that outgrows the cache is moved more slowly, and more so if it is passed over twice.
            let spill = 1.0 + if is_computed { 0.2 } else { 0.04 } * (bytes / limits.preferred as f64).log2().max(0.0);
            self.plan(&origin, tile, limits).cost() as f64 / bytes * spill
        };
        if cost(&plain) < 1.3 {
            return plain;
        }
        let columns = self.source_order();
        let sizes = [usual, (4 * usual).min(most), most];
        let candidates =
            sizes.into_iter().flat_map(|n| [self.slab(&rows, n), self.slab(&columns, n), self.square(&columns, n)]);
        candidates
            .map(fitted)
            .map(|tile| (cost(&tile), tile))
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(plain, |(_, tile)| tile)
    }

    fn first_piece(&self) -> &crate::view::Piece<Arc<crate::tensor::Term<Source>>> {
        &self.tasks[0].tensors()[0].view.pieces[0]
    }

    /// The axes, from the outermost in the source to the innermost.
    fn source_order(&self) -> Vec<usize> {
        let stride = |axis: usize| self.first_piece().loops.iter().filter(|l| l.axis == axis).map(|l| l.stride).min();
        let mut order: Vec<usize> = (0..self.shape().len()).collect();
        order.sort_by_key(|&axis| std::cmp::Reverse(stride(axis).unwrap_or(u64::MAX)));
        order
    }

    /// At most `elements`, with the axes that are last in `order` whole.
    fn slab(&self, order: &[usize], mut elements: u64) -> Vec<u64> {
        let mut tile = vec![1; order.len()];
        for &axis in order.iter().rev() {
            tile[axis] = self.cut(axis, elements);
            elements = if tile[axis] == self.shape()[axis] { elements / tile[axis] } else { 1 };
        }
        tile
    }

    /// As long on the source's innermost axis as on the output's.
    fn square(&self, source_order: &[usize], elements: u64) -> Vec<u64> {
        let (last, innermost) = (source_order.len() - 1, source_order[source_order.len() - 1]);
        let mut tile = vec![1; last + 1];
        tile[innermost] = self.cut(innermost, elements.isqrt());
        if innermost != last {
            tile[last] = self.cut(last, elements / tile[innermost]);
        }
        tile
    }

    /// At most `length` of an axis. It does not cut through a block that is reordered within itself, such as a head.
    fn cut(&self, axis: usize, length: u64) -> u64 {
        let (size, grain) = (self.shape()[axis], self.grain(axis));
        let length = length.max(grain);
        if length >= size {
            return size;
        }
        let loops = self.first_piece().loops.iter().filter(|l| l.axis == axis);
        let block = loops.map(|l| l.step).filter(|step| *step <= length).max().unwrap_or(1);
        let block = if block == 1 && length >= 256 { 64 } else { block };
        let block = block.next_multiple_of(grain);
        // Equal tiles let lanes take turns at a file, where a short one would wait for a long one's write.
        let longest = (length / block * block).max(grain);
        size.div_ceil(size.div_ceil(longest)).next_multiple_of(block).min(longest)
    }
}
