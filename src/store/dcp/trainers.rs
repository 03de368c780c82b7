//! The distributed checkpoints of torchtitan and OLMo-core, which nest their state in ways of their own.

use super::write::{Nesting, write_model};
use super::{DcpStore, has_written_name, is_member};
use crate::error::Result;
use crate::format::config;
use crate::io::{Listed, Location};
use crate::store::{Checkpoint, Content, OutputFile, Request, Store, Traits};

fn traits(name: &'static str, description: &'static str) -> Traits {
    Traits { format: Some("dcp"), framework: Some(name), is_nested: true, ..Traits::new(name, description) }
}

/// The weights are at the top level. It is read like any other distributed checkpoint.
pub struct Torchtitan;

impl Store for Torchtitan {
    fn traits(&self) -> Traits {
        traits("torchtitan", "torchtitan's distributed checkpoint")
    }

    fn lay_out(&self, content: &Content, largest: u64) -> Result<Vec<OutputFile>> {
        let nesting = Nesting { folder: "", model: None, optimizer: "optimizer", is_flattened: true };
        Ok(write_model(content, nesting, largest))
    }
}

/// A step's folder has the weights in a folder of this name, and the experiment's config as `config.json`.
pub const OLMO_WEIGHTS: &str = "model_and_optim";

pub struct Olmo;

impl Store for Olmo {
    fn traits(&self) -> Traits {
        let general = traits("olmo", "OLMo-core's distributed checkpoint");
        Traits { args_file: Some("config.json"), config_file: "huggingface/config.json", ..general }
    }

    fn has_folder(&self, name: &str) -> bool {
        name == OLMO_WEIGHTS
    }

    fn open(&self, folder: &Location, entries: &[Listed], request: Request) -> Result<Option<Checkpoint>> {
        let weights = if entries.iter().any(|entry| entry.is_folder && entry.name == OLMO_WEIGHTS) {
            folder.join(OLMO_WEIGHTS)
        } else {
            folder.clone()
        };
        if weights.name() != OLMO_WEIGHTS || !weights.list()?.iter().any(|entry| is_member(&entry.name)) {
            return Ok(None);
        }
        super::open(&weights, request).map(|checkpoint| Some(Checkpoint { store: &Olmo, ..checkpoint }))
    }

    fn look_around(&self, checkpoint: &mut Checkpoint, _folder: &Location, request: Request) -> Result<()> {
        let nearest = checkpoint.surroundings.config.as_ref().map(|file| config::read(file, request.inputs));
        match nearest.transpose()? {
            Some(fields) if fields["model"].is_object() && fields["model_type"].is_null() => {
                checkpoint.args = fields;
                checkpoint.surroundings.pass_over_config();
            }
            // Nothing but the folder's name speaks for OLMo-core.
            _ => checkpoint.store = &DcpStore,
        }
        Ok(())
    }

    fn lay_out(&self, content: &Content, largest: u64) -> Result<Vec<OutputFile>> {
        let folder = &format!("{OLMO_WEIGHTS}/");
        let nesting = Nesting { folder, model: Some("model"), optimizer: "optim", is_flattened: true };
        Ok(write_model(content, nesting, largest))
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        match path {
            [OLMO_WEIGHTS, name] if has_written_name(name) => Some(format!("{OLMO_WEIGHTS}/.metadata")),
            _ => None,
        }
    }
}
