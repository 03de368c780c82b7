//! Universal checkpoints: `zero/<parameter>/` holds the whole master weight and moments, each in a file.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::zero::{named_groups, parameter_shapes};
use crate::error::Result;
use crate::format::Entry;
use crate::format::torch::TorchFile;
use crate::io::Location;
use crate::mesh::Grid;
use crate::store::{Checkpoint, MOMENTS, Optimizer, Request, Tensors, missing_files, state};
use crate::threads;

pub fn open(folder: &Location, model: &TorchFile, request: Request) -> Result<Checkpoint> {
    let zero = folder.join("zero");
    let open = |path: &str| TorchFile::open(request.inputs.open(&zero.join(path))?, request.inputs);
    let names: Vec<String> = zero.list()?.into_iter().filter(|entry| entry.is_folder).map(|entry| entry.name).collect();
    let buffers = parameter_shapes(model).unwrap_or_default();
    let absent = buffers.iter().flatten().filter(|(name, _)| names.binary_search(name).is_err());
    missing_files(&zero, absent.map(|(name, _)| name.clone()))?;
    // Ties, buffers and frozen parameters may have folders too, with float32 copies and no moments.
    let trained: HashSet<&String> = buffers.iter().flatten().map(|(name, _)| name).collect();
    let read_all = |names: &[&String], what: &str| {
        threads::map(names, |&name| {
            let file = open(&format!("{name}/{what}.pt"))?;
            let wrapped = file.root().get("param");
            Ok((name.clone(), file.tensor(if wrapped.is_none() { file.root() } else { wrapped }, name)?))
        })
    };

    // Buffers and frozen parameters are only in the model file.
    let mut entries: IndexMap<String, Entry> = state::entries(model, model.root().get("module"))?.into_iter().collect();
    let shapes: IndexMap<&str, &[u64]> =
        buffers.iter().flatten().map(|(name, shape)| (name.as_str(), shape.as_slice())).collect();
    // From stage 3, tensors are left flat.
    let unflatten = |(name, tensor): (String, crate::format::Stored)| match shapes.get(name.as_str()) {
        Some(shape) if tensor.shape() == [shape.iter().product::<u64>()] => Ok((name, tensor.reshape(shape)?)),
        _ => Ok::<_, crate::Error>((name, tensor)),
    };
    for master in read_all(&names.iter().collect::<Vec<_>>(), "fp32")? {
        let (name, tensor) = unflatten(master)?;
        let is_in_model = matches!(entries.get(&name), Some(Entry::Whole(own)) if own.shape() == tensor.shape());
        if trained.is_empty() || trained.contains(&name) || !is_in_model {
            entries.insert(name, Entry::Whole(tensor));
        }
    }
    for (alias, owner) in
        model.root().get("shared_params").pairs().filter_map(|(alias, owner)| alias.text().zip(owner.text()))
    {
        entries.extend(entries.get(owner).cloned().map(|entry| (alias.into(), entry)));
    }
    let mut checkpoint =
        Checkpoint::new(&super::DeepSpeed, "DeepSpeed's universal format", Grid::WHOLE, Tensors::default());
    entries
        .into_iter()
        .try_for_each(|(name, entry)| checkpoint.weights.add(name.as_str().into(), entry, model.name()))?;
    checkpoint.step = model.root().get("global_steps").count();

    let has_moments =
        |name: &&String| trained.contains(name) || zero.join(name).join("exp_avg.pt").is_file().unwrap_or(true);
    let names: Vec<&String> = names.iter().filter(|_| request.optimizer).filter(has_moments).collect();
    if let Some(first) = names.first() {
        let step = open(&format!("{first}/step.pt")).and_then(|file| file.counter(file.root())).unwrap_or_default();
        let mut optimizer = Optimizer { kind: "deepspeed", step: step.or(checkpoint.step), ..Optimizer::default() };
        for moment in MOMENTS {
            for pair in read_all(&names, moment)? {
                let (name, tensor) = unflatten(pair)?;
                optimizer.moments.tensors.insert(format!("{name}.{moment}").as_str().into(), tensor);
            }
        }
        let settings = open("optimizer_state.pt")?;
        optimizer.groups = named_groups(settings.root().get("param_groups"), &buffers);
        // mapc itself writes spare groups.
        if optimizer.groups.iter().any(|group| !group.is_empty()) {
            optimizer.groups.retain(|group| !group.is_empty());
        }
        checkpoint.optimizer = Some(optimizer);
    }
    Ok(checkpoint)
}
