//! Finds which tensors of the source hold the values of each tensor of the target.
//!
//! Single 16-bit values repeat everywhere, so the probes are runs of four, taken along rows and along columns
//! of the target. One pass over the source looks for all of them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use super::model::Model;
use super::operations::Pair;
use crate::dtype::DType;
use crate::error::Result;
use crate::format::Stored;
use crate::runtime::{self, Resources, Target, Task};
use crate::threads::{self, lock};
use crate::view::unravel;

const RUN: u64 = 4;
const FILTER_BITS: u32 = 22;

/// Which parts share values, each pair with its earliest hit's position in the source's part and in the target's.
#[derive(Default)]
pub struct Links {
    by_target: HashMap<usize, BTreeMap<usize, u64>>,
    by_source: HashMap<usize, BTreeMap<usize, u64>>,
}

impl Links {
    pub fn sources_of(&self, target: usize) -> impl Iterator<Item = usize> {
        self.by_target.get(&target).into_iter().flat_map(|sources| sources.keys().copied())
    }

    /// In the order in which `sources` have their values.
    pub fn targets_of(&self, sources: &[usize]) -> Vec<usize> {
        let mut hits: Vec<(&usize, &u64)> =
            sources.iter().filter_map(|source| self.by_source.get(source)).flatten().collect();
        hits.sort_by_key(|(_, position)| **position);
        hits.into_iter().map(|(target, _)| *target).collect()
    }

    pub fn place_in_source(&self, source: usize, target: usize) -> Option<u64> {
        self.by_source.get(&source)?.get(&target).copied()
    }

    pub fn place_in_target(&self, sources: &[usize], target: usize) -> Option<u64> {
        sources.iter().filter_map(|source| self.by_target.get(&target)?.get(source).copied()).min()
    }
}

fn slot_in_filter(key: u64) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - FILTER_BITS)) as usize
}

pub fn find(Pair { source, target }: Pair, resources: &Resources) -> Result<Links> {
    let all = || source.parts.iter().chain(&target.parts).flat_map(|part| &part.shares);
    let dtype = if all().any(|tensor| tensor.dtype == DType::F16) && !all().any(|tensor| tensor.dtype == DType::BF16) {
        DType::F16
    } else {
        DType::BF16
    };
    let targets: Vec<_> = numeric_shares(target);
    let count = (20_000 / targets.len().max(1) as u64).clamp(6, 48);
    let (mut probes, mut filter) =
        (foldhash::HashMap::<u64, Vec<(usize, u64)>>::default(), Box::new([0u64; 1 << (FILTER_BITS - 6)]));
    for (index, found) in threads::map(&targets, |(_, tensor)| take_probes(&(*tensor).clone().cast(dtype), count))?
        .into_iter()
        .enumerate()
    {
        for (key, position) in found {
            probes.entry(key).or_default().push((index, position));
            filter[slot_in_filter(key) / 64] |= 1 << (slot_in_filter(key) % 64);
        }
    }

    // Each probe counts once for each part, however many ranks or places have it.
    let hits = Mutex::new(HashMap::<(usize, usize), HashMap<u64, u64>>::new());
    let (probes, filter, found) = (&probes, &*filter, &hits);
    let scans = numeric_shares(source).into_iter().map(|(part, tensor)| {
        let sink = move |bytes: &[u8], offset: u64| {
            // The latest four values. This loop sees every value of the source, and is most of the job's time.
            let mut key = 0u64;
            for (seen, value) in (1..).zip(bytes.as_chunks::<2>().0) {
                key = key >> 16 | u64::from(u16::from_le_bytes(*value)) << 48;
                if filter[slot_in_filter(key) / 64] >> (slot_in_filter(key) % 64) & 1 == 0 || seen < RUN {
                    continue;
                }
                for &(index, position) in probes.get(&key).into_iter().flatten().take(64) {
                    let mut found = lock(found);
                    let earliest = found.entry((index, part)).or_default().entry(position).or_insert(u64::MAX);
                    *earliest = (offset / 2 + seen - RUN).min(*earliest);
                }
            }
            Ok(())
        };
        Task::Write { tensor: tensor.clone().cast(dtype), target: Target::Sink(Box::new(sink)) }
    });
    runtime::run(&scans.collect::<Vec<_>>(), resources)?;

    let (mut links, hits) = (Links::default(), std::mem::take(&mut *lock(&hits)));
    // A stacked tensor's probes are spread over many parts, so they are counted for the parts' stencil.
    let mut counts = HashMap::new();
    for ((index, part), places) in &hits {
        *counts.entry((*index, &source.parts[*part].stencil)).or_insert(0) += places.len();
    }
    for ((index, part), places) in &hits {
        let (wanted, tensor) = targets[*index];
        // In a large model, one probe is found somewhere by chance now and then.
        if counts[&(*index, &source.parts[*part].stencil)] > 1 || tensor.view.elements() < 4 * RUN {
            let [in_source, in_target] = [places.values().min(), places.keys().min()].map(|place| *place.unwrap_or(&0));
            links.by_source.entry(*part).or_default().insert(wanted, in_source);
            links.by_target.entry(wanted).or_default().insert(*part, in_target);
        }
    }
    Ok(links)
}

/// Each with the position of its part.
fn numeric_shares(model: &Model) -> Vec<(usize, &Stored)> {
    let mut all = Vec::new();
    for (position, part) in model.parts.iter().enumerate() {
        all.extend(part.shares.iter().filter(|share| share.dtype.is_castable()).map(|share| (position, share)));
    }
    all
}

/// Runs of varied values, each with its position.
fn take_probes(tensor: &Stored, count: u64) -> Result<Vec<(u64, u64)>> {
    // The kernel of a convolution is shorter than a run.
    let has_long_axis = tensor.shape().iter().rev().take(2).any(|size| *size >= RUN);
    let tensor = &if has_long_axis { tensor.clone() } else { tensor.clone().reshape(&[tensor.view.elements()])? };
    let (shape, elements, mut probes) = (tensor.shape(), tensor.view.elements(), Vec::new());
    let mut random = fastrand::Rng::with_seed(0);
    let long_axes = (shape.len().saturating_sub(2)..shape.len()).filter(|&axis| shape[axis] >= RUN && elements > 0);
    for (axis, index) in long_axes.flat_map(|axis| (0..count).map(move |index| (axis, index))) {
        let position = ((u128::from(elements) * u128::from(index) / u128::from(count)) as u64
            + random.u64(..=elements / count))
        .min(elements - 1);
        let (mut start, mut window) = (unravel(position, shape), vec![1; shape.len()]);
        (start[axis], window[axis]) = ((start[axis] / RUN).min(shape[axis] / RUN - 1) * RUN, RUN);
        let bytes = runtime::read(&tensor.with_view(tensor.view.window(&start, &window)))?;
        let values: std::collections::HashSet<&[u8]> = bytes.chunks(2).collect();
        probes.extend(bytes.first_chunk().filter(|_| values.len() > 2).map(|key| (u64::from_le_bytes(*key), position)));
    }
    Ok(probes)
}
