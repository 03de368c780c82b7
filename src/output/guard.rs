//! What an output may replace: an earlier checkpoint, and never the input or a folder of other things.

use std::collections::HashSet;

use super::{Job, PARTIAL, Replace};
use crate::error::Result;
use crate::format::Part;
use crate::io::{Inputs, Listed, Location, local};
use crate::store::{HUGGING_FACE, OutputFile, POINTERS, is_hugging_face_weights, is_part_of_checkpoint, is_step, save};
use crate::text;

pub fn check(destination: &Location, input: &Location, inputs: &Inputs, replace: Replace) -> Result<()> {
    if destination.is_file()? {
        return Err(
            err!(Usage, "{destination} is a file, and the output is a folder").help("choose another place with -o")
        );
    }
    // Such a path would come to name another folder once the missing one is made.
    let mut steps = destination.as_path().into_iter().flat_map(std::path::Path::ancestors);
    if steps.any(|step| step.ends_with("..") && !step.exists()) {
        return Err(err!(Usage, "{destination} has `..` after a folder that does not exist")
            .help("spell the output without it"));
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
    let foreign = foreign(destination, &entries)?;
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
            let is_weights = is_hugging_face_weights(&path) && !entry.is_folder;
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

/// Removes the old files that make the destination loadable, unless replacing one of them is all that changes.
pub fn unpublish(destination: &Location, job: Job) -> Result<()> {
    let Some((last, others)) = job.files.split_last().filter(|_| job.replace != Replace::Nothing) else {
        return Ok(());
    };
    let is_unchanged = |file: &OutputFile| match &file.parts[..] {
        [Part::Bytes(new)] => destination.join(&file.name).read(new.len() as u64).is_ok_and(|old| old == *new),
        _ => false,
    };
    let mut names = HashSet::from(HUGGING_FACE);
    if job.replace == Replace::Checkpoint {
        names.extend(POINTERS.into_iter().chain([".metadata"]));
    }
    if others.iter().all(is_unchanged) {
        names.remove(last.name.as_str());
    } else {
        names.insert(&last.name);
    }
    names.into_iter().try_for_each(|name| destination.join(name).remove())
}

/// What `entries` of `folder` have beyond one checkpoint such as mapc writes.
fn foreign(folder: &Location, entries: &[Listed]) -> Result<Vec<String>> {
    let has_several_steps = entries.iter().filter(|entry| is_step(&entry.name)).count() > 1;
    let mut found = Vec::new();
    for entry in entries {
        if !is_part_of_checkpoint(&entry.name) || has_several_steps && is_step(&entry.name) {
            found.push(entry.name.clone());
        } else if entry.is_folder && entry.name != save::FOLDER {
            let inner = folder.join(&entry.name);
            found.extend(foreign(&inner, &inner.list()?)?.iter().map(|name| format!("{}/{name}", entry.name)));
        }
    }
    Ok(found)
}
