//! Reads the calls with which torch would rebuild a tensor.

use super::TorchFile;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::format::pickle::Ref;
use crate::format::{Entry, Stored};
use crate::limits;
use crate::runtime::{self, Source};
use crate::tensor::{Step, Tensor};

/// NumPy's arrays are not read, but count, so that none is lost without a word.
pub fn is_tensor(value: Ref) -> bool {
    let maker = value.class_name();
    value.class().starts_with("torch.") && (maker.starts_with("_rebuild_") || maker == "Parameter") || is_array(value)
}

pub fn is_array(value: Ref) -> bool {
    value.class().starts_with("numpy.") && ["_reconstruct", "_frombuffer"].contains(&value.class_name())
}

pub fn dtype(global: Ref) -> Option<DType> {
    DType::from_torch(global.global()?.strip_prefix("torch.")?)
}

/// An untyped storage counts bytes.
pub fn storage_dtype(class: Ref) -> Option<DType> {
    match class.global()?.rsplit('.').next()? {
        "UntypedStorage" => Some(DType::U8),
        name => DType::from_storage_class(name),
    }
}

pub fn faulty(dtype: DType, shape: Vec<u64>, fault: Error) -> Entry {
    Entry::Faulty { dtype, shape, fault }
}

impl TorchFile<'_> {
    /// The tensor that `value` describes.
    pub fn entry(&self, value: Ref) -> Result<Entry> {
        self.call(value.class_name(), value.arguments(), 0)
    }

    /// The same, for one that has to be whole and sound.
    pub fn tensor(&self, value: Ref, what: &str) -> Result<Stored> {
        if !is_tensor(value) {
            return Err(self.damaged(format!("{what} is missing from it")));
        }
        self.entry(value)?.whole().map_err(|error| error.about(&format!("{what} in {}", self.name())))
    }

    /// A counter, which may be a number or a tensor of one.
    pub fn counter(&self, value: Ref) -> Result<Option<u64>> {
        if !is_tensor(value) {
            return Ok(value.count());
        }
        let tensor = self.tensor(value, "a step count")?;
        Ok(if tensor.view.elements() == 1 {
            runtime::read_numbers(&tensor)?.first().map(|&count| count as u64)
        } else {
            None
        })
    }

    pub(super) fn call(&self, function: &str, arguments: Ref, depth: usize) -> Result<Entry> {
        match function {
            _ if depth > 8 => Err(self.damaged("a tensor is made of itself")),
            "_rebuild_tensor" | "_rebuild_tensor_v2" => self.strided(arguments, None, arguments.at(6)),
            "_rebuild_tensor_v3" => self.strided(arguments, Some(arguments.at(6)), arguments.at(7)),
            "_rebuild_parameter"
            | "_rebuild_parameter_with_state"
            | "Parameter"
            | "_rebuild_device_tensor_from_cpu_tensor" => {
                let inner = self.call(arguments.at(0).class_name(), arguments.at(0).arguments(), depth + 1)?;
                Ok(with_attributes(inner, arguments.at(3)))
            }
            "_rebuild_from_type" | "_rebuild_from_type_v2" => {
                let [function, class] = [0, 1]
                    .map(|at| arguments.at(at).global().and_then(|name| name.rsplit('.').next()).unwrap_or_default());
                match class {
                    "DTensor" => self.dtensor(arguments.at(2), arguments.at(3), depth),
                    "ShardedTensor" => self.sharded_tensor(arguments.at(3), depth),
                    _ => Ok(with_attributes(self.call(function, arguments.at(2), depth + 1)?, arguments.at(3))),
                }
            }
            "_rebuild_meta_tensor_no_storage" => {
                let fault = err!(Checkpoint, "was on the meta device, and has no values")
                    .help("load or initialise the model before saving it");
                Ok(faulty(dtype(arguments.at(0)).unwrap_or(DType::F32), self.shape(arguments.at(1))?, fault))
            }
            _ => {
                let kind = arguments.at(0).global().unwrap_or(function);
                let fault = err!(Checkpoint, "is a kind of tensor that mapc does not read ({kind})");
                Ok(faulty(
                    DType::U8,
                    vec![],
                    fault.help("save it as a plain dense tensor, or leave it out with --drop"),
                ))
            }
        }
    }

    pub(super) fn shape(&self, value: Ref) -> Result<Vec<u64>> {
        let shape = value.counts().ok_or_else(|| self.damaged("a tensor's shape is not a list of sizes"))?;
        limits::elements(&shape).map_err(|error| error.context(self.name()))?;
        Ok(shape)
    }

    fn strided(&self, arguments: Ref, stated: Option<Ref>, flags: Ref) -> Result<Entry> {
        let (id, shape) = (arguments.at(0).persistent_id(), self.shape(arguments.at(2))?);
        let strides = arguments.at(3).counts().filter(|strides| strides.len() == shape.len());
        let (Some(key), Some(offset), Some(mut strides)) = (id.at(2).key(), arguments.at(1).count(), strides) else {
            return Err(self.damaged("a tensor lacks its storage, offset or strides"));
        };
        let Some(dtype) = stated.map_or_else(|| storage_dtype(id.at(1)), dtype) else {
            let name = stated.unwrap_or(id.at(1)).global().unwrap_or("?");
            return Ok(faulty(
                DType::U8,
                shape,
                err!(Checkpoint, "has a dtype that mapc does not know ({name})").help("leave it out with --drop"),
            ));
        };
        // Before 0.4, a storage could itself be a view of another.
        let offset = offset.saturating_add(id.at(5).at(1).count().unwrap_or(0));
        let storage = self.storage(&key)?;
        strides.iter_mut().zip(&shape).filter(|(_, size)| **size < 2).for_each(|(stride, _)| *stride = 0);
        let last = shape
            .iter()
            .zip(&strides)
            .fold(offset, |last, (size, stride)| last.saturating_add(size.saturating_sub(1).saturating_mul(*stride)));
        let needed = if shape.contains(&0) { 0 } else { last.saturating_add(1).saturating_mul(dtype.size()) };
        if needed > storage.size() {
            let fault = match storage.size() {
                0 => err!(Checkpoint, "has a shape but no values: its storage had been freed when it was saved")
                    .note("this happens when the module inside ColossalAI's Gemini, or inside FSDP, is saved directly")
                    .help(
                        "save again with booster.save_model, or with the wrapper's state_dict() called on every rank",
                    ),
                _ => err!(Checkpoint, "reaches beyond its storage")
                    .help("the file is damaged, or the storage was resized; save again"),
            };
            return Ok(faulty(dtype, shape, fault));
        }
        let tensor =
            Tensor::strided(Source::Stored(storage, 0), dtype, if needed == 0 { 0 } else { offset }, &shape, &strides);
        Ok(match (flags.get("neg").is_true(), flags.get("conj").is_true()) {
            (false, false) => Entry::Whole(tensor),
            (true, false) if dtype.is_castable() => Entry::Whole(tensor.then(Step::Multiply(-1.0))),
            _ => faulty(
                dtype,
                shape,
                err!(Checkpoint, "is a conjugated or negated view").help("save tensor.resolve_conj().resolve_neg()"),
            ),
        })
    }
}

/// A subclass's attributes change nothing, except that a ColoTensor may be one rank's piece.
fn with_attributes(entry: Entry, state: Ref) -> Entry {
    match entry {
        Entry::Whole(tensor) if state.get("dist_spec").get("placement").arguments().at(0).text() == Some("s") => {
            let fault = err!(Checkpoint, "is one rank's piece of a ColoTensor")
                .help("save with colossalai.utils.save_checkpoint, on every rank");
            faulty(tensor.dtype, tensor.shape().to_vec(), fault)
        }
        other => other,
    }
}
