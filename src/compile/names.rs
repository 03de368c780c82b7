//! What can be told of a resolved program's names without a checkpoint: undefined ones, and near misses.

use std::collections::HashSet;
use std::sync::Arc;

use indexmap::IndexSet;
use serde_json::Value;

use super::library::{Library, is_built_in};
use super::program::Program;
use super::scope::{BUILT_IN_NAMES, INFINITY, Namespace, defined_name};
use super::value;
use crate::error::{Diagnostic, Error, Result, Span};
use crate::syntax::ast::{Expr, ExprKind, Kind, Part, Statement};
use crate::syntax::descendants;
use crate::text;

/// More would be noise, and each is compared with every other name.
const MOST_REPORTED: usize = 20;

/// The definitions that can count under some config and choices. One under a prefix never does.
fn definitions<'p>(program: &'p Program) -> Vec<&'p Statement> {
    let mut pending: Vec<&Statement> = program.resolved.files.iter().flat_map(|file| &file.definitions).collect();
    pending.extend(program.bodies().flat_map(|(_, body)| body));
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

fn key(statement: &Statement) -> Option<(Namespace, &str)> {
    match &statement.kind {
        Kind::Choose { name, .. } => Some((Namespace::Value, &name.text)),
        _ => defined_name(statement),
    }
}

/// [`definitions`], and the files' parts.
fn definitions_and_parts<'p>(program: &'p Program) -> Vec<&'p Statement> {
    let written = program.modules().into_iter().flat_map(|module| &module.file.definitions);
    written.filter(|statement| matches!(statement.kind, Kind::Part { .. })).chain(definitions(program)).collect()
}

fn names_in<'k>(keys: &IndexSet<(Namespace, &'k str)>, namespace: Namespace) -> Vec<&'k str> {
    keys.iter().filter(|key| key.0 == namespace).map(|key| key.1).collect()
}

/// Refuses an `override` of a name that nothing else defines.
pub fn check_overrides(program: &Program) -> Result<()> {
    let (overriding, others): (Vec<_>, Vec<_>) =
        definitions_and_parts(program).into_iter().partition(|one| one.overrides);
    let known: IndexSet<_> = others.into_iter().filter_map(key).collect();
    // A file that is only imported may override for other programs than this one.
    let modules = program.layouts.iter().map(|item| item.module).chain(program.maps.iter().map(|item| item.module));
    let own_files: Vec<_> = modules.map(|module| &module.source).collect();
    let mut errors = Vec::new();
    for statement in overriding {
        let Some((namespace, name)) = key(statement) else { continue };
        let is_own = own_files.iter().any(|file| Arc::ptr_eq(file, &statement.span.file));
        if is_own && !known.contains(&(namespace, name)) && errors.len() < MOST_REPORTED {
            let error = err!(Map: UndefinedName, "there is no `{name}` to override").fact("name", name);
            errors.push(error.at(&statement.span, "").help(text::suggest(name, names_in(&known, namespace))));
        }
    }
    Error::all(errors)
}

/// Every use of a value, a function or an axis that nothing can define.
pub fn undefined(program: &Program) -> Vec<Error> {
    let definitions = definitions(program);
    let keys: IndexSet<_> = definitions.iter().copied().filter_map(key).collect();
    let mut values: IndexSet<&str> = names_in(&keys, Namespace::Value).into_iter().collect();
    values.extend(BUILT_IN_NAMES.into_iter().chain([INFINITY]));
    let hidden = program.statements().into_iter().filter_map(defined_name).map(|(_, name)| name).collect();

    // Which definition of an alias counts depends on the config, so a pattern that has one may have any one's captures.
    let mut in_aliases = Vec::new();
    for definition in definitions {
        in_aliases
            .extend(definition.patterns().into_iter().flat_map(|pattern| &pattern.parts).filter_map(Part::capture));
    }
    let mut checker = Checker { values, hidden, in_aliases, errors: vec![] };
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
                Kind::Alias { .. } => continue,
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
            let takes_words = op.name.text == "cast" || is_definition && op.name.text.ends_with("stack");
            expressions.extend(op.values().into_iter().filter(|value| !takes_words || value.as_variable().is_none()));
            if let Some(axis) = &op.over
                && !is_definition
            {
                self.name(&axis.text, &axis.span, locals);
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
            ExprKind::Variable(name) | ExprKind::Call(name, _) => self.name(name, &expr.span, locals),
            _ => {}
        }
        for operand in expr.operands() {
            self.expr(operand, locals);
        }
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
        if !self.errors.iter().any(|known| known.has_cause_of(&error)) {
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

/// Names in a user's files that have no effect, and that nearly spell one that would have.
pub fn misspellings(program: &Program, config: &Value) -> Vec<Diagnostic> {
    if program.modules().iter().all(|module| is_built_in(&module.source.name)) {
        return vec![];
    }
    let mut warnings = idle_definitions(program);
    warnings.extend(absent_fields(program, config));
    warnings
}

fn is_users(span: &Span) -> bool {
    !is_built_in(&span.file.name)
}

fn idle_definitions(program: &Program) -> Vec<Diagnostic> {
    let written = program.modules().into_iter().flat_map(|module| descendants(&module.file.definitions));
    let bodies =
        program.layouts.iter().map(|item| &item.ast.body).chain(program.maps.iter().map(|item| &item.ast.body));
    let mut used = IndexSet::new();
    for statement in written.chain(bodies.flat_map(|body| descendants(body))) {
        note_uses(statement, &mut used);
    }
    let definitions = definitions_and_parts(program);
    let mut effective: IndexSet<_> = definitions.iter().copied().filter_map(key).collect();
    effective.retain(|key| used.contains(key));

    let mut warnings = Vec::new();
    let is_idle = |one: &&Statement| is_users(&one.span) && key(one).is_some_and(|key| !used.contains(&key));
    for statement in definitions.into_iter().filter(is_idle).take(MOST_REPORTED) {
        let Some((namespace, name)) = defined_name(statement) else { continue };
        if let Some(near) = text::nearest(name, names_in(&effective, namespace)).filter(|_| name.len() > 3) {
            let warning = err!(Map: Misspelt, "nothing uses `{name}`").fact("name", name).fact("near", near);
            let help = format!("to override `{near}`, spell it so; `override` in front makes such a slip an error");
            warnings.push(warning.at(&statement.span, "").help(help).into_warning());
        }
    }
    warnings
}

fn note_uses<'p>(statement: &'p Statement, used: &mut IndexSet<(Namespace, &'p str)>) {
    if let Kind::Use { name, .. } = &statement.kind {
        used.insert((Namespace::Part, &name.text));
    }
    used.extend(statement.ops().iter().map(|op| (Namespace::Op, op.name.text.as_str())));
    for part in statement.patterns().into_iter().flat_map(|pattern| &pattern.parts) {
        if let Part::Alias(name) = part {
            used.insert((Namespace::Alias, &name.text));
        }
    }
    for expr in statement.expressions() {
        expr.any(&mut |inner| {
            if let ExprKind::Variable(name) | ExprKind::Call(name, _) = &*inner.kind {
                used.insert((Namespace::Value, name));
            }
            false
        });
    }
}

/// A misspelt field reads as absent, and `config.x or default` then takes the default in silence.
fn absent_fields(program: &Program, config: &Value) -> Vec<Diagnostic> {
    let usual = usual_fields();
    let expressions = program.statements().into_iter().flat_map(Statement::expressions);
    let mut fields: Vec<_> = expressions.flat_map(|expr| expr.fields_of("config")).collect();
    fields.retain(|(_, expr)| is_users(&expr.span));
    let own: HashSet<&str> = fields.iter().flat_map(|(path, _)| path).copied().collect();

    let (mut warnings, mut seen) = (Vec::new(), HashSet::new());
    for (path, expr) in &fields {
        let Some((&name, outer)) = path.split_last() else { continue };
        if usual.contains(name) || value::at(config, outer).get(name).is_some() || !seen.insert(name) {
            continue;
        }
        let near =
            if config.is_null() { text::nearest(name, usual.iter().copied()) } else { value::near_field(config, path) };
        // A map that names both spellings means both.
        if let Some(near) = near.filter(|near| !own.contains(near) && is_slip(name, near)) {
            let warning = err!(Map: Misspelt, "the field `{name}` may be a misspelling of `{near}`");
            warnings.push(warning.fact("name", name).fact("near", near).at(&expr.span, "").into_warning());
        }
        if seen.len() > 50 * MOST_REPORTED {
            break;
        }
    }
    warnings
}

/// `v_head_dim` is near both `head_dim` and `k_head_dim`, and a misspelling of neither.
fn is_slip(name: &str, near: &str) -> bool {
    let (words, others) = (name.split('_'), near.split('_'));
    words.clone().count() == others.clone().count()
        && words.zip(others).all(|(one, other)| one == other || other.len() > 3)
}

/// The names of all fields that the built-in files read.
fn usual_fields() -> IndexSet<&'static str> {
    let mut names = IndexSet::new();
    for module in Library::built_in().map_or(&[][..], Library::modules) {
        let file = &module.file;
        let bodies = file.layouts.iter().map(|layout| &layout.body).chain(file.maps.iter().map(|map| &map.body));
        for statement in bodies.chain([&file.definitions]).flat_map(|body| descendants(body)) {
            let fields = statement.expressions().into_iter().flat_map(|expr| expr.fields_of("config"));
            names.extend(fields.flat_map(|(path, _)| path));
        }
    }
    names
}
