//! Finds the fields that have a value and that nothing in a map looks at.

use std::collections::HashSet;

use globset::{Glob, GlobSet};
use serde_json::Value;

use super::lines::{Line, Side, has_value, lines};
use crate::compile::flatten::Flat;
use crate::compile::program::Program;
use crate::compile::scope::{Namespace, Scope, defined_name};
use crate::error::{Diagnostic, Result};
use crate::syntax::ast::{Expr, ExprKind, Kind, Part, Statement};
use crate::syntax::descendants;
use crate::text;

/// A warning about the side that is converted from: `args` when reading, and the config when writing.
pub fn uncovered(program: &Program, flat: &Flat) -> Result<Option<Diagnostic>> {
    if !flat.active.iter().any(|statement| matches!(statement.kind, Kind::Record { .. })) {
        return Ok(None);
    }
    let facts = flat.scope.facts;
    let (side, record) = if facts.reading { (Side::Args, facts.args) } else { (Side::Config, facts.config) };
    let mut reader =
        Reader { side, scope: &flat.scope, paths: HashSet::new(), followed: HashSet::new(), pending: vec![] };
    let mut globs = Vec::new();
    for line in lines(&flat.active, &flat.scope) {
        match line {
            Line::TwoWay { config, args } | Line::Plain(Kind::Link { config, args }) => {
                reader.expr(config);
                reader.expr(args);
            }
            Line::OneWay { field, value } if field.path_from(side.name()).is_none() => reader.expr(value),
            Line::Plain(Kind::Assign { value, .. }) => reader.expr(value),
            Line::Fixed { field, .. } => reader.expr(field),
            Line::Ignore { within, glob } => {
                globs.extend(within.path_from(side.name()).map(|path| [path, vec![glob]].concat().join(".")));
            }
            _ => {}
        }
    }
    let declarations = program.resolved.layouts.iter().flat_map(|body| descendants(body));
    reader.pending.extend(declarations.chain(flat.active.iter().copied()).filter(|statement| has_effect(statement)));
    while let Some(statement) = reader.pending.pop() {
        reader.statement(statement);
    }

    let ignored = globs.iter().map(|glob| Glob::new(glob)).collect::<Result<Vec<_>, _>>().and_then(GlobSet::new);
    let ignored = ignored.map_err(|error| err!(Map, "an `ignore` line cannot be used: {error}"))?;
    let tables =
        reader.paths.iter().chain(&globs).flat_map(|path| path.match_indices('.').map(|(dot, _)| &path[..dot]));
    let (coverage, mut fields) = (Coverage { read: &reader.paths, tables: tables.collect(), ignored }, Vec::new());
    coverage.find(record, "", &mut fields);
    if fields.is_empty() {
        return Ok(None);
    }
    let warning = err!(Map: UncoveredFields, "{} does not know {} in {side}", program.name(), text::list(&fields, 64));
    let help =
        "the output may compute something else if that changes the model; a map's `record` can link or ignore it";
    Ok(Some(warning.fact("record", side.name()).fact("fields", &fields).help(help).into_warning()))
}

/// A definition counts only where it is used, and what merely recognises a model carries nothing over.
fn has_effect(statement: &Statement) -> bool {
    let is_line =
        matches!(statement.kind, Kind::Entry(_) | Kind::Link { .. } | Kind::Assign { .. } | Kind::Correct { .. });
    !is_line && defined_name(statement).is_none() && !matches!(statement.kind, Kind::Recognise(_) | Kind::Evidence(_))
}

/// Collects the fields that statements read, through the definitions that they use.
struct Reader<'s, 'a> {
    side: Side,
    scope: &'s Scope<'a>,
    paths: HashSet<String>,
    followed: HashSet<*const Statement>,
    pending: Vec<&'a Statement>,
}

impl Reader<'_, '_> {
    fn statement(&mut self, statement: &Statement) {
        statement.expressions().into_iter().for_each(|expr| self.expr(expr));
        statement.ops().iter().for_each(|op| self.follow(Namespace::Op, &op.name.text));
        for part in statement.patterns().into_iter().flat_map(|pattern| &pattern.parts) {
            if let Part::Alias(name) = part {
                self.follow(Namespace::Alias, &name.text);
            }
        }
    }

    fn expr(&mut self, expr: &Expr) {
        self.paths.extend(expr.fields_of(self.side.name()).into_iter().map(|(path, _)| path.join(".")));
        expr.any(&mut |inner| {
            match &*inner.kind {
                ExprKind::Variable(name) | ExprKind::Call(name, _) => self.follow(Namespace::Value, name),
                ExprKind::Field(of, field) if of.as_variable() == Some("args") => {
                    self.follow(Namespace::Fallback, field)
                }
                _ => {}
            }
            false
        });
    }

    fn follow(&mut self, namespace: Namespace, name: &str) {
        if let Some(definition) = self.scope.defining_line(namespace, name)
            && self.followed.insert(definition)
        {
            self.pending.push(definition);
        }
    }
}

struct Coverage<'c> {
    read: &'c HashSet<String>,
    /// The fields of which the map names inner ones. To read such a table as a whole does not cover the rest of it.
    tables: HashSet<&'c str>,
    ignored: GlobSet,
}

impl Coverage<'_> {
    fn find(&self, table: &Value, prefix: &str, uncovered: &mut Vec<String>) {
        for (key, value) in table.as_object().into_iter().flatten() {
            let path = format!("{prefix}{key}");
            if !has_value(value) || self.ignored.is_match(&path) {
                continue;
            }
            if value.is_object() && self.tables.contains(path.as_str()) {
                self.find(value, &format!("{path}."), uncovered);
            } else if !self.read.contains(&path) {
                uncovered.push(path);
            }
        }
    }
}
