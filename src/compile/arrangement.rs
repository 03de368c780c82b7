//! Lays a map's axes out over the processes, as its `axis` and `grid` lines say.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::Facts;
use super::flatten::Flat;
use crate::error::Result;
use crate::mesh::{AxisName, Grid, Rank};
use crate::{limits, text};

#[derive(Debug, Clone, Copy, Default)]
pub struct Arrangement {
    /// With every axis that the map declares.
    pub full: Grid,
    /// The same processes, without further axes if those have their defaults and add nothing. Plans record this one.
    pub brief: Grid,
}

impl Arrangement {
    /// For a side that has every tensor whole.
    pub fn whole(flat: &Flat) -> Result<Self> {
        let full = flat.scope.axes.keys().try_fold(Grid::WHOLE, |grid, name| grid.with_axis(name, 1))?;
        Ok(Self { full, brief: Grid::WHOLE })
    }

    pub fn new(flat: &Flat, stated: Grid) -> Result<Self> {
        let declared = &flat.scope.axes;
        if let Some(unknown) = stated.further_axes().keys().find(|name| !declared.contains_key(name.as_str())) {
            let error = err!(Map: UndefinedName, "this map has no axis `{unknown}`").fact("name", unknown);
            return Err(error.help(text::suggest(unknown, declared.keys().copied())));
        }
        let scope = flat.scope.under(Facts { degrees: stated, ..flat.scope.facts });
        let (mut full, mut has_defaults) = (Grid::from(stated.mesh()), true);
        for (name, default) in declared {
            let usual = scope.size(default, &[])?.min(limits::RANKS + 1) as u32;
            let degree = stated.degree(name).unwrap_or(usual);
            has_defaults &= degree == usual;
            full = full.with_axis(name, degree).map_err(|error| error.at(&default.span, ""))?;
        }
        let full = in_lines(full, flat)?.checked()?;
        let plain = Grid::from(stated.mesh());
        let adds_nothing = has_defaults && full.first_stage() == plain.first_stage();
        Ok(Self { full, brief: if adds_nothing { plain } else { full } })
    }

    /// For files whose ranks a store has told apart.
    pub fn of_files(flat: &Flat, found: Grid) -> Result<Self> {
        if found == Grid::WHOLE {
            return Self::whole(flat);
        }
        let arrangement = Self::new(flat, found)?;
        if arrangement.full.first_stage() != found.first_stage() {
            let error = err!(Map, "the files are those of {found}, and the map's grid has other ranks");
            return Err(error.help("state the degrees with --from-tp, --from-ep and --from-axis"));
        }
        Ok(arrangement)
    }
}

pub fn in_lines(grid: Grid, flat: &Flat) -> Result<Grid> {
    let Some(first) = flat.grid_lines.first() else { return Ok(grid) };
    let lines = flat.grid_lines.iter().map(|line| line.iter().map(|axis| axis.text.as_str()).collect());
    grid.arranged(&lines.collect::<Vec<_>>()).map_err(|error| error.at(&first[0].span, ""))
}

type Few<T> = SmallVec<[T; 2]>;

/// Finds the processes of a stage by their coordinates on some of the axes.
pub struct Processes {
    grid: Grid,
    /// Each with its number.
    ranks: Vec<(u32, Rank)>,
    /// For each set of axes that has been asked for, the processes at each position on them.
    groups: HashMap<Few<AxisName>, HashMap<Few<u32>, Vec<Rank>>>,
}

impl Processes {
    pub fn new(grid: Grid) -> Self {
        Self { grid, ranks: (0..).zip(grid.first_stage()).collect(), groups: HashMap::default() }
    }

    pub fn retain(&mut self, is_present: impl Fn(Rank) -> bool) {
        self.ranks.retain(|(_, rank)| is_present(*rank));
    }

    pub fn at(&mut self, place: &[(AxisName, u32)]) -> Result<&[Rank]> {
        let (axes, position): (Few<AxisName>, Few<u32>) = place.iter().copied().unzip();
        let groups = self.groups.entry(axes).or_insert_with_key(|axes| {
            let coordinates: Vec<_> = axes.iter().map(|axis| self.grid.coordinates(axis)).collect();
            let mut groups = HashMap::<Few<u32>, Vec<Rank>>::default();
            for (number, rank) in &self.ranks {
                groups.entry(coordinates.iter().map(|of| of(*number)).collect()).or_default().push(*rank);
            }
            groups
        });
        groups.get(&position).map(Vec::as_slice).ok_or_else(|| {
            let place = text::list(place.iter().map(|(axis, at)| format!("{axis} {at}")), 8);
            err!(Map, "at {}, no process has {place}", self.grid)
                .note("a rule can only combine axes of one `grid` line")
        })
    }
}
