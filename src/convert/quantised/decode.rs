//! Shows a quantised checkpoint as the dense one that it stands for. Nothing is computed until a tensor is read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::Value;

use super::reader::{ACTIVATION_SCALES, Reader};
use super::scheme::{self, Scheme};
use super::weight::Weight;
use crate::convert::casting::Wanted;
use crate::convert::{Equality, encoded};
use crate::dtype::DType;
use crate::error::{Diagnostic, Error, Result};
use crate::format::Stored;
use crate::mesh::Slot;
use crate::plan::usual_dtype;
use crate::runtime::node::Node;
use crate::store::Checkpoint;
use crate::{text, threads};

/// What a checkpoint's dense tensors were decoded from.
pub struct Decoded {
    /// The `quantization_config`, unless a file of its own has it.
    pub stated: Option<Value>,
    pub weights: Vec<Weight>,
    /// By the address of its node: each matrix's weight, and its index there.
    matrices: HashMap<usize, (usize, u64)>,
    /// The scales of activations that are stored with those weights.
    pub activation_scales: Vec<(Slot, Stored)>,
    /// The copies of stored tensors, whose names the checkpoint no longer has.
    pub equalities: Vec<Equality>,
}

impl Decoded {
    pub fn matrix_of(&self, node: &Arc<Node>) -> Option<(&Weight, u64)> {
        self.matrices.get(&Arc::as_ptr(node).addr()).map(|&(weight, index)| (&self.weights[weight], index))
    }
}

pub fn is_activation_scale(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|leaf| ACTIVATION_SCALES.contains(&leaf))
}

/// Takes the `quantization_config` from weights that have nothing of its scheme, as when a release's config is given
/// for a run. Schemes that mapc does not know may quantise dense weights as they load them, and keep theirs.
pub fn forget_idle_scheme(checkpoint: &mut Checkpoint) {
    let Some(Ok(scheme)) = scheme::stated_in(&checkpoint.config).map(Scheme::parse) else { return };
    let is_of_scheme = |(name, dtype): (&str, DType)| {
        scheme.weight_with_codes(name, dtype).is_some()
            || encoded::is_codes(name, dtype)
            || encoded::has_scales_name(name)
            || is_activation_scale(name)
    };
    let is_for_activations = scheme == Scheme::CompressedTensors(vec![]);
    if !is_for_activations && !checkpoint.weights.tensors.is_empty() && !checkpoint.weights.dtypes().any(is_of_scheme) {
        scheme::remove_from(&mut checkpoint.config);
        checkpoint
            .warnings
            .push(Diagnostic::warning("the weights are dense, so their config's quantization_config does not apply"));
    }
}

/// The dtype that a dense model has unless another is asked for.
fn own_dtype(checkpoint: &Checkpoint) -> DType {
    let configs = [&checkpoint.config, &checkpoint.config["text_config"]];
    let stated = configs.iter().flat_map(|config| [&config["dtype"], &config["torch_dtype"]]);
    let stated = stated.filter_map(|name| name.as_str()?.parse().ok()).find(|dtype: &DType| dtype.is_castable());
    let scales = encoded::scales(checkpoint.weights.dtypes(), &checkpoint.config);
    let others = checkpoint.weights.tensors.iter().filter(|(slot, _)| !scales.contains(slot.name.as_str()));
    stated.or_else(|| usual_dtype(others.map(|(_, tensor)| tensor))).unwrap_or(DType::BF16)
}

/// Puts dense weights in place of the codes and scales, if there are any. After an error, nothing has changed.
pub fn decode(checkpoint: &mut Checkpoint, wanted: &Wanted) -> Result<Option<Decoded>> {
    let Some(stated) = scheme::stated_for(checkpoint)? else {
        let Some(how) = encoded::quantisation(checkpoint) else { return Ok(None) };
        return Err(err!(Usage, "the checkpoint is quantised ({how}), and no quantization_config says how")
            .help("pass the config of the quantised model with --config"));
    };
    let (scheme, tensors) = (Scheme::parse(&stated)?, &checkpoint.weights.tensors);
    let mut with_codes = Vec::new();
    for (slot, tensor) in tensors {
        let name = scheme.weight_with_codes(&slot.name, tensor.dtype);
        with_codes.extend(name.map(|name| (slot, Slot::new(name, slot.rank))));
    }
    let usual = own_dtype(checkpoint);
    // Some formats keep a weight's shape in a small tensor, which has to be read.
    let weights = threads::map(&with_codes, |(_, slot)| {
        let dtype = wanted.of(&slot.name).unwrap_or(usual);
        scheme.read(Reader::new(tensors, slot, if dtype == DType::F64 { DType::F32 } else { dtype }))
    })?;

    let (mut taken, mut dense) = (HashSet::new(), HashMap::new());
    for ((codes, slot), weight) in with_codes.iter().zip(&weights) {
        taken.extend(weight.stored.iter().map(|(naming, _)| Slot::new(naming.of(&slot.name), slot.rank)));
        dense.insert(*codes, (slot.clone(), weight.dense.clone()));
    }
    let (mut decoded, mut activation_scales) = (IndexMap::new(), Vec::new());
    for (slot, tensor) in tensors {
        let entry = dense.remove(slot).or_else(|| (!taken.contains(slot)).then(|| (slot.clone(), tensor.clone())));
        match entry {
            Some((slot, _)) if decoded.contains_key(&slot) => {
                return Err(err!(Checkpoint, "{} is stored both dense and quantised", slot.name)
                    .help("the files may be from different saves"));
            }
            Some((slot, tensor)) => drop(decoded.insert(slot, tensor)),
            None if is_activation_scale(&slot.name) => activation_scales.push((slot.clone(), tensor.clone())),
            None => {}
        }
    }
    check_rest(&decoded, &with_codes.iter().map(|(_, slot)| slot.name.as_str()).collect())?;

    let names: HashSet<&str> = taken.iter().map(|slot| slot.name.as_str()).collect();
    let equalities = Equality::of_replicas(&checkpoint.weights, |name| names.contains(name)).collect();
    checkpoint.weights.replicas.retain(|replica| !names.contains(replica.name.as_str()));
    checkpoint.weights.tensors = decoded;
    let stated = scheme::stated_in(&checkpoint.config).cloned();
    scheme::remove_from(&mut checkpoint.config);
    let mut matrices = HashMap::new();
    for (index, weight) in weights.iter().enumerate() {
        matrices.extend(weight.nodes.iter().zip(0..).map(|(node, own)| (Arc::as_ptr(node).addr(), (index, own))));
    }
    Ok(Some(Decoded { stated, weights, matrices, activation_scales, equalities }))
}

/// Refuses codes and scales that no weight has accounted for, since a dense model would be wrong without them.
fn check_rest(tensors: &IndexMap<Slot, Stored>, decoded: &HashSet<&str>) -> Result<()> {
    const ENDS: [&str; 8] = [
        ".qzeros",
        "act.scales",
        "gelu_impl.scales",
        ".g_idx",
        "pre_quant_scale",
        "weight_shape",
        "_proj_scales",
        "bitsandbytes__nf4",
    ];
    let is_stray = |(slot, tensor): &(&Slot, &Stored)| {
        let name = slot.name.as_str();
        let is_scale = encoded::has_scales_name(name) || ENDS.iter().any(|end| name.ends_with(end));
        !decoded.contains(name) && !is_activation_scale(name) && (is_scale || encoded::is_codes(name, tensor.dtype))
    };
    let stray: Vec<&str> = tensors.iter().filter(is_stray).map(|(slot, _)| slot.name.as_str()).collect();
    let error =
        err!(Checkpoint, "the quantization_config does not account for {}", text::list_folded(stray.clone(), 4))
            .note("these are codes without their scales, scales without their codes, or of another scheme")
            .help("if the files are whole, dequantise the model with the library that wrote it");
    Error::all((!stray.is_empty()).then_some(error))
}
