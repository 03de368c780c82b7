//! What an output may replace: an earlier checkpoint, and never the input or a folder of other things.

use std::collections::HashSet;

use super::{Earlier, Job, Replace};
use crate::error::Result;
use crate::format::Part;
use crate::io::Location;
use crate::store::names::{Library, POINTERS, is_hugging_face_weights};
use crate::store::{OutputFile, gguf, sidecar};
use crate::text;

/// Refuses an output that is, or holds, any of the files that the command has `read`.
pub fn spare(output: &Location, read: &[Location]) -> Result<()> {
    match output.first_inside(read) {
        Some(file) => Err(err!(Usage, "the output {output} holds the input, which mapc never replaces")
            .note(format!("the command reads {file}"))
            .help("choose another place with -o")),
        None => Ok(()),
    }
}

/// What `new` would replace at `destination`, if they may.
pub fn check(destination: &Location, read: &[Location], new: &[OutputFile], replace: Replace) -> Result<Earlier> {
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
    if replace == Replace::Weights || destination.list_if_present()?.is_empty() {
        return Ok(Earlier::default());
    }
    spare(destination, read)?;
    let earlier = Earlier::survey(destination, new)?;
    if !earlier.foreign.is_empty() {
        let names = text::list(&earlier.foreign, 4);
        return Err(err!(
            Usage,
            "{destination} exists, and holds several saves or things that are no part of a checkpoint: {names}"
        )
        .help("not even --force replaces those; move them away, or choose another place with -o"));
    }
    if replace == Replace::Nothing && !earlier.own.is_empty() {
        return Err(err!(Usage, "{destination} exists and is not empty")
            .help("add --force to replace it, or choose another place with -o"));
    }
    Ok(earlier)
}

/// The same for an output that is one GGUF file, which replaces only another.
pub fn check_file(destination: &Location, read: &[Location], replace: Replace) -> Result<Earlier> {
    if !destination.is_file()? {
        let is_folder = match destination.as_path() {
            Some(path) => {
                // `Path` does not tell `new/` or `new/.` from `new`.
                let spelled = path.as_os_str().as_encoded_bytes();
                path.exists() || path.file_name().is_none_or(|name| !spelled.ends_with(name.as_encoded_bytes()))
            }
            None => destination.name().is_empty() || !destination.list()?.is_empty(),
        };
        if is_folder {
            return Err(err!(Usage, "the output is one file, and {destination} does not name one")
                .help(format!("name it, as in -o {}", destination.join("model.gguf"))));
        }
        return Ok(Earlier::default());
    }
    spare(destination, read)?;
    let file = destination.open()?;
    if file.size() > 0 && !gguf::has_magic(destination)? {
        return Err(err!(Usage, "{destination} exists, and is not a GGUF file")
            .help("not even --force replaces it; choose another name with -o"));
    }
    if replace == Replace::Nothing && file.size() > 0 {
        return Err(
            err!(Usage, "{destination} exists").help("add --force to replace it, or choose another name with -o")
        );
    }
    Ok(Earlier { own: [(String::new(), file.stamp().into())].into(), foreign: vec![] })
}

/// Refuses if anything has arrived at the destination, or changed there, since it was checked.
pub fn check_again(destination: &Location, job: Job) -> Result<()> {
    if job.replace == Replace::Weights {
        return Ok(());
    }
    if job.is_one_file {
        if check_file(destination, &[], Replace::Checkpoint)?
            .own
            .iter()
            .all(|(name, stamp)| job.earlier.own.get(name) == Some(stamp))
        {
            return Ok(());
        }
        return Err(err!(Usage, "{destination} has changed while the output was being written")
            .help("it was not replaced; move it away, and run again"));
    }
    let now = Earlier::survey(destination, job.files)?;
    let changed = now.own.iter().filter(|(path, stamp)| job.earlier.own.get(*path) != Some(stamp));
    let names = text::list(now.foreign.iter().chain(changed.map(|(path, _)| path)), 4);
    if names.is_empty() {
        return Ok(());
    }
    Err(err!(Usage, "{destination} has changed while the output was being written: {names}")
        .help("nothing there was replaced; move those away, and run again"))
}

/// Where files replace old ones one by one: removes what the job has no successor for.
pub fn remove_stale(destination: &Location, job: Job) -> Result<()> {
    if job.is_one_file {
        return Ok(());
    }
    let new: HashSet<&str> = job.files.iter().map(|file| file.name.as_str()).collect();
    if job.replace != Replace::Weights {
        return job.earlier.remove(destination, |path| new.contains(path));
    }
    for entry in destination.list_if_present()? {
        let file = destination.join(&entry.name);
        if entry.is_folder || new.contains(entry.name.as_str()) {
            continue;
        }
        // An earlier step's optimizer would be resumed with these weights.
        if is_hugging_face_weights(&entry.name) || sidecar::is_own(&file)? {
            file.remove()?;
        }
    }
    Ok(())
}

/// Removes the old files that make the destination loadable, unless replacing one of them is all that changes.
pub fn unpublish(destination: &Location, job: Job) -> Result<()> {
    let Some((last, others)) = job.files.split_last().filter(|_| job.replace != Replace::Nothing && !job.is_one_file)
    else {
        return Ok(());
    };
    let is_unchanged = |file: &OutputFile| match &file.parts[..] {
        [Part::Bytes(new)] => destination.join(&file.name).read(new.len() as u64).is_ok_and(|old| old == **new),
        _ => false,
    };
    let mut names: HashSet<String> = Library::Transformers.loadable_names().collect();
    if job.replace == Replace::Checkpoint {
        names.extend(Library::ALL.into_iter().flat_map(Library::loadable_names));
        names.extend(POINTERS.into_iter().chain([".metadata"]).map(String::from));
        names.retain(|name| job.earlier.own.contains_key(name));
    }
    if others.iter().all(is_unchanged) {
        names.remove(last.name.as_str());
    } else {
        names.insert(last.name.clone());
    }
    names.into_iter().try_for_each(|name| destination.join(&name).remove())
}
