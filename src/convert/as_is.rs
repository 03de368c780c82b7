//! Prepares a checkpoint that no layout is for, whose tensors keep their own names.

use std::borrow::Cow;
use std::collections::BTreeSet;

use globset::GlobSet;

use super::{Options, base};
use crate::error::Result;
use crate::store::Checkpoint;
use crate::text;

/// With its ranks joined, if its files or the base's shapes tell how.
pub fn joined(checkpoint: &Checkpoint) -> Result<Option<Checkpoint>> {
    let joined = match (checkpoint.joined()?, base::as_layout(checkpoint)) {
        (None, Some(base)) => base::join_shares(checkpoint, base)?,
        (joined, _) => joined,
    };
    if joined.is_none() && checkpoint.placements.is_some() {
        return Err(err!(
            Usage,
            "AutoTP has split the tensors over {} ranks, and the files do not say how",
            checkpoint.mesh.tp
        )
        .help("name the model that training started from with --base, whose shapes tell"));
    }
    Ok(joined)
}

/// With its ranks joined, and without the prefix of a wrapper that its files tell of.
pub fn prepare<'a>(checkpoint: &'a Checkpoint, options: &Options) -> Result<Cow<'a, Checkpoint>> {
    let base = base::as_layout(checkpoint);
    let mut checkpoint = joined(checkpoint)?.map_or(Cow::Borrowed(checkpoint), Cow::Owned);
    // The base's names show a prefix more surely.
    let dropped = options.leftovers()?.drop;
    if base.is_none()
        && let Some(prefix) = wrapper(&checkpoint, &dropped)?
    {
        checkpoint.to_mut().remove_prefix(&prefix, |name| dropped.is_match(name))?;
    }
    Ok(checkpoint)
}

/// The attribute under which torch's AveragedModel or a LightningModule holds the model.
fn wrapper(checkpoint: &Checkpoint, dropped: &GlobSet) -> Result<Option<String>> {
    let names = checkpoint.weights.names().filter(|name| !dropped.is_match(name) && *name != "n_averaged");
    let attributes: BTreeSet<&str> = names.map(|name| name.split('.').next().unwrap_or(name)).collect();
    let is_for_a_library = ["model_type", "_diffusers_version"].iter().any(|key| checkpoint.config[key].is_string());
    match attributes.first() {
        Some(&only) if attributes.len() == 1 && (only == "module" || checkpoint.is_lightning && is_for_a_library) => {
            Ok(Some(format!("{only}.")))
        }
        Some(_) if checkpoint.is_lightning && is_for_a_library => {
            let flags = attributes.iter().map(|attribute| format!("--select state_dict.{attribute}"));
            Err(err!(Usage, "the LightningModule has tensors under {}", text::list(&attributes, 6))
                .note("under those names, the model's library would find no weights")
                .help(format!("say which is the model: {}; or name its original with --base", text::list(flags, 6))))
        }
        _ => Ok(None),
    }
}
