//! Finds the operations that rearrange one tensor into another whose values are the same, or close.
//!
//! Each index of an axis gets a signature: a few values across the other axes. Every permutation that a
//! framework is likely to make is then scored on the signatures, in memory.

use std::fmt;

use crate::compile::{self, Facts, Hand, Leftovers};
use crate::convert::Map;
use crate::error::Result;
use crate::format::Stored;
use crate::mesh::{Grid, Listing, Mesh, Slot};
use crate::plan::{Casting, Role};
use crate::runtime;
use crate::runtime::sample::{RELATED, in_one_dtype, sampled_similarity, similarity};

const SIGNATURE: u64 = 32;
const LONGEST_AXIS: u64 = 1 << 19;

/// A permutation of one axis.
#[derive(Debug, Clone, PartialEq)]
enum Shuffle {
    /// The axis is `(a b c d)`, and becomes `(a c b d)`.
    Swap([usize; 4]),
    /// Equal blocks in each group change places.
    Blocks { groups: usize, order: Vec<usize> },
    /// Each group has `queries` parts of a first kind and one of two others. They are sorted by kind, or the reverse.
    Ungroup { groups: usize, queries: usize, is_reversed: bool },
}

impl Shuffle {
    /// Where the result's `index` comes from, on an axis of `length`.
    fn source(&self, index: usize, length: usize) -> usize {
        match *self {
            Self::Swap([_, b, c, d]) => {
                index / (b * c * d) * (b * c * d) + (index / d % b * c + index / (d * b) % c) * d + index % d
            }
            Self::Blocks { groups, ref order } => {
                let (group, block) = (length / groups, length / groups / order.len());
                index / group * group + order[index % group / block] * block + index % block
            }
            Self::Ungroup { groups, queries, is_reversed } => {
                let (size, each) = (length / groups / (queries + 2), queries + 2);
                let (part, first) = (index / size, groups * queries);
                let source = match (is_reversed, part % each) {
                    (false, _) if part < first => part / queries * each + part % queries,
                    (false, _) => (part - first) % groups * each + queries + (part - first) / groups,
                    (true, within) if within < queries => part / each * queries + within,
                    (true, within) => first + (within - queries) * groups + part / each,
                };
                source * size + index % size
            }
        }
    }
}

/// Spells a number, perhaps as a config's field. The first argument is a word that such a field has in its name.
pub type Namer<'a> = &'a dyn Fn(&str, u64) -> String;

#[derive(Debug, Clone, PartialEq)]
enum Change {
    Transpose(usize, usize),
    Reshape {
        from: Vec<u64>,
        to: Vec<u64>,
    },
    Resize {
        dim: usize,
        from: u64,
        to: u64,
    },
    /// Of padding up to a multiple of so many rows for each rank of `axis`.
    TrimMultiple {
        dim: usize,
        rows: u64,
        axis: &'static str,
    },
    Shuffle {
        dim: usize,
        axes: usize,
        shuffle: Shuffle,
    },
}

impl Change {
    fn spell(&self, name: Namer) -> String {
        match self {
            Self::Transpose(0, 1) => "transpose(0, 1)".into(),
            Self::Transpose(a, b) => format!("transpose({a}, {b})"),
            Self::Reshape { from, to } => format!("reshape({to:?}, from={from:?})"),
            Self::Resize { dim, from, to } if from > to => {
                format!("trim(dim={dim}, to={}, from={from})", name("vocab", *to))
            }
            Self::Resize { dim, from, to } => format!("pad(dim={dim}, to={to}, from={})", name("vocab", *from)),
            Self::TrimMultiple { dim, rows, axis } => format!("trim(dim={dim}, multiple={rows} * {axis})"),
            Self::Shuffle { dim, axes, shuffle: Shuffle::Swap([a, b, c, d]) } => {
                let heads = if *a > 1 { format!("h={}, ", name("head", *a as u64)) } else { String::new() };
                let h = if *a > 1 { "h " } else { "" };
                let (from, to, sizes) = match (b, c, d) {
                    (_, 2, 1) => (format!("{h}t two"), format!("{h}two t"), format!("{heads}two=2")),
                    (2, _, 1) => (format!("{h}two t"), format!("{h}t two"), format!("{heads}two=2")),
                    _ => (format!("{h}a b rest"), format!("{h}b a rest"), format!("{heads}a={b}, b={c}")),
                };
                let (before, after) = match dim {
                    0 => (String::new(), " ..."),
                    _ if dim + 1 == *axes => ("... ".into(), ""),
                    _ => ((0..*dim).map(|axis| format!("x{axis} ")).collect(), " ..."),
                };
                format!("rearrange(\"{before}({from}){after} -> {before}({to}){after}\", {sizes})")
            }
            Self::Shuffle { dim, shuffle: Shuffle::Blocks { groups: 1, order }, .. } => {
                format!("reorder(dim={dim}, order={order:?})")
            }
            Self::Shuffle { dim, shuffle: Shuffle::Blocks { groups, order }, .. } => {
                format!("reorder(dim={dim}, order={order:?}, groups={})", name("head", *groups as u64))
            }
            Self::Shuffle { dim, shuffle: Shuffle::Ungroup { groups, queries, is_reversed }, .. } => {
                let groups = format!(", groups={}", name("head", *groups as u64));
                let (split, concat) = if *is_reversed { ("", &*groups) } else { (&*groups, "") };
                format!("split(dim={dim}, parts=[{queries}, 1, 1]{split}), concat(dim={dim}{concat})")
            }
        }
    }
}

/// Operations on one tensor.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Repair(Vec<Change>);

impl Repair {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn operations(&self, name: Namer) -> Vec<String> {
        self.0.iter().map(|change| change.spell(name)).collect()
    }

    /// With padding as a rule that holds for other sizes, where a power of two for each of `ranks` explains it.
    pub fn with_padding_for(&self, axis: &'static str, ranks: u64) -> Self {
        let general = |change: &Change| {
            let &Change::Resize { dim, from, to } = change else { return None };
            let mut usual = (0..=7).rev().map(|power| 1 << power);
            let rows = usual.find(|rows| from > to && to.next_multiple_of(rows * ranks) == from)?;
            Some(Change::TrimMultiple { dim, rows, axis })
        };
        Self(self.0.iter().map(|change| general(change).unwrap_or(change.clone())).collect())
    }

    /// Runs the very text that is printed. Nothing if it does not suit the tensor's shape.
    pub fn apply(&self, tensor: &Stored) -> Option<Stored> {
        if self.is_empty() {
            return Some(tensor.clone());
        }
        run_rule(&format!("x: {self}"), 1, &[("x".into(), tensor.clone())])?.outputs.pop().map(|(_, tensor)| tensor)
    }
}

impl fmt::Display for Repair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.operations(&|_, number| number.to_string()).join(", "))
    }
}

/// What one rule gives, and the pairs of tensors that it takes for copies.
pub struct Run {
    pub outputs: Vec<(Slot, Stored)>,
    pub copies: Vec<[Stored; 2]>,
}

/// Nothing, unless the rule claims all of `inputs` and suits them. Those are on `tp` ranks.
pub fn run_rule(rule: &str, tp: u32, inputs: &[(Slot, Stored)]) -> Option<Run> {
    let mesh = Grid::from(Mesh { tp, ..Mesh::WHOLE });
    let map = Map::parse(&format!("source -> target:\n  {rule}\n")).ok()?;
    let listing = Listing::new(mesh, inputs.iter().map(|(slot, tensor)| (slot, tensor.shape())));
    let facts = Facts { degrees: mesh, reading: true, ..Facts::default() };
    let circuit =
        compile::unchecked(&map.program().ok()?, facts, &listing, Hand::Left, Grid::WHOLE, &Leftovers::default())
            .ok()?
            .checked()
            .ok()?
            .circuit;
    let by_slot: std::collections::HashMap<&Slot, &Stored> =
        inputs.iter().map(|(slot, tensor)| (slot, tensor)).collect();
    let lowering = circuit
        .lower(
            circuit.inputs.tensors.iter().map(|(slot, _)| by_slot.get(slot).copied().cloned()).collect(),
            Role::Weights,
            &Casting::default(),
        )
        .ok()?;
    let outputs = circuit.outputs.tensors.into_iter().zip(lowering.outputs);
    Some(Run {
        outputs: outputs.map(|((slot, _), tensor)| Some((slot, tensor?))).collect::<Option<_>>()?,
        copies: lowering.comparisons.into_iter().map(|pair| pair.tensors).collect(),
    })
}

/// The repair that makes `a` most like `b`, and the similarity that it reaches. Without `shuffles`, only shapes are mended.
pub fn find(a: &Stored, b: &Stored, shuffles: bool) -> Result<Option<(Repair, f64)>> {
    let Some([a, b]) = in_one_dtype(a, b).filter(|_| b.bytes() > 0) else { return Ok(None) };
    let mut shaped = Vec::new();
    for repair in reshapings(a.shape(), b.shape()) {
        if let Some(tensor) = repair.apply(&a) {
            shaped.push((sampled_similarity(&tensor, &b)?, repair, tensor));
        }
    }
    let mut best: Option<(Repair, f64)> = None;
    // A further step has to halve what is left to explain. Among few values, only an exact fit is no accident.
    let mut offer = |repair: Repair, score: f64| {
        let least = if b.view.elements() < 128 && !repair.is_empty() { 1.0 } else { RELATED };
        if score >= least && best.as_ref().is_none_or(|(_, known)| 1.0 - score < (1.0 - known) / 2.0) {
            best = Some((repair, score));
        }
    };
    shaped.iter().for_each(|(score, repair, _)| offer(repair.clone(), *score));
    if shuffles && b.view.elements() >= 16 && shaped.iter().all(|(score, ..)| *score < 1.0) {
        for (_, repair, tensor) in &shaped {
            for dim in (0..b.shape().len()).filter(|&dim| (2..=LONGEST_AXIS).contains(&b.shape()[dim])) {
                let Some(shuffle) = best_shuffle(&Signatures::read(tensor, &b, dim)?) else { continue };
                let longer =
                    Repair([&repair.0[..], &[Change::Shuffle { dim, axes: b.shape().len(), shuffle }]].concat());
                if let Some(repaired) = longer.apply(&a) {
                    offer(longer, sampled_similarity(&repaired, &b)?);
                }
            }
        }
    }
    Ok(best)
}

/// The plain ways from one shape to another.
fn reshapings(from: &[u64], to: &[u64]) -> Vec<Repair> {
    let resized = |from: &[u64]| match (0..from.len()).filter(|&dim| from[dim] != to[dim]).collect::<Vec<_>>()[..] {
        [] => Some(vec![]),
        // A much shorter axis is a part of a tensor, and not one that lacks padding.
        [dim] if 2 * from[dim] > to[dim] || to[dim] - from[dim] < 1024 && dim == 0 => {
            Some(vec![Change::Resize { dim, from: from[dim], to: to[dim] }])
        }
        _ => None,
    };
    let mut all = Vec::new();
    if from.len() == to.len() {
        all.extend(resized(from));
        for (a, b) in (0..from.len()).flat_map(|b| (0..b).map(move |a| (a, b))) {
            let mut swapped = from.to_vec();
            swapped.swap(a, b);
            all.extend(resized(&swapped).map(|rest| [vec![Change::Transpose(a, b)], rest].concat()));
        }
    }
    if from != to && from.iter().product::<u64>() == to.iter().product::<u64>() {
        all.push(vec![Change::Reshape { from: from.to_vec(), to: to.to_vec() }]);
    }
    all.sort_by_key(|changes| (changes.iter().any(|change| matches!(change, Change::Resize { .. })), changes.len()));
    all.into_iter().map(Repair).collect()
}

struct Signatures {
    /// For both tensors, `width` values for each of `length` indices.
    values: [Vec<f32>; 2],
    length: usize,
    width: usize,
}

impl Signatures {
    fn read(a: &Stored, b: &Stored, dim: usize) -> Result<Self> {
        let axes = a.shape().len();
        let order: Vec<usize> = [dim].into_iter().chain((0..axes).filter(|axis| *axis != dim)).collect();
        let mut window: Vec<u64> = order.iter().map(|&axis| a.shape()[axis]).collect();
        let mut room = SIGNATURE;
        for size in window[1..].iter_mut().rev() {
            *size = room.min(*size);
            room /= *size;
        }
        let read = |tensor: &Stored| {
            let bytes =
                runtime::read(&tensor.with_view(tensor.view.clone().permute(&order).window(&vec![0; axes], &window)))?;
            Ok::<Vec<f32>, crate::Error>(
                runtime::cpu::numbers(&bytes, tensor.dtype).map(|value| value as f32).collect(),
            )
        };
        let (values, length) = ([read(a)?, read(b)?], window[0] as usize);
        Ok(Self { width: values[0].len() / length, values, length })
    }

    /// How well indices of the first tensor match indices of the second.
    fn score(&self, pairs: impl Iterator<Item = (usize, usize)>) -> f64 {
        let line = |tensor: usize, index: usize| {
            self.values[tensor][index * self.width..][..self.width].iter().map(|&value| f64::from(value))
        };
        similarity(pairs.flat_map(|(from, to)| line(0, from).zip(line(1, to))))
    }

    fn score_shuffle(&self, shuffle: &Shuffle, samples: usize) -> f64 {
        let mut random = fastrand::Rng::with_seed(0);
        let indices = (0..samples.min(self.length))
            .map(|index| if samples < self.length { random.usize(..self.length) } else { index });
        self.score(indices.map(|index| (shuffle.source(index, self.length), index)))
    }

    /// For each of `count` blocks in a group, the block that matches it best, if that makes a permutation.
    fn match_blocks(&self, groups: usize, count: usize) -> Option<Shuffle> {
        let block = self.length / groups / count;
        let offsets = || (0..block).step_by(block.div_ceil(4 + 64 / self.width.max(1)));
        let score =
            |from: usize, to: usize| self.score(offsets().map(|offset| (from * block + offset, to * block + offset)));
        let best = |to: usize| {
            (0..count)
                .map(|from| (score(from, to), from))
                .max_by(|a, b| a.0.total_cmp(&b.0))
                .filter(|(score, _)| *score > RELATED)
        };
        let order: Vec<usize> = (0..count).map(|to| Some(best(to)?.1)).collect::<Option<_>>()?;
        (!order.is_sorted() && (0..count).all(|block| order.contains(&block)))
            .then_some(Shuffle::Blocks { groups, order })
    }
}

pub fn divisors(n: usize) -> Vec<usize> {
    let small: Vec<usize> = (1..=n.isqrt()).filter(|d| n.is_multiple_of(*d)).collect();
    let large = small.iter().rev().map(|d| n / d).filter(|d| d * d != n);
    small.iter().copied().chain(large).collect()
}

/// Among equally good ones, the first that is tried is the simplest.
fn best_shuffle(signatures: &Signatures) -> Option<Shuffle> {
    let n = signatures.length;
    let mut all = Vec::new();
    for a in divisors(n) {
        for d in divisors(n / a) {
            let middle = n / a / d;
            all.extend(
                divisors(middle)
                    .into_iter()
                    .filter(|b| (2..middle).contains(b))
                    .map(|b| Shuffle::Swap([a, b, middle / b, d])),
            );
        }
    }
    for groups in divisors(n).into_iter().take_while(|groups| *groups <= 512) {
        let parts = divisors(n / groups).into_iter().take_while(|count| *count <= 66);
        for count in parts.filter(|count| *count > 1) {
            all.extend((count <= 4 || groups == 1).then(|| signatures.match_blocks(groups, count)).flatten());
            let ungroup = |is_reversed| Shuffle::Ungroup { groups, queries: count - 2, is_reversed };
            all.extend([false, true].into_iter().filter(|_| groups > 1 && count > 3).map(ungroup));
        }
    }
    all.sort_by_key(|shuffle| matches!(shuffle, Shuffle::Blocks { order, .. } if order.len() > 4));
    let mut scored: Vec<(f64, Shuffle)> = all
        .into_iter()
        .map(|shuffle| (signatures.score_shuffle(&shuffle, 32 + 256 / signatures.width.max(1)), shuffle))
        .collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    let finalists =
        scored.into_iter().take(16).map(|(_, shuffle)| (signatures.score_shuffle(&shuffle, 1 << 14), shuffle));
    finalists.min_by(|a, b| b.0.total_cmp(&a.0)).filter(|(score, _)| *score >= RELATED).map(|(_, shuffle)| shuffle)
}
