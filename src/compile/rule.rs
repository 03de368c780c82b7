//! One rule of a map, with its blocks, words and tuples written out.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde_json::Value;

use super::captures::Captures;
use super::program::Hand;
use super::scope::Scope;
use super::template::Template;
use crate::error::{Error, Result, Span};
use crate::mesh::Grid;
use crate::syntax::ast::{Expr, Op};

#[derive(Debug, Clone)]
pub struct Rule<'a> {
    /// One template for each member of the side's tuple.
    pub left: Vec<Template>,
    pub right: Vec<Template>,
    pub ops: Vec<&'a Op>,
    /// For each operation with `on {...}`, the positions that it names in the tuple.
    pub only: Vec<Option<Vec<usize>>>,
    /// Conditions on captures, each with the outcome that this rule needs.
    pub guards: Vec<(&'a Expr, bool)>,
    /// The word that each `{p in ...}` stands for.
    pub words: Vec<(String, Value)>,
    /// The stages that it is for, negative ones from the end. Empty means all.
    pub stages: Vec<i64>,
    /// The sides on which a rule for other stages has one of its names, which must then not be looked for elsewhere.
    pub pinned: Vec<Hand>,
    /// Whether any `if` is around it.
    pub conditional: bool,
    pub purpose: Purpose,
    pub span: &'a Span,
    /// The `use` lines that led to it, the outermost first.
    pub uses: Vec<&'a Span>,
    /// Whether the guards held when they were last evaluated, and for which captures.
    pub latest_verdict: RefCell<Option<(Captures, bool)>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    Move,
    Drop,
    EmptyLayer,
    /// Its fault is known. It still claims its tensors, so that they cause no further errors.
    Broken,
}

impl Rule<'_> {
    pub fn side(&self, hand: Hand) -> &[Template] {
        if hand == Hand::Left { &self.left } else { &self.right }
    }

    /// The stages of `grid` that it is for, in order.
    pub fn stages_in(&self, grid: Grid) -> Result<Vec<u32>> {
        let count = i64::from(grid.stages());
        if self.stages.is_empty() {
            return Ok((0..grid.stages()).collect());
        }
        if let Some(stage) = self.stages.iter().find(|stage| !(-count..count).contains(stage)) {
            bail!(Map, "there is no stage {stage} among {count}");
        }
        let numbers: BTreeSet<u32> = self.stages.iter().map(|stage| stage.rem_euclid(count) as u32).collect();
        Ok(numbers.into_iter().collect())
    }

    /// Whether the two take the same tensors, if their conditions mean the same.
    pub fn claims_like(&self, other: &Self) -> bool {
        let guards =
            |rule: &Self| rule.guards.iter().map(|(test, is)| (std::ptr::from_ref(*test), *is)).collect::<Vec<_>>();
        (&self.left, &self.right, &self.words, self.purpose) == (&other.left, &other.right, &other.words, other.purpose)
            && self.pinned == other.pinned
            && (self.pinned.is_empty() || self.stages == other.stages)
            && guards(self) == guards(other)
    }

    /// Whether they also do the same with them.
    pub fn is_like(&self, other: &Self) -> bool {
        let ops = |rule: &Self| rule.ops.iter().map(|op| std::ptr::from_ref(*op)).collect::<Vec<_>>();
        self.claims_like(other) && (&self.only, &self.stages, ops(self)) == (&other.only, &other.stages, ops(other))
    }

    /// Adds the `use` lines under which `error` arose.
    pub fn trace(&self, error: Error) -> Error {
        self.uses.iter().rev().fold(error.or_at(self.span), |error, used| error.at(used, "used here"))
    }

    /// Whether the rule is for these values of its captures.
    pub fn admits(&self, captures: &Captures, scope: &Scope) -> Result<bool> {
        let mut indices = self.left.iter().chain(&self.right).flat_map(Template::indices);
        let excluded = indices.any(|index| {
            index.range.as_ref().is_some_and(|range| captures.index(&index.name).is_some_and(|at| !range.contains(&at)))
        });
        if excluded || self.guards.is_empty() || scope.facts.linting {
            return Ok(!excluded);
        }
        if let Some((_, verdict)) = self.latest_verdict.borrow().as_ref().filter(|(read, _)| captures.include(read)) {
            return Ok(*verdict);
        }
        let (verdict, read) = captures.track(scope, || self.guards_hold(captures, scope));
        verdict.inspect(|verdict| _ = self.latest_verdict.replace(Some((read, *verdict))))
    }

    fn guards_hold(&self, captures: &Captures, scope: &Scope) -> Result<bool> {
        for (condition, outcome) in &self.guards {
            if scope.holds(condition, &captures.locals(&self.words))? != *outcome {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
