//! Joins the tensor-parallel ranks of DeepSpeed's AutoTP, by its record of where each piece of a shard belongs.

use std::collections::HashMap;

use indexmap::IndexMap;

use crate::error::Result;
use crate::format::pickle::Ref;
use crate::format::torch::TorchFile;
use crate::format::{Shard, Stored};
use crate::limits;
use crate::mesh::Slot;
use crate::store::{MOMENTS, Tensors};
use crate::tensor::Step;
use crate::view::{dense_strides, unravel};

/// By tensor. It is empty if the files do not say, as those of older versions do not.
pub type Placements = HashMap<String, Option<Placement>>;

#[derive(Clone)]
pub struct Placement {
    shape: Vec<u64>,
    pieces: Vec<Piece>,
}

/// A box of one rank's shard.
#[derive(Clone)]
struct Piece {
    tp: u64,
    shard_shape: Vec<u64>,
    shape: Vec<u64>,
    in_shard: Vec<u64>,
    in_whole: Vec<u64>,
    /// The shard holds the weights times this.
    scale: f64,
}

/// Nothing, unless the run used AutoTP.
pub fn read(model: &TorchFile) -> Option<Placements> {
    model.root().get("ds_config").get("tensor_parallel").get("autotp_size").count().filter(|size| *size > 1)?;
    let record = model.root().get("universal_checkpoint_info").get("affine_map");
    let mut placements = Placements::new();
    for (pattern, described) in record.get("params").pairs().filter(|_| record.get("version").count() == Some(1)) {
        // Each pattern is one name, escaped.
        let name = pattern.text()?.trim_start_matches('^').trim_end_matches('$').replace('\\', "");
        placements.insert(name, placement(described));
    }
    Some(placements)
}

fn placement(described: Ref) -> Option<Placement> {
    let sizes = |value: Ref| value.counts().filter(|sizes| limits::elements(sizes).is_ok());
    let (whole, mut pieces) = (sizes(described.get("logical_shape"))?, Vec::new());
    for (tp, rank) in described.get("ranks").pairs() {
        let shard_shape = sizes(rank.get("shard_shape"))?;
        for piece in rank.get("pieces").items() {
            let shape = sizes(piece.get("shape"))?;
            if shape.contains(&0) {
                continue;
            }
            if pieces.len() >= limits::RANKS as usize {
                return None;
            }
            pieces.push(Piece {
                tp: tp.count()?,
                in_shard: start_of_box(piece.get("dest"), &shape, &shard_shape)?,
                in_whole: start_of_box(piece.get("source"), &shape, &whole)?,
                scale: piece.get("scale").plain().and_then(|scale| scale.as_f64()).unwrap_or(1.0),
                shard_shape: shard_shape.clone(),
                shape,
            });
        }
    }
    Some(Placement { shape: whole, pieces })
}

/// Where an offset and strides put `shape` in a tensor of the shape `outer`, if they describe a box of it.
fn start_of_box(strided: Ref, shape: &[u64], outer: &[u64]) -> Option<Vec<u64>> {
    let (offset, strides) = (strided.at(0).count()?, strided.at(1).counts()?);
    if (shape.len(), strides.len()) != (outer.len(), outer.len()) || offset >= outer.iter().product() {
        return None;
    }
    let (start, dense) = (unravel(offset, outer), dense_strides(outer));
    let fits =
        |axis: usize| (shape[axis] == 1 || strides[axis] == dense[axis]) && start[axis] + shape[axis] <= outer[axis];
    (0..outer.len()).all(fits).then_some(start)
}

/// The whole tensors, or their moments. Those that `placements` lacks are copies on every rank.
pub fn join(tensors: &Tensors, placements: &Placements) -> Result<Tensors> {
    let mut by_name = IndexMap::<&str, Vec<(u32, &Stored)>>::new();
    for (slot, tensor) in &tensors.tensors {
        by_name.entry(&slot.name).or_default().push((slot.rank.tp, tensor));
    }
    let mut joined = Tensors { replicas: tensors.replicas.clone(), ..Tensors::default() };
    joined.faults = tensors.faults.iter().map(|(slot, fault)| (slot.name.as_str().into(), fault.clone())).collect();
    for (name, ranks) in by_name {
        let weight = name.rsplit_once('.').filter(|(_, leaf)| MOMENTS.contains(leaf)).map(|(weight, _)| weight);
        let Some(placement) = placements.get(weight.unwrap_or(name)) else {
            for (tp, tensor) in ranks {
                joined.insert(name.into(), tensor.clone(), &format!("tensor-parallel rank {tp}"))?;
            }
            continue;
        };
        let unusable = || {
            err!(Checkpoint, "AutoTP's record of how {name} is split cannot be followed")
                .help("save the consolidated state dict, with engine.save_16bit_model")
        };
        let placement = placement.as_ref().ok_or_else(unusable)?;
        let (mut places, mut shards) = (Vec::new(), Vec::new());
        for piece in &placement.pieces {
            let held =
                ranks.iter().find(|(tp, tensor)| u64::from(*tp) == piece.tp && tensor.shape() == piece.shard_shape);
            let (_, held) = held.ok_or_else(unusable)?;
            let mut part = held.with_view(held.view.window(&piece.in_shard, &piece.shape));
            if piece.scale != 1.0 {
                if weight.is_some() || piece.scale == 0.0 || !part.dtype.is_castable() {
                    return Err(unusable());
                }
                part = part.then(Step::Divide(piece.scale));
            }
            places.push(format!("tensor-parallel rank {}", piece.tp));
            let boxes = vec![(piece.in_whole.clone(), part)];
            shards.push(Shard { dtype: held.dtype, shape: placement.shape.clone(), boxes, position: None });
        }
        if shards.is_empty() {
            return Err(unusable());
        }
        joined.join(Slot::from(name), places.iter().map(String::as_str).zip(shards).collect())?;
    }
    Ok(joined)
}
