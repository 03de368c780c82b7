//! Which stage or expert rank holds each value of an index.

use std::collections::{BTreeSet, HashMap};

use super::Listing;
use super::arguments::Arguments;
use super::flatten::Flat;
use super::template::{Captured, Index, Spread, Template};
use super::value;
use crate::error::{Result, Span};
use crate::mesh::{Mesh, Rank};

impl Spread {
    pub fn holders(self, mesh: Mesh) -> u32 {
        if self == Self::Stages { mesh.stages() } else { mesh.ep }
    }

    pub fn holder(self, mesh: Mesh, rank: Rank) -> u32 {
        if self == Self::Stages { mesh.stage_of(rank) } else { rank.ep }
    }

    pub fn noun(self) -> &'static str {
        if self == Self::Stages { "pipeline stage" } else { "expert rank" }
    }
}

/// Consecutive runs of an index's values, one for each holder.
#[derive(Debug, Clone)]
pub struct Partition {
    starts: Vec<u64>,
}

impl Partition {
    fn of_lengths(lengths: impl IntoIterator<Item = u64>) -> Self {
        let ends = lengths.into_iter().scan(0, |end, length| {
            *end += length;
            Some(*end)
        });
        Self { starts: [0].into_iter().chain(ends).collect() }
    }

    pub fn total(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    pub fn lengths(&self) -> Vec<u64> {
        self.starts.array_windows().map(|[start, end]| end - start).collect()
    }

    pub fn start(&self, holder: u32) -> u64 {
        self.starts[holder as usize]
    }

    pub fn holder(&self, index: u64) -> u32 {
        (self.starts.partition_point(|&start| start <= index) - 1).min(self.starts.len() - 2) as u32
    }

    /// Counts what each holder has of `index`, which restarts on each, under any of `templates`.
    pub fn observe(index: &Index, spread: Spread, templates: &[&Template], listing: &Listing) -> Self {
        let mut lengths = vec![0; spread.holders(listing.mesh) as usize];
        let templates: Vec<_> =
            templates.iter().filter(|template| template.indices().any(|other| other == index)).collect();
        for (name, copies) in &listing.tensors {
            let Some(captures) = templates.iter().find_map(|template| template.matches(name)) else { continue };
            let Some(Captured::Index(local)) = captures.get(&index.name) else { continue };
            for &rank in copies.keys() {
                let length = &mut lengths[spread.holder(listing.mesh, rank) as usize];
                *length = (local + 1).max(*length);
            }
        }
        Self::of_lengths(lengths)
    }

    /// Spreads `total` values as the map's `stages(...)` says, or evenly over expert ranks.
    pub fn balance(total: u64, spread: Spread, mesh: Mesh, flat: &Flat, span: &Span) -> Result<Self> {
        let holders = u64::from(spread.holders(mesh));
        let stages = if spread == Spread::Stages { flat.stages } else { &[] };
        let arguments =
            Arguments::bind_list("stages", stages, span, &["first", "last", "lengths", "surplus"], &flat.scope, &[])?;
        let is_given =
            |name| Ok::<_, crate::Error>(holders > 1 && arguments.value(name)?.is_some_and(|given| !given.is_null()));
        if is_given("lengths")? {
            let lengths = arguments.required("lengths", Arguments::counts)?;
            if lengths.len() as u64 != holders || lengths.iter().sum::<u64>() != total {
                bail!(Map, "the stage lengths {lengths:?} do not spread {total} layers over {holders} stages");
            }
            return Ok(Self::of_lengths(lengths));
        }
        // The ends are counted for whole pipeline stages, which virtual stages then share.
        let pp = if spread == Spread::Stages { mesh.pp.into() } else { holders };
        let end = |name| if is_given(name)? && pp > 1 { arguments.count(name) } else { Ok(None) };
        let (first, last) = (end("first")?, end("last")?);
        let middle = pp - u64::from(first.is_some()) - u64::from(last.is_some());
        let surplus = arguments.value("surplus")?.map_or("first".into(), |policy| value::show(&policy));
        let uneven = || err!(Map, "cannot spread {total} evenly over {holders} {}s", spread.noun());
        let rest = total.checked_sub(first.unwrap_or(0) + last.unwrap_or(0)).ok_or_else(uneven)?;
        let (each, extra) = (rest.checked_div(middle).unwrap_or(0), rest.checked_rem(middle).unwrap_or(rest));
        let lucky = match surplus.as_str() {
            _ if extra > 0 && (middle == 0 || spread == Spread::Experts) || each == 0 && middle > 0 => {
                return Err(uneven());
            }
            "refuse" if extra > 0 => return Err(uneven()),
            "refuse" | "first" => 0,
            "middle" => middle / 2 - extra / 2,
            "last" => middle - extra,
            other => bail!(Map, "`surplus` is \"first\", \"middle\", \"last\" or \"refuse\", not \"{other}\""),
        };
        let inner = (0..middle).map(|stage| each + u64::from((lucky..lucky + extra).contains(&stage)));
        let lengths: Vec<u64> = first.into_iter().chain(inner).chain(last).collect();
        let chunks = holders / pp;
        if lengths.iter().any(|length| !length.is_multiple_of(chunks)) {
            return Err(uneven());
        }
        Ok(Self::of_lengths((0..chunks).flat_map(|_| lengths.iter().map(|length| length / chunks))))
    }
}

/// The partition of each spread index on one side of a map.
pub type Partitions = HashMap<(String, Spread), Partition>;

/// The values that each index takes anywhere in a map.
pub type Domains = HashMap<String, BTreeSet<u64>>;
