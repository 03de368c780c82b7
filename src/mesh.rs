//! Parallel degrees, and a tensor's place among them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::limits;

/// How many ways a model is split. Data parallelism is absent, because it changes no tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mesh {
    /// Tensor-parallel degree.
    pub tp: u32,
    /// Pipeline stages.
    pub pp: u32,
    /// Expert-parallel degree.
    pub ep: u32,
    /// Virtual stages in each pipeline stage.
    pub vp: u32,
}

impl Default for Mesh {
    fn default() -> Self {
        Self::WHOLE
    }
}

impl Mesh {
    /// No parallelism.
    pub const WHOLE: Self = Self { tp: 1, pp: 1, ep: 1, vp: 1 };

    pub(crate) fn checked(self) -> Result<Self> {
        let ranks = [self.tp, self.pp, self.ep, self.vp].iter().fold(1u64, |n, &d| n.saturating_mul(d.into()));
        if !(1..=limits::RANKS).contains(&ranks) {
            bail!(Usage, "degrees must be at least 1 and make at most {} ranks, unlike {self}", limits::RANKS);
        }
        Ok(self)
    }

    /// Pipeline stages, virtual ones included.
    pub(crate) fn stages(self) -> u32 {
        self.pp * self.vp
    }

    /// The rank that has `stage`, counting stages in the order that a batch passes them.
    pub(crate) fn rank(self, tp: u32, stage: u32, ep: u32) -> Rank {
        Rank { tp, pp: stage % self.pp, ep, vp: stage / self.pp }
    }

    pub(crate) fn stage_of(self, rank: Rank) -> u32 {
        rank.vp * self.pp + rank.pp
    }

    /// One rank for each process, with `tp` changing fastest. Virtual stages share a process.
    pub(crate) fn processes(self) -> impl Iterator<Item = Rank> {
        (0..self.tp * self.ep * self.pp)
            .map(move |n| self.rank(n % self.tp, n / self.tp / self.ep, n / self.tp % self.ep))
    }

    pub(crate) fn contains(self, rank: Rank) -> bool {
        rank.tp < self.tp && rank.pp < self.pp && rank.ep < self.ep && rank.vp < self.vp
    }

    /// "tp 1, pp 0": the coordinates of `rank` on the axes that are in use.
    pub(crate) fn describe(self, rank: Rank) -> String {
        let axes =
            [("tp", self.tp, rank.tp), ("pp", self.pp, rank.pp), ("ep", self.ep, rank.ep), ("vp", self.vp, rank.vp)];
        let used: Vec<_> = axes.iter().filter(|axis| axis.1 > 1).map(|(name, _, at)| format!("{name} {at}")).collect();
        if used.is_empty() { "0".into() } else { used.join(", ") }
    }

    /// A slot's name, with its rank if there are several.
    pub(crate) fn label(self, slot: &Slot) -> String {
        if self == Self::WHOLE {
            slot.name.clone()
        } else {
            format!("{} (rank {})", slot.name, self.describe(slot.rank))
        }
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tp {}", self.tp)?;
        let others = [("pp", self.pp), ("ep", self.ep), ("vp", self.vp)];
        others.iter().filter(|(_, degree)| *degree != 1).try_for_each(|(name, degree)| write!(f, ", {name} {degree}"))
    }
}

/// A position in a [`Mesh`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Rank {
    /// Virtual stage within the pipeline stage.
    #[serde(skip_serializing_if = "is_zero")]
    pub vp: u32,
    /// Pipeline stage.
    #[serde(skip_serializing_if = "is_zero")]
    pub pp: u32,
    /// Expert-parallel rank.
    #[serde(skip_serializing_if = "is_zero")]
    pub ep: u32,
    /// Tensor-parallel rank.
    #[serde(skip_serializing_if = "is_zero")]
    pub tp: u32,
}

fn is_zero(n: &u32) -> bool {
    *n == 0
}

/// One rank's tensor of one name.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Slot {
    /// Its key in the state dict.
    pub name: String,
    /// The rank that holds it.
    pub rank: Rank,
}

impl Slot {
    /// The tensor `name` on `rank`.
    pub fn new(name: impl Into<String>, rank: Rank) -> Self {
        Self { name: name.into(), rank }
    }
}

impl From<&str> for Slot {
    fn from(name: &str) -> Self {
        Self::new(name, Rank::default())
    }
}
