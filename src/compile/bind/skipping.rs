//! Leaves out the uses of rules that are outside the [`Focus`], and the combinations of choices that cannot fit.

use std::hash::BuildHasher;

use super::Binder;
use crate::compile::Focus;
use crate::compile::captures::Captures;
use crate::compile::claims::{self, Item, Known, Use};
use crate::compile::rule::Purpose;
use crate::compile::template::{Spread, Template};
use crate::error::{Error, Result};

/// How many of the layout's tensors are looked for before all are.
const SAMPLE: usize = 32;

impl Binder<'_, '_> {
    pub(super) fn is_tied(&self, item: &Item) -> bool {
        !self.tie_owners.is_empty()
            && (self.tie_owners.contains(item.name)
                || self.layout.is_some_and(|layout| layout[item.name].tied_to.is_some()))
    }

    /// Whether this use of a rule, which is the `number`th, need not be built.
    pub(super) fn skips(&mut self, number: usize, rule: usize, captures: &Captures, items: &[Item]) -> Result<bool> {
        // The names of a tie are joined afterwards, which needs them all.
        if matches!(self.focus, Focus::All | Focus::Needs(_)) || items.iter().any(|item| self.is_tied(item)) {
            return Ok(false);
        }
        let templates = self.flat.rules[rule].side(self.hand.other());
        let is_elsewhere = self.is_elsewhere(rule, templates, captures)?;
        let Focus::Survey { first } = self.focus else { return Ok(is_elsewhere) };
        let shapes: smallvec::SmallVec<[&[u64]; 4]> = items.iter().map(|item| item.shape).collect();
        self.operations(rule, captures)?;
        let kind = (rule, shapes, self.known_operations(rule, captures).map(|(read, _)| read));
        let is_new = self.surveyed.insert(self.surveyed.hasher().hash_one(kind));
        Ok(number >= first && !is_new)
    }

    /// Whether the rank in focus has none of these names. In a survey, it only sees that each has a place.
    pub(super) fn is_elsewhere(&mut self, rule: usize, templates: &[Template], captures: &Captures) -> Result<bool> {
        let mut is_here = false;
        for template in templates {
            let mut is_excluded = false;
            for index in template.indices() {
                let spread = index.spread_over(self.mesh);
                let (Some(spread), Some(value)) = (spread, captures.index(&index.name)) else { continue };
                let holder = self.partition(rule, index, spread, captures)?.holder(value);
                let Focus::Rank(rank) = self.focus else { continue };
                let is_own = match spread {
                    Spread::Stages => holder % self.mesh.pp == rank.pp,
                    Spread::Axis(axis) => holder == self.mesh.coordinate(rank, &axis),
                };
                // A list that this use would add values to must be of no concern to the uses that are built.
                let mut unstacked = template.indices().filter(|other| !captures.contains(&other.name));
                is_excluded |= !is_own && unstacked.all(|other| self.lists.is_inside(rule, &other.name, &index.name));
            }
            is_here |= !is_excluded;
        }
        Ok(!is_here)
    }

    /// Whether a use that has been built and checked is to stay in the circuit.
    pub(super) fn is_needed(&self, items: &[Item]) -> bool {
        let Focus::Needs(needs) = self.focus else { return true };
        items.iter().any(|item| needs.contains(item.name) || self.is_tied(item))
    }

    /// A name that the checkpoint lacks, if a few of the layout's tensors show one. Most wrong choices end here.
    pub(super) fn sampled_misfit(&self) -> Option<Error> {
        let (layout, observed) = (self.layout?, self.observed?);
        let step = (layout.len() / SAMPLE).max(1);
        let claims = claims::claim(self.flat, self.hand, Known::Sample(layout, step), None);
        for Use { rule, captures, items } in claims.uses() {
            let (rule, captures) = (&self.flat.rules[rule], &captures);
            let may_be_absent = |item: &Item| self.is_tied(item) || self.fill.is_match(item.name);
            if rule.purpose != Purpose::Move || items.iter().any(may_be_absent) {
                continue;
            }
            for template in rule.side(self.hand.other()) {
                let is_known = template.captures().all(|capture| captures.contains(capture))
                    && !template.indices().any(|index| index.local && index.spread_over(self.mesh).is_some());
                let name = template.render(captures);
                if is_known && !observed.tensors.contains_key(&name) {
                    return Some(err!(Map: MissingTensor, "{name} is missing from the checkpoint").at(rule.span, ""));
                }
            }
        }
        None
    }
}
