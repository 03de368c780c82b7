//! Finds the operations that turn some tensors of the source into some of the target, by trying them on samples.

use super::model::{Model, Part, are_alike};
use super::names::CAPTURES;
use super::regrouping::{self, Step, Style};
use crate::dtype::DType;
use crate::error::Result;
use crate::format::Stored;
use crate::mesh::{Rank, Slot};
use crate::runtime::sample::sampled_similarity;
use crate::tools::arrangement::{self, Repair, run_rule};

/// The tensors of one use of a rule. Each member of a tuple is one part, or all the parts that are stacked.
#[derive(Debug, Clone, PartialEq)]
pub struct Instance {
    pub from: Vec<Vec<usize>>,
    pub to: Vec<Vec<usize>>,
    /// Set if the numbers after so many are stacked or unstacked.
    pub stacks_after: Option<usize>,
}

#[derive(Debug, Clone, Default)]
pub struct Operations {
    /// The positions among a name's numbers of those that are unstacked, and of those that are stacked.
    unstacked: std::ops::Range<usize>,
    stacked: std::ops::Range<usize>,
    /// The axis that has the shares, and how many those are.
    axis: &'static str,
    shares: usize,
    is_joined_over_ep: bool,
    steps: Vec<Step>,
    /// One for each target.
    repairs: Vec<Repair>,
    cast: Option<(DType, DType)>,
}

impl Operations {
    /// `members` are those of the right side's tuple.
    pub fn spell(&self, members: &[String], style: Style) -> Vec<String> {
        let mut all = if self.is_joined_over_ep { vec!["concat(dim=0) over ep".into()] } else { vec![] };
        all.extend(self.regrouping(self.axis, style));
        let spell = |repair: &Repair| {
            let general = style.has_layout.then(|| repair.with_padding_for(self.axis, self.shares as u64));
            general.as_ref().unwrap_or(repair).operations(style.name)
        };
        if self.repairs.iter().all(|repair| *repair == self.repairs[0]) {
            all.extend(self.repairs.iter().take(1).flat_map(spell));
        } else {
            for (repair, member) in self.repairs.iter().zip(members) {
                all.extend(spell(repair).into_iter().map(|operation| format!("{operation} on {{{member}}}")));
            }
        }
        all.extend(self.cast.map(|(from, to)| format!("cast(\"{to}\", from=\"{from}\")")));
        all
    }

    /// The same with each rank's share fused on its own, if it has as many groups as ranks. Here the two give the same.
    pub fn fused_on_each_rank(&self) -> Option<Self> {
        let [join @ Step::Join { dim: shared, distinct }, fusion] = &self.steps[..] else { return None };
        let mut fusion = fusion.clone();
        let (Step::Split { dim, groups, .. } | Step::Concat { dim, groups, .. }) = &mut fusion else { return None };
        if dim != shared || *groups != self.shares || !distinct.is_empty() {
            return None;
        }
        *groups = 1;
        Some(Self { steps: vec![fusion, join.clone()], ..self.clone() })
    }

    fn regrouping(&self, axis: &str, style: Style) -> Vec<String> {
        let mut all: Vec<String> =
            CAPTURES[self.unstacked.clone()].iter().map(|name| format!("unstack({name})")).collect();
        all.extend(self.steps.iter().map(|step| step.spell(axis, self.shares, style)));
        all.extend(CAPTURES[self.stacked.clone()].iter().rev().map(|name| format!("stack({name})")));
        all
    }
}

/// What may be done to a tensor besides joining, splitting and transposing.
#[derive(Clone, Copy, Default)]
pub struct Leeway {
    pub shuffles: bool,
    /// This comes last, since it would let a fusion pass that merely has the target in front.
    pub padding: bool,
}

#[derive(Clone, Copy)]
pub struct Pair<'a> {
    pub source: &'a Model,
    pub target: &'a Model,
}

/// What the regrouping gives for the first and the last tensor of each target, beside what they should be.
type Results<'a> = Vec<Vec<(Stored, &'a Stored)>>;

impl<'a> Pair<'a> {
    pub fn first_source(self, instance: &Instance) -> &'a Part {
        &self.source.parts[instance.from[0][0]]
    }

    pub fn first_target(self, instance: &Instance) -> &'a Part {
        &self.target.parts[instance.to[0][0]]
    }

    pub fn find(self, instance: &Instance, leeway: Leeway) -> Result<Option<Operations>> {
        let (ours, theirs) = (self.first_source(instance), self.first_target(instance));
        let shared = instance.stacks_after;
        let mut operations = Operations {
            unstacked: shared.map_or(0..0, |shared| shared..theirs.numbers.len()),
            stacked: shared.map_or(0..0, |shared| shared..ours.numbers.len()),
            axis: ours.axis,
            shares: ours.shares.len(),
            is_joined_over_ep: ours.is_joined_over_ep,
            cast: Some((ours.shares[0].dtype, theirs.shares[0].dtype)).filter(|(from, to)| from != to),
            ..Operations::default()
        };
        let inner = |model: &'a Model, members: &[Vec<usize>], skipped: usize| -> Option<Vec<&'a [u64]>> {
            members.iter().map(|member| model.parts[member[0]].shape().get(skipped..)).collect()
        };
        let from = inner(self.source, &instance.from, operations.unstacked.len());
        let Some((from, to)) = from.zip(inner(self.target, &instance.to, operations.stacked.len())) else {
            return Ok(None);
        };
        'candidates: for steps in regrouping::candidates(&from, &to, operations.shares) {
            (operations.steps, operations.repairs) = (steps, vec![]);
            let Some(results) = self.regroup(instance, &operations, leeway.padding)? else { continue };
            for pairs in &results {
                let (ours, wanted) = &pairs[0];
                match arrangement::find(ours, wanted, leeway.shuffles)? {
                    Some((repair, 1.0)) => operations.repairs.push(repair),
                    _ => continue 'candidates,
                }
            }
            if are_repaired(&results, &operations.repairs)? {
                return Ok(Some(operations));
            }
        }
        Ok(None)
    }

    pub fn holds(self, instance: &Instance, operations: &Operations) -> Result<bool> {
        let has_dtypes = |(from, to): (DType, DType)| operations.cast.unwrap_or((from, from)) == (from, to);
        let [ours, theirs] = [self.first_source(instance), self.first_target(instance)].map(|part| part.shares.first());
        if !ours.zip(theirs).is_some_and(|(ours, theirs)| has_dtypes((ours.dtype, theirs.dtype))) {
            return Ok(false);
        }
        self.regroup(instance, operations, true)?
            .map_or(Ok(false), |results| are_repaired(&results, &operations.repairs))
    }

    /// Runs all but the repairs, under names of its own. Nothing, if the shapes or the copies do not suit.
    fn regroup(self, instance: &Instance, operations: &Operations, may_pad: bool) -> Result<Option<Results<'a>>> {
        let name = |member: usize, part: &Part, positions: &std::ops::Range<usize>| {
            let numbers = part.numbers[positions.clone()].iter().map(|number| format!(".{number}"));
            format!("m{member}{}", numbers.collect::<String>())
        };
        let side = |members: usize, positions: &std::ops::Range<usize>| {
            let tuple = (0..members).map(|member| format!("m{member}")).collect::<Vec<_>>().join(",");
            let captures: String = CAPTURES[positions.clone()].iter().map(|name| format!(".{{{name}}}")).collect();
            if members > 1 { format!("{{{tuple}}}{captures}") } else { tuple + &captures }
        };
        let mut inputs = Vec::new();
        for (member, parts) in instance.from.iter().enumerate() {
            for part in parts.iter().map(|part| &self.source.parts[*part]) {
                if (part.axis, part.is_joined_over_ep) != (operations.axis, operations.is_joined_over_ep) {
                    return Ok(None);
                }
                let slot = |tp| Slot::new(name(member, part, &operations.stacked), Rank { tp, ..Rank::default() });
                inputs.extend((0..).zip(&part.shares).map(|(tp, share)| (slot(tp), share.clone())));
            }
        }
        let mut steps = operations.regrouping("tp", Style { name: &|_, number| number.to_string(), has_layout: false });
        steps.push("rename".into());
        let (left, right) =
            (side(instance.from.len(), &operations.stacked), side(instance.to.len(), &operations.unstacked));
        let rule = format!("{left} -> {right}: {}", steps.join(", "));
        let Some(run) = run_rule(&rule, operations.shares as u32, &inputs) else { return Ok(None) };
        if run.outputs.len() != instance.to.iter().map(Vec::len).sum::<usize>() {
            return Ok(None);
        }

        let mut results = Results::new();
        for (member, parts) in instance.to.iter().enumerate() {
            let mut pairs = Vec::new();
            for part in ends(parts).map(|part| &self.target.parts[*part]) {
                let name = name(member, part, &operations.unstacked);
                match run.outputs.iter().find(|(slot, _)| slot.name == name) {
                    Some((_, ours)) if may_pad || ours.view.elements() == part.elements() => {
                        pairs.push((ours.clone(), &part.shares[0]));
                    }
                    _ => return Ok(None),
                }
            }
            results.push(pairs);
        }
        for [one, other] in ends(&run.copies) {
            if !are_alike(std::slice::from_ref(one), std::slice::from_ref(other))? {
                return Ok(None);
            }
        }
        Ok(Some(results))
    }
}

/// The first item, and the last if that is another.
pub fn ends<T>(items: &[T]) -> impl Iterator<Item = &T> {
    items.first().into_iter().chain(items.last().filter(|_| items.len() > 1))
}

fn are_repaired(results: &Results, repairs: &[Repair]) -> Result<bool> {
    for (pairs, repair) in results.iter().zip(repairs) {
        for (ours, wanted) in pairs {
            let Some(repaired) = repair.apply(ours) else { return Ok(false) };
            if sampled_similarity(&repaired, wanted)? < 1.0 {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
