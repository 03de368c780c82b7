//! Merges the adapters of a live Megatron-Bridge model where they are, into each rank's share of their weights.

use std::collections::HashSet;

use super::megatron::is_factor;
use super::product::Product;
use super::settings::Settings;
use crate::convert::casting::Wanted;
use crate::error::Result;
use crate::format::Stored;
use crate::mesh::{Rank, Slot};
use crate::store::Checkpoint;
use crate::view::View;

/// What Bridge puts between the name of an adapted module and those of its tensors.
const WRAPPED: &str = ".to_wrap.";
const FACTORS: [&str; 2] = ["adapter.linear_in.weight", "adapter.linear_out.weight"];

pub fn merge(checkpoint: &mut Checkpoint, settings: &Settings, wanted: &Wanted) -> Result<()> {
    let (all, tp) = (std::mem::take(&mut checkpoint.weights.tensors), checkpoint.mesh.tp);
    let mut used = HashSet::new();
    for (slot, tensor) in all.iter().filter(|(slot, _)| !is_factor(&slot.name)) {
        let (name, mut tensor) = (slot.name.replace(WRAPPED, "."), tensor.clone());
        // An expert's adapter is shared and split in ways of its own, and is left for the check below.
        if let Some((module, "weight")) = slot.name.split_once(WRAPPED).filter(|_| !name.contains(".experts."))
            && let [rows, columns] = *tensor.shape()
        {
            let rank = settings.stated["r"].as_u64().unwrap_or_default();
            let names = FACTORS.map(|factor| format!("{module}.{factor}"));
            // Where a factor is cut otherwise than the weight, it is cut by rows, and the rank needs all of it.
            let factor = |name: &String, shape: [u64; 2]| {
                let share = |tp: u32| all.get(&Slot::new(name, Rank { tp, ..slot.rank }));
                let own = share(slot.rank.tp)?;
                if own.shape() == shape {
                    return Some(own.clone());
                }
                let shares =
                    (0..tp).map(|tp| share(tp).filter(|other| is_like(other, own)).map(|other| other.view.clone()));
                Some(own.with_view(View::concat(shares.collect::<Option<_>>()?, 0)))
                    .filter(|whole| whole.shape() == shape)
            };
            if let (Some(a), Some(b)) = (factor(&names[0], [rank, columns]), factor(&names[1], [rows, rank])) {
                let product =
                    Product { a, b, scale: settings.scale(module, rank)?, is_transposed: false, magnitude: None };
                let dtype = wanted.of(&name).unwrap_or(tensor.dtype);
                tensor = product.added_to(&name.as_str().into(), tensor, dtype).result(0);
                used.extend(names.map(|name| Slot::new(name, slot.rank)));
            }
        }
        checkpoint.weights.tensors.insert(Slot::new(name, slot.rank), tensor);
    }
    match all.keys().find(|slot| is_factor(&slot.name) && !used.contains(slot)) {
        None => Ok(()),
        Some(slot) => Err(err!(Usage, "{} cannot be merged on the way to an engine", slot.name)
            .note("that takes Bridge's plain LoRA with one rank, on modules that are no routed experts")
            .help("save the adapter with Bridge, and convert that with --lora merge")),
    }
}

fn is_like(share: &Stored, other: &Stored) -> bool {
    share.shape().len() == 2 && (share.shape(), share.dtype) == (other.shape(), other.dtype)
}
