//! Ranks and grids as plans and saves store them. Released files have these shapes, so only optional fields may be added.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::mesh;

#[derive(Serialize, Deserialize)]
pub struct Grid {
    tp: u32,
    pp: u32,
    ep: u32,
    vp: u32,
    /// Since version 2 of both formats.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    axes: Vec<(String, u32)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    lines: Vec<Vec<String>>,
}

impl From<mesh::Grid> for Grid {
    fn from(grid: mesh::Grid) -> Self {
        let mut stored = Self { tp: grid.tp, pp: grid.pp, ep: grid.ep, vp: grid.vp, axes: vec![], lines: vec![] };
        if !grid.is_plain() {
            stored.axes = grid.further.iter().flatten().map(|(name, degree)| (name.to_string(), *degree)).collect();
            stored.lines = grid.lines().iter().map(|line| line.iter().map(ToString::to_string).collect()).collect();
        }
        stored
    }
}

impl Grid {
    pub fn load(&self) -> Result<mesh::Grid> {
        let mut grid = mesh::Grid { tp: self.tp, pp: self.pp, ep: self.ep, vp: self.vp, ..mesh::Grid::WHOLE };
        for (name, degree) in &self.axes {
            grid = grid.with_axis(name, *degree)?;
        }
        let lines = self.lines.iter().filter(|line| !line.is_empty());
        let lines: Vec<Vec<&str>> = lines.map(|line| line.iter().map(String::as_str).collect()).collect();
        if lines.is_empty() { grid } else { grid.arranged(&lines)? }.checked()
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rank {
    #[serde(skip_serializing_if = "is_zero")]
    vp: u32,
    #[serde(skip_serializing_if = "is_zero")]
    pp: u32,
    #[serde(skip_serializing_if = "is_zero")]
    ep: u32,
    #[serde(skip_serializing_if = "is_zero")]
    tp: u32,
}

fn is_zero(n: &u32) -> bool {
    *n == 0
}

impl From<mesh::Rank> for Rank {
    fn from(mesh::Rank { vp, pp, ep, tp }: mesh::Rank) -> Self {
        Self { vp, pp, ep, tp }
    }
}

impl From<Rank> for mesh::Rank {
    fn from(Rank { vp, pp, ep, tp }: Rank) -> Self {
        Self { vp, pp, ep, tp }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Slot {
    name: String,
    rank: Rank,
}

impl From<&mesh::Slot> for Slot {
    fn from(slot: &mesh::Slot) -> Self {
        Self { name: slot.name.clone(), rank: slot.rank.into() }
    }
}

impl From<Slot> for mesh::Slot {
    fn from(slot: Slot) -> Self {
        Self::new(slot.name, slot.rank.into())
    }
}
