//! A conversion from beginning to end. The other commands call its steps.

use std::path::Path;

use serde_json::Value;

use super::delivery::Delivery;
use super::{Input, Lowered, Map, Options, Plan, Report, Route, carried, encoding, vocabulary};
use crate::compile::{Facts, IDENTITY};
use crate::error::Result;
use crate::io::Inputs;
use crate::mesh::Grid;
use crate::output::Replace;
use crate::store::Companions;

/// What a user converts by.
#[derive(Clone, Copy)]
pub enum Way<'a> {
    /// The built-in maps and those on the search path, to this framework.
    To(&'a str),
    Map(&'a Map),
    Plan(&'a Plan),
}

pub fn run(path: &Path, way: Way, options: &Options) -> Result<Report> {
    convert(Input::open(path, options, Inputs::default())?, way, options)
}

pub fn convert(mut input: Input, way: Way, options: &Options) -> Result<Report> {
    let replace = if options.force { Replace::Checkpoint } else { Replace::Nothing };
    input.derivation.note((options.dequantize, &options.quantize, &options.adapter_name));
    let options = &prepare(&mut input, way, &options.for_store())?;
    let options = &encoding::prepare(&mut input, way, options)?;
    let route = route(&input, way, options)?;
    let (lowered, companions) =
        lower(&input, &route, options).map_err(|error| encoding::with_working_degrees(error, &input, way, options))?;
    let delivery = Delivery::lay_out(&input, &route, lowered, companions, options)?;
    delivery.deliver(&input, &route, replace, options)
}

/// Reads the input as a conversion to Hugging Face would, for a step that comes between reading and writing.
///
/// It returns what the layout makes of the config, if there is a layout.
pub fn bring_to_layout(input: &mut Input, options: &Options) -> Result<Option<Value>> {
    let way = Way::To(IDENTITY);
    let whole = Options { set: Default::default(), format: None, ..options.with_degrees(Grid::WHOLE) };
    let options = &prepare(input, way, &whole)?;
    let route = route(input, way, options)?;
    let (lowered, _) = lower(input, &route, options)?;
    let facts = Facts { config: &route.config, ..Facts::default() };
    let values = route.layout.as_ref().map(|layout| layout.layout_values(facts)).transpose()?;
    let dropped: Vec<String> = route.circuit.dropped().map(|slot| slot.name.clone()).chain(route.left_out).collect();
    let Route { source, mut config, mut warnings, map_files, .. } = route;
    encoding::state(&mut config, lowered.quantization_config.as_ref());
    warnings.extend(lowered.warnings);

    input.restart(lowered.outputs.into_iter().collect());
    (input.checkpoint.config, input.checkpoint.warnings) = (config, warnings);
    let derivation = &mut input.derivation;
    derivation.note((&source, &options.from_set, &options.fill));
    derivation.dropped.extend(dropped);
    derivation.map_files.extend(map_files);
    (derivation.equalities, derivation.encoded, derivation.read_as) =
        (lowered.equalities, lowered.encoded, Some(source));
    Ok(values)
}

/// Readies the input for `way`, and gives the options that hold from then on.
pub fn prepare(input: &mut Input, way: Way, options: &Options) -> Result<Options> {
    match way {
        Way::To(to) if to != IDENTITY && input.derivation.adapter_config.is_some() => {
            Err(err!(Usage, "an adapter is written for PEFT alone, and not for {to}")
                .help("use --to hf, or --lora merge"))
        }
        Way::To(to) if input.derivation.is_restarted => {
            let mut set = if to == IDENTITY { input.derivation.stored_form.clone() } else { Default::default() };
            set.extend(options.set.clone());
            Ok(Options { from: Some(IDENTITY.into()), set, ..options.clone() })
        }
        Way::To(_) => {
            input.remove_wrapper(options)?;
            Ok(options.clone())
        }
        Way::Map(map) => {
            input.protected.extend(map.files());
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
        Way::To(framework) => Route::convert(input, input.saved_with.as_ref(), framework, options),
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
    lowered.equalities.extend(input.derivation.equalities.iter().cloned());
    encoding::finish(input, route, &mut lowered, options)?;
    Ok((lowered, companions))
}
