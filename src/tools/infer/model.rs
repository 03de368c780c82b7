//! A checkpoint as one model: each tensor once, with numbers that count through all stages and expert ranks.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use indexmap::IndexMap;

use super::names::{Stencil, cut};
use crate::error::Result;
use crate::format::Stored;
use crate::mesh::{Grid, Rank, Slot};
use crate::runtime::sample::sampled_similarity;
use crate::store::Checkpoint;
use crate::tools::arrangement::run_rule;

/// How the values of one number in a name are spread over ranks.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Spread {
    pub axis: &'static str,
    pub restarts: bool,
}

/// One tensor of the model, with the shares that ranks have of it.
pub struct Part {
    /// As it is stored.
    pub name: String,
    pub stencil: Stencil,
    pub numbers: Vec<u64>,
    /// One for each number.
    pub spreads: Vec<Option<Spread>>,
    pub stages: Vec<u32>,
    /// The axis that has the shares.
    pub axis: &'static str,
    /// None, if some rank lacks its share.
    pub shares: Vec<Stored>,
    /// Its first axis is divided among the expert ranks, and `shares` have that undone.
    pub is_joined_over_ep: bool,
}

impl Part {
    pub fn shape(&self) -> &[u64] {
        self.shares.first().map_or(&[0], Stored::shape)
    }

    /// In one share.
    pub fn elements(&self) -> u64 {
        self.shape().iter().product()
    }
}

pub struct Model {
    pub parts: Vec<Part>,
    /// The parts of each stencil, by their numbers. Stages may have different tensors of one name.
    families: IndexMap<Stencil, BTreeMap<Vec<u64>, Vec<usize>>>,
    /// What each stage has of a list whose numbers restart, by the text before them.
    pub stage_lengths: IndexMap<String, Vec<u64>>,
}

/// One name with all its copies.
struct Named<'a> {
    name: &'a str,
    stencil: Stencil,
    numbers: Vec<u64>,
    copies: Vec<(Rank, &'a Stored)>,
}

/// How the expert ranks divide the tensors of one stencil.
#[derive(Clone, Copy, PartialEq)]
enum Experts {
    /// Each rank has this many, numbered from 0.
    Restarting(u64),
    Numbered,
    Stacked,
}

impl Model {
    /// `whole` is the same model unsharded, whose lists show which of this one's are spread.
    pub fn of(checkpoint: &Checkpoint, whole: Option<&Self>) -> Result<Self> {
        let (mesh, all) = (checkpoint.mesh, named(checkpoint));
        let (lists, stage_lengths) = lists_over_stages(&all, mesh)?;
        let experts = match whole {
            Some(whole) if mesh.ep > 1 => over_expert_ranks(&all, mesh, whole)?,
            _ => HashMap::new(),
        };
        let mut model = Self { parts: vec![], families: IndexMap::new(), stage_lengths };
        for one in &all {
            let over_stages = lists.get(one.stencil.front()).filter(|_| !one.numbers.is_empty());
            model.add(one, mesh, over_stages.copied(), experts.get(&one.stencil).copied())?;
        }
        Ok(model)
    }

    fn add(&mut self, one: &Named, mesh: Grid, over_stages: Option<Spread>, experts: Option<Experts>) -> Result<()> {
        let axis = if experts.is_some() && mesh.degree("etp").is_some() { "etp" } else { "tp" };
        // By stage and expert rank, and then by the rank that has the share.
        let mut holders = BTreeMap::<(u32, u32), BTreeMap<u32, Vec<(u32, &Stored)>>>::new();
        for &(rank, tensor) in &one.copies {
            let expert_rank = if matches!(experts, Some(Experts::Restarting(_))) { rank.ep } else { 0 };
            let holder = holders.entry((mesh.stage_of(rank), expert_rank)).or_default();
            holder.entry(mesh.coordinate(rank, axis)).or_default().push((rank.ep, tensor));
        }
        let first_new = self.parts.len();
        'holders: for ((stage, expert_rank), copies) in holders {
            let (mut numbers, mut spreads) = (one.numbers.clone(), vec![None; one.numbers.len()]);
            if let Some(spread) = over_stages {
                spreads[0] = Some(spread);
                if let Some(lengths) = self.stage_lengths.get(one.stencil.front()) {
                    numbers[0] += lengths[..stage as usize].iter().sum::<u64>();
                }
            }
            if let (Some(Experts::Restarting(_) | Experts::Numbered), Some(last)) =
                (experts, numbers.len().checked_sub(1))
            {
                let restarts = experts != Some(Experts::Numbered);
                spreads[last] = Some(Spread { axis: "ep", restarts });
                if let Some(Experts::Restarting(each)) = experts {
                    numbers[last] += each * u64::from(expert_rank);
                }
            }
            let is_joined_over_ep = experts == Some(Experts::Stacked);
            let share = |copies: &Vec<_>| if is_joined_over_ep { joined(copies) } else { Some(copies[0].1.clone()) };
            let shares: Vec<Stored> = copies.values().filter_map(share).collect();
            let shares = if Some(shares.len() as u32) == mesh.degree(axis) { shares } else { vec![] };
            // Several stages may hold copies, as of an embedding.
            for earlier in self.parts[first_new..].iter_mut().filter(|earlier| earlier.numbers == numbers) {
                if are_alike(&earlier.shares, &shares)? {
                    earlier.stages.push(stage);
                    continue 'holders;
                }
            }
            let (name, stencil) = (one.name.to_owned(), one.stencil.clone());
            self.families
                .entry(stencil.clone())
                .or_default()
                .entry(numbers.clone())
                .or_default()
                .push(self.parts.len());
            self.parts.push(Part {
                name,
                stencil,
                numbers,
                spreads,
                stages: vec![stage],
                axis,
                shares,
                is_joined_over_ep,
            });
        }
        Ok(())
    }

    pub fn find(&self, stencil: &Stencil, numbers: &[u64]) -> Option<usize> {
        self.families.get(stencil)?.get(numbers)?.first().copied()
    }

    /// The parts of a stencil whose numbers begin with `front`, in order.
    pub fn family<'a>(&'a self, stencil: &Stencil, front: &'a [u64]) -> impl Iterator<Item = usize> + use<'a> {
        let from_there = self.families.get(stencil).into_iter().flat_map(|family| family.range(front.to_vec()..));
        from_there.take_while(|(numbers, _)| numbers.starts_with(front)).flat_map(|(_, parts)| parts.iter().copied())
    }

    pub fn stencils(&self) -> impl Iterator<Item = &Stencil> {
        self.families.keys()
    }
}

fn named(checkpoint: &Checkpoint) -> Vec<Named<'_>> {
    let mut copies = IndexMap::<&str, Vec<(Rank, &Stored)>>::new();
    for (slot, tensor) in &checkpoint.weights.tensors {
        copies.entry(&slot.name).or_default().push((slot.rank, tensor));
    }
    let names: HashSet<&str> = copies.keys().copied().collect();
    let one = |(name, copies)| {
        let (stencil, numbers) = cut(name, &names);
        Named { name, stencil, numbers, copies }
    };
    copies.into_iter().map(one).collect()
}

/// By a few of their values.
pub fn are_alike(ours: &[Stored], theirs: &[Stored]) -> Result<bool> {
    for (our, their) in ours.iter().zip(theirs) {
        let has_numbers = our.bytes() > 0 && our.dtype.is_castable();
        if our.shape() != their.shape() || has_numbers && sampled_similarity(our, their)? < 1.0 {
            return Ok(false);
        }
    }
    Ok(ours.len() == theirs.len())
}

/// The first pair of copies that `is_pair` picks, if there is one: whether they differ.
fn differ(one: &Named, is_pair: impl Fn(Rank, Rank) -> bool) -> Result<Option<bool>> {
    let (first_rank, first) = one.copies[0];
    let Some((_, other)) = one.copies.iter().find(|(rank, _)| is_pair(first_rank, *rank)) else { return Ok(None) };
    Ok(Some(!are_alike(std::slice::from_ref(first), std::slice::from_ref(other))?))
}

/// The experts of all ranks, one after the other.
fn joined(copies: &[(u32, &Stored)]) -> Option<Stored> {
    let by_rank: BTreeMap<u32, &Stored> = copies.iter().copied().collect();
    let slot = |tp| Slot::new("x", Rank { tp, ..Rank::default() });
    let inputs: Vec<_> = (0..).zip(by_rank.values()).map(|(at, tensor)| (slot(at), (*tensor).clone())).collect();
    run_rule("x: concat(dim=0) over tp", inputs.len() as u32, &inputs)?.outputs.pop().map(|(_, tensor)| tensor)
}

type StageLists = (HashMap<String, Spread>, IndexMap<String, Vec<u64>>);

/// The lists that several stages share, by the text before their numbers.
fn lists_over_stages(all: &[Named], mesh: Grid) -> Result<StageLists> {
    let mut lists = IndexMap::<&str, Vec<&Named>>::new();
    for one in all.iter().filter(|one| !one.numbers.is_empty() && mesh.stages() > 1) {
        lists.entry(one.stencil.front()).or_default().push(one);
    }
    let (mut spreads, mut stage_lengths) = (HashMap::new(), IndexMap::new());
    for (front, members) in lists {
        let mut held = vec![BTreeSet::new(); mesh.stages() as usize];
        let mut restarts = false;
        for one in members {
            for (rank, _) in &one.copies {
                held[mesh.stage_of(*rank) as usize].insert(one.numbers[0]);
            }
            let is_on_other_stage = |a: Rank, b: Rank| (a.tp, a.ep) == (b.tp, b.ep) && a != b;
            restarts = restarts || differ(one, is_on_other_stage)? == Some(true);
        }
        if restarts {
            let lengths = held.iter().map(|numbers| numbers.last().map_or(0, |last| last + 1));
            stage_lengths.insert(front.to_owned(), lengths.collect());
        }
        let kinds: BTreeSet<_> = held.iter().filter(|numbers| !numbers.is_empty()).collect();
        if restarts || kinds.len() > 1 {
            spreads.insert(front.to_owned(), Spread { axis: "pp", restarts });
        }
    }
    Ok((spreads, stage_lengths))
}

fn over_expert_ranks(all: &[Named], mesh: Grid, whole: &Model) -> Result<HashMap<Stencil, Experts>> {
    let mut families = IndexMap::<&Stencil, Vec<&Named>>::new();
    for one in all {
        families.entry(&one.stencil).or_default().push(one);
    }
    let (mut found, mut lists, mut undecided) = (HashMap::new(), HashMap::new(), Vec::new());
    for (stencil, members) in families {
        let first = members[0];
        let is_beside = |a: Rank, b: Rank| mesh.stage_of(a) == mesh.stage_of(b) && a.ep != b.ep;
        let by_ep_alone =
            differ(first, |a, b| is_beside(a, b) && mesh.coordinate(a, "tp") == mesh.coordinate(b, "tp"))?;
        let each = members.iter().filter_map(|one| one.numbers.last()).max().map_or(0, |last| last + 1);
        // Where tp and ep divide the same processes, only the length of a list tells which of them is at work.
        let has_whole_list = has_list_of(whole, first, each * u64::from(mesh.ep));
        match (differ(first, is_beside)?, by_ep_alone) {
            (None, _) if each > 0 => drop(found.insert(stencil.clone(), Experts::Numbered)),
            (_, Some(true)) | (Some(true), None) if has_whole_list => {
                lists.insert(stencil.innermost_list(), each);
                found.insert(stencil.clone(), Experts::Restarting(each));
            }
            (_, Some(true)) => drop(found.insert(stencil.clone(), Experts::Stacked)),
            _ if each > 0 => undecided.push(stencil),
            _ => {}
        }
    }
    // Biases of zeros are alike on all ranks, and go as their experts' weights do.
    for stencil in undecided {
        if let Some(each) = lists.get(&stencil.innermost_list()) {
            found.insert(stencil.clone(), Experts::Restarting(*each));
        }
    }
    Ok(found)
}

/// Whether `whole` has `length` of something where `one` has its last number: in a name, or along a first axis.
fn has_list_of(whole: &Model, one: &Named, length: u64) -> bool {
    let (depth, axes) = (one.numbers.len(), one.copies[0].1.shape().len());
    whole.families.values().filter_map(BTreeMap::last_key_value).any(|(numbers, parts)| {
        let shape = whole.parts[parts[0]].shape();
        let is_listed = numbers.len() == depth && numbers.last().is_some_and(|last| last + 1 == length);
        is_listed || numbers.len() + 1 == depth && shape.len() == axes + 1 && shape[0] == length
    })
}
