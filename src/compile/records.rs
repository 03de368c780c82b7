//! Carries settings between a Hugging Face config and a framework's own record, `args`.

use serde_json::Value;

use super::flatten::Flat;
use super::program::Program;
use super::scope::Scope;
use super::{Facts, value};
use crate::error::{Error, Result};
use crate::syntax::ast::{Expr, Kind, Statement};

/// The config in `facts`, which may be absent, overlaid with what the map reads from `args`.
pub fn derive_config<'a>(program: &'a Program, facts: Facts<'a>) -> Result<Value> {
    fn assigns(statement: &Statement) -> bool {
        matches!(statement.kind, Kind::Assign { .. } | Kind::Link { .. })
            || statement.bodies().into_iter().flatten().any(assigns)
    }
    fn walk<'a>(body: &'a [Statement], scope: &Scope<'a>, config: &mut Value) -> Result<()> {
        for statement in body.iter().filter(|statement| assigns(statement)) {
            match &statement.kind {
                Kind::Link { config: target, args } => set(config, target, "config", scope.evaluate(args, &[])?),
                Kind::Assign { target, value } if target.path_from("config").is_some() => {
                    set(config, target, "config", scope.evaluate(value, &[])?)
                }
                Kind::Inlined(lines) => walk(lines, scope, config)?,
                // A condition on the config itself cannot be what the config is derived under.
                Kind::If { condition, then, otherwise } => match scope.holds(condition, &[]) {
                    Ok(holds) => walk(if holds { then } else { otherwise }, scope, config)?,
                    Err(_) => continue,
                },
                _ => {}
            }
        }
        Ok(())
    }
    let (scope, mut config) = (program.scope(facts)?, facts.config.clone());
    program.bodies().try_for_each(|(_, body)| walk(body, &scope, &mut config))?;
    Ok(config)
}

/// Refuses if anything that the layout defines differs between the config in `facts` and `derived`.
pub fn check_agreement<'a>(program: &'a Program, facts: Facts<'a>, derived: &'a Value) -> Result<()> {
    let (given, recorded) = (program.scope(facts)?, program.scope(Facts { config: derived, ..facts })?);
    let mut compared = std::collections::HashSet::new();
    let statements = program.resolved.layouts.iter().rev().flatten();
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
            Kind::Link { config, args: target } => set(&mut args, target, "args", flat.scope.evaluate(config, &[])?),
            Kind::Assign { target, value } => match target.path_from("args") {
                // Megatron tells an option that is unset from one that is absent.
                Some(path) => value::set(&mut args, &path, flat.scope.evaluate(value, &[])?),
                None => set(&mut config, target, "config", flat.scope.evaluate(value, &[])?),
            },
            _ => {}
        }
    }
    Ok((config, args))
}

fn set(record: &mut Value, target: &Expr, root: &str, value: Value) {
    if let Some(path) = target.path_from(root)
        && !value.is_null()
    {
        value::set(record, &path, value);
    }
}
