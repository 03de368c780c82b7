//! Finds a rule for each tensor of the target: picks the tensors that may belong together, and has them tried.

use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;

use super::links::Links;
use super::model::{Model, Part};
use super::operations::{Instance, Leeway, Operations, Pair};
use super::rule::Rule;
use crate::error::Result;
use crate::runtime::Progress;
use crate::runtime::sample::sample;
use crate::tools::arrangement::divisors;

/// Of the tensors that share values with one, or that are named like it, so many are tried.
const CANDIDATES: usize = 8;
const MOST_FUSED: usize = 4;
/// After so many failures in one pass, the other tensors of a stencil are not tried.
const FAILURES: usize = 4;
/// A search by name looks through all of the source, and compares the names of so many of its tensors.
const MOST_BY_NAME: usize = 1000;
const MOST_COMPARED: usize = 256;
/// A shuffled tensor may keep no run that a probe could find, but trying all shuffles on a large one takes too long.
const SMALL_ELEMENTS: u64 = 1 << 20;

struct Search<'a> {
    pair: Pair<'a>,
    links: &'a Links,
    /// The parts of the source, and of the target, that have a rule.
    claimed: HashSet<usize>,
    given: HashSet<usize>,
    /// The lists that rules so far lead between.
    lists: HashSet<Lists<'a>>,
    rules: Vec<Rule>,
}

/// What comes before the first number of two names, and how far apart those numbers are.
type Lists<'a> = (&'a str, &'a str, Option<i64>);

fn lists_of<'a>(ours: &'a Part, theirs: &'a Part) -> Lists<'a> {
    let offset = theirs.numbers.first().zip(ours.numbers.first()).map(|(a, b)| *a as i64 - *b as i64);
    (ours.stencil.front(), theirs.stencil.front(), offset)
}

pub fn rules(pair: Pair, links: &Links, progress: &Progress) -> Result<Vec<Rule>> {
    let mut search =
        Search { pair, links, claimed: HashSet::new(), given: HashSet::new(), lists: HashSet::new(), rules: vec![] };
    let targets: Vec<usize> = pair.target.stencils().flat_map(|stencil| pair.target.family(stencil, &[])).collect();
    // Tensors that no probe found come last, and go by their names.
    for by_name in [false, true] {
        let (mut failures, mut searches) = (HashMap::new(), 0);
        for &target in &targets {
            let failed = failures.entry(&pair.target.parts[target].stencil).or_insert(0);
            if search.given.contains(&target) || *failed == FAILURES || by_name && searches == MOST_BY_NAME {
                continue;
            }
            progress.check()?;
            searches += 1;
            let is_found = if by_name { search.by_name(target)? } else { search.by_links(target)? };
            *failed += usize::from(!is_found);
        }
    }
    Ok(search.rules)
}

impl<'a> Search<'a> {
    fn is_open(&self, instance: &Instance) -> bool {
        let is_usable = |part: &usize| !self.claimed.contains(part) && !self.pair.source.parts[*part].shares.is_empty();
        instance.from.iter().flatten().all(is_usable)
            && !instance.to.iter().flatten().any(|part| self.given.contains(part))
    }

    fn by_links(&mut self, target: usize) -> Result<bool> {
        let sources = self.likeliest(target, self.links.sources_of(target).collect());
        let singles = self.singles(target, &sources);
        let whole: Vec<Instance> = singles.iter().filter(|single| self.sizes_agree(single)).cloned().collect();
        let mut fused: Vec<Instance> = singles.iter().flat_map(|single| self.splits(single)).collect();
        for stacks_after in singles.iter().map(|single| single.stacks_after).collect::<IndexSet<_>>() {
            let alike: Vec<&Instance> = singles.iter().filter(|single| single.stacks_after == stacks_after).collect();
            fused.extend(self.joins(&alike));
        }
        let padded = singles.into_iter().filter(|single| !self.is_needed_elsewhere(single)).collect();
        for (instances, padding) in [(whole, false), (fused, false), (padded, true)] {
            for shuffles in [false, true] {
                for instance in &instances {
                    if self.try_on(instance, Leeway { shuffles, padding })? {
                        return Ok(true);
                    }
                }
            }
        }
        Ok(false)
    }

    /// Whether what would be cut off as padding may be another target's values.
    fn is_needed_elsewhere(&self, single: &Instance) -> bool {
        let (source, own) = (single.from[0][0], &single.to[0]);
        let place = |target: usize| self.links.place_in_source(source, target);
        let mut others = self.links.targets_of(&[source]).into_iter().filter(|target| !own.contains(target));
        others.any(|other| !self.given.contains(&other) && place(other) != place(own[0]))
    }

    fn by_name(&mut self, target: usize) -> Result<bool> {
        let (source, wanted) = (self.pair.source, &self.pair.target.parts[target]);
        let is_comparable = |part: &Part| part.elements() > 0 && wanted.elements().is_multiple_of(part.elements());
        let is_stack =
            |part: &Part| part.numbers.len() < wanted.numbers.len() && part.shape().len() > wanted.shape().len();
        let sized = (0..source.parts.len())
            .filter(|part| is_comparable(&source.parts[*part]) || is_stack(&source.parts[*part]));
        let sources = self.likeliest(target, sized.collect());
        let mut singles = self.singles(target, &sources);
        singles.retain(|single| self.sizes_agree(single));
        for shuffles in [false, true].into_iter().filter(|shuffles| !shuffles || wanted.elements() <= SMALL_ELEMENTS) {
            for single in &singles {
                if self.try_on(single, Leeway { shuffles, padding: false })? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// The open ones of `sources`: first those in the same layer, and among them those with the likest names.
    fn likeliest(&self, target: usize, mut sources: Vec<usize>) -> Vec<usize> {
        let (model, wanted) = (self.pair.source, &self.pair.target.parts[target]);
        let remoteness = |part: usize| {
            let ours = &model.parts[part];
            let has_same_numbers = ours.numbers.iter().zip(&wanted.numbers).all(|(a, b)| a == b);
            let is_as_deep = ours.numbers.is_empty() == wanted.numbers.is_empty();
            (!self.lists.contains(&lists_of(ours, wanted)), !has_same_numbers, !is_as_deep)
        };
        sources.retain(|part| !self.claimed.contains(part) && !model.parts[*part].shares.is_empty());
        sources.sort_by_cached_key(|part| remoteness(*part));
        sources.truncate(MOST_COMPARED);
        sources.sort_by_cached_key(|part| {
            let likeness = (strsim::sorensen_dice(&model.parts[*part].name, &wanted.name) * 1000.0) as i64;
            (remoteness(*part), -likeness)
        });
        sources
    }

    /// Each of the first few `sources` as the only one of `target`, as it is and as one of a stack.
    fn singles(&self, target: usize, sources: &[usize]) -> Vec<Instance> {
        let (pair, mut all) = (self.pair, Vec::new());
        let theirs = &pair.target.parts[target];
        for &source in sources {
            let ours = &pair.source.parts[source];
            let shared = ours.numbers.len().min(theirs.numbers.len());
            if ours.numbers.len() != theirs.numbers.len() && ours.shape().len() != theirs.shape().len() {
                let (from, to) = (stack(pair.source, source, Some(shared)), stack(pair.target, target, Some(shared)));
                let stacked = Instance { from: vec![from], to: vec![to], stacks_after: Some(shared) };
                if all.contains(&stacked) {
                    continue;
                }
                all.push(stacked);
            }
            all.push(Instance { from: vec![vec![source]], to: vec![vec![target]], stacks_after: None });
            if all.len() >= CANDIDATES {
                break;
            }
        }
        all.retain(|instance| self.is_open(instance));
        all
    }

    /// The source of `single` divided among all the targets that have some of its values.
    fn splits(&self, single: &Instance) -> Vec<Instance> {
        let (model, own) = (self.pair.target, self.pair.first_target(single));
        let has_layer = !self.pair.first_source(single).numbers.is_empty();
        let mut members: Vec<Vec<usize>> = Vec::new();
        for target in self.links.targets_of(&single.from[0]) {
            let part = &model.parts[target];
            let is_in_same_layer = !has_layer || part.numbers.first() == own.numbers.first();
            let is_new = !self.given.contains(&target) && !members.iter().any(|member| member.contains(&target));
            if part.numbers.len() == own.numbers.len() && is_in_same_layer && is_new {
                members.push(stack(model, target, single.stacks_after));
            }
            if members.len() > MOST_FUSED {
                return vec![];
            }
        }
        self.in_all_orders(&members, |to| Instance { to, ..single.clone() })
    }

    /// The sources of `singles` joined into their one target.
    fn joins(&self, singles: &[&Instance]) -> Vec<Instance> {
        let layer = |single: &Instance| {
            let numbers = &self.pair.first_source(single).numbers;
            (numbers.len(), if single.stacks_after != Some(0) && numbers.len() > 1 { numbers[0] } else { 0 })
        };
        let mut members: Vec<&Instance> =
            singles.iter().copied().filter(|single| layer(single) == layer(singles[0])).collect();
        members.sort_by_key(|single| self.links.place_in_target(&single.from[0], single.to[0][0]));
        let members: Vec<Vec<usize>> = members.iter().map(|single| single.from[0].clone()).collect();
        self.in_all_orders(&members, |from| Instance { from, ..singles[0].clone() })
    }

    /// The given order comes first, but ranks and groups blur which member does.
    fn in_all_orders(&self, members: &[Vec<usize>], with: impl Fn(Vec<Vec<usize>>) -> Instance) -> Vec<Instance> {
        if !(2..=MOST_FUSED).contains(&members.len()) {
            return vec![];
        }
        let all = orders(members).into_iter().map(with);
        all.filter(|instance| self.is_open(instance) && self.sizes_agree(instance)).collect()
    }

    /// Whether the sources have as many elements as the targets, once copies are left out.
    fn sizes_agree(&self, instance: &Instance) -> bool {
        let elements = |model: &Model, members: &[Vec<usize>]| -> u128 {
            members.iter().flatten().map(|part| u128::from(model.parts[*part].elements())).sum()
        };
        let (ours, theirs) = (elements(self.pair.source, &instance.from), elements(self.pair.target, &instance.to));
        let shares = self.pair.first_source(instance).shares.len();
        // Of a split's members, some may have copies and others not.
        let may_have_some_copies = instance.to.len() > 1 && (ours..=ours * shares as u128).contains(&theirs);
        may_have_some_copies || divisors(shares).into_iter().any(|distinct| ours * distinct as u128 == theirs)
    }

    fn try_on(&mut self, instance: &Instance, leeway: Leeway) -> Result<bool> {
        let Some(operations) = self.pair.find(instance, leeway)? else { return Ok(false) };
        if !self.accept(instance.clone(), operations.clone())? {
            return Ok(false);
        }
        // A bias of zeros fits any operations, and those of its weight are the right ones.
        if let Some(bias) = self.bias_of(instance).filter(|bias| self.is_open(bias)) {
            let follows = self.pair.holds(&bias, &operations)?;
            let own = if follows { Some(operations) } else { self.pair.find(&bias, Leeway::default())? };
            if let Some(own) = own
                && self.accept(bias, own)?
                && let Some(rule) = self.rules.last_mut()
            {
                rule.is_a_guess = false;
            }
        }
        Ok(true)
    }

    fn bias_of(&self, weights: &Instance) -> Option<Instance> {
        let side = |model: &Model, members: &[Vec<usize>]| -> Option<Vec<Vec<usize>>> {
            let bias = |part: &usize| model.find(&model.parts[*part].stencil.bias()?, &model.parts[*part].numbers);
            members.iter().map(|member| member.iter().map(bias).collect()).collect()
        };
        let (from, to) = (side(self.pair.source, &weights.from)?, side(self.pair.target, &weights.to)?);
        Some(Instance { from, to, stacks_after: weights.stacks_after })
    }

    fn accept(&mut self, example: Instance, operations: Operations) -> Result<bool> {
        let wanted = self.pair.first_target(&example);
        let widened = Rule::widened(self.pair, example, operations, &|instance| self.is_open(instance))?;
        let Some(mut rule) = widened else { return Ok(false) };
        let values = sample(&wanted.shares[0])?;
        rule.is_a_guess = values.len() > 1 && values.iter().all(|value| *value == values[0]);
        let has_only_vectors = || self.pair.target.parts.iter().all(|part| part.shape().len() < 2);
        rule.is_telling = !rule.is_a_guess && (wanted.shape().len() > 1 || has_only_vectors());
        for instance in &rule.instances {
            self.claimed.extend(instance.from.iter().flatten());
            self.given.extend(instance.to.iter().flatten());
        }
        self.lists.insert(lists_of(self.pair.first_source(&rule.example), wanted));
        self.rules.push(rule);
        Ok(true)
    }
}

/// The part alone, or with all that share its first numbers.
fn stack(model: &Model, part: usize, stacks_after: Option<usize>) -> Vec<usize> {
    let own = &model.parts[part];
    match stacks_after {
        Some(shared) => model.family(&own.stencil, &own.numbers[..shared]).collect(),
        None => vec![part],
    }
}

fn orders<T: Clone>(items: &[T]) -> Vec<Vec<T>> {
    if items.len() < 2 {
        return vec![items.to_vec()];
    }
    let mut all = Vec::new();
    for first in 0..items.len() {
        for rest in orders(&[&items[..first], &items[first + 1..]].concat()) {
            all.push([&items[first..=first], &rest].concat());
        }
    }
    all
}
