//! Numbers a process's saves, so that all ranks give one save one name without talking to each other.
//!
//! Each call of `save` counts one up, unless it repeats the last call after that failed on this rank or on another.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::SystemTime;

use super::{Process, SaveId};
use crate::error::{Diagnostic, Result};
use crate::io::Location;
use crate::mesh::Mesh;
use crate::store::save::{self, Save};
use crate::text;
use crate::threads::lock;

/// A file in a save's folder, which says that some rank has repeated its call.
const REPEATED: &str = "repeated";

#[derive(Default)]
struct History {
    /// By path, prefix and place, since one process may save for several ranks.
    attempts: HashMap<(PathBuf, String, Process), Attempt>,
    /// The folder of the last save at each path.
    folders: BTreeMap<PathBuf, String>,
    last: HashMap<Process, PathBuf>,
}

#[derive(Clone)]
struct Attempt {
    count: u32,
    /// Of the tensors. Another one means another step.
    fingerprint: u32,
    /// Whoever is to write the part shares it.
    is_written: Arc<AtomicBool>,
}

/// A save that has its name.
pub struct Begun {
    pub name: String,
    /// To be set once the receipt is there.
    pub is_written: Arc<AtomicBool>,
    pub warnings: Vec<Diagnostic>,
}

static HISTORY: LazyLock<Mutex<History>> = LazyLock::new(Mutex::default);
pub static STARTED: LazyLock<f64> = LazyLock::new(now);

pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn spelling(location: &Location) -> PathBuf {
    location
        .as_path()
        .and_then(|path| Some(std::path::absolute(path).ok()?.components().collect()))
        .unwrap_or(location.to_string().into())
}

/// The folder that this process last saved into at `path`.
pub fn own_folder(path: &Location) -> Option<String> {
    lock(&HISTORY).folders.get(&spelling(path)).cloned()
}

/// Names the save's folder, and warns of earlier saves that lack parts. No part of another step is overwritten.
pub fn begin(path: &Location, mesh: Mesh, process: Process, id: &SaveId, fingerprint: u32) -> Result<Begun> {
    let (mut history, key, parts) = (lock(&HISTORY), (spelling(path), id.prefix(), process), path.join(save::FOLDER));
    let folder = |count: u32| parts.join(&format!("{}{count}", key.1));
    let receipt = format!("{}.json", save::stem(process.rank, process.shard));
    let last = history.attempts.remove(&key);
    let is_repeat = last.as_ref().is_some_and(|last| last.is_repeated_by(fingerprint, &folder(last.count), mesh));
    let count = last.map_or(0, |last| last.count + u32::from(!is_repeat));
    // It is noted before storage is touched, so that a failure there still counts.
    let is_written = Arc::new(AtomicBool::new(false));
    let attempt = Attempt { count, fingerprint, is_written: is_written.clone() };
    let attempt = history.attempts.entry(key.clone()).insert_entry(attempt).into_mut();
    if process.replica == 0 && is_repeat {
        folder(count).create_folder()?;
        folder(count).join(REPEATED).write(b"", false)?;
        folder(count).join(&receipt).remove()?;
    }
    while process.replica == 0 && folder(attempt.count).join(&receipt).is_file()? {
        attempt.count += 1;
    }
    let name = folder(attempt.count).name();
    // This save cannot be finished without this part, so a mark with its name is from an earlier run.
    if process.replica == 0 && save::finished(path).as_ref() == Some(&name) {
        path.join(save::FINISHED).remove()?;
    }

    let own = spelling(&parts.join(&name));
    let mut earlier: Vec<PathBuf> = history.last.insert(process, own.clone()).into_iter().collect();
    for entry in parts.list_if_present()?.iter().filter(|entry| entry.is_folder) {
        earlier.push(spelling(&parts.join(&entry.name)));
    }
    earlier.retain(|folder| *folder != own && process.replica == 0);
    if process.replica == 0 || id.run.is_some() {
        history.folders.insert(key.0, name.clone());
    }
    Ok(Begun { name, is_written, warnings: never_completed(&earlier, mesh) })
}

impl Attempt {
    /// Whether a call with tensors of `fingerprint` is this one again, and not a new save of unchanged weights.
    fn is_repeated_by(&self, fingerprint: u32, folder: &Location, mesh: Mesh) -> bool {
        let is_under_way = Arc::strong_count(&self.is_written) > 1;
        if fingerprint != self.fingerprint || is_under_way {
            return false;
        }
        let lacks_parts = |save: Save| save.any_receipt().is_some() && !save.missing(mesh).is_empty();
        !self.is_written.load(Ordering::Relaxed)
            || Save::read(folder.clone()).is_ok_and(lacks_parts)
            || folder.join(REPEATED).is_file().unwrap_or(false)
    }
}

fn never_completed(folders: &[PathBuf], mesh: Mesh) -> Vec<Diagnostic> {
    let mut warnings = Vec::new();
    for save in folders.iter().filter_map(|folder| Location::parse(folder).and_then(Save::read).ok()) {
        let missing = save.missing(mesh);
        let warning = Diagnostic::warning(format!(
            "the earlier save in {} never completed: it has no part from {}",
            save.folder,
            text::list(&missing, 8)
        ));
        if !missing.is_empty() && save.any_receipt().is_some() && !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }
    warnings
}
