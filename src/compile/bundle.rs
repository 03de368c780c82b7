//! The tensors that one use of a rule works on: a tuple at each point of a grid of ranks and indices.

use std::collections::BTreeMap;

use smallvec::{SmallVec, smallvec};

use super::gates::Builder;
use super::operation::{Along, Located, Operation};
use crate::error::Result;
use crate::mesh::Grid;
use crate::plan::{Wire, Wires};

/// A position on a bundle's axes.
pub type Point = SmallVec<[u64; 2]>;

#[derive(Debug, Clone, Default)]
pub struct Bundle {
    pub axes: Vec<Along>,
    /// In order of position.
    pub cells: SmallVec<[(Point, Wires); 1]>,
}

/// The number of ranks on a mesh axis.
pub fn degree(mesh: Grid, along: &Along) -> Option<u64> {
    match along {
        Along::Axis(axis) => mesh.degree(axis).map(u64::from),
        Along::Pp => Some(mesh.stages().into()),
        Along::Tuple | Along::Index(_) => None,
    }
}

impl Bundle {
    pub fn of_one(wire: Wire) -> Self {
        Self { axes: vec![], cells: smallvec![(Point::new(), smallvec![wire])] }
    }

    /// `mesh` is the one that divisions spread tensors over.
    pub fn apply(mut self, located: &Located, mesh: Grid, builder: &mut Builder) -> Result<Self> {
        let operation = &located.operation;
        match operation {
            Operation::Join(Along::Tuple, joint, parts) => {
                for (_, tuple) in &mut self.cells {
                    *tuple = smallvec![builder.join(tuple, &joint.for_members(1)?[0], parts)?];
                }
            }
            Operation::Divide(Along::Tuple, joint, parts) => {
                for (_, tuple) in &mut self.cells {
                    *tuple = builder.divide(tuple[0], &joint.for_members(1)?[0], parts, None)?;
                }
            }
            Operation::Join(along, joint, parts) => {
                let Some(axis) = self.axes.iter().position(|axis| axis == along) else {
                    return Err(err!(Map, "there is no `{along}` to work over here").help(
                        "an axis is tp, pp, ep, one that the map declares, or a capture that only one side of the rule has; each is used once",
                    ));
                };
                self.axes.remove(axis);
                let mut rows = BTreeMap::<Point, Vec<Wires>>::new();
                for (mut position, tuple) in std::mem::take(&mut self.cells) {
                    position.remove(axis);
                    rows.entry(position).or_default().push(tuple);
                }
                for (position, row) in rows {
                    let member = |member: usize| row.iter().map(|tuple| tuple[member]).collect::<Vec<_>>();
                    let joints = joint.for_members(row[0].len())?;
                    let joined =
                        joints.iter().enumerate().map(|(index, joint)| builder.join(&member(index), joint, parts));
                    self.cells.push((position, joined.collect::<Result<_>>()?));
                }
            }
            Operation::Divide(along, joint, parts) => {
                if self.axes.contains(along) {
                    bail!(Map, "these tensors are spread over `{along}` already");
                }
                self.axes.push(along.clone());
                for (position, tuple) in std::mem::take(&mut self.cells) {
                    let (joints, count) = (joint.for_members(tuple.len())?, degree(mesh, along));
                    let divided =
                        tuple.iter().zip(&joints).map(|(&wire, joint)| builder.divide(wire, joint, parts, count));
                    let divided = divided.collect::<Result<Vec<_>>>()?;
                    if divided.iter().any(|parts| parts.len() != divided[0].len()) {
                        bail!(Map, "the tensors of the tuple differ in their length along `{along}`");
                    }
                    for index in 0..divided[0].len() {
                        let position = position.iter().copied().chain([index as u64]).collect();
                        self.cells.push((position, divided.iter().map(|parts| parts[index]).collect()));
                    }
                }
            }
            _ => {
                for (member, wire) in self.cells.iter_mut().flat_map(|(_, tuple)| tuple.iter_mut().enumerate()) {
                    if located.only.as_ref().is_none_or(|only| only.contains(&member)) {
                        *wire = builder.transform(operation, *wire)?;
                    }
                }
            }
        }
        Ok(self)
    }
}
