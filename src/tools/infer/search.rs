//! Finds the rule for each kind of tensor, by trying operations on one layer and sampling the results.

use std::collections::{HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};

use super::links::Links;
use super::writing::{self, Rule};
use crate::error::Result;
use crate::format::Stored;
use crate::mesh::{Rank, Slot};
use crate::runtime::sample::sampled_similarity;
use crate::store::Checkpoint;
use crate::text;
use crate::tools::arrangement::{self, Repair, divisors, run_rule};

/// Tensors whose names differ only in their numbers, lowest first.
type Family<'a> = Vec<&'a str>;

fn numbers(name: &str) -> Vec<u64> {
    name.split('.').filter(|part| text::is_number(part)).filter_map(|part| part.parse().ok()).collect()
}

fn families<'a>(names: impl Iterator<Item = &'a str>) -> IndexMap<String, Family<'a>> {
    let mut families = IndexMap::<String, Family>::new();
    names
        .collect::<IndexSet<_>>()
        .into_iter()
        .for_each(|name| families.entry(text::folded(name)).or_default().push(name));
    families.values_mut().for_each(|family| family.sort_by_cached_key(|name| numbers(name)));
    families
}

struct Search<'a> {
    source: &'a Checkpoint,
    target: &'a Checkpoint,
    links: &'a Links,
    /// Each of the source's tensors, on every rank that has it.
    copies: IndexMap<&'a str, Vec<(Rank, &'a Stored)>>,
    claimed: HashSet<String>,
    given: HashSet<String>,
    rules: Vec<Rule>,
}

pub fn rules(source: &Checkpoint, target: &Checkpoint, links: &Links) -> Result<Vec<Rule>> {
    let mut search = Search {
        source,
        target,
        links,
        copies: IndexMap::new(),
        claimed: HashSet::new(),
        given: HashSet::new(),
        rules: vec![],
    };
    source
        .weights
        .tensors
        .iter()
        .for_each(|(slot, tensor)| search.copies.entry(&slot.name).or_default().push((slot.rank, tensor)));
    // First by whole families, then tensor by tensor. Those that no probe found come last, and go by their names.
    for (by_family, by_name) in [(true, false), (true, true), (false, false), (false, true)] {
        let grouped = |names: Vec<&'_ str>| -> Vec<Vec<String>> {
            let all = if by_family {
                families(names.into_iter()).into_values().collect()
            } else {
                names.into_iter().map(|name| vec![name]).collect::<Vec<_>>()
            };
            all.into_iter().map(|family| family.into_iter().map(String::from).collect()).collect()
        };
        let sources = grouped(search.copies.keys().copied().filter(|name| !search.claimed.contains(*name)).collect());
        let targets = grouped(target.weights.names().filter(|name| !search.given.contains(*name)).collect());
        for family in targets.iter().take(2000) {
            if !search.given.contains(&family[0]) {
                search.explain(family, &sources, &targets, by_name)?;
            }
        }
    }
    Ok(search.rules)
}

type Names = [String];

impl Search<'_> {
    fn link(&self, source: &Names, target: &Names) -> Option<super::links::Link> {
        self.links.get(&target[0])?.get(&source[0]).copied()
    }

    fn explain(
        &mut self,
        target: &Names,
        sources: &[Vec<String>],
        targets: &[Vec<String>],
        by_name: bool,
    ) -> Result<()> {
        let is_open = |source: &&Vec<String>| {
            !self.claimed.contains(&source[0]) && (by_name || self.link(source, target).is_some())
        };
        let mut linked: Vec<&Names> = sources.iter().filter(is_open).map(Vec::as_slice).collect();
        linked.sort_by_cached_key(|source| {
            (numbers(&source[0]) != numbers(&target[0]), strsim::levenshtein(&source[0], &target[0]))
        });
        linked.truncate(8);
        let mut attempts: Vec<(Vec<&Names>, Vec<&Names>)> = Vec::new();
        for &source in &linked {
            let shares = |other: &&Vec<String>| {
                !self.given.contains(&other[0]) && other.len() == target.len() && self.link(source, other).is_some()
            };
            let mut parts: Vec<&Names> = targets.iter().filter(shares).map(Vec::as_slice).collect();
            parts.sort_by_key(|part| self.link(source, part).map(|link| link.first[0]));
            if (2..=4).contains(&parts.len()) && !by_name {
                attempts.extend(orders(&parts).into_iter().map(|parts| (vec![source], parts)));
            }
        }
        if (2..=4).contains(&linked.len()) && !by_name {
            let mut parts = linked.clone();
            parts.sort_by_key(|part| self.link(part, target).map(|link| link.first[1]));
            attempts.extend(orders(&parts).into_iter().map(|parts| (parts, vec![target])));
        }
        attempts.extend(linked.iter().map(|source| (vec![*source], vec![target])));
        // A shuffled vector keeps no run that a probe could find.
        let is_vector = self.wanted(&target[0]).is_some_and(|tensor| tensor.shape().len() == 1);
        for shuffles in [false, true].into_iter().filter(|shuffles| !*shuffles || !by_name || is_vector) {
            for (from, to) in &attempts {
                if let Some(mut rule) = self.try_rules(from, to, shuffles)? {
                    self.claimed.extend(rule.claims.iter().cloned());
                    self.given.extend(to.iter().flat_map(|family| family.iter().cloned()));
                    rule.is_telling &= !by_name;
                    self.rules.push(rule);
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn inputs<'n>(&self, names: impl Iterator<Item = &'n String>) -> Vec<(Slot, Stored)> {
        names
            .flat_map(|name| {
                self.copies[name.as_str()].iter().map(move |(rank, tensor)| (Slot::new(name, *rank), (*tensor).clone()))
            })
            .collect()
    }

    fn wanted(&self, name: &str) -> Option<&Stored> {
        self.target.weights.tensors.get(&Slot::from(name))
    }

    fn try_rules(&self, from: &[&Names], to: &[&Names], shuffles: bool) -> Result<Option<Rule>> {
        let Some(mut rule) = writing::rule(from, to) else { return Ok(None) };
        let wanted: Vec<&Stored> = to.iter().filter_map(|family| self.wanted(&family[0])).collect();
        // Whatever is stacked into the first target is needed to make it.
        let shared = numbers(&to[0][0]).len();
        let first_layer = from.iter().flat_map(|family| {
            family
                .iter()
                .filter(|name| numbers(name).into_iter().take(shared).eq(numbers(&family[0]).into_iter().take(shared)))
        });
        let inputs = self.inputs(first_layer);
        let skip = rule.stacking.iter().filter(|operation| operation.starts_with("unstack")).count();
        let shapes: Vec<Vec<u64>> = from
            .iter()
            .map(|family| self.copies[family[0].as_str()][0].1.shape().iter().skip(skip).copied().collect())
            .collect();

        'candidates: for regrouping in regroupings(&shapes, &wanted, self.source.mesh.tp as usize) {
            (rule.regrouping, rule.repairs) = (regrouping, vec![]);
            let Some(outputs) = run_rule(&rule.line(), self.source.mesh, &inputs) else { continue };
            let outputs: HashMap<String, Stored> =
                outputs.into_iter().map(|(slot, tensor)| (slot.name, tensor)).collect();
            let mut repairs: Vec<Repair> = Vec::new();
            for (family, wanted) in to.iter().zip(&wanted) {
                // Padding would let a fusion pass that merely has the target in front.
                let is_plausible =
                    |ours: &&Stored| from.len() + to.len() == 2 || ours.view.elements() == wanted.view.elements();
                match outputs
                    .get(&family[0])
                    .filter(is_plausible)
                    .map(|ours| arrangement::find(ours, wanted, shuffles))
                    .transpose()?
                    .flatten()
                {
                    Some((repair, 1.0)) => repairs.push(repair),
                    _ => continue 'candidates,
                }
            }
            rule.repairs = repairs;
            rule.cast = Some((inputs[0].1.dtype, wanted[0].dtype)).filter(|(from, to)| from != to);
            rule.is_telling = wanted[0].shape().len() > 1
                || self.target.weights.tensors.values().all(|tensor| tensor.shape().len() < 2);
            if self.holds_for_all(&rule, to)? {
                return Ok(Some(rule));
            }
        }
        Ok(None)
    }

    /// Whether the rule gives exactly the families `to`, judged by a few of their members.
    fn holds_for_all(&self, rule: &Rule, to: &[&Names]) -> Result<bool> {
        let outputs = run_rule(&rule.line(), self.source.mesh, &self.inputs(rule.claims.iter())).unwrap_or_default();
        let shapes_agree = outputs.iter().all(|(slot, ours)| {
            !self.given.contains(&slot.name)
                && self.wanted(&slot.name).is_some_and(|wanted| wanted.shape() == ours.shape())
        });
        if !shapes_agree || outputs.len() != to.iter().map(|family| family.len()).sum::<usize>() {
            return Ok(false);
        }
        for (slot, ours) in outputs.iter().rev().step_by(outputs.len().div_ceil(8) | 1) {
            if self.wanted(&slot.name).map(|wanted| sampled_similarity(ours, wanted)).transpose()? != Some(1.0) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The given order, and then the others, since ranks and groups blur which part comes first.
fn orders<T: Copy>(items: &[T]) -> Vec<Vec<T>> {
    if items.len() < 2 {
        return vec![items.to_vec()];
    }
    let starting_with = |first: usize| {
        let rest = [&items[..first], &items[first + 1..]].concat();
        orders(&rest).into_iter().map(move |order| [vec![items[first]], order].concat())
    };
    (0..items.len()).flat_map(starting_with).collect()
}

/// The ways to join ranks, and to fuse or unfuse, that could lead from tensors of `shapes` to those `wanted`.
fn regroupings(shapes: &[Vec<u64>], wanted: &[&Stored], tp: usize) -> Vec<Vec<String>> {
    let dims = 0..shapes[0].len();
    let mut joins: Vec<Vec<String>> = vec![if tp > 1 { vec!["same over tp".into()] } else { vec![] }];
    for dim in dims.clone().filter(|_| tp > 1) {
        joins.push(vec![format!("concat(dim={dim}) over tp")]);
        joins.extend(
            divisors(tp)
                .into_iter()
                .filter(|d| (2..tp).contains(d))
                .map(|d| vec![format!("concat(dim={dim}, distinct={d}) over tp")]),
        );
    }
    let mut all = Vec::new();
    if shapes.len() == 1 && wanted.len() == 1 {
        all.extend(joins);
        for (dim, parts) in dims.filter(|_| tp > 1).flat_map(|dim| [(dim, 2), (dim, 3)]) {
            all.push(vec![
                format!("split(dim={dim}, parts={parts})"),
                format!("concat(dim={dim}) over tp"),
                format!("concat(dim={dim})"),
            ]);
        }
        return all;
    }
    let (name, parts): (_, Vec<&[u64]>) = if shapes.len() == 1 {
        ("split", wanted.iter().map(|tensor| tensor.shape()).collect())
    } else {
        ("concat", shapes.iter().map(Vec::as_slice).collect())
    };
    for dim in dims {
        // The parts of a split may yet be transposed.
        let along =
            |axis: Option<usize>| parts.iter().map(|shape| shape.get(axis?).copied()).collect::<Option<Vec<u64>>>();
        let mirrored = along(parts[0].len().checked_sub(dim + 1)).filter(|_| name == "split");
        for lengths in along(Some(dim)).into_iter().chain(mirrored).collect::<IndexSet<_>>() {
            let common = divisors(lengths[0] as usize)
                .into_iter()
                .filter(|d| lengths.iter().all(|length| length.is_multiple_of(*d as u64)))
                .collect::<Vec<_>>();
            let unit = *common.last().unwrap_or(&1) as u64;
            let shares: Vec<u64> = lengths.iter().map(|length| length / unit).collect();
            let shares =
                if shares.iter().all(|share| *share == 1) { String::new() } else { format!(", parts={shares:?}") };
            let fusion = |groups: usize| {
                vec![format!(
                    "{name}(dim={dim}{shares}{})",
                    if groups > 1 { format!(", groups={groups}") } else { String::new() }
                )]
            };
            all.extend(joins.iter().map(|join| [join.clone(), fusion(1)].concat()));
            // Unfusing on each rank holds for any degree. It looks like groups when there are as many as ranks.
            let per_rank = joins.iter().skip(1).map(|join| [fusion(1), join.clone()].concat());
            let grouped = common
                .iter()
                .filter(|groups| (2..=256).contains(*groups) || **groups as u64 == unit)
                .flat_map(|groups| joins.iter().map(|join| [join.clone(), fusion(*groups)].concat()));
            if lengths.len() == 3 { all.extend(grouped.chain(per_rank)) } else { all.extend(per_rank.chain(grouped)) }
        }
    }
    all
}
