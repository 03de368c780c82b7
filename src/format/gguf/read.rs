//! Reads a GGUF file's header, and checks all that it claims against the file's size and the limits.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;

use super::types::{Form, Type, other_name};
use super::{ALIGNMENT, ARRAY, BOOL, F32, Keys, MAGIC, STRING, Texts, Value};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::format::{Entry, not_a_checkpoint};
use crate::io::{Blob, check_range};
use crate::runtime::Source;
use crate::{limits, text};

const F64: u32 = 12;
/// The least and the most that is read of the header at a time.
const CHUNKS: [u64; 2] = [64 << 10, 1 << 20];

pub struct Contents {
    pub keys: Keys,
    pub tensors: Vec<Described>,
}

pub struct Described {
    pub name: String,
    pub entry: Entry,
    /// The name of its type and its bytes in the file, unless it is dense.
    pub packing: Option<(String, u64)>,
}

struct Record {
    name: String,
    shape: Vec<u64>,
    number: u32,
    offset: u64,
}

pub fn read(blob: &Arc<dyn Blob>) -> Result<Contents> {
    let mut reader = Reader { blob: &**blob, buffer: vec![], start: 0, position: 0, values: 0 };
    let beginning = blob.read_range(0, blob.size().min(32))?;
    if !beginning.starts_with(MAGIC) {
        return Err(not_a_checkpoint(blob.name(), &beginning));
    }
    reader.take(4)?;
    reader.check_version()?;
    let tensors = reader.count("tensors", limits::TENSORS as u64)?;
    let mut keys = Keys::new();
    for _ in 0..reader.count("keys", limits::GGUF_KEYS)? {
        let (key, kind) = (reader.name()?, reader.u32()?);
        if keys.contains_key(&key) {
            return Err(reader.damaged(format!("it has the key {key} twice")));
        }
        keys.insert(key, reader.value(kind)?);
    }
    let (mut records, mut names) = (Vec::new(), HashSet::new());
    for _ in 0..tensors {
        let record = reader.record()?;
        if !names.insert(record.name.clone()) {
            return Err(reader.damaged(format!("it lists {} twice", record.name)));
        }
        records.push(record);
    }
    let alignment = match keys.get("general.alignment") {
        None => ALIGNMENT,
        Some(&Value::Integer(bytes @ 1..=0x8000_0000)) if bytes.count_ones() == 1 => bytes as u64,
        Some(_) => return Err(reader.damaged("its general.alignment is not a power of two")),
    };

    let (start, mut tensors) = (reader.position.next_multiple_of(alignment), Vec::new());
    records.sort_by_key(|record| record.offset);
    for (index, record) in records.iter().enumerate() {
        let (offset, next) = (start.saturating_add(record.offset), records.get(index + 1));
        let room = next.map_or(blob.size().saturating_sub(offset), |next| next.offset - record.offset);
        let known = Type::numbered(record.number);
        let Some(bytes) = known.map_or(Some(room), |known| known.bytes(&record.shape)) else {
            return Err(reader.damaged(format!("the rows of {} are not whole blocks", record.name)));
        };
        check_range(&**blob, offset, bytes)?;
        if bytes > room || !record.offset.is_multiple_of(alignment) {
            return Err(reader.damaged(format!("{} overlaps another tensor, or is not aligned", record.name)));
        }
        tensors.push(describe(record, Source::Stored(blob.clone(), offset), bytes)?);
    }
    Ok(Contents { keys, tensors })
}

fn describe(record: &Record, source: Source, bytes: u64) -> Result<Described> {
    let name = record.name.clone();
    let Some(known) = Type::numbered(record.number) else {
        let kind = other_name(record.number);
        let fault = err!(Checkpoint, "is stored as {kind}, which mapc does not decode").help(
            "it reads f32, f16, bf16, q8_0 and q4_0; `llama-quantize --allow-requantize IN OUT f32` gives the first",
        );
        let entry = Entry::Faulty { dtype: DType::F32, shape: record.shape.clone(), fault };
        return Ok(Described { name, entry, packing: Some((kind, bytes)) });
    };
    let entry = Entry::Whole(known.values(&name, source, &record.shape)?);
    let packing = matches!(known.form, Form::Packed(_)).then(|| (known.name.into(), bytes));
    Ok(Described { name, entry, packing })
}

struct Reader<'b> {
    blob: &'b dyn Blob,
    /// The file's bytes from `start` on.
    buffer: Vec<u8>,
    start: u64,
    position: u64,
    /// How many all arrays so far have had.
    values: u64,
}

impl Reader<'_> {
    fn damaged(&self, cause: impl Display) -> Error {
        err!(Checkpoint: Damaged, "{} is damaged: {cause}", self.blob.name()).help("copy or download it again")
    }

    fn over_limit(&self, what: impl Display) -> Error {
        err!(Checkpoint: TooLarge, "{} is over the limit of {what}", self.blob.name())
            .help("no model comes near that, so the file may be damaged; copy or download it again")
    }

    fn take(&mut self, length: u64) -> Result<&[u8]> {
        check_range(self.blob, self.position, length)?;
        let end = self.position + length;
        if end > limits::GGUF_HEADER_BYTES {
            return Err(self.over_limit(format!("{} for a header", text::size(limits::GGUF_HEADER_BYTES))));
        }
        if end > self.start + self.buffer.len() as u64 {
            let chunk = self.position.clamp(CHUNKS[0], CHUNKS[1]).max(length);
            self.buffer = self.blob.read_range(self.position, chunk.min(self.blob.size() - self.position))?;
            self.start = self.position;
        }
        let from = std::mem::replace(&mut self.position, end) - self.start;
        Ok(&self.buffer[from as usize..][..length as usize])
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N as u64)?);
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        let count = self.u64()?;
        if count > most { Err(self.over_limit(format!("{most} {what}, with {count}"))) } else { Ok(count) }
    }

    fn check_version(&mut self) -> Result<()> {
        let what = match self.u32()? {
            2 | 3 => return Ok(()),
            version if (1..=3).contains(&version.swap_bytes()) => "is big-endian".into(),
            version => format!("has version {version} of GGUF"),
        };
        Err(err!(Checkpoint, "{} {what}, and mapc reads little-endian files of versions 2 and 3", self.blob.name())
            .help("start from the model's original weights"))
    }

    fn text_of(&mut self, length: u64) -> Result<String> {
        String::from_utf8(self.take(length)?.into()).map_err(|_| self.damaged("it has text that is not UTF-8"))
    }

    fn text(&mut self) -> Result<String> {
        let length = self.u64()?;
        self.text_of(length)
    }

    fn name(&mut self) -> Result<String> {
        let length = self.count("bytes in a name", limits::NAME_BYTES as u64)?;
        self.text_of(length)
    }

    fn integer(&mut self, kind: u32) -> Result<i64> {
        Ok(match kind {
            0 | BOOL => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            10 => self.u64()?.try_into().unwrap_or(i64::MAX),
            11 => i64::from_le_bytes(self.bytes()?),
            ARRAY => return Err(self.damaged("it has an array of arrays, which llama.cpp does not read either")),
            _ => return Err(self.damaged(format!("a key has the unknown type {kind}"))),
        })
    }

    fn float(&mut self, kind: u32) -> Result<f32> {
        Ok(if kind == F32 { f32::from_le_bytes(self.bytes()?) } else { f64::from_le_bytes(self.bytes()?) as f32 })
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            BOOL => Value::Flag(self.integer(kind)? != 0),
            F32 | F64 => Value::Float(self.float(kind)?),
            STRING => Value::Text(self.text()?),
            ARRAY => self.array()?,
            _ => Value::Integer(self.integer(kind)?),
        })
    }

    fn array(&mut self) -> Result<Value> {
        let (kind, count) = (self.u32()?, self.u64()?);
        self.values = self.values.saturating_add(count);
        if self.values > limits::GGUF_VALUES {
            return Err(self.over_limit(format!("{} values in all arrays", limits::GGUF_VALUES)));
        }
        Ok(match kind {
            F32 | F64 => Value::Floats((0..count).map(|_| self.float(kind)).collect::<Result<_>>()?),
            STRING => Value::Texts((0..count).map(|_| self.text()).collect::<Result<Texts>>()?),
            _ => Value::Integers((0..count).map(|_| self.integer(kind)).collect::<Result<_>>()?),
        })
    }

    fn record(&mut self) -> Result<Record> {
        let (name, axes) = (self.name()?, self.u32()?);
        if axes > 4 {
            return Err(self.damaged(format!("{name} has {axes} axes")));
        }
        let mut shape = (0..axes).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        limits::elements(&shape).map_err(|error| error.context(format!("{name} in {}", self.blob.name())))?;
        Ok(Record { name, shape, number: self.u32()?, offset: self.u64()? })
    }
}
