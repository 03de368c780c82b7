//! Writes a universal checkpoint, from which ZeRO resumes at any stage and on any number of ranks.

use serde_json::{Map, Value};

use crate::dtype::DType;
use crate::error::{Diagnostic, Result};
use crate::format::pickle::Py;
use crate::mesh::Rank;
use crate::store::optimizer::SETTINGS;
use crate::store::{Content, Group, MOMENTS, Optimizer, OutputFile, Store, Traits, names};
use crate::tensor::Tensor;
use crate::text;

/// The first release with universal checkpoints for all stages. The loader asks only that it is not very old.
const VERSION: &str = "0.14.5";
const STATES: [&str; 3] = ["fp32", MOMENTS[0], MOMENTS[1]];

/// It is read as DeepSpeed's other forms are.
pub struct Universal;

impl Store for Universal {
    fn traits(&self) -> Traits {
        Traits {
            has_step_folders: true,
            is_for_resuming: true,
            ..Traits::new("universal", "DeepSpeed's universal format")
        }
    }

    fn lay_out(&self, content: &Content, _largest: u64) -> Result<Vec<OutputFile>> {
        let (optimizer, step) = content.resumed(self)?;
        let global_step = content.step.unwrap_or(step);
        let tag = format!("global_step{global_step}");
        let counter = Py::Tensor(Tensor::computed(&[step as f64], DType::F32, &[]));
        let (mut files, mut shapes, mut untrained) = (Vec::new(), Vec::new(), Vec::new());
        for (name, weight) in content.tensors_of(Rank::default()) {
            let Some(states) = optimizer.in_float32(&name, &weight) else {
                untrained.push((name, Py::Tensor(weight)));
                continue;
            };
            if name.contains(['/', '\0']) || name.starts_with('.') || name.is_empty() {
                return Err(err!(Usage, "`{name}` cannot be the name of a folder, as each weight's must be here")
                    .help("rename it with a map"));
            }
            for (state, tensor) in STATES.into_iter().zip(states) {
                let fields = Py::dict([("cat_dim", Py::Int(0)), ("param", Py::Tensor(tensor))]);
                files.push(OutputFile::torch(format!("{tag}/zero/{name}/{state}.pt"), &fields));
            }
            files.push(OutputFile::torch(format!("{tag}/zero/{name}/step.pt"), &counter));
            shapes.push((name, Py::size(weight.shape())));
        }
        let settings = optimizer_state(optimizer, step, shapes.len());
        files.push(OutputFile::torch(format!("{tag}/zero/optimizer_state.pt"), &settings));
        let model = Py::dict([
            ("module", Py::dict(untrained)),
            ("param_shapes", Py::List(vec![Py::dict(shapes)])),
            ("shared_params", Py::Dict(vec![])),
            ("lr_scheduler", Py::None),
            ("skipped_steps", Py::Int(0)),
            ("global_steps", global_step.into()),
            ("dp_world_size", Py::Int(1)),
            ("mp_world_size", Py::Int(1)),
        ]);
        // Stage 3 looks for the second name, and the others for the first.
        for prefix in ["", "zero_pp_rank_0_"] {
            files.push(OutputFile::torch(format!("{tag}/{prefix}mp_rank_00_model_states.pt"), &model));
        }
        files.push(OutputFile::bytes("latest_universal", tag));
        Ok(files)
    }

    fn on_resuming(&self, content: &Content) -> Option<Diagnostic> {
        let optimizer = content.optimizer.as_ref()?;
        let common = optimizer.common_settings();
        let own = SETTINGS.into_iter().filter(|key| !common.contains_key(*key));
        let lost = text::list(own.chain(["the scheduler", "the loss scale", "random state", "the data loader"]), 8);
        let mut warning = err!(Usage: LostValues, "a resumed run has to bring these itself: {lost}")
            .note("at stage 3, torch's own Adam needs fused=True")
            .help("set checkpoint.load_universal, and pass load_lr_scheduler_states=False to load_checkpoint");
        if let Some(note) = optimizer.note_on_decay() {
            warning = warning.note(note);
        }
        let weights = content.tensors_of(Rank::default());
        let untrained = weights.iter().filter(|(name, weight)| optimizer.in_float32(name, weight).is_none());
        let untrained = text::list_folded(untrained.map(|(name, _)| name.as_str()), 4);
        if !untrained.is_empty() {
            warning =
                warning.note(format!("of the tensors without moments, DeepSpeed loads only buffers: {untrained}"));
        }
        Some(warning.into_warning())
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        let is_own = match path {
            [_, "zero", "optimizer_state.pt"] => true,
            [_, "zero", _, file] => {
                file.strip_suffix(".pt").is_some_and(|state| state == "step" || STATES.contains(&state))
            }
            _ => false,
        };
        (is_own && names::is_step(path[0])).then(|| path[0].to_owned())
    }
}

/// Stages 1 and 2 match groups by position, and pass over the weights of any that the file lacks. Stage 3 gives all
/// groups the settings of the first. So there are as many groups as a run can have, each with what all agree on.
fn optimizer_state(optimizer: &Optimizer, step: u64, weights: usize) -> Py {
    let mut common: Map<String, Value> = optimizer.common_settings();
    common.retain(|key, _| SETTINGS.contains(&key.as_str()) || key == "initial_lr");
    let group =
        |buffers: Vec<Py>| Py::dict(Group::pickled(&common).into_iter().chain([("params".into(), Py::List(buffers))]));
    let first = group(vec![Py::Int(0)]);
    let groups = [first.clone()].into_iter().chain((1..weights).map(|_| group(vec![])));
    // Stage 3 hands this very object to all its buffers. A tensor would then be counted up once for each of them.
    let state = Py::Dict(vec![(Py::Int(0), Py::dict([("step", step.into())]))]);
    Py::dict([
        ("param_groups", Py::List(groups.collect())),
        ("optimizer_state_dict", Py::dict([("state", state), ("param_groups", Py::List(vec![first]))])),
        ("ds_version", VERSION.into()),
    ])
}
