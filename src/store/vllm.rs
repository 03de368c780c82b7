//! vLLM's `sharded_state`: each rank's parameters in numbered safetensors files, with no index.

use std::collections::BTreeSet;

use super::state::{self, StateFile};
use super::write::{Container, in_shards};
use super::{Checkpoint, Content, OutputFile, Request, Store, Traits};
use crate::error::Result;
use crate::io::{Listed, Location};
use crate::mesh::Grid;
use crate::text;

pub struct Vllm;

/// What a file's name says of it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    /// Without pipelining, names have no stage.
    stage: Option<u32>,
    tp: u32,
    part: u32,
}

impl Member {
    fn parse(name: &str) -> Option<Self> {
        if let Some([tp, part]) = text::numbers_in(name, "model-rank-#-part-#.safetensors") {
            return Some(Self { stage: None, tp, part });
        }
        let [stage, tp, part] = text::numbers_in(name, "model-pp-#-tp-#-part-#.safetensors")?;
        Some(Self { stage: Some(stage), tp, part })
    }

    fn name(self) -> String {
        let Self { stage, tp, part } = self;
        match stage {
            Some(stage) => format!("model-pp-{stage}-tp-{tp}-part-{part}.safetensors"),
            None => format!("model-rank-{tp}-part-{part}.safetensors"),
        }
    }
}

impl Store for Vllm {
    fn traits(&self) -> Traits {
        let general = Traits::new("vllm", "vLLM's sharded files");
        Traits { format: Some("safetensors"), framework: Some("vllm"), args_file: None, ..general }
    }

    fn has_file(&self, name: &str) -> bool {
        Member::parse(name).is_some()
    }

    fn open(&self, folder: &Location, entries: &[Listed], request: Request) -> Result<Option<Checkpoint>> {
        let members: BTreeSet<Member> = entries.iter().filter_map(|entry| Member::parse(&entry.name)).collect();
        let (Some(first), Some(last)) = (members.first(), members.last()) else { return Ok(None) };
        if first.stage.is_some() != last.stage.is_some() {
            return Err(err!(Checkpoint, "{folder} has both {} and {}", first.name(), last.name())
                .help("they are from saves with and without pipelining; keep the files of one"));
        }
        let tp = members.iter().map(|member| member.tp + 1).max().unwrap_or(1);
        let mesh = Grid { tp, pp: last.stage.map_or(1, |stage| stage + 1), ..Grid::WHOLE }.checked()?;
        check_present(folder, &members, mesh)?;

        let members: Vec<Member> = members.into_iter().collect();
        let locations: Vec<Location> = members.iter().map(|member| folder.join(&member.name())).collect();
        let files = StateFile::read_all(&locations, request, true)?;
        let description = format!("{} ({})", self.traits().description, text::count(files.len(), "file"));
        let rank_of = |at: usize| mesh.rank(members[at].tp, members[at].stage.unwrap_or(0), 0);
        state::combine(&Vllm, description, mesh, files, rank_of).map(Some)
    }

    fn can_hold(&self, mesh: Grid) -> bool {
        (mesh.ep, mesh.vp) == (1, 1) && mesh.is_plain()
    }

    /// The first rank's first file is last, since vLLM fails without it at any degree.
    fn lay_out(&self, content: &Content, largest: u64) -> Result<Vec<OutputFile>> {
        let mut files = Vec::new();
        for rank in content.mesh.processes() {
            let stage = (content.mesh.pp > 1).then_some(rank.pp);
            for (part, tensors) in (0..).zip(in_shards(content.tensors_of(rank), largest)) {
                files.push(Container::Safetensors.file(Member { stage, tp: rank.tp, part }.name(), tensors)?);
            }
        }
        files.rotate_left(1);
        Ok(files)
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        let [name] = path else { return None };
        let pattern = match Member::parse(name)?.stage {
            Some(_) => "model-pp-#-tp-#-part-#.safetensors",
            None => "model-rank-#-part-#.safetensors",
        };
        Some(pattern.into())
    }
}

/// Refuses gaps in the numbers. A rank's last parts leave none, but the map then misses their tensors.
fn check_present(folder: &Location, members: &BTreeSet<Member>, mesh: Grid) -> Result<()> {
    let has_stages = members.iter().any(|member| member.stage.is_some());
    let mut needed = BTreeSet::new();
    for rank in mesh.processes() {
        needed.insert(Member { stage: has_stages.then_some(rank.pp), tp: rank.tp, part: 0 });
    }
    for member in members {
        needed.insert(Member { part: member.part.saturating_sub(1), ..*member });
    }
    super::missing_files(folder, needed.difference(members).map(|member| member.name()))
}
