//! Pairs a rank's live tensors with those that a plan gives it, and refuses any that are missing, extra or misshapen.

use std::collections::{HashMap, HashSet};

use super::tensor::Description;
use crate::convert::{Options, encoded};
use crate::error::{Error, Result};
use crate::mesh::{Rank, Slot};
use crate::plan::{Circuit, Op, Wire};
use crate::text;

/// For each tensor that is to be used, its index and its slot. Without a circuit, all are.
pub fn pair(
    circuit: Option<&Circuit>,
    rank: Rank,
    tensors: &[&Description],
    options: &Options,
) -> Result<Vec<(usize, Slot)>> {
    let slots: Vec<Slot> =
        tensors.iter().map(|tensor| Slot::new(&tensor.slot.name, Rank { vp: tensor.slot.rank.vp, ..rank })).collect();
    let dropped = options.leftovers()?.drop;
    let expected: Option<HashMap<&Slot, Wire>> = circuit.map(|circuit| {
        circuit
            .outputs
            .tensors
            .iter()
            .filter(|(slot, _)| Rank { vp: rank.vp, ..slot.rank } == rank)
            .map(|(slot, wire)| (slot, *wire))
            .collect()
    });
    let is_used = |index: &usize| {
        expected
            .as_ref()
            .map_or_else(|| !dropped.is_match(&slots[*index].name), |expected| expected.contains_key(&slots[*index]))
    };
    let (used, others): (Vec<usize>, Vec<usize>) = (0..tensors.len()).partition(is_used);
    let names = |indices: &[usize]| text::list_folded(indices.iter().map(|&index| slots[index].name.as_str()), 6);

    let empty: Vec<usize> = used
        .iter()
        .copied()
        .filter(|&index| tensors[index].whole_shape == [0] && tensors[index].dtype.is_castable())
        .collect();
    if !empty.is_empty() {
        return Err(err!(Checkpoint, "these are empty placeholders, not weights: {}", names(&empty))
            .help("under ZeRO-3 or Gemini, pass the engine or the wrapped model itself, and not its state dict"));
    }
    let (Some(circuit), Some(expected)) = (circuit, expected) else {
        return Ok(used.into_iter().map(|index| (index, slots[index].clone())).collect());
    };
    if !circuit.outputs.mesh.contains(rank) {
        return Err(err!(Usage, "the plan is for {}, which has no {rank:?}", circuit.outputs.mesh)
            .help("compile it with the trainer's degrees"));
    }

    let tied: HashSet<u64> = used.iter().map(|&index| tensors[index].identity).collect();
    let is_extra = |index: &usize| {
        !tensors[*index].is_optional
            && !tied.contains(&tensors[*index].identity)
            && !dropped.is_match(&slots[*index].name)
    };
    let extra: Vec<usize> = others.into_iter().filter(is_extra).collect();
    let misshapen: Vec<usize> = used
        .iter()
        .copied()
        .filter(|&index| tensors[index].whole_shape != circuit.shapes[expected[&slots[index]]])
        .collect();
    let (present, computed): (HashSet<&Slot>, _) = (slots.iter().collect(), computed(circuit));
    let missing = circuit
        .outputs
        .tensors
        .iter()
        .filter(|(slot, wire)| expected.contains_key(slot) && !present.contains(slot) && !computed.contains(wire));
    let missing = text::list_folded(missing.map(|(slot, _)| slot.name.as_str()), 6);

    let (place, mut errors) = (format!("rank {}", circuit.outputs.mesh.describe(rank)), Vec::new());
    let help = "check the rank, and the plan's config, degrees and choices (`mapc list --json` names those)";
    errors.extend(
        (!missing.is_empty())
            .then(|| err!(Map, "the plan gives {place} tensors that it does not have: {missing}").help(help)),
    );
    errors.extend((!extra.is_empty()).then(|| {
        let advice = if extra.iter().any(|&index| encoded::is_lora(&slots[index].name)) {
            "these are a LoRA adapter's: save with lora='adapter' or lora='merge'"
        } else {
            "add rules for them; `drop` is only for what the model can do without"
        };
        err!(Map, "{place} has tensors that the plan does not: {}", names(&extra)).help(advice)
    }));
    errors.extend(misshapen.first().map(|&index| {
        let (found, wanted) = (&tensors[index].whole_shape, &circuit.shapes[expected[&slots[index]]]);
        err!(Map, "{} is {found:?} on {place}, and {wanted:?} in the plan", slots[index].name)
            .note(format!("shapes differ for {}", names(&misshapen)))
            .help(help)
    }));
    Error::all(errors).map(|()| used.into_iter().map(|index| (index, slots[index].clone())).collect())
}

/// The wires whose values the map computes, which a model need not have.
fn computed(circuit: &Circuit) -> HashSet<Wire> {
    let mut wires = HashSet::new();
    for gate in &circuit.gates {
        if matches!(gate.op, Op::Restore(_)) || gate.from.first().is_some_and(|wire| wires.contains(wire)) {
            wires.extend(&gate.to);
        }
    }
    wires
}
