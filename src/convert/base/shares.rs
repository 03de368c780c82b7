//! Joins tensor-parallel ranks whose files do not say how they are split, where only one axis gives the base's shape.

use std::collections::HashMap;

use indexmap::IndexMap;

use super::names::{Prefixes, by_name};
use crate::error::Result;
use crate::format::Stored;
use crate::mesh::{Grid, Slot};
use crate::store::{Checkpoint, Tensors};
use crate::text;
use crate::view::View;

/// Parts of the names of modules that hold several projections.
const FUSED: [&str; 9] =
    ["qkv", "query_key_value", "c_attn", "w_pack", "in_proj", "gate_up", "kv_", "w12", "input_linear"];

/// A tensor that the ranks divide.
struct Split<'a> {
    name: &'a str,
    axis: usize,
    shape: &'a [u64],
}

/// The whole model, if the ranks hold shares of any tensor.
pub fn join_shares(checkpoint: &Checkpoint, base: &Checkpoint) -> Result<Option<Checkpoint>> {
    let ranks = checkpoint.mesh.tp;
    // Where the files leave it open, further ranks may be data-parallel copies of the first ones.
    let degrees = (2..=ranks).rev().filter(|tp| *tp == ranks || checkpoint.tp_is_open && ranks.is_multiple_of(*tp));
    for tp in degrees {
        let Ok(regrouped) = checkpoint.with_tp(tp) else { continue };
        if let Some(whole) = join(&regrouped, base)? {
            return Ok(Some(whole));
        }
    }
    Ok(None)
}

fn join(checkpoint: &Checkpoint, base: &Checkpoint) -> Result<Option<Checkpoint>> {
    let mut shares = IndexMap::<Slot, Vec<&Stored>>::new();
    let mut in_order: Vec<_> = checkpoint.weights.tensors.iter().collect();
    in_order.sort_by_key(|(slot, _)| slot.rank.tp);
    for (slot, tensor) in in_order {
        shares.entry(Slot::new(&slot.name, crate::Rank { tp: 0, ..slot.rank })).or_default().push(tensor);
    }
    let prefixes = Prefixes::between(shares.keys().map(|slot| slot.name.as_str()), base.weights.names())?;
    let theirs = by_name(base);
    let mut whole = Tensors { replicas: checkpoint.weights.replicas.clone(), ..Tensors::default() };
    let shapes = theirs.values().map(|(_, tensor)| tensor.shape());
    let vocabularies: Vec<&[u64]> =
        shapes.filter(|shape| shape.first().copied() == base.config["vocab_size"].as_u64()).collect();
    let mut splits = Vec::new();
    for (slot, parts) in &shares {
        let shape = prefixes.translate(&slot.name).and_then(|name| Some(theirs.get(&name)?.1.shape()));
        // A tied head, which the base does not store, is split like the embedding.
        let shape = shape.or_else(|| vocabularies.iter().copied().find(|shape| only_axis(parts, shape).is_some()));
        let Some((axis, shape)) = shape.and_then(|shape| Some((only_axis(parts, shape)?, shape))) else {
            for (tp, part) in parts.iter().enumerate() {
                // Parts of unequal shapes are no copies, so this is not how the ranks are grouped.
                if whole.insert(slot.clone(), (*part).clone(), &format!("tensor-parallel rank {tp}")).is_err() {
                    return Ok(None);
                }
            }
            continue;
        };
        let view = View::concat(parts.iter().map(|part| part.view.clone()).collect(), axis);
        whole.tensors.insert(slot.clone(), parts[0].with_view(view));
        splits.push(Split { name: &slot.name, axis, shape });
    }
    if splits.is_empty() {
        return Ok(None);
    }
    refuse_fused(&splits)?;
    if checkpoint.optimizer.is_some() {
        return Err(err!(Usage, "the base tells how the weights are split, but not the optimizer's state")
            .help("convert the weights alone, without --optimizer"));
    }
    let (mesh, degrees) = (Grid { tp: 1, ..checkpoint.mesh }, Grid { tp: 1, ..checkpoint.degrees });
    let description = format!("{}, joined by the base's shapes", checkpoint.description);
    Ok(Some(Checkpoint { mesh, degrees, description, weights: whole, ..checkpoint.clone() }))
}

/// The axis along which `parts` come to `shape`, while they equal it on all others.
fn only_axis(parts: &[&Stored], shape: &[u64]) -> Option<usize> {
    if parts.len() < 2 || parts.iter().any(|part| part.shape().len() != shape.len() || part.dtype != parts[0].dtype) {
        return None;
    }
    let mut differing = (0..shape.len()).filter(|&axis| parts.iter().any(|part| part.shape()[axis] != shape[axis]));
    let axis = differing.next().filter(|_| differing.next().is_none())?;
    (parts.iter().map(|part| part.shape()[axis]).sum::<u64>() == shape[axis]).then_some(axis)
}

/// Each rank's share of a fused tensor has a piece of every projection in it, in an order that shapes do not tell.
///
/// A plain projection is split into the very length that the next one, split on its other axis, takes in. Only keys
/// and values are narrower than that, and those come in pairs.
fn refuse_fused(splits: &[Split]) -> Result<()> {
    let mut layers = HashMap::<&str, Vec<&Split>>::new();
    for split in splits.iter().filter(|split| split.shape.len() > 1) {
        layers.entry(layer_of(split.name)).or_default().push(split);
    }
    let length = |split: &Split| split.shape[split.axis];
    let is_fused = |split: &&Split| {
        let layer = layer_of(split.name);
        let others = || layers[layer].iter().take(1024).filter(|other| other.name != split.name);
        let is_alone = !layer.is_empty()
            && others().any(|other| other.axis != split.axis)
            && others().all(|other| length(other) != length(split));
        is_alone || FUSED.iter().any(|part| split.name.to_lowercase().contains(part))
    };
    let fused = splits.iter().filter(|split| split.shape.len() > 1).filter(is_fused);
    let names = text::list_folded(fused.map(|split| split.name), 4);
    if names.is_empty() {
        return Ok(());
    }
    Err(err!(Map, "the ranks split {names}, which may be fused from several projections")
        .note("nothing in the files says in which order a rank holds those")
        .help("write a map for it, or let `mapc infer` find one from a save of the untrained model"))
}

/// A name up to its last number.
fn layer_of(name: &str) -> &str {
    let mut rest = name;
    while let Some((start, last)) = rest.rsplit_once('.') {
        if text::is_number(last) {
            return rest;
        }
        rest = start;
    }
    ""
}
