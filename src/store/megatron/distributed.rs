//! Megatron's `torch_dist` format: a distributed checkpoint, with a common state that has `args`.

use serde_json::json;

use super::{RELEASE, borrow_args, common_fields, degrees_of, read_args, tracker, traits};
use crate::error::Result;
use crate::format::pickle::{Py, Ref};
use crate::format::torch::TorchFile;
use crate::io::{Listed, Location};
use crate::mesh::{Grid, Rank};
use crate::plan::Object;
use crate::store::dcp::{self, Dcp};
use crate::store::optimizer::unusable;
use crate::store::{Checkpoint, Content, MOMENTS, Optimizer, OutputFile, Request, Store, Traits, names};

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
        Ok(write(content, largest))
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
        let moment = |key: &str| {
            let (moment, weight) = key.split_once("optimizer.state.")?.1.split_once('.')?;
            MOMENTS.contains(&moment).then(|| format!("{weight}.{moment}"))
        };
        let keys: Vec<_> = dcp.keys().filter_map(|key| Some((key, moment(key)?))).collect();
        if keys.is_empty() && dcp.keys().any(|key| key.contains("optimizer.distributed.")) {
            return Err(unusable("it is in dp_reshardable buckets, which name no parameters")
                .note("Megatron's fully_reshardable form can be carried"));
        }
        let groups =
            common.iter().flat_map(|common| common.get("optimizer").get("optimizer").get("param_groups").items());
        let step = groups.map(|group: Ref| group.get("step")).find_map(Ref::count).or(checkpoint.step);
        checkpoint.optimizer = (!keys.is_empty()).then_some(Optimizer {
            kind: "megatron",
            moments: dcp.load(&keys)?,
            step,
            ..Optimizer::default()
        });
    }
    Ok(checkpoint)
}

fn write(content: &Content, largest: u64) -> Vec<OutputFile> {
    let tensors = content
        .tensors_of(Rank::default())
        .into_iter()
        .map(|(name, tensor)| (vec![Py::Text(name)], Py::Tensor(tensor)));
    let objects =
        content.objects_of(Rank::default(), Object::None).map(|name| (vec![name.into()], Py::List(vec![Py::None])));
    let backends = json!({"sharded_backend": "torch_dist", "sharded_backend_version": 1, "common_backend": "torch", "common_backend_version": 1});
    let mut files = dcp::write(&format!("{RELEASE}/"), tensors.chain(objects).collect(), largest);
    files.push(OutputFile::torch(format!("{RELEASE}/common.pt"), &Py::dict(common_fields(content))));
    files.extend([OutputFile::json(format!("{RELEASE}/metadata.json"), &backends), tracker()]);
    files
}
