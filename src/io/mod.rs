//! Bytes in local files, object storage and the hub, and the checks that they stay what they were.

mod bundles;
mod checksum;
#[cfg(feature = "hub")]
pub mod hub;
mod inputs;
pub mod local;
mod location;
#[cfg(feature = "s3")]
pub mod objects;
#[cfg(any(feature = "s3", feature = "hub"))]
mod read_ahead;
mod striped;

use std::sync::Arc;

pub use bundles::bundled;
pub use checksum::{Checksum, Run, Scraps};
pub use inputs::{Coverage, Inputs, Registry, Unopened};
pub use location::{Listed, Location};
pub use striped::Striped;

use crate::error::Result;
use crate::text;

/// Bytes that any thread can read at any offset.
pub trait Blob: Send + Sync {
    /// How messages refer to it.
    fn name(&self) -> &str;

    fn size(&self) -> u64;

    /// Fills all of `buffer`, or fails.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()>;

    /// The same for a header, which is read in small steps. Over the network, what follows is fetched along.
    fn peek_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.read_at(buffer, offset)
    }

    /// Whether each read is a request over the network.
    fn is_remote(&self) -> bool;
}

/// A blob that is a whole file or object.
pub trait File: Blob {
    /// Its size and its time or tag, which change with its contents.
    fn stamp(&self) -> &str;

    /// Tells it from another file of the same name and stamp. Machines with copies of their own disagree on it.
    fn identity(&self) -> String;

    /// When it was last written, in seconds since 1970.
    fn modified(&self) -> f64;

    fn check_unchanged(&self) -> Result<()>;
}

impl dyn Blob + '_ {
    pub fn read_range(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        check_range(self, offset, length)?;
        let mut bytes = vec![0; length as usize];
        self.peek_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    pub fn crc32(&self) -> Result<u32> {
        let mut hasher = crc32fast::Hasher::new();
        for offset in (0..self.size()).step_by(1 << 20) {
            hasher.update(&self.read_range(offset, (self.size() - offset).min(1 << 20))?);
        }
        Ok(hasher.finalize())
    }

    pub fn read_all(&self, limit: u64) -> Result<Vec<u8>> {
        if self.size() > limit {
            return Err(err!(
                Checkpoint,
                "{} is larger than the limit of {} for such a file",
                self.name(),
                text::size(limit)
            )
            .help("check that it is the file that you mean"));
        }
        self.read_range(0, self.size())
    }
}

pub fn check_range(blob: &(impl Blob + ?Sized), offset: u64, length: u64) -> Result<()> {
    match offset.checked_add(length) {
        Some(end) if end <= blob.size() => Ok(()),
        _ => Err(err!(
            Checkpoint,
            "{} is truncated: it has {} bytes, and {length} are needed at {offset}",
            blob.name(),
            blob.size()
        )
        .help("copy or download it again")),
    }
}

/// Whether it has the form `org/name`, in the characters that the hub allows.
pub fn is_hub_name(text: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    };
    text.split_once('/').is_some_and(|(organisation, name)| is_part(organisation) && is_part(name))
}

pub fn changed(name: &str) -> crate::Error {
    err!(Io, "{name} changed while it was being read").help("wait until whatever writes it has finished, and run again")
}

/// A range of another blob.
pub struct Slice {
    name: String,
    whole: Arc<dyn Blob>,
    start: u64,
    size: u64,
}

impl Slice {
    pub fn new(name: String, whole: Arc<dyn Blob>, start: u64, size: u64) -> Result<Self> {
        check_range(&*whole, start, size)?;
        Ok(Self { name, whole, start, size })
    }
}

impl Blob for Slice {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        check_range(self, offset, buffer.len() as u64)?;
        self.whole.read_at(buffer, self.start + offset)
    }

    fn peek_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        check_range(self, offset, buffer.len() as u64)?;
        self.whole.peek_at(buffer, self.start + offset)
    }

    fn is_remote(&self) -> bool {
        self.whole.is_remote()
    }
}

impl Blob for Vec<u8> {
    fn name(&self) -> &str {
        "the data"
    }

    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        check_range(self, offset, buffer.len() as u64)?;
        buffer.copy_from_slice(&self[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn is_remote(&self) -> bool {
        false
    }
}

/// Seconds since 1970.
pub fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
