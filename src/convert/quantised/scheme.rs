//! What a `quantization_config` says of how weights are stored.

use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::format::config;
use crate::io::Inputs;
use crate::runtime::node::{Cell, WHOLE};
use crate::store::Checkpoint;

pub const FIELD: &str = "quantization_config";

#[derive(Debug, Clone, PartialEq)]
pub enum Scheme {
    /// Without a block, a scale is for a whole tensor or for a row.
    Fp8 {
        block: Option<Cell>,
    },
    Mxfp4,
    CompressedTensors(Vec<Group>),
    ModelOptNvfp4 {
        group: u64,
    },
    /// Under `is_reordered`, a column's group is known only from `g_idx`.
    Gptq {
        bits: u64,
        group: u64,
        zero_offset: u8,
        is_reordered: bool,
    },
    Awq {
        group: u64,
    },
    Bitsandbytes,
}

/// The weights of one of compressed-tensors' `config_groups`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Group {
    pub bits: u64,
    pub is_float: bool,
    pub is_symmetric: bool,
    pub block: Cell,
}

/// The `quantization_config` in a config, or in that of its text model.
pub fn stated_in(config: &Value) -> Option<&Value> {
    [&config[FIELD], &config["text_config"][FIELD]].into_iter().find(|stated| stated.is_object())
}

pub fn remove_from(config: &mut Value) {
    let Some(fields) = config.as_object_mut() else { return };
    fields.shift_remove(FIELD);
    if let Some(text) = fields.get_mut("text_config") {
        remove_from(text);
    }
}

/// That of the config, or else what older quantisers wrote to files of their own.
pub fn stated_for(checkpoint: &Checkpoint) -> Result<Option<Value>> {
    if let Some(stated) = stated_in(&checkpoint.config) {
        return Ok(Some(stated.clone()));
    }
    if !crate::convert::encoded::has_codes(checkpoint) {
        return Ok(None);
    }
    for (file, method) in [("hf_quant_config.json", "modelopt"), ("quantize_config.json", "gptq")] {
        if let Some(location) = checkpoint.surroundings.file(file) {
            // A file that counts as read would not be carried along with the codes.
            let read = config::read(&location, &Inputs::default())?;
            let mut stated = json!({"quant_method": method});
            for (key, value) in read["quantization"].as_object().or(read.as_object()).into_iter().flatten() {
                stated[key] = value.clone();
            }
            return Ok(Some(stated));
        }
    }
    Ok(None)
}

pub fn unknown(what: impl std::fmt::Display) -> Error {
    err!(Usage, "mapc does not know the quantisation with {what}").help(
        "it reads fp8, mxfp4, compressed-tensors, modelopt, gptq, awq and bitsandbytes' 4 bits; \
         dequantise others with the library that wrote them",
    )
}

fn size(stated: &Value, field: &str) -> Result<u64> {
    match &stated[field] {
        // One group for all of a row.
        size if *size == -1 => Ok(WHOLE),
        size => {
            size.as_u64().filter(|size| (1..1 << 31).contains(size)).ok_or_else(|| unknown(format!("{field} {size}")))
        }
    }
}

fn block(stated: &Value, field: &str) -> Result<Cell> {
    let sizes: Option<Cell> = serde_json::from_value(stated[field].clone()).ok();
    let is_sound = |sizes: &Cell| sizes.iter().all(|size| (1..1 << 31).contains(size));
    sizes.filter(is_sound).ok_or_else(|| unknown(format!("{field} {}", stated[field])))
}

/// Refuses a field whose value is neither absent nor among `known`.
fn expect(stated: &Value, field: &str, known: &[&str]) -> Result<()> {
    let value = &stated[field];
    if value.is_null() || known.iter().any(|known| value.as_str().is_some_and(|text| text.eq_ignore_ascii_case(known)))
    {
        return Ok(());
    }
    Err(unknown(format!("{field} {value}")))
}

impl Scheme {
    pub fn parse(stated: &Value) -> Result<Self> {
        let is_old_bitsandbytes = stated["quant_method"].is_null() && stated["load_in_4bit"] == true;
        let is_old_modelopt = stated["quant_method"].is_null() && stated["quant_algo"].is_string();
        match stated["quant_method"].as_str().unwrap_or_default().to_lowercase().as_str() {
            "fp8" | "fbgemm_fp8" => {
                let has_blocks = !stated["weight_block_size"].is_null();
                Ok(Self::Fp8 { block: has_blocks.then(|| block(stated, "weight_block_size")).transpose()? })
            }
            "mxfp4" => Ok(Self::Mxfp4),
            "compressed-tensors" => Self::compressed_tensors(stated),
            "gptq" => Self::gptq(stated),
            "awq" => {
                expect(stated, "version", &["gemm"])?;
                expect(stated, "format", &["gemm"])?;
                if stated["bits"] != 4 || stated["zero_point"] == false {
                    return Err(unknown("AWQ of other than 4 bits with zero points"));
                }
                Ok(Self::Awq { group: size(stated, "group_size")? })
            }
            method if method == "modelopt" || is_old_modelopt => match stated["quant_algo"].as_str() {
                Some("NVFP4") if stated["group_size"].is_null() => Ok(Self::ModelOptNvfp4 { group: 16 }),
                Some("NVFP4") => Ok(Self::ModelOptNvfp4 { group: size(stated, "group_size")? }),
                Some("FP8" | "FP8_PER_CHANNEL_PER_TOKEN") => Ok(Self::Fp8 { block: None }),
                _ => Err(unknown(format!("ModelOpt's quant_algo {}", stated["quant_algo"]))),
            },
            method if method == "bitsandbytes" || is_old_bitsandbytes => {
                if stated["load_in_8bit"] == true {
                    return Err(unknown("bitsandbytes' load_in_8bit"));
                }
                Ok(Self::Bitsandbytes)
            }
            _ => Err(unknown(format!("quant_method {}", stated["quant_method"]))),
        }
    }

    fn gptq(stated: &Value) -> Result<Self> {
        let field = if stated["checkpoint_format"].is_null() { "format" } else { "checkpoint_format" };
        expect(stated, field, &["gptq", "gptq_v2"])?;
        expect(stated, "pack_dtype", &["int32"])?;
        let has_overrides =
            stated["dynamic"].as_object().is_some_and(|rules| rules.keys().any(|key| !key.starts_with("-:")));
        if stated["is_marlin_format"] == true || has_overrides {
            return Err(unknown("GPTQ in Marlin's packing, or with `dynamic` settings"));
        }
        let bits = stated["bits"].as_u64().filter(|bits| [4, 8].contains(bits));
        Ok(Self::Gptq {
            bits: bits.ok_or_else(|| unknown(format!("GPTQ of {} bits", stated["bits"])))?,
            group: size(stated, "group_size")?,
            zero_offset: u8::from(!stated[field].as_str().is_some_and(|format| format.eq_ignore_ascii_case("gptq_v2"))),
            is_reordered: stated["desc_act"] == true,
        })
    }

    fn compressed_tensors(stated: &Value) -> Result<Self> {
        const FORMATS: [&str; 6] = [
            "float-quantized",
            "int-quantized",
            "naive-quantized",
            "pack-quantized",
            "nvfp4-pack-quantized",
            "mixed-precision",
        ];
        expect(stated, "format", &FORMATS)?;
        expect(&stated["sparsity_config"], "format", &["dense"])?;
        if stated["transform_config"].as_object().is_some_and(|transforms| !transforms.is_empty()) {
            return Err(unknown("a transform_config, under which the weights alone are not the model"));
        }
        let mut groups = Vec::new();
        for stated in stated["config_groups"].as_object().into_iter().flat_map(|groups| groups.values()) {
            expect(stated, "format", &FORMATS)?;
            if stated["weights"].is_object() {
                let group = Group::parse(&stated["weights"])?;
                groups.extend((!groups.contains(&group)).then_some(group));
            }
        }
        Ok(Self::CompressedTensors(groups))
    }
}

impl Group {
    pub fn parse(weights: &Value) -> Result<Self> {
        let block = match weights["strategy"].as_str() {
            Some("tensor") => [WHOLE, WHOLE],
            Some("channel") => [1, WHOLE],
            Some("group" | "tensor_group") => [1, size(weights, "group_size")?],
            Some("block") => block(weights, "block_structure")?,
            _ => return Err(unknown(format!("strategy {}", weights["strategy"]))),
        };
        expect(weights, "type", &["int", "float"])?;
        let bits = weights["num_bits"].as_u64().filter(|bits| [4, 8].contains(bits));
        Ok(Self {
            bits: bits.ok_or_else(|| unknown(format!("num_bits {}", weights["num_bits"])))?,
            is_float: weights["type"] == "float",
            is_symmetric: weights["symmetric"] != false,
            block,
        })
    }
}
