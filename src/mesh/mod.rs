//! Parallel degrees, and a tensor's place among them.

mod grid;
mod listing;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use grid::{Axes, AxisName, Grid};
pub use listing::{Listing, Shape};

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
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tp {}", self.tp)?;
        let others = [("pp", self.pp), ("ep", self.ep), ("vp", self.vp)];
        others.iter().filter(|(_, degree)| *degree != 1).try_for_each(|(name, degree)| write!(f, ", {name} {degree}"))
    }
}

/// A position in a [`Mesh`]. Where a map has further axes, [`Plan::rank`](crate::Plan::rank) finds it.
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
