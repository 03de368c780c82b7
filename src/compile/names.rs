//! What can be told of a resolved program's names without a checkpoint: which are defined, and which uses are at fault.

use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;

use super::program::Program;
use super::scope::{BUILT_IN_NAMES, FOR_MOMENTS, INFINITY, MOVED_CODES, Namespace, Scope, defined_name, wrong_count};
use super::value;
use crate::error::{Error, Span};
use crate::syntax::ast::{Expr, ExprKind, Kind, Name, Part, Statement};
use crate::syntax::descendants;
use crate::{limits, text};

/// More would be noise, and each is compared with every other name.
pub(super) const MOST_REPORTED: usize = 20;

/// The definitions that can count under some config and choices. One under a prefix never does.
fn definitions<'p>(program: &'p Program) -> Vec<&'p Statement> {
    let mut pending: Vec<&Statement> = program.resolved.files.iter().flat_map(|file| &file.definitions).collect();
    pending.extend(program.bodies().flat_map(|(_, body)| body));
    definitions_among(pending)
}

pub(super) fn definitions_among(mut pending: Vec<&Statement>) -> Vec<&Statement> {
    let mut next = 0;
    while let Some(&statement) = pending.get(next) {
        if matches!(statement.kind, Kind::Inlined(_) | Kind::If { .. } | Kind::Choose { .. }) {
            pending.extend(statement.bodies().into_iter().flatten());
        }
        next += 1;
    }
    pending.retain(|statement| key(statement).is_some());
    pending
}

pub(super) fn key(statement: &Statement) -> Option<(Namespace, &str)> {
    match &statement.kind {
        Kind::Choose { name, .. } => Some((Namespace::Value, &name.text)),
        _ => defined_name(statement),
    }
}

/// [`definitions`], and the files' parts.
pub(super) fn definitions_and_parts<'p>(program: &'p Program) -> Vec<&'p Statement> {
    let written = program.modules().into_iter().flat_map(|module| &module.file.definitions);
    written.filter(|statement| matches!(statement.kind, Kind::Part { .. })).chain(definitions(program)).collect()
}

pub(super) fn names_in<'k>(keys: &IndexSet<(Namespace, &'k str)>, namespace: Namespace) -> Vec<&'k str> {
    keys.iter().filter(|key| key.0 == namespace).map(|key| key.1).collect()
}

/// Every use of a value, a function or an axis that no definition can suit.
pub fn undefined(program: &Program) -> Vec<Error> {
    let definitions = definitions(program);
    let keys: IndexSet<_> = definitions.iter().copied().filter_map(key).collect();
    let mut values: IndexSet<&str> = names_in(&keys, Namespace::Value).into_iter().collect();
    values.extend(BUILT_IN_NAMES.into_iter().chain([INFINITY, FOR_MOMENTS, MOVED_CODES]));
    let hidden = program.statements().into_iter().filter_map(defined_name).map(|(_, name)| name).collect();

    // Which definition of an alias counts depends on the config, so a pattern that has one may have any one's captures.
    let mut in_aliases = Vec::new();
    let (mut axes, mut arities) = (vec!["tp", "pp", "ep"], HashMap::<&str, Vec<usize>>::new());
    for definition in definitions {
        match &definition.kind {
            Kind::Axis { name, .. } => axes.push(&name.text),
            Kind::Let { name, parameters, .. } => arities.entry(&name.text).or_default().push(parameters.len()),
            _ => {}
        }
        in_aliases
            .extend(definition.patterns().into_iter().flat_map(|pattern| &pattern.parts).filter_map(Part::capture));
    }
    let patterns = program.statements().into_iter().flat_map(Statement::patterns);
    let all_captures = patterns.flat_map(|pattern| &pattern.parts).filter_map(Part::capture).collect();
    let mut checker = Checker { values, hidden, in_aliases, all_captures, axes, arities, errors: vec![] };
    for file in &program.resolved.files {
        checker.body(&file.definitions, &[]);
    }
    for (_, body) in program.bodies() {
        checker.body(body, &[]);
    }
    checker.errors
}

struct Checker<'p> {
    values: IndexSet<&'p str>,
    /// All names that are defined anywhere, also where they do not count.
    hidden: HashSet<&'p str>,
    in_aliases: Vec<&'p str>,
    /// An alias or an `op` is written apart from its users, and may name any one's capture.
    all_captures: IndexSet<&'p str>,
    axes: Vec<&'p str>,
    /// How many parameters each definition of a `let` has.
    arities: HashMap<&'p str, Vec<usize>>,
    errors: Vec<Error>,
}

impl<'p> Checker<'p> {
    fn body(&mut self, body: &'p [Statement], captures: &[&'p str]) {
        for statement in body {
            let mut locals = captures.to_vec();
            match &statement.kind {
                Kind::Let { parameters, .. } | Kind::Op { parameters, .. } => {
                    locals = parameters.iter().map(String::as_str).collect();
                }
                Kind::Alias { .. } => locals.extend(&self.all_captures),
                _ => locals.extend(self.captures(statement)),
            }
            // A condition or a prefix's operation is evaluated for each rule below, with that rule's captures.
            let mut with_inner = locals.clone();
            if matches!(statement.kind, Kind::If { .. } | Kind::Prefix { .. }) {
                let below = descendants(std::slice::from_ref(statement));
                with_inner.extend(below.into_iter().flat_map(|inner| self.captures(inner)));
            }
            self.line(statement, &with_inner);
            for inner in statement.bodies() {
                self.body(inner, &locals);
            }
        }
    }

    fn captures(&self, statement: &'p Statement) -> Vec<&'p str> {
        let parts = || statement.patterns().into_iter().flat_map(|pattern| &pattern.parts);
        let mut captures: Vec<&str> = parts().filter_map(Part::capture).collect();
        if parts().any(|part| matches!(part, Part::Alias(_))) {
            captures.extend(&self.in_aliases);
        }
        captures
    }

    fn line(&mut self, statement: &'p Statement, locals: &[&'p str]) {
        let mut expressions = statement.values();
        expressions.extend(statement.patterns().into_iter().flat_map(|pattern| &pattern.parts).flat_map(Part::values));
        // An operation that is defined apart may name the capture of any rule that calls it.
        let is_definition = matches!(statement.kind, Kind::Op { .. });
        for op in statement.ops() {
            let takes_words = ["cast", "stored_as"].contains(&op.name.text.as_str())
                || is_definition && op.name.text.ends_with("stack");
            expressions.extend(op.values().into_iter().filter(|value| !takes_words || value.as_variable().is_none()));
            if let Some(axis) = &op.over
                && !(is_definition && self.all_captures.contains(axis.text.as_str()))
            {
                self.axis(axis, locals);
            }
        }
        for expr in expressions {
            self.expr(expr, locals);
        }
    }

    fn expr(&mut self, expr: &'p Expr, locals: &[&'p str]) {
        match &*expr.kind {
            ExprKind::Comprehension { item, variable, start, end } => {
                self.expr(item, &[locals, &[variable.as_str()]].concat());
                self.expr(start, locals);
                return self.expr(end, locals);
            }
            ExprKind::Call(name, _) if value::FUNCTIONS.contains(&name.as_str()) => {}
            ExprKind::Variable(name) => self.name(name, &expr.span, locals),
            ExprKind::Call(name, arguments) => match self.arities.get(name.as_str()) {
                Some(arities) if !arities.contains(&arguments.len()) => {
                    self.report(wrong_count(name, arities[0], arguments.len()).at(&expr.span, ""));
                }
                _ => self.name(name, &expr.span, locals),
            },
            _ => {}
        }
        for operand in expr.operands() {
            self.expr(operand, locals);
        }
    }

    fn axis(&mut self, axis: &Name, locals: &[&str]) {
        let name = axis.text.as_str();
        if self.axes.contains(&name) || locals.contains(&name) {
            return;
        }
        if self.values.contains(name) {
            let error = err!(Map, "`{name}` is a value, and `over` takes an axis or a capture").at(&axis.span, "");
            return self.report(error.help(format!("declare an axis with `axis {name} = ...`")));
        }
        self.name(name, &axis.span, locals);
    }

    fn name(&mut self, name: &str, span: &Span, locals: &[&str]) {
        if locals.contains(&name) || self.values.contains(name) || self.errors.len() >= MOST_REPORTED {
            return;
        }
        let mut error = not_defined(name, self.values.iter().chain(locals).copied()).at(span, "");
        if self.hidden.contains(name) {
            error =
                error.help(format!("a `let` under a prefix is not seen; make it a parameter: `part name({name}):`"));
        }
        self.report(error);
    }

    fn report(&mut self, error: Error) {
        if self.errors.len() < MOST_REPORTED && !self.errors.iter().any(|known| known.has_cause_of(&error)) {
            self.errors.push(error);
        }
    }
}

pub fn not_defined<'k>(name: &str, known: impl IntoIterator<Item = &'k str>) -> Error {
    // A block's name has primes if a capture around the block is spelled alike.
    let bare = name.trim_end_matches('\'');
    let help = match text::nearest(name, known) {
        _ if bare != name => format!("a part with parameters does not see its user's `{bare}`; pass it as an argument"),
        Some(near) => format!("did you mean `{near}`?"),
        None => format!("add `let {name} = ...`"),
    };
    err!(Map: UndefinedName, "`{bare}` is not defined").fact("name", bare).help(help)
}

/// A definition that needs its own value under every config.
pub fn circular(scope: &Scope) -> Option<Error> {
    let mut needs = HashMap::new();
    for name in scope.names(Namespace::Value) {
        let Some(statement) = scope.defining_line(Namespace::Value, name) else { continue };
        let mut needed = Vec::new();
        if let Kind::Let { parameters, value, .. } = &statement.kind {
            always_needed(value, &mut needed);
            needed.retain(|name| !parameters.iter().any(|parameter| parameter == name));
        }
        needs.insert(name, needed);
    }
    // Each round removes what needs nothing that is left. A longer chain could not be evaluated either.
    for _ in 0..4 * limits::NESTING {
        let left: HashSet<&str> = needs.keys().copied().collect();
        needs.retain(|_, needed| needed.iter().any(|name| left.contains(name)));
        if needs.len() == left.len() {
            break;
        }
    }
    let name = scope.names(Namespace::Value).find(|name| needs.contains_key(name))?;
    let span = &scope.defining_line(Namespace::Value, name)?.span;
    Some(err!(Map, "`{name}` rests on a definition that depends on itself").at(span, ""))
}

fn always_needed<'e>(expr: &'e Expr, names: &mut Vec<&'e str>) {
    let operands = match &*expr.kind {
        ExprKind::Conditional { condition, .. } => vec![condition],
        ExprKind::Binary(first, operator, _) if operator == "and" || operator == "or" => vec![first],
        ExprKind::Comprehension { start, end, .. } => vec![start, end],
        ExprKind::Variable(name) | ExprKind::Call(name, _) => {
            names.push(name);
            expr.operands()
        }
        _ => expr.operands(),
    };
    for operand in operands {
        always_needed(operand, names);
    }
}
