//! Megatron's `torch` format: a folder for each rank.

use super::{RELEASE, borrow_args, common_fields, degrees_of, read_args, recorded_degrees, tracker, traits};
use crate::error::{Diagnostic, Result};
use crate::format::pickle::Py;
use crate::format::torch::{Saver, TorchFile};
use crate::io::{Listed, Location};
use crate::mesh::{Grid, Rank, Slot};
use crate::store::{
    Checkpoint, Content, OutputFile, Request, Store, Tensors, Traits, missing_files, names, one_step, state, unused,
};
use crate::threads;

const RANK_FILE: &str = "model_optim_rng.pt";

pub struct MegatronRanks;

impl Store for MegatronRanks {
    fn traits(&self) -> Traits {
        Traits { format: Some("torch"), ..traits("megatron", "Megatron's rank files") }
    }

    fn has_folder(&self, name: &str) -> bool {
        is_rank_folder(name)
    }

    fn open(&self, folder: &Location, entries: &[Listed], request: Request) -> Result<Option<Checkpoint>> {
        if !entries.iter().any(|entry| entry.is_folder && is_rank_folder(&entry.name)) {
            return Ok(None);
        }
        open(folder, entries, request).map(Some)
    }

    fn look_around(&self, checkpoint: &mut Checkpoint, folder: &Location, request: Request) -> Result<()> {
        borrow_args(checkpoint, folder, request);
        Ok(())
    }

    fn can_hold(&self, mesh: Grid) -> bool {
        names_differ(mesh)
    }

    fn lay_out(&self, content: &Content, _largest: u64) -> Result<Vec<OutputFile>> {
        Ok(write(content))
    }

    fn on_resuming(&self, _content: &Content) -> Option<Diagnostic> {
        super::not_for_resuming()
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        match path {
            [step, rank, RANK_FILE] if names::is_step(step) && is_rank_folder(rank) => Some(step.to_string()),
            _ => None,
        }
    }
}

fn rank_numbers(name: &str) -> Option<Vec<u32>> {
    let numbers: Option<Vec<u32>> =
        name.strip_prefix("mp_rank_")?.split('_').map(|number| number.parse().ok().filter(|n| *n < u32::MAX)).collect();
    numbers.filter(|numbers| numbers.len() <= 3)
}

fn is_rank_folder(name: &str) -> bool {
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
fn names_differ(grid: Grid) -> bool {
    grid.first_stage().iter().all(|rank| rank.tp < grid.tp)
}

fn open(folder: &Location, entries: &[Listed], request: Request) -> Result<Checkpoint> {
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
    let mut checkpoint = Checkpoint::new(&MegatronRanks, MegatronRanks.traits().description, mesh, Tensors::default());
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

fn write(content: &Content) -> Vec<OutputFile> {
    let (mesh, mut saver) = (content.mesh, Saver::default());
    let files = mesh.processes().map(|rank| {
        let key = |chunk: u32| if mesh.vp > 1 { format!("model{chunk}") } else { "model".into() };
        let sections = (0..mesh.vp).map(|vp| (key(vp), Py::dict(content.take_state_dict(Rank { vp, ..rank }))));
        let fields = common_fields(content, &content.args, content.step.unwrap_or(0)).into_iter().chain(sections);
        let name = format!("{RELEASE}/{}/{RANK_FILE}", rank_folder(rank, mesh));
        OutputFile { name, parts: saver.save(Py::dict(fields)) }
    });
    files.chain([tracker(RELEASE)]).collect()
}
