//! Takes one use of a rule from the known side's ranks, and puts its results on those of the derived side.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::Binder;
use crate::compile::bundle::{Bundle, degree};
use crate::compile::claims::{Item, one_sided};
use crate::compile::gates::Builder;
use crate::compile::operation::{Along, Joint, Located, Operation, Parts};
use crate::compile::placement::Partition;
use crate::compile::template::{Captured, Captures, Index, Spread, Template};
use crate::error::Result;
use crate::mesh::{AxisName, Grid, Rank, Slot};
use crate::plan::Wire;

/// A tensor's coordinates on the axes that it was divided over. It is repeated along the others.
#[derive(Clone, Default)]
pub struct Position {
    stage: Option<u32>,
    axes: Vec<(AxisName, u32)>,
}

impl Binder<'_, '_> {
    /// Arranges the known tensors on the axes that the operations use. On the others they are replicas.
    pub(super) fn gather(
        &mut self,
        index: usize,
        captures: &Captures,
        items: &[Item],
        operations: &[Located],
    ) -> Result<(Bundle, Vec<(Slot, Wire)>)> {
        let (rule, mesh) = (&self.flat.rules[index], self.known_grid);
        let templates = rule.side(self.hand);
        let indices = one_sided(templates, rule.side(self.hand.other()));
        let mut axes: Vec<Along> = indices.iter().map(|name| Along::Index(name.to_string())).collect();
        for axis in mesh.axes().map(|(name, _)| Along::Axis(name)).chain([Along::Pp]) {
            let mut mentions = operations.iter().filter_map(|located| match &located.operation {
                Operation::Join(along, ..) | Operation::Divide(along, ..) if *along == axis => Some(&located.operation),
                _ => None,
            });
            axes.extend(matches!(mentions.next(), Some(Operation::Join(..))).then(|| axis.clone()));
        }
        let (mut known, mut cells) = (Vec::new(), BTreeMap::<Vec<u64>, Vec<Vec<Wire>>>::new());
        for item in items {
            let on_mesh = axes[indices.len()..].iter().map(|axis| u64::from(coordinate(mesh, item.rank, axis)));
            let position = item.position.iter().copied().chain(on_mesh).collect();
            let wire = self.circuit.wire(item.shape.to_vec());
            cells.entry(position).or_insert_with(|| vec![vec![]; templates.len()])[item.member].push(wire);
            known.push((Slot::new(item.name, item.rank), wire));
        }

        let extent =
            |axis: usize| degree(mesh, &axes[axis]).or_else(|| cells.keys().map(|position| position[axis] + 1).max());
        let extents: Vec<u64> = (0..axes.len()).filter_map(extent).collect();
        // Whatever else a rule joins, each tensor-parallel rank has a copy, unless the axes divide the same processes.
        let is_joined =
            |axis: &Along| matches!(axis, Along::Axis(name) if name.as_str() != "ep" || !self.known.mesh.is_plain());
        let replicas = if axes.iter().any(is_joined) { 1 } else { mesh.tp as usize };
        let is_whole = |wires: &Vec<Wire>| !wires.is_empty() && wires.len().is_multiple_of(replicas);
        for flat in 0..extents.iter().fold(1u64, |n, extent| n.saturating_mul(*extent)) {
            let position = crate::view::unravel(flat, &extents);
            let Some(member) =
                cells.get(&position).map_or(Some(0), |tuple| tuple.iter().position(|wires| !is_whole(wires)))
            else {
                continue;
            };
            let values = indices.iter().zip(&position).map(|(name, value)| (name.to_string(), Captured::Index(*value)));
            let name = templates[member].render(&captures.clone().into_iter().chain(values).collect());
            let place = if self.layout.is_some() {
                "the layout"
            } else if self.known.mesh == Grid::WHOLE {
                "the checkpoint"
            } else {
                "some ranks"
            };
            return Err(err!(Map: MissingTensor, "{name} is missing from {place}")
                .fact("tensor", &name)
                .note(format!("the rule needs it together with {}", items[0].name)));
        }

        let mut builder = Builder { circuit: &mut self.circuit, rule: index, observed_padding: None, padded: None };
        let mut bundle = Bundle { axes, cells: BTreeMap::new() };
        for (position, tuple) in cells {
            let merged = tuple.iter().map(|replicas| builder.join(replicas, &Joint::Same, &Parts::Unstated));
            let help = "ranks that hold parts of a tensor need `concat(dim=...) over tp`";
            bundle.cells.insert(
                position,
                merged.collect::<Result<_>>().map_err(|error| error.context(items[0].name).help(help))?,
            );
        }
        Ok((bundle, known))
    }

    /// Names each tensor of `bundle`, and repeats it on the ranks of the axes that the rule does not use.
    pub(super) fn scatter(
        &mut self,
        index: usize,
        templates: &[Template],
        shared: &Captures,
        bundle: Bundle,
    ) -> Result<Vec<(Slot, Wire)>> {
        let indices = || {
            bundle
                .axes
                .iter()
                .enumerate()
                .filter_map(|(at, axis)| if let Along::Index(name) = axis { Some((at, name)) } else { None })
        };
        let unused = indices()
            .map(|(_, name)| name.as_str())
            .find(|name| !templates[0].captures().any(|capture| capture == *name));
        let unset = templates[0]
            .captures()
            .find(|name| !shared.contains_key(*name) && !indices().any(|(_, index)| index == name));
        if let Some(name) = unused.or(unset) {
            return Err(err!(Map, "`{name}` is on only one side of this rule").help(format!(
                "put it on both, or move it between the name and an axis with stack({name}) or unstack({name})"
            )));
        }
        let mut cells = Vec::new();
        for (position, tuple) in &bundle.cells {
            let mut captures = shared.clone();
            captures.extend(indices().map(|(at, name)| (name.clone(), Captured::Index(position[at]))));
            if indices().next().is_some() {
                self.lists.record(index, &captures);
            }
            cells.push((position, tuple, captures));
        }
        let mut derived = Vec::new();
        for (position, tuple, captures) in cells {
            let mut on = Position::default();
            for (axis, &coordinate) in bundle.axes.iter().zip(position) {
                match axis {
                    Along::Axis(name) => on.axes.push((*name, coordinate as u32)),
                    Along::Pp => on.stage = Some(coordinate as u32),
                    Along::Tuple | Along::Index(_) => {}
                }
            }
            for (template, &wire) in templates.iter().zip(tuple) {
                let slots = self.place(index, template, &captures, on.clone())?;
                let mut builder =
                    Builder { circuit: &mut self.circuit, rule: index, observed_padding: None, padded: None };
                let copies = builder.divide(wire, &Joint::Same, &Parts::Unstated, Some(slots.len() as u64))?;
                derived.extend(slots.into_iter().zip(copies));
            }
        }
        Ok(derived)
    }

    /// The slots that hold one derived tensor.
    pub(super) fn place(
        &mut self,
        rule: usize,
        template: &Template,
        captures: &Captures,
        mut position: Position,
    ) -> Result<Vec<Slot>> {
        let (mesh, mut shown) = (self.mesh, Cow::Borrowed(captures));
        for index in template.indices() {
            let Some(&Captured::Index(value)) = captures.get(&index.name) else { continue };
            if (value as i64).saturating_add(index.offset) < 0 {
                bail!(Map, "`{}` is {value}, which makes a negative number in {template}", index.name);
            }
            let Some(spread) = index.spread.filter(|spread| spread.holders(mesh) > 1) else { continue };
            if spread == Spread::Stages && !index.local && self.observed.is_some() {
                continue;
            }
            let partition = self.partition(rule, index, spread, captures)?;
            let holder = partition.holder(value);
            if index.local {
                shown.to_mut().insert(index.name.clone(), Captured::Index(value - partition.start(holder)));
            }
            match spread {
                Spread::Stages => position.stage = Some(holder),
                Spread::Axis(axis) => position.axes.push((axis, holder)),
            }
        }
        let name = template.render(&shown);
        let stages = match position.stage {
            Some(stage) => vec![stage],
            None => self.stages_of(rule, &name)?,
        };
        let ranks = self.processes.at(&position.axes)?;
        let on_stage = |stage: u32| ranks.iter().map(move |rank| mesh.rank(rank.tp, stage, rank.ep));
        Ok(stages.into_iter().flat_map(on_stage).map(|rank| Slot::new(name.clone(), rank)).collect())
    }

    /// For a name that does not restart on each stage. When reading, it is looked for on all of them.
    fn stages_of(&self, rule: usize, name: &str) -> Result<Vec<u32>> {
        let rule = &self.flat.rules[rule];
        let stated = rule.stages_in(self.mesh)?;
        let Some(observed) = self.observed else { return Ok(stated) };
        if !rule.pinned.is_empty() {
            return Ok(stated);
        }
        let copies = observed.tensors.get(name).into_iter().flatten();
        let mut found: Vec<u32> = copies.map(|(rank, _)| self.mesh.stage_of(*rank)).collect();
        found.dedup();
        Ok(if found.is_empty() { vec![stated[0]] } else { found })
    }

    fn partition(&mut self, rule: usize, index: &Index, spread: Spread, captures: &Captures) -> Result<&Partition> {
        let key = self.lists.key(rule, &index.name, captures);
        if !self.partitions.contains_key(&key) {
            let total = self.lists.values(&key).next_back().map_or(0, |last| last + 1);
            let partition = if self.observed.is_some() && index.local {
                let nothing = || Partition::of_lengths(vec![0; spread.holders(self.mesh) as usize]);
                self.observed_partitions.remove(&key).unwrap_or_else(nothing)
            } else {
                Partition::balance(total, spread, self.mesh, self.flat, self.flat.rules[rule].span)?
            };
            if partition.total() != total {
                let (noun, lengths) = (spread.noun(), partition.lengths());
                let error =
                    err!(Map, "the {noun}s hold {lengths:?} values of `{}`, and the config makes {total}", index.name)
                        .fact("lengths", &lengths)
                        .fact("total", total)
                        .help(format!("a {noun}'s files may be missing, or the config may be another model's"));
                self.faults.add(self.flat.rules[rule].span, "partition", &index.name, || error);
            }
            self.partitions.insert(key.clone(), partition);
        }
        Ok(&self.partitions[&key])
    }
}

fn coordinate(mesh: Grid, rank: Rank, axis: &Along) -> u32 {
    match axis {
        Along::Axis(name) => mesh.coordinate(rank, name),
        _ => mesh.stage_of(rank),
    }
}
