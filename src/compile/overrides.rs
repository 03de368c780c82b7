//! Finds the definitions that are meant to replace another, and do not.

use std::sync::Arc;

use indexmap::IndexSet;

use super::library::is_built_in;
use super::names::{MOST_REPORTED, definitions_among, definitions_and_parts, key, names_in};
use super::program::Program;
use crate::error::{Error, Result};
use crate::syntax::ast::Statement;
use crate::text;

/// Refuses an `override` that has nothing to replace, or that loses to what it should.
pub fn check(program: &Program) -> Result<()> {
    let (overriding, others): (Vec<_>, Vec<_>) =
        definitions_and_parts(program).into_iter().partition(|one| one.overrides);
    let known: IndexSet<_> = others.into_iter().filter_map(key).collect();
    // A file that is only imported may override for other programs than this one.
    let own_files: Vec<_> = program.body_files().map(|module| &module.source).collect();
    let mut errors = Vec::new();
    for statement in overriding {
        let Some((namespace, name)) = key(statement) else { continue };
        let is_own = own_files.iter().any(|file| Arc::ptr_eq(file, &statement.span.file));
        if is_own && !known.contains(&(namespace, name)) && errors.len() < MOST_REPORTED {
            let error = err!(Map: UndefinedName, "there is no `{name}` to override").fact("name", name);
            errors.push(error.at(&statement.span, "").help(text::suggest(name, names_in(&known, namespace))));
        }
    }
    for (statement, error) in outranked(program) {
        if statement.overrides {
            errors.push(error);
        }
    }
    Error::all(errors)
}

/// The definitions at the top of a user's file that lose to one in an inherited layout or map, each with its message.
pub fn outranked<'p>(program: &'p Program) -> Vec<(&'p Statement, Error)> {
    let bodies: Vec<_> = program.body_files().zip(program.bodies().map(|(_, body)| body)).collect();
    let mut found = Vec::new();
    for file in program.resolved.files.iter().filter(|file| !is_built_in(&file.module.source.name)) {
        let is_own = |module| Arc::ptr_eq(module, &file.module);
        let Some(last) = bodies.iter().rposition(|(module, _)| is_own(module)) else { continue };
        let inherited = bodies[..last].iter().filter(|(module, _)| !is_own(module));
        let mut winners = indexmap::IndexMap::new();
        for winner in definitions_among(inherited.flat_map(|(_, body)| *body).collect()) {
            winners.extend(key(winner).map(|key| (key, winner)));
        }
        for statement in &file.definitions {
            let Some((key, winner)) = key(statement).and_then(|key| winners.get_key_value(&key)) else { continue };
            let error = err!(Map, "this `{}` has no effect, since an inherited layout or map defines one", key.1)
                .at(&statement.span, "")
                .at(&winner.span, "this one counts")
                .help("to replace that one, move this line into your layout or map; otherwise choose another name");
            found.push((statement, error));
        }
    }
    found.truncate(MOST_REPORTED);
    found
}
