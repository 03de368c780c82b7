//! Fills one rank's tensors from a checkpoint of any framework and degrees.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::training::{ParameterGroup, Resumed, Wanted, kind_and_weight};
use super::{Live, Process, matching};
use crate::compile::{Facts, Hand, Parameter, check_agreement};
use crate::convert::identify::identify;
use crate::convert::optimizer::Ways;
use crate::convert::{Form, Input, Lowered, Options, Plan, Route, encoded, moments};
use crate::error::{Diagnostic, Result};
use crate::format::Stored;
use crate::io::Inputs;
use crate::mesh::{Rank, Slot};
use crate::plan::Circuit;
use crate::runtime::{self, Task};
use crate::store::receipt::Kind;
use crate::store::training_state::Run;
use crate::store::{Checkpoint, MOMENTS, Optimizer};
use crate::tensor::Tensor;
use crate::{text, threads};

/// The way from a checkpoint to the tensors of a plan's ranks.
struct Inward<'a> {
    checkpoint: Cow<'a, Checkpoint>,
    weights: Circuit,
    moments: Option<Circuit>,
    parameters: Vec<Parameter>,
    left_out: Vec<String>,
    warnings: Vec<Diagnostic>,
}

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
        self.load_training(path, tensors, Wanted::default(), rank.into(), options).map(|resumed| resumed.warnings)
    }

    /// As [`Plan::load`], with the optimizer and further state.
    pub fn load_training(
        &self,
        path: impl AsRef<Path>,
        tensors: &mut [Live],
        wanted: Wanted,
        process: Process,
        options: &Options,
    ) -> Result<Resumed> {
        if !options.fill.is_empty() {
            return Err(err!(Usage, "`load` fills nothing from a base model").help("convert the checkpoint first"));
        }
        let (rank, descriptions): (_, Vec<_>) = (process.rank, tensors.iter().map(|live| &live.description).collect());
        if let Some((plan, warning)) = self.without_unasked_layout(&descriptions, rank, options) {
            let mut resumed = plan.load_training(path.as_ref(), tensors, wanted, process, options)?;
            resumed.warnings.push(warning);
            return Ok(resumed);
        }
        let (optimizer, with_state) = (wanted.optimizer.is_some(), wanted.state.is_some());
        let options = &Options { optimizer, with_state, ..options.clone() };
        let mut input = Input::open(path.as_ref(), options, Inputs::partial())?;
        threads::release_freed_memory();
        if input.checkpoint.config.is_null() {
            input.checkpoint.config = self.config.clone();
        }
        let form = self.form_of(&descriptions, rank, options)?;
        let Inward { checkpoint, weights: circuit, moments, parameters, left_out, warnings } =
            self.inward(&input, form.as_deref(), rank, options)?;
        let used: HashSet<&str> = circuit.inputs.tensors.iter().map(|(slot, _)| slot.name.as_str()).collect();
        crate::Error::all(checkpoint.faults(|name| used.contains(name)))?;
        let held = form.as_ref().map_or(&circuit, |form| &form.held);
        let pairs = matching::pair(Some(held), rank, &descriptions, options)?;

        let mut resumed = Resumed { warnings, ..Resumed::default() };
        self.read_state(&checkpoint, &wanted, process, &mut resumed)?;
        let mut lowered = Lowered::weights(&circuit, &checkpoint, options)?;
        let ways = Ways { weights: &circuit, moments: moments.as_ref(), parameters: &parameters, left_out: &left_out };
        lowered.carry_optimizer(&checkpoint, &ways, options)?;
        let weights: HashMap<_, _> = lowered.outputs.into_iter().collect();
        let optimizer = lowered.optimizer.unwrap_or_default();

        let mut filling = Filling::default();
        for (live, slot) in pairs.iter().map(|(index, slot)| (&tensors[*index], slot)) {
            // A model in another dtype than the saved one is nearer to the run with the master's values.
            let master = optimizer.masters.tensors.get(slot).filter(|_| weights[slot].dtype != live.description.dtype);
            filling.add(live, master.unwrap_or(&weights[slot]))?;
        }
        if let Some(lives) = wanted.optimizer {
            let own: Vec<&Slot> = pairs.iter().map(|(_, slot)| slot).collect();
            resumed.without_moments = filling.add_optimizer(lives, &own, &weights, &optimizer)?;
            resumed.warnings.extend(narrowing(lives, &optimizer));
            (resumed.step, resumed.groups) = (optimizer.step, groups_of(&own, &optimizer));
        }
        options.resources.progress.expect(filling.tasks.iter().map(Task::bytes).sum());
        runtime::run_share(&filling.tasks, &options.resources)?;
        input.files.check_unchanged().map(|()| resumed)
    }

    fn inward<'a>(
        &'a self,
        input: &'a Input,
        form: Option<&Form>,
        rank: Rank,
        options: &Options,
    ) -> Result<Inward<'a>> {
        let program = self.map.program()?;
        let share = form.map_or(self, |form| &form.plan).share(rank)?;
        let (Some(share), Some(layout)) = (share, program.layout_name()) else {
            let reverse = program.anchor == Hand::Right;
            let options = Options { reverse, set: self.settings.clone(), ..options.with_degrees(self.mesh) };
            let Route { checkpoint, circuit, parameters, left_out, .. } =
                Route::apply(&input.checkpoint, &self.map, &options)?;
            let warnings = if options.optimizer { checkpoint.warnings.clone() } else { vec![] };
            return Ok(Inward { checkpoint, weights: circuit, moments: None, parameters, left_out, warnings });
        };
        let (known, saved_with) = (input.search.known(Some(&self.map.library))?, input.saved_with.as_ref());
        let options = &Options { needs: share.needs.clone(), ..options.clone() };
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
        let mut moments = moments::inward(&reading, options)?;
        let (checkpoint, read) = (reading.checkpoint, reading.compiled);
        let outward = match (form, &share.needs) {
            // Of what the model lacks, the checkpoint may have all or nothing.
            (Some(form), _) if form.held.inputs.tensors.len() == read.circuit.outputs.tensors.len() => &form.held,
            (_, Some(needs)) if needs.are_of(read.layout_digest) => {
                moments.iter_mut().for_each(|circuit| circuit.keep_outputs(|slot| needs.contains(&slot.name)));
                &share.circuit
            }
            // The checkpoint is of another model, and joining it to the whole plan says how.
            (_, Some(_)) => self.whole()?.unwrap_or(&share.circuit),
            (_, None) => &share.circuit,
        };
        warnings.extend(form.and_then(|form| form.left_out_warning(outward)));
        let weights = read.circuit.then((**outward).clone())?;
        let moments = moments.map(|inward| inward.then((**outward).clone())).transpose()?;
        Ok(Inward { checkpoint, weights, moments, parameters: read.parameters, left_out: read.leftovers, warnings })
    }

    fn read_state(&self, checkpoint: &Checkpoint, wanted: &Wanted, process: Process, into: &mut Resumed) -> Result<()> {
        let Some(required) = &wanted.state else { return Ok(()) };
        let saved: Vec<&str> = checkpoint.state.iter().flat_map(|state| state.names()).collect();
        let missing = text::list(required.iter().filter(|name| !saved.contains(&name.as_str())), 8);
        if !missing.is_empty() {
            let present = if saved.is_empty() { "none".into() } else { text::list(&saved, 12) };
            return Err(err!(Checkpoint, "the checkpoint has no state for {missing}")
                .note(format!("of the state that `save` takes, it has {present}"))
                .help("leave those out of `state`, and set them yourself"));
        }
        let Some(state) = &checkpoint.state else { return Ok(()) };
        let own = process.among(wanted.copies.unwrap_or(1))?;
        for name in saved {
            match state.read(name, Run { mesh: self.mesh, width: own.shards }, own.rank, own.shard)? {
                Some(bytes) => {
                    into.state.insert(name.into(), bytes);
                    into.matched.extend(state.differs_between_processes(name).then(|| name.into()));
                }
                None => into.unmatched.push(name.into()),
            }
        }
        Ok(())
    }
}

/// The copies into live tensors. Memory that has several names is filled once.
#[derive(Default)]
struct Filling<'a> {
    tasks: Vec<Task<'a>>,
    filled: HashMap<usize, (Stored, &'a str)>,
}

impl<'a> Filling<'a> {
    fn add(&mut self, live: &'a Live, whole: &Stored) -> Result<()> {
        let (name, tensor) = (&live.description.slot.name, live.description.share_of(whole)?);
        if tensor.bytes() == 0 {
            return Ok(());
        }
        match self.filled.insert(live.region.address(), (tensor.clone(), name)) {
            None => self.tasks.push(Task::Write { target: live.target(&tensor)?, tensor }),
            Some((first, _)) if first.is_alias_of(&tensor) => {}
            Some((_, first)) => bail!(Map, "{first} and {name} share their memory, but the plan does not tie them"),
        }
        Ok(())
    }

    /// Returns those of the `own` weights whose moments are wanted and were not saved.
    fn add_optimizer(
        &mut self,
        lives: &'a [Live],
        own: &[&Slot],
        weights: &HashMap<Slot, Stored>,
        optimizer: &Optimizer,
    ) -> Result<Vec<Slot>> {
        let own: HashMap<(&str, u32), &Slot> =
            own.iter().map(|slot| ((slot.name.as_str(), slot.rank.vp), *slot)).collect();
        let (mut absent, mut found) = (Vec::new(), HashSet::new());
        for live in lives {
            let ((kind, weight), named) = (kind_and_weight(live)?, &live.description.slot);
            let Some(&slot) = own.get(&(weight, named.rank.vp)) else { continue };
            let saved = match kind {
                Kind::Master => optimizer.masters.tensors.get(slot).or(weights.get(slot)),
                _ => optimizer.moments.tensors.get(&Slot::new(&named.name, slot.rank)),
            };
            if kind == Kind::Moment && saved.is_some() {
                found.insert(live.description.identity);
            }
            match saved {
                Some(whole) if whole.shape() == live.description.whole_shape => self.add(live, whole)?,
                Some(whole) => bail!(
                    Usage,
                    "{} is {:?}, and its weight {:?}",
                    named.name,
                    live.description.whole_shape,
                    whole.shape()
                ),
                None => absent.push((live, slot)),
            }
        }
        // A tied weight may have had its moments under its other name.
        absent.retain(|(live, _)| !found.contains(&live.description.identity));
        for (live, _) in &absent {
            if !self.filled.contains_key(&live.region.address()) {
                self.add(live, &Tensor::zeros(live.description.dtype, &live.description.whole_shape))?;
            }
        }
        let is_first = |live: &Live| live.description.slot.name.ends_with(MOMENTS[0]);
        Ok(absent.into_iter().filter(|(live, _)| is_first(live)).map(|(_, slot)| slot.clone()).collect())
    }
}

/// An optimizer that works in 16 bits cannot go on exactly from one that did not. In float16, small moments vanish.
fn narrowing(lives: &[Live], saved: &Optimizer) -> Option<Diagnostic> {
    let narrowest = lives.iter().map(|live| live.description.dtype).min_by_key(|dtype| dtype.size())?;
    let narrowest_saved = saved.moments.tensors.values().map(|moment| moment.dtype.size()).min()?;
    (narrowest.size() < narrowest_saved).then(|| {
        err!(Usage: LostValues, "the saved moments and weights are rounded to {narrowest}, in which this optimizer works")
            .help("keep the model in float32, or use an optimizer that has master weights")
            .into_warning()
    })
}

fn groups_of(own: &[&Slot], optimizer: &Optimizer) -> Vec<ParameterGroup> {
    let mut groups = Vec::new();
    for group in &optimizer.groups {
        let names: HashSet<&String> = group.members.iter().collect();
        let slots: HashSet<&Slot> = group.slots.iter().collect();
        let is_for_all = group.is_empty() && optimizer.groups.len() == 1;
        let members =
            own.iter().copied().filter(|slot| is_for_all || names.contains(&slot.name) || slots.contains(slot));
        groups.push(ParameterGroup { settings: group.settings.clone(), members: members.cloned().collect() });
    }
    groups
}
