//! An opened checkpoint, with its config and the plan that it was saved with.

use std::path::Path;
use std::time::Instant;

use super::{Options, Plan, base};
use crate::error::{Error, Result};
use crate::io::{Inputs, Location};
use crate::store::Checkpoint;

pub struct Input {
    pub location: Location,
    pub files: Inputs,
    pub checkpoint: Checkpoint,
    /// Further files that the command has read, which no output may replace.
    pub protected: Vec<Location>,
    /// The plan that a trainer saved it with.
    pub saved_with: Option<Plan>,
    pub opened: Instant,
}

impl Input {
    /// Its faults are left for the caller to report, and so is `read_plan`.
    pub fn open_as_it_is(path: &Path, options: &Options, files: Inputs) -> Result<Self> {
        let (opened, location) = (Instant::now(), Location::parse(path)?);
        options.check()?;
        let stated = options.config_path.as_deref().map(|path| super::read_config_with(path, &files)).transpose()?;
        let config = options.config.clone().or(stated);
        let is_stated = config.is_some();
        let mut checkpoint = Checkpoint::open(&location, options.request(&files), is_stated)?;
        checkpoint.config = config.unwrap_or(checkpoint.config);
        if let Some(path) = &options.base {
            let base = base::open(path, &files)?;
            if !is_stated && checkpoint.plan.is_none() {
                base::lend_config(&base, &mut checkpoint);
            }
            checkpoint.base = Some(base.into());
        }
        checkpoint.warnings.extend(files.warnings());
        Ok(Self { location, files, checkpoint, protected: vec![], saved_with: None, opened })
    }

    pub fn open(path: &Path, options: &Options, files: Inputs) -> Result<Self> {
        let (mut input, leftovers) = (Self::open_as_it_is(path, options, files)?, options.leftovers()?);
        // These explain more than the misfit of shapes that they would cause.
        Error::all(input.checkpoint.faults(|name| !leftovers.drop.is_match(name) && !leftovers.keep.is_match(name)))?;
        input.read_plan()?;
        Ok(input)
    }

    /// Reads the plan that a trainer saved it with, whose config it takes unless it has one.
    pub fn read_plan(&mut self) -> Result<()> {
        self.saved_with = self.checkpoint.plan.as_deref().map(Plan::from_bytes).transpose()?;
        if let Some(plan) = &self.saved_with
            && self.checkpoint.config.is_null()
        {
            self.checkpoint.config = plan.config.clone();
        }
        Ok(())
    }

    /// Removes a wrapper's prefix that the base shows. A user's map may expect it, so this is for the built-in ones.
    pub fn remove_wrapper(&mut self, options: &Options) -> Result<()> {
        base::remove_wrapper(&mut self.checkpoint, options)
    }
}
