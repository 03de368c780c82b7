//! Waits for a save's parts, and turns them into a model in the same folder.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use super::SaveId;
use super::save::own_folder;
use crate::compile::IDENTITY;
use crate::convert::{Input, Options, Plan, Report, Route};
use crate::error::{ErrorKind, Result};
use crate::io::{Inputs, Location, local};
use crate::output::Replace;
use crate::store::save::{FINISHED, FOLDER, Save};

impl Plan {
    /// Leaves a Hugging Face folder at `path`, or fails after `options.timeout`, naming the ranks that have not saved.
    ///
    /// Any process may call it, or all. Those that find the work done by another return nothing.
    pub fn finish(&self, path: impl AsRef<Path>, id: &SaveId, options: &Options) -> Result<Option<Report>> {
        let (location, began) = (Location::parse(path.as_ref())?, Instant::now());
        let prefix = id
            .name
            .as_ref()
            .map(|_| SaveId { run: None, ..id.clone() }.prefix().trim_end_matches('-').to_owned() + "-")
            .unwrap_or_default();
        let own = own_folder(&location).filter(|own| own.starts_with(&prefix));
        let is_meant = |name: &str| own.as_ref().map_or(name.starts_with(&prefix), |own| own == name);
        let (mut pause, mut save) = (Duration::from_millis(5), None::<Save>);
        loop {
            // Parts vanish under this when another process finishes them, so a failure is looked into once more.
            let outcome = look(&location, &mut save, &is_meant, own.is_some()).and_then(|()| match &save {
                Some(save) if save.missing(self.mesh).is_empty() => {
                    self.try_to_finish(path.as_ref(), save, options).map(Some)
                }
                _ => Ok(None),
            });
            let is_gone = |save: &Save| save.folder.list_if_present().is_ok_and(|entries| entries.is_empty());
            let has_parts = || {
                let folders = location.join(FOLDER).list_if_present();
                folders.is_ok_and(|folders| folders.iter().any(|folder| is_meant(&folder.name)))
            };
            match outcome {
                Ok(Some(Some(report))) => return Ok(Some(report)),
                Err(error) if save.is_none() && has_parts() => return Err(error),
                _ if save.as_ref().is_none_or(is_gone)
                    && location.join(FINISHED).read_text(4096).is_ok_and(|name| is_meant(name.trim())) =>
                {
                    return Ok(None);
                }
                Err(error) => return Err(error),
                Ok(None) if began.elapsed() >= options.timeout => {
                    let nothing = Save { folder: location.join(FOLDER), receipts: Default::default() };
                    return Err(save.unwrap_or(nothing).incomplete(
                        ErrorKind::Timeout,
                        self.mesh,
                        &Save::all(&location).unwrap_or_default(),
                    ));
                }
                Ok(_) => options.resources.progress.check()?,
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(250));
        }
    }

    /// Nothing, if another process is at it.
    fn try_to_finish(&self, path: &Path, save: &Save, options: &Options) -> Result<Option<Report>> {
        let claim = save
            .folder
            .as_path()
            .and_then(|folder| File::options().create(true).append(true).open(folder.join("finishing")).ok());
        if claim.as_ref().is_some_and(|claim| matches!(claim.try_lock(), Err(std::fs::TryLockError::WouldBlock))) {
            return Ok(None);
        }
        let digest = self.digest();
        if save.receipts.values().any(|receipt| receipt.plan != digest) {
            return Err(err!(Checkpoint, "{} has parts that were saved with another plan, and may be stale", save.folder)
                .help("save again on every rank with this plan; `mapc convert` opens a save with the plan that it was made by"));
        }
        let options = &Options { output: Some(path.into()), ..options.clone() };
        let mut input = Input::open(save.folder.to_string().as_ref(), options, Inputs::default())?;
        input.saved_plan()?;
        input.checkpoint.companions.clear();
        let report = input.deliver(
            &Route::convert(&input.checkpoint, Some(self), IDENTITY, options)?,
            options,
            Some(Replace::Weights),
        )?;

        let location = Location::parse(path)?;
        location.join(FINISHED).write(save.folder.name().as_bytes(), options.sync)?;
        let older = Save::all(&location).unwrap_or_default().into_iter().filter(|other| other.begun() < save.begun());
        older
            .map(|other| other.folder)
            .chain([save.folder.clone()])
            .try_for_each(|folder| discard(&location, &folder))?;
        location.join(FOLDER).as_path().map(std::fs::remove_dir);
        Ok(Some(report))
    }
}

/// Brings `save` up to date. Unless this process knows which one it means, it is the latest.
fn look(location: &Location, save: &mut Option<Save>, is_meant: &dyn Fn(&str) -> bool, is_known: bool) -> Result<()> {
    if let Some(save) = save.as_mut().filter(|_| is_known) {
        return save.refresh();
    }
    *save = Save::all(location)?.into_iter().rfind(|save| is_meant(&save.folder.name()));
    Ok(())
}

/// Removes a save so that nobody sees a part of it.
fn discard(location: &Location, folder: &Location) -> Result<()> {
    let hidden = location.join(".mapc-discarded");
    match folder.as_path().zip(hidden.as_path()) {
        Some((folder, hidden)) => {
            local::remove(hidden).and_then(|()| local::rename(folder, hidden)).and_then(|()| local::remove(hidden))
        }
        None => folder.remove(),
    }
}
