//! Headers are read in many small steps, which one request over the network can serve.

use std::sync::Mutex;

use super::{Blob, File, check_range};
use crate::error::Result;
use crate::threads::lock;

const BYTES: u64 = 128 << 10;
/// Both ends of each of the files that are opened at one time.
const MOST_HELD: usize = 128;

/// The latest small reads from a set of files: the file's version, the offset and the bytes.
#[derive(Default)]
pub struct ReadAhead(Mutex<Vec<(String, u64, Vec<u8>)>>);

impl ReadAhead {
    /// Fills `buffer` from `file`. `fetch` makes one request for a range of it. Only a header's read fetches more.
    pub fn read_at(
        &self,
        file: &dyn File,
        buffer: &mut [u8],
        offset: u64,
        is_header: bool,
        fetch: impl Fn(&mut [u8], u64) -> Result<()>,
    ) -> Result<()> {
        let length = buffer.len() as u64;
        check_range(file, offset, length)?;
        if length == 0 {
            return Ok(());
        }
        if length > BYTES / 2 {
            return fetch(buffer, offset);
        }
        let version = format!("{} {}", file.name(), file.stamp());
        let holds = |(object, start, bytes): &&(String, u64, Vec<u8>)| {
            *object == version && *start <= offset && offset + length <= start + bytes.len() as u64
        };
        if let Some((_, start, bytes)) = lock(&self.0).iter().find(holds) {
            return bytes.read_at(buffer, offset - start);
        }
        if !is_header {
            return fetch(buffer, offset);
        }
        let start = offset.min(file.size().saturating_sub(BYTES));
        let mut bytes = vec![0; BYTES.min(file.size()) as usize];
        fetch(&mut bytes, start)?;
        bytes.read_at(buffer, offset - start)?;
        let mut recent = lock(&self.0);
        recent.truncate(MOST_HELD - 1);
        recent.insert(0, (version, start, bytes));
        Ok(())
    }
}
