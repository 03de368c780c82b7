//! Where in a conversion weights are dequantised or quantised, and when their codes are moved as they are.

use serde_json::Value;

use super::casting::Wanted;
use super::pipeline::{self, Way};
use super::quantised::{self, ADVICE};
use super::{Input, Lowered, Map, Options, Route, encoded, gguf, identify};
use crate::compile::{Hand, IDENTITY, Program};
use crate::error::{Code, Diagnostic, Error, Result};
use crate::mesh::Grid;
use crate::text;

/// Words by which a map shows that it has rules of its own for codes and scales.
const QUANTISERS_WORDS: [&str; 7] = ["scale", "qweight", "_packed", "_blocks", "absmax", "zero_point", "qzeros"];
/// How many lower degrees are tried for a refusal's advice.
const DEGREES_TRIED: usize = 16;

/// Makes the input dense for good.
pub fn dequantise(input: &mut Input, options: &Options) -> Result<()> {
    let Some(decoded) = quantised::decode(&mut input.checkpoint, &Wanted::new(options)?)? else {
        let warning = format!("{} is not quantised, so --dequantize changes nothing", input.location);
        input.checkpoint.warnings.push(Diagnostic::warning(warning));
        return Ok(());
    };
    let (derivation, tensors) = (&mut input.derivation, &mut input.checkpoint.weights.tensors);
    let unattached = tensors.extract_if(.., |slot, _| quantised::is_activation_scale(&slot.name));
    derivation.dropped.extend(decoded.activation_scales.into_iter().chain(unattached).map(|(slot, _)| slot.name));
    derivation.equalities.extend(decoded.equalities);
    derivation.dequantised = decoded.weights.len();
    Ok(())
}

/// Readies the input for quantising, or for its codes to be moved. It gives the options that hold from then on.
pub fn prepare(input: &mut Input, way: Way, options: &Options) -> Result<Options> {
    let how = encoded::quantisation(&input.checkpoint);
    if !options.quantises() {
        if how.is_some() {
            decode_to_move(input, way, options)?;
        }
        return Ok(options.clone());
    }
    let packed = input.checkpoint.packings.values().map(|(kind, _)| kind).min();
    if let Some(kind) = packed.filter(|_| !options.dequantize) {
        return Err(err!(Usage, "the input is quantised already ({kind}), and quantising it again would lose more")
            .help("start from the original weights, or add --dequantize"));
    }
    if let Some(how) = how {
        return Err(err!(Usage, "the input is quantised already ({how}), and quantising it again would lose more")
            .help("without that option, its codes are moved as they are; to quantise again, add --dequantize"));
    }
    if input.derivation.merged > 0 {
        let warning = err!(Usage, "quantising can round away much of what the adapter has added");
        input.checkpoint.warnings.push(warning.help("compare the result with the dense merge").into_warning());
    }
    // Weights are quantised under their layout's names, so on the way to others that comes first.
    let options = match way {
        _ if gguf::blocks(options).is_some() => return Ok(options.clone()),
        Way::To(to) if to == IDENTITY || to.starts_with("hf.") => return Ok(options.clone()),
        Way::To(_) => {
            pipeline::bring_to_layout(input, options)?;
            options.after_reading()
        }
        Way::Map(map) | Way::Plan(super::Plan { map, .. }) => {
            let program = map.program()?;
            if options.reverse == (program.anchor == Hand::Left) {
                return Ok(options.clone());
            }
            quantise_input(input, &program, options)?;
            options.clone()
        }
    };
    let decoded = quantised::decode(&mut input.checkpoint, &Wanted::default())?;
    move_codes(input, decoded);
    Ok(Options { quantize: None, quantize_like: None, ..options })
}

fn quantise_input(input: &mut Input, program: &Program, options: &Options) -> Result<()> {
    let (checkpoint, wanted) = (&mut input.checkpoint, Wanted::new(options)?);
    let mut tensors: Vec<_> = std::mem::take(&mut checkpoint.weights.tensors).into_iter().collect();
    for (slot, tensor) in &mut tensors {
        *tensor = tensor.clone().cast_weight(wanted.of(&slot.name).unwrap_or(tensor.dtype), &slot.name);
    }
    let layout = program.layout_name().map(|_| program);
    let encoded = quantised::encode(&mut tensors, layout, &checkpoint.config, &input.files, options)?;
    checkpoint.weights.tensors = tensors.into_iter().collect();
    state(&mut checkpoint.config, Some(&encoded.stated));
    input.derivation.encoded = Some(encoded);
    Ok(())
}

/// Makes `stated` a config's `quantization_config`.
pub fn state(config: &mut Value, stated: Option<&Value>) {
    quantised::remove_from(config);
    if let Some(stated) = stated {
        config[quantised::FIELD] = stated.clone();
    }
}

pub fn has_rules_for_codes(map: &Map) -> bool {
    let own = map.library.modules().iter().filter(|module| !crate::compile::is_built_in(&module.source.name));
    let mut lines = own.flat_map(|module| module.source.text.lines()).filter_map(|line| line.split('#').next());
    lines.any(|line| QUANTISERS_WORDS.iter().any(|word| line.contains(word)))
}

/// Shows the map dense weights, unless the tensors are to keep their names or the map is for them as they are.
fn decode_to_move(input: &mut Input, way: Way, options: &Options) -> Result<()> {
    let stored = input.checkpoint.clone();
    let decoded = quantised::decode(&mut input.checkpoint, &Wanted::default());
    let (may_stay, should_stay) = match way {
        Way::To(to) => {
            // Only the dense weights show whether the names and the order of rows may be another framework's.
            let is_anothers = decoded.is_ok() && identify::may_be_another_frameworks(input, options)?;
            let is_plain = stored.store.traits().is_plain && stored.mesh == Grid::WHOLE && stored.args.is_null();
            (to == IDENTITY && !is_anothers, is_plain)
        }
        Way::Map(map) | Way::Plan(super::Plan { map, .. }) => (true, has_rules_for_codes(map)),
    };
    // A scheme that mapc does not know is still copied, wherever that can be done under the stored names.
    if may_stay && (should_stay || decoded.is_err() || pipeline::route(input, way, options).is_err()) {
        let dense = std::mem::replace(&mut input.checkpoint, stored);
        if pipeline::route(input, way, options).is_ok() {
            let is_for_codes = should_stay && !matches!(way, Way::To(_));
            input.checkpoint.warnings.extend(decoded.err().filter(|_| !is_for_codes).map(Error::into_warning));
            return Ok(());
        }
        input.checkpoint = dense;
    }
    if options.optimizer {
        return Err(err!(Usage, "quantised weights have no optimizer state").help("leave out --optimizer"));
    }
    move_codes(input, decoded?);
    Ok(())
}

fn move_codes(input: &mut Input, decoded: Option<quantised::Decoded>) {
    // Some quantisers leave the config as it was.
    let stated = decoded.as_ref().map(|decoded| decoded.stated.clone().unwrap_or(serde_json::json!({})));
    input.checkpoint.moved_codes = stated.unwrap_or_default();
    input.derivation.moving = decoded;
}

/// Turns the route's dense outputs into codes and scales, if they are to be quantised or were.
pub fn finish(input: &Input, route: &Route, lowered: &mut Lowered, options: &Options) -> Result<()> {
    let is_gguf = route.store.traits().is_one_file;
    if let Some(blocks) = gguf::blocks(options) {
        if !is_gguf {
            return Err(err!(Usage, "{blocks:?} is a type of GGUF, and the output is not that")
                .help("use --to gguf, or another scheme"));
        }
        lowered.encoded = Some(gguf::pack(lowered, route, blocks, options)?);
    } else if is_gguf && (options.quantises() || input.derivation.moving.is_some()) {
        return Err(err!(Usage, "GGUF has no place for the codes and scales of another scheme")
            .help("--quantize takes q8_0 or q4_0 here, and a quantised input needs --dequantize"));
    } else if options.quantises() {
        let encoded =
            quantised::encode(&mut lowered.outputs, route.layout.as_ref(), &route.config, &input.files, options)?;
        lowered.quantization_config = Some(encoded.stated.clone());
        lowered.encoded = Some(encoded);
    } else if let Some(decoded) = &input.derivation.moving {
        lowered.outputs = quantised::follow(std::mem::take(&mut lowered.outputs), decoded, &mut lowered.equalities)?;
        lowered.equalities.extend(decoded.equalities.iter().cloned());
        lowered.quantization_config = decoded.stated.clone();
        let framework = super::reading::framework(&route.target);
        if route.layout.is_some() && framework != IDENTITY && !route.expects_codes {
            let warning = err!(Usage, "the output has codes and scales, which {framework}'s own loader may not read");
            lowered.warnings.push(warning.help(format!("to train on it, {ADVICE}")).into_warning());
        }
    }
    Ok(())
}

/// Adds the lower degrees at which blocks stay whole to a refusal that they do not.
pub fn with_working_degrees(error: Error, input: &Input, way: Way, options: &Options) -> Error {
    let (Code::SplitBlock, Ok(asked)) = (error.code(), options.degrees()) else { return error };
    let works = |options: Options| {
        let Ok(route) = pipeline::route(input, way, &options) else { return false };
        Lowered::new(&route, &options).and_then(|mut lowered| finish(input, &route, &mut lowered, &options)).is_ok()
    };
    let mut advice = Vec::new();
    let axes = [("tp".to_owned(), asked.tp)].into_iter().chain(asked.further_axes());
    for (axis, degree) in axes.filter(|(_, degree)| *degree > 1) {
        let at = |degree: u32| {
            let mut options = options.clone();
            *options.axes.get_mut(&axis).unwrap_or(&mut options.mesh.tp) = degree;
            options
        };
        let lower = (1..degree).filter(|lower| degree.is_multiple_of(*lower) || *lower <= 8).take(DEGREES_TRIED);
        let working: Vec<u32> = lower.filter(|degree| works(at(*degree))).collect();
        if !working.is_empty() {
            advice.push(format!("below {degree}, --{axis} can be {}", text::list(working, DEGREES_TRIED)));
        }
    }
    advice.push(if advice.is_empty() { ADVICE.into() } else { format!("or {ADVICE}") });
    error.help(advice.join("; "))
}
