//! Groups the tasks that read the same bytes, and picks the tile shape that costs least I/O.

use std::collections::HashMap;

use super::batch::{ALIGNMENT, Batch, Limits};
use super::task::{Source, Task};
use crate::view::unravel;

/// Below this, a member's share of a tile makes its writes too short.
const SHORTEST_WRITE: usize = 256 << 10;

/// Tasks of one shape, which are tiled together so that what they share is read once.
pub struct Group<'a> {
    pub tasks: Vec<&'a Task<'a>>,
    tile: Vec<u64>,
}

pub fn group<'a>(tasks: &[&'a Task<'a>], limits: Limits) -> Vec<Group<'a>> {
    let most_members = (limits.output / (16 * ALIGNMENT)).clamp(1, 64);
    let mut groups: Vec<Group> = Vec::new();
    let mut readers = HashMap::<(usize, &[u64]), Vec<(u64, u64, usize)>>::new();
    for &task in tasks {
        let tensor = &task.tensors()[0];
        let piece = &tensor.view.pieces[0];
        let ((source, base), size) = (piece.source.data.identity(), piece.source.dtype.size());
        let (start, end) = (base + piece.offset * size, base + piece.source_end() * size);
        // Tasks that share bytes come from one rule, so they are never far apart among a source's readers.
        let earlier = readers.entry((source, tensor.shape())).or_default();
        let mut sharing =
            earlier.iter().rev().take(256).filter(|other| other.0 < end && start < other.1).map(|other| other.2);
        match sharing.find(|&index| groups[index].tasks.len() < most_members) {
            Some(index) => groups[index].tasks.push(task),
            None => {
                earlier.push((start, end, groups.len()));
                groups.push(Group { tasks: vec![task], tile: vec![] });
            }
        }
    }
    groups.iter_mut().for_each(|group| group.tile = group.cheapest_tile(limits));
    groups
}

impl Group<'_> {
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
        let origin = vec![0; rows.len()];
        let cost = |tile: &[u64]| {
            let bytes = tile.iter().product::<u64>() as f64 * read_width as f64;
            // A tile that outgrows the cache is moved more slowly.
            let spill = 1.0 + 0.04 * (bytes / limits.preferred as f64).log2().max(0.0);
            Batch::plan(&self.tasks, &origin, tile, limits).cost() as f64 / bytes * spill
        };
        if cost(&plain) < 1.3 {
            return plain;
        }
        let columns = self.source_order();
        let sizes = [usual, (4 * usual).min(most), most];
        let candidates =
            sizes.into_iter().flat_map(|n| [self.slab(&rows, n), self.slab(&columns, n), self.square(&columns, n)]);
        candidates.map(|tile| (cost(&tile), tile)).min_by(|a, b| a.0.total_cmp(&b.0)).map_or(plain, |(_, tile)| tile)
    }

    fn first_piece(&self) -> &crate::view::Piece<std::sync::Arc<crate::tensor::Term<Source>>> {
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
        let size = self.shape()[axis];
        if length >= size {
            return size;
        }
        let loops = self.first_piece().loops.iter().filter(|l| l.axis == axis);
        let block = loops.map(|l| l.step).filter(|step| *step <= length).max().unwrap_or(1);
        let block = if block == 1 && length >= 256 { 64 } else { block };
        // Equal tiles let lanes take turns at a file, where a short one would wait for a long one's write.
        let longest = (length / block * block).max(1);
        size.div_ceil(size.div_ceil(longest)).next_multiple_of(block).min(longest)
    }
}
