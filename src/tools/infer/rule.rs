//! Widens what holds for some tensors to all the layers and experts for which it holds too.

use std::collections::{BTreeMap, BTreeSet};

use super::model::{Model, Part, Spread};
use super::names::{CAPTURES, tuple};
use super::operations::{Instance, Operations, Pair, ends};
use super::regrouping::Style;
use crate::error::Result;

/// After failing for so many layers in a row, a rule is not tried on the later ones.
const MOST_MISSES: usize = 16;

pub struct Rule {
    /// The use on which its operations were found.
    pub example: Instance,
    pub operations: Operations,
    /// For each number that both sides capture, what each side adds to the capture's value.
    offsets: Vec<[i64; 2]>,
    pub instances: Vec<Instance>,
    /// The values of the first capture for which it holds, and those for which its names occur on either side.
    pub values: BTreeSet<u64>,
    pub matched: BTreeSet<u64>,
    /// Its example has one value throughout, so that other tensors or operations would have fitted as well.
    pub is_a_guess: bool,
    /// Whether so many values cannot be equal by accident.
    pub is_telling: bool,
}

/// Whether a part of the source, and one of the target, has no rule yet.
pub type IsOpen<'a> = &'a dyn Fn(&Instance) -> bool;

impl Rule {
    /// With as many numbers captured as can be. Nothing, if a map could not name the tensors.
    pub fn widened(pair: Pair, example: Instance, operations: Operations, is_open: IsOpen) -> Result<Option<Self>> {
        let (ours, theirs) = (pair.first_source(&example), pair.first_target(&example));
        let depth = |model: &Model, members: &[Vec<usize>]| {
            let numbers = |member: &Vec<usize>| &model.parts[member[0]].numbers;
            let common = |member| numbers(member).iter().zip(numbers(&members[0])).take_while(|(a, b)| a == b).count();
            members.iter().map(common).min().unwrap_or(0)
        };
        let most = depth(pair.source, &example.from).min(depth(pair.target, &example.to));
        let counts = match example.stacks_after {
            Some(shared) => shared..=shared.min(most),
            None => 0..=most,
        };
        let (values, matched) = Default::default();
        let (offsets, instances) = (vec![], vec![]);
        let mut rule =
            Self { example, operations, offsets, instances, values, matched, is_a_guess: false, is_telling: false };
        for captured in counts.rev() {
            let restarts_on_expert_ranks =
                |spread: &Option<Spread>| *spread == Some(Spread { axis: "ep", restarts: true });
            if rule.example.stacks_after.is_none() && ours.spreads[captured..].iter().any(restarts_on_expert_ranks) {
                break;
            }
            rule.offsets = (0..captured)
                .map(|at| offsets_between(ours.numbers[at], theirs.numbers[at], ours.spreads[at]))
                .collect();
            let is_worth_it = rule.gather(pair, is_open)?;
            if is_worth_it && rule.sides(pair, &|number| number.to_string()).is_some() {
                return Ok(Some(rule));
            }
        }
        Ok(None)
    }

    /// Finds its instances under the present offsets, and tells whether they are enough for a capture.
    fn gather(&mut self, pair: Pair, is_open: IsOpen) -> Result<bool> {
        (self.instances, self.values, self.matched) = Default::default();
        if self.offsets.is_empty() {
            self.instances.push(self.example.clone());
            return Ok(true);
        }
        let (ours, theirs) = (pair.first_source(&self.example), pair.first_target(&self.example));
        let mut by_outer = BTreeMap::<u64, BTreeSet<Vec<u64>>>::new();
        for (side, model, part) in [(0, pair.source, ours), (1, pair.target, theirs)] {
            for other in model.family(&part.stencil, &[]).map(|other| &model.parts[other]) {
                let has_same_rest = other.numbers[self.offsets.len()..] == part.numbers[self.offsets.len()..];
                let values = other
                    .numbers
                    .iter()
                    .zip(&self.offsets)
                    .map(|(number, added)| number.checked_add_signed(-added[side]));
                if let Some(values) = values.collect::<Option<Vec<u64>>>()
                    && (has_same_rest || self.example.stacks_after.is_some())
                {
                    by_outer.entry(values[0]).or_default().insert(values);
                }
            }
        }
        let mut misses = 0;
        'outer: for (outer, all_values) in by_outer {
            self.matched.insert(outer);
            if misses == MOST_MISSES {
                continue;
            }
            let instances = all_values.iter().map(|values| self.instance(pair, values).filter(is_open));
            let Some(instances) = instances.collect::<Option<Vec<Instance>>>() else { continue };
            // The whole map is run in the end, so the experts in between can wait until then.
            for instance in ends(&instances) {
                if !pair.holds(instance, &self.operations)? {
                    misses += usize::from(!self.values.is_empty());
                    continue 'outer;
                }
            }
            misses = 0;
            self.values.insert(outer);
            self.instances.extend(instances);
        }
        let needs_a_capture =
            self.example.stacks_after.is_some() || ours.spreads[0].is_some_and(|spread| spread.restarts);
        let gains_by_one = self.values.len() > 1 || self.values == self.matched || self.is_inside_a_list(pair);
        Ok(self.instances.contains(&self.example) && (needs_a_capture || gains_by_one))
    }

    /// Whether the first number counts layers with several tensors each, and not the steps of a sequence.
    fn is_inside_a_list(&self, pair: Pair) -> bool {
        let ours = pair.first_source(&self.example);
        pair.source.stencils().filter(|stencil| stencil.front() == ours.stencil.front()).nth(2).is_some()
    }

    /// The tensors that it takes and gives when its captures have `values`, if all are there.
    fn instance(&self, pair: Pair, values: &[u64]) -> Option<Instance> {
        let members = |side: usize, model: &Model, members: &[Vec<usize>]| -> Option<Vec<Vec<usize>>> {
            let shown = values.iter().zip(&self.offsets).map(|(value, added)| value.checked_add_signed(added[side]));
            let shown: Vec<u64> = shown.collect::<Option<_>>()?;
            let mut all = Vec::new();
            for like in members.iter().map(|member| &model.parts[member[0]]) {
                let parts: Vec<usize> = match self.example.stacks_after {
                    Some(_) => model.family(&like.stencil, &shown).collect(),
                    None => vec![model.find(&like.stencil, &[&shown, &like.numbers[shown.len()..]].concat())?],
                };
                all.push(Some(parts).filter(|parts| !parts.is_empty())?);
            }
            Some(all)
        };
        let (from, to) = (members(0, pair.source, &self.example.from)?, members(1, pair.target, &self.example.to)?);
        Some(Instance { from, to, stacks_after: self.example.stacks_after })
    }

    /// Its two patterns, and the members of the right one's tuple. `count` spells an offset.
    fn sides(&self, pair: Pair, count: &dyn Fn(u64) -> String) -> Option<([String; 2], Vec<String>)> {
        let patterns = |side: usize, model: &Model, members: &[Vec<usize>]| -> Vec<String> {
            members.iter().map(|member| self.pattern(side, &model.parts[member[0]], count)).collect()
        };
        let (left, _) = tuple(&patterns(0, pair.source, &self.example.from))?;
        let (right, members) = tuple(&patterns(1, pair.target, &self.example.to))?;
        Some(([left, right], members))
    }

    fn pattern(&self, side: usize, part: &Part, count: &dyn Fn(u64) -> String) -> String {
        if self.offsets.is_empty() && self.example.stacks_after.is_none() {
            return part.name.clone();
        }
        part.stencil.fill(|at| {
            if at >= self.offsets.len() && self.example.stacks_after.is_none() {
                return part.numbers[at].to_string();
            }
            let offset = match self.offsets.get(at).map_or(0, |added| added[side]) {
                0 => String::new(),
                // Only a list that goes on from another's end is offset by a size of the model.
                added if added > 0 && side == 1 => format!(" + {}", count(added.unsigned_abs())),
                added => format!(" {} {}", if added > 0 { "+" } else { "-" }, added.abs()),
            };
            let spread = match part.spreads[at] {
                Some(Spread { axis, restarts }) => format!(" {} {axis}", if restarts { "within" } else { "over" }),
                None => String::new(),
            };
            format!("{{{}{offset}{spread}}}", CAPTURES[at])
        })
    }

    /// Its patterns and its operations.
    pub fn spell(&self, pair: Pair, style: Style, count: &dyn Fn(u64) -> String) -> ([String; 2], String) {
        let (sides, members) = self.sides(pair, count).unwrap_or_default();
        let operations = self.operations.spell(&members, style);
        (sides, if operations.is_empty() { "rename".into() } else { operations.join(", ") })
    }

    /// Whether the members of its right side's tuple differ in their numbers.
    pub fn gives_several_numbers(&self, pair: Pair) -> bool {
        let first = &pair.first_target(&self.example).numbers;
        self.example.to.iter().any(|member| pair.target.parts[member[0]].numbers != *first)
    }

    /// The stages that have its tensors, unless a capture spreads them.
    pub fn stages<'a>(&self, pair: Pair<'a>) -> Option<&'a [u32]> {
        let ours = pair.first_source(&self.example);
        let is_captured = !self.offsets.is_empty() || self.example.stacks_after.is_some();
        let is_spread = is_captured && ours.spreads.iter().flatten().any(|spread| spread.axis == "pp");
        (!is_spread).then_some(&ours.stages)
    }
}

/// Neither is negative where that can be, so that no name stands for a negative number.
fn offsets_between(ours: u64, theirs: u64, spread: Option<Spread>) -> [i64; 2] {
    let ahead = theirs as i64 - ours as i64;
    if ahead >= 0 || spread.is_some_and(|spread| spread.restarts) { [0, ahead] } else { [-ahead, 0] }
}
