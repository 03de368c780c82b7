//! Checks that both sides are covered: nothing missing, nothing unclaimed, nothing of the wrong shape.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::{Binder, Ends};
use crate::compile::claims::{Claims, Item, Known};
use crate::compile::faults::{self, WrongShape, misspelt_rule};
use crate::compile::rule::{Purpose, Rule};
use crate::compile::{Compiled, Leftovers};
use crate::text;

impl<'b, 'a> Binder<'b, 'a> {
    pub(super) fn compare_with_checkpoint(&mut self, rule: usize, items: &[Item], ends: &Ends) {
        let (Some(layout), Some(observed)) = (self.layout, self.observed) else { return };
        let span = self.flat.rules[rule].span;
        for (slot, wire) in &ends.derived {
            let expected = self.circuit.shapes[*wire].as_slice();
            match observed.shape(slot) {
                Some(found) if found == expected => continue,
                Some(found) => {
                    let name = items[0].name;
                    let owner = layout[name].tied_to.as_deref().unwrap_or(name);
                    let fault = WrongShape {
                        slot,
                        mesh: self.circuit.outputs.mesh,
                        expected,
                        found,
                        target: (name, &layout[owner]),
                        padded: ends.padded,
                    };
                    self.faults.add(span, "shape", &slot.name, || fault.describe(span, &self.flat.scope));
                }
                None => self.missing.push((rule, slot.clone())),
            }
            self.faulty.extend(items.iter().map(|item| item.name.to_owned()));
        }
    }

    /// If the binder `stopped` early, tensors that it did not reach are not blamed.
    pub(super) fn check_coverage(
        &mut self,
        claims: &Claims,
        leftovers: &Leftovers,
        stopped: bool,
        compiled: &mut Compiled,
    ) {
        let flat = self.flat;
        let used = &claims.used;
        let idle = flat
            .rules
            .iter()
            .enumerate()
            .filter(|(index, rule)| rule.purpose == Purpose::Move && !used.contains(index));
        let idle: Vec<&Rule> = idle.map(|(_, rule)| rule).collect();

        let mut spare: Vec<&str> = match (self.layout, self.observed) {
            _ if stopped || flat.lost_rules => vec![],
            (None, _) => claims.unclaimed.clone(),
            (Some(_), None) => vec![],
            (Some(_), Some(observed)) => {
                let is_spare = |name: &str, rank| self.makers.get(name, rank).is_none();
                let names = observed.tensors.iter();
                let names = names.filter(|(name, copies)| copies.iter().any(|(rank, _)| is_spare(name, *rank)));
                names.map(|(name, _)| name.as_str()).collect()
            }
        };
        spare.retain(|name| {
            let is_provided_for = leftovers.keep.is_match(name) || leftovers.drop.is_match(name);
            compiled.leftovers.extend(is_provided_for.then(|| name.to_string()));
            !is_provided_for
        });
        self.report_missing(&mut spare);

        // What a faulty rule would have claimed is not a fault of its own.
        let failed =
            used.iter().filter(|rule| flat.rules[**rule].purpose == Purpose::Broken || self.unbuilt.contains(rule));
        let mut faulty: Vec<&Rule> = failed.map(|rule| &flat.rules[*rule]).collect();
        if self.layout.is_some() && !flat.lost_rules {
            faulty.extend(self.report_unwritten(&claims.unclaimed, &idle));
            spare.retain(|name| {
                !faulty
                    .iter()
                    .flat_map(|rule| rule.side(self.hand.other()))
                    .any(|template| template.matches(name).is_some())
            });
        }
        let checkpoint = if let Known::Checkpoint(listing, _) = self.known { Some(listing) } else { self.observed };
        if let Some((first, checkpoint)) = spare.first().zip(checkpoint) {
            let mut error = faults::unclaimed(&spare, checkpoint);
            if let Some(rule) = misspelt_rule(first, &idle, self.hand).filter(|_| self.layout.is_none()) {
                error = error.at(rule.span, "this rule matches nothing").help(format!("did you mean {first}?"));
            }
            self.faults.add_unplaced("unclaimed", &spare, error);
        } else if self.layout.is_none() && self.faults.is_empty() {
            let used_lines: HashSet<_> = used.iter().map(|rule| flat.rules[*rule].span.identity()).collect();
            let is_used = |idle: &Rule| used_lines.contains(&idle.span.identity());
            let unused =
                idle.iter().filter(|rule| !is_used(rule) && rule.side(self.hand)[0].precedence() == usize::MAX);
            compiled
                .warnings
                .extend(unused.map(|rule| err!(Map, "this rule matches no tensor").at(rule.span, "").into_warning()));
            compiled.warnings.dedup();
        }
    }

    fn report_missing(&mut self, spare: &mut Vec<&str>) {
        let mut explained = HashSet::new();
        for (rule, slot) in std::mem::take(&mut self.missing) {
            let span = self.flat.rules[rule].span;
            self.faults.add(span, "missing", &slot.name, || {
                let is_elsewhere = self.observed.is_some_and(|observed| observed.tensors.contains_key(&slot.name));
                let place = if is_elsewhere {
                    format!("rank {}", self.circuit.outputs.mesh.describe(slot.rank))
                } else {
                    "the checkpoint".into()
                };
                let error = err!(Map: MissingTensor, "{} is missing from {place}", slot.name).fact("tensor", &slot.name).at(span, "this rule needs it");
                let ends_alike = |name: &&str| name.ends_with(&slot.name) || slot.name.ends_with(*name);
                match text::nearest(&slot.name, spare.iter().copied())
                    .or_else(|| spare.iter().copied().find(ends_alike))
                {
                    Some(near) if text::folded(near) != text::folded(&slot.name) => {
                        explained.insert(text::folded(near));
                        error.help(format!("the checkpoint has {near}: is that the one?"))
                    }
                    _ => error.help(
                        "the save may be incomplete, or the config another model's; `mapc inspect` lists what is there. \
                         Tensors that were frozen can be taken from the base model, with --base and --fill",
                    ),
                }
            });
        }
        spare.retain(|name| !explained.contains(&text::folded(name)));
    }

    /// Reports the layout's tensors that no rule has, and returns the rules that seem meant for them.
    fn report_unwritten<'r>(&mut self, unclaimed: &[&str], idle: &[&'r Rule<'a>]) -> Vec<&'r Rule<'a>> {
        let Some(layout) = self.layout else { return vec![] };
        let mut kinds = IndexMap::<String, Vec<&str>>::new();
        for name in unclaimed.iter().filter(|name| layout[**name].tied_to.is_none()) {
            kinds.entry(text::folded(name)).or_default().push(name);
        }
        let (mut misspelt, mut others) = (Vec::new(), Vec::new());
        for names in kinds.into_values() {
            let Some(rule) = misspelt_rule(names[0], idle, self.hand) else {
                others.extend(names);
                continue;
            };
            misspelt.push(rule);
            let error = err!(Map: UnwrittenTensors, "no rule gives {}", text::list_folded(names.iter().copied(), 1))
                .fact("tensors", &names);
            self.faults.add_unplaced(
                "unwritten",
                &names,
                error.at(rule.span, "the layout has no such tensor").help(format!("did you mean {}?", names[0])),
            );
        }
        if let Some(first) = others.first() {
            let error = err!(Map: UnwrittenTensors, "no rule gives {}", text::list_folded(others.iter().copied(), 8))
                .fact("tensors", &others)
                .at(&layout[*first].statement.span, "the layout has it")
                .help("add a rule for it; `*: rename` passes on whatever no other rule has");
            self.faults.add_unplaced("unwritten", &others, error);
        }
        misspelt
    }
}
