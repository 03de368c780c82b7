//! Tells an earlier checkpoint's own files, which `--force` replaces, from all else in a folder.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::PARTIAL;
use crate::error::Result;
use crate::format::Part;
use crate::io::{Blob, Location};
use crate::limits;
use crate::runtime::Source;
use crate::store::names::{self, ARGS_FILE, POINTERS, TOKENIZER};
use crate::store::{self, OutputFile, save, sidecar};

/// Has the size and checksum of each file that was carried along and whose name does not show it to be the model's.
const MANIFEST: &str = ".mapc-files";

/// What is in an output's folder. Paths are relative to it.
#[derive(Default)]
pub struct Earlier {
    /// The files of one checkpoint. Local ones have their stamps.
    pub own: BTreeMap<String, String>,
    pub foreign: Vec<String>,
}

/// Whether its name shows that it describes the weights beside it.
fn is_description(path: &str) -> bool {
    const NAMES: [&str; 8] = [
        "config.json",
        "generation_config.json",
        "processor_config.json",
        "preprocessor_config.json",
        "video_preprocessor_config.json",
        "adapter_config.json",
        "chat_template.json",
        ARGS_FILE,
    ];
    NAMES.contains(&path) || TOKENIZER.contains(&path) || sidecar::has_name(path)
}

/// Whether it is a file that only the store of `checkpoint` has beside its weights.
fn goes_with(path: &str, checkpoint: &str) -> bool {
    let parts: Vec<&str> = checkpoint.split('/').collect();
    let mut writers =
        store::ALL.iter().filter(|store| store.checkpoint_of(&parts).is_some()).map(|store| store.traits());
    writers.any(|traits| traits.args_file == Some(path) || traits.config_file == path)
        || POINTERS.contains(&path) && names::is_step(checkpoint)
        || path == "params.json" && checkpoint.starts_with("consolidated")
}

/// The name of the checkpoint whose weights `path` has, if that is a name that mapc's stores use.
fn checkpoint_of(path: &str) -> Option<String> {
    let path: Vec<&str> = path.split('/').collect();
    store::ALL.iter().find_map(|store| store.checkpoint_of(&path))
}

/// The bytes of a file that is copied along.
fn original(file: &OutputFile) -> Option<&dyn Blob> {
    let [Part::Tensor(tensor, _)] = &file.parts[..] else { return None };
    match &tensor.view.pieces.first()?.source.data {
        Source::Stored(blob, _) => Some(&**blob),
        _ => None,
    }
}

fn size_and_checksum(file: &OutputFile) -> Result<(u64, u32)> {
    Ok((file.size(), original(file).map_or(Ok(0), |blob| blob.crc32())?))
}

/// The record by which a later run knows `carried` for this checkpoint's, if their names do not tell.
///
/// A dry run needs only its size, and downloads nothing for that.
pub fn manifest(carried: &[OutputFile], is_dry_run: bool) -> Result<Option<OutputFile>> {
    let mut listed = BTreeMap::new();
    for file in carried.iter().filter(|file| !is_description(&file.name)) {
        let is_skipped = is_dry_run && original(file).is_some_and(Blob::is_remote);
        listed.insert(&file.name, if is_skipped { (file.size(), u32::MAX) } else { size_and_checksum(file)? });
    }
    Ok((!listed.is_empty()).then(|| OutputFile::json(MANIFEST, &serde_json::json!(listed))))
}

impl Earlier {
    /// Looks at `folder`, into which `new` are to be written.
    pub fn survey(folder: &Location, new: &[OutputFile]) -> Result<Self> {
        let recorded = folder.join(MANIFEST).read(limits::CONFIG_BYTES).unwrap_or_default();
        let recorded: HashMap<String, (u64, u32)> = serde_json::from_slice(&recorded).unwrap_or_default();
        let new: HashMap<&str, &OutputFile> = new.iter().map(|file| (file.name.as_str(), file)).collect();
        let paths = recorded.keys().map(String::as_str).chain(new.keys().copied());
        let known_folders = paths.flat_map(|path| path.match_indices('/').map(|(slash, _)| &path[..slash])).collect();
        let (mut earlier, mut files) = (Self::default(), Vec::new());
        earlier.list(folder, "", &known_folders, &mut files)?;

        let (mut checkpoints, mut others) = (BTreeMap::<String, Vec<String>>::new(), Vec::new());
        for path in files {
            // A copy of the very bytes that were carried, or are about to be, is nobody's work.
            let size = || folder.join(&path).open().map(|file| file.size()).ok();
            let is = |(bytes, crc): (u64, u32)| {
                let file = folder.join(&path).open().ok().filter(|file| file.size() == bytes);
                file.is_some_and(|file| (&*file as &dyn Blob).crc32().is_ok_and(|found| found == crc))
            };
            let again = new.get(path.as_str()).filter(|file| original(file).is_some() || file.size() == 0);
            let again = again.filter(|file| !is_description(&path) && size() == Some(file.size()));
            let is_copy = recorded.get(&path).copied().is_some_and(is)
                || again.map(|file| size_and_checksum(file)).transpose()?.is_some_and(is);
            match checkpoint_of(&path) {
                _ if is_copy || [MANIFEST, save::FINISHED, ".DS_Store"].contains(&path.as_str()) => {
                    earlier.take(folder, path)
                }
                Some(checkpoint) => checkpoints.entry(checkpoint).or_default().push(path),
                None => others.push(path),
            }
        }
        // Shards without their index, under the name that is being written, are what an interrupted run leaves.
        let written: BTreeSet<String> = new.keys().map(|name| names::whole_of(name)).collect();
        let is_leftover = |name: &String| names::shard_of(name).is_some_and(|(whole, _)| written.contains(&whole));
        let has_several = checkpoints.values().filter(|files| !files.iter().all(is_leftover)).count() > 1;
        let stores: Vec<String> = checkpoints.keys().cloned().collect();
        for (checkpoint, files) in checkpoints {
            if has_several {
                earlier.foreign.push(checkpoint.replace('#', "N"));
            } else {
                files.into_iter().for_each(|path| earlier.take(folder, path));
            }
        }
        for path in others {
            let is_replaced = new
                .get(path.as_str())
                .is_some_and(|file| is_description(&path) || original(file).is_none() && file.size() > 0);
            if is_replaced || stores.iter().any(|store| is_description(&path) || goes_with(&path, store)) {
                earlier.take(folder, path);
            } else {
                earlier.foreign.push(path);
            }
        }
        Ok(earlier)
    }

    fn take(&mut self, folder: &Location, path: String) {
        let file = folder.as_path().and_then(|_| folder.join(&path).open().ok());
        self.own.insert(path, file.map_or(String::new(), |file| file.stamp().into()));
    }

    /// Adds the files that may be a checkpoint's to `files`. Other folders are foreign as a whole.
    fn list(&mut self, folder: &Location, prefix: &str, known: &BTreeSet<&str>, files: &mut Vec<String>) -> Result<()> {
        let entries = folder.list_if_present()?;
        let is_olmos = entries.iter().any(|entry| entry.name == store::OLMO_WEIGHTS);
        for entry in entries {
            let (path, place) = (format!("{prefix}{}", entry.name), folder.join(&entry.name));
            if path == PARTIAL || path == "lost+found" {
                continue;
            }
            if !entry.is_folder {
                files.push(path);
                continue;
            }
            let is_stores = match path.split('/').collect::<Vec<_>>()[..] {
                [save::FOLDER] | [save::FOLDER, _] => true,
                [store::OLMO_WEIGHTS | "huggingface"] => is_olmos,
                [step] => names::is_step(step),
                [_, "zero"] | [_, "zero", _] => true,
                [_, name] => store::is_stores_folder(name),
                _ => false,
            };
            let is_link = place.as_path().is_some_and(std::path::Path::is_symlink);
            if (is_stores || known.contains(path.as_str())) && !is_link {
                self.list(&place, &format!("{path}/"), known, files)?;
            } else if is_link || !place.list().is_ok_and(|inside| inside.is_empty()) {
                self.foreign.push(format!("{path}/"));
            }
        }
        Ok(())
    }

    /// Removes its own files from `folder`, but for those that `stays`, and the folders that this empties.
    pub fn remove(&self, folder: &Location, stays: impl Fn(&str) -> bool) -> Result<()> {
        for path in self.own.keys().filter(|path| !stays(path)) {
            folder.join(path).remove()?;
            for (slash, _) in path.rmatch_indices('/') {
                folder.join(&path[..slash]).as_path().map(std::fs::remove_dir);
            }
        }
        Ok(())
    }
}
