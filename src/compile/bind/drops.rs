//! Tensors that only one side has: dropped ones, those computed on the way back, and tied copies.

use std::collections::HashMap;

use serde_json::Value;

use super::ranks::Position;
use super::{Binder, Ends};
use crate::compile::bundle::Bundle;
use crate::compile::captures::{Captured, Captures};
use crate::compile::claims::Item;
use crate::compile::finder::Finder;
use crate::compile::operation::Operation;
use crate::compile::program::Hand;
use crate::compile::rule::{Purpose, Rule};
use crate::compile::template::Segment;
use crate::compile::{Focus, Unplaced};
use crate::error::Result;
use crate::limits;
use crate::mesh::{Listing, Slot};
use crate::plan::{Gate, Object, Op};
use crate::syntax::ast::Argument;
use crate::tensor::Step;

impl Binder<'_, '_> {
    fn restoration(&mut self, rule: usize, captures: &Captures) -> Result<Option<Value>> {
        Ok(self.operations(rule, captures)?.iter().find_map(|located| match &located.operation {
            Operation::Drop { restore, .. } => restore.clone(),
            _ => None,
        }))
    }

    /// Remembers a tensor that is read and dropped, if its rule says what is lost with it.
    fn note_unplaced(&mut self, rule: usize, captures: &Captures, slot: &Slot) -> Result<()> {
        // Reading has no other use for `restore`, which need not have a value then.
        let may_be_lost = |(position, argument): (usize, &Argument)| match &argument.name {
            Some(name) => name.text == "lost",
            None => position > 0,
        };
        if !self.flat.rules[rule].ops.iter().any(|op| op.arguments.iter().enumerate().any(may_be_lost)) {
            return Ok(());
        }
        for located in self.operations(rule, captures)?.iter() {
            if let Operation::Drop { restore: Some(restore), lost: Some(message), .. } = &located.operation {
                let harmless = numbers(restore)?.1;
                self.unplaced.push(Unplaced { slot: slot.clone(), harmless, message: message.clone() });
            }
        }
        Ok(())
    }

    pub(super) fn drop_known(&mut self, rule: usize, captures: &Captures, items: &[Item]) -> Result<()> {
        for item in items {
            if self.observed.is_some() && self.hand == Hand::Right {
                self.fill_omitted(item)?;
                continue;
            }
            // When this circuit is to be inverted, what it drops has to be computed.
            let values = if self.observed.is_some() {
                let restored = self.restoration(rule, captures)?.map(|value| numbers(&value)).transpose()?;
                let fitting = restored.filter(|(shape, _)| shape == item.shape).map(|(_, values)| values);
                let lost = || err!(Map, "{} is dropped, so the other direction has no value for it", item.name);
                Some(fitting.ok_or_else(|| lost().help("give it one: drop(restore=[...])"))?)
            } else {
                None
            };
            let (slot, wire) = (Slot::new(item.name, item.rank), self.circuit.wire(item.shape));
            self.note_unplaced(rule, captures, &slot)?;
            self.circuit.inputs.tensors.push((slot, wire));
            self.circuit.gates.push(Gate::new(Op::Drop(values), &[wire], &[], rule));
        }
        Ok(())
    }

    /// Only a base model can give a tensor that the framework has no place for.
    fn fill_omitted(&mut self, item: &Item) -> Result<()> {
        if self.layout.is_some_and(|layout| layout[item.name].tied_to.is_some()) {
            return Ok(());
        }
        if !self.fill.is_match(item.name) {
            return Err(err!(Map: MissingTensor, "the config's model has {}, which such a checkpoint never holds", item.name)
                .fact("tensor", item.name)
                .help("take such tensors from the original model with --base and --fill, or use a config without them"));
        }
        self.unfilled.push((item.name.into(), item.shape.to_vec()));
        Ok(())
    }

    /// Claims what the checkpoint has of the dropped tensors or, when writing, computes them.
    pub(super) fn drop_derived(&mut self) {
        let is_dropped =
            |rule: &Rule| matches!(rule.purpose, Purpose::Drop | Purpose::EmptyLayer) && !rule.left.is_empty();
        let rules = self.flat.rules.iter().enumerate().filter(|(_, rule)| is_dropped(rule) && self.hand == Hand::Right);
        let mut rules: Vec<(usize, &Rule)> = rules.collect();
        let Some(observed) = self.observed else {
            for (index, rule) in rules {
                if let Err(error) = self.restore(index, rule) {
                    self.faults.add(rule.span, "restore", &rule.left[0].to_string(), || error);
                }
            }
            return;
        };
        rules.retain(|(_, rule)| rule.purpose == Purpose::Drop);
        let finder = Finder::new(&rules.iter().map(|(_, rule)| &rule.left[0]).collect::<Vec<_>>());
        let mut found = Vec::new();
        for (position, name) in observed.tensors.keys().enumerate() {
            let candidates = finder.candidates(name);
            if self.flat.scope.spend(4 * candidates.len()).is_err() {
                return;
            }
            for (index, rule) in candidates.into_iter().map(|candidate| rules[candidate]) {
                found.extend(rule.left[0].matches(name).map(|captures| (index, position, captures)));
            }
        }
        found.sort_by_key(|(rule, position, _)| (*rule, *position));
        for (rule, position, captures) in found {
            self.drop_observed(rule, &captures, observed, position);
        }
    }

    /// Drops the copies of the checkpoint's name at `position` that no other rule has made.
    fn drop_observed(&mut self, index: usize, captures: &Captures, observed: &Listing, position: usize) {
        let (rules, name) = (&self.flat.rules, &observed.tensors.keys()[position]);
        let is_by_name = |rule: usize| rules[rule].left.iter().all(|template| template.precedence() == usize::MAX);
        for (rank, shape) in &observed.tensors[position] {
            if let Some(maker) = self.makers.get(name, *rank) {
                if is_by_name(maker) && is_by_name(index) {
                    self.faults.overlap(&rules[maker], &rules[index], name);
                }
                continue;
            }
            let (slot, wire) = (Slot::new(name, *rank), self.circuit.wire(shape));
            if let Err(error) = self.note_unplaced(index, captures, &slot) {
                self.faults.add(rules[index].span, "restore", name, || error);
            }
            self.circuit.gates.push(Gate::new(Op::Restore(None), &[], &[wire], index));
            self.add_derived(index, vec![(slot, wire)]);
        }
    }

    fn restore(&mut self, index: usize, rule: &Rule) -> Result<()> {
        let template = &rule.left[0];
        let mut all = vec![Captures::new()];
        for segment in &template.0 {
            let listed = match segment {
                Segment::Text(_) => continue,
                Segment::Index(listed) => listed,
                Segment::Word(_) | Segment::Rest => return Ok(()),
            };
            let mut wider = Vec::new();
            for captures in &all {
                let values: Vec<u64> = match &listed.range {
                    Some(range) => range.clone().take(limits::TENSORS + 1).collect(),
                    None => self.lists.values(&self.lists.key(index, &listed.name, captures)).collect(),
                };
                if wider.len() + values.len() > limits::TENSORS {
                    bail!(Map, "this rule would restore more than {} tensors", limits::TENSORS);
                }
                for value in values {
                    let mut captures = captures.clone();
                    captures.insert(&listed.name, Captured::Index(value));
                    wider.push(captures);
                }
            }
            if let Focus::Survey { first } = self.focus {
                wider.truncate(first.max(1));
            }
            all = wider;
        }
        for captures in all {
            if !rule.admits(&captures, &self.flat.scope)? {
                continue;
            }
            // If it has no place, that is a fault only once it turns out to have a value.
            if matches!(self.focus, Focus::Rank(_)) && self.is_elsewhere(index, &rule.left, &captures).unwrap_or(false)
            {
                continue;
            }
            let object = match self.restoration(index, &captures)? {
                _ if rule.purpose == Purpose::EmptyLayer => Object::EmptyLayer,
                None => continue,
                Some(Value::Null) => Object::None,
                Some(value) => {
                    self.restore_tensor(index, &captures, &value)?;
                    continue;
                }
            };
            let slots = self.place(index, template, &captures, Position::default())?;
            self.circuit.outputs.objects.extend(slots.into_iter().map(|slot| (slot, object)));
        }
        Ok(())
    }

    fn restore_tensor(&mut self, rule: usize, captures: &Captures, value: &Value) -> Result<()> {
        let (shape, values) = numbers(value)?;
        let mut wire = self.circuit.wire(&shape);
        self.circuit.gates.push(Gate::new(Op::Restore(Some(values)), &[], &[wire], rule));
        let dtype = self.operations(rule, captures)?.iter().find_map(|located| match located.operation {
            Operation::Drop { dtype, .. } => dtype,
            _ => None,
        });
        if dtype.is_some() {
            let (op, cast) = (Op::Apply(Step::Cast { from: None, to: dtype }), self.circuit.wire(&shape));
            self.circuit.gates.push(Gate::new(op, &[wire], &[cast], rule));
            wire = cast;
        }
        let bundle = Bundle::of_one(wire);
        let derived = self.scatter(rule, &self.flat.rules[rule].left, captures, bundle)?;
        if let Some(dtype) = dtype {
            self.circuit.own_dtypes.extend(derived.iter().map(|(slot, _)| (slot.name.clone(), dtype)));
        }
        self.add_derived(rule, derived);
        Ok(())
    }

    /// Whether the checkpoint has nothing of one use of a rule.
    pub(super) fn is_absent(&self, ends: &Ends) -> bool {
        self.observed.is_some_and(|observed| ends.derived.iter().all(|(slot, _)| observed.shape(slot).is_none()))
    }

    /// Whether this is one of several names for a tensor, and the checkpoint does without it.
    pub(super) fn is_absent_tie(&self, items: &[Item], ends: &Ends) -> bool {
        matches!(items, [item] if self.is_tied(item)) && self.is_absent(ends)
    }

    /// Makes one tensor of each tie, which feeds the rules of all its names.
    pub(super) fn join_ties(&mut self) {
        let Some(layout) = self.layout.filter(|_| !self.tie_owners.is_empty()) else { return };
        let mut copies = HashMap::<&str, Vec<_>>::new();
        self.circuit.inputs.tensors.retain(|(slot, wire)| {
            let owner = self.tie_owners.get(layout[&slot.name].tied_to.as_deref().unwrap_or(&slot.name));
            owner.map(|owner| copies.entry(owner).or_default().push(*wire)).is_none()
        });
        for &owner in &self.tie_owners {
            let Some(to) = copies.remove(owner) else {
                let error = || err!(Map, "{owner} is missing from the checkpoint, under each of its tied names");
                if self.observed.is_some() && self.fill.is_match(owner) {
                    self.unfilled.push((owner.into(), layout[owner].shape.to_vec()));
                } else if !self.faulty.contains(owner) {
                    self.faults.add(&layout[owner].statement.span, "missing", owner, error);
                }
                continue;
            };
            let rule = self.circuit.gates.iter().find(|gate| gate.from.contains(&to[0])).map_or(0, |gate| gate.rule);
            let wire = self.circuit.wire(&layout[owner].shape);
            self.circuit.gates.insert(0, Gate::new(Op::Repeat, &[wire], &to, rule));
            self.circuit.inputs.tensors.push((owner.into(), wire));
        }
        self.circuit.inputs.tensors.sort_by_cached_key(|(slot, _)| layout.get_index_of(&slot.name));
    }
}

/// The shape and values of a number or of nested lists of numbers.
fn numbers(value: &Value) -> Result<(Vec<u64>, Vec<f64>)> {
    let Value::Array(items) = value else {
        return Ok((
            vec![],
            vec![value.as_f64().ok_or_else(|| err!(Map, "`restore` takes numbers or none, not {value}"))?],
        ));
    };
    let rows = items.iter().map(numbers).collect::<Result<Vec<_>>>()?;
    if rows.iter().any(|(shape, _)| *shape != rows[0].0) {
        bail!(Map, "the lists in `restore` differ in length");
    }
    let shape = [rows.len() as u64].into_iter().chain(rows.first().into_iter().flat_map(|row| row.0.clone())).collect();
    Ok((shape, rows.into_iter().flat_map(|(_, values)| values).collect()))
}
