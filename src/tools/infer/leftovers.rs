//! What to say of the source's tensors that no rule takes.

use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;

use super::model::{Part, are_alike};
use super::names::CAPTURES;
use super::operations::Pair;
use super::rule::Rule;
use crate::error::Result;
use crate::runtime::Resources;
use crate::tools::compare::{Tolerance, distance};

/// A model has few tensors outside its layers.
const MOST_ORIGINALS: usize = 32;

#[derive(Default)]
pub struct Leftovers {
    /// Parts without elements.
    pub empty: Vec<usize>,
    /// Each is equal to the source of the rule at that position.
    pub copies: Vec<(usize, usize)>,
    /// Parts with values of their own. Only if the target lacks nothing is it known that they are not needed.
    pub others: Vec<usize>,
}

impl Leftovers {
    pub fn of(pair: Pair, rules: &[Rule], resources: &Resources) -> Result<Self> {
        let instances = rules.iter().flat_map(|rule| &rule.instances);
        let claimed: HashSet<usize> = instances.flat_map(|instance| instance.from.iter().flatten().copied()).collect();
        let mut leftovers = Self::default();
        for (position, part) in pair.source.parts.iter().enumerate().filter(|(position, _)| !claimed.contains(position))
        {
            if !part.shares.is_empty() && part.elements() == 0 {
                leftovers.empty.push(position);
            } else if let Some(rule) = original_of(part, pair, rules, resources)? {
                leftovers.copies.push((position, rule));
            } else {
                leftovers.others.push(position);
            }
        }
        Ok(leftovers)
    }
}

/// The rule for one matrix outside the layers that `part` is equal to, as a tied head is to the embedding.
fn original_of(part: &Part, pair: Pair, rules: &[Rule], resources: &Resources) -> Result<Option<usize>> {
    if !part.numbers.is_empty() || part.shape().len() < 2 {
        return Ok(None);
    }
    'rules: for (position, rule) in
        rules.iter().enumerate().filter(|(_, rule)| rule.values.is_empty()).take(MOST_ORIGINALS)
    {
        let other = pair.first_source(&rule.example);
        let tensors: usize = rule.instances.iter().map(|one| one.from.concat().len() + one.to.concat().len()).sum();
        if tensors != 2 || !are_alike(&part.shares, &other.shares)? {
            continue;
        }
        for (ours, theirs) in part.shares.iter().zip(&other.shares) {
            if (ours.dtype, ours.shape()) != (theirs.dtype, theirs.shape())
                || distance(ours, theirs, Tolerance::default(), resources)?.unequal > 0
            {
                continue 'rules;
            }
        }
        return Ok(Some(position));
    }
    Ok(None)
}

/// Few patterns that match `parts` and no tensor that has a rule. Those with numbers that restart cannot be told apart.
pub fn patterns(pair: Pair, parts: &[usize]) -> IndexSet<String> {
    let all = &pair.source.parts;
    let last_word = |part: &Part| part.name.rsplit_once('.').map(|(_, word)| word.to_owned());
    let own: HashSet<usize> = parts.iter().copied().collect();
    let (mut other_words, mut other_stencils) = (HashSet::new(), HashSet::new());
    let mut stencils_with = HashMap::<_, HashSet<_>>::new();
    for (position, part) in all.iter().enumerate() {
        if own.contains(&position) {
            stencils_with.entry(last_word(part)).or_default().insert(&part.stencil);
        } else {
            other_words.insert(last_word(part));
            other_stencils.insert(&part.stencil);
        }
    }
    let mut patterns = IndexSet::new();
    for part in parts.iter().map(|part| &all[*part]) {
        let word = last_word(part);
        let is_widespread = stencils_with[&word].len() > 1 && !other_words.contains(&word);
        patterns.insert(match word {
            Some(word) if is_widespread && part.elements() == 0 => format!("*.{word}"),
            _ if other_stencils.contains(&part.stencil) => part.name.clone(),
            _ => part.stencil.fill(|at| format!("{{{}}}", CAPTURES[at])),
        });
    }
    patterns
}
