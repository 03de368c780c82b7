//! Fits one map to a checkpoint.

use std::borrow::Cow;

use serde_json::Value;

use super::options::Options;
use super::settings::{apply_settings, check_settings};
use super::{as_is, unplaced};
use crate::compile::{self, Compiled, Facts, Focus, Program, Settings};
use crate::error::Result;
use crate::mesh::Listing;
use crate::store::Checkpoint;

/// The way from a checkpoint to a layout. With faults in `compiled`, it is the nearest miss.
pub struct Reading<'a> {
    pub program: Program<'a>,
    /// As the map needs it: with its ranks told apart, or a wrapper's prefix removed.
    pub checkpoint: Cow<'a, Checkpoint>,
    pub config: Value,
    pub compiled: Compiled,
}

/// The part of a map's name before the family.
pub fn framework(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

pub fn facts<'a>(
    checkpoint: &'a Checkpoint,
    listing: &'a Listing,
    config: &'a Value,
    settings: &'a Settings,
) -> Facts<'a> {
    let (args, degrees, store) = (&checkpoint.args, checkpoint.degrees, Some(checkpoint.store.traits().name));
    let optimizer = checkpoint.optimizer.as_ref().map(|optimizer| optimizer.kind);
    Facts {
        config,
        given_config: &checkpoint.config,
        args,
        args_are_borrowed: checkpoint.args_are_borrowed,
        settings,
        degrees,
        store,
        optimizer,
        reading: true,
        listing: Some(listing),
        ..Facts::default()
    }
}

/// With its files given to the ranks of the map's grid, if they are only numbered.
pub fn arranged(program: &Program, checkpoint: &Checkpoint, options: &Options) -> Result<Option<Checkpoint>> {
    if !checkpoint.awaits_grid {
        return Ok(None);
    }
    let (listing, mut config) = (checkpoint.listing(), checkpoint.config.clone());
    let settings = apply_settings(program, &options.from_set, &mut config)?;
    checkpoint.on_grid(compile::arrange(program, facts(checkpoint, &listing, &config, &settings))?).map(Some)
}

impl<'a> Reading<'a> {
    /// With `explain`, a misfit has all of its faults, which takes longer.
    pub fn attempt(
        program: &Program<'a>,
        checkpoint: &'a Checkpoint,
        listing: &Listing,
        options: &Options,
        explain: bool,
    ) -> Result<Self> {
        if let Some(arranged) = arranged(program, checkpoint, options)? {
            let listing = arranged.listing();
            return Self::exactly(program, Cow::Owned(arranged), &listing, options, explain);
        }
        let mut best = Self::exactly(program, Cow::Borrowed(checkpoint), listing, options, explain)?;
        let open_tp = if checkpoint.tp_is_open { checkpoint.mesh.tp } else { 1 };
        let regrouped =
            (1..open_tp).rev().filter(|tp| open_tp.is_multiple_of(*tp)).filter_map(|tp| checkpoint.with_tp(tp).ok());
        let unwrapped = std::iter::once_with(|| checkpoint.without_common_prefix()).flatten();
        let joined = std::iter::once_with(|| checkpoint.joined().ok().flatten()).flatten();
        let mut variants = joined.chain(regrouped).chain(unwrapped);
        while let Some(variant) = (!best.fits()).then(|| variants.next()).flatten() {
            let listing = variant.listing();
            if let Some(other) =
                Self::exactly(program, Cow::Owned(variant), &listing, options, false).ok().filter(Self::fits)
            {
                best = other;
            }
        }
        Ok(best)
    }

    /// By a layout's own map, with the ranks joined as they would be for a model that has no layout.
    pub fn of_shares(program: &Program<'a>, checkpoint: &Checkpoint, options: &Options) -> Result<Option<Self>> {
        let joined = match as_is::joined(checkpoint) {
            Err(error) if checkpoint.placements.is_some() => return Err(error),
            other => other.ok().flatten(),
        };
        let Some(whole) = joined else { return Ok(None) };
        let listing = whole.listing();
        Ok(Some(Self::exactly(program, Cow::Owned(whole), &listing, options, false)?).filter(Self::fits))
    }

    fn exactly(
        program: &Program<'a>,
        checkpoint: Cow<'a, Checkpoint>,
        listing: &Listing,
        options: &Options,
        explain: bool,
    ) -> Result<Self> {
        let mut config = checkpoint.config.clone();
        let settings = apply_settings(program, &options.from_set, &mut config)?;
        let stated = config.clone();
        let mut disagreement = None;
        if checkpoint.args.is_object() {
            let given = facts(&checkpoint, listing, &config, &settings);
            let mut derived = compile::derive_config(program, given)?;
            apply_settings(program, &options.from_set, &mut derived)?;
            if checkpoint.config.is_null() {
                config = derived;
            } else {
                disagreement = compile::check_agreement(program, given, &derived).err();
            }
        }
        let is_stated = |field: &str| options.from_set.contains_key(field);
        let (config, corrections) =
            compile::correct_config(program, facts(&checkpoint, listing, &config, &settings), is_stated)?;
        let focus = options.needs.as_deref().map_or(Focus::All, Focus::Needs);
        let facts = Facts { given_config: &stated, focus, ..facts(&checkpoint, listing, &config, &settings) };
        let mut compiled = compile::read(program, facts, listing, &options.leftovers()?, explain)?;
        compiled.warnings.extend(corrections);
        if let Some(disagreement) = disagreement {
            (compiled.faults, compiled.misfits) = (vec![disagreement], 0);
        }
        Ok(Self { program: program.clone(), checkpoint, config, compiled })
    }

    pub fn fits(&self) -> bool {
        self.compiled.faults.is_empty()
    }

    pub fn checked(self, options: &Options) -> Result<Self> {
        let known = if self.checkpoint.config.is_null() { &Value::Null } else { &self.checkpoint.config };
        check_settings(&self.program, &options.from_set, known, "--from-set")?;
        let mut compiled = self.compiled.checked()?;
        compiled.warnings.extend(unplaced::warnings(&self.checkpoint, &compiled.unplaced)?);
        Ok(Self { compiled, ..self })
    }
}
