//! Warns of names in a user's files that have no effect.

use std::collections::HashSet;
use std::sync::LazyLock;

use indexmap::IndexSet;
use serde_json::Value;

use super::library::{Library, is_built_in};
use super::names::{MOST_REPORTED, definitions_and_parts, key, names_in};
use super::program::Program;
use super::scope::{Namespace, defined_name};
use super::{overrides, value};
use crate::error::{Diagnostic, Span};
use crate::syntax::ast::{ExprKind, Kind, Part, Statement};
use crate::syntax::descendants;
use crate::text;

/// Definitions that lose to inherited ones, and names that nearly spell one that would have an effect.
pub fn misspellings(program: &Program, config: &Value) -> Vec<Diagnostic> {
    if program.modules().iter().all(|module| is_built_in(&module.source.name)) {
        return vec![];
    }
    let mut warnings = idle_definitions(program);
    warnings.extend(overrides::outranked(program).into_iter().map(|(_, error)| error.into_warning()));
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
    let mut used = IndexSet::from(super::SPARED_MODULES.map(|name| (Namespace::Value, name)));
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
    let usual = &*USUAL_FIELDS;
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

/// Found once, because `infer` and `diff` compile a map for each rule that they try.
static USUAL_FIELDS: LazyLock<IndexSet<&str>> = LazyLock::new(usual_fields);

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
