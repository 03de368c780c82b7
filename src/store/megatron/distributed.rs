//! Megatron's `torch_dist` format: a distributed checkpoint, with a common state that has `args`.

use serde_json::json;

use super::{RELEASE, borrow_args, common_fields, degrees_of, read_args, tracker, traits};
use crate::error::{Diagnostic, Result};
use crate::format::Stored;
use crate::format::pickle::Py;
use crate::format::torch::TorchFile;
use crate::io::{Listed, Location};
use crate::mesh::{Grid, Rank};
use crate::plan::Object;
use crate::store::dcp::{self, Dcp, Entry};
use crate::store::{Checkpoint, Content, OutputFile, Request, Store, Traits, names};

/// Either of these tells it from any other distributed checkpoint.
const OWN_FILES: [&str; 2] = ["common.pt", "metadata.json"];

pub struct TorchDist;

impl Store for TorchDist {
    fn traits(&self) -> Traits {
        Traits { format: Some("dcp"), joins_ranks: true, ..traits("torch_dist", "Megatron's distributed format") }
    }

    fn open(&self, folder: &Location, entries: &[Listed], request: Request) -> Result<Option<Checkpoint>> {
        let names = || entries.iter().map(|entry| entry.name.as_str());
        if !names().any(|name| OWN_FILES.contains(&name)) || !names().any(dcp::is_member) {
            return Ok(None);
        }
        open(folder, request).map(Some)
    }

    fn look_around(&self, checkpoint: &mut Checkpoint, folder: &Location, request: Request) -> Result<()> {
        borrow_args(checkpoint, folder, request);
        checkpoint.degrees = degrees_of(&checkpoint.args)?;
        Ok(())
    }

    fn lay_out(&self, content: &Content, largest: u64) -> Result<Vec<OutputFile>> {
        let common = common_fields(content, &content.args, content.step.unwrap_or(0));
        Ok([write(content, RELEASE, vec![], common, largest), vec![tracker(RELEASE)]].into_iter().flatten().collect())
    }

    fn on_resuming(&self, _content: &Content) -> Option<Diagnostic> {
        super::not_for_resuming()
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        let [step, name] = path else { return None };
        let is_own = OWN_FILES.contains(name) || dcp::has_written_name(name);
        (is_own && names::is_step(step)).then(|| step.to_string())
    }
}

fn open(folder: &Location, request: Request) -> Result<Checkpoint> {
    let dcp = Dcp::read(folder, request.inputs)?;
    let is_weight =
        |key: &&str| !key.starts_with("optimizer.") && !key.starts_with("chained_") && !key.starts_with("rng_state");
    let weights = dcp.load(&dcp.keys().filter(is_weight).map(|key| (key, key.to_owned())).collect::<Vec<_>>())?;
    let mut checkpoint = Checkpoint::new(&TorchDist, TorchDist.traits().description, Grid::WHOLE, weights);
    let common = folder.join("common.pt");
    let file = common.is_file()?.then(|| TorchFile::open(request.inputs.open(&common)?, request.inputs)).transpose()?;
    // From 0.19 on, it is an object among the chunks, in a list of one.
    let file = file.map_or_else(|| dcp.object("common_state/shard_0_1"), |file| Ok(Some(file)))?;
    let common = file.as_ref().map(|file| file.root().items().next().unwrap_or(file.root()));
    if let Some((file, common)) = file.as_ref().zip(common) {
        (checkpoint.args, checkpoint.step) = (read_args(file, common)?, common.get("iteration").count());
    }
    if request.optimizer {
        checkpoint.optimizer = super::optimizer::read(&dcp, common, &checkpoint)?;
    }
    Ok(checkpoint)
}

/// The files in a step's `folder`: the weights and `further` tensors, and the `common` state.
pub(super) fn write(
    content: &Content,
    folder: &str,
    further: Vec<(String, Stored)>,
    common: Vec<(String, Py)>,
    largest: u64,
) -> Vec<OutputFile> {
    let tensors = content.tensors_of(Rank::default()).into_iter().chain(further);
    let tensors = tensors.map(|(name, tensor)| Entry::new(vec![Py::Text(name)], Py::Tensor(tensor)));
    let objects = content.objects_of(Rank::default(), Object::None);
    let objects = objects.map(|name| Entry::new(vec![name.into()], Py::List(vec![Py::None])));
    let backends = json!({"sharded_backend": "torch_dist", "sharded_backend_version": 1, "common_backend": "torch", "common_backend_version": 1});
    let mut files = dcp::write(&format!("{folder}/"), tensors.chain(objects).collect(), largest);
    files.push(OutputFile::torch(format!("{folder}/common.pt"), &Py::dict(common)));
    files.push(OutputFile::json(format!("{folder}/metadata.json"), &backends));
    files
}
