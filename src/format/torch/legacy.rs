//! The container from before torch 1.6: five pickles, and then each storage behind its element count.

use std::collections::HashMap;
use std::sync::Arc;

use super::damaged;
use super::rebuild::storage_dtype;
use crate::error::Result;
use crate::format::pickle::{Pickle, Stop};
use crate::io::{Blob, Slice};
use crate::limits;

const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub fn has_magic(start: &[u8]) -> bool {
    start.first() == Some(&0x80) && start.windows(MAGIC.len()).any(|window| window == MAGIC)
}

type Storages = HashMap<String, Arc<dyn Blob>>;

pub fn open(blob: &Arc<dyn Blob>) -> Result<(Pickle, Storages)> {
    let ([_, _, system, object, keys], mut offset) = pickles(&**blob)?;
    if system.root().get("little_endian").plain() == Some(false.into()) {
        bail!(Checkpoint, "{} was saved on a big-endian machine", blob.name());
    }
    let sizes = object.persistent_ids().filter_map(|id| Some((id.at(2).key()?, storage_dtype(id.at(1))?.size())));
    let (sizes, mut storages): (HashMap<_, _>, _) = (sizes.collect(), Storages::new());
    for key in keys.root().items().map(|key| key.key().unwrap_or_default()) {
        let size = sizes.get(&key).ok_or_else(|| damaged(&**blob, format!("the storage `{key}` has no known type")))?;
        let mut count = [0; 8];
        blob.peek_at(&mut count, offset)?;
        let bytes = u64::from_le_bytes(count).saturating_mul(*size);
        storages.insert(
            key.clone(),
            Arc::new(Slice::new(format!("{} (storage {key})", blob.name()), blob.clone(), offset + 8, bytes)?),
        );
        offset += 8 + bytes;
    }
    Ok((object, storages))
}

/// Nothing says how long the pickles are, so ever more of the file is tried.
fn pickles(blob: &dyn Blob) -> Result<([Pickle; 5], u64)> {
    let most = blob.size().min(limits::PICKLE_BYTES);
    let mut length = most.min(1 << 20);
    loop {
        let bytes = blob.read_range(0, length)?;
        let mut rest = &bytes[..];
        let mut next = || Pickle::parse(&mut rest);
        match (|| Ok([next()?, next()?, next()?, next()?, next()?]))() {
            Ok(pickles) => return Ok((pickles, length - rest.len() as u64)),
            Err(Stop::Truncated) if length < most => length = most.min(4 * length),
            Err(Stop::Truncated) if length < blob.size() => {
                return Err(limits::exceeded(blob.name(), format!("{} for a pickle", crate::text::size(most))));
            }
            Err(stop) => return Err(stop.about(blob.name(), |cause| damaged(blob, cause))),
        }
    }
}
