//! Adam's state in `torch_dist`, in the form that Megatron calls `fully_reshardable`: laid out as the weights are.

use serde_json::{Map, Value, json};

use super::{common_fields, distributed, tracker, traits};
use crate::error::{Diagnostic, Result};
use crate::format::pickle::{Py, Ref};
use crate::mesh::Rank;
use crate::store::dcp::Dcp;
use crate::store::optimizer::unusable;
use crate::store::{Checkpoint, Content, Group, MOMENTS, Optimizer, OutputFile, Store, Traits};

const PREFIX: &str = "optimizer.state.";
/// The distributed optimizer's name for a master weight, and the plain one's.
const MASTERS: [&str; 2] = ["param", "fp32_param"];
const SHARDING: &str = "fully_reshardable";

pub fn read(dcp: &Dcp, common: Option<Ref>, checkpoint: &Checkpoint) -> Result<Option<Optimizer>> {
    let (mut moments, mut masters) = (Vec::new(), Vec::new());
    for key in dcp.keys() {
        match key.split_once(PREFIX).and_then(|(_, rest)| rest.split_once('.')) {
            Some((moment, weight)) if MOMENTS.contains(&moment) => moments.push((key, format!("{weight}.{moment}"))),
            Some((state, weight)) if MASTERS.contains(&state) => masters.push((key, weight.into())),
            _ => {}
        }
    }
    if moments.is_empty() {
        if dcp.keys().any(|key| key.contains("optimizer.distributed.")) {
            return Err(unusable("it is in dp_reshardable buckets, which name no parameters")
                .note("Megatron's fully_reshardable form can be carried"));
        }
        return Ok(None);
    }
    // With an optimizer of their own for the experts, there is a numbered state for each.
    let outer = common.map(|common| common.get("optimizer"));
    let states = outer.into_iter().flat_map(|outer| [outer].into_iter().chain(outer.pairs().map(|(_, inner)| inner)));
    let saved: Vec<Ref> = states.flat_map(|state| state.get("optimizer").get("param_groups").items()).collect();
    let step = saved.iter().find_map(|group| group.get("step").count()).or(checkpoint.step);
    // The groups do not list their members, so only what all agree on is known of any weight.
    let mut settings = Group::common_settings(&saved.into_iter().map(Group::read).collect::<Vec<_>>());
    settings.shift_remove("step");
    let groups = if settings.is_empty() { vec![] } else { vec![Group { settings, ..Group::default() }] };
    let mut masters = dcp.load(&masters)?;
    // Under `store_param_remainders` these are only the low halves of float32 values.
    if masters.dtypes().any(|(_, dtype)| !dtype.is_castable()) {
        masters = Default::default();
    }
    Ok(Some(Optimizer { kind: "megatron", moments: dcp.load(&moments)?, masters, groups, step }))
}

/// It is read as any `torch_dist` is.
pub struct FullyReshardable;

/// What Megatron's files record of a run, and another framework's do not.
struct Run {
    lr: f64,
    min_lr: f64,
    weight_decay: f64,
    global_batch_size: u64,
}

impl Run {
    fn of(content: &Content, optimizer: &Optimizer) -> Result<Self> {
        let largest =
            |key: &str| optimizer.groups.iter().filter_map(|group| group.settings.get(key)?.as_f64()).reduce(f64::max);
        let number = |key: &str, recorded: Option<f64>| {
            let found = match content.settings.get(key) {
                Some(stated) => stated.as_f64().or_else(|| stated.as_str()?.parse().ok()),
                None => recorded.or(content.args[key].as_f64()),
            };
            found.filter(|number: &f64| number.is_finite() && *number >= 0.0).ok_or_else(|| {
                err!(Usage, "Megatron needs a number for the run's {key}, which the input does not record")
                    .help(format!("add --set {key}=N, with the value that Megatron will be started with"))
            })
        };
        let global_batch_size = number("global_batch_size", None)?;
        if global_batch_size < 1.0 || global_batch_size.fract() != 0.0 {
            bail!(Usage, "a global_batch_size is a whole number of samples, unlike {global_batch_size}");
        }
        Ok(Self {
            lr: number("lr", largest("max_lr").or(largest("initial_lr")).or(largest("lr")))?,
            min_lr: number("min_lr", largest("min_lr").or(content.args["min_lr"].as_f64()).or(Some(0.0)))?,
            weight_decay: number("weight_decay", largest("weight_decay"))?,
            global_batch_size: global_batch_size as u64,
        })
    }

    /// Megatron finds each of its own groups by these values, and then takes all of that group's settings.
    fn groups(&self, common: &Map<String, Value>, step: u64, are_experts: bool) -> Py {
        let group = |wd_mult: f64| {
            let settings = json!({
                "wd_mult": wd_mult, "lr_mult": 1.0, "is_expert_parallel": are_experts, "is_decoupled_lr": false,
                "max_lr": self.lr, "min_lr": self.min_lr, "default_config": true, "bias_correction": true, "step": step,
                "lr": common.get("lr").unwrap_or(&self.lr.into()), "betas": common["betas"], "eps": common["eps"],
                "weight_decay": self.weight_decay * wd_mult,
            });
            Py::dict(settings.as_object().map(Group::pickled).unwrap_or_default())
        };
        let groups = Py::dict([("param_groups", Py::List(vec![group(1.0), group(0.0)]))]);
        Py::dict([("optimizer", groups), ("param_state_sharding_type", SHARDING.into())])
    }
}

impl Store for FullyReshardable {
    fn traits(&self) -> Traits {
        Traits {
            joins_ranks: true,
            is_for_resuming: true,
            extends: Some("torch_dist"),
            settings: &["global_batch_size", "lr", "min_lr", "weight_decay"],
            ..traits(SHARDING, "Megatron's distributed format with its optimizer")
        }
    }

    fn lay_out(&self, content: &Content, largest: u64) -> Result<Vec<OutputFile>> {
        let (optimizer, step) = content.resumed(self)?;
        let settings = optimizer.common_settings();
        if let Some(key) = ["betas", "eps"].into_iter().find(|key| !settings.contains_key(*key)) {
            return Err(err!(
                Checkpoint,
                "Megatron takes Adam's {key} from the checkpoint, and the input has no one value"
            )
            .help("resume with plan.load(model, path, optimizer=optimizer), which keeps the optimizer's own"));
        }
        let (run, iteration) = (Run::of(content, optimizer)?, content.step.filter(|step| *step > 0).unwrap_or(step));
        let mut tensors = Vec::new();
        for (name, weight) in content.tensors_of(Rank::default()) {
            let states = [MASTERS[0], MOMENTS[0], MOMENTS[1]].map(|state| format!("{PREFIX}{state}.{name}"));
            tensors.extend(states.into_iter().zip(optimizer.in_float32(&name, &weight).into_iter().flatten()));
        }

        let (mut args, samples) = (content.args.clone(), iteration.saturating_mul(run.global_batch_size));
        args["consumed_train_samples"] = samples.into();
        args["global_batch_size"] = run.global_batch_size.into();
        args["no_save_optim"] = false.into();
        args["no_save_rng"] = true.into();
        let dense = run.groups(&settings, step, false);
        let state = if has_expert_optimizer(&args) {
            Py::Dict(vec![(Py::Int(0), dense), (Py::Int(1), run.groups(&settings, step, true))])
        } else {
            dense
        };
        let scheduler = json!({
            "num_steps": samples, "max_lr": run.lr, "min_lr": run.min_lr,
            "lr_warmup_steps": 0, "lr_decay_steps": samples, "lr_decay_style": "constant",
        });
        let metadata = json!({
            "distrib_optim_sharding_type": SHARDING, "chained_optim_avoid_prefix": true, "singleton_local_shards": false,
        });
        let mut common = common_fields(content, &args, iteration);
        let further = [
            ("optimizer", state),
            ("opt_param_scheduler", (&scheduler).into()),
            ("content_metadata", (&metadata).into()),
        ];
        common.extend(further.map(|(key, value)| (key.to_owned(), value)));
        let mut files = distributed::write(content, &format!("iter_{iteration:07}"), tensors, common, largest);
        files.push(tracker(&iteration.to_string()));
        Ok(files)
    }

    fn on_resuming(&self, content: &Content) -> Option<Diagnostic> {
        let Run { lr, min_lr, weight_decay, .. } = Run::of(content, content.optimizer.as_ref()?).ok()?;
        let flags = format!("--lr {lr} --min-lr {min_lr} --weight-decay {weight_decay}");
        let mut warning = err!(Usage: LostValues, "the schedule, the loss scale and random state are not carried")
            .note("Megatron gives all weights one learning rate, and decays those that are no vectors")
            .help(format!("start it with --use-distributed-optimizer --override-opt-param-scheduler {flags}"));
        if let Some(note) = content.optimizer.as_ref()?.note_on_decay() {
            warning = warning.note(note);
        }
        Some(warning.into_warning())
    }
}

/// The experts have one if they are spread otherwise than the other weights.
fn has_expert_optimizer(args: &Value) -> bool {
    let [tp, ep, etp] =
        ["tensor_model", "expert_model", "expert_tensor"].map(|axis| args[format!("{axis}_parallel_size")].as_u64());
    args["num_experts"].is_number() && (ep.is_some_and(|ep| ep > 1) || etp.is_some() && etp != tp)
}
