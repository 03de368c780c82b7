//! A route applied to its checkpoint's tensors: the outputs as copies to be made, and the comparisons to go with them.

use std::collections::HashSet;
use std::sync::Mutex;

use indexmap::IndexMap;

use super::optimizer::Ways;
use super::quantised::Encoded;
use super::{Options, Route, casting};
use crate::error::{Code, Diagnostic, Error, Result};
use crate::format::Stored;
use crate::mesh::{Grid, Slot};
use crate::plan::{Casting, Circuit, Role, Trimmed};
use crate::runtime::{Source, Task, cpu, sample};
use crate::store::{Checkpoint, Optimizer, Tensors};
use crate::text;
use crate::threads::lock;

/// Two stored tensors that have to be equal.
#[derive(Clone)]
pub struct Equality {
    pub name: String,
    tensors: [Stored; 2],
    /// The message if they are not, and whether they are tied under two names.
    complaint: String,
    is_tie: bool,
    /// The config says already that the embeddings are not tied, so the tie is another.
    has_untied_head: bool,
    /// No layout says that they are copies, so they may be shares of one tensor.
    is_assumed: bool,
    /// What to do if they differ, where they are no ranks' copies.
    help: Option<&'static str>,
    /// `--replicas first` may take the first.
    is_excusable: bool,
}

impl Equality {
    /// Of tensors that an output can have only one of. They have one shape and dtype.
    pub fn required(name: &str, tensors: [Stored; 2], complaint: String, help: &'static str) -> Self {
        Self { help: Some(help), is_excusable: false, ..Self::of_copies(name, tensors, complaint) }
    }

    pub fn excusable(self) -> Self {
        Self { is_excusable: true, ..self }
    }

    fn of_copies(name: &str, tensors: [Stored; 2], complaint: String) -> Self {
        Self {
            name: name.into(),
            tensors,
            complaint,
            is_tie: false,
            has_untied_head: false,
            is_assumed: false,
            help: None,
            is_excusable: true,
        }
    }

    pub fn error(&self) -> Error {
        let error = err!(Checkpoint: CopiesDiffer, "{}", self.complaint);
        if let Some(help) = self.help {
            return error.help(help);
        }
        if self.is_tie && self.has_untied_head {
            return error.help("if the copy is merely stale, a choice of the map may pass over it: see `mapc list --json`, and use --from-set");
        }
        error.help(if self.is_tie {
            "if they were trained apart, add --from-set tie_word_embeddings=false"
        } else if self.is_assumed {
            "they may be the ranks' shares of one tensor: name the model that training started from with --base, or \
             write a map. --replicas first is only for true copies that have drifted apart"
        } else {
            "the files may be from different steps, or the ranks drifted apart; --replicas first takes the first and reports the difference"
        })
    }

    /// Whether they are matrices that have too little in common to be drifted copies.
    fn is_of_shares(&self) -> Result<bool> {
        let [first, second] = &self.tensors;
        let is_telling = self.is_assumed && !self.is_tie && first.shape().len() > 1 && first.dtype.is_castable();
        Ok(is_telling && sample::sampled_similarity(first, second)? < sample::RELATED)
    }

    pub fn task<'a>(&self, differs: impl Fn(&[u8], &[u8]) -> Result<()> + Send + Sync + 'a) -> Task<'a> {
        Task::Compare { tensors: self.tensors.clone(), differs: Box::new(differs) }
    }

    /// Those that the store found, for the tensors that `matters`.
    pub fn of_replicas(tensors: &Tensors, matters: impl Fn(&str) -> bool) -> impl Iterator<Item = Self> {
        tensors.replicas.iter().filter(move |replica| matters(&replica.name)).map(|replica| {
            let complaint =
                format!("the copies of {} differ: the one in {} is not like the first", replica.name, replica.place);
            Self::of_copies(&replica.name, replica.tensors.clone(), complaint)
        })
    }
}

#[derive(Default)]
pub struct Lowered {
    pub outputs: Vec<(Slot, Stored)>,
    pub optimizer: Option<Optimizer>,
    pub equalities: Vec<Equality>,
    /// Each with the name of the first input in it.
    pub trimmed: Vec<(String, Trimmed<Source>)>,
    pub cast: usize,
    /// The output's, if its weights have been quantised or their codes moved.
    pub quantization_config: Option<serde_json::Value>,
    pub encoded: Option<Encoded>,
    pub warnings: Vec<Diagnostic>,
    /// The largest difference between the replicas of each tensor, where they may differ.
    drift: Mutex<IndexMap<String, f64>>,
}

impl Lowered {
    pub fn weights(circuit: &Circuit, checkpoint: &Checkpoint, options: &Options) -> Result<Self> {
        let (mut lowered, weights) = (Self::default(), &checkpoint.weights);
        let outputs = circuit.outputs.tensors.iter().map(|(slot, _)| slot.name.as_str());
        let casting;
        (casting, lowered.warnings) =
            casting::plan(weights.dtypes(), outputs, &circuit.own_dtypes, &checkpoint.config, options)?;
        (lowered.outputs, lowered.cast) =
            lowered.lower(circuit, |slot| weights.tensors.get(slot), Role::Weights, &casting)?;
        if lowered.outputs.len() != circuit.outputs.tensors.len() {
            bail!(Map, "the plan needs tensors that the checkpoint lacks");
        }
        for equality in &mut lowered.equalities {
            equality.has_untied_head = checkpoint.config["tie_word_embeddings"] == false;
        }
        let used: HashSet<&str> = circuit
            .inputs
            .tensors
            .iter()
            .filter(|_| !weights.replicas.is_empty())
            .map(|(slot, _)| slot.name.as_str())
            .collect();
        lowered.equalities.extend(Equality::of_replicas(weights, |name| used.contains(name)));
        Ok(lowered)
    }

    pub fn new(route: &Route, options: &Options) -> Result<Self> {
        let mut lowered = Self::weights(&route.circuit, &route.checkpoint, options)?;
        let is_assumed =
            !route.is_checked && route.source == crate::compile::IDENTITY && route.checkpoint.mesh != Grid::WHOLE;
        for equality in &mut lowered.equalities {
            equality.is_assumed = is_assumed;
            if options.first_replica && equality.is_of_shares()? {
                return Err(equality.error().note("their values are unrelated, so the first is not the whole"));
            }
        }
        lowered.carry_optimizer(&route.checkpoint, &Ways::of(route), options)?;
        lowered.suit_store(route.store, options);
        Ok(lowered)
    }

    pub(super) fn lower<'t>(
        &mut self,
        circuit: &Circuit,
        find: impl Fn(&Slot) -> Option<&'t Stored>,
        role: Role,
        casting: &Casting,
    ) -> Result<(Vec<(Slot, Stored)>, usize)> {
        let inputs = &circuit.inputs;
        let lowering =
            circuit.lower(inputs.tensors.iter().map(|(slot, _)| find(slot).cloned()).collect(), role, casting)?;
        for comparison in lowering
            .comparisons
            .into_iter()
            .filter(|comparison| !comparison.tensors[0].is_alias_of(&comparison.tensors[1]))
        {
            let [first, second] = comparison.inputs.map(|input| &inputs.tensors[input].0);
            let is_tie = first.name != second.name;
            let what = match role {
                Role::Weights => "",
                Role::Moments => "the moments of ",
                Role::Masters => "the master weights of ",
            };
            let relation = if is_tie { "are tied, but differ" } else { "should be copies, but differ" };
            let complaint = format!("{what}{} and {} {relation}", inputs.mesh.label(first), inputs.mesh.label(second));
            self.equalities
                .push(Equality { is_tie, ..Equality::of_copies(&second.name, comparison.tensors, complaint) });
        }
        for trimmed in lowering.trimmed.into_iter().filter(|_| role == Role::Weights) {
            let name = inputs.tensors.get(trimmed.input).map_or("a tensor", |(slot, _)| &slot.name);
            self.trimmed.push((name.into(), trimmed));
        }
        let outputs = circuit
            .outputs
            .tensors
            .iter()
            .zip(lowering.outputs)
            .filter_map(|((slot, _), tensor)| Some((slot.clone(), tensor?)));
        Ok((outputs.collect(), lowering.cast))
    }

    /// With `first_replica`, differences are noted and do not fail.
    pub fn checks(&self, first_replica: bool) -> Vec<Task<'_>> {
        let check = |equality| {
            Equality::task(equality, move |a, b| {
                if !first_replica || !equality.is_excusable {
                    return Err(equality.error());
                }
                let dtype = equality.tensors[0].dtype;
                let largest =
                    cpu::numbers(a, dtype).zip(cpu::numbers(b, dtype)).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
                let mut drift = lock(&self.drift);
                let known = drift.entry(equality.name.clone()).or_default();
                *known = known.max(largest);
                Ok(())
            })
        };
        self.equalities.iter().map(check).collect()
    }

    /// After the checks have run.
    pub fn drift(&self) -> Option<Diagnostic> {
        let mut drift = lock(&self.drift);
        drift.sort_keys();
        let (worst, largest) = drift.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
        let names = text::list_folded(drift.keys().map(String::as_str), 6);
        Some(
            Diagnostic::warning(format!(
                "the copies of {names} differ, by up to {largest:.3e} in {worst}; the first of each was taken"
            ))
            .coded(Code::CopiesDiffer),
        )
    }
}
