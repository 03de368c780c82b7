//! Gathers, splits and renames tensors in memory.

use super::Live;
use crate::convert::{Input, Lowered, Options, Plan, Route, Way, encoding};
use crate::dtype::DType;
use crate::error::{Diagnostic, Error, Result};
use crate::mesh::{Grid, Slot};
use crate::runtime::{self, Task, overflow};
use crate::store::Checkpoint;
use crate::store::save::Extent;

/// A plan bound to its inputs. The caller makes room for the outputs, wherever it wants them.
pub struct Transform<'a> {
    lowered: Lowered,
    options: Options,
    warnings: Vec<Diagnostic>,
    inputs: std::marker::PhantomData<&'a [Live<'a>]>,
}

impl Plan {
    /// Binds the plan to the tensors of all ranks, each marked with [`Live::on`].
    pub fn transform<'a>(&self, inputs: &'a [Live<'a>], options: &Options) -> Result<Transform<'a>> {
        options.check()?;
        if options.base.is_some() {
            return Err(err!(Usage, "tensors in memory have no base model").help("leave `base` out"));
        }
        let mesh = if self.gathers(options) { self.mesh } else { Grid::WHOLE };
        let mut checkpoint = Checkpoint::in_memory(mesh, Default::default());
        for live in inputs {
            let slot = &live.description.slot;
            if !mesh.contains(slot.rank)
                || live.description.extent != Extent::Whole
                || checkpoint.weights.tensors.insert(slot.clone(), live.source()).is_some()
            {
                bail!(Usage, "{} is given twice, only in part, or on a rank that {mesh} does not have", slot.name);
            }
        }
        checkpoint.weights.mark_placeholders(None);
        let leftovers = options.leftovers()?;
        Error::all(checkpoint.faults(|name| !leftovers.drop.is_match(name) && !leftovers.keep.is_match(name)))?;
        let options = self.bind(&mut checkpoint, options)?;
        let (mut input, mut options) = (Input::of(checkpoint), options);
        if options.dequantize {
            encoding::dequantise(&mut input, &options)?;
        }
        if options.quantises() {
            options = encoding::prepare(&mut input, Way::Plan(self), &options)?;
        }
        let route = Route::apply(&input.checkpoint, &self.map, &options)?;
        let mut lowered = Lowered::new(&route, &options)?;
        encoding::finish(&input, &route, &mut lowered, &options)?;
        lowered.equalities.extend(input.derivation.equalities.iter().cloned());
        let encoded = lowered.encoded.iter().chain(&input.derivation.encoded);
        let warnings = route.warnings.into_iter().chain(encoded.flat_map(|encoded| encoded.warnings.clone())).collect();
        Ok(Transform { lowered, warnings, options, inputs: std::marker::PhantomData })
    }
}

impl Transform<'_> {
    /// The rank, name, dtype and shape of each output.
    pub fn outputs(&self) -> impl Iterator<Item = (&Slot, DType, &[u64])> {
        self.lowered.outputs.iter().map(|(slot, tensor)| (slot, tensor.dtype, tensor.shape()))
    }

    /// Fills those outputs that `targets` name, compares the inputs' replicas, and returns any warnings.
    pub fn run(&self, targets: &mut [Live]) -> Result<Vec<Diagnostic>> {
        let outputs: std::collections::HashMap<_, _> =
            self.lowered.outputs.iter().map(|(slot, tensor)| (slot, tensor)).collect();
        let mut tasks: Vec<Task> = self.lowered.checks(self.options.first_replica);
        for live in targets.iter() {
            let (slot, shape) = (&live.description.slot, &live.description.whole_shape);
            let output = outputs.get(slot).filter(|output| output.shape() == shape);
            let tensor =
                live.description.share_of(output.ok_or_else(|| {
                    err!(Usage, "the plan has no output {} {shape:?} on {:?}", slot.name, slot.rank)
                })?)?;
            tasks.extend(overflow::second_pass(&tensor));
            tasks.push(Task::Write { target: live.target(&tensor)?, tensor });
        }
        runtime::run(&tasks, &self.options.resources)?;
        Ok(self.warnings.iter().chain(&self.lowered.warnings).cloned().chain(self.lowered.drift()).collect())
    }
}
