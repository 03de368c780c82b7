//! Fills one rank's tensors from a checkpoint of any framework and degrees.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::{Live, matching};
use crate::compile::{Facts, Hand, check_agreement};
use crate::convert::identify::identify;
use crate::convert::{Input, Lowered, Options, Plan, Route, encoded, known};
use crate::error::{Diagnostic, Result};
use crate::io::Inputs;
use crate::mesh::Rank;
use crate::runtime::{self, Task};

impl Plan {
    /// Fills `tensors` in place, casting to their dtypes, and reads only their bytes. It returns any warnings.
    ///
    /// Names and shapes are checked before anything is written. Replicas are not compared, since that would read
    /// other ranks' shares.
    pub fn load(
        &self,
        path: impl AsRef<Path>,
        tensors: &mut [Live],
        rank: Rank,
        options: &Options,
    ) -> Result<Vec<Diagnostic>> {
        if !options.fill.is_empty() {
            return Err(err!(Usage, "`load` fills nothing from a base model").help("convert the checkpoint first"));
        }
        let descriptions: Vec<_> = tensors.iter().map(|live| &live.description).collect();
        if let Some((plan, warning)) = self.without_unasked_layout(&descriptions, rank, options) {
            let warnings = plan.load(path.as_ref(), tensors, rank, options)?;
            return Ok([warnings, vec![warning]].concat());
        }
        let mut input = Input::open(path.as_ref(), options, Inputs::partial())?;
        let program = self.map.program()?;
        if input.checkpoint.config.is_null() {
            input.checkpoint.config = self.config.clone();
        }
        let form = self.form_of(&descriptions, rank, options)?;
        let outward = form.as_ref().map_or(&self.outward, |form| &form.plan.outward);
        let (checkpoint, circuit, warnings) = match (outward, program.layout_name()) {
            (Some(outward), Some(layout)) => {
                let (known, saved_with) = (known::all(&self.map.library)?, input.saved_with.as_ref());
                let reading = identify(&known, &input.checkpoint, saved_with, Some(layout), options)
                    .map_err(|error| encoded::explain(error, &input.checkpoint))?;
                let reading = reading.ok_or_else(|| err!(Usage, "no map leads from that framework to {layout}"))?;
                let mut warnings = [&reading.checkpoint.warnings[..], &reading.compiled.warnings].concat();
                // A run may well change its rotary base, but should know that it does.
                let facts = Facts { config: &self.config, settings: &self.settings, ..Facts::default() };
                warnings.extend(
                    check_agreement(&program, facts, &reading.config)
                        .err()
                        .map(|error| error.help("the tensors are loaded as they are").into_warning()),
                );
                // Of what the model lacks, the checkpoint may have all or nothing.
                let inward = reading.compiled.circuit;
                let outward = match &form {
                    Some(form) if form.held.inputs.tensors.len() == inward.outputs.tensors.len() => &form.held,
                    _ => outward,
                };
                warnings.extend(form.iter().flat_map(|form| form.left_out_warning(outward)));
                (reading.checkpoint, inward.then((**outward).clone())?, warnings)
            }
            _ => {
                let reverse = program.anchor == Hand::Right;
                let options = Options { reverse, set: self.settings.clone(), ..options.with_degrees(self.mesh) };
                let Route { checkpoint, circuit, .. } = Route::apply(&input.checkpoint, &self.map, &options)?;
                (checkpoint, circuit, vec![])
            }
        };
        let used: HashSet<&str> = circuit.inputs.tensors.iter().map(|(slot, _)| slot.name.as_str()).collect();
        crate::Error::all(checkpoint.faults(|name| used.contains(name)))?;

        let held = form.as_ref().map_or(&circuit, |form| &form.held);
        let pairs = matching::pair(Some(held), rank, &descriptions, options)?;
        let outputs: HashMap<_, _> = Lowered::weights(&circuit, &checkpoint, options)?.outputs.into_iter().collect();
        let (mut tasks, mut filled) = (Vec::new(), HashMap::new());
        for (live, slot) in pairs.iter().map(|(index, slot)| (&tensors[*index], slot)) {
            let tensor = live.description.share_of(&outputs[slot])?;
            match filled.insert(live.region.address(), (tensor.clone(), &slot.name)).filter(|_| tensor.bytes() > 0) {
                None => tasks.push(Task::Write { target: live.target(&tensor)?, tensor }),
                Some((first, _)) if first.is_alias_of(&tensor) => {}
                Some((_, first)) => {
                    bail!(Map, "{first} and {} share their memory, but the plan does not tie them", slot.name)
                }
            }
        }
        options.resources.progress.expect(tasks.iter().map(Task::bytes).sum());
        runtime::run(&tasks, &options.resources)?;
        input.files.check_unchanged().map(|()| warnings)
    }
}
