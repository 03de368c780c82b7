//! Sees that the rows which a route trims as padding belong to no token.

use std::sync::atomic::{AtomicBool, Ordering};

use super::{Lowered, Options, Route};
use crate::error::{Diagnostic, Result};
use crate::format::{Stored, tokenizer};
use crate::runtime::{self, Resources, Target, Task};
use crate::store::Companions;

pub fn size(config: &serde_json::Value) -> Option<u64> {
    config["text_config"]["vocab_size"].as_u64().or(config["vocab_size"].as_u64())
}

/// Refuses to cut off rows that hold values and that the tokenizer or `args` uses, unless the user states the size.
pub fn check(route: &Route, lowered: &Lowered, files: &Companions, options: &Options) -> Result<Option<Diagnostic>> {
    let Some(kept) = route.vocabulary else { return Ok(None) };
    let mut cut = None;
    for (name, trimmed) in lowered.trimmed.iter().filter(|(_, trimmed)| trimmed.kept == kept) {
        let length = trimmed.tensor.shape()[trimmed.axis];
        let rows = trimmed.tensor.with_view(trimmed.tensor.view.slice(trimmed.axis, kept..length));
        if has_values(rows, &options.resources)? {
            cut = Some((name, length));
            break;
        }
    }
    let Some((name, length)) = cut else { return Ok(None) };
    let mut users = vec![(route.checkpoint.args["vocab_size"].as_u64().unwrap_or(0), "args")];
    for (file, location) in &files.carried {
        users.push((tokenizer::ids_used(file, location)?, file));
    }
    for field in ["bos_token_id", "eos_token_id", "pad_token_id"] {
        let ids = &route.checkpoint.config[field];
        let ids = ids.as_array().into_iter().flatten().chain([ids]).filter_map(serde_json::Value::as_u64);
        users.extend(ids.filter(|id| *id < length).map(|id| (id + 1, field)));
    }
    let user = users.into_iter().filter(|(size, _)| *size > kept).max();
    let is_stated = options.from_set.contains_key("vocab_size");
    let Some((used, by)) = user else {
        // No framework pads to a size that neither 8 nor its ranks divide.
        let tp = u64::from(route.checkpoint.degrees.tp);
        let is_odd = !(is_stated || length.is_multiple_of(8) || tp > 1 && length.is_multiple_of(tp));
        let warning = err!(Map, "{name} is cut from {length} rows to the config's vocab_size of {kept}")
            .help(format!("if those are added tokens and no padding, add --from-set vocab_size={length}"));
        if !is_odd && lowered.optimizer.is_some() {
            let warning =
                err!(Map: LostValues, "the {} rows that pad {name} hold values, and are not kept", length - kept).help(
                    "a resumed run has zeros there, so its loss differs a little if the padding is in its softmax",
                );
            return Ok(Some(warning.into_warning()));
        }
        return Ok(is_odd.then(|| warning.into_warning()));
    };
    let error = err!(Map, "{by} needs a vocabulary of {used}, and {name} would be cut to a vocab_size of {kept}")
        .note("the rows of added tokens would be trimmed as padding");
    if is_stated {
        return Ok(Some(error.into_warning()));
    }
    Err(error.help(format!("correct the config, or add --from-set vocab_size={}", used.min(length))))
}

fn has_values(rows: Stored, resources: &Resources) -> Result<bool> {
    let found = AtomicBool::new(false);
    let sink = |bytes: &[u8], _| {
        found.fetch_or(bytes.iter().any(|byte| *byte != 0), Ordering::Relaxed);
        Ok(())
    };
    runtime::run(&[Task::Write { tensor: rows, target: Target::Sink(Box::new(sink)) }], resources)?;
    Ok(found.into_inner())
}
