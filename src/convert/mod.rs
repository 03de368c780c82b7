//! Conversions of files: open, find the route, lower, lay out, deliver.

mod as_is;
mod base;
pub mod casting;
mod compiled;
pub mod encoded;
mod input;
mod lowered;
mod map;
mod options;
pub mod reading;
mod report;
pub mod route;
pub mod row_order;
mod settings;
mod vocabulary;

use std::path::Path;

pub use compiled::Plan;
pub(crate) use input::Input;
pub use lowered::{Equality, Lowered};
pub use map::Map;
pub use options::Options;
pub use report::Report;
pub use route::Route;

use crate::error::Result;
use crate::io::{Inputs, Location};

/// Converts a checkpoint to the framework `to`, by the built-in maps.
pub fn convert(input: impl AsRef<Path>, to: &str, options: &Options) -> Result<Report> {
    let mut input = Input::open(input.as_ref(), options, Inputs::default())?;
    let plan = input.saved_plan()?;
    input.remove_wrapper(options)?;
    input.deliver(&Route::convert(&input.checkpoint, plan.as_ref(), to, options)?, options, None)
}

impl Map {
    /// Converts a checkpoint by this map.
    pub fn apply(&self, input: impl AsRef<Path>, options: &Options) -> Result<Report> {
        let mut input = Input::open(input.as_ref(), options, Inputs::default())?;
        input.protected = self.files();
        let saved_with = input.saved_plan()?.filter(|plan| plan.map.name == self.name);
        let options = &saved_with
            .map_or(options.clone(), |plan| Options { reverse: options.reverse, ..plan.reading_options(options) });
        input.deliver(&Route::apply(&input.checkpoint, self, options)?, options, None)
    }
}

impl Plan {
    /// Converts a checkpoint by this plan.
    pub fn apply(&self, input: impl AsRef<Path>, options: &Options) -> Result<Report> {
        let mut input = Input::open(input.as_ref(), options, Inputs::default())?;
        input.saved_plan()?;
        let options = &self.bind(&mut input.checkpoint, options)?;
        input.deliver(&Route::apply(&input.checkpoint, &self.map, options)?, options, None)
    }
}

/// Reads a JSON or YAML config, or a folder's `config.json`.
pub fn read_config(path: impl AsRef<Path>) -> Result<serde_json::Value> {
    read_config_with(path.as_ref(), &Inputs::default())
}

/// The same, with the file and any warnings noted in `inputs`.
pub(crate) fn read_config_with(path: &Path, inputs: &Inputs) -> Result<serde_json::Value> {
    let location = Location::parse(path)?;
    let is_folder = !location.is_file()? && location.join("config.json").is_file()?;
    crate::format::config::read(&if is_folder { location.join("config.json") } else { location }, inputs)
}
