//! Gives each known tensor to the one rule that claims it, and groups them into uses of that rule.

use indexmap::IndexMap;

use super::faults::Faults;
use super::flatten::{Flat, Purpose};
use super::lists::Lists;
use super::program::Hand;
use super::template::{Captured, Captures, Template};
use super::{Leftovers, placement};
use crate::error::Result;
use crate::mesh::{Grid, Listing, Rank};

/// One known tensor on one rank.
pub struct Item<'k> {
    pub name: &'k str,
    pub rank: Rank,
    pub shape: &'k [u64],
    pub member: usize,
    /// The values of the captures that only this side has, in order of name.
    pub position: Vec<u64>,
}

#[derive(Default)]
pub struct Claims<'k> {
    /// By rule, and by the values of the captures that both sides have.
    pub uses: IndexMap<(usize, Captures), Vec<Item<'k>>>,
    pub unclaimed: Vec<&'k str>,
}

/// The indices that the `hand` side of a rule has and the other lacks, in order of name.
pub fn one_sided<'r>(ours: &'r [Template], theirs: &[Template]) -> Vec<&'r str> {
    let is_theirs = |name: &&str| theirs.first().is_none_or(|other| other.captures().any(|capture| capture == *name));
    let mut names: Vec<&str> = ours[0].captures().filter(|name| !is_theirs(name)).collect();
    names.sort_unstable();
    names.dedup();
    names
}

pub fn claim<'k>(
    flat: &Flat,
    hand: Hand,
    (known, mesh): (&'k Listing, Grid),
    leftovers: Option<&Leftovers>,
    lists: &mut Lists,
    faults: &mut Faults,
) -> Claims<'k> {
    let rules = flat.rules.iter().enumerate().filter(|(_, rule)| rule.purpose != Purpose::EmptyLayer);
    let mut templates: Vec<(usize, usize, &Template)> = rules
        .flat_map(|(index, rule)| rule.side(hand).iter().enumerate().map(move |(member, t)| (index, member, t)))
        .collect();
    templates.sort_by_key(|(.., template)| std::cmp::Reverse(template.precedence()));
    let only_ours: Vec<Vec<&str>> = (flat.rules.iter())
        .map(
            |rule| {
                if rule.side(hand).is_empty() { vec![] } else { one_sided(rule.side(hand), rule.side(hand.other())) }
            },
        )
        .collect();

    let partitions = placement::observe(flat, hand, lists, known, mesh);

    let mut claims = Claims::default();
    for (name, copies) in &known.tensors {
        let matches: Vec<_> =
            templates.iter().filter_map(|&(rule, member, t)| Some((rule, member, t, t.matches(name)?))).collect();
        let mut claimed = false;
        for (&rank, shape) in copies {
            let mut winner: Option<(usize, usize, &Template, Captures)> = None;
            for (rule, member, template, captures) in &matches {
                let is_rest = template.precedence() < usize::MAX;
                if winner.as_ref().is_some_and(|winner| winner.2.precedence() > template.precedence())
                    || is_rest && leftovers.is_some_and(|leftovers| leftovers.drop.is_match(name))
                {
                    break;
                }
                let captures =
                    placement::globalise(&partitions, lists, (*rule, template), captures.clone(), mesh, rank);
                let is_here = |stages: Vec<u32>| stages.contains(&mesh.stage_of(rank));
                if flat.rules[*rule].pinned.contains(&hand) && !flat.rules[*rule].stages_in(mesh).map_or(true, is_here)
                {
                    continue;
                }
                let admitted: Result<bool> = flat.rules[*rule].admits(&captures, &flat.scope);
                match (admitted, &winner) {
                    (Err(error), _) => faults.add(flat.rules[*rule].span, "guard", name, || error),
                    (Ok(false), _) => {}
                    (Ok(true), None) => winner = Some((*rule, *member, template, captures)),
                    (Ok(true), Some((first, ..))) => faults.overlap(&flat.rules[*first], &flat.rules[*rule], name),
                }
            }
            let Some((rule, member, _, mut captures)) = winner else { continue };
            claimed = true;
            if flat.rules[rule].purpose == Purpose::Move {
                lists.record(rule, &captures);
            }
            let mut index_of =
                |capture: &str| if let Some(Captured::Index(value)) = captures.remove(capture) { value } else { 0 };
            let position = only_ours[rule].iter().map(|capture| index_of(capture)).collect();
            claims.uses.entry((rule, captures)).or_default().push(Item { name, rank, shape, member, position });
        }
        if !claimed {
            claims.unclaimed.push(name);
        }
    }
    claims
}
