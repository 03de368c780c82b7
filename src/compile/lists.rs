//! Tells which indices count through the same list, so that two lists never share a range by sharing a letter.
//!
//! Two rules' indices are one list if they have one name and, on either side, the same text in front: `text.{i}`
//! and `vision.{i}` are two. A list inside another, such as each layer's experts, has a range for each outer value.

use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::captures::{Captured, Captures};
use super::rule::{Purpose, Rule};
use super::template::{Index, Segment, Spread, Template};

/// One list, with the values of the captures around it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ListKey(usize, SmallVec<[Captured; 1]>);

#[derive(Clone, Default)]
pub struct Lists<'r> {
    /// By rule and name of index.
    ids: HashMap<(usize, &'r str), usize>,
    /// For each list, the captures that come before its index in all of its rules.
    outer: Vec<Vec<&'r str>>,
    /// For each name, a list of all its values, for a dropped tensor that belongs to no single list.
    everything: HashMap<&'r str, usize>,
    /// Clones share a list until they add to it.
    values: HashMap<ListKey, Rc<BTreeSet<u64>>>,
}

/// One index in one rule.
struct Use<'r> {
    rule: usize,
    name: &'r str,
    spread: Option<Spread>,
    /// For each template that has it: the side, the text in front, the offset, and the list that it goes through.
    fronts: Vec<(usize, String, i64, Option<Vec<u64>>)>,
    outer: Vec<&'r str>,
}

fn uses<'r>(index: usize, rule: &'r Rule) -> Vec<Use<'r>> {
    let mut found: Vec<Use> = Vec::new();
    for (side, templates) in [&rule.left, &rule.right].into_iter().enumerate() {
        for template in templates {
            for (at, segment) in template.0.iter().enumerate() {
                let Segment::Index(Index { name, offset, numbers, spread, .. }) = segment else { continue };
                let front = (side, Template(template.0[..at].to_vec()).to_string(), *offset, numbers.clone());
                let before: Vec<&str> = template.captures().take_while(|capture| capture != name).collect();
                match found.iter_mut().find(|known| known.name == name) {
                    Some(known) => {
                        known.fronts.push(front);
                        known.spread = known.spread.or(*spread);
                        known.outer.retain(|capture| before.contains(capture));
                    }
                    None => found.push(Use { rule: index, name, spread: *spread, fronts: vec![front], outer: before }),
                }
            }
        }
    }
    found
}

/// By an index's name, and by its spread or regardless of that: the rules' names in order, each with its list and with
/// how often the list has changed before it.
type Neighbours<'r> = HashMap<(&'r str, Option<Option<Spread>>), Vec<(String, usize, usize)>>;

fn root(parents: &mut [usize], mut at: usize) -> usize {
    while parents[at] != at {
        parents[at] = parents[parents[at]];
        at = parents[at];
    }
    at
}

impl<'r> Lists<'r> {
    pub fn new(rules: &'r [Rule]) -> Self {
        let all = rules.iter().enumerate().flat_map(|(index, rule)| uses(index, rule));
        let (moved, others): (Vec<Use>, Vec<Use>) = all.partition(|one| rules[one.rule].purpose == Purpose::Move);

        // An index that is not spread says nothing of how many values the stages share.
        let mut parents: Vec<usize> = (0..moved.len()).collect();
        let mut first_with = HashMap::default();
        for (at, one) in moved.iter().enumerate() {
            for front in &one.fronts {
                let first = *first_with.entry((one.name, one.spread, front)).or_insert(at);
                let own = root(&mut parents, at);
                parents[own] = root(&mut parents, first);
            }
        }
        let mut lists = Self { outer: moved.iter().map(|one| one.outer.clone()).collect(), ..Self::default() };
        for (at, one) in moved.iter().enumerate() {
            let id = root(&mut parents, at);
            lists.outer[id].retain(|capture| one.outer.contains(capture));
            lists.ids.insert((one.rule, one.name), id);
        }
        let mut neighbours = Neighbours::default();
        for one in moved.iter().filter(|_| !others.is_empty()) {
            for group in [(one.name, Some(one.spread)), (one.name, None)] {
                let entry = (rules[one.rule].left[0].to_string(), lists.ids[&(one.rule, one.name)], 0);
                neighbours.entry(group).or_default().push(entry);
            }
        }
        for group in neighbours.values_mut() {
            group.sort_unstable();
            for at in 1..group.len() {
                group[at].2 = group[at - 1].2 + usize::from(group[at].1 != group[at - 1].1);
            }
        }
        for one in &others {
            let id = lists.nearest(one, &neighbours, rules).unwrap_or_else(|| {
                *lists.everything.entry(one.name).or_insert_with(|| {
                    lists.outer.push(vec![]);
                    lists.outer.len() - 1
                })
            });
            lists.ids.insert((one.rule, one.name), id);
        }
        lists
    }

    /// The list of a dropped tensor's index: that of the rules whose names begin most like its own.
    fn nearest(&self, dropped: &Use<'r>, neighbours: &Neighbours<'r>, rules: &[Rule]) -> Option<usize> {
        let own = rules[dropped.rule].left.first()?.to_string();
        let group = neighbours.get(&(dropped.name, Some(dropped.spread))).or(neighbours.get(&(dropped.name, None)))?;
        // The likest names are next to where its own would stand.
        let at = group.partition_point(|(name, ..)| *name < own);
        let shared = |other: &str| own.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
        let beside = &group[at.saturating_sub(1)..group.len().min(at + 1)];
        let front = &own.as_bytes()[..beside.iter().map(|(name, ..)| shared(name)).max()?];
        let first = group.partition_point(|(name, ..)| name.as_bytes() < front);
        let count = group[first..].partition_point(|(name, ..)| name.as_bytes().starts_with(front));
        let ((_, id, run), (.., last_run)) = (&group[first], &group[first + count - 1]);
        (run == last_run && self.outer[*id].iter().all(|capture| dropped.outer.contains(capture))).then_some(*id)
    }

    /// How many captures the list of this index lies inside.
    pub fn depth(&self, rule: usize, name: &str) -> usize {
        self.ids.get(&(rule, name)).map_or(0, |id| self.outer[*id].len())
    }

    /// Whether each value of `outer` has a list of this index to itself.
    pub fn is_inside(&self, rule: usize, name: &str, outer: &str) -> bool {
        !self.everything.contains_key(name)
            && self.ids.get(&(rule, name)).is_some_and(|id| self.outer[*id].contains(&outer))
    }

    pub fn key(&self, rule: usize, name: &str, captures: &Captures) -> ListKey {
        let Some(&id) = self.ids.get(&(rule, name)) else { return ListKey(usize::MAX, SmallVec::new()) };
        ListKey(id, self.outer[id].iter().filter_map(|capture| captures.get(capture).cloned()).collect())
    }

    /// Notes the indices' values in one use of a rule.
    pub fn record(&mut self, rule: usize, captures: &Captures) {
        for (name, captured) in captures.iter() {
            let Captured::Index(value) = captured else { continue };
            let everything = self.everything.get(name).map(|id| ListKey(*id, SmallVec::new()));
            for key in [self.key(rule, name, captures)].into_iter().chain(everything) {
                let values = self.values.entry(key).or_default();
                if values.last() != Some(value) {
                    Rc::make_mut(values).insert(*value);
                }
            }
        }
    }

    pub fn values(&self, key: &ListKey) -> impl DoubleEndedIterator<Item = u64> {
        self.values.get(key).into_iter().flat_map(|values| values.iter().copied())
    }
}
