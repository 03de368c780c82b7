//! What Megatron's two stores share: `args`, and the file that points to a step.

mod distributed;
mod optimizer;
mod ranks;

pub use distributed::TorchDist;
pub use optimizer::FullyReshardable;
pub use ranks::MegatronRanks;
use serde_json::Value;

use super::{Checkpoint, Content, OutputFile, Request, Traits};
use crate::dtype::DType;
use crate::error::{Diagnostic, Result};
use crate::format::config;
use crate::format::pickle::{Py, Ref};
use crate::format::torch::TorchFile;
use crate::io::Location;
use crate::mesh::Grid;

/// A checkpoint under this name starts a run: the trainer looks for no optimizer or random state in it.
const RELEASE: &str = "release";

fn traits(name: &'static str, description: &'static str) -> Traits {
    Traits { framework: Some("megatron"), args_file: None, has_step_folders: true, ..Traits::new(name, description) }
}

/// `args`, after refusing files from before the present order of q, k and v.
fn read_args(file: &TorchFile, state: Ref) -> Result<Value> {
    let version = state.get("checkpoint_version").plain().and_then(|version| version.as_f64());
    if version.is_some_and(|version| version < 2.0) || !state.get("model").get("language_model").is_none() {
        return Err(err!(
            Checkpoint,
            "{} has a checkpoint_version below 2, or Megatron's legacy `language_model`",
            file.name()
        )
        .help("convert it to Megatron-Core with Megatron's own tools first"));
    }
    Ok(Some(state.get("args").described_fields())
        .filter(|fields| !fields.is_empty())
        .map_or(Value::Null, Value::Object))
}

/// Megatron-Bridge and verl save no `args`, and have their fields in a file of their own.
fn borrow_args(checkpoint: &mut Checkpoint, folder: &Location, request: Request) {
    if checkpoint.args.is_object() {
        return;
    }
    let verls = "transformer_config.json";
    // verl's is two folders above the weights, which may be all that the user names.
    let above = Some(folder.parent().parent().join(verls))
        .filter(|file| folder.name() == "dist_ckpt" && file.is_file().unwrap_or(false));
    let near = |name| checkpoint.surroundings.file(name);
    let Some(file) = near("run_config.yaml").or_else(|| near(verls)).or(above) else { return };
    let fields =
        config::read(&file, request.inputs).map(|mut all| if file.name() == verls { all } else { all["model"].take() });
    match fields {
        Ok(fields) if fields.as_object().is_some_and(|fields| !fields.is_empty()) => {
            (checkpoint.args, checkpoint.args_are_borrowed) = (fields, true);
        }
        unread => {
            let cause = unread.err().map_or("it describes no model".into(), |error| error.message().to_owned());
            let warning = err!(Checkpoint, "the run's settings in {file} are not read").note(cause);
            let help = "see that the config has what the run changed, such as the rotary base or zero-centred norms";
            checkpoint.warnings.push(warning.help(help).into_warning());
        }
    }
}

fn degrees_of(args: &Value) -> Result<Grid> {
    let [tp, pp, ep] = recorded_degrees(args).map(|degree| degree.unwrap_or(1));
    Grid { tp, pp, ep, ..Grid::WHOLE }.checked()
}

fn recorded_degrees(args: &Value) -> [Option<u32>; 3] {
    ["tensor", "pipeline", "expert"]
        .map(|axis| args[format!("{axis}_model_parallel_size")].as_u64().and_then(|n| n.try_into().ok()))
}

fn common_fields(content: &Content, args: &Value, iteration: u64) -> Vec<(String, Py)> {
    let args = args.as_object().map(|fields| {
        let mut fields: Vec<(&str, Py)> = fields.iter().map(|(key, value)| (key.as_str(), value.into())).collect();
        // A run in one 16-bit dtype that has been cast to the other.
        let is_half = |key: &str| content.args[key] == true;
        if let Some(dtype @ (DType::F16 | DType::BF16)) = content.dtype
            && (is_half("fp16") || is_half("bf16"))
        {
            fields.retain(|(key, _)| !["fp16", "bf16"].contains(key));
            fields.extend([("fp16", Py::Bool(dtype == DType::F16)), ("bf16", Py::Bool(dtype == DType::BF16))]);
        }
        // Megatron-Bridge asks for this object, which a map has no way to spell.
        fields.extend(content.dtype.map(|dtype| ("params_dtype", Py::Global(format!("torch.{dtype}")))));
        ("args", Py::Object("argparse.Namespace", Box::new(Py::dict(fields))))
    });
    let fields = [("checkpoint_version", Py::Float(3.0)), ("iteration", iteration.into())];
    args.into_iter().chain(fields).map(|(key, value)| (key.into(), value)).collect()
}

fn tracker(step: &str) -> OutputFile {
    OutputFile::bytes("latest_checkpointed_iteration.txt", step)
}

fn not_for_resuming() -> Option<Diagnostic> {
    let warning = err!(Usage, "the optimizer is in mapc's own files, which Megatron does not read");
    Some(warning.help("Megatron resumes from --format fully_reshardable").into_warning())
}
