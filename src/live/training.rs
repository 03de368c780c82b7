//! What a trainer saves and resumes besides its weights.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Live;
use crate::error::{Diagnostic, Result};
use crate::mesh::Slot;
use crate::store::MOMENTS;
use crate::store::receipt::Kind;

/// The ending of a master weight's name.
pub(super) const MASTER: &str = "master";

/// Weights that share their learning rate and its kin.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ParameterGroup {
    /// Under torch's names, such as `lr`, `betas`, `eps` and `weight_decay`.
    pub settings: Map<String, Value>,
    /// The weights.
    pub members: Vec<Slot>,
}

/// One process's share of Adam's state.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Adam<'a> {
    /// Each is named `<weight>.exp_avg`, `<weight>.exp_avg_sq` or `<weight>.master`, and all are written.
    ///
    /// [`Live::on`] gives the weight's rank. Where ranks have copies of a weight and share out its state, all name the first.
    pub tensors: &'a [Live<'a>],
    /// Their members have the same ranks.
    pub groups: Vec<ParameterGroup>,
    /// Nothing, if none of its weights has taken a step.
    pub step: Option<u64>,
}

/// What [`Plan::save_training`](crate::Plan::save_training) writes besides the weights.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Training<'a> {
    /// All processes give one, or none does.
    pub optimizer: Option<Adam<'a>>,
    /// Anything further, such as a scheduler's state.
    pub state: BTreeMap<String, Vec<u8>>,
    /// The number of data-parallel copies, if each has something of its own to write. Otherwise only the first writes.
    pub copies: Option<u32>,
}

/// What [`Plan::load_training`](crate::Plan::load_training) is to restore besides the weights.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Wanted<'a, 'l> {
    /// Tensors to fill, named as those of [`Adam`] are.
    pub optimizer: Option<&'a mut [Live<'l>]>,
    /// The entries that the saved state must have. With nothing, it is not read.
    pub state: Option<Vec<String>>,
    /// The number of data-parallel copies; by default one.
    pub copies: Option<u32>,
}

/// What it has found, besides the tensors.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Resumed {
    /// Adam's.
    pub step: Option<u64>,
    /// With this process's weights as members.
    pub groups: Vec<ParameterGroup>,
    /// The weights that have no saved moments. Theirs have been zeroed.
    pub without_moments: Vec<Slot>,
    /// This process's entries.
    #[serde(skip)]
    pub state: BTreeMap<String, Vec<u8>>,
    /// Those among them in which the saved processes differed, and which were matched by this one's coordinates.
    pub matched: Vec<String>,
    /// Entries in which the saved processes differed, and for which this process has no match among those.
    pub unmatched: Vec<String>,
    /// What the caller should hear.
    pub warnings: Vec<Diagnostic>,
}

/// What one of the optimizer's tensors is, and the name of its weight.
pub(super) fn kind_and_weight<'l>(live: &'l Live) -> Result<(Kind, &'l str)> {
    let name = &live.description.slot.name;
    match name.rsplit_once('.') {
        Some((weight, MASTER)) => Ok((Kind::Master, weight)),
        Some((weight, moment)) if MOMENTS.contains(&moment) => Ok((Kind::Moment, weight)),
        _ => {
            Err(err!(Usage, "{name} is none of Adam's tensors")
                .help("end its name in .exp_avg, .exp_avg_sq or .master"))
        }
    }
}
