//! Numbers a process's saves, so that all ranks give one save one name without talking to each other.
//!
//! Each call of `save` counts one up, unless it [repeats](super::repeat) the last one.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};

use super::repeat::{LastCall, Outcome, SharedOutcome, Verdict};
use super::{Process, SaveId};
use crate::error::{Diagnostic, Result};
use crate::io::{Location, now};
use crate::mesh::Grid;
use crate::store::receipt;
use crate::store::save::{self, Save};
use crate::text;
use crate::threads::lock;

#[derive(Default)]
struct History {
    /// By path, prefix and place, since one process may save for several ranks.
    attempts: HashMap<(PathBuf, String, Process), Attempt>,
    /// The folder of the last save at each path.
    folders: BTreeMap<PathBuf, String>,
    last: HashMap<Process, PathBuf>,
}

#[derive(Clone, Default)]
struct Attempt {
    count: u32,
    round: u32,
    outcome: SharedOutcome,
    /// A copy that could not tell a repeat from a new save no longer knows the count of those who write.
    has_lost_count: bool,
}

/// A save that has its name.
pub struct Begun {
    pub name: String,
    pub outcome: SharedOutcome,
    /// An earlier call has written this very part.
    pub is_written: bool,
    pub warnings: Vec<Diagnostic>,
}

static HISTORY: LazyLock<Mutex<History>> = LazyLock::new(Mutex::default);
pub static STARTED: LazyLock<f64> = LazyLock::new(now);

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

/// Names the save's folder, and warns of earlier saves that lack parts. No finished part is ever changed.
///
/// `digest` reads the tensors that are to be saved.
pub fn begin(
    path: &Location,
    mesh: Grid,
    process: Process,
    id: &SaveId,
    digest: &dyn Fn() -> Result<u64>,
) -> Result<Begun> {
    let (mut history, key, parts) = (lock(&HISTORY), (spelling(path), id.prefix(), process), path.join(save::FOLDER));
    let (folder, is_copy) = (|count: u32| parts.join(&format!("{}{count}", id.prefix())), process.replica > 0);
    let (mut attempt, mut verdict) = (Attempt::default(), Verdict::New);
    if let Some(last) = history.attempts.get(&key) {
        let call = LastCall { folder: &folder(last.count), round: last.round, outcome: &last.outcome, mesh, is_copy };
        verdict = call.judge(digest)?;
        attempt = match verdict {
            Verdict::New | Verdict::Unknown => Attempt { count: last.count + 1, ..attempt },
            Verdict::Retry => Attempt { count: last.count, round: last.round + 1, ..attempt },
            Verdict::Written { .. } => Attempt { round: last.round + 1, ..last.clone() },
        };
        attempt.has_lost_count = last.has_lost_count || verdict == Verdict::Unknown;
    }
    let is_written = matches!(verdict, Verdict::Written { .. });
    let receipt = format!("{}.json", receipt::stem(process.rank, process.shard));
    let mut look_at_storage = || {
        // A part that is there already is from an earlier launch.
        while verdict == Verdict::New && !is_copy && folder(attempt.count).join(&receipt).is_file()? {
            attempt.count += 1;
        }
        // This save cannot be finished without this part, so a mark with its name is from an earlier run.
        if !is_copy && !is_written && save::finished(path) == Some(folder(attempt.count).name()) {
            path.join(save::FINISHED).remove()?;
        }
        parts.list_if_present()
    };
    let listed = look_at_storage();
    // A call that fails here counts too, as it does on the other ranks.
    history.attempts.insert(key.clone(), attempt.clone());
    if listed.is_err() && !is_written {
        *lock(&attempt.outcome) = digest().map_or(Outcome::Unknown, Outcome::Failed);
    }

    let (name, own) = (folder(attempt.count).name(), spelling(&folder(attempt.count)));
    let mut earlier: Vec<PathBuf> = history.last.insert(process, own.clone()).into_iter().collect();
    earlier.extend(listed?.iter().filter(|entry| entry.is_folder).map(|entry| spelling(&parts.join(&entry.name))));
    earlier.retain(|folder| *folder != own && !is_copy);
    if attempt.has_lost_count {
        history.folders.remove(&key.0);
    } else if !is_copy || id.run.is_some() {
        history.folders.insert(key.0, name.clone());
    }
    let mut warnings = never_completed(&earlier, mesh);
    if verdict == (Verdict::Written { is_certain: false }) && id.name.is_none() {
        let warning =
            err!(Usage, "this call is taken for a repeat of the last save, which another rank has just retried")
                .help("its tensors have not changed; if it is for a new step, give each save a save_id");
        warnings.push(warning.into_warning());
    }
    Ok(Begun { name, outcome: attempt.outcome, is_written, warnings })
}

fn never_completed(folders: &[PathBuf], mesh: Grid) -> Vec<Diagnostic> {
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
