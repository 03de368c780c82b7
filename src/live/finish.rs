//! Waits for a save's parts, and turns them into a model in the same folder.

use std::path::Path;
use std::time::{Duration, Instant};

use super::SaveId;
use super::claim::Claimant;
use super::history::own_folder;
use crate::compile::IDENTITY;
use crate::convert::delivery::Delivery;
use crate::convert::{Input, Options, Plan, Report, Route, pipeline};
use crate::error::{ErrorKind, Result};
use crate::io::{Inputs, Location, local};
use crate::output::Replace;
use crate::store::save::{FINISHED, FOLDER, Save, finished};

impl Plan {
    /// Leaves a Hugging Face folder at `path`, or fails after `options.timeout`, naming the ranks that have not saved.
    ///
    /// Any process may call it, or all. Those that find the work done by another return nothing.
    pub fn finish(&self, path: impl AsRef<Path>, id: &SaveId, options: &Options) -> Result<Option<Report>> {
        let (location, began) = (Location::of_output(path.as_ref())?, Instant::now());
        let prefix = id
            .name
            .as_ref()
            .map(|_| SaveId { run: None, ..id.clone() }.prefix().trim_end_matches('-').to_owned() + "-")
            .unwrap_or_default();
        let own = own_folder(&location).filter(|own| own.starts_with(&prefix));
        let is_meant = |name: &str| own.as_ref().map_or(name.starts_with(&prefix), |own| own == name);
        let (mut pause, mut save, mut claimant) = (Duration::from_millis(5), None::<Save>, Claimant::default());
        let mut has_waited = false;
        loop {
            // Whoever this process was waiting for is done, though it may still be removing the parts.
            if has_waited
                && finished(&location).is_some_and(|name| save.as_ref().is_some_and(|save| save.folder.name() == name))
            {
                return Ok(None);
            }
            let outcome = look(&location, &mut save, &is_meant, own.is_some()).and_then(|()| match &save {
                Some(save) if save.missing(self.mesh).is_empty() => {
                    claimant.attempt(&save.folder, || self.finish_whole(path.as_ref(), save, options)).map(Some)
                }
                _ => Ok(None),
            });
            // Parts vanish when another process has finished them, and in S3 one by one.
            let (parts, mark) = (location.join(FOLDER), finished(&location).filter(|name| is_meant(name)));
            let is_gone = |folder: &Location| folder.list_if_present().is_ok_and(|entries| entries.is_empty());
            let is_going =
                |name: &str| save.as_ref().is_none_or(|save| save.folder.name() == name) && !is_gone(&parts.join(name));
            let has_parts = || parts.list_if_present().is_ok_and(|all| all.iter().any(|folder| is_meant(&folder.name)));
            has_waited |= matches!(outcome, Ok(Some(None)));
            match outcome {
                Ok(Some(Some((report, removal)))) => return removal.map(|()| Some(report)),
                Err(_)
                    if (has_waited || began.elapsed() < options.timeout) && mark.as_deref().is_some_and(is_going) =>
                {
                    options.resources.progress.check()?
                }
                Err(error) if save.is_none() && has_parts() => return Err(error),
                _ if mark.is_some() && save.as_ref().is_none_or(|save| is_gone(&save.folder)) => return Ok(None),
                Err(error) => return Err(error),
                Ok(None) if began.elapsed() >= options.timeout => {
                    let nothing = Save::empty(parts);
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

    /// With the report comes the outcome of removing the parts.
    fn finish_whole(&self, path: &Path, save: &Save, options: &Options) -> Result<(Report, Result<()>)> {
        let (location, name) = (Location::parse(path)?, save.folder.name());
        let report = self.make_model(path, save, options)?;
        location.join(FINISHED).write(name.as_bytes(), options.sync)?;
        let mut older: Vec<Location> =
            Save::all(&location).unwrap_or_default().into_iter().map(|save| save.folder).collect();
        older.truncate(older.iter().position(|folder| folder.name() == name).unwrap_or(0));
        let done_with = [older, abandoned(&location, &save.folder), vec![save.folder.clone()]].concat();
        let removal = done_with.iter().try_for_each(|folder| discard(&location, folder));
        location.join(FOLDER).as_path().map(std::fs::remove_dir);
        Ok((report, removal))
    }

    fn make_model(&self, path: &Path, save: &Save, options: &Options) -> Result<Report> {
        let optimizer = save.any_receipt().is_some_and(|receipt| receipt.optimizer.is_some());
        let options = &Options { output: Some(path.into()), optimizer, with_state: true, ..options.clone() };
        let another = || {
            err!(Checkpoint, "{} has parts that were saved with another plan, and may be stale", save.folder)
                .help("save again on every rank with this plan; `mapc convert` opens a save with the plan that it was made by")
        };
        let mut input = Input::open(save.folder.to_string().as_ref(), options, Inputs::default())?;
        input.checkpoint.surroundings = Default::default();
        let saved_digest = save.any_receipt().map(|receipt| receipt.plan.clone());
        let plan = match &input.saved_with {
            // It has the choices that the live model showed.
            Some(plan) if saved_digest == Some(plan.digest()) && plan.is_a_version_of(self) => plan,
            _ if saved_digest == Some(self.digest()) => self,
            _ => return Err(another()),
        };
        let (route, options) = &self.route_from_live(&input, plan, options)?;
        let (lowered, companions) = pipeline::lower(&input, route, options)?;
        let delivery = Delivery::lay_out(&input, route, lowered, companions, options)?;
        delivery.deliver(&input, route, Replace::Weights, options)
    }

    /// To Hugging Face's files, from tensors that a live model had under `held_by`. With it come the options to go on with.
    pub(super) fn route_from_live<'a>(
        &self,
        input: &'a Input,
        held_by: &'a Plan,
        options: &Options,
    ) -> Result<(Route<'a>, Options)> {
        // The model is to have this plan's form, whichever the live model had.
        let mut set = if held_by.digest() == self.digest() { self.choices_unlike(held_by) } else { Default::default() };
        set.extend(options.set.clone());
        let options = Options { set, ..options.clone() };
        let route = if input.derivation.is_restarted {
            Route::convert(input, None, IDENTITY, &options.after_reading())?
        } else {
            Route::convert(input, Some(held_by), IDENTITY, &options)?
        };
        Ok((route, options))
    }
}

/// Saves that were cut short before their first receipt. One that is under way has changed since `whole` had its first.
fn abandoned(location: &Location, whole: &Location) -> Vec<Location> {
    let changed = |place: &Location| place.as_path()?.metadata().ok()?.modified().ok();
    let inside = |folder: &Location| {
        folder.list().unwrap_or_default().iter().map(|entry| folder.join(&entry.name)).collect::<Vec<_>>()
    };
    let is_receipt = |file: &Location| file.name().ends_with(".json");
    let Some(first) =
        whole.as_path().and_then(|_| inside(whole).iter().filter(|file| is_receipt(file)).filter_map(changed).min())
    else {
        return vec![];
    };
    let is_old = |place: &Location| !is_receipt(place) && changed(place).is_some_and(|time| time < first);
    inside(&location.join(FOLDER))
        .into_iter()
        .filter(|folder| is_old(folder) && inside(folder).iter().all(is_old))
        .collect()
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
