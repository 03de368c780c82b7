//! What a later run has to know of a finished file, wherever that is kept.

use serde::{Deserialize, Serialize};

use super::Job;
use super::losses::Loss;
use crate::io::Coverage;
use crate::plan::file::digest;

#[derive(Serialize, Deserialize)]
pub struct Receipt<T> {
    /// What shows that the file is intact.
    pub proof: T,
    /// From [`sources`].
    pub sources: String,
    /// What had been read of inputs whose own checksums were still open.
    inputs: Coverage,
    largest_loss: Option<Loss>,
}

/// A digest of which files the inputs are. The job's id has only their paths, sizes and times.
pub fn sources(job: Job) -> String {
    digest(job.inputs.identities().join("\n").as_bytes())
}

impl<T: Serialize> Receipt<T> {
    pub fn to_bytes(job: Job, sources: &str, proof: T) -> Vec<u8> {
        let (inputs, largest_loss) = (job.inputs.coverage(), job.losses.largest_so_far());
        serde_json::to_vec(&Self { proof, sources: sources.into(), inputs, largest_loss }).unwrap_or_default()
    }

    /// Counts what the earlier run had seen.
    pub fn take_over(&self, job: Job) {
        job.inputs.absorb(&self.inputs);
        job.losses.absorb(self.largest_loss.as_ref());
    }
}
