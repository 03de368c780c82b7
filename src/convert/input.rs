//! An opened checkpoint, with its config and the plan that it was saved with.

use std::path::Path;
use std::time::Instant;

use indexmap::IndexMap;

use super::casting::Wanted;
use super::derivation::Derivation;
use super::known::Known;
use super::{Options, Plan, SearchPath, base, encoded, encoding, lora, quantised};
use crate::error::{Error, Result};
use crate::format::Stored;
use crate::io::{Inputs, Location};
use crate::mesh::{Grid, Slot};
use crate::store::Checkpoint;

pub struct Input {
    pub location: Location,
    pub files: Inputs,
    pub checkpoint: Checkpoint,
    /// Further files that the command has read, which no output may replace.
    pub protected: Vec<Location>,
    /// The plan that a trainer saved it with.
    pub saved_with: Option<Plan>,
    /// The user's maps that it may be read or written by.
    pub search: SearchPath,
    pub derivation: Derivation,
    pub opened: Instant,
}

impl Input {
    /// Its faults are left for the caller to report, and so is `read_plan`.
    pub fn open_as_it_is(path: &Path, options: &Options, files: Inputs) -> Result<Self> {
        let (opened, location) = (Instant::now(), Location::of_input(path)?);
        options.check()?;
        let search = SearchPath::open(&options.maps)?;
        let stated = options.config_path.as_deref().map(|path| super::read_config_with(path, &files)).transpose()?;
        let config = options.config.clone().or(stated);
        let is_stated = config.is_some();
        let mut checkpoint = Checkpoint::open(&location, options.request(&files), is_stated)?;
        if let Some(commit) = location.commit() {
            checkpoint.description += &format!(" of commit {commit}");
        }
        checkpoint.config = config.unwrap_or(checkpoint.config);
        quantised::forget_idle_scheme(&mut checkpoint);
        if let Some(path) = &options.base {
            let mut base = base::open(path, &files)?;
            if !is_stated && checkpoint.plan.is_none() {
                base::lend_config(&base, &mut checkpoint);
            }
            // A base in a scheme that mapc does not know still supplies its files.
            let is_dense = options.dequantize || options.lora.is_some() || !encoded::has_codes(&checkpoint);
            if is_dense && quantised::decode(&mut base, &Wanted::new(options)?).is_ok_and(|found| found.is_some()) {
                base.weights.tensors.retain(|slot, _| !quantised::is_activation_scale(&slot.name));
            }
            checkpoint.base = Some(base.into());
        }
        checkpoint.warnings.extend(files.warnings());
        checkpoint.warnings.extend(search.warnings.clone());
        let protected = search.files().map(|name| Location::Local(name.into())).collect();
        Ok(Self { location, files, opened, search, protected, ..Self::of(checkpoint) })
    }

    /// Tensors that are in no file.
    pub fn of(checkpoint: Checkpoint) -> Self {
        Self {
            location: Location::Local("the model".into()),
            files: Inputs::default(),
            checkpoint,
            protected: vec![],
            saved_with: None,
            search: SearchPath::default(),
            derivation: Derivation::default(),
            opened: Instant::now(),
        }
    }

    pub fn open(path: &Path, options: &Options, files: Inputs) -> Result<Self> {
        let (mut input, leftovers) = (Self::open_as_it_is(path, options, files)?, options.leftovers()?);
        input.read_plan()?;
        input.derivation.dequantised = input.checkpoint.packings.len();
        if let Some(wanted) = lora::asked_for(&input.checkpoint, options)? {
            lora::apply(&mut input, wanted, options)?;
            return Ok(input);
        }
        // These explain more than the misfit of shapes that they would cause.
        Error::all(input.checkpoint.faults(|name| !leftovers.drop.is_match(name) && !leftovers.keep.is_match(name)))?;
        if options.dequantize && input.checkpoint.packings.is_empty() {
            encoding::dequantise(&mut input, options)?;
        }
        Ok(input)
    }

    /// Goes on with these whole tensors, under Hugging Face's names, in place of those that its store has.
    pub fn restart(&mut self, tensors: IndexMap<Slot, Stored>) {
        let Checkpoint {
            description,
            step,
            config,
            surroundings,
            library,
            unused,
            base,
            warnings,
            tokenizer,
            state,
            ..
        } = std::mem::take(&mut self.checkpoint);
        let whole = Checkpoint::in_memory(Grid::WHOLE, tensors);
        self.checkpoint = Checkpoint {
            description,
            step,
            config,
            surroundings,
            library,
            unused,
            base,
            warnings,
            tokenizer,
            state,
            ..whole
        };
        self.saved_with = None;
        self.derivation.is_restarted = true;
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

    /// Every map that it may be read or written by.
    pub fn known(&self) -> Result<Vec<Known<'_>>> {
        self.search.known(self.saved_with.as_ref().map(|plan| &*plan.map.library))
    }

    /// Removes a wrapper's prefix that the base shows. A user's map may expect it, so this is for the built-in ones.
    pub fn remove_wrapper(&mut self, options: &Options) -> Result<()> {
        base::remove_wrapper(&mut self.checkpoint, options)
    }
}
