//! Takes Adam's moments, master weights and groups along the way of their weights.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::{Equality, Lowered, Options, Route};
use crate::compile::Parameter;
use crate::dtype::DType;
use crate::error::Result;
use crate::format::Stored;
use crate::mesh::{Grid, Slot};
use crate::plan::{Casting, Circuit, Role};
use crate::store::{Checkpoint, Group, MOMENTS, Optimizer, Store, Tensors};

/// How a checkpoint's tensors reach the output.
pub struct Ways<'a> {
    pub weights: &'a Circuit,
    /// If it differs from that of the weights.
    pub moments: Option<&'a Circuit>,
    /// The layout's, in the model's order. Empty if there is no layout.
    pub parameters: &'a [Parameter],
    pub left_out: &'a [String],
}

impl<'a> Ways<'a> {
    pub fn of(route: &'a Route) -> Self {
        let (weights, moments) = (&route.circuit, route.moments_circuit.as_ref());
        Self { weights, moments, parameters: &route.parameters, left_out: &route.left_out }
    }
}

impl Lowered {
    /// Adds the checkpoint's optimizer, if it has one, to the lowered weights.
    pub fn carry_optimizer(&mut self, checkpoint: &Checkpoint, ways: &Ways, options: &Options) -> Result<()> {
        let Some(optimizer) = checkpoint.optimizer.clone() else { return Ok(()) };
        let source = resolved(optimizer, checkpoint, ways)?;
        let circuit = ways.moments.unwrap_or(ways.weights);
        let moments = self.moments(circuit, &source)?;
        let masters = self.masters(ways.weights, &source, &checkpoint.weights, options)?;
        let groups = regrouped(circuit, &source, &moments);
        for tensors in [&source.moments, &source.masters] {
            self.equalities.extend(Equality::of_replicas(tensors, |_| true));
        }
        self.optimizer = Some(Optimizer { kind: source.kind, moments, masters, groups, step: source.step });
        Ok(())
    }

    fn moments(&mut self, circuit: &Circuit, source: &Optimizer) -> Result<Tensors> {
        let mut by_weight = HashMap::<Slot, Vec<(Slot, Stored)>>::new();
        for moment in MOMENTS {
            let (outputs, _) =
                self.lower(circuit, |slot| source.get(slot, moment), Role::Moments, &Casting::default())?;
            for (slot, tensor) in outputs {
                let named = Slot::new(format!("{}.{moment}", slot.name), slot.rank);
                by_weight.entry(slot).or_default().push((named, tensor));
            }
        }
        let in_order = circuit.outputs.tensors.iter().flat_map(|(slot, _)| by_weight.remove(slot).unwrap_or_default());
        Ok(Tensors { tensors: in_order.collect(), ..Tensors::default() })
    }

    /// The source's own, and the weights that a cast narrows as they were before it.
    fn masters(
        &mut self,
        circuit: &Circuit,
        source: &Optimizer,
        weights: &Tensors,
        options: &Options,
    ) -> Result<Tensors> {
        let mut precise = HashMap::new();
        if options.dtype.is_some() {
            let inputs = circuit.inputs.tensors.iter().map(|(slot, _)| weights.tensors.get(slot).cloned()).collect();
            let as_float32 = Casting { dtype: Some(DType::F32), ..Casting::default() };
            let uncast = circuit.lower(inputs, Role::Weights, &as_float32)?.outputs;
            let sizes = circuit.spread(|slot| Some(weights.tensors.get(slot)?.dtype.size()));
            for (((slot, weight), tensor), sizes) in self.outputs.iter().zip(uncast).zip(sizes) {
                if sizes.last().is_some_and(|size| *size > weight.dtype.size()) {
                    precise.extend(tensor.map(|tensor| (slot.clone(), tensor)));
                }
            }
        }
        if !source.masters.tensors.is_empty() {
            let find = |slot: &Slot| source.masters.tensors.get(slot);
            precise.extend(self.lower(circuit, find, Role::Masters, &Casting::default())?.0);
        }
        let mut masters = Tensors::default();
        for (slot, weight) in &mut self.outputs {
            match precise.remove(slot) {
                Some(master) if master.dtype.size() > weight.dtype.size() => {
                    masters.tensors.insert(slot.clone(), master);
                }
                // A weight that is cast to its master's width would otherwise keep its 16-bit values.
                Some(master) if options.dtype.is_some() => *weight = master.cast_weight(weight.dtype, &slot.name),
                _ => {}
            }
        }
        Ok(masters)
    }

    /// torch's own optimizers update the weights themselves, so in their checkpoints the master weights are the weights.
    pub(super) fn suit_store(&mut self, store: &dyn Store, options: &Options) {
        let Some(optimizer) = self.optimizer.as_mut().filter(|_| store.traits().is_nested) else { return };
        let mut masters = std::mem::take(&mut optimizer.masters).tensors;
        if options.dtype.is_none() {
            for (slot, weight) in &mut self.outputs {
                if let Some(master) = masters.swap_remove(slot) {
                    *weight = master;
                }
            }
        } else if !masters.is_empty() {
            let warning = err!(Usage: LostValues, "{} has no place for master weights", store.traits().description);
            self.warnings.push(warning.help("without --dtype, they are written as the weights").into_warning());
        }
    }
}

/// With every moment under its weight's name, and of that weight's shape.
fn resolved(optimizer: Optimizer, checkpoint: &Checkpoint, ways: &Ways) -> Result<Optimizer> {
    let weights = &checkpoint.weights;
    let order: Vec<&str> = if ways.parameters.is_empty() && checkpoint.keeps_order {
        weights.names().collect()
    } else {
        ways.parameters.iter().map(|parameter| parameter.name.as_str()).collect()
    };
    let mut shapes: HashMap<_, _> = weights.tensors.iter().map(|(slot, tensor)| (slot, tensor.shape())).collect();
    if let Some(own) = ways.moments {
        let dropped: HashSet<&String> = ways.left_out.iter().collect();
        shapes.retain(|slot, _| dropped.contains(&slot.name));
        shapes.extend(own.inputs.tensors.iter().map(|(slot, wire)| (slot, &own.shapes[*wire][..])));
    }
    optimizer.resolve(weights, &order, &shapes)
}

/// The groups, with the circuit's outputs as members. A tensor that is joined from several gets what they agree on.
fn regrouped(circuit: &Circuit, source: &Optimizer, moments: &Tensors) -> Vec<Group> {
    let groups = &source.groups;
    let (mut by_name, mut by_slot) = (HashMap::new(), HashMap::new());
    for (index, group) in groups.iter().enumerate() {
        by_name.extend(group.members.iter().map(|name| (name.as_str(), index)));
        by_slot.extend(group.slots.iter().map(|slot| (slot, index)));
    }
    // Where nothing is renamed, each group keeps its order, which is the optimizer's own.
    let names: HashSet<&str> = circuit.outputs.tensors.iter().map(|(slot, _)| slot.name.as_str()).collect();
    let is_whole = circuit.outputs.mesh == Grid::WHOLE;
    if is_whole && by_slot.is_empty() && by_name.keys().all(|name| names.contains(name)) {
        return groups.clone();
    }
    let labels = circuit.spread(|slot| {
        let is_in_lone_group = groups.len() == 1 && source.get(slot, MOMENTS[0]).is_some();
        by_slot.get(slot).or(by_name.get(slot.name.as_str())).copied().or(is_in_lone_group.then_some(0))
    });
    if labels.iter().all(BTreeSet::is_empty) {
        return vec![];
    }
    let mut members = BTreeMap::<BTreeSet<usize>, Vec<Slot>>::new();
    for ((slot, _), label) in circuit.outputs.tensors.iter().zip(labels) {
        let first_moment = Slot::new(format!("{}.{}", slot.name, MOMENTS[0]), slot.rank);
        if !label.is_empty() || moments.tensors.contains_key(&first_moment) {
            members.entry(label).or_default().push(slot.clone());
        }
    }
    let mut regrouped = Vec::new();
    for (label, slots) in members {
        let settings = Group::common_settings(label.iter().map(|index| &groups[*index]));
        regrouped.push(if is_whole {
            Group { settings, members: slots.into_iter().map(|slot| slot.name).collect(), ..Group::default() }
        } else {
            Group { settings, slots, ..Group::default() }
        });
    }
    regrouped
}
