//! Meta's `consolidated.NN.pth`, one for each tensor-parallel rank, and the `params.json` beside them.

use serde_json::Value;

use super::write::Container;
use super::{Content, OutputFile, Request, Store, Traits, ranks};
use crate::error::Result;
use crate::format::config;
use crate::io::Location;
use crate::mesh::Grid;

/// How the names of its files begin.
pub const STEM: &str = "consolidated.";
const PARAMS: &str = "params.json";

pub struct Meta;

impl Store for Meta {
    fn traits(&self) -> Traits {
        Traits { framework: Some("meta"), args_file: Some(PARAMS), ..Traits::new("meta", "Meta's files") }
    }

    fn can_hold(&self, mesh: Grid) -> bool {
        (mesh.pp, mesh.ep, mesh.vp) == (1, 1, 1) && mesh.is_plain()
    }

    fn lay_out(&self, content: &Content, _largest: u64) -> Result<Vec<OutputFile>> {
        ranks::write(content, Container::Torch, |rank| format!("{STEM}{rank:02}.pth"))
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        ranks::series_of(path, "consolidated.#.pth")
    }
}

/// The `args` of a file of weights that is named in Meta's way, or else null.
pub fn params_beside(file: &Location, request: Request) -> Result<Value> {
    let params = file.parent().join(PARAMS);
    if file.name().starts_with(STEM) && params.is_file()? {
        return config::read(&params, request.inputs);
    }
    Ok(Value::Null)
}
