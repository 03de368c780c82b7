//! What an output may replace: an earlier checkpoint, and never the input or a folder of other things.

use std::collections::HashSet;

use super::{Job, PARTIAL, Replace};
use crate::error::Result;
use crate::io::{Inputs, Location, local};
use crate::store::is_part_of_checkpoint;
use crate::text;

pub fn check(destination: &Location, input: &Location, inputs: &Inputs, replace: Replace) -> Result<()> {
    if destination.is_file()? {
        return Err(
            err!(Usage, "{destination} is a file, and the output is a folder").help("choose another place with -o")
        );
    }
    let mut entries = destination.list_if_present()?;
    entries.retain(|entry| entry.name != PARTIAL && entry.name != "lost+found");
    if entries.is_empty() || replace == Replace::Weights {
        return Ok(());
    }
    // A file is inside if its name is, or what its name links to.
    let spellings = |location: &Location| match location.as_path() {
        None => vec![location.to_string().into()],
        Some(path) => {
            let by_name =
                local::parent(path).canonicalize().ok().zip(path.file_name()).map(|(folder, name)| folder.join(name));
            path.canonicalize().into_iter().chain(by_name).collect()
        }
    };
    let folders: Vec<std::path::PathBuf> = spellings(destination);
    if inputs
        .locations()
        .iter()
        .chain([input])
        .flat_map(spellings)
        .any(|file| folders.iter().any(|folder| file.starts_with(folder)))
    {
        return Err(err!(Usage, "the output {destination} holds the input, which mapc never replaces")
            .help("choose another place with -o"));
    }
    let foreign: Vec<&str> =
        entries.iter().map(|entry| entry.name.as_str()).filter(|name| !is_part_of_checkpoint(name)).collect();
    match (replace, foreign.is_empty()) {
        (Replace::Nothing, true) => Err(err!(Usage, "{destination} exists and is not empty")
            .help("add --force to replace it, or choose another place with -o")),
        (_, false) => Err(err!(
            Usage,
            "{destination} exists, and holds things that are no part of a checkpoint: {}",
            text::list(foreign, 4)
        )
        .help("not even --force replaces those; move them away, or choose another place with -o")),
        _ => Ok(()),
    }
}

/// Where files replace old ones one by one: removes what the job has no successor for.
pub fn remove_stale(destination: &Location, job: Job) -> Result<()> {
    fn visit(folder: &Location, prefix: &str, job: Job, new: &HashSet<&str>) -> Result<()> {
        for entry in folder.list_if_present()? {
            let (path, place) = (format!("{prefix}{}", entry.name), folder.join(&entry.name));
            let is_weights =
                ["model.safetensors", "model-0", "pytorch_model"].iter().any(|start| path.starts_with(start))
                    && !entry.is_folder;
            match job.replace {
                _ if new.contains(path.as_str()) => {}
                Replace::Checkpoint if new.iter().any(|name| name.starts_with(&format!("{path}/"))) => {
                    visit(&place, &format!("{path}/"), job, new)?
                }
                Replace::Checkpoint if !prefix.is_empty() || is_part_of_checkpoint(&path) => place.remove()?,
                Replace::Weights if is_weights => place.remove()?,
                _ => {}
            }
        }
        Ok(())
    }
    visit(destination, "", job, &job.files.iter().map(|file| file.name.as_str()).collect())
}

/// Removes the old file that makes the destination loadable, unless the new one replaces all weights in one step.
pub fn unpublish(destination: &Location, job: Job) -> Result<()> {
    let last = job.files.last().filter(|last| {
        job.replace != Replace::Nothing && !["model.safetensors", "pytorch_model.bin"].contains(&last.name.as_str())
    });
    last.map_or(Ok(()), |last| destination.join(&last.name).remove())
}
