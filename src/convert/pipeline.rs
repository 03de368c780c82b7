//! A conversion from beginning to end. The other commands call its steps.

use std::path::Path;

use super::delivery::Delivery;
use super::{Input, Lowered, Map, Options, Plan, Report, Route, carried, vocabulary};
use crate::error::Result;
use crate::io::Inputs;
use crate::output::Replace;
use crate::store::Companions;

/// What a user converts by.
#[derive(Clone, Copy)]
pub enum Way<'a> {
    /// The built-in maps, to this framework.
    To(&'a str),
    Map(&'a Map),
    Plan(&'a Plan),
}

pub fn run(path: &Path, way: Way, options: &Options) -> Result<Report> {
    let replace = if options.force { Replace::Checkpoint } else { Replace::Nothing };
    let mut input = Input::open(path, options, Inputs::default())?;
    let options = &prepare(&mut input, way, options)?;
    let route = route(&input, way, options)?;
    let (lowered, companions) = lower(&input, &route, options)?;
    let delivery = Delivery::lay_out(&input, &route, lowered, companions, options)?;
    delivery.deliver(&input, &route, replace, options)
}

/// Readies the input for `way`, and gives the options that hold from then on.
pub fn prepare(input: &mut Input, way: Way, options: &Options) -> Result<Options> {
    match way {
        Way::To(_) => {
            input.remove_wrapper(options)?;
            Ok(options.clone())
        }
        Way::Map(map) => {
            input.protected = map.files();
            // A map without a record can know a trainer's own `config.json` only as the config.
            let checkpoint = &mut input.checkpoint;
            let has_trainers_config = checkpoint.store.traits().args_file == Some("config.json");
            if has_trainers_config && checkpoint.config.is_null() && !map.program()?.has_record() {
                checkpoint.config = checkpoint.args.take();
            }
            match &input.saved_with {
                Some(plan) if plan.map.name == map.name => {
                    Ok(Options { reverse: options.reverse, ..plan.reading_options(options) })
                }
                _ => Ok(options.clone()),
            }
        }
        Way::Plan(plan) => plan.bind(&mut input.checkpoint, options),
    }
}

/// Identifies the input, and joins its reading to the output's writing. No tensor's bytes are needed.
pub fn route<'a>(input: &'a Input, way: Way<'a>, options: &Options) -> Result<Route<'a>> {
    match way {
        Way::To(framework) => Route::convert(&input.checkpoint, input.saved_with.as_ref(), framework, options),
        Way::Map(map) => Route::apply(&input.checkpoint, map, options),
        Way::Plan(plan) => Route::apply(&input.checkpoint, &plan.map, options),
    }
}

/// The route's outputs and the files that go with them, if nothing speaks against writing those.
pub fn lower(input: &Input, route: &Route, options: &Options) -> Result<(Lowered, Companions)> {
    let mut lowered = Lowered::new(route, options)?;
    let companions = carried::companions(input, options)?;
    let warning = vocabulary::check(route, &lowered, &companions, options)?;
    lowered.warnings.extend(warning);
    lowered.warnings.extend(companions.warnings.clone());
    Ok((lowered, companions))
}
