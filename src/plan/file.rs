//! The `.plan` file: a line `mapc-plan <version> <SHA-256 of the rest>`, and then JSON.

use std::sync::Arc;

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::{Circuit, stored};
use crate::error::{Result, SourceFile};
use crate::limits;
use crate::mesh::Grid;

pub const MAGIC: &str = "mapc-plan ";
/// Version 2 has further axes and tensors' own dtypes, and its maps may use blocks and records.
/// Version 3 leaves out the circuit, which follows from the rest and grows with the model and the ranks.
const VERSION: u64 = 3;

pub struct PlanFile {
    /// The map's name, and the source that has it.
    pub map: String,
    pub file: Option<String>,
    /// Circuits are built from these and the config.
    pub sources: Vec<SourceFile>,
    pub config: Value,
    pub mesh: Grid,
    pub settings: Map<String, Value>,
    /// The variants that it was compiled with.
    pub choices: Map<String, Value>,
    pub reverse: bool,
    pub has_layout: bool,
    /// From the layout to the framework, in a file that has it.
    pub circuit: Option<Arc<Circuit>>,
}

pub fn digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn encode(plan: PlanFile) -> Result<Vec<u8>> {
    let body = serde_json::to_string(&stored::Plan::new(plan))
        .map_err(|error| err!(Map, "cannot encode the plan: {error}"))?;
    Ok(format!("{MAGIC}{VERSION} {}\n{body}\n", digest(body.as_bytes())).into_bytes())
}

pub fn decode(bytes: &[u8]) -> Result<PlanFile> {
    let damaged = |cause: &dyn std::fmt::Display| {
        err!(Map: Damaged, "the plan is damaged: {cause}").help("copy it again, or make it anew with `mapc compile`")
    };
    let parts = std::str::from_utf8(bytes)
        .ok()
        .and_then(|text| text.trim_start_matches('\u{feff}').strip_prefix(MAGIC)?.split_once('\n'));
    let (header, body) = parts
        .ok_or_else(|| err!(Map, "this is not a plan").help("`mapc compile MAP --config FILE -o PLAN` makes one"))?;
    let mut words = header.split_whitespace();
    match words.next().and_then(|version| version.parse::<u64>().ok()) {
        Some(1..=VERSION) => {}
        Some(version) => {
            return Err(err!(
                Map: NewerVersion,
                "the plan is in version {version} of the format, and this mapc reads up to {VERSION}"
            )
            .fact("version", version)
            .help("install a newer mapc"));
        }
        None => return Err(damaged(&"it has no version")),
    }
    // Line ends do not count, since version control may change them.
    if words.next() != Some(&digest(body.trim().as_bytes())) {
        return Err(damaged(&"its checksum is wrong"));
    }
    let plan: stored::Plan = serde_json::from_str(body).map_err(|error| damaged(&error))?;
    let plan = plan.load().map_err(|error| damaged(&error.message()))?;
    let has_config = plan.config.is_null() || plan.config.is_object();
    if !has_config
        || plan.sources.len() > 1024
        || plan.sources.iter().any(|source| source.text.len() as u64 > limits::MAP_BYTES)
    {
        return Err(damaged(&"its config or maps are impossible"));
    }
    plan.circuit.iter().try_for_each(|circuit| circuit.validate())?;
    Ok(plan)
}
