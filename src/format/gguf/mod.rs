//! GGUF: typed keys, a record for each tensor, and then the tensors' bytes.

mod read;
pub mod tokenizer;
mod types;
mod write;

use indexmap::IndexMap;

pub use read::{Contents, Described, read};
pub use types::{blocks_named, packed};
pub use write::write;

pub const MAGIC: &[u8; 4] = b"GGUF";
const ALIGNMENT: u64 = 32;

/// The numbers of the types of value that are told apart in writing.
const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub type Keys = IndexMap<String, Value>;

/// A number is written in the type that llama.cpp expects of its kind: u32 or f32 alone, and i32 or f32 in an array.
#[derive(Clone, PartialEq)]
pub enum Value {
    Flag(bool),
    Integer(i64),
    Float(f32),
    Text(String),
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Texts),
}

/// Strings in one allocation, since a tokenizer has hundreds of thousands.
#[derive(Clone, Default, PartialEq)]
pub struct Texts {
    joined: String,
    ends: Vec<usize>,
}

impl Texts {
    /// Adds one string, which is `parts` end to end.
    pub fn push(&mut self, parts: &[&str]) {
        self.joined.extend(parts.iter().copied());
        self.ends.push(self.joined.len());
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, index: usize) -> Option<&str> {
        let end = *self.ends.get(index)?;
        Some(&self.joined[index.checked_sub(1).map_or(0, |before| self.ends[before])..end])
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.count()).filter_map(|index| self.get(index))
    }
}

impl<S: AsRef<str>> FromIterator<S> for Texts {
    fn from_iter<I: IntoIterator<Item = S>>(all: I) -> Self {
        let mut texts = Self::default();
        all.into_iter().for_each(|text| texts.push(&[text.as_ref()]));
        texts
    }
}
