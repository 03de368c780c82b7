//! Chooses the map that reads a checkpoint, without ever guessing.

use serde_json::Value;

use super::known::Known;
use super::namesake::{divergence, namesake};
use super::reading::{Reading, facts, framework};
use super::{Input, Options, Plan, SearchPath};
use crate::compile::{self, Facts, Program};
use crate::error::{Diagnostic, Error, Result};
use crate::mesh::Listing;
use crate::plan::Op;
use crate::store::Checkpoint;
use crate::text;

/// The reading by the plan that the checkpoint was saved with, or else by the one of `known` that fits.
///
/// With `layout`, only maps to that one are tried. There is no reading if no layout is for the model.
pub fn identify<'a>(
    known: &[Known<'a>],
    checkpoint: &'a Checkpoint,
    saved_with: Option<&'a Plan>,
    layout: Option<&str>,
    options: &Options,
) -> Result<Option<Reading<'a>>> {
    match saved_with {
        Some(plan) if plan.has_layout() => {
            read_with(&plan.map.program()?, checkpoint, &plan.reading_options(options)).map(Some)
        }
        _ => match (choose(known, checkpoint, options, layout), &checkpoint.without_map) {
            (Ok(None) | Err(_), Some(cause)) if options.from.as_deref() != Some(compile::IDENTITY) => {
                Err(cause.clone())
            }
            (outcome, _) => outcome,
        },
    }
}

/// Reads with one given map, and warns if that poses as a built-in one.
pub fn read_with<'a>(program: &Program<'a>, checkpoint: &'a Checkpoint, options: &Options) -> Result<Reading<'a>> {
    let listing = checkpoint.listing();
    let mut reading = Reading::attempt(program, checkpoint, &listing, options, true)?;
    if let Some(built_in) = namesake(program)?
        && let Ok(theirs) = Reading::attempt(&built_in, checkpoint, &listing, options, false)
    {
        let warning = theirs.fits().then(|| divergence(program, &reading.compiled, &theirs.compiled)).flatten();
        reading.compiled.warnings.extend(warning);
    }
    reading.checked(options)
}

/// The maps whose layout is for this model, or is the one named. Each layout's own framework comes first.
pub fn candidates<'a>(
    known: &[Known<'a>],
    checkpoint: &Checkpoint,
    listing: &Listing,
    options: &Options,
    layout: Option<&str>,
) -> Result<Vec<Program<'a>>> {
    let mut config = checkpoint.config.clone();
    config.as_object_mut().into_iter().for_each(|fields| fields.extend(options.from_set.clone()));
    let facts = facts(checkpoint, listing, &config, &options.from_set);
    let mut found: Vec<Program> = Vec::new();
    for one in known {
        let may_be_for_it = match layout {
            Some(layout) => one.layout == layout,
            None if config.is_null() => checkpoint.args.is_object(),
            // A built-in map is for the models of its layout, which has been asked already.
            None if one.is_built_in() && one.name != one.layout => found.iter().any(|own| own.name() == one.layout),
            None => true,
        };
        if !may_be_for_it || found.iter().any(|earlier| earlier.name() == one.name) {
            continue;
        }
        let program = one.program()?;
        let is_for_it = match layout {
            Some(_) => true,
            None if config.is_null() => program.map_recognises(facts).unwrap_or(false),
            None => program.layout_recognises(facts).unwrap_or(false),
        };
        if is_for_it {
            found.push(program);
        }
    }
    Ok(found)
}

/// The same for a config alone.
pub fn maps_for<'a>(config: &Value, search: &'a SearchPath, options: &Options) -> Result<Vec<Program<'a>>> {
    let model = Checkpoint { config: config.clone(), ..Checkpoint::default() };
    candidates(&search.known(None)?, &model, &Listing::default(), options, None)
}

/// Whether `--from` or the files point to a map other than a layout's own.
pub fn may_be_another_frameworks(input: &Input, options: &Options) -> Result<bool> {
    let checkpoint = &input.checkpoint;
    if let Some(from) = &options.from {
        return Ok(framework(from) != compile::IDENTITY);
    }
    let listing = checkpoint.listing();
    let facts = facts(checkpoint, &listing, &checkpoint.config, &options.from_set);
    let all = candidates(&input.search.known(None)?, checkpoint, &listing, options, None)?;
    Ok(all.iter().any(|program| !program.is_a_layouts_own() && program.has_evidence(facts, true).unwrap_or(false)))
}

/// The reading of the framework in `--from`, or the one that all fitting maps agree on.
fn choose<'a>(
    known: &[Known<'a>],
    checkpoint: &'a Checkpoint,
    options: &Options,
    layout: Option<&str>,
) -> Result<Option<Reading<'a>>> {
    let listing = checkpoint.listing();
    let all = candidates(known, checkpoint, &listing, options, layout)?;
    let facts = facts(checkpoint, &listing, &checkpoint.config, &options.from_set);
    let is_tried = |program: &&Program| match &options.from {
        Some(from) => framework(program.name()) == from || program.name() == from,
        None => program.has_evidence(facts, true).unwrap_or(false),
    };
    let (tried, untried): (Vec<&Program>, Vec<&Program>) = all.iter().partition(is_tried);
    if tried.is_empty() {
        return unmapped(known, checkpoint, facts, options, &all).map(|()| None);
    }
    let attempt = |program: &Program<'a>, explain| Reading::attempt(program, checkpoint, &listing, options, explain);
    let mut fits = Vec::new();
    for program in &tried {
        match attempt(program, false) {
            Ok(reading) => fits.extend(Some(reading).filter(Reading::fits)),
            // Such a map fits in two ways, so it must not lose by default to another.
            Err(error) if error.kind() == crate::ErrorKind::Usage => return Err(error),
            Err(_) => {}
        }
    }
    if fits.is_empty() {
        // In a framework's own store, whatever stops that framework's map is the cause.
        let misses = tried.iter().map(|program| (framework(program.name()), attempt(program, true)));
        let nearest = misses.min_by_key(|(framework, miss)| match miss {
            Ok(miss) => miss.compiled.misfits,
            Err(_) if checkpoint.store.traits().framework == Some(framework) => 0,
            Err(_) => usize::MAX,
        });
        // A map that fits only by trimming would cut off added tokens.
        let trims =
            |reading: &Reading| reading.compiled.circuit.gates.iter().any(|gate| matches!(gate.op, Op::Trim(_)));
        let is_safe = |reading: Reading| reading.fits() && (!trims(&reading) || reading.checkpoint.mesh.tp > 1);
        let other = untried.iter().find(|program| attempt(program, false).is_ok_and(is_safe));
        if other.is_none()
            && let Some(own) = tried.iter().find(|program| program.is_a_layouts_own())
            && let Some(reading) = Reading::of_shares(own, checkpoint, options)?
        {
            return reading.checked(options).map(Some);
        }
        let hint = other.map(|other| {
            Diagnostic::warning(format!(
                "the tensors fit {}: if that is what saved them, add --from {}",
                other.name(),
                framework(other.name())
            ))
        });
        return nearest
            .map(|(_, miss)| miss?.checked(options))
            .transpose()
            .map_err(|error| error.with(hint).with(checkpoint.hint_of_expert_ranks()));
    }
    for other in &fits[1..] {
        if !compile::same_bytes(&fits[0].compiled.circuit, &other.compiled.circuit)? {
            return Err(ambiguous(&fits, options));
        }
    }
    fits.swap_remove(0).checked(options).map(Some)
}

fn ambiguous(fits: &[Reading], options: &Options) -> Error {
    let names: Vec<&str> = fits.iter().map(|reading| reading.program.name()).collect();
    let mut flags = Vec::new();
    for name in &names {
        let is_alone = names.iter().filter(|other| framework(other) == framework(name)).count() == 1;
        flags.push(format!("--from {}", if is_alone { framework(name) } else { name }));
    }
    let error = err!(Usage: Ambiguous, "the checkpoint fits {}, which give different weights", names.join(" and "))
        .note("nothing in the files tells whose model class they come from")
        .help(format!("say which: {}", flags.join(" or ")));
    error.with(fits.iter().filter_map(|reading| super::row_order::warning(reading, &options.resources).ok().flatten()))
}

/// Succeeds if the tensors may keep their own names, as those of a Hugging Face model with no layout.
fn unmapped(
    known: &[Known],
    checkpoint: &Checkpoint,
    facts: Facts,
    options: &Options,
    for_model: &[Program],
) -> Result<()> {
    let frameworks: indexmap::IndexSet<&str> = known.iter().map(|one| framework(one.name)).collect();
    let needs_config = |what: String| {
        err!(Usage, "{what} needs the model's config, and none was found")
            .help("put config.json in or beside the checkpoint, or pass --config FILE")
    };
    let has_evidence = |one: &Known| one.program().and_then(|map| map.has_evidence(facts, false)).unwrap_or(false);
    match options.from.as_deref() {
        Some(from) if !frameworks.contains(framework(from)) => {
            Err(err!(Usage, "there is no framework `{from}`").help(suggest_framework(from, frameworks)))
        }
        Some(compile::IDENTITY) => Ok(()),
        // Such a file is its own config, so no other would help.
        None | Some("gguf") if checkpoint.store.traits().is_one_file && checkpoint.config.is_null() => {
            let architecture = &checkpoint.args["general"]["architecture"];
            Err(no_map("gguf", &serde_json::json!({"model_type": architecture}), for_model))
        }
        Some(from) if checkpoint.config.is_null() && !checkpoint.args.is_object() => {
            Err(needs_config(format!("--from {from}")))
        }
        Some(from) => Err(no_map(from, &checkpoint.config, for_model)),
        None if checkpoint.args.is_object() || checkpoint.store.traits().framework.is_some() => {
            match checkpoint.config {
                Value::Null => Err(needs_config(format!("reading {}", checkpoint.description))),
                _ => Err(no_map(checkpoint.store.traits().name, &checkpoint.config, for_model)),
            }
        }
        None if !checkpoint.config.is_null() => Ok(()),
        None => match known.iter().find(|one| has_evidence(one)) {
            Some(suspect) => {
                Err(err!(Usage, "there is no config, and the tensors may be those of {}", framework(suspect.name))
                    .help("pass the model's config with --config FILE, or its original with --base; only if transformers' own model class saved them, add --from hf"))
            }
            None => Ok(()),
        },
    }
}

pub fn suggest_framework<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    format!("{} (for one of your own, name the folder of its maps with --maps)", text::suggest(name, known))
}

pub fn no_map(framework: &str, config: &Value, for_model: &[Program]) -> Error {
    let model = config["model_type"].as_str().unwrap_or("this model");
    let error = err!(Usage: NoMap, "there is no built-in map between {framework} and {model}")
        .fact("framework", framework)
        .fact("model", &config["model_type"])
        .help("`mapc list` shows the maps; write your own, and name its folder with --maps");
    let others = (!for_model.is_empty())
        .then(|| format!("for this model there are {}", text::list(for_model.iter().map(Program::name), 8)));
    others.into_iter().fold(error, Error::note)
}
