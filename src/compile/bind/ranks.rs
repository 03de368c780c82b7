//! Takes one use of a rule from the known side's ranks, and puts its results on those of the derived side.

use std::borrow::Cow;
use std::collections::BTreeMap;

use smallvec::{SmallVec, smallvec};

use super::Binder;
use crate::compile::bundle::{Bundle, Point, degree};
use crate::compile::captures::{Captured, Captures};
use crate::compile::claims::{Item, one_sided};
use crate::compile::gates::Builder;
use crate::compile::operation::{Along, Joint, Located, Operation, Parts};
use crate::compile::placement::Partition;
use crate::compile::template::{Index, Spread, Template};
use crate::error::Result;
use crate::mesh::{AxisName, Grid, Rank, Slot};
use crate::plan::{Wire, Wires};

/// A tensor's coordinates on the axes that it was divided over. It is repeated along the others.
#[derive(Clone, Default)]
pub struct Position {
    stage: Option<u32>,
    axes: SmallVec<[(AxisName, u32); 2]>,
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
        // Most tensors of a large model pass alone, with nothing to arrange.
        if let ([item], [_], Some(_)) = (items, templates, self.layout)
            && item.position.is_empty()
            && !operations.iter().any(|located| matches!(located.operation, Operation::Join(..)))
        {
            let wire = self.circuit.wire(item.shape);
            return Ok((Bundle::of_one(wire), vec![(item.name.into(), wire)]));
        }
        let indices = one_sided(templates, rule.side(self.hand.other()));
        let mut axes: Vec<Along> = indices.iter().map(|name| Along::Index(name.to_string())).collect();
        for axis in mesh.axes().map(|(name, _)| Along::Axis(name)).chain([Along::Pp]) {
            let mut mentions = operations.iter().filter_map(|located| match &located.operation {
                Operation::Join(along, ..) | Operation::Divide(along, ..) if *along == axis => Some(&located.operation),
                _ => None,
            });
            axes.extend(matches!(mentions.next(), Some(Operation::Join(..))).then(|| axis.clone()));
        }
        let (mut known, mut cells) = (Vec::new(), BTreeMap::<Point, SmallVec<[Wires; 2]>>::new());
        for item in items {
            let on_mesh = axes[indices.len()..].iter().map(|axis| u64::from(coordinate(mesh, item.rank, axis)));
            let position = item.position.iter().copied().chain(on_mesh).collect();
            let wire = self.circuit.wire(item.shape);
            cells.entry(position).or_insert_with(|| smallvec![Wires::new(); templates.len()])[item.member].push(wire);
            known.push((Slot::new(item.name, item.rank), wire));
        }

        let extent =
            |axis: usize| degree(mesh, &axes[axis]).or_else(|| cells.keys().map(|position| position[axis] + 1).max());
        let extents: Vec<u64> = (0..axes.len()).filter_map(extent).collect();
        // Whatever else a rule joins, each tensor-parallel rank has a copy, unless the axes divide the same processes.
        let is_joined = |axis: &Along| matches!(axis, Along::Axis(name) if name.as_str() != "ep");
        let has_copies = self.circuit.inputs.mesh.is_plain() && !axes.iter().any(is_joined);
        let replicas = if has_copies { mesh.tp as usize } else { 1 };
        let is_whole = |wires: &Wires| !wires.is_empty() && wires.len().is_multiple_of(replicas);
        for flat in 0..extents.iter().fold(1u64, |n, extent| n.saturating_mul(*extent)) {
            let position = crate::view::unravel(flat, &extents);
            let Some(member) =
                cells.get(&position[..]).map_or(Some(0), |tuple| tuple.iter().position(|wires| !is_whole(wires)))
            else {
                continue;
            };
            let mut captures = captures.clone();
            indices.iter().zip(&position).for_each(|(name, value)| captures.insert(name, Captured::Index(*value)));
            let name = templates[member].render(&captures);
            let place = if self.layout.is_some() {
                "the layout"
            } else if self.circuit.inputs.mesh == Grid::WHOLE {
                "the checkpoint"
            } else {
                "some ranks"
            };
            return Err(err!(Map: MissingTensor, "{name} is missing from {place}")
                .fact("tensor", &name)
                .note(format!("the rule needs it together with {}", items[0].name)));
        }

        let mut builder = Builder { circuit: &mut self.circuit, rule: index, observed_padding: None, padded: None };
        let mut bundle = Bundle { axes, cells: SmallVec::new() };
        for (position, tuple) in cells {
            let merged = tuple.iter().map(|replicas| builder.join(replicas, &Joint::Same, &Parts::Unstated));
            let help = "ranks that hold parts of a tensor need `concat(dim=...) over tp`";
            let merged = merged.collect::<Result<_>>().map_err(|error| error.context(items[0].name).help(help))?;
            bundle.cells.push((position, merged));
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
        let unset =
            templates[0].captures().find(|name| !shared.contains(name) && !indices().any(|(_, index)| index == name));
        if let Some(name) = unused.or(unset) {
            return Err(err!(Map, "`{name}` is on only one side of this rule").help(format!(
                "put it on both, or move it between the name and an axis with stack({name}) or unstack({name})"
            )));
        }
        let captures_at = |position: &Point| {
            let mut captures = Cow::Borrowed(shared);
            indices().for_each(|(at, name)| captures.to_mut().insert(name, Captured::Index(position[at])));
            captures
        };
        // A list is spread by its length, so all its values are noted before any is placed.
        for (position, _) in bundle.cells.iter().filter(|_| indices().next().is_some()) {
            self.lists.record(index, &captures_at(position));
        }
        let mut derived = Vec::with_capacity(bundle.cells.len());
        for (position, tuple) in &bundle.cells {
            let captures = captures_at(position);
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
    ) -> Result<SmallVec<[Slot; 1]>> {
        let (mesh, mut shown) = (self.mesh, Cow::Borrowed(captures));
        for index in template.indices() {
            let Some(value) = captures.index(&index.name) else { continue };
            if (value as i64).saturating_add(index.offset) < 0 {
                bail!(Map, "`{}` is {value}, which makes a negative number in {template}", index.name);
            }
            let Some(spread) = index.spread_over(mesh) else { continue };
            if spread == Spread::Stages && !index.local && self.observed.is_some() {
                continue;
            }
            let partition = self.partition(rule, index, spread, captures)?;
            let holder = partition.holder(value);
            if index.local {
                shown.to_mut().insert(&index.name, Captured::Index(value - partition.start(holder)));
            }
            match spread {
                Spread::Stages => position.stage = Some(holder),
                Spread::Axis(axis) => position.axes.push((axis, holder)),
            }
        }
        let name = template.render(&shown);
        let stages: SmallVec<[u32; 2]> = match position.stage {
            Some(stage) => smallvec![stage],
            None if mesh.stages() == 1 && self.flat.rules[rule].stages.is_empty() => smallvec![0],
            None => self.stages_of(rule, &name)?.into(),
        };
        let (ranks, mut slots) = (self.processes.at(&position.axes)?, SmallVec::new());
        self.flat.scope.spend(16 + stages.len() * ranks.len() * (4 + name.len() / 4))?;
        for stage in stages {
            slots.extend(ranks.iter().map(|rank| Slot::new(&name, mesh.rank(rank.tp, stage, rank.ep))));
        }
        Ok(slots)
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

    pub(super) fn partition(
        &mut self,
        rule: usize,
        index: &Index,
        spread: Spread,
        captures: &Captures,
    ) -> Result<&Partition> {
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
