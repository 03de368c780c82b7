//! A trainer's save: in `mapc-parts/<save id>/`, the plan, and for each rank a safetensors part and a receipt.
//!
//! A rank writes its receipt last, so a save is whole exactly when every expected receipt is there.

mod contents;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::names::Library;
use super::receipt::{Receipt, stem};
use super::{Store, Traits};
use crate::error::{Diagnostic, Error, Result};
use crate::io::{Listed, Location};
use crate::mesh::{Grid, Rank};
use crate::{text, threads};

pub const FOLDER: &str = "mapc-parts";
pub const PLAN: &str = "mapc.plan";
/// Beside the plan, if the model has an adapter.
pub const ADAPTER: &str = "adapter.json";
/// Holds the id of the save that the model beside it was made from.
pub const FINISHED: &str = ".mapc-finished";
/// How the names begin of the locks that `finish` takes in a save's folder.
pub const FINISHING: &str = "finishing";
/// What the ids begin with that are only counted, because the processes have no launcher in common.
const COUNTED: &str = "unnamed--";

/// Its parts are written by a plan, each by one rank.
pub struct TrainersSave;

impl Store for TrainersSave {
    fn traits(&self) -> Traits {
        Traits::read_only("save", "a trainer's save")
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        match path {
            [FOLDER, id, _] => Some(format!("{FOLDER}/{id}")),
            _ => None,
        }
    }
}

/// Which elements of its rank's tensor a process holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Extent {
    /// All of them.
    #[default]
    Whole,
    /// The box of the held tensor's shape that starts here, as under FSDP2.
    Box(Vec<u64>),
    /// A run of the flattened tensor that starts here, as under ZeRO-3.
    Flat(u64),
}

/// The contents of [`ADAPTER`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedAdapter {
    /// `merge` or `adapter`.
    pub wanted: String,
    pub name: Option<String>,
    /// As in PEFT's `adapter_config.json`.
    pub config: serde_json::Value,
    /// The model's, for a plan that has none.
    pub model_config: serde_json::Value,
}

pub struct Save {
    pub folder: Location,
    /// The parts that have a receipt.
    stems: BTreeSet<String>,
    /// One tells how many parts there must be. If every rank read them all, requests would grow with ranks squared.
    receipts: BTreeMap<String, Receipt>,
}

impl Save {
    pub fn empty(folder: Location) -> Self {
        Self { folder, stems: BTreeSet::new(), receipts: BTreeMap::new() }
    }

    pub fn read(folder: Location) -> Result<Self> {
        let mut save = Self::empty(folder);
        save.refresh().map(|()| save)
    }

    /// Takes note of new parts.
    pub fn refresh(&mut self) -> Result<()> {
        let entries = self.folder.list_if_present()?;
        let stems = entries.iter().filter_map(|entry| entry.name.strip_suffix(".json"));
        self.stems.extend(stems.filter(|stem| stem.starts_with("tp")).map(String::from));
        if let Some(stem) = self.stems.first().filter(|_| self.receipts.is_empty()) {
            self.receipts.insert(stem.clone(), Receipt::read(&self.folder, stem)?);
        }
        Ok(())
    }

    /// Nothing, if it has no part yet.
    pub fn any_receipt(&self) -> Option<&Receipt> {
        self.receipts.values().next()
    }

    /// When one of its parts was finished.
    fn modified(&self) -> Result<f64> {
        let Some(stem) = self.stems.first() else { return Ok(0.0) };
        Ok(self.folder.join(&format!("{stem}.json")).open()?.modified())
    }

    fn all_receipts(&self) -> Result<Vec<Receipt>> {
        let stems: Vec<&String> = self.stems.iter().collect();
        threads::map(&stems, |stem| {
            self.receipts.get(*stem).cloned().map_or_else(|| Receipt::read(&self.folder, stem), Ok)
        })
    }

    /// The saves at `path` that have any part, the one that was begun last at the end.
    pub fn all(path: &Location) -> Result<Vec<Self>> {
        let parts = path.join(FOLDER);
        let folders = parts.list_if_present()?.into_iter().filter(|entry| entry.is_folder);
        let mut saves = folders.map(|entry| Self::read(parts.join(&entry.name))).collect::<Result<Vec<_>>>()?;
        saves.retain(|save| save.any_receipt().is_some());
        if saves.len() < 2 {
            return Ok(saves);
        }
        let mut dated =
            saves.into_iter().map(|save| Ok((begun(&save.all_receipts()?), save))).collect::<Result<Vec<_>>>()?;
        dated.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(dated.into_iter().map(|(_, save)| save).collect())
    }

    /// The ranks that have not saved. `mesh` is used until a receipt tells.
    pub fn missing(&self, mesh: Grid) -> Vec<String> {
        let (mesh, shards) = self.any_receipt().map_or((mesh, 1), |receipt| (receipt.mesh, receipt.shard[1]));
        let all = mesh.processes().flat_map(|rank| (0..shards).map(move |shard| (rank, shard)));
        let processes = Grid { vp: 1, ..mesh };
        let describe = |(rank, shard): (Rank, u32)| match (processes == Grid::WHOLE, shards) {
            (true, _) => format!("rank {shard}"),
            (false, 1) => format!("rank ({})", processes.describe(rank)),
            (false, _) => format!("rank ({}, shard {shard})", processes.describe(rank)),
        };
        all.filter(|(rank, shard)| !self.stems.contains(&stem(*rank, *shard))).map(describe).collect()
    }

    /// Says who is missing, and whether they left parts in `others`.
    pub fn incomplete(&self, kind: crate::ErrorKind, mesh: Grid, others: &[Self]) -> Error {
        let error = Error::new(
            kind,
            format!("the save in {} has no part from {}", self.folder, text::list(self.missing(mesh), 16)),
        )
        .help(
            "every rank must call save, with the same path and save_id; see whether those ranks crashed or skipped it",
        );
        others.iter().filter(|other| other.folder.name() != self.folder.name()).fold(error, |error, other| {
            let state = if other.missing(mesh).is_empty() {
                "is whole, and can be converted by that path"
            } else {
                "is stale and incomplete"
            };
            error.note(format!("another save, {}, {state}", other.folder))
        })
    }
}

fn begun(receipts: &[Receipt]) -> f64 {
    receipts.iter().map(|receipt| receipt.written).fold(f64::INFINITY, f64::min)
}

/// What a folder's parts come to.
pub enum Found {
    Nothing,
    Whole(Save, Option<Diagnostic>),
    /// The model beside them is to be read, with this warning.
    Unfinished(Diagnostic),
}

/// The latest save at `folder`, or the one that `folder` is, unless a model beside it is the better answer.
pub fn look(folder: &Location, entries: &[Listed]) -> Result<Found> {
    let has = |name: &str| entries.iter().any(|entry| entry.name == name);
    let is_save = has(PLAN) && entries.iter().any(|entry| entry.name.ends_with("-shard0.json"));
    let mut saves = if is_save {
        vec![Save::read(folder.clone())?]
    } else if has(FOLDER) {
        Save::all(folder)?
    } else {
        vec![]
    };
    let Some(save) = saves.pop() else { return Ok(Found::Nothing) };
    let is_whole = save.missing(Grid::WHOLE).is_empty();
    let incomplete = || save.incomplete(crate::ErrorKind::Checkpoint, Grid::WHOLE, &saves);
    let Some(model) = Library::Transformers.loadable_names().find(|name| has(name)).map(|name| folder.join(&name))
    else {
        return if is_whole { Ok(Found::Whole(save, None)) } else { Err(incomplete()) };
    };
    let is_newer = model.open()?.modified() > save.modified()?;
    let made_from = finished(folder);
    if is_whole && is_newer && made_from != Some(save.folder.name()) {
        let error = err!(Usage, "{folder} holds a save that was never finished, and a model that is newer");
        // A `finish` that was cut short has most likely made that model from these very parts.
        if save.folder.list()?.iter().any(|entry| entry.name.starts_with(FINISHING)) {
            let warning = error.help(format!("the save is read; for the model, give {model}")).into_warning();
            return Ok(Found::Whole(save, Some(warning)));
        }
        return Err(error.help(format!("give the one that you mean: {model} or {}", save.folder)));
    }
    if is_whole {
        return Ok(Found::Whole(save, None));
    }
    // Otherwise the model may be the one that training began with, or older than a whole save.
    let has_whole_save = saves.iter().any(|other| other.missing(Grid::WHOLE).is_empty());
    if is_newer || made_from.is_some() && !has_whole_save {
        let warning = incomplete().help(format!("{model} is read instead"));
        return Ok(Found::Unfinished(warning.into_warning()));
    }
    Err(incomplete().note(format!("{model} is older, and can be read by that path")))
}

/// The name of the save that the model in `folder` was made from.
pub fn finished(folder: &Location) -> Option<String> {
    folder.join(FINISHED).read_text(4096).ok().map(|name| name.trim().into())
}
