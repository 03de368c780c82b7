//! Tells whether a call of `save` repeats the last one, so that all ranks come to the same answer.
//!
//! Changed tensors mean a new save. With the very same tensors, a rank that failed is trying again. One that did not
//! may be repeating with it, or be a frozen stage at the next step. So the first rank to be in doubt decides for all, in
//! a file that only one can create.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::error::Result;
use crate::format::Stored;
use crate::io::{Checksum, Location, now};
use crate::mesh::Grid;
use crate::runtime::{self, Resources, Target, Task};
use crate::store::save::Save;
use crate::threads::lock;

/// Ranks that repeat together do so at once. Later than this, and with the save whole, it is the next step.
const TOGETHER_SECONDS: f64 = 10.0;

/// How a call ended, with the [digest] of its tensors.
#[derive(Debug, Clone, Copy, Default)]
pub enum Outcome {
    #[default]
    Unknown,
    Written(u64),
    Failed(u64),
}

/// Whoever writes the part sets it.
pub type SharedOutcome = Arc<Mutex<Outcome>>;

#[derive(PartialEq)]
pub enum Verdict {
    New,
    /// This rank's part has yet to be written.
    Retry,
    /// Its part is there already.
    Written {
        is_certain: bool,
    },
    /// A copy, which writes nothing, cannot tell.
    Unknown,
}

/// Of all tensors, each given by its key and CRC, in any order.
pub fn digest<'a>(tensors: impl Iterator<Item = (&'a str, u32)>) -> u64 {
    let of = |(key, crc): (&str, u32)| {
        let seed = crc32fast::hash(key.as_bytes());
        fastrand::Rng::with_seed(u64::from(seed) << 32 | u64::from(crc)).u64(..)
    };
    tensors.map(of).fold(0, u64::wrapping_add)
}

/// The same, by reading them.
pub fn read_digest(tensors: &[(String, &Stored)], resources: &Resources) -> Result<u64> {
    let checksums: Vec<Checksum> = tensors.iter().map(|_| Checksum::default()).collect();
    let mut tasks = Vec::new();
    for ((_, tensor), checksum) in tensors.iter().zip(&checksums) {
        let sink = move |bytes: &[u8], offset: u64| {
            checksum.record(bytes, offset, usize::MAX);
            Ok(())
        };
        tasks.push(Task::Write { tensor: (*tensor).clone(), target: Target::Sink(Box::new(sink)) });
    }
    runtime::run(&tasks, resources)?;
    let crcs = tensors.iter().zip(&checksums);
    Ok(digest(crcs.map(|((key, tensor), checksum)| (key.as_str(), checksum.whole(tensor.bytes()).unwrap_or(0)))))
}

/// A process's last call.
pub struct LastCall<'a> {
    pub folder: &'a Location,
    /// How often it had repeated this save before.
    pub round: u32,
    pub outcome: &'a SharedOutcome,
    pub mesh: Grid,
    pub is_copy: bool,
}

impl LastCall<'_> {
    /// `digest` reads the present tensors, so it is called only where something went wrong or is slow.
    pub fn judge(&self, digest: &dyn Fn() -> Result<u64>) -> Result<Verdict> {
        let (file, outcome) = (self.folder.join(&format!("again-{}", self.round)), *lock(self.outcome));
        match outcome {
            Outcome::Failed(before) if digest()? == before => {
                self.folder.create_folder()?;
                file.write_if_absent(format!("repeat {}", now()).as_bytes())?;
                Ok(if repeated_at(&file).is_some() { Verdict::Retry } else { Verdict::New })
            }
            Outcome::Written(before) => self.judge_written(&file, &|| Ok(self.is_copy || digest()? == before)),
            _ => Ok(Verdict::New),
        }
    }

    fn judge_written(&self, file: &Location, is_unchanged: &dyn Fn() -> Result<bool>) -> Result<Verdict> {
        let is_decided = file.is_file().unwrap_or(false);
        let lacks_parts = Save::read(self.folder.clone())
            .is_ok_and(|save| save.any_receipt().is_some() && !save.missing(self.mesh).is_empty());
        if !(is_decided || lacks_parts) || !is_unchanged()? {
            return Ok(Verdict::New);
        }
        if !is_decided && self.is_copy {
            return Ok(Verdict::Unknown);
        }
        // Nothing shows that anyone has failed, so the missing ranks may just be slow.
        if !is_decided && file.write_if_absent(b"new").is_err() {
            return Ok(Verdict::New);
        }
        Ok(match repeated_at(file) {
            Some(_) if lacks_parts && !self.is_copy => Verdict::Written { is_certain: true },
            Some(time) if now() - time < TOGETHER_SECONDS && !self.is_copy => Verdict::Written { is_certain: false },
            Some(_) if self.is_copy => Verdict::Unknown,
            _ => Verdict::New,
        })
    }
}

/// When it was decided that the save is repeated, if it was.
fn repeated_at(file: &Location) -> Option<f64> {
    for _ in 0..100 {
        let text = file.read_text(64).ok()?;
        if !text.is_empty() {
            return text.strip_prefix("repeat ")?.parse().ok();
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    None
}
