//! safetensors: a length, a JSON header, and the tensors' bytes end to end.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ::safetensors::tensor::Metadata;
use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value, json};

use super::{Part, Stored};
use crate::dtype::DType;
use crate::error::Result;
use crate::io::Blob;
use crate::runtime::Source;
use crate::tensor::Tensor;
use crate::{limits, text};

pub fn has_magic(start: &[u8]) -> bool {
    matches!(start, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

pub struct Contents {
    /// In the order of their bytes.
    pub tensors: Vec<(String, Stored)>,
    pub metadata: Map<String, Value>,
}

pub fn read(blob: &Arc<dyn Blob>) -> Result<Contents> {
    let damaged = |cause: String| {
        err!(Checkpoint: Damaged, "{} is damaged: {cause}", blob.name()).help("copy or download it again")
    };
    let mut length = [0; 8];
    blob.peek_at(&mut length, 0)?;
    let length = u64::from_le_bytes(length);
    if length > limits::SAFETENSORS_HEADER_BYTES && length > blob.size() {
        return Err(damaged(format!("its header claims {length} bytes")));
    }
    if length > limits::SAFETENSORS_HEADER_BYTES {
        return Err(limits::exceeded(
            blob.name(),
            format!("{} for a header", text::size(limits::SAFETENSORS_HEADER_BYTES)),
        ));
    }
    let text = blob.read_range(8, length)?;
    let mut listed = Names::default();
    let outcome = serde_json::Deserializer::from_slice(&text).deserialize_map(&mut listed);
    if listed.is_past_limit {
        let limit = format!("{} tensors in a file, with names of {} bytes", limits::TENSORS, limits::NAME_BYTES);
        return Err(limits::exceeded(blob.name(), limit));
    }
    outcome.map_err(|error| damaged(error.to_string()))?;
    let names = listed.names;
    let header: Metadata = serde_json::from_slice(&text).map_err(|error| damaged(error.to_string()))?;
    let (start, needed) = (8 + length, (8 + length).saturating_add(header.data_len() as u64));
    if needed != blob.size() {
        let what = if needed > blob.size() { "is truncated" } else { "has bytes after its last tensor" };
        return Err(err!(
            Checkpoint,
            "{} {what}: its header describes {needed} bytes, and it has {}",
            blob.name(),
            blob.size()
        )
        .help("copy or download it again"));
    }
    let mut infos: Vec<_> = names.into_iter().filter_map(|name| Some((header.info(&name)?, name))).collect();
    infos.sort_by_key(|(info, _)| info.data_offsets);
    // Tensors share the description of their source, of which a large model would otherwise have a hundred thousand.
    let mut sources = HashMap::<(DType, u64), Stored>::new();
    let tensors = infos.into_iter().map(|(info, name)| {
        let dtype = DType::from_safetensors(&info.dtype.to_string());
        let dtype = dtype
            .ok_or_else(|| err!(Checkpoint, "{name} in {} is {}, which mapc does not read", blob.name(), info.dtype))?;
        let mut shape: Vec<u64> = info.shape.iter().map(|&size| size as u64).collect();
        // safetensors counts 4-bit values, and torch pairs of them.
        if let Some(last) = shape.last_mut().filter(|_| dtype == DType::F4x2) {
            *last /= 2;
        }
        let elements = limits::elements(&shape).map_err(|error| error.context(format!("{name} in {}", blob.name())))?;
        if elements * dtype.size() != (info.data_offsets.1 - info.data_offsets.0) as u64 {
            return Err(damaged(format!("the rows of {name} are not whole bytes")));
        }
        let (offset, size) = (start + info.data_offsets.0 as u64, dtype.size());
        let whole_file = || Tensor::dense(Source::Stored(blob.clone(), offset % size), dtype, &[]);
        Ok((name, sources.entry((dtype, offset % size)).or_insert_with(whole_file).dense_at(offset / size, &shape)))
    });
    let metadata =
        header.metadata().iter().flatten().map(|(key, value)| (key.clone(), value.as_str().into())).collect();
    Ok(Contents { tensors: tensors.collect::<Result<_>>()?, metadata })
}

/// The header's keys. The crate lets a repeated one hide the first, so they are checked here.
#[derive(Default)]
struct Names {
    names: Vec<String>,
    is_past_limit: bool,
}

impl<'de> Visitor<'de> for &mut Names {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a table of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut seen = HashSet::new();
        while let Some((name, IgnoredAny)) = map.next_entry::<String, _>()? {
            if name.len() > limits::NAME_BYTES || self.names.len() > limits::TENSORS {
                self.is_past_limit = true;
                return Ok(());
            }
            if !seen.insert(name.clone()) {
                return Err(serde::de::Error::custom(format!("it lists {name} twice")));
            }
            self.names.push(name);
        }
        Ok(())
    }
}

pub fn write(mut tensors: Vec<(String, Stored)>, metadata: &[(&str, String)]) -> Result<Vec<Part>> {
    // The format allows no gaps, so this is what keeps every tensor aligned.
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype.size()));
    let metadata = metadata.iter().map(|(key, value)| (key.to_string(), json!(value)));
    let mut header = Map::from_iter([(
        "__metadata__".into(),
        Value::from_iter([("format".into(), json!("pt"))].into_iter().chain(metadata)),
    )]);
    let mut end = 0;
    for (name, tensor) in &tensors {
        let mut shape = tensor.shape().to_vec();
        if let Some(last) = shape.last_mut().filter(|_| tensor.dtype == DType::F4x2) {
            *last *= 2;
        }
        let dtype = tensor.dtype.safetensors_name().filter(|_| name != "__metadata__");
        // A pair of 4-bit values needs an axis to lie on.
        let dtype = dtype.filter(|_| tensor.dtype != DType::F4x2 || !shape.is_empty());
        let dtype = dtype.ok_or_else(|| {
            err!(Usage, "safetensors cannot hold {name}, which is {}", tensor.dtype).help("use --format torch")
        })?;
        header
            .insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + tensor.bytes()]}));
        end += tensor.bytes();
    }
    let mut text = Value::Object(header).to_string().into_bytes();
    // Writes that start on a page are cheaper, and worth the padding in a large file.
    text.resize((text.len() + 8).next_multiple_of(if end > 1 << 24 { 4096 } else { 8 }) - 8, b' ');
    if text.len() as u64 > limits::SAFETENSORS_HEADER_BYTES {
        return Err(err!(Usage, "{} tensors are too many for one safetensors file", tensors.len())
            .help("lower --max-shard-size"));
    }
    let header = Part::Bytes([&(text.len() as u64).to_le_bytes()[..], &text].concat().into());
    Ok([header].into_iter().chain(tensors.into_iter().map(|(_, tensor)| Part::Tensor(tensor, None))).collect())
}
