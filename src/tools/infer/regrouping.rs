//! The ways to join ranks' shares, and to fuse or unfuse tensors, that are worth trying.

use indexmap::IndexSet;

use crate::tools::arrangement::{Namer, divisors};

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    Same,
    /// Of the ranks' shares. `distinct` has nothing, one count, or one for each member of the tuple.
    Join {
        dim: usize,
        distinct: Vec<usize>,
    },
    /// Into equal parts, which a later step joins again.
    Cut {
        dim: usize,
        count: usize,
    },
    /// Into the targets, in these proportions.
    Split {
        dim: usize,
        parts: Vec<u64>,
        groups: usize,
    },
    Concat {
        dim: usize,
        parts: Vec<u64>,
        groups: usize,
    },
}

/// How operations are to be written.
#[derive(Clone, Copy)]
pub struct Style<'a> {
    pub name: Namer<'a>,
    /// A layout tells the targets' sizes, for any config.
    pub has_layout: bool,
}

impl Step {
    /// `axis` has `shares` ranks.
    pub fn spell(&self, axis: &str, shares: usize, style: Style) -> String {
        let fusion = |operation: &str, dim: usize, parts: &[u64], groups: usize| {
            let is_even = parts.iter().all(|part| *part == 1);
            let parts = if is_even { String::new() } else { format!(", parts={parts:?}") };
            let groups =
                if groups > 1 { format!(", groups={}", (style.name)("head", groups as u64)) } else { "".into() };
            format!("{operation}(dim={dim}{parts}{groups})")
        };
        match self {
            Self::Same => format!("same over {axis}"),
            Self::Join { dim, distinct } => {
                let count =
                    |count: &usize| if *count == shares { axis.into() } else { (style.name)("head", *count as u64) };
                match &distinct.iter().map(count).collect::<Vec<String>>()[..] {
                    [] => format!("concat(dim={dim}) over {axis}"),
                    [one] => format!("concat(dim={dim}, distinct={one}) over {axis}"),
                    each => format!("concat(dim={dim}, distinct=[{}]) over {axis}", each.join(", ")),
                }
            }
            Self::Cut { dim, count } => format!("split(dim={dim}, parts={count})"),
            Self::Split { dim, groups, .. } if style.has_layout => fusion("split", *dim, &[], *groups),
            Self::Split { dim, parts, groups } => fusion("split", *dim, parts, *groups),
            Self::Concat { dim, parts, groups } => fusion("concat", *dim, parts, *groups),
        }
    }
}

/// What could lead from tensors whose shares have the shapes `ours` to tensors of the shapes `theirs`, simplest first.
pub fn candidates(ours: &[&[u64]], theirs: &[&[u64]], shares: usize) -> Vec<Vec<Step>> {
    let axes = ours[0].len();
    let mut joins = vec![if shares > 1 { vec![Step::Same] } else { vec![] }];
    let shared_axes = if shares > 1 { axes } else { 0 };
    for dim in 0..shared_axes {
        joins.push(vec![Step::Join { dim, distinct: vec![] }]);
        for distinct in divisors(shares).into_iter().filter(|count| (2..shares).contains(count)) {
            joins.push(vec![Step::Join { dim, distinct: vec![distinct] }]);
        }
    }
    if ours.len() == 1 && theirs.len() == 1 {
        let mut all = joins;
        for dim in 0..shared_axes {
            for count in [2, 3] {
                let rejoin = Step::Concat { dim, parts: vec![], groups: 1 };
                all.push(vec![Step::Cut { dim, count }, Step::Join { dim, distinct: vec![] }, rejoin]);
            }
        }
        return all;
    }
    let (is_split, mut all) = (ours.len() == 1, Vec::new());
    let members = if is_split { theirs } else { ours };
    for (dim, on_a_rank) in ours[0].iter().enumerate() {
        let along = |axis: usize| members.iter().map(|shape| shape.get(axis).copied()).collect::<Option<Vec<u64>>>();
        // The parts of a split may yet be transposed.
        let mirrored = if is_split { members[0].len().checked_sub(dim + 1).and_then(along) } else { None };
        for lengths in along(dim).into_iter().chain(mirrored).collect::<IndexSet<_>>() {
            all.extend(fusions(dim, &lengths, is_split, &joins));
            if is_split {
                all.extend(with_repeated_heads(dim, &lengths, *on_a_rank, shares));
            }
        }
    }
    all
}

/// The smallest whole numbers in the ratio of `lengths`, and what they are multiplied by.
fn proportions(lengths: &[u64]) -> (Vec<u64>, u64) {
    let divides_all = |unit: &u64| lengths.iter().all(|length| length.is_multiple_of(*unit));
    let unit = divisors(lengths[0] as usize).into_iter().rev().map(|unit| unit as u64).find(divides_all).unwrap_or(1);
    (lengths.iter().map(|length| length / unit).collect(), unit)
}

fn fusions(dim: usize, lengths: &[u64], is_split: bool, joins: &[Vec<Step>]) -> Vec<Vec<Step>> {
    let (parts, unit) = proportions(lengths);
    let fusion = |groups: usize| {
        let parts = parts.clone();
        vec![if is_split { Step::Split { dim, parts, groups } } else { Step::Concat { dim, parts, groups } }]
    };
    let mut all: Vec<Vec<Step>> = joins.iter().map(|join| [join.clone(), fusion(1)].concat()).collect();
    // Unfusing on each rank holds for any degree. It looks like groups when there are as many as ranks.
    let per_rank = joins.iter().skip(1).map(|join| [fusion(1), join.clone()].concat());
    let mut grouped = Vec::new();
    for groups in divisors(unit as usize) {
        if groups > 1 && (groups <= 256 || groups as u64 == unit) {
            grouped.extend(joins.iter().map(|join| [join.clone(), fusion(groups)].concat()));
        }
    }
    if lengths.len() == 3 {
        all.extend(grouped.into_iter().chain(per_rank));
    } else {
        all.extend(per_rank.chain(grouped));
    }
    all
}

/// With fewer key and value heads than ranks, each rank has its own queries, and copies of its neighbours' others.
fn with_repeated_heads(dim: usize, lengths: &[u64], on_a_rank: u64, shares: usize) -> Vec<Vec<Step>> {
    let mut all = Vec::new();
    for heads in divisors(shares).into_iter().filter(|heads| *heads < shares) {
        let distinct: Vec<usize> = (0..lengths.len()).map(|member| if member == 0 { shares } else { heads }).collect();
        let own: Vec<u64> = lengths.iter().zip(&distinct).map(|(length, count)| length / *count as u64).collect();
        if own.iter().sum::<u64>() == on_a_rank && own[0] > 0 {
            all.push(vec![Step::Split { dim, parts: proportions(&own).0, groups: 1 }, Step::Join { dim, distinct }]);
        }
    }
    all
}
