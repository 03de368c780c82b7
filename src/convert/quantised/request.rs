//! What `--quantize` and `--quantize-like` ask for: how to quantise, which modules, and the config that says so.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use fancy_regex::Regex;
use serde_json::{Value, json};

use super::formats::{PACKED, SCALE_INV};
use super::scheme::{self, Group, Scheme};
use crate::convert::base;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::format::gguf;
use crate::io::{Inputs, Location};
use crate::runtime::node::{Cell, Recipe, WHOLE};
use crate::store::Checkpoint;

pub const NAMES: [&str; 4] = ["fp8", "fp8-ue8m0", "fp8-channel", "int4"];
pub const HEAD: &str = "lm_head";

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Method {
    pub recipe: Recipe,
    pub block: Cell,
    /// Nothing where scales have the weight's dtype.
    pub scales: Option<DType>,
}

pub fn check_name(name: &str) -> Result<()> {
    if NAMES.contains(&name) || gguf::blocks_named(name).is_some() {
        return Ok(());
    }
    let is_llama_cpps = name.to_lowercase().trim_start_matches(['i', 't']).starts_with('q');
    let advice = match name.parse::<DType>() {
        Ok(dtype) if dtype.is_castable() => format!("; that is --dtype {dtype}"),
        _ if is_llama_cpps => "; llama-quantize makes its other types from a file in bf16".into(),
        _ => String::new(),
    };
    Err(err!(Usage, "--quantize has no scheme `{name}`")
        .help(format!("it takes {}, and for GGUF q8_0 and q4_0{advice}", NAMES.join(", "))))
}

/// The `quantization_config` of one of [`NAMES`], with blocks or groups of `size` and these modules left dense.
pub fn config_of(name: &str, size: u64, exempt: &[String]) -> Value {
    // compressed-tensors matches a loaded model's names, and that may have its towers one level deeper than its files.
    let anywhere = |module: &String| {
        let is_exact = module.starts_with("model.") || !module.contains('.');
        if is_exact { module.clone() } else { format!(r"re:(.*\.)?{}$", fancy_regex::escape(module)) }
    };
    let compressed = |format: &str, weights: Value, activations: Value| {
        let group =
            json!({"targets": ["Linear"], "weights": weights, "input_activations": activations, "format": format});
        json!({
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": exempt.iter().map(anywhere).collect::<Vec<_>>(),
        })
    };
    match name {
        "fp8-channel" => compressed(
            "float-quantized",
            json!({"type": "float", "num_bits": 8, "symmetric": true, "strategy": "channel", "dynamic": false}),
            json!({"type": "float", "num_bits": 8, "symmetric": true, "strategy": "token", "dynamic": true}),
        ),
        "int4" => compressed(
            "pack-quantized",
            json!({"type": "int", "num_bits": 4, "symmetric": true, "strategy": "group", "group_size": size, "dynamic": false}),
            Value::Null,
        ),
        _ => json!({
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [size, size],
            "scale_fmt": if name == "fp8" { "float" } else { "ue8m0" },
            "modules_to_not_convert": exempt,
        }),
    }
}

fn needs_data(what: impl std::fmt::Display) -> Error {
    err!(Usage, "mapc cannot quantise with {what}")
        .note("it writes FP8 in blocks or rows and symmetric int4 in groups, which need no sample inputs")
        .help(format!("use --quantize with one of {}, or that scheme's own tool", NAMES.join(", ")))
}

/// Names, as a config lists them.
pub struct Modules {
    names: std::collections::HashSet<String>,
    patterns: Vec<Regex>,
    /// A name also stands for the modules inside it, and for those that end in it.
    is_loose: bool,
}

impl Modules {
    fn new(listed: &Value, is_loose: bool) -> Result<Self> {
        let mut modules = Self { names: Default::default(), patterns: vec![], is_loose };
        for entry in listed.as_array().into_iter().flatten().filter_map(Value::as_str) {
            let is_plain = entry.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
            let pattern = match entry.strip_prefix("re:") {
                Some(pattern) => format!("^(?:{pattern})"),
                None if is_loose && !is_plain => {
                    format!(r"^(?:{}{entry})(?:(?<=\.)|(?=\.|$))", if entry.starts_with('*') { "." } else { "" })
                }
                None => {
                    modules.names.insert(entry.into());
                    continue;
                }
            };
            modules.patterns.push(Regex::new(&pattern).map_err(|error| {
                err!(Usage, "the quantization_config's pattern `{entry}` is faulty: {error}").help("correct it")
            })?);
        }
        Ok(modules)
    }

    pub fn has(&self, module: &str) -> bool {
        // A loaded model may have its towers one level deeper than its files do.
        [module, &format!("model.{module}")].into_iter().any(|name| {
            let starts = name.match_indices('.').flat_map(|(dot, _)| [&name[..dot], &name[..=dot]]);
            let ends = name.char_indices().map(|(at, _)| &name[at..]);
            self.names.contains(name)
                || self.is_loose && starts.chain(ends).any(|part| self.names.contains(part))
                || self.patterns.iter().any(|pattern| pattern.is_match(name).unwrap_or(false))
        })
    }
}

/// A `quantization_config` that mapc can write weights for.
pub struct Request {
    pub stated: Value,
    /// Each with the modules that it is for, unless that is every linear one. Those come last.
    methods: Vec<(Method, Option<Modules>)>,
    /// Nothing, if the config leaves it to the loader.
    pub exempt: Option<Modules>,
    /// If it is a model with weights: whether each of them is quantised, and the dtype of its `weight_scale_inv`.
    pub example: Option<HashMap<String, (bool, Option<DType>)>>,
}

impl Request {
    /// `path` is a config's file, or a model's folder.
    pub fn like(path: &Path, inputs: &Inputs) -> Result<Self> {
        let location = Location::of_input(path)?;
        let model = if location.is_file()? {
            Checkpoint { config: crate::convert::read_config_with(path, inputs)?, ..Checkpoint::default() }
        } else {
            base::open(path, inputs).map_err(|error| match location.commit() {
                Some(_) => error,
                None => error.help("--quantize-like takes a config's file, or a model's folder"),
            })?
        };
        let bare = model.config["quant_method"].is_string().then_some(&model.config);
        let Some(stated) = scheme::stated_in(&model.config).or(bare) else {
            return Err(err!(Usage, "{} has no quantization_config", path.display())
                .help(format!("name a quantised model, or use --quantize with one of {}", NAMES.join(", "))));
        };
        let mut request = Self::new(stated.clone())?;
        let (scheme, mut example) = (Scheme::parse(stated)?, HashMap::new());
        for (name, dtype) in model.weights.dtypes() {
            let quantised = scheme.weight_with_codes(name, dtype);
            let scales = model.weights.tensors.get(&crate::Slot::from(SCALE_INV.of(name).as_str()));
            let name = PACKED.weight_of(name).unwrap_or(name.into());
            example.insert(name, (quantised.is_some(), scales.map(|scales| scales.dtype)));
        }
        request.example = example.values().any(|(is_quantised, _)| *is_quantised).then_some(example);
        Ok(request)
    }

    pub fn new(stated: Value) -> Result<Self> {
        let (methods, exempt) = match Scheme::parse(&stated)? {
            Scheme::Fp8 { block: Some(block) } => (vec![(fp8_method(&stated, block)?, None)], fp8_exempt(&stated)?),
            Scheme::CompressedTensors(_) => {
                (compressed_methods(&stated)?, Some(Modules::new(&stated["ignore"], false)?))
            }
            Scheme::Fp8 { block: None } => return Err(needs_data("fp8 that has no weight_block_size")),
            _ => return Err(needs_data(format!("the quant_method {}", stated["quant_method"]))),
        };
        Ok(Self { stated, methods, exempt, example: None })
    }

    pub fn method_for(&self, module: &str) -> Option<Method> {
        let is_for_it = |(_, targets): &&(Method, Option<Modules>)| targets.as_ref().is_none_or(|own| own.has(module));
        self.methods.iter().find(is_for_it).map(|(method, _)| *method)
    }
}

/// Refuses a field whose value is neither absent nor among `written`.
fn expect(stated: &Value, field: &str, written: &[&str]) -> Result<()> {
    let value = &stated[field];
    let is_other = !value.is_null() && !written.iter().any(|own| value == own);
    Error::all(is_other.then(|| needs_data(format!("{field} {value}"))))
}

fn fp8_method(stated: &Value, block: Cell) -> Result<Method> {
    expect(stated, "activation_scheme", &["dynamic"])?;
    expect(stated, "fmt", &["e4m3", "float8_e4m3fn"])?;
    expect(stated, "expert_dtype", &["fp8"])?;
    expect(stated, "modules_to_convert", &[])?;
    let (recipe, scales) = match stated["scale_fmt"].as_str() {
        None | Some("float") => (Recipe::Multiplied, DType::F32),
        // DeepSeek's configs have `fmt`, and its files keep powers of two in float32.
        Some("ue8m0") => (Recipe::PowerOfTwo, if stated["fmt"].is_null() { DType::F8E8M0 } else { DType::F32 }),
        Some(other) => return Err(needs_data(format!("scale_fmt {other}"))),
    };
    Ok(Method { recipe, block, scales: Some(scales) })
}

fn fp8_exempt(stated: &Value) -> Result<Option<Modules>> {
    if stated["modules_to_not_convert"].is_array() {
        return Modules::new(&stated["modules_to_not_convert"], true).map(Some);
    }
    if !stated["ignored_layers"].is_array() {
        return Ok(None);
    }
    // Loaders spare the head whether or not this list has it.
    let mut modules = Modules::new(&stated["ignored_layers"], true)?;
    modules.names.insert(HEAD.into());
    Ok(Some(modules))
}

fn compressed_methods(whole: &Value) -> Result<Vec<(Method, Option<Modules>)>> {
    if !whole["kv_cache_scheme"].is_null() {
        return Err(needs_data("a kv_cache_scheme"));
    }
    let mut by_target = BTreeMap::new();
    for (name, stated) in whole["config_groups"].as_object().into_iter().flatten() {
        for side in ["input_activations", "output_activations"] {
            if stated[side].is_object() && stated[side]["dynamic"] != true {
                return Err(needs_data(format!("the static {side} of {name}")));
            }
        }
        let weights = &stated["weights"];
        let Group { bits, is_float, is_symmetric, block } = Group::parse(weights)?;
        let is_plain = is_symmetric && weights["actorder"] != "group" && weights["scale_dtype"].is_null();
        let recipe = match (is_float, bits, block) {
            (true, 8, [height, _]) if is_plain && height != WHOLE => Recipe::Divided,
            (false, 4, [1, width]) if is_plain && width.is_multiple_of(8) => Recipe::DividedInt4,
            _ => return Err(needs_data(format!("the weights of {name}: {weights}"))),
        };
        let formats = if is_float { &["float-quantized", "naive-quantized"][..] } else { &["pack-quantized"] };
        expect(if stated["format"].is_null() { whole } else { stated }, "format", formats)?;
        // No tensor tells the class of its module, and only linear ones are told apart by the layouts.
        let targets = || stated["targets"].as_array().into_iter().flatten().filter_map(Value::as_str);
        if let Some(class) = targets().find(|target| target.starts_with(char::is_uppercase) && *target != "Linear") {
            return Err(needs_data(format!("the target {class}")));
        }
        for target in targets() {
            by_target.insert(
                (target == "Linear", target.starts_with("re:"), target),
                Method { recipe, block, scales: None },
            );
        }
    }
    // Of the targets that match a module, compressed-tensors takes a name, then the first pattern as text, then a class.
    let mut methods = Vec::new();
    for alike in Vec::from_iter(by_target).chunk_by(|(a, ours), (b, theirs)| a.0 == b.0 && ours == theirs) {
        let ((is_class, ..), method) = alike[0];
        let targets: Value = alike.iter().map(|((.., target), _)| *target).collect();
        methods.push((method, (!is_class).then(|| Modules::new(&targets, false)).transpose()?));
    }
    Ok(methods)
}
