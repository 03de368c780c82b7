//! Lays out a GGUF file.

use indexmap::IndexMap;

use super::types::Type;
use super::{ALIGNMENT, ARRAY, BOOL, F32, I32, MAGIC, STRING, U32, Value};
use crate::dtype::DType;
use crate::error::Result;
use crate::format::{Part, Stored};
use crate::runtime::Source;
use crate::tensor::{Data, Tensor};

/// llama.cpp's own limits.
const LONGEST_NAME: usize = 63;
const MOST_AXES: usize = 4;

/// It adds the keys that describe the tensors' types.
pub fn write(keys: Vec<(&str, &Value)>, tensors: Vec<(String, Stored)>) -> Result<Vec<Part>> {
    let (mut records, mut parts, mut offset) = (Header::default(), Vec::new(), 0);
    let (count, mut elements) = (tensors.len(), IndexMap::<Type, u64>::new());
    for (name, tensor) in tensors {
        let Some((kind, shape)) = Type::of(&tensor) else {
            return Err(err!(Usage, "GGUF cannot hold {name}, which is {}", tensor.dtype)
                .help("--dtype takes float32, float16 or bfloat16 here, and quantised weights need --dequantize"));
        };
        if name.len() > LONGEST_NAME || shape.len() > MOST_AXES {
            bail!(Usage, "GGUF cannot hold {name}: its limits are {LONGEST_NAME} bytes in a name and {MOST_AXES} axes");
        }
        records.text(&name);
        records.u32(shape.len() as u32);
        shape.iter().rev().for_each(|size| records.u64(*size));
        records.u32(kind.number);
        records.u64(offset);
        *elements.entry(kind).or_default() += shape.iter().product::<u64>();

        let (bytes, padded) = (tensor.bytes(), tensor.bytes().next_multiple_of(ALIGNMENT));
        parts.extend([Part::Tensor(tensor, None), Part::Bytes(vec![0; (padded - bytes) as usize].into())]);
        offset += padded;
    }
    let usual = elements.into_iter().max_by_key(|(_, elements)| *elements).map_or(0, |(kind, _)| kind.file_type);
    let own =
        [("general.file_type", &Value::Integer(usual.into())), ("general.quantization_version", &Value::Integer(2))];

    let mut header = Header(MAGIC.into());
    header.u32(3);
    header.u64(count as u64);
    header.u64((keys.len() + own.len()) as u64);
    for (key, value) in keys.into_iter().chain(own) {
        header.text(key);
        header.value(value).ok_or_else(|| err!(Map, "the value of the key {key} does not fit in 32 bits"))?;
    }
    let mut bytes = header.0;
    bytes.extend(records.0);
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT as usize), 0);
    // With its tokenizer it has megabytes, which as a tensor are shared and never copied.
    let length = bytes.len() as u64;
    parts.insert(0, Part::Tensor(Tensor::dense(Source::constant(bytes), DType::U8, &[length]), None));
    Ok(parts)
}

#[derive(Default)]
struct Header(Vec<u8>);

impl Header {
    fn u32(&mut self, number: u32) {
        self.0.extend(number.to_le_bytes());
    }

    fn u64(&mut self, number: u64) {
        self.0.extend(number.to_le_bytes());
    }

    fn text(&mut self, text: &str) {
        self.u64(text.len() as u64);
        self.0.extend(text.as_bytes());
    }

    fn begin_array(&mut self, kind: u32, count: usize) {
        self.u32(ARRAY);
        self.u32(kind);
        self.u64(count as u64);
    }

    /// Nothing, if an integer is out of its type's range.
    fn value(&mut self, value: &Value) -> Option<()> {
        match value {
            Value::Flag(flag) => {
                self.u32(BOOL);
                self.0.push((*flag).into());
            }
            Value::Integer(number) => {
                self.u32(U32);
                self.u32((*number).try_into().ok()?);
            }
            Value::Float(number) => {
                self.u32(F32);
                self.u32(number.to_bits());
            }
            Value::Text(text) => {
                self.u32(STRING);
                self.text(text);
            }
            Value::Integers(numbers) => {
                self.begin_array(I32, numbers.len());
                for number in numbers {
                    self.0.extend(i32::try_from(*number).ok()?.to_le_bytes());
                }
            }
            Value::Floats(numbers) => {
                self.begin_array(F32, numbers.len());
                numbers.iter().for_each(|number| self.u32(number.to_bits()));
            }
            Value::Texts(texts) => {
                self.begin_array(STRING, texts.count());
                texts.iter().for_each(|text| self.text(text));
            }
        }
        Some(())
    }
}
