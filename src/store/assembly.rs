//! Puts together what several files hold under one name: boxes become one tensor, and copies are noted for comparison.

use std::collections::HashMap;

use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::format::{Entry, Shard, Stored};
use crate::io::Location;
use crate::mesh::{Rank, Slot};
use crate::tensor::Tensor;
use crate::text;
use crate::view::View;

/// Two stored copies of a tensor, or of a box of it, which must be equal.
#[derive(Clone)]
pub struct Replica {
    pub name: String,
    pub tensors: [Stored; 2],
    /// Where the second is.
    pub place: String,
}

#[derive(Clone, Default)]
pub struct Tensors {
    /// A faulty one is here too, as zeros, so that it can be listed.
    pub tensors: IndexMap<Slot, Stored>,
    /// Each message continues a sentence that begins with the tensor's name.
    pub faults: Vec<(Slot, Error)>,
    pub replicas: Vec<Replica>,
}

/// A file's name and entries.
pub type FileEntries = (String, Vec<(String, Entry)>);

impl Tensors {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(|slot| slot.name.as_str())
    }

    pub fn dtypes(&self) -> impl Iterator<Item = (&str, crate::DType)> + Clone {
        self.tensors.iter().map(|(slot, tensor)| (slot.name.as_str(), tensor.dtype))
    }

    /// A second tensor in one slot is a replica, found at `place`.
    pub fn insert(&mut self, slot: Slot, tensor: Stored, place: &str) -> Result<()> {
        match self.tensors.get(&slot) {
            Some(first) => self.replicate(&slot.name, [first.clone(), tensor], place),
            None => {
                self.tensors.insert(slot, tensor);
                Ok(())
            }
        }
    }

    fn replicate(&mut self, name: &str, tensors: [Stored; 2], place: &str) -> Result<()> {
        let [a, b] = tensors.each_ref().map(|tensor| format!("{} {:?}", tensor.dtype, tensor.shape()));
        if a != b {
            return Err(err!(Checkpoint, "{name} is stored twice, as {a} and, in {place}, as {b}")
                .help("the files may be from different saves"));
        }
        self.replicas.push(Replica { name: name.into(), tensors, place: place.into() });
        Ok(())
    }

    pub fn add(&mut self, slot: Slot, entry: Entry, file: &str) -> Result<()> {
        match entry {
            Entry::Whole(tensor) => self.insert(slot, tensor, file),
            Entry::Shard(shard) => self.join(slot, vec![(file, shard)]),
            Entry::Faulty { dtype, shape, fault } => {
                self.tensors.entry(slot.clone()).or_insert(Tensor::zeros(dtype, &shape));
                self.faults.push((slot, fault.note(format!("it is in {file}"))));
                Ok(())
            }
        }
    }

    /// Adds files that together hold one rank's tensors.
    pub fn add_files(&mut self, rank: Rank, files: Vec<FileEntries>) -> Result<()> {
        let (names, contents): (Vec<_>, Vec<_>) = files.into_iter().unzip();
        if !contents.iter().flatten().any(|(_, entry)| matches!(entry, Entry::Shard(_))) {
            self.tensors.reserve(contents.iter().map(Vec::len).sum());
            for (file, entries) in names.iter().zip(contents) {
                entries.into_iter().try_for_each(|(name, entry)| self.add(Slot::new(name, rank), entry, file))?;
            }
            return Ok(());
        }
        // A name's boxes have to be together before it can be added.
        let mut by_name = IndexMap::<String, Vec<(&str, Entry)>>::new();
        for (file, entries) in names.iter().zip(contents) {
            entries.into_iter().for_each(|(name, entry)| by_name.entry(name).or_default().push((file, entry)));
        }
        for (name, entries) in by_name {
            let (slot, mut shards) = (Slot::new(name, rank), Vec::new());
            for (file, entry) in entries {
                match entry {
                    Entry::Shard(shard) => shards.push((file, shard)),
                    other => self.add(slot.clone(), other, file)?,
                }
            }
            if self.faults.last().is_none_or(|(faulty, _)| *faulty != slot) {
                self.join(slot, shards)?;
            }
        }
        Ok(())
    }

    pub fn join(&mut self, slot: Slot, shards: Vec<(&str, Shard)>) -> Result<()> {
        let Some((first_file, Shard { dtype, shape, .. })) = shards.first().cloned() else { return Ok(()) };
        check_positions(&shards)?;
        let mut boxes = IndexMap::<Vec<u64>, Stored>::new();
        for (file, shard) in shards {
            for (start, part) in shard.boxes.into_iter().filter(|(_, part)| part.bytes() > 0) {
                let inside = |axis: usize| start[axis].saturating_add(part.shape()[axis]) <= shape[axis];
                let has_axes = (start.len(), part.shape().len()) == (shape.len(), shape.len());
                if (&shard.shape, part.dtype) != (&shape, dtype) || !has_axes || !(0..shape.len()).all(inside) {
                    return Err(err!(
                        Checkpoint,
                        "the part of {} in {file} does not fit the {dtype} {shape:?} of {first_file}",
                        slot.name
                    )
                    .help("the files may be from different saves"));
                }
                match boxes.get(&start) {
                    Some(first) => self.replicate(&slot.name, [first.clone(), part], file)?,
                    None => drop(boxes.insert(start, part)),
                }
            }
        }
        boxes.sort_unstable_keys();
        let held = boxes.values().fold(0u64, |sum, part| sum.saturating_add(part.view.elements()));
        let view = View::assemble(&shape, boxes.into_iter().map(|(start, part)| (start, part.view)));
        if held != view.elements() || !view.covers_each_element_once() {
            let fault = err!(Checkpoint, "is incomplete: its chunks leave a gap or overlap")
                .note(format!("they hold {held} elements, and {shape:?} has {}", view.elements()))
                .help("a rank's file or chunk is missing; every rank must save, not only rank 0");
            return self.add(slot, Entry::Faulty { dtype, shape, fault }, first_file);
        }
        self.insert(slot, Tensor { dtype, view }, first_file)
    }

    pub fn rename(&mut self, rename: &dyn Fn(&str) -> String) -> Result<()> {
        for (slot, tensor) in std::mem::take(&mut self.tensors) {
            self.insert(Slot::new(rename(&slot.name), slot.rank), tensor, &slot.name)?;
        }
        self.faults.iter_mut().for_each(|(slot, _)| slot.name = rename(&slot.name));
        self.replicas.iter_mut().for_each(|replica| replica.name = rename(&replica.name));
        Ok(())
    }

    /// Under ZeRO-3, a parameter that is not in use is a tensor of shape `[0]`.
    pub fn mark_placeholders(&mut self, folder: Option<&Location>) {
        let is_placeholder = |tensor: &Stored| tensor.shape() == [0] && tensor.dtype.is_castable();
        let slots: Vec<Slot> =
            self.tensors.iter().filter(|(_, tensor)| is_placeholder(tensor)).map(|(slot, _)| slot.clone()).collect();
        if slots.is_empty() {
            return;
        }
        let help = match folder.and_then(super::deepspeed::partitions_near) {
            Some(partitions) => format!("the weights are in the partitions that lie alongside: convert {partitions} instead"),
            None => "save again, on every rank: with DeepSpeed's engine.save_checkpoint or save_16bit_model, or in ColossalAI \
                     from engine.model, built with shard_param=True".into(),
        };
        let fault = err!(Checkpoint, "is empty: it has the shape [0], and its values are not in the file")
            .note("it was saved from under ZeRO-3, where parameters are placeholders until they are gathered")
            .note("if it is meant to be empty, --keep or --drop it")
            .help(help);
        self.faults.extend(slots.into_iter().map(|slot| (slot, fault.clone())));
    }
}

/// A mesh that has a place for every file must not have two in one place.
fn check_positions(shards: &[(&str, Shard)]) -> Result<()> {
    let mut seen = HashMap::new();
    for (file, shard) in shards {
        let position = shard.position.as_ref().filter(|(_, mesh)| mesh.iter().product::<u64>() >= shards.len() as u64);
        if let Some((coordinate, other)) =
            position.and_then(|(coordinate, _)| Some((coordinate, seen.insert(coordinate, file)?)))
        {
            return Err(err!(
                Checkpoint,
                "{other} and {file} are both from the rank at ({}) of the mesh",
                text::list(coordinate, 8)
            )
            .help("one was copied over the other, so a rank's share is missing; fetch that file again"));
        }
    }
    Ok(())
}
