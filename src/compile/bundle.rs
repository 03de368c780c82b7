//! The tensors that one use of a rule works on: a tuple at each point of a grid of ranks and indices.

use std::collections::BTreeMap;

use super::gates::Builder;
use super::operation::{Along, Located, Operation};
use crate::error::Result;
use crate::mesh::Grid;
use crate::plan::Wire;

#[derive(Debug, Clone, Default)]
pub struct Bundle {
    pub axes: Vec<Along>,
    /// By position on `axes`.
    pub cells: BTreeMap<Vec<u64>, Vec<Wire>>,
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
    /// `mesh` is the one that divisions spread tensors over.
    pub fn apply(mut self, located: &Located, mesh: Grid, builder: &mut Builder) -> Result<Self> {
        let operation = &located.operation;
        match operation {
            Operation::Join(Along::Tuple, joint, parts) => {
                for tuple in self.cells.values_mut() {
                    *tuple = vec![builder.join(tuple, &joint.for_members(1)?[0], parts)?];
                }
            }
            Operation::Divide(Along::Tuple, joint, parts) => {
                for tuple in self.cells.values_mut() {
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
                let mut rows = BTreeMap::<Vec<u64>, Vec<Vec<Wire>>>::new();
                for (mut position, tuple) in std::mem::take(&mut self.cells) {
                    position.remove(axis);
                    rows.entry(position).or_default().push(tuple);
                }
                for (position, row) in rows {
                    let member = |member: usize| row.iter().map(|tuple| tuple[member]).collect::<Vec<_>>();
                    let joints = joint.for_members(row[0].len())?;
                    let joined =
                        joints.iter().enumerate().map(|(index, joint)| builder.join(&member(index), joint, parts));
                    self.cells.insert(position, joined.collect::<Result<_>>()?);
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
                        self.cells.insert(
                            [&position[..], &[index as u64]].concat(),
                            divided.iter().map(|parts| parts[index]).collect(),
                        );
                    }
                }
            }
            _ => {
                for (member, wire) in self.cells.values_mut().flat_map(|tuple| tuple.iter_mut().enumerate()) {
                    if located.only.as_ref().is_none_or(|only| only.contains(&member)) {
                        *wire = builder.transform(operation, *wire)?;
                    }
                }
            }
        }
        Ok(self)
    }
}
