//! One numbered file for each rank: plain state dicts, DTensors, or Meta's `consolidated.NN.pth`.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;

use super::meta::{self, Meta};
use super::state::{self, StateFile};
use super::write::{Container, Content, OutputFile};
use super::{Checkpoint, Request, Store, Traits, missing_files};
use crate::error::{Diagnostic, Result};
use crate::format::Entry;
use crate::io::Location;
use crate::mesh::{Grid, Rank};
use crate::{limits, text};

pub struct Ranks(pub Container);

impl Store for Ranks {
    fn traits(&self) -> Traits {
        let description = match self.0 {
            Container::Safetensors => "safetensors for each rank",
            Container::Torch => "a torch file for each rank",
        };
        Traits { format: Some("torch"), ..Traits::new("ranks", description) }
    }

    fn can_hold(&self, mesh: Grid) -> bool {
        mesh.vp == 1
    }

    fn lay_out(&self, content: &Content, _largest: u64) -> Result<Vec<OutputFile>> {
        let extension = if self.0 == Container::Torch { "pt" } else { "safetensors" };
        write(content, self.0, |rank| format!("rank_{rank}.{extension}"))
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        series_of(path, "rank_#.pt").or_else(|| series_of(path, "rank_#.safetensors"))
    }
}

/// Rank files whose tensors record which part of the whole they are.
pub struct DTensorRanks;

impl Store for DTensorRanks {
    fn traits(&self) -> Traits {
        Traits::read_only("dtensor", "sharded tensors")
    }
}

/// `pattern`, if `path` is that with a number in place of its `#`.
pub fn series_of(path: &[&str], pattern: &str) -> Option<String> {
    let [name] = path else { return None };
    text::numbers_in::<1>(name, pattern).map(|_| pattern.into())
}

/// Files whose names differ only in a rank's number.
pub struct Series {
    pub before: String,
    after: String,
    names: BTreeMap<u32, String>,
}

impl Series {
    pub fn find(names: &[&str]) -> Vec<Self> {
        let mut all = BTreeMap::<(&str, &str), BTreeMap<u32, String>>::new();
        for name in names {
            let Some((before, number, after)) = split_at_rank(name) else { continue };
            all.entry((before, after)).or_default().insert(number, name.to_string());
        }
        let series =
            all.into_iter().map(|((before, after), names)| Self { before: before.into(), after: after.into(), names });
        series.filter(|series| series.names.len() > 1 || series.is_meta() || series.before.contains("rank")).collect()
    }

    fn is_meta(&self) -> bool {
        self.before == meta::STEM
    }

    pub fn contains(&self, name: &str) -> bool {
        self.names.values().any(|member| member == name)
    }

    pub fn pattern(&self) -> String {
        format!("{}N{}", self.before, self.after)
    }

    pub fn files(&self, folder: &Location) -> Result<Vec<Location>> {
        let stated =
            |mark: &str| self.pattern().split_once(mark)?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
        let count = self
            .names
            .keys()
            .last()
            .map_or(0, |last| last + 1)
            .max(stated("world_size_").or(stated("-of-")).or(stated("_of_")).unwrap_or(0));
        let width = self.names.values().next().map_or(0, |name| name.len() - self.before.len() - self.after.len());
        let missing = (0..count.min(limits::RANKS as u32)).filter(|rank| !self.names.contains_key(rank));
        missing_files(
            folder,
            missing.map(|rank| format!("{}{rank:0width$}{} (rank {rank})", self.before, self.after)),
        )?;
        Ok(self.names.values().map(|name| folder.join(name)).collect())
    }

    pub fn open(&self, folder: &Location, request: Request) -> Result<Checkpoint> {
        let locations = self.files(folder)?;
        let files = StateFile::read_all(&locations, request, true)?;
        let description = format!("{} ({})", self.pattern(), text::count(files.len(), "rank"));
        if files.iter().flat_map(|file| &file.weights).any(|(_, entry)| matches!(entry, Entry::Shard(_))) {
            return state::combine(
                &DTensorRanks,
                format!("sharded tensors in {description}"),
                Grid::WHOLE,
                files,
                |_| Rank::default(),
            );
        }
        let args = meta::params_beside(&locations[0], request)?;
        if !request.stated_axes.is_empty() {
            let [tp, pp, ep] = request.stated;
            let (mesh, ranks) = arrange(&files, [None, pp, None])?;
            let stated = Grid { tp: tp.unwrap_or(1), ep: ep.unwrap_or(1), ..mesh };
            let degrees = Grid::stated(stated.mesh(), request.stated_axes)?;
            let checkpoint = state::combine(&Ranks(Container::Torch), description, mesh, files, |at| ranks[at])?;
            return Ok(Checkpoint { degrees, args, awaits_grid: true, ..checkpoint });
        }
        let (mesh, ranks) = arrange(&files, request.stated)?;
        let [tp, pp, _] = request.stated;
        let store: &dyn Store = if self.is_meta() { &Meta } else { &Ranks(Container::Torch) };
        let mut checkpoint = state::combine(store, description, mesh, files, |at| ranks[at])?;
        checkpoint.args = args;
        checkpoint.tp_is_open = !self.is_meta() && tp.is_none();
        if mesh.pp > 1 && mesh.ep > 1 && pp.is_none() && tp.is_none() {
            checkpoint.warnings.push(Diagnostic::warning(format!(
                "the files were taken for {mesh}, because their names differ; \
                 if names differ between expert ranks too, state --from-pp"
            )));
        }
        Ok(checkpoint)
    }
}

/// The number after `rank`, or else the last one, unless it counts steps or size-limited shards.
fn split_at_rank(name: &str) -> Option<(&str, u32, &str)> {
    let is_digit = |c: char| c.is_ascii_digit();
    let after_rank = name.rfind("rank").and_then(|at| Some(at + name[at..].find(is_digit).filter(|gap| *gap <= 5)?));
    let start = after_rank.or_else(|| Some(name[..name.rfind(is_digit)?].trim_end_matches(is_digit).len()))?;
    let (before, rest) = name.split_at(start);
    let (number, after) = rest.split_at(rest.find(|c| !is_digit(c))?);
    let word = before.trim_end_matches(['_', '-', '.', '=', ' ']).to_lowercase();
    let counts_ranks = ["rank", "consolidated", "tp", "mp", "shard", "part", "gpu", "worker", "proc", "device"];
    let is_rank = counts_ranks.iter().any(|end| word.ends_with(end)) || word.is_empty();
    Some((before, number.parse().ok().filter(|n| is_rank && u64::from(*n) < limits::RANKS)?, after))
}

/// Ranks count tp fastest, then ep, then pp. Where the degrees leave it open, equal names mean one stage.
///
/// With tp 1 and ep 2 stated, the sets of names `a b a b` are one stage and its copy, and `a b c d` two stages.
fn arrange(files: &[StateFile], [tp, pp, ep]: [Option<u32>; 3]) -> Result<(Grid, Vec<Rank>)> {
    let (count, ep) = (files.len() as u32, ep.unwrap_or(1).max(1));
    // Expert ranks may have different names, so the files of all of them are looked at together.
    let together = match (tp, pp) {
        _ if ep == 1 => 1,
        (Some(tp), _) => tp.saturating_mul(ep),
        (None, Some(pp)) => count / pp.max(1),
        (None, None) => 1,
    };
    let (mut stages, mut stage) = (IndexSet::new(), Vec::new());
    for group in files.chunks(together.max(1) as usize) {
        let names: BTreeSet<&str> =
            group.iter().flat_map(|file| &file.weights).map(|(name, _)| name.as_str()).collect();
        stage.extend(std::iter::repeat_n(stages.insert_full(names).0 as u32, group.len()));
    }
    let found = stages.len() as u32;
    if pp.is_none()
        && found > 1
        && stages.iter().any(|names| *names != stages[0] && (names.is_subset(&stages[0]) || stages[0].is_subset(names)))
    {
        let (odd, names) = stage
            .iter()
            .position(|stage| *stage != 0)
            .map_or((0, vec![]), |odd| (odd, stages[0].symmetric_difference(&stages[stage[odd] as usize]).collect()));
        return Err(err!(
            Checkpoint,
            "{} and {} differ in having {}",
            files[0].name,
            files[odd].name,
            text::list_folded(names.into_iter().copied(), 4)
        )
        .help("one rank's save is incomplete; if they are pipeline stages, say so with --from-pp"));
    }
    let pp = pp.unwrap_or(found).max(1);
    let mesh = Grid { tp: tp.unwrap_or(count / pp / ep), pp, ep, vp: 1, ..Grid::WHOLE };
    let uneven = || {
        err!(Checkpoint, "{count} rank files do not make up {mesh}")
            .help("a rank's file may be missing: every rank must save, not only rank 0. --from-tp and --from-pp state the degrees")
    };
    let each = mesh.checked().map_err(|_| uneven())?.tp * ep;
    if pp != found {
        stage = (0..count).map(|at| at / each % pp).collect();
    }
    let mut seen = vec![0; pp as usize];
    let rank = |&stage: &u32| {
        let within = seen[stage as usize];
        seen[stage as usize] += 1;
        mesh.rank(within % mesh.tp, stage, within / mesh.tp % ep)
    };
    let ranks = stage.iter().map(rank).collect();
    if seen.iter().all(|files| *files == seen[0] && files % each == 0) { Ok((mesh, ranks)) } else { Err(uneven()) }
}

/// Rank 0's file is last, so that no partial set looks like one of a lower degree.
pub fn write(content: &Content, container: Container, name: impl Fn(usize) -> String) -> Result<Vec<OutputFile>> {
    let file = |(index, rank)| container.file(name(index), content.tensors_of(rank));
    let mut files = content.mesh.processes().enumerate().map(file).collect::<Result<Vec<_>>>()?;
    files.rotate_left(1);
    Ok(files)
}
