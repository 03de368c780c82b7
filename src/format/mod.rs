//! Single files: safetensors, torch archives, GGUF, pickles and configs. What a set of files means is for `store`.

pub mod config;
pub mod gguf;
pub mod pickle;
pub mod safetensors;
pub mod tokenizer;
pub mod torch;

use std::borrow::Cow;
use std::sync::Arc;

use crate::dtype::DType;
use crate::error::Error;
use crate::io::Checksum;
use crate::runtime::Source;
use crate::tensor::Tensor;

/// A tensor whose bytes can be read.
pub type Stored = Tensor<Source>;

/// What one file has under one name.
#[derive(Clone)]
pub enum Entry {
    Whole(Stored),
    Shard(Shard),
    /// The file describes a tensor, but its values are not there, or cannot be used. The message lacks its subject.
    Faulty {
        dtype: DType,
        shape: Vec<u64>,
        fault: Error,
    },
}

/// Boxes of a tensor that is spread over several files.
#[derive(Clone)]
pub struct Shard {
    pub dtype: DType,
    /// Of the whole tensor.
    pub shape: Vec<u64>,
    /// Each with its start.
    pub boxes: Vec<(Vec<u64>, Stored)>,
    /// The writer's position in its device mesh, and that mesh's shape, if it recorded them.
    pub position: Option<(Vec<u64>, Vec<u64>)>,
}

impl Entry {
    pub fn whole(self) -> Result<Stored, Error> {
        match self {
            Self::Whole(tensor) => Ok(tensor),
            Self::Shard(_) => Err(err!(Checkpoint, "is a distributed tensor, where a plain one belongs")),
            Self::Faulty { fault, .. } => Err(fault),
        }
    }
}

/// A stretch of a file that is to be written. All lengths are known before any tensor is read.
#[derive(Clone)]
pub enum Part {
    Bytes(Arc<[u8]>),
    /// With the checksum that its bytes feed, if a later part needs it.
    Tensor(Stored, Option<Arc<Checksum>>),
    /// Bytes of which the four from `at` on stand for the CRC of an earlier tensor of `size` bytes.
    Crc {
        frame: Arc<[u8]>,
        at: usize,
        checksum: Arc<Checksum>,
        size: u64,
    },
}

impl Part {
    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) | Self::Crc { frame: bytes, .. } => bytes.len() as u64,
            Self::Tensor(tensor, _) => tensor.bytes(),
        }
    }

    /// The bytes of anything but a tensor, once the tensors before it are written.
    pub fn framing(&self) -> Result<Option<Cow<'_, [u8]>>, Error> {
        Ok(match self {
            Self::Bytes(bytes) => Some(Cow::Borrowed(bytes)),
            Self::Tensor(..) => None,
            Self::Crc { frame, at, checksum, size } => {
                let crc = checksum.whole(*size).ok_or_else(|| err!(Io, "a tensor was not written in full"))?;
                Some([&frame[..*at], &crc.to_le_bytes(), &frame[at + 4..]].concat().into())
            }
        })
    }
}

pub fn size_of(parts: &[Part]) -> u64 {
    parts.iter().map(Part::size).sum()
}

/// Says what a file is instead, when it is none that mapc reads.
pub fn not_a_checkpoint(name: &str, start: &[u8]) -> Error {
    let text = String::from_utf8_lossy(start).trim_start().to_lowercase();
    let (what, help) = match start {
        [] => ("is empty", "the save or the copy was cut short; make it again"),
        _ if text.starts_with("version https://git-lfs") => (
            "is a Git LFS pointer, not the weights",
            "run `git lfs pull` in that repository, or download the file itself",
        ),
        _ if text.starts_with("<!doctype") || text.starts_with("<html") || text.starts_with("<?xml") => {
            ("is a web page, not the weights", "the download was refused or redirected; log in and download it again")
        }
        _ if start.iter().all(|byte| *byte == 0) => {
            ("begins with zeros", "it was allocated and never written; save or copy it again")
        }
        [b'G', b'G', b'U', b'F', ..] => ("is a GGUF file, among files of another format", "give that file alone"),
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => ("is compressed", "unpack it first"),
        [0x80, 2..=5, ..] => ("is a plain pickle", "save the weights with torch.save or as safetensors"),
        _ => (
            "is neither a safetensors file nor a torch.save file, nor GGUF",
            "check the path, and that the file was copied whole",
        ),
    };
    err!(Checkpoint, "{name} {what}").help(help)
}
