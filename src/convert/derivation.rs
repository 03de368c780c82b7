//! What has been done to an input's tensors before a map sees them, and what that leaves for later steps.

use serde::Serialize;
use serde_json::Value;

use super::Equality;
use super::lora::Lora;
use super::quantised::{Decoded, Encoded};
use crate::compile::Settings;

#[derive(Default)]
pub struct Derivation {
    /// They run while the output is written.
    pub equalities: Vec<Equality>,
    /// The quantised weights that the dense ones stand for, if their codes are to follow them through the map.
    pub moving: Option<Decoded>,
    /// What was quantised before the map.
    pub encoded: Option<Encoded>,
    pub lora: Option<Lora>,
    /// If the output is PEFT's folder.
    pub adapter_config: Option<Value>,
    /// The choices of the base's files, where it was merged in the form that a loaded model has.
    pub stored_form: Settings,
    /// Counts of weights.
    pub dequantised: usize,
    pub merged: usize,
    /// The input's tensors that are in no map's way any more.
    pub dropped: Vec<String>,
    /// The reading by which it has been brought to its layout already.
    pub read_as: Option<String>,
    /// The files that those maps are written in.
    pub map_files: Vec<String>,
    /// It has Hugging Face's names, whichever it had before.
    pub is_restarted: bool,
    /// All that its values depend on besides the files, so that a run resumes only its own work.
    pub recipe: Vec<Value>,
}

impl Derivation {
    pub fn note(&mut self, what: impl Serialize) {
        self.recipe.extend(serde_json::to_value(what).ok());
    }
}
