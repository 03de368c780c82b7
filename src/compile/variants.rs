//! Tries the combinations of a map's choices on a checkpoint.

use std::cell::Cell;
use std::rc::Rc;

use super::flatten::{Flat, flatten};
use super::reads::Reads;
use super::rule::Rule;
use super::{Compiled, Facts, Hand, Program, value};
use crate::error::{Code, Result};
use crate::plan::Circuit;
use crate::{limits, text};

/// The first combination that fits, and what its binding depended on.
struct Fit<'a> {
    compiled: Compiled,
    flat: Flat<'a>,
    reads: Reads,
}

impl Fit<'_> {
    /// Whether `other` can only give the same outputs, or not fit. Rules that take no known tensor make no output.
    fn stands_for(&self, other: &Flat, known: Hand) -> bool {
        let takes = |rule: &&Rule| !rule.side(known).is_empty();
        let [ours, theirs] = [&self.flat.rules, &other.rules].map(|all| all.iter().filter(takes).collect::<Vec<_>>());
        ours.len() == theirs.len()
            && ours.iter().zip(theirs).all(|(our, their)| our.is_like(their))
            && self.flat.is_arranged_like(other)
            && other.scope.agrees_with(&self.reads)
    }
}

/// Binds every combination, from the `known` side. Unless `explain` is set, a misfit has only its first fault.
pub fn best_fit<'a>(
    program: &'a Program,
    facts: Facts<'a>,
    known: Hand,
    explain: bool,
    bind: impl Fn(&Flat<'a>, bool) -> Result<Compiled>,
) -> Result<Compiled> {
    let (mut fit, mut nearest) = (None::<Fit>, None::<Compiled>);
    let keep_nearest = |miss: Compiled, nearest: &mut Option<Compiled>| {
        let distance = |attempt: &Compiled| (attempt.misfits, attempt.faults.len());
        if nearest.as_ref().is_none_or(|nearest| distance(&miss) < distance(nearest)) {
            *nearest = Some(miss);
        }
    };
    each_combination(program, facts, |flat| {
        if fit.as_ref().is_some_and(|fit| fit.stands_for(&flat, known)) {
            return Ok(());
        }
        flat.scope.watch();
        let bound = bind(&flat, true)?;
        // A combination that was cut short is not known to be a misfit.
        flat.scope.spend(0)?;
        let reads = flat.scope.reads();
        let compiled = bound.describe(program, &flat);
        match &fit {
            _ if !compiled.faults.is_empty() => keep_nearest(compiled, &mut nearest),
            Some(first) => refuse_rival(program, &first.compiled, &compiled)?,
            None => fit = Some(Fit { compiled, flat, reads }),
        }
        Ok(())
    })?;
    if let Some(fit) = fit {
        return Ok(fit.compiled);
    }
    if explain {
        nearest = None;
        let outcome = each_combination(program, facts, |flat| {
            flat.scope.watch();
            let bound = bind(&flat, false)?;
            flat.scope.spend(0)?;
            keep_nearest(bound.describe(program, &flat), &mut nearest);
            Ok(())
        });
        // None fits, so the nearest of those that there was time for says more than the limit would.
        outcome
            .or_else(|error| if error.code() == Code::TooLarge && nearest.is_some() { Ok(()) } else { Err(error) })?;
    }
    Ok(nearest.unwrap_or_default())
}

/// The map under each combination of its choices, up to the limit on their number. All of them together count against
/// the limit on steps.
pub struct Combinations<'a> {
    program: &'a Program<'a>,
    facts: Facts<'a>,
    picks: Option<Vec<usize>>,
    count: usize,
    /// The steps of the latest one, which include those of all before it.
    spent: Rc<Cell<usize>>,
}

impl<'a> Combinations<'a> {
    pub fn new(program: &'a Program, facts: Facts<'a>) -> Self {
        Self { program, facts, picks: Some(vec![]), count: 0, spent: Rc::default() }
    }

    pub fn take_next(&mut self) -> Result<Option<Flat<'a>>> {
        let Some(picks) = self.picks.as_ref().filter(|_| self.count < limits::VARIANTS) else { return Ok(None) };
        let flat = flatten(self.program, self.facts, picks)?;
        self.picks = next_picks(picks, &flat.branching);
        self.count += 1;
        let earlier = std::mem::replace(&mut self.spent, flat.scope.spent.clone());
        flat.scope.spend(earlier.get())?;
        Ok(Some(flat))
    }
}

/// The picks that come after `picks`, given how many variants each choice had.
fn next_picks(picks: &[usize], branching: &[usize]) -> Option<Vec<usize>> {
    let mut next: Vec<usize> = (0..branching.len()).map(|choice| picks.get(choice).copied().unwrap_or(0)).collect();
    while let Some(last) = next.pop() {
        if last + 1 < branching[next.len()] {
            next.push(last + 1);
            return Some(next);
        }
    }
    None
}

/// Refuses a map with more combinations than are tried.
fn each_combination<'a>(
    program: &'a Program,
    facts: Facts<'a>,
    mut visit: impl FnMut(Flat<'a>) -> Result<()>,
) -> Result<()> {
    let mut combinations = Combinations::new(program, facts);
    while let Some(flat) = combinations.take_next()? {
        visit(flat)?;
    }
    if combinations.picks.is_some() {
        bail!(Map, "the map's choices have more than {} combinations", limits::VARIANTS);
    }
    Ok(())
}

/// Both fit, which is harmless only if they give the same weights.
fn refuse_rival(program: &Program, first: &Compiled, other: &Compiled) -> Result<()> {
    if same_bytes(&first.circuit, &other.circuit)? {
        return Ok(());
    }
    let differing = |one: &Compiled| {
        let choices = one.choices.iter().filter(|(key, _)| first.choices.get(*key) != other.choices.get(*key));
        text::list(choices.map(|(key, variant)| format!("--from-set {key}={}", value::show(variant))), 4)
    };
    let name = program.name();
    Err(err!(Usage: Ambiguous, "the checkpoint fits two variants of {name}, which give different weights")
        .help(format!("say which it is: {}, or {}", differing(first), differing(other))))
}

/// Whether two circuits over the same inputs give the same outputs.
pub fn same_bytes(a: &Circuit, b: &Circuit) -> Result<bool> {
    let alike = (&a.inputs, &a.outputs, &a.shapes, a.gates.len()) == (&b.inputs, &b.outputs, &b.shapes, b.gates.len())
        && a.gates.iter().zip(&b.gates).all(|(a, b)| (&a.op, &a.from, &a.to) == (&b.op, &b.from, &b.to));
    Ok(alike || a.fingerprints()? == b.fingerprints()?)
}
