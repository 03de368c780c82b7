//! Conversions of files. `pipeline::run` shows their steps.

mod as_is;
mod average;
mod base;
mod carried;
pub mod casting;
mod compiled;
pub mod delivery;
mod derivation;
pub mod encoded;
pub mod encoding;
mod gguf;
pub mod identify;
mod input;
pub mod known;
pub mod lora;
mod lowered;
mod map;
pub mod moments;
mod namesake;
pub mod optimizer;
mod options;
mod outward;
mod patches;
pub mod pipeline;
pub mod quantised;
pub mod reading;
mod report;
mod route;
pub mod row_order;
mod search_path;
pub mod settings;
mod unplaced;
mod vocabulary;
mod writing;

use std::path::Path;

pub use average::average;
pub(crate) use compiled::Form;
pub use compiled::Plan;
pub(crate) use input::Input;
pub use lora::Lora;
pub use lowered::{Equality, Lowered};
pub use map::Map;
pub use options::Options;
pub(crate) use pipeline::Way;
pub use report::{LargestError, Report};
pub use route::Route;
pub(crate) use search_path::SearchPath;

use crate::error::Result;
use crate::io::{Inputs, Location};

/// Converts a checkpoint to the framework `to`, by the built-in maps and those on the search path.
pub fn convert(input: impl AsRef<Path>, to: &str, options: &Options) -> Result<Report> {
    pipeline::run(input.as_ref(), Way::To(to), options)
}

impl Map {
    /// Converts a checkpoint by this map.
    pub fn apply(&self, input: impl AsRef<Path>, options: &Options) -> Result<Report> {
        pipeline::run(input.as_ref(), Way::Map(self), options)
    }
}

impl Plan {
    /// Converts a checkpoint by this plan.
    pub fn apply(&self, input: impl AsRef<Path>, options: &Options) -> Result<Report> {
        pipeline::run(input.as_ref(), Way::Plan(self), options)
    }
}

/// Reads a JSON or YAML config, or a folder's `config.json`.
pub fn read_config(path: impl AsRef<Path>) -> Result<serde_json::Value> {
    read_config_with(path.as_ref(), &Inputs::default())
}

/// The same, with the file and any warnings noted in `inputs`.
pub(crate) fn read_config_with(path: &Path, inputs: &Inputs) -> Result<serde_json::Value> {
    let location = Location::of_input(path)?;
    let is_folder = !location.is_file()? && (location.is_on_hub() || location.join("config.json").is_file()?);
    crate::format::config::read(&if is_folder { location.join("config.json") } else { location }, inputs)
}
