//! Equal runs of several blobs, read as one. A tensor spread over 1,024 ZeRO ranks stays one piece.

use std::sync::Arc;

use super::{Blob, check_range};
use crate::error::Result;

pub struct Striped {
    /// Each blob, and where its part starts.
    pub parts: Arc<[(Arc<dyn Blob>, u64)]>,
    /// The run is this far into every part.
    pub shift: u64,
    pub run: u64,
    /// It may end inside any run; the rest is padding.
    pub size: u64,
}

impl Blob for Striped {
    fn name(&self) -> &str {
        self.parts[0].0.name()
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, mut buffer: &mut [u8], mut offset: u64) -> Result<()> {
        check_range(self, offset, buffer.len() as u64)?;
        while !buffer.is_empty() {
            let ((blob, start), within) = (&self.parts[(offset / self.run) as usize], offset % self.run);
            let (here, rest) = buffer.split_at_mut(buffer.len().min((self.run - within) as usize));
            blob.read_at(here, start + self.shift + within)?;
            (offset, buffer) = (offset + here.len() as u64, rest);
        }
        Ok(())
    }

    fn is_remote(&self) -> bool {
        self.parts[0].0.is_remote()
    }
}
