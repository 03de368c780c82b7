//! Tensors that record which part of a larger one they are: DTensor and FSDP1's ShardedTensor.

use super::TorchFile;
use super::rebuild::{dtype, faulty};
use crate::error::Result;
use crate::format::pickle::Ref;
use crate::format::{Entry, Shard};
use crate::limits;

impl TorchFile<'_> {
    pub(super) fn dtensor(&self, arguments: Ref, state: Ref, depth: usize) -> Result<Entry> {
        let slot = |name| {
            [state, state.at(0), state.at(1)].into_iter().map(|slots| slots.get(name)).find(|value| !value.is_none())
        };
        let (Some(local), Some(spec)) = (slot("_local_tensor"), slot("_spec")) else {
            return Err(self.damaged("a DTensor lacks its data"));
        };
        let shape = self.shape(arguments.at(2))?;
        let local = match self.call(local.class_name(), local.arguments(), depth + 1)?.whole() {
            Ok(local) => local,
            Err(fault) => return Ok(faulty(dtype(arguments.at(1)).unwrap_or(crate::DType::F32), shape, fault)),
        };
        let mesh = spec.get("mesh");
        let Some(coordinate) = mesh.get("_coordinate_on_dim").counts() else {
            // This rank is not in the tensor's mesh.
            return Ok(Entry::Shard(Shard { dtype: local.dtype, shape, boxes: vec![], position: None }));
        };
        let sizes = mesh_shape(mesh).filter(|sizes| {
            sizes.len() == coordinate.len() && sizes.iter().zip(&coordinate).all(|(size, at)| at < size)
        });
        let sizes = sizes
            .filter(|sizes| limits::elements(sizes).is_ok())
            .ok_or_else(|| self.damaged("a DTensor's mesh is unreadable"))?;
        let placements: Vec<Ref> = spec.get("placements").items().collect();
        // Without a strided shard to say otherwise, the mesh's axes have to cut in their own order.
        let is_in_order = placements.iter().any(|one| one.class_name() == "_StridedShard")
            || spec
                .get("shard_order")
                .items()
                .filter_map(|entry| entry.arguments().at(1).counts())
                .all(|axes| axes.is_sorted());
        match own_box(&shape, &placements, &sizes, &coordinate)
            .filter(|_| is_in_order)
            .filter(|(_, size)| size == local.shape() || local.bytes() == 0 && size.contains(&0))
        {
            Some((start, _)) => {
                let (dtype, boxes) = (local.dtype, Some((start, local)).filter(|(_, local)| local.bytes() > 0));
                Ok(Entry::Shard(Shard {
                    dtype,
                    shape,
                    boxes: boxes.into_iter().collect(),
                    position: Some((coordinate, sizes)),
                }))
            }
            None => {
                let names = crate::text::list(placements.iter().map(|placement| placement.class_name()), 8);
                let fault = err!(Checkpoint, "is a DTensor whose placements ({names}) mapc cannot put together");
                Ok(faulty(
                    local.dtype,
                    shape,
                    fault.help("redistribute it to Shard or Replicate, or save with torch.distributed.checkpoint"),
                ))
            }
        }
    }

    /// The state is the local shards, and then the metadata of the whole.
    pub(super) fn sharded_tensor(&self, state: Ref, depth: usize) -> Result<Entry> {
        let (shape, properties) = (self.shape(state.at(1).get("size"))?, state.at(1).get("tensor_properties"));
        let dtype =
            dtype(properties.state().at(0)).ok_or_else(|| self.damaged("a ShardedTensor has no known dtype"))?;
        let mut boxes = Vec::new();
        for shard in state.at(0).items() {
            let (start, local) = (self.shape(shard.get("metadata").get("shard_offsets"))?, shard.get("tensor"));
            match self.call(local.class_name(), local.arguments(), depth + 1)?.whole() {
                Ok(local) => boxes.push((start, local)),
                Err(fault) => return Ok(faulty(dtype, shape, fault)),
            }
        }
        Ok(Entry::Shard(Shard { dtype, shape, boxes, position: None }))
    }
}

/// Older releases keep a tensor of ranks. Newer ones keep a layout, whose axes may be products.
fn mesh_shape(mesh: Ref) -> Option<Vec<u64>> {
    if mesh.get("_layout").is_none() {
        return mesh.get("mesh").arguments().at(2).counts();
    }
    let shape = mesh.get("_layout").get("shape");
    let axis = |size: Ref| size.count().or_else(|| limits::elements(&size.counts()?).ok());
    shape.count().map_or_else(|| shape.items().map(axis).collect(), |size| Some(vec![size]))
}

/// The start and size of what the rank at `coordinate` holds.
fn own_box(shape: &[u64], placements: &[Ref], mesh: &[u64], coordinate: &[u64]) -> Option<(Vec<u64>, Vec<u64>)> {
    let dim = |axis: usize| placements[axis].get("dim").count().map(|dim| dim as usize);
    let split_factor = |axis: usize| placements[axis].get("split_factor").count().unwrap_or(1);
    if placements.len() != mesh.len()
        || placements.iter().any(|one| !["Shard", "_StridedShard", "Replicate"].contains(&one.class_name()))
    {
        return None;
    }
    // A strided shard cuts what the later axes of the mesh have cut already, as FSDP does to tensor-parallel pieces.
    let mut order: Vec<usize> = (0..mesh.len()).filter(|&axis| placements[axis].class_name() != "Replicate").collect();
    order.sort_by_key(|&axis| split_factor(axis) > 1);
    let (mut start, mut size) = (vec![0; shape.len()], shape.to_vec());
    for (turn, &axis) in order.iter().enumerate() {
        let later_but_cut_first = order[..turn].iter().filter(|&&other| other > axis && dim(other) == dim(axis));
        if later_but_cut_first.map(|&other| mesh[other]).product::<u64>() != split_factor(axis) {
            return None;
        }
        let dim = dim(axis).filter(|dim| *dim < shape.len())?;
        let each = size[dim].div_ceil(mesh[axis]);
        let first = (each * coordinate[axis]).min(size[dim]);
        (start[dim], size[dim]) = (start[dim] + first, each.min(size[dim] - first));
    }
    Some((start, size))
}
