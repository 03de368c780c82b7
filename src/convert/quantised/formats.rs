//! How each library stores a weight, and what its codes mean.

use std::sync::Arc;

use serde_json::Value;

use super::reader::Reader;
use super::scheme::{Group, Scheme, unknown};
use super::weight::Naming::{self, Beside, Suffix};
use super::weight::{Decoding, E2M1, E5M2, Form, INT8, LOW_FIRST, Member, Record, Weight, as_floats, integers};
use crate::dtype::DType::{self, F8E4M3, F8E5M2, F32, I8, I32, U8};
use crate::error::Result;
use crate::format::Stored;
use crate::runtime::node::{Cell, Codes, Role, WHOLE};
use crate::runtime::{self, Source};
use crate::tensor::{Step, Tensor};

pub const OWN: Naming = Suffix("");
pub const SCALE: Naming = Suffix("_scale");
pub const SCALE_INV: Naming = Suffix("_scale_inv");
pub const PACKED: Naming = Suffix("_packed");
pub const SHAPE: Naming = Suffix("_shape");
const ZERO_POINT: Naming = Suffix("_zero_point");
const QWEIGHT: Naming = Beside("qweight");
const STATES: [Naming; 2] = [Suffix(".quant_state.bitsandbytes__nf4"), Suffix(".quant_state.bitsandbytes__fp4")];

impl Scheme {
    /// The weight whose codes a tensor holds, if it holds any.
    pub fn weight_with_codes(&self, name: &str, dtype: DType) -> Option<String> {
        let is_weight = name.rsplit('.').next().is_some_and(|leaf| !leaf.contains("scale") && !leaf.contains("zero"));
        let own = |is_codes: bool| (is_codes && is_weight).then(|| name.to_owned());
        match self {
            Self::Fp8 { .. } => own(matches!(dtype, F8E4M3 | F8E5M2)),
            Self::Mxfp4 => Suffix("_blocks").weight_of(name),
            Self::CompressedTensors(_) => PACKED.weight_of(name).or(own(matches!(dtype, F8E4M3 | I8))),
            Self::ModelOptNvfp4 { .. } => own(dtype == U8),
            Self::Gptq { .. } | Self::Awq { .. } => QWEIGHT.weight_of(name),
            Self::Bitsandbytes => Suffix(".absmax").weight_of(name),
        }
    }

    pub fn read(&self, reader: Reader) -> Result<Weight> {
        match *self {
            Self::Fp8 { block } => fp8(reader, block),
            Self::Mxfp4 => mxfp4(reader),
            Self::CompressedTensors(ref groups) => compressed_tensors(reader, groups),
            Self::ModelOptNvfp4 { group } => nvfp4(reader, OWN, group, Suffix("_scale_2"), false),
            Self::Gptq { bits, group, zero_offset, is_reordered } => {
                gptq(reader, bits, group, zero_offset, is_reordered)
            }
            Self::Awq { group } => awq(reader, group),
            Self::Bitsandbytes => bitsandbytes(reader),
        }
    }
}

impl Decoding {
    fn scaled(self, reader: &Reader, scales: &Member, index: u64) -> Result<Self> {
        Ok(self.with(Role::Scales, as_floats(&reader.name, scales.matrix(index)?), scales.cell))
    }
}

fn fp8(mut reader: Reader, block: Option<Cell>) -> Result<Weight> {
    let namings = [SCALE_INV, SCALE, Beside("scale"), Beside("qscale_weight")];
    let naming = namings.into_iter().find(|naming| reader.find(*naming).is_some()).unwrap_or(SCALE_INV);
    let matrices: u64 = reader.axes_of(OWN)?.0.iter().product();
    let is_for_rows = reader.take(naming)?.view.elements() > matrices;
    // The shapes cannot tell the size of a block, since the last on each axis may be partial.
    let block = block.unwrap_or(if is_for_rows { [1, WHOLE] } else { [WHOLE, WHOLE] });
    bytes(reader, naming, block, false)
}

/// One code in each byte.
fn bytes(mut reader: Reader, scales: Naming, block: Cell, has_zeros: bool) -> Result<Weight> {
    (reader.leading, reader.size) = reader.axes_of(OWN)?;
    let dtype = reader.take(OWN)?.dtype;
    let codes = reader.packed(OWN, Form::Matrix, [1, 1], dtype)?;
    let scales = reader.scales(scales, Form::Matrix, block)?;
    if has_zeros {
        return Err(unknown(format!("zero points for the unpacked codes of {}", reader.name)));
    }
    reader.finish(false, |reader, index| {
        let decoding = Decoding::of(codes.matrix(index)?, 1).scaled(reader, &scales, index)?;
        let (decoding, codes) = match dtype {
            F8E4M3 => (decoding, Codes::E4m3),
            F8E5M2 => (decoding.table(&E5M2), Codes::Bytes),
            _ => (decoding.table(&INT8), Codes::Bytes),
        };
        Ok(decoding.node(&reader.name, reader.size, codes, reader.dtype))
    })
}

/// The dense tensor is the transpose of what is stored. Turning the codes moves a quarter of the bytes that turning
/// their values would.
fn mxfp4(mut reader: Reader) -> Result<Weight> {
    let (mut leading, [groups, _]) = reader.axes_of(Suffix("_blocks"))?;
    reader.size = [32 * groups, leading.pop().unwrap_or(1)];
    reader.leading = leading;
    let codes = reader.packed(Suffix("_blocks"), Form::Grouped(16), [2, 1], U8)?;
    let scales = reader.scales(Suffix("_scales"), Form::Transposed, [32, 1])?;
    reader.finish(false, |reader, index| {
        let decoding = Decoding::default().with(Role::Main, codes.matrix(index)?, codes.cell).table(&E2M1);
        Ok(decoding.scaled(reader, &scales, index)?.node(&reader.name, reader.size, Codes::NibbleRows, reader.dtype))
    })
}

/// A group's scale is multiplied or divided by one for the whole tensor.
fn nvfp4(mut reader: Reader, naming: Naming, group: u64, global: Naming, divides: bool) -> Result<Weight> {
    let (leading, [rows, bytes]) = reader.axes_of(naming)?;
    (reader.leading, reader.size) = (leading, [rows, 2 * bytes]);
    let codes = reader.packed(naming, Form::Matrix, [1, 2], U8)?;
    let scales = reader.scales(SCALE, Form::Matrix, [1, group])?;
    let global = reader.scales(global, Form::Matrix, [WHOLE, WHOLE])?;
    if scales.stack.dtype != F8E4M3 {
        return Err(reader.damaged(SCALE, format!("is {}, where NVFP4 has {F8E4M3}", scales.stack.dtype)));
    }
    reader.finish(false, |reader, index| {
        let both = Decoding { divides, ..Decoding::of(scales.matrix(index)?, 1).scaled(reader, &global, index)? };
        let both = both.node(&reader.name, reader.cells(scales.cell), Codes::E4m3, F32).result(0);
        let decoding = Decoding::of(codes.matrix(index)?, 2).table(&E2M1).with(Role::Scales, both, scales.cell);
        Ok(decoding.node(&reader.name, reader.size, LOW_FIRST, reader.dtype))
    })
}

fn compressed_tensors(mut reader: Reader, groups: &[Group]) -> Result<Weight> {
    if reader.find(Suffix("_g_idx")).is_some() {
        return Err(unknown(format!("the reordered groups of {}_g_idx", reader.name)));
    }
    let naming = if reader.find(PACKED).is_some() { PACKED } else { OWN };
    let dtype = reader.take(naming)?.dtype;
    let (leading, [rows, stored_columns]) = reader.axes_of(naming)?;
    let columns = match dtype {
        I32 => stated_columns(&mut reader)?,
        U8 => 2 * stored_columns,
        _ => stored_columns,
    };
    (reader.leading, reader.size) = (leading, [rows, columns]);

    // The groups name their modules in several ways, and as the loaded model has them. The tensors tell more surely.
    let is_stored_so = |group: &&Group| match dtype {
        F8E4M3 => group.is_float && group.bits == 8,
        U8 => group.is_float && group.bits == 4,
        I32 => !group.is_float && (columns * group.bits).div_ceil(32) == stored_columns,
        _ => !group.is_float,
    };
    let mut fitting: Vec<&Group> = groups.iter().filter(is_stored_so).collect();
    if fitting.len() > 1 {
        let (scales, has_zeros) = (reader.take(SCALE)?.view.elements(), reader.find(ZERO_POINT).is_some());
        let count = |group: &Group| reader.count() * reader.cells(group.block).iter().product::<u64>();
        fitting.retain(|group| count(group) == scales && group.is_symmetric != has_zeros);
    }
    let [group] = fitting[..] else {
        return Err(reader.damaged(naming, format!("fits {} of the config_groups, and not just one", fitting.len())));
    };
    match dtype {
        U8 => nvfp4(reader, PACKED, group.block[1], Suffix("_global_scale"), true),
        I32 => packed_integers(reader, group),
        _ => bytes(reader, SCALE, group.block, !group.is_symmetric),
    }
}

/// The last word of a row may be padded, so only `weight_shape` tells how many columns there are.
fn stated_columns(reader: &mut Reader) -> Result<u64> {
    let stated = reader.take(SHAPE)?;
    let sizes = if stated.view.elements() <= 16 { runtime::read_numbers(stated)? } else { vec![] };
    reader.records.push((SHAPE, Record::Shape));
    match sizes[..] {
        [.., rows, columns] if rows == reader.axes_of(PACKED)?.1[0] as f64 && (1.0..1e12).contains(&columns) => {
            Ok(columns as u64)
        }
        _ => Err(reader.damaged(SHAPE, format!("says {sizes:?}, which is not the shape of its codes"))),
    }
}

fn packed_integers(mut reader: Reader, group: &Group) -> Result<Weight> {
    let in_word = 32 / group.bits;
    let codes = reader.packed(PACKED, Form::Matrix, [1, in_word], I32)?;
    let scales = reader.scales(SCALE, Form::Matrix, group.block)?;
    let zeros = (!group.is_symmetric).then(|| zero_points(&mut reader, ZERO_POINT, Form::Matrix, in_word, &scales));
    let zeros = zeros.transpose()?;
    let (kind, table) = integers(group.bits, -(1 << (group.bits - 1)));
    reader.finish(false, |reader, index| {
        let mut decoding = Decoding::of(codes.matrix(index)?, in_word).table(&table).scaled(reader, &scales, index)?;
        if let Some(zeros) = &zeros {
            let unpacked = unpack(reader, zeros.matrix(index)?.transposed(), reader.size[0], kind, &table);
            decoding = decoding.with(Role::Zeros, unpacked.transposed(), scales.cell);
        }
        Ok(decoding.node(&reader.name, reader.size, kind, reader.dtype))
    })
}

/// They are like `scales`, with those of neighbouring rows in one word.
fn zero_points(reader: &mut Reader, naming: Naming, form: Form, in_word: u64, scales: &Member) -> Result<Member> {
    if scales.cell[0] != 1 {
        return Err(unknown(format!("zero points for several rows of {}", reader.name)));
    }
    let size = [reader.size[0].div_ceil(in_word), scales.stack.shape()[2]];
    reader.member(naming, form, [in_word, scales.cell[1]], size, Some(I32))
}

/// The first `columns` values in each row of a matrix of words.
fn unpack(reader: &Reader, words: Stored, columns: u64, codes: Codes, table: &Stored) -> Stored {
    let (shape, in_word) = ([words.shape()[0], columns], if codes == Codes::Bytes { 4 } else { 8 });
    Decoding::of(words, in_word).table(table).node(&reader.name, shape, codes, F32).result(0)
}

fn gptq(mut reader: Reader, bits: u64, group: u64, zero_offset: u8, is_reordered: bool) -> Result<Weight> {
    const GROUPS: Naming = Beside("g_idx");
    let (in_word, (leading, [words, rows])) = (32 / bits, reader.axes_of(QWEIGHT)?);
    (reader.leading, reader.size) = (leading, [rows, words * in_word]);
    let codes = reader.packed(QWEIGHT, Form::Transposed, [1, in_word], I32)?;
    // Reordered columns may use any scale, so a share of them keeps all.
    let (cell, groups) = if is_reordered {
        ([1, WHOLE], reader.axes_of(Beside("scales"))?.1[0])
    } else {
        ([1, group], reader.size[1].div_ceil(group))
    };
    let scales = reader.member(Beside("scales"), Form::Transposed, cell, [rows, groups], None)?;
    let zeros = zero_points(&mut reader, Beside("qzeros"), Form::Transposed, in_word, &scales)?;
    let mut indexes = None;
    if is_reordered || reader.find(GROUPS).is_some() {
        let member = reader.packed(GROUPS, Form::Row, [WHOLE, 1], I32)?;
        if !is_reordered {
            reader.remove_last_member();
            reader.records.push((GROUPS, Record::Groups(group, member.stack.clone())));
        }
        indexes = Some(member);
    }
    let ((kind, table), (_, zero_table)) = (integers(bits, 0), integers(bits, zero_offset.into()));
    reader.finish(false, |reader, index| {
        let mut decoding = Decoding::of(codes.matrix(index)?, in_word).table(&table);
        let mut cell = scales.cell;
        if let Some(indexes) = &indexes {
            decoding = decoding.with(Role::Groups, indexes.matrix(index)?, indexes.cell);
            cell = [1, WHOLE];
        }
        let zeros = unpack(reader, zeros.matrix(index)?.transposed(), rows, kind, &zero_table).transposed();
        let scales = as_floats(&reader.name, scales.matrix(index)?);
        let decoding = decoding.with(Role::Scales, scales, cell).with(Role::Zeros, zeros, cell);
        Ok(decoding.node(&reader.name, reader.size, kind, reader.dtype))
    })
}

/// Its rows are the inputs.
fn awq(mut reader: Reader, group: u64) -> Result<Weight> {
    const ORDER: Codes = Codes::Nibbles { order: [0, 4, 1, 5, 2, 6, 3, 7] };
    let (leading, [rows, words]) = reader.axes_of(QWEIGHT)?;
    (reader.leading, reader.size) = (leading, [rows, 8 * words]);
    let codes = reader.packed(QWEIGHT, Form::Matrix, [1, 8], I32)?;
    let scales = reader.scales(Beside("scales"), Form::Matrix, [group, 1])?;
    let zeros = reader.packed(Beside("qzeros"), Form::Matrix, [group, 8], I32)?;
    let (_, table) = integers(4, 0);
    reader.finish(true, |reader, index| {
        let zeros = unpack(reader, zeros.matrix(index)?, reader.size[1], ORDER, &table);
        let decoding = Decoding::of(codes.matrix(index)?, 8).table(&table).scaled(reader, &scales, index)?;
        Ok(decoding.with(Role::Zeros, zeros, scales.cell).node(&reader.name, reader.size, ORDER, reader.dtype))
    })
}

/// Its blocks run through the flattened weight.
fn bitsandbytes(mut reader: Reader) -> Result<Weight> {
    const HIGH_FIRST: Codes = Codes::Nibbles { order: [1, 0, 3, 2, 5, 4, 7, 6] };
    const ABSMAX: Naming = Suffix(".absmax");
    let naming = STATES.into_iter().find(|naming| reader.find(*naming).is_some()).unwrap_or(STATES[0]);
    let stored = reader.take(naming)?;
    let text = if stored.bytes() <= 4096 { runtime::read(stored)? } else { vec![] };
    let mut state: Value = serde_json::from_slice(&text).unwrap_or_default();
    let shape: Vec<u64> = serde_json::from_value(state["shape"].clone()).unwrap_or_default();
    let block = state["blocksize"].as_u64().filter(|block| (2..1 << 31).contains(block) && block.is_multiple_of(2));
    let elements = crate::limits::elements(&shape).unwrap_or(0);
    let (Some((leading, size)), Some(block), 1..) = (shape.split_last_chunk::<2>(), block, elements) else {
        return Err(reader.damaged(naming, "does not give a shape and a blocksize"));
    };
    let has_whole_blocks = size[1].is_multiple_of(block);
    (reader.leading, reader.size) = if has_whole_blocks { (leading.to_vec(), *size) } else { (vec![], [1, elements]) };

    // For FSDP, the bytes may be stored as wider elements.
    let stored = reader.take(OWN)?;
    let size = reader.cells([1, 2]);
    let Some(bytes) = as_bytes(stored).filter(|bytes| bytes.view.elements() == elements.div_ceil(2)) else {
        return Err(reader.damaged(OWN, format!("is {} {:?}, for a weight of {shape:?}", stored.dtype, stored.shape())));
    };
    let stack = Form::Flat(2).stack(bytes, reader.count(), size)?;
    let codes = Member { naming: OWN, form: Form::Flat(2), cell: [1, 2], is_packed: true, stack };
    reader.add(codes.clone());
    let table = reader.member(Suffix(".quant_map"), Form::Row, [WHOLE, WHOLE], [1, 16], None)?;
    let scales = if state["nested_blocksize"].is_null() {
        reader.scales(ABSMAX, Form::Flat(1), [1, block])?
    } else {
        let size = reader.cells([1, block]);
        let flat = nested_scales(&mut reader, naming, &state, elements.div_ceil(block))?;
        let stack = Form::Flat(1).stack(flat, reader.count(), size)?;
        let member = Member { naming: ABSMAX, form: Form::Flat(1), cell: [1, block], is_packed: false, stack };
        reader.add(member.clone());
        member
    };
    if let Some(fields) = state.as_object_mut() {
        fields.retain(|key, _| !key.starts_with("nested_"));
    }
    reader.records.push((naming, Record::State(state)));
    let mut weight = reader.finish(false, |reader, index| {
        let decoding = Decoding::of(codes.matrix(index)?, 2).table(&table.matrix(index)?.cast(F32));
        Ok(decoding.scaled(reader, &scales, index)?.node(&reader.name, reader.size, HIGH_FIRST, reader.dtype))
    })?;
    weight.dense = weight.dense.reshape(&shape)?;
    Ok(weight)
}

/// bitsandbytes' scales, where they are quantised in their turn.
fn nested_scales(reader: &mut Reader, state_naming: Naming, state: &Value, count: u64) -> Result<Stored> {
    let block = state["nested_blocksize"].as_u64().filter(|block| (1..1 << 31).contains(block));
    let (Some(block), Some(offset)) = (block, state["nested_offset"].as_f64()) else {
        return Err(reader.damaged(state_naming, "does not give a nested_blocksize and a nested_offset"));
    };
    let mut row = |suffix, dtype, length: u64| {
        let found = reader.take(Suffix(suffix))?;
        if (found.dtype, found.shape()) != (dtype, &[length]) {
            let what = format!("is {} {:?}, where {dtype} [{length}] belongs", found.dtype, found.shape());
            return Err(reader.damaged(Suffix(suffix), what));
        }
        found.clone().reshape(&[1, length])
    };
    let decoding = Decoding::of(row(".absmax", U8, count)?, 1).table(&row(".nested_quant_map", F32, 256)?);
    let decoding = decoding.with(Role::Scales, row(".nested_absmax", F32, count.div_ceil(block))?, [1, block]);
    Ok(decoding.node(&reader.name, [1, count], Codes::Bytes, F32).result(0).then(Step::Add(offset)))
}

/// The same bytes as one row of them, if every piece is a plain run in a file.
fn as_bytes(tensor: &Stored) -> Option<Stored> {
    let mut flat = tensor.clone().reshape(&[tensor.view.elements()]).ok()?.view;
    if tensor.dtype == U8 {
        return Some(tensor.with_view(flat));
    }
    flat.pieces.sort_by_key(|piece| piece.start[0]);
    let (size, mut runs) = (tensor.dtype.size(), Vec::new());
    for piece in &flat.pieces {
        let is_run = piece.loops.iter().all(|l| (l.step, l.stride) == (1, 1)) && piece.source.steps.is_empty();
        let Source::Stored(blob, start) = &piece.source.data else { return None };
        let source = Source::Stored(Arc::clone(blob), start + piece.offset * size);
        runs.push(is_run.then(|| Tensor::dense(source, U8, &[piece.elements() * size]).view)?);
    }
    (!runs.is_empty()).then(|| Tensor { dtype: U8, view: crate::view::View::concat(runs, 0) })
}
