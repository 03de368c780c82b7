//! Megatron's checkpoints: a folder for each rank, or a distributed checkpoint with its common state.

use serde_json::{Value, json};

use super::dcp::{self, Dcp};
use super::optimizer::unusable;
use super::{
    Checkpoint, Content, MOMENTS, Optimizer, OutputFile, Request, Tensors, missing_files, one_step, state, unused,
};
use crate::error::Result;
use crate::format::config;
use crate::format::pickle::{Py, Ref};
use crate::format::torch::TorchFile;
use crate::io::{Listed, Location};
use crate::mesh::{Grid, Rank, Slot};
use crate::plan::Object;
use crate::threads;

const RANK_FILE: &str = "model_optim_rng.pt";
/// A checkpoint under this name starts a run: the trainer looks for no optimizer or random state in it.
const RELEASE: &str = "release";

fn rank_numbers(name: &str) -> Option<Vec<u32>> {
    let numbers: Option<Vec<u32>> =
        name.strip_prefix("mp_rank_")?.split('_').map(|number| number.parse().ok().filter(|n| *n < u32::MAX)).collect();
    numbers.filter(|numbers| numbers.len() <= 3)
}

pub fn is_rank_folder(name: &str) -> bool {
    rank_numbers(name).is_some()
}

fn rank_folder(rank: Rank, mesh: Grid) -> String {
    let suffix = |degree: u32, index: u32| if degree > 1 { format!("_{index:03}") } else { String::new() };
    format!("mp_rank_{:02}{}{}", rank.tp, suffix(mesh.pp, rank.pp), suffix(mesh.ep, rank.ep))
}

fn is_in_mesh(name: &str, mesh: Grid) -> bool {
    let degrees: Vec<u32> = [mesh.tp].into_iter().chain([mesh.pp, mesh.ep].into_iter().filter(|n| *n > 1)).collect();
    rank_numbers(name).is_some_and(|numbers| {
        numbers.len() == degrees.len() && numbers.iter().zip(degrees).all(|(number, degree)| *number < degree)
    })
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
pub fn borrow_args(checkpoint: &mut Checkpoint, folder: &Location, request: Request) -> Result<()> {
    if checkpoint.args.is_object() {
        return Ok(());
    }
    let verls = "transformer_config.json";
    // verl's is two folders above the weights, which may be all that the user names.
    let above = Some(folder.parent().parent().join(verls))
        .filter(|file| folder.name() == "dist_ckpt" && file.is_file().unwrap_or(false));
    let near = |name| checkpoint.surroundings.file(name);
    let Some(file) = near("run_config.yaml").or_else(|| near(verls)).or(above) else { return Ok(()) };
    let fields =
        config::read(&file, request.inputs).map(|mut all| if file.name() == verls { all } else { all["model"].take() });
    match fields {
        Ok(fields) if fields.as_object().is_some_and(|fields| !fields.is_empty()) => {
            if checkpoint.store == "torch_dist" {
                checkpoint.degrees = degrees_of(&fields)?;
            }
            (checkpoint.args, checkpoint.args_are_borrowed) = (fields, true);
        }
        unread => {
            let cause = unread.err().map_or("it describes no model".into(), |error| error.message().to_owned());
            let warning = err!(Checkpoint, "the run's settings in {file} are not read").note(cause);
            let help = "see that the config has what the run changed, such as the rotary base or zero-centred norms";
            checkpoint.warnings.push(warning.help(help).into_warning());
        }
    }
    Ok(())
}

fn degrees_of(args: &Value) -> Result<Grid> {
    let [tp, pp, ep] = recorded_degrees(args).map(|degree| degree.unwrap_or(1));
    Grid { tp, pp, ep, ..Grid::WHOLE }.checked()
}

fn recorded_degrees(args: &Value) -> [Option<u32>; 3] {
    ["tensor", "pipeline", "expert"]
        .map(|axis| args[format!("{axis}_model_parallel_size")].as_u64().and_then(|n| n.try_into().ok()))
}

/// The experts' axes divide the same processes as tp does.
fn folded(mesh: Grid, etp: u32) -> Result<Grid> {
    let grid = mesh.with_axis("etp", etp)?.arranged(&[vec!["tp"], vec!["etp", "ep"]])?.checked()?;
    if !names_differ(grid) {
        return Err(err!(Checkpoint, "at {grid}, Megatron gives ranks with different experts' parts the same file")
            .help("those parts are lost; use a save in the torch_dist format"));
    }
    Ok(grid)
}

/// Whether each process has a folder of its own.
pub fn names_differ(grid: Grid) -> bool {
    grid.first_stage().iter().all(|rank| rank.tp < grid.tp)
}

pub fn open_ranks(folder: &Location, entries: &[Listed], request: Request) -> Result<Checkpoint> {
    let open = |name: &str| TorchFile::open(request.inputs.open(&folder.join(name).join(RANK_FILE))?, request.inputs);
    let mut names: Vec<&str> = entries
        .iter()
        .filter(|entry| entry.is_folder && is_rank_folder(&entry.name))
        .map(|entry| entry.name.as_str())
        .collect();
    // A folder of the other spelling, with or without a stage, can sort first.
    while names.len() > 1 && names[1].starts_with(names[0]) && folder.join(names[0]).list()?.is_empty() {
        names.remove(0);
    }
    let first = open(names[0])?;
    let args = read_args(&first, first.root())?;

    // Where an earlier save had more ranks, their empty folders may stay behind, as S3's folder markers do.
    let is_recorded = |name: &str| degrees_of(&args).is_ok_and(|mesh| is_in_mesh(name, mesh));
    for name in names.clone().into_iter().skip(1).filter(|name| args.is_object() && !is_recorded(name)) {
        if folder.join(name).list()?.is_empty() {
            names.retain(|other| *other != name);
        }
    }

    // A second number is the stage or the expert rank, and only `args` tells which.
    let seen = |position: usize| {
        names.iter().filter_map(|name| rank_numbers(name)?.get(position).map(|index| index + 1)).max().unwrap_or(1)
    };
    let [tp, pp, ep] = std::array::from_fn(|axis| recorded_degrees(&args)[axis].or(request.stated[axis]));
    let pp = pp.unwrap_or(if ep.is_some_and(|ep| ep > 1) && seen(2) == 1 { 1 } else { seen(1) });
    let chunks = (0..crate::limits::RANKS as u32)
        .take_while(|chunk| !first.root().get(&format!("model{chunk}")).is_none())
        .count() as u32;
    let mesh = Grid {
        tp: tp.unwrap_or(seen(0)),
        pp,
        ep: ep.unwrap_or(seen(if pp > 1 { 2 } else { 1 })),
        vp: chunks.max(1),
        ..Grid::WHOLE
    }
    .checked()?;
    let recorded_etp = args["expert_tensor_parallel_size"].as_u64().filter(|_| args["num_experts"].is_number());
    let stated_etp = request.stated_axes.get("etp").copied();
    let etp = recorded_etp.and_then(|etp| u32::try_from(etp).ok()).or(stated_etp).unwrap_or(mesh.tp);
    let mesh = if etp == mesh.tp && stated_etp.is_none() { mesh } else { folded(mesh, etp)? };

    let is_present = |name: &String| names.binary_search(&name.as_str()).is_ok();
    // A process saves only if it is the first with its part of the dense weights, or of the experts.
    let (width, savers) = (mesh.first_stage().len(), mesh.tp.max(etp * mesh.ep) as usize);
    let mut ranks: Vec<(Rank, String)> = Vec::new();
    for (number, rank) in mesh.processes().enumerate() {
        let name = rank_folder(rank, mesh);
        if number % width < savers || is_present(&name) {
            ranks.push((rank, name));
        }
    }
    missing_files(
        folder,
        ranks
            .iter()
            .filter(|(_, name)| !is_present(name))
            .map(|(rank, name)| format!("{name} (rank {})", mesh.describe(*rank))),
    )?;
    if names.len() > ranks.len() {
        return Err(err!(Checkpoint, "{folder} has {} rank folders, and {mesh} makes {}", names.len(), ranks.len())
            .help("saves at different degrees were mixed; keep the folders of one"));
    }

    let files = threads::map(&ranks, |(_, name)| {
        let file = open(name)?;
        let section = |chunk: u32| file.root().get(&if chunks > 0 { format!("model{chunk}") } else { "model".into() });
        let sections = (0..mesh.vp).map(|chunk| state::entries(&file, section(chunk))).collect::<Result<Vec<_>>>()?;
        Ok((file.name().to_owned(), file.root().get("iteration").count(), sections))
    })?;
    let mut checkpoint = Checkpoint::new("megatron", "Megatron's rank files", mesh, Tensors::default());
    checkpoint.step = one_step(files.iter().map(|(name, iteration, _)| (name.as_str(), *iteration)), "the iteration")?;
    checkpoint.args = args;
    let keys = first.root().pairs().filter_map(|(key, _)| key.key());
    checkpoint.unused = keys.filter(|key| !is_read(key) && !unused::is_clutter(key)).collect();
    for ((rank, _), (file, _, sections)) in ranks.iter().zip(files) {
        for (vp, entries) in (0..).zip(sections) {
            entries.into_iter().try_for_each(|(name, entry)| {
                checkpoint.weights.add(Slot::new(name, Rank { vp, ..*rank }), entry, &file)
            })?;
        }
    }
    Ok(checkpoint)
}

fn is_read(key: &str) -> bool {
    key == "args" || key.trim_end_matches(|c: char| c.is_ascii_digit()) == "model"
}

pub fn open_distributed(folder: &Location, request: Request) -> Result<Checkpoint> {
    let dcp = Dcp::read(folder, request.inputs)?;
    let is_weight =
        |key: &&str| !key.starts_with("optimizer.") && !key.starts_with("chained_") && !key.starts_with("rng_state");
    let weights = dcp.load(&dcp.keys().filter(is_weight).map(|key| (key, key.to_owned())).collect::<Vec<_>>())?;
    let mut checkpoint = Checkpoint::new("torch_dist", "Megatron's distributed format", Grid::WHOLE, weights);
    let common = folder.join("common.pt");
    let file = common.is_file()?.then(|| TorchFile::open(request.inputs.open(&common)?, request.inputs)).transpose()?;
    // From 0.19 on, it is an object among the chunks, in a list of one.
    let file = file.map_or_else(|| dcp.object("common_state/shard_0_1"), |file| Ok(Some(file)))?;
    let common = file.as_ref().map(|file| file.root().items().next().unwrap_or(file.root()));
    if let Some((file, common)) = file.as_ref().zip(common) {
        (checkpoint.args, checkpoint.step) = (read_args(file, common)?, common.get("iteration").count());
        checkpoint.degrees = degrees_of(&checkpoint.args)?;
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
            groups: vec![],
            step,
        });
    }
    Ok(checkpoint)
}

fn common_fields(content: &Content) -> Vec<(String, Py)> {
    let args = content.args.as_object().map(|fields| {
        let mut fields: Vec<(&str, Py)> = fields.iter().map(|(key, value)| (key.as_str(), value.into())).collect();
        // Megatron-Bridge asks for this object, which a map has no way to spell.
        fields.extend(content.dtype.map(|dtype| ("params_dtype", Py::Global(format!("torch.{dtype}")))));
        ("args", Py::Object("argparse.Namespace", Box::new(Py::dict(fields))))
    });
    let fields = [("checkpoint_version", Py::Float(3.0)), ("iteration", content.step.unwrap_or(0).into())];
    args.into_iter().chain(fields).map(|(key, value)| (key.into(), value)).collect()
}

fn tracker() -> OutputFile {
    OutputFile::bytes("latest_checkpointed_iteration.txt", RELEASE)
}

pub fn write_ranks(content: &Content) -> Vec<OutputFile> {
    let mesh = content.mesh;
    let files = mesh.processes().map(|rank| {
        let key = |chunk: u32| if mesh.vp > 1 { format!("model{chunk}") } else { "model".into() };
        let sections = (0..mesh.vp).map(|vp| (key(vp), Py::dict(content.state_dict(Rank { vp, ..rank }))));
        OutputFile::torch(
            format!("{RELEASE}/{}/{RANK_FILE}", rank_folder(rank, mesh)),
            &Py::dict(common_fields(content).into_iter().chain(sections)),
        )
    });
    files.chain([tracker()]).collect()
}

pub fn write_distributed(content: &Content, largest: u64) -> Vec<OutputFile> {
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
