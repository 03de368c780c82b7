//! Carries settings between a Hugging Face config and a framework's own record, `args`.

mod coverage;
mod lines;

use serde_json::Value;

pub use coverage::uncovered;

use super::flatten::Flat;
use super::program::{Program, with_parts};
use super::scope::Scope;
use super::{Facts, value};
use crate::error::{Diagnostic, Error, Result};
use crate::marked;
use crate::syntax::ast::{Entry, Expr, Kind, Statement};
use lines::{Line, Side, Target, has_value, lines};

/// The statements whose conditions are known to hold before any choice is made.
fn before_choices<'a>(program: &'a Program, scope: &Scope) -> Vec<&'a Statement> {
    fn walk<'a>(body: &'a [Statement], scope: &Scope, found: &mut Vec<&'a Statement>) {
        for statement in body {
            match &statement.kind {
                Kind::Inlined(lines) | Kind::Record { body: lines, .. } => walk(lines, scope, found),
                // A condition on the config itself cannot be what the config is derived under.
                Kind::If { condition, then, otherwise } => match scope.holds(condition, &[]) {
                    Ok(holds) => walk(if holds { then } else { otherwise }, scope, found),
                    Err(_) => continue,
                },
                _ => found.push(statement),
            }
        }
    }
    let mut found = Vec::new();
    program.bodies().for_each(|(_, body)| walk(body, scope, &mut found));
    found
}

/// The config in `facts`, which may be absent, overlaid with what the map reads from `args`.
pub fn derive_config<'a>(program: &'a Program, facts: Facts<'a>) -> Result<Value> {
    let (scope, mut config) = (program.scope(facts)?, facts.config.clone());
    for line in lines(&before_choices(program, &scope), &scope) {
        match line {
            Line::Plain(Kind::Link { config: field, args }) => set(&mut config, field, "config", args, &scope)?,
            Line::Plain(Kind::Assign { target, value }) => set(&mut config, target, "config", value, &scope)?,
            _ if scope.facts.args.is_object() => carry(&line, Side::Config, &mut config, &scope)?,
            _ => {}
        }
    }
    // Only now can a record's conditions on the config be decided.
    let first_pass = config.clone();
    let scope = program.scope(Facts { config: &first_pass, ..facts })?;
    if scope.facts.args.is_object() {
        for line in lines(&before_choices(program, &scope), &scope) {
            carry(&line, Side::Config, &mut config, &scope)?;
        }
    }
    Ok(config)
}

/// The config in `facts` with the map's corrections, and a warning for each. A field that `is_stated` stays.
pub fn correct_config<'a>(
    program: &'a Program,
    facts: Facts<'a>,
    is_stated: impl Fn(&str) -> bool,
) -> Result<(Value, Vec<Diagnostic>)> {
    let (scope, mut config, mut warnings) = (program.scope(facts)?, facts.config.clone(), Vec::new());
    for statement in before_choices(program, &scope) {
        let Kind::Correct { target, value, message } = &statement.kind else { continue };
        let (path, truth) = (target.path_from("config").unwrap_or_default(), scope.evaluate(value, &[])?);
        let is_kept = is_stated(&path.join(".")) || path.last().is_some_and(|field| is_stated(field));
        if !is_kept && !value::equal(value::at(&config, &path), &truth) {
            value::set(&mut config, &path, truth);
            warnings.push(Diagnostic::warning(value::show(&scope.evaluate(message, &[])?)));
        }
    }
    Ok((config, warnings))
}

/// Refuses if anything that the layout defines differs between the config in `facts` and `derived`.
pub fn check_agreement<'a>(program: &'a Program, facts: Facts<'a>, derived: &'a Value) -> Result<()> {
    let (given, recorded) = (program.scope(facts)?, program.scope(Facts { config: derived, ..facts })?);
    let mut compared = std::collections::HashSet::new();
    let statements = program.resolved.layouts.iter().rev().flat_map(|body| with_parts(body));
    Error::all(statements.filter_map(|statement| {
        let Kind::Let { name, value, .. } = &statement.kind else { return None };
        if !compared.insert(&name.text) {
            return None;
        }
        let (ours, theirs) = (given.variable(&name.text, &[]).ok()?, recorded.variable(&name.text, &[]).ok()?);
        let (shown, recorded) = (value::show(&ours), value::show(&theirs));
        (!value::equal(&ours, &theirs)).then(|| {
            err!(Map: Disagreement, "the config gives {} = {shown}, but the checkpoint itself records {recorded}", name.text).fact("name", &name.text).fact("config", &ours).fact("recorded", &theirs)
                .at(&value.span, "")
                .help("use this model's own config; with none, mapc derives one from the checkpoint")
        })
    }))
}

/// The config and `args` to write.
pub fn written(flat: &Flat) -> Result<(Value, Value)> {
    let (scope, facts) = (&flat.scope, flat.scope.facts);
    let (mut config, mut args) = (facts.config.clone(), facts.args.clone());
    if facts.args_are_borrowed {
        args = Value::Null;
    }
    if let Some(fields) = args.as_object_mut() {
        fields.retain(|_, value| !marked::is_description(value));
    }
    for line in lines(&flat.active, scope) {
        match line {
            Line::Plain(Kind::Link { config, args: field }) => set(&mut args, field, "args", config, scope)?,
            Line::Plain(Kind::Assign { target, value }) => match target.path_from("args") {
                // Megatron tells an option that is unset from one that is absent.
                Some(path) => value::set(&mut args, &path, scope.evaluate(value, &[])?),
                None => set(&mut config, target, "config", value, scope)?,
            },
            _ if !facts.reading => carry(&line, Side::Args, &mut args, scope)?,
            _ if facts.args.is_object() => carry(&line, Side::Config, &mut config, scope)?,
            _ => {}
        }
    }
    Ok((config, args))
}

/// Outside a record, nothing is written for a value that is `none`.
fn set(record: &mut Value, field: &Expr, root: &str, value: &Expr, scope: &Scope) -> Result<()> {
    if let Some(path) = field.path_from(root) {
        let value = scope.evaluate(value, &[])?;
        if !value.is_null() {
            value::set(record, &path, value);
        }
    }
    Ok(())
}

/// Writes what one line of a record gives to `record`, which is the side `to`.
fn carry(line: &Line, to: Side, record: &mut Value, scope: &Scope) -> Result<()> {
    match *line {
        Line::TwoWay { config, args } => {
            let (own, other) = if to == Side::Config { (config, args) } else { (args, config) };
            if to == Side::Config && !is_recorded(args, scope)? {
                return Ok(());
            }
            for Target { path, is_negated } in Target::all(own, to, scope) {
                let value = if is_negated { (!scope.holds(other, &[])?).into() } else { scope.evaluate(other, &[])? };
                if !value.is_null() {
                    value::set(record, &path, value);
                }
            }
        }
        Line::OneWay { field, value } | Line::Fixed { field, value: Some(value) } => {
            if let Some(path) = field.path_from(to.name()) {
                value::set(record, &path, scope.evaluate(value, &[])?);
            }
        }
        _ => {}
    }
    Ok(())
}

/// Whether `args` has any of the fields that `side` reads.
fn is_recorded(side: &Expr, scope: &Scope) -> Result<bool> {
    for (_, field) in side.fields_of("args") {
        if !scope.evaluate(field, &[])?.is_null() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The fields whose values the other side cannot express.
pub fn faults(flat: &Flat) -> Vec<Error> {
    let (scope, is_reading) = (&flat.scope, flat.scope.facts.reading);
    if is_reading && scope.facts.args.is_null() {
        return vec![];
    }
    let mut faults = Vec::new();
    for line in lines(&flat.active, scope) {
        let outcome = match line {
            Line::Fixed { field, value } if is_reading || field.path_from("config").is_some() => {
                check_fixed(field, value, scope)
            }
            Line::TwoWay { config, args } if is_reading && Target::all(config, Side::Config, scope).is_empty() => {
                check_constant(config, args, scope)
            }
            Line::TwoWay { args, .. } if Target::of(args, Side::Args, scope).is_none() => Err(unsolvable(args)),
            _ => Ok(()),
        };
        faults.extend(outcome.err());
    }
    faults
}

/// For `check`: the links that no value could be written through.
pub fn unsolvable_links(flat: &Flat) -> Vec<Error> {
    let mut faults = Vec::new();
    for statement in &flat.active {
        if let Kind::Entry(Entry::TwoWay { args, .. }) = &statement.kind
            && Target::of(args, Side::Args, &flat.scope).is_none()
        {
            faults.push(unsolvable(args));
        }
    }
    faults
}

fn unsolvable(args: &Expr) -> Error {
    let help = "a side of `<->` is a field, with `not` in front or `or` behind; otherwise write two lines with `<-`";
    err!(Map, "cannot tell which field of `args` to write").at(&args.span, "").help(help)
}

/// Python's configs spell a switch as a boolean, as 0 or 1, or by leaving it unset.
fn is_same_setting(a: &Value, b: &Value) -> bool {
    let is_off = |value: &Value| !has_value(value) || value.as_f64() == Some(0.0);
    let is_on = |value: &Value| *value == true || value.as_f64() == Some(1.0);
    is_off(a) && is_off(b) || is_on(a) && is_on(b) || value::equal(a, b)
}

fn check_fixed(field: &Expr, value: Option<&Expr>, scope: &Scope) -> Result<()> {
    let found = scope.evaluate(field, &[])?;
    let wanted = value.map_or(Ok(Value::Null), |value| scope.evaluate(value, &[]))?;
    if found.is_null() || is_same_setting(&found, &wanted) {
        return Ok(());
    }
    let side = if field.path_from("args").is_some() { Side::Args } else { Side::Config };
    let name = field.path_from(side.name()).unwrap_or_default().join(".");
    let error = err!(Map: Requirement, "this map does not handle {name} = {} in {side}", value::show(&found));
    let error = error.fact("field", name).fact("found", found).at(&field.span, "");
    Err(error.help("the output would compute something else; a map that extends this one can handle it"))
}

/// The config's side of this link has no field to take the value, so it has to have that value already.
fn check_constant(config: &Expr, args: &Expr, scope: &Scope) -> Result<()> {
    if !is_recorded(args, scope)? || is_same_setting(&scope.evaluate(config, &[])?, &scope.evaluate(args, &[])?) {
        return Ok(());
    }
    let mut fields = Vec::new();
    for (path, field) in args.fields_of("args") {
        fields.push(format!("{} = {}", path.join("."), value::show(&scope.evaluate(field, &[])?)));
    }
    Err(err!(Map: Requirement, "the config cannot express {}", fields.join(", ")).at(&config.span, "this is constant"))
}
