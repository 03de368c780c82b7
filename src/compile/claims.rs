//! Gives each known tensor to the one rule that claims it, and groups them into uses of that rule.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use smallvec::SmallVec;

use super::Leftovers;
use super::captures::{Captured, Captures};
use super::faults::Faults;
use super::finder::Finder;
use super::flatten::Flat;
use super::layout::Layout;
use super::lists::Lists;
use super::placement::{self, Partitions};
use super::program::Hand;
use super::rule::Purpose;
use super::template::Template;
use crate::mesh::{Grid, Listing, Rank};

/// The tensors that a map starts from.
#[derive(Clone, Copy)]
pub enum Known<'k> {
    Layout(&'k Layout<'k>),
    /// One in so many of a layout's, counted from its end.
    Sample(&'k Layout<'k>, usize),
    /// With its grid, in all of the map's axes.
    Checkpoint(&'k Listing, Grid),
}

/// One known tensor on one rank.
pub struct Item<'k> {
    pub name: &'k str,
    pub rank: Rank,
    pub shape: &'k [u64],
    pub member: usize,
    /// The values of the captures that only this side has, in order of name.
    pub position: Box<[u64]>,
}

/// One use of a rule.
pub struct Use<'c, 'k> {
    pub rule: usize,
    /// The values of the captures that both sides have.
    pub captures: Captures,
    pub items: Items<'c, 'k>,
}

pub enum Items<'c, 'k> {
    One([Item<'k>; 1]),
    Group(&'c [Item<'k>]),
}

impl<'k> std::ops::Deref for Items<'_, 'k> {
    type Target = [Item<'k>];

    fn deref(&self) -> &[Item<'k>] {
        match self {
            Self::One(one) => one,
            Self::Group(group) => group,
        }
    }
}

enum Stored<'k> {
    /// A layout's tensor that its rule takes alone, as most are. Its captures are found again when they are needed.
    Alone { rule: usize, template: &'k Template, name: &'k str, shape: &'k [u64] },
    /// A position in [`Claims::groups`].
    Group(usize),
}

#[derive(Default)]
pub struct Claims<'k> {
    in_order: Vec<Stored<'k>>,
    groups: IndexMap<(usize, Captures), Vec<Item<'k>>, RandomState>,
    /// The rules that have any use.
    pub used: foldhash::HashSet<usize>,
    pub unclaimed: Vec<&'k str>,
    /// With the values that the known side has.
    pub lists: Lists<'k>,
    pub faults: Faults,
}

impl<'k> Claims<'k> {
    pub fn uses(&self) -> impl Iterator<Item = Use<'_, 'k>> {
        self.in_order.iter().filter_map(|stored| match *stored {
            Stored::Alone { rule, template, name, shape } => {
                let item = Item { name, rank: Rank::default(), shape, member: 0, position: Box::default() };
                Some(Use { rule, captures: template.matches(name)?, items: Items::One([item]) })
            }
            Stored::Group(position) => {
                let ((rule, captures), items) = self.groups.get_index(position)?;
                Some(Use { rule: *rule, captures: captures.clone(), items: Items::Group(items) })
            }
        })
    }
}

/// The indices that the `hand` side of a rule has and the other lacks, in order of name.
pub fn one_sided<'r>(ours: &'r [Template], theirs: &[Template]) -> Vec<&'r str> {
    let is_theirs = |name: &&str| theirs.first().is_none_or(|other| other.captures().any(|capture| capture == *name));
    let mut names: Vec<&str> = ours[0].captures().filter(|name| !is_theirs(name)).collect();
    names.sort_unstable();
    names.dedup();
    names
}

pub fn claim<'k>(flat: &'k Flat, hand: Hand, known: Known<'k>, leftovers: Option<&Leftovers>) -> Claims<'k> {
    let (mut templates, mut only_ours) = (Vec::new(), Vec::new());
    for (index, rule) in flat.rules.iter().enumerate() {
        let ours = if rule.purpose == Purpose::EmptyLayer { &[] } else { rule.side(hand) };
        templates.extend(ours.iter().enumerate().map(|(member, template)| (index, member, template)));
        only_ours.push(if ours.is_empty() { vec![] } else { one_sided(ours, rule.side(hand.other())) });
    }
    templates.sort_by_key(|(.., template)| std::cmp::Reverse(template.precedence()));
    let finder = Finder::new(&templates.iter().map(|(.., template)| *template).collect::<Vec<_>>());
    let mut claims = Claims { lists: Lists::new(&flat.rules), ..Claims::default() };
    let (mesh, partitions) = match known {
        Known::Checkpoint(listing, mesh) => (mesh, placement::observe(flat, hand, &claims.lists, listing, mesh)),
        _ => (Grid::WHOLE, Partitions::default()),
    };
    let is_layout = !matches!(known, Known::Checkpoint(..));
    let claimer = Claimer { is_layout, flat, hand, mesh, leftovers, templates, finder, only_ours, partitions };
    match known {
        Known::Layout(layout) => {
            claims.in_order.reserve_exact(layout.len());
            for (name, declared) in layout {
                claimer.add(name, [(Rank::default(), &declared.shape[..])], &mut claims);
            }
        }
        Known::Sample(layout, step) => {
            for (name, declared) in layout.iter().rev().step_by(step) {
                claimer.add(name, [(Rank::default(), &declared.shape[..])], &mut claims);
            }
        }
        Known::Checkpoint(listing, _) => {
            for (name, copies) in &listing.tensors {
                claimer.add(name, copies.iter().map(|(rank, shape)| (*rank, &shape[..])), &mut claims);
            }
        }
    }
    claims
}

struct Claimer<'c, 'l> {
    is_layout: bool,
    flat: &'c Flat<'c>,
    hand: Hand,
    mesh: Grid,
    leftovers: Option<&'l Leftovers>,
    /// Each with its rule and its place in the tuple, by falling precedence.
    templates: Vec<(usize, usize, &'c Template)>,
    finder: Finder,
    /// For each rule, its [`one_sided`] indices.
    only_ours: Vec<Vec<&'c str>>,
    partitions: Partitions,
}

impl<'k> Claimer<'k, '_> {
    fn add(&self, name: &'k str, copies: impl IntoIterator<Item = (Rank, &'k [u64])>, claims: &mut Claims<'k>) {
        // The binder reports it.
        if self.flat.scope.spend(16).is_err() {
            return;
        }
        let candidates = self.finder.candidates(name).into_iter();
        drop(self.flat.scope.spend(2 * candidates.len()));
        let matches: SmallVec<[_; 2]> =
            candidates.filter_map(|at| Some((at, self.templates[at].2.matches(name)?))).collect();
        let mut is_claimed = false;
        for (rank, shape) in copies {
            let Some((winner, mut captures)) = self.winner(name, rank, &matches, claims) else { continue };
            let (rule, member, template) = self.templates[winner];
            claims.used.insert(rule);
            is_claimed = true;
            if self.flat.rules[rule].purpose == Purpose::Move {
                claims.lists.record(rule, &captures);
            }
            let members = self.flat.rules[rule].side(self.hand).len();
            if self.is_layout && members == 1 && self.only_ours[rule].is_empty() {
                claims.in_order.push(Stored::Alone { rule, template, name, shape });
                continue;
            }
            let mut index_of =
                |capture: &str| if let Some(Captured::Index(value)) = captures.remove(capture) { value } else { 0 };
            let position = self.only_ours[rule].iter().map(|capture| index_of(capture)).collect();
            let group = claims.groups.entry((rule, captures));
            if matches!(group, indexmap::map::Entry::Vacant(_)) {
                claims.in_order.push(Stored::Group(group.index()));
            }
            group.or_insert_with(|| Vec::with_capacity(members)).push(Item { name, rank, shape, member, position });
        }
        if !is_claimed {
            claims.unclaimed.push(name);
        }
    }

    /// Of the templates that match, the one that gets the tensor on `rank`.
    fn winner(
        &self,
        name: &str,
        rank: Rank,
        matches: &[(usize, Captures)],
        claims: &mut Claims,
    ) -> Option<(usize, Captures)> {
        let mut winner: Option<(usize, Captures)> = None;
        for (at, captures) in matches {
            let (index, _, template) = self.templates[*at];
            let (rule, precedence) = (&self.flat.rules[index], template.precedence());
            let first = winner.as_ref().map(|(first, _)| self.templates[*first]);
            if first.is_some_and(|(.., first)| first.precedence() > precedence)
                || precedence < usize::MAX && self.leftovers.is_some_and(|leftovers| leftovers.drop.is_match(name))
            {
                break;
            }
            let is_here = |stages: Vec<u32>| stages.contains(&self.mesh.stage_of(rank));
            if rule.pinned.contains(&self.hand) && !rule.stages_in(self.mesh).map_or(true, is_here) {
                continue;
            }
            let captures = placement::globalise(
                &self.partitions,
                &claims.lists,
                (index, template),
                captures.clone(),
                self.mesh,
                rank,
            );
            match (rule.admits(&captures, &self.flat.scope), first) {
                (Err(error), _) => claims.faults.add(rule.span, "guard", name, || error),
                (Ok(false), _) => {}
                (Ok(true), None) => winner = Some((*at, captures)),
                (Ok(true), Some((first, ..))) => claims.faults.overlap(&self.flat.rules[first], rule, name),
            }
        }
        winner
    }
}
