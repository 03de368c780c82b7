//! Which stage or expert rank holds each value of an index.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::arguments::Arguments;
use super::captures::{Captured, Captures};
use super::finder::Finder;
use super::flatten::Flat;
use super::lists::{ListKey, Lists};
use super::program::Hand;
use super::template::{Index, Spread, Template};
use super::value;
use crate::error::{Result, Span};
use crate::mesh::{Grid, Listing, Rank};

impl Spread {
    pub fn holders(self, mesh: Grid) -> u32 {
        match self {
            Self::Stages => mesh.stages(),
            Self::Axis(axis) => mesh.degree(&axis).unwrap_or(1),
        }
    }

    pub fn holder(self, mesh: Grid, rank: Rank) -> u32 {
        match self {
            Self::Stages => mesh.stage_of(rank),
            Self::Axis(axis) => mesh.coordinate(rank, &axis),
        }
    }

    pub fn noun(self) -> String {
        match self {
            Self::Stages => "pipeline stage".into(),
            Self::Axis(axis) if axis.as_str() == "ep" => "expert rank".into(),
            Self::Axis(axis) => format!("{axis} rank"),
        }
    }
}

/// Consecutive runs of an index's values, one for each holder.
#[derive(Debug, Clone)]
pub struct Partition {
    starts: Vec<u64>,
}

impl Partition {
    pub fn of_lengths(lengths: impl IntoIterator<Item = u64>) -> Self {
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

    /// Spreads `total` values as the map's `stages(...)` says, or evenly over another axis.
    pub fn balance(total: u64, spread: Spread, mesh: Grid, flat: &Flat, span: &Span) -> Result<Self> {
        let holders = u64::from(spread.holders(mesh));
        let stages = if spread == Spread::Stages { flat.stages } else { &[] };
        let arguments =
            Arguments::bind_list("stages", stages, span, &["first", "last", "lengths", "surplus"], &flat.scope, &[])?;
        let is_given =
            |name| Ok::<_, crate::Error>(holders > 1 && arguments.value(name)?.is_some_and(|given| !given.is_null()));
        if is_given("lengths")? {
            let lengths = arguments.required("lengths", Arguments::lengths)?;
            if lengths.len() as u64 != holders || lengths.iter().sum::<u64>() != total {
                let error =
                    err!(Map, "the stage lengths {lengths:?} do not spread {total} layers over {holders} stages");
                let help = format!("give {holders} lengths that add up to {total}");
                return Err(error.fact("lengths", lengths).fact("total", total).help(help));
            }
            return Ok(Self::of_lengths(lengths));
        }
        // The ends are counted for whole pipeline stages, which virtual stages then share.
        let pp = if spread == Spread::Stages { mesh.pp.into() } else { holders };
        let end = |name| if is_given(name)? && pp > 1 { arguments.length(name) } else { Ok(None) };
        let (first, last) = (end("first")?, end("last")?);
        let middle = pp - u64::from(first.is_some()) - u64::from(last.is_some());
        let surplus = arguments.value("surplus")?.map_or("first".into(), |policy| value::show(&policy));
        let uneven = || {
            let error = err!(Map: Indivisible, "cannot spread {total} evenly over {holders} {}s", spread.noun());
            error.fact("total", total).fact("parts", holders)
        };
        let rest = total.checked_sub(first.unwrap_or(0) + last.unwrap_or(0)).ok_or_else(uneven)?;
        let (each, extra) = (rest.checked_div(middle).unwrap_or(0), rest.checked_rem(middle).unwrap_or(rest));
        let lucky = match surplus.as_str() {
            _ if extra > 0 && (middle == 0 || spread != Spread::Stages) || each == 0 && middle > 0 => {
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

/// The partition of each list that is spread on one side of a map.
pub type Partitions = HashMap<ListKey, Partition>;

/// The indices of `template` that restart on each of several holders.
fn restarting(template: &Template, mesh: Grid) -> impl Iterator<Item = (&Index, Spread)> {
    let local = template.indices().filter(|index| index.local);
    local.filter_map(move |index| Some((index, index.spread_over(mesh)?)))
}

/// Counts what each holder in `listing` has of the lists whose numbers restart, on the `hand` side of the rules.
pub fn observe(flat: &Flat, hand: Hand, lists: &Lists, listing: &Listing, mesh: Grid) -> Partitions {
    let mut templates = Vec::new();
    for (rule, template) in
        flat.rules.iter().enumerate().flat_map(|(at, rule)| rule.side(hand).iter().map(move |t| (at, t)))
    {
        templates.extend(restarting(template, mesh).map(|(index, spread)| (rule, template, index, spread)));
    }
    let depths: BTreeSet<usize> = templates.iter().map(|(rule, _, index, _)| lists.depth(*rule, &index.name)).collect();
    let finder = Finder::new(&templates.iter().map(|(_, template, ..)| *template).collect::<Vec<_>>());
    let mut partitions = Partitions::default();
    // Outer lists come first, because a layer's true number tells which list its experts are in.
    for depth in depths {
        let mut counted = HashMap::<ListKey, Vec<u64>>::default();
        for (name, copies) in &listing.tensors {
            let candidates = finder.candidates(name);
            if flat.scope.spend(4 * candidates.len()).is_err() {
                return partitions;
            }
            for (rule, template, index, spread) in candidates.into_iter().map(|at| templates[at]) {
                if lists.depth(rule, &index.name) != depth {
                    continue;
                }
                let Some(captures) = template.matches(name) else { continue };
                let Some(local) = captures.index(&index.name) else { continue };
                for &(rank, _) in copies {
                    let global = globalise(&partitions, lists, (rule, template), captures.clone(), mesh, rank);
                    let lengths = counted.entry(lists.key(rule, &index.name, &global));
                    let lengths = lengths.or_insert_with(|| vec![0; spread.holders(mesh) as usize]);
                    let length = &mut lengths[spread.holder(mesh, rank) as usize];
                    *length = (local + 1).max(*length);
                }
            }
        }
        partitions.extend(counted.into_iter().map(|(key, lengths)| (key, Partition::of_lengths(lengths))));
    }
    partitions
}

/// Turns the numbers that restart on `rank` into those that count through the whole list.
pub fn globalise(
    partitions: &Partitions,
    lists: &Lists,
    (rule, template): (usize, &Template),
    mut captures: Captures,
    mesh: Grid,
    rank: Rank,
) -> Captures {
    for (index, spread) in restarting(template, mesh) {
        let partition = partitions.get(&lists.key(rule, &index.name, &captures));
        if let (Some(partition), Some(value)) = (partition, captures.index(&index.name)) {
            captures.insert(&index.name, Captured::Index(value + partition.start(spread.holder(mesh, rank))));
        }
    }
    captures
}
