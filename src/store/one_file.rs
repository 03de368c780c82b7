//! Trainers that keep a whole state dict in one torch file of a fixed name.

use serde_json::Value;

use super::write::Container;
use super::{Content, OutputFile, Store, Traits};
use crate::error::Result;
use crate::format::config;
use crate::io::{Inputs, Location};
use crate::mesh::Rank;

/// It is read like any other file of weights.
pub struct OneFile {
    name: &'static str,
    description: &'static str,
    file: &'static str,
    args_file: Option<&'static str>,
}

pub const LITGPT: OneFile = OneFile {
    name: "litgpt",
    description: "LitGPT's file",
    file: "lit_model.pth",
    args_file: Some("model_config.yaml"),
};
pub const TORCHTUNE: OneFile =
    OneFile { name: "torchtune", description: "torchtune's file", file: "model-00001-of-00001.bin", args_file: None };

impl Store for OneFile {
    fn traits(&self) -> Traits {
        let general = Traits::new(self.name, self.description);
        Traits { format: Some("torch"), framework: Some(self.name), args_file: self.args_file, ..general }
    }

    fn lay_out(&self, content: &Content, _largest: u64) -> Result<Vec<OutputFile>> {
        Ok(vec![Container::Torch.file(self.file.into(), content.tensors_of(Rank::default()))?])
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        (path == [self.file]).then(|| self.file.into())
    }
}

impl OneFile {
    /// The `args` beside `file`, if that has this store's name.
    pub fn args_beside(&self, file: &Location) -> Result<Option<Value>> {
        let Some(args) = self.args_file.map(|name| file.parent().join(name)) else { return Ok(None) };
        if file.name() != self.file || !args.is_file()? {
            return Ok(None);
        }
        // It does not count as read, so it is still carried along with the weights.
        config::read(&args, &Inputs::default()).map(Some)
    }
}
