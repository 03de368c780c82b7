//! Moves codes and scales as a map has moved the dense weights that they stand for, with no loss.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use indexmap::IndexMap;

use super::decode::Decoded;
use super::weight::{Member, Naming, Record, Weight};
use crate::convert::Equality;
use crate::convert::patches::{Line, Patch, node_of, patches, piece_of};
use crate::dtype::DType;
use crate::error::{Code, Error, Result};
use crate::format::Stored;
use crate::mesh::Slot;
use crate::runtime::Source;
use crate::runtime::node::WHOLE;
use crate::tensor::{Data, Step, Tensor};
use crate::view::{View, dense_strides};

pub const ADVICE: &str = "add --dequantize to write dense weights";

/// Replaces each output that has quantised parts by its codes and scales. What must be equal for that is added to
/// `equalities`.
pub fn follow(
    outputs: Vec<(Slot, Stored)>,
    decoded: &Decoded,
    equalities: &mut Vec<Equality>,
) -> Result<Vec<(Slot, Stored)>> {
    let mut follower = Follower { decoded, equalities, group_indexes: HashMap::new() };
    let mut stored = Vec::new();
    for (slot, tensor) in outputs {
        let mut nodes = tensor.view.pieces.iter().filter_map(|piece| node_of(&piece.source));
        let Some((weight, _)) = nodes.find_map(|node| decoded.matrix_of(node)) else {
            stored.push((slot, tensor));
            continue;
        };
        let members = if is_unchanged(&tensor, weight) {
            weight.stored.clone()
        } else {
            follower.cut(&slot.name, tensor, weight)?
        };
        stored
            .extend(members.into_iter().map(|(naming, member)| (Slot::new(naming.of(&slot.name), slot.rank), member)));
    }
    Ok(stored)
}

/// A cast says which dtype dense weights are to have, and means nothing to codes.
fn is_unchanged(tensor: &Stored, weight: &Weight) -> bool {
    let (ours, theirs) = (&tensor.view.pieces, &weight.dense.view.pieces);
    (tensor.shape(), ours.len()) == (weight.dense.shape(), theirs.len())
        && ours.iter().zip(theirs).all(|(a, b)| {
            (&a.start, a.offset, &a.loops, a.source.data.identity())
                == (&b.start, b.offset, &b.loops, b.source.data.identity())
                && a.source.steps.iter().all(|step| matches!(step, Step::Cast { .. }))
        })
}

fn refusal(name: &str, why: impl std::fmt::Display) -> Error {
    err!(Usage, "{name} cannot stay quantised, since the map {why}")
        .coded(Code::SplitBlock)
        .fact("tensor", name)
        .help(ADVICE)
}

/// The rows of one matrix of an output that have the same columns of one quantised matrix.
struct Band<'a> {
    matrix: u64,
    weight: &'a Weight,
    source: u64,
    is_transposed: bool,
    rows: Vec<Line>,
    columns: Line,
}

struct Follower<'a> {
    decoded: &'a Decoded,
    equalities: &'a mut Vec<Equality>,
    /// Each `g_idx` that has been made, by its length and the size of its groups.
    group_indexes: HashMap<(u64, u64), Source>,
}

impl<'a> Follower<'a> {
    /// The stored tensors of an output that is cut from, or joined of, weights like `first`.
    fn cut(&mut self, name: &str, tensor: Stored, first: &Weight) -> Result<Vec<(Naming, Stored)>> {
        let tensor = if first.is_transposed && tensor.shape().len() > 1 { tensor.transposed() } else { tensor };
        let bands = self.bands(name, &tensor, first)?;
        let (leading, size) = tensor.shape().split_at(tensor.shape().len() - 2);
        let mut stored = Vec::new();
        for (index, member) in first.members.iter().enumerate() {
            let mut versions = versions(name, &bands, index, leading.iter().product(), [size[0], size[1]])?.into_iter();
            let Some(kept) = versions.next() else { continue };
            for other in versions.filter(|other| !other.is_alias_of(&kept)) {
                let complaint =
                    format!("the parts of {name} differ in what would be its one {}", member.naming.of(name));
                if other.shape() != kept.shape() {
                    return Err(err!(Usage, "{complaint}").help(ADVICE));
                }
                self.equalities.push(Equality::required(name, [kept.clone(), other], complaint, ADVICE));
            }
            stored.push((member.naming, member.form.store(kept, leading)?));
        }
        for (naming, record) in &first.records {
            stored.push((*naming, self.record(name, record, &bands, tensor.shape())));
        }
        Ok(stored)
    }

    fn bands(&self, name: &str, tensor: &Stored, first: &Weight) -> Result<Vec<Band<'a>>> {
        let mut bands = IndexMap::<_, Band>::new();
        for Patch { matrix, node, lines: [rows, columns], is_transposed } in
            patches(tensor).map_err(|why| refusal(name, why))?
        {
            let is_like_first = |weight: &Weight| {
                weight.members.len() == first.members.len()
                    && weight.members.iter().zip(&first.members).all(|(ours, theirs)| ours.is_like(theirs))
            };
            let Some((weight, source)) = self.decoded.matrix_of(node).filter(|(weight, _)| is_like_first(weight))
            else {
                return Err(refusal(name, "joins weights that are stored in different ways"));
            };
            if is_transposed && weight.members.iter().any(|member| member.cell[0] != member.cell[1]) {
                return Err(refusal(name, "transposes it, and its blocks are not square"));
            }
            let key = (matrix, Arc::as_ptr(node), is_transposed, columns.clone());
            bands
                .entry(key)
                .or_insert(Band { matrix, weight, source, is_transposed, rows: vec![], columns })
                .rows
                .push(rows);
        }
        Ok(bands.into_values().collect())
    }

    fn record(&mut self, name: &str, record: &Record, bands: &[Band], shape: &[u64]) -> Stored {
        let (leading, size) = shape.split_at(shape.len() - 2);
        match record {
            Record::Shape => shape_tensor(size),
            Record::State(state) => {
                let mut state = state.clone();
                state["shape"] = shape.into();
                let text = state.to_string().into_bytes();
                let length = text.len() as u64;
                Tensor::dense(Source::constant(text), DType::U8, &[length])
            }
            Record::Groups(group, _) => {
                for (_, record) in bands.iter().flat_map(|band| &band.weight.records) {
                    let Record::Groups(_, found) = record else { continue };
                    let expected = self.group_indexes(found.shape(), *group);
                    let complaint = format!("a g_idx for {name} is not in order, though the config has no desc_act");
                    self.equalities.push(Equality::required(name, [found.clone(), expected], complaint, ADVICE));
                }
                self.group_indexes(&[leading, &size[1..]].concat(), *group)
            }
        }
    }

    /// Which group each column is in, for groups of neighbours.
    fn group_indexes(&mut self, shape: &[u64], group: u64) -> Stored {
        let columns = shape[shape.len() - 1];
        let source = self.group_indexes.entry((columns, group)).or_insert_with(|| {
            Source::constant((0..columns).flat_map(|column| ((column / group) as u32).to_le_bytes()).collect())
        });
        let strides: Vec<u64> = dense_strides(shape).iter().map(|stride| u64::from(*stride == 1)).collect();
        Tensor::strided(source.clone(), DType::I32, 0, shape, &strides)
    }
}

/// compressed-tensors' `weight_shape`.
pub fn shape_tensor(size: &[u64]) -> Stored {
    let bytes = size.iter().flat_map(|length| length.to_le_bytes()).collect();
    Tensor::dense(Source::constant(bytes), DType::I64, &[size.len() as u64])
}

/// The stack of one member for an output of `count` matrices of `size`.
///
/// Where weights are joined along an axis on which they have one value, each gives a version, and all must agree.
fn versions(name: &str, bands: &[Band], index: usize, count: u64, size: [u64; 2]) -> Result<Vec<Stored>> {
    let split_block = |member: &Member| {
        let [rows, columns] = member.cell.map(|length| if length == WHOLE { "all".into() } else { length.to_string() });
        let what = if member.is_packed { "share a word" } else { "share a scale" };
        refusal(name, format!("parts or mixes the blocks of {rows} by {columns} that {what}"))
    };
    let mut versions = BTreeMap::<[u64; 2], Stored>::new();
    for band in bands {
        let member = &band.weight.members[index];
        let (mut matrix, mut source_size) = (member.matrix(band.source)?, band.weight.shape.clone());
        source_size.drain(..source_size.len() - 2);
        if band.is_transposed {
            matrix = matrix.transposed();
            source_size.reverse();
        }
        let (mut version, mut shape, mut cells) = ([0, 0], vec![count], Vec::new());
        for (axis, lines) in [&band.rows[..], std::slice::from_ref(&band.columns)].into_iter().enumerate() {
            if member.cell[axis] == WHOLE {
                version[axis] = lines.iter().map(|line| line.start).min().unwrap_or(0);
                shape.push(matrix.shape()[axis]);
                cells.push(vec![Line::run(0, 0, matrix.shape()[axis])]);
            } else {
                let lengths = [size[axis], source_size[axis]];
                shape.push(size[axis].div_ceil(member.cell[axis]));
                cells.push(
                    in_cells(lines, member.cell[axis], lengths, member.is_packed).ok_or_else(|| split_block(member))?,
                );
            }
        }
        let empty = || Tensor { dtype: matrix.dtype, view: View { shape: shape.clone(), pieces: vec![] } };
        let version = versions.entry(version).or_insert_with(empty);
        if version.shape() != shape {
            return Err(split_block(member));
        }
        for rows in &cells[0] {
            version.view.pieces.extend(cells[1].iter().map(|columns| piece_of(&matrix, [rows, columns], band.matrix)));
        }
    }
    if versions.values().any(|version| !version.view.covers_each_element_once()) {
        return Err(split_block(&bands[0].weight.members[index]));
    }
    Ok(versions.into_values().collect())
}

/// The same lines counted in cells, if each cell of the result is one whole cell of the source. `lengths` are those of
/// the two axes, whose last cells may be partial.
fn in_cells(lines: &[Line], cell: u64, lengths: [u64; 2], keeps_order: bool) -> Option<Vec<Line>> {
    if cell == 1 {
        return Some(lines.to_vec());
    }
    // By cell of the result: that of the source, and how many indexes have come from it.
    let (mut whole, mut partial) = (Vec::new(), BTreeMap::<u64, (u64, u64)>::new());
    for (mut start, mut source, mut length) in lines.iter().flat_map(Line::runs) {
        if keeps_order && start % cell != source % cell {
            return None;
        }
        while length > 0 {
            let mut taken = length - length % cell;
            if start.is_multiple_of(cell) && source.is_multiple_of(cell) && taken > 0 {
                whole.push(Line::run(start / cell, source / cell, taken / cell));
            } else {
                taken = length.min(cell - start % cell).min(cell - source % cell);
                let (from, count) = partial.entry(start / cell).or_insert((source / cell, 0));
                if *from != source / cell {
                    return None;
                }
                *count += taken;
            }
            (start, source, length) = (start + taken, source + taken, length - taken);
        }
    }
    for (own, (from, count)) in partial {
        if count != cell.min(lengths[0] - own * cell) || count != cell.min(lengths[1] - from * cell) {
            return None;
        }
        whole.push(Line::run(own, from, 1));
    }
    Some(whole)
}
