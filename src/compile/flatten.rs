//! Settles a map's conditions and choices, and writes its blocks out as a flat list of rules.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::program::{Hand, Program};
use super::rule::{Purpose, Rule};
use super::scope::{Level, Scope};
use super::template::{Path, word_combinations};
use super::{Facts, operation, records, value};
use crate::error::{Diagnostic, Error, Result, Span};
use crate::syntax::ast::{Argument, Expr, Kind, Name, Op, Pattern, Statement, Variant};
use crate::{limits, text};

#[derive(Default)]
pub struct Flat<'a> {
    pub scope: Scope<'a>,
    pub rules: Vec<Rule<'a>>,
    /// The map's statements whose conditions hold, in order.
    pub active: Vec<&'a Statement>,
    pub store: Option<&'a Name>,
    pub stages: &'a [Argument],
    pub grid_lines: Vec<&'a [Name]>,
    pub copy_ties: bool,
    pub warnings: Vec<Diagnostic>,
    pub faults: Vec<Error>,
    /// Whether a fault left it unknown which tensors some rule is for.
    pub lost_rules: bool,
    /// For each choice that was met: how many variants were open to it.
    pub branching: Vec<usize>,
    /// The choices whose default depends on nothing, which resharding therefore keeps.
    pub unconditional: Vec<(String, Value)>,
    picked: HashMap<*const Statement, &'a Variant>,
    visits: usize,
}

#[derive(Clone, Default)]
struct Surroundings<'a> {
    left: Vec<&'a Pattern>,
    right: Vec<&'a Pattern>,
    ops: Vec<&'a Op>,
    guards: Vec<(&'a Expr, bool)>,
    stages: Vec<i64>,
    conditional: bool,
    uses: Vec<&'a Span>,
    depth: usize,
}

/// `picks` has the position, in order of preference, of the variant to take at each choice.
pub fn flatten<'a>(program: &'a Program, facts: Facts<'a>, picks: &[usize]) -> Result<Flat<'a>> {
    let mut flat = Flat { scope: program.scope(facts)?, ..Flat::default() };
    program.bodies().try_for_each(|(level, body)| flat.settle(body, level, picks, 0))?;
    flat.visits = 0;
    for (_, body) in program.bodies().skip(program.layouts.len()) {
        if let Err(error) = flat.collect(body, &Surroundings::default()) {
            // A requirement that has failed is the likely cause.
            return Error::all(flat.faults).and(Err(error));
        }
    }
    pin_namesakes(&mut flat.rules);
    if facts.reading && facts.args.is_object() && flat.scope.facts.args.is_null() {
        let warning =
            err!(Map, "the checkpoint's record of its options is not of the kind that {} reads", program.name());
        let help = "see that the config has what the run changed, such as the rotary base";
        flat.warnings.push(warning.help(help).into_warning());
    }
    if !facts.linting {
        let faults = records::faults(&flat);
        flat.faults.extend(faults);
    }
    Ok(flat)
}

fn pin_namesakes(rules: &mut [Rule]) {
    let names = |rule: &Rule| {
        let sides = [(Hand::Left, &rule.left), (Hand::Right, &rule.right)].into_iter();
        sides.flat_map(|(side, all)| all.iter().map(move |one| (side, one.to_string()))).collect::<Vec<_>>()
    };
    let mut placements = HashMap::<_, HashSet<Vec<i64>>>::new();
    for rule in rules.iter().filter(|rule| !rule.stages.is_empty()) {
        for name in names(rule) {
            placements.entry(name).or_default().insert(rule.stages.clone());
        }
    }
    for rule in rules.iter_mut().filter(|rule| !rule.stages.is_empty()) {
        rule.pinned = names(rule).into_iter().filter(|name| placements[name].len() > 1).map(|(side, _)| side).collect();
    }
}

impl<'a> Flat<'a> {
    /// Whether the same lines give both their axes, grid and stages.
    pub fn is_arranged_like(&self, other: &Flat) -> bool {
        let lines = |flat: &Flat| {
            let axes: Vec<_> = flat.scope.axes.values().map(|default| std::ptr::from_ref(*default)).collect();
            let grid: Vec<_> = flat.grid_lines.iter().map(|line| line.as_ptr()).collect();
            (axes, grid, flat.stages.first().map(std::ptr::from_ref))
        };
        lines(self) == lines(other)
    }

    fn visit(&mut self, statement: &Statement, depth: usize) -> Result<()> {
        self.visits += 1;
        self.scope.spend(32)?;
        if depth > 2 * limits::NESTING || self.visits.max(self.rules.len()) > limits::RULES {
            return Err(
                err!(Map, "a part uses itself, or the map has over {} rules", limits::RULES).at(&statement.span, "")
            );
        }
        Ok(())
    }

    /// The branches of an `if` that apply.
    fn branches(
        &self,
        condition: &Expr,
        then: &'a [Statement],
        otherwise: &'a [Statement],
    ) -> Result<Vec<&'a [Statement]>> {
        if self.scope.facts.linting {
            return Ok(vec![then, otherwise]);
        }
        Ok(vec![if self.scope.holds(condition, &[])? { then } else { otherwise }])
    }

    /// Makes the choices, and takes in the definitions under conditions.
    fn settle(&mut self, body: &'a [Statement], level: Level, picks: &[usize], depth: usize) -> Result<()> {
        self.scope.define(body, level)?;
        for statement in body {
            self.visit(statement, depth)?;
            match &statement.kind {
                Kind::Inlined(lines) | Kind::Record { body: lines, .. } => {
                    self.settle(lines, level.inside_part(), picks, depth + 1)?
                }
                Kind::Fault(error) => return Err(error.clone()),
                Kind::If { condition, then, otherwise } => {
                    for branch in self.branches(condition, then, otherwise)? {
                        self.settle(branch, level, picks, depth + 1)?;
                    }
                }
                Kind::Choose { name, variants } => {
                    let variant = self.choose(name, variants, picks)?;
                    self.picked.insert(statement, variant);
                    self.settle(&variant.body, level, picks, depth + 1)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn choose(&mut self, name: &Name, variants: &'a [Variant], picks: &[usize]) -> Result<&'a Variant> {
        let Facts { settings, choices, .. } = self.scope.facts;
        let set = settings.get(&name.text).or(choices.get(&name.text)).map(value::show);
        let mut open = Vec::new();
        for variant in variants.iter().filter(|variant| set.as_ref().is_none_or(|set| *set == variant.name.text)) {
            let condition = variant.preferred_if.as_ref().filter(|_| !self.scope.facts.linting);
            let preferred = condition.map(|condition| self.scope.holds(condition, &[])).transpose()?;
            open.push((preferred.map_or(1, |preferred| if preferred { 0 } else { 2 }), variant));
        }
        open.sort_by_key(|(preference, _)| *preference);
        let Some(&(_, variant)) = open.get(picks.get(self.branching.len()).copied().unwrap_or(0)) else {
            let set = set.unwrap_or_default();
            return Err(err!(Usage, "`{}` cannot be `{set}`", name.text)
                .at(&name.span, "")
                .help(text::suggest(&set, variants.iter().map(|variant| variant.name.text.as_str()))));
        };
        self.branching.push(open.len());
        let chosen: Value =
            serde_json::from_str(&variant.name.text).unwrap_or_else(|_| variant.name.text.as_str().into());
        if variants.iter().all(|variant| variant.preferred_if.is_none()) {
            self.unconditional.push((name.text.clone(), chosen.clone()));
        }
        self.scope.chosen.insert(name.text.clone(), chosen);
        Ok(variant)
    }

    fn collect(&mut self, body: &'a [Statement], around: &Surroundings<'a>) -> Result<()> {
        let inner = || Surroundings { depth: around.depth + 1, ..around.clone() };
        for statement in body {
            self.visit(statement, around.depth)?;
            self.active.push(statement);
            let in_block = !around.left.is_empty();
            match &statement.kind {
                Kind::Inlined(lines) => {
                    let mut inner = inner();
                    inner.uses.push(&statement.span);
                    self.collect(lines, &inner)?;
                }
                Kind::Fault(error) => return Err(error.clone()),
                Kind::If { condition, then, otherwise } if in_block && self.mentions_capture(condition) => {
                    for (branch, outcome) in [(then, true), (otherwise, false)] {
                        let mut inner = Surroundings { conditional: true, ..inner() };
                        inner.guards.push((condition, outcome));
                        self.collect(branch, &inner)?;
                    }
                }
                Kind::If { condition, then, otherwise } => {
                    for branch in self.branches(condition, then, otherwise)? {
                        self.collect(branch, &Surroundings { conditional: true, ..inner() })?;
                    }
                }
                Kind::OnStage { stages, body } => {
                    self.collect(body, &Surroundings { stages: self.stage_numbers(stages)?, ..inner() })?
                }
                Kind::Prefix { left, right, ops, body } => self.collect(body, &inner().enter(left, right, ops))?,
                Kind::Rule { left, right, ops } => self.rule(inner().enter(left, right, ops), None, &statement.span),
                Kind::Empty(layer) => {
                    self.rule(inner().enter(layer, &None, &[]), Some(Purpose::EmptyLayer), &statement.span)
                }
                Kind::Tensor { .. } | Kind::Tie { .. } => {
                    self.faults
                        .push(err!(Map, "a map has rules, and cannot use a layout's part").at(&statement.span, ""));
                }
                Kind::Require { .. } | Kind::Warn(_) if around.guards.is_empty() => self.speak(statement)?,
                _ if in_block || !around.stages.is_empty() => {
                    let error = err!(Map, "only rules and conditions can be under a prefix").at(&statement.span, "");
                    self.faults.push(error.help("move it out, or into a part with parameters"));
                }
                Kind::Choose { .. } => {
                    if let Some(&variant) = self.picked.get(&std::ptr::from_ref(statement)) {
                        self.collect(&variant.body, &inner())?;
                    }
                }
                Kind::Store(name) => self.store = Some(name),
                Kind::Stages(arguments) => self.stages = arguments,
                Kind::Grid(axes) => self.grid_lines.push(axes),
                Kind::CopyTies => self.copy_ties = true,
                Kind::Record { body, .. } => self.collect(body, &inner())?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Takes in a `require` or a `warn`.
    fn speak(&mut self, statement: &Statement) -> Result<()> {
        match &statement.kind {
            _ if self.scope.facts.linting => {}
            Kind::Require { condition, message } => {
                self.faults.extend(require(&self.scope, condition, message, &[]).err())
            }
            Kind::Warn(message) => {
                self.warnings.push(Diagnostic::warning(value::show(&self.scope.evaluate(message, &[])?)))
            }
            _ => {}
        }
        Ok(())
    }

    fn stage_numbers(&self, stages: &Expr) -> Result<Vec<i64>> {
        if self.scope.facts.linting && stages.any(&mut |part| part.as_variable().is_some()) {
            // The numbers are unknown, and taken to differ from those of any other line.
            return Ok(vec![i64::MIN + stages.span.start as i64]);
        }
        let found = self.scope.evaluate(stages, &[])?;
        let numbers = found.as_array().map_or(std::slice::from_ref(&found), Vec::as_slice);
        let numbers: Option<Vec<i64>> = numbers.iter().map(value::as_integer).collect();
        numbers
            .filter(|numbers| !numbers.is_empty())
            .ok_or_else(|| err!(Map, "expected a stage's number or a list of them, found {found}").at(&stages.span, ""))
    }

    fn mentions_capture(&self, condition: &Expr) -> bool {
        condition.any(&mut |expr| expr.as_variable().is_some_and(|name| !self.scope.is_defined(name)))
    }

    fn rule(&mut self, around: Surroundings<'a>, purpose: Option<Purpose>, span: &'a Span) {
        let rules = self.expand(around.clone(), purpose, span).unwrap_or_else(|fault| {
            self.faults.push(fault);
            let names_only = self.expand(Surroundings { ops: vec![], ..around }, Some(Purpose::Broken), span);
            self.lost_rules |= names_only.is_err();
            names_only.unwrap_or_default()
        });
        self.rules.extend(rules);
    }

    /// A rule once for each of its words, and for each member of a tuple that is never joined or split.
    fn expand(&self, around: Surroundings<'a>, purpose: Option<Purpose>, span: &'a Span) -> Result<Vec<Rule<'a>>> {
        let Surroundings { ops, guards, stages, conditional, uses, .. } = around;
        let outline = operation::outline(&ops, &self.scope)?;
        let purpose = purpose.unwrap_or(if outline.drops { Purpose::Drop } else { Purpose::Move });
        let sides = [Path::new(&around.left, span, &self.scope)?, Path::new(&around.right, span, &self.scope)?];
        let any_words: Vec<&str> = sides.iter().flat_map(Path::any_words).collect();
        let only = ops.iter().map(|op| positions(&op.only, &sides)).collect::<Result<Vec<_>>>()?;
        let members = sides.iter().map(|side| side.members().len()).max().unwrap_or(0);
        if purpose == Purpose::Drop
            && let Some(op) = ops.iter().find(|op| (1..members).contains(&op.only.len()))
        {
            let error = err!(Map, "a rule drops all the members of its tuple, so `on` cannot pick among them");
            return Err(error.at(&op.span, "").help("give the tensors to drop a rule of their own"));
        }
        let mut rules = Vec::new();
        for words in word_combinations(sides.iter().flat_map(Path::word_lists), span)? {
            let [left, right] = sides.each_ref().map(|side| side.templates(&self.scope, &words, &any_words));
            let (left, right) = (left?, right?);
            let rule = |left, right| Rule {
                left,
                right,
                ops: ops.clone(),
                only: only.clone(),
                guards: guards.clone(),
                words: words.clone(),
                stages: stages.clone(),
                pinned: vec![],
                conditional,
                purpose,
                span,
                uses: uses.clone(),
                latest_verdict: RefCell::default(),
            };
            if purpose == Purpose::Drop && outline.omits {
                rules.extend(right.into_iter().map(|right| rule(vec![], vec![right])));
            } else if matches!(purpose, Purpose::Drop | Purpose::EmptyLayer) {
                rules.extend(left.into_iter().map(|left| rule(vec![left], vec![])));
            } else if outline.regroups || purpose == Purpose::Broken {
                rules.push(rule(left, right));
            } else if left.len() == right.len() {
                for (member, (left, right)) in left.into_iter().zip(right).enumerate() {
                    let own = ops
                        .iter()
                        .zip(&only)
                        .filter(|(_, only)| only.as_ref().is_none_or(|only| only.contains(&member)));
                    let (ops, only) = own.map(|(op, _)| (*op, None)).unzip();
                    rules.push(Rule { ops, only, ..rule(vec![left], vec![right]) });
                }
            } else {
                return Err(err!(
                    Map,
                    "this rule takes {} and gives {}",
                    text::count(left.len(), "tensor"),
                    right.len()
                )
                .at(span, "")
                .help("join them with concat(dim=...), or divide with split(dim=...), without `over`"));
            }
        }
        Ok(rules)
    }
}

impl<'a> Surroundings<'a> {
    fn enter(mut self, left: &'a Pattern, right: &'a Option<Pattern>, ops: &'a [Op]) -> Self {
        self.left.push(left);
        self.right.push(right.as_ref().unwrap_or(left));
        self.ops.extend(ops);
        self
    }
}

/// Where `names` are in the first of the rule's tuples that has them all.
fn positions(names: &[Name], sides: &[Path; 2]) -> Result<Option<Vec<usize>>> {
    let Some(first) = names.first() else { return Ok(None) };
    let within =
        |side: &Path| names.iter().map(|name| side.members().iter().position(|member| *member == name.text)).collect();
    let found = sides.iter().find_map(within);
    found.map(Some).ok_or_else(|| err!(Map, "`on` takes members of one of this rule's tuples").at(&first.span, ""))
}

pub fn require(scope: &Scope, condition: &Expr, message: &Expr, locals: &super::scope::Locals) -> Result<()> {
    if scope.holds(condition, locals)? {
        return Ok(());
    }
    let error = err!(Map: Requirement, "{}", value::show(&scope.evaluate(message, locals)?))
        .at(&condition.span, "required here");
    Err(scope.config_behind([condition]).into_iter().fold(error, Error::note))
}
