//! Carries settings between a Hugging Face config and a framework's own record, `args`.

use serde_json::Value;

use super::flatten::Flat;
use super::program::{Program, part};
use super::scope::Scope;
use super::{Facts, value};
use crate::error::{Error, Result};
use crate::syntax::ast::{Kind, Record, Statement};

/// The config in `facts`, which may be absent, overlaid with what the map reads from `args`.
pub fn derive_config<'a>(program: &Program<'a>, facts: Facts<'a>) -> Result<Value> {
    fn assigns(statement: &Statement) -> bool {
        matches!(statement.kind, Kind::Assign { record: Record::Config, .. } | Kind::Link { .. } | Kind::Use(_))
            || statement.bodies().into_iter().flatten().any(assigns)
    }
    fn walk<'a>(body: &'a [Statement], scope: &Scope<'a>, config: &mut Value, visits: &mut usize) -> Result<()> {
        for statement in body.iter().filter(|statement| assigns(statement)) {
            match &statement.kind {
                Kind::Link { config: field, args } => set(config, field, scope.facts.args[args].clone()),
                Kind::Assign { field, value, .. } => set(config, field, scope.evaluate(value, &[])?),
                Kind::Use(name) if *visits > 4 * crate::limits::NESTING => {
                    return Err(err!(Map, "`{}` uses itself", name.text).at(&name.span, ""));
                }
                Kind::Use(name) => {
                    *visits += 1;
                    walk(part(scope, name)?, scope, config, visits)?;
                }
                // A condition on the config itself cannot be what the config is derived under.
                Kind::If { condition, then, otherwise } => match scope.holds(condition, &[]) {
                    Ok(holds) => walk(if holds { then } else { otherwise }, scope, config, visits)?,
                    Err(_) => continue,
                },
                _ => {}
            }
        }
        Ok(())
    }
    let (scope, mut config) = (program.scope(facts)?, facts.config.clone());
    program.bodies().try_for_each(|(_, body)| walk(body, &scope, &mut config, &mut 0))?;
    Ok(config)
}

/// Refuses if anything that the layout defines differs between the config in `facts` and `derived`.
pub fn check_agreement<'a>(program: &Program<'a>, facts: Facts<'a>, derived: &'a Value) -> Result<()> {
    let (given, recorded) = (program.scope(facts)?, program.scope(Facts { config: derived, ..facts })?);
    let mut compared = std::collections::HashSet::new();
    let statements = program.layouts.iter().rev().flat_map(|layout| &layout.ast.body);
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
    let facts = flat.scope.facts;
    let (mut config, mut args) = (facts.config.clone(), facts.args.clone());
    for statement in &flat.assignments {
        match &statement.kind {
            Kind::Link { config: field, args: name } => set(&mut args, name, facts.config[field].clone()),
            Kind::Assign { record: Record::Config, field, value } => {
                set(&mut config, field, flat.scope.evaluate(value, &[])?)
            }
            Kind::Assign { field, value, .. } => {
                // Megatron tells an option that is unset from one that is absent.
                let value = flat.scope.evaluate(value, &[])?;
                args = if args.is_object() { args } else { Value::Object(Default::default()) };
                args[field] = value;
            }
            _ => {}
        }
    }
    Ok((config, args))
}

fn set(record: &mut Value, field: &str, value: Value) {
    if !value.is_null() && (record.is_object() || record.is_null()) {
        record[field] = value;
    }
}
