//! Quantises a model's weights, under the names of its layout.

use std::sync::Arc;

use globset::GlobSet;
use serde_json::Value;

use super::follow::shape_tensor;
use super::formats::{OWN, PACKED, SCALE, SCALE_INV, SHAPE};
use super::request::{self, HEAD, Method, Request};
use crate::compile::{self, Facts, Library, Program};
use crate::convert::Options;
use crate::convert::options::glob_set;
use crate::dtype::DType;
use crate::error::{Diagnostic, Error, Result};
use crate::format::Stored;
use crate::io::Inputs;
use crate::mesh::Slot;
use crate::runtime::node::{Node, Recipe, WHOLE};
use crate::tensor::Tensor;
use crate::text;

/// The sizes of blocks and groups that `--quantize` chooses from. Engines' kernels are made for the first.
const SIZES: [u64; 4] = [128, 64, 32, 16];

pub struct Encoded {
    /// The output's `quantization_config`.
    pub stated: Value,
    /// One for each matrix. They know their errors once they have been computed.
    pub nodes: Vec<Arc<Node>>,
    pub weights: usize,
    pub warnings: Vec<Diagnostic>,
}

/// What a layout says of its modules.
struct Kinds {
    /// Embeddings, routers and the like, for which no loader has a quantised form.
    not_linear: GlobSet,
    /// Linear ones that stay dense unless a config says otherwise.
    dense: GlobSet,
}

impl Kinds {
    fn of(layout: Option<&Program>, config: &Value) -> Result<Self> {
        let (usual, facts) =
            (Program::native(Library::built_in()?, compile::IDENTITY)?, Facts { config, ..Facts::default() });
        let globs = |name: &str| {
            let own = layout.map(|layout| layout.value_of(name, facts)).transpose()?.flatten();
            let listed =
                serde_json::from_value::<Vec<String>>(own.or(usual.value_of(name, facts)?).unwrap_or_default());
            glob_set(&listed.map_err(|_| err!(Map, "`{name}` must be a list of globs"))?)
        };
        let [not_linear, dense] = compile::SPARED_MODULES.map(globs);
        Ok(Self { not_linear: not_linear?, dense: dense? })
    }
}

/// The module that a matrix of floats is the weight of.
fn module_of((slot, tensor): &(Slot, Stored)) -> Option<&str> {
    let is_matrix = tensor.shape().len() == 2 && tensor.dtype.is_castable() && tensor.bytes() > 0;
    slot.name.strip_suffix(".weight").filter(|_| is_matrix)
}

/// The module that has all of its experts in this tensor.
fn experts_of((slot, tensor): &(Slot, Stored)) -> Option<&str> {
    let module = slot.name.rsplit_once('.')?.0;
    (tensor.shape().len() == 3 && module.ends_with("experts")).then_some(module)
}

/// Puts codes and scales in place of the weights that `options` ask to quantise.
pub fn encode(
    tensors: &mut Vec<(Slot, Stored)>,
    layout: Option<&Program>,
    config: &Value,
    inputs: &Inputs,
    options: &Options,
) -> Result<Encoded> {
    let (kinds, mut warnings) = (Kinds::of(layout, config)?, Vec::new());
    let mut request = match (&options.quantize_like, &options.quantize) {
        (Some(path), _) => Request::like(path, inputs)?,
        (None, Some(name)) if layout.is_some() => named(name, tensors, &kinds, &mut warnings)?,
        _ => {
            return Err(err!(
                Usage,
                "no layout is known for this model, so mapc cannot tell which weights to quantise"
            )
            .help("name a quantised model of its kind, or such a config, with --quantize-like"));
        }
    };
    if request.exempt.is_none() && request.example.is_none() {
        // Without a list, a loader spares the head alone.
        let exempt = exempt_modules(tensors, &kinds);
        if exempt.iter().any(|module| !kinds.not_linear.is_match(module) && !module.ends_with("head")) {
            request.stated["modules_to_not_convert"] = exempt.into();
        }
    }
    if request.example.is_none() && layout.is_none() {
        let warning = "no layout is known for this model, so its embeddings and routers are told by their names alone";
        warnings.push(err!(Usage, "{warning}").help("a folder with quantised weights tells exactly").into_warning());
    }

    check_tied_head(tensors, config, &request)?;

    let (mut nodes, mut weights, mut partial, mut dense_experts) = (Vec::new(), 0, Vec::new(), Vec::new());
    for entry in std::mem::take(tensors) {
        let Some(method) = method_for(&entry, &request, &kinds) else {
            let is_shown = request.example.as_ref().is_some_and(|example| example.contains_key(&entry.0.name));
            dense_experts.extend(experts_of(&entry).filter(|_| !is_shown).map(String::from));
            tensors.push(entry);
            continue;
        };
        let (slot, tensor) = entry;
        let size = &tensor.shape()[tensor.shape().len() - 2..];
        if (0..2).any(|axis| method.block[axis] != WHOLE && !size[axis].is_multiple_of(method.block[axis])) {
            if method.recipe == Recipe::DividedInt4 {
                return Err(err!(Usage, "the {} columns of {} are not whole groups of {}", size[1], slot.name, method.block[1])
                    .help("use --quantize fp8-channel, or --quantize-like with a config that exempts it or has smaller groups"));
            }
            partial.push(slot.name.clone());
        }
        tensors.extend(members(&slot, tensor, method, &mut nodes)?);
        weights += 1;
    }
    if weights == 0 {
        return Err(err!(Usage, "the model has no weight to quantise")
            .note("only the matrices of linear modules are, where the quantization_config does not exempt them")
            .help("convert it without quantising"));
    }
    check_dense_experts(&dense_experts, &request, &mut warnings)?;
    if !partial.is_empty() && request.stated["quant_method"] == "fp8" {
        let names = text::list_folded(partial.iter().map(String::as_str), 3);
        let warning = err!(Usage, "the last blocks of {names} are partial, as in DeepSeek's own files")
            .help("transformers 5.27 misreads those when it dequantises; for it, use --quantize fp8-channel");
        warnings.push(warning.into_warning());
    }
    Ok(Encoded { stated: request.stated, nodes, weights, warnings })
}

fn exempt_modules(tensors: &[(Slot, Stored)], kinds: &Kinds) -> Vec<String> {
    let is_dense = |module: &&str| kinds.not_linear.is_match(module) || kinds.dense.is_match(module);
    let modules = tensors.iter().filter_map(|entry| module_of(entry).filter(is_dense).or(experts_of(entry)));
    // A tied head has no tensor, and is a linear module all the same.
    let exempt: indexmap::IndexSet<&str> = modules.chain([HEAD]).collect();
    exempt.into_iter().map(String::from).collect()
}

fn named(name: &str, tensors: &[(Slot, Stored)], kinds: &Kinds, warnings: &mut Vec<Diagnostic>) -> Result<Request> {
    let exempt = exempt_modules(tensors, kinds);
    let is_quantised = |module: &str| !kinds.not_linear.is_match(module) && !kinds.dense.is_match(module);
    let quantised = || tensors.iter().filter(|entry| module_of(entry).is_some_and(is_quantised));
    // Engines quantise a layer's inputs in the same groups, so those must be whole.
    let divides_all = |size: &u64| quantised().all(|(_, tensor)| tensor.shape()[1].is_multiple_of(*size));
    let size = SIZES.into_iter().find(divides_all).unwrap_or(SIZES[0]);
    if size != SIZES[0] && name != "fp8-channel" {
        let warning =
            err!(Usage, "the weights are quantised in blocks of {size}, since 128 does not divide their widths");
        warnings.push(warning.help("some engines' kernels take only 128; fp8-channel suits any width").into_warning());
    }
    Request::new(request::config_of(name, size, &exempt))
}

fn method_for(entry: &(Slot, Stored), request: &Request, kinds: &Kinds) -> Option<Method> {
    let (name, tensor) = (&entry.0.name, &entry.1);
    if let Some(&(is_quantised, scales)) = request.example.as_ref().and_then(|example| example.get(name)) {
        let can_be = is_quantised && tensor.shape().len() > 1 && tensor.dtype.is_castable() && tensor.bytes() > 0;
        let mut method = request.method_for(name.strip_suffix(".weight").unwrap_or(name)).filter(|_| can_be)?;
        if method.recipe == Recipe::PowerOfTwo && matches!(scales, Some(DType::F32 | DType::F8E8M0)) {
            method.scales = scales;
        }
        return Some(method);
    }
    let module = module_of(entry).filter(|module| !kinds.not_linear.is_match(module))?;
    let is_exempt = request.exempt.as_ref().map_or(kinds.dense.is_match(module), |exempt| exempt.has(module));
    request.method_for(module).filter(|_| !is_exempt)
}

/// A loader would look for the codes of a head that has no tensor of its own.
fn check_tied_head(tensors: &[(Slot, Stored)], config: &Value, request: &Request) -> Result<()> {
    let is_tied = config["tie_word_embeddings"] == true
        && !tensors.iter().any(|entry| module_of(entry).is_some_and(|module| module.ends_with(HEAD)));
    let is_spared = request.exempt.as_ref().is_none_or(|exempt| exempt.has(HEAD));
    if is_tied && !is_spared && request.method_for(HEAD).is_some() {
        return Err(err!(Usage, "the quantization_config does not exempt {HEAD}, which is tied to the embedding")
            .help("give --quantize-like a copy of that config which lists it"));
    }
    Ok(())
}

/// Whether fused experts are stored by inputs or by outputs depends on the model, so only an example can show how.
fn check_dense_experts(modules: &[String], request: &Request, warnings: &mut Vec<Diagnostic>) -> Result<()> {
    let Some(first) = modules.first() else { return Ok(()) };
    if let Some(example) = &request.example {
        let is_quantised = example.iter().any(|(name, (is_quantised, _))| *is_quantised && name.contains(".experts."));
        let error =
            err!(Usage, "{first} has all experts in one tensor, and the quantised model has them in another form")
                .help("write that form; `mapc list --json` shows the choices, such as --set expert_weights=separate");
        return Error::all(is_quantised.then_some(error));
    }
    let error = err!(Usage, "{first} has all experts in one tensor, which stays dense")
        .help("--quantize-like with the folder of a quantised model quantises what that has quantised");
    if request.exempt.as_ref().is_some_and(|exempt| !exempt.has(first)) {
        return Err(error.note("the quantization_config does not exempt it"));
    }
    warnings.push(error.into_warning());
    Ok(())
}

/// The stored tensors of one weight, whose nodes are added to `all`.
fn members(slot: &Slot, tensor: Stored, method: Method, all: &mut Vec<Arc<Node>>) -> Result<Vec<(Slot, Stored)>> {
    let tensor = if tensor.dtype == DType::F64 { tensor.cast(DType::F32) } else { tensor };
    let (leading, size) = tensor.shape().split_at(tensor.shape().len() - 2);
    let (name, scales, mut nodes) = (slot.name.as_str().into(), method.scales.unwrap_or(tensor.dtype), Vec::new());
    for index in 0..leading.iter().product() {
        nodes.push(Node::encoding(&name, tensor.matrix(index)?, method.recipe, method.block, scales));
    }
    let namings = match method.recipe {
        Recipe::Multiplied | Recipe::PowerOfTwo => [OWN, SCALE_INV],
        Recipe::Divided => [OWN, SCALE],
        Recipe::DividedInt4 => [PACKED, SCALE],
    };
    let mut stored = Vec::new();
    for (result, naming) in namings.into_iter().enumerate() {
        let matrices: Vec<Stored> = nodes.iter().map(|node| node.result(result)).collect();
        let shape = [leading, matrices[0].shape()].concat();
        stored.push((naming, Tensor::stack(matrices, &shape)?));
    }
    if method.recipe == Recipe::DividedInt4 {
        stored.push((SHAPE, shape_tensor(size)));
    }
    all.extend(nodes);
    Ok(stored.into_iter().map(|(naming, tensor)| (Slot::new(naming.of(&slot.name), slot.rank), tensor)).collect())
}
