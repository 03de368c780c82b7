//! The processes of a parallel model, each with a coordinate on every axis.
//!
//! Every stage has the same processes, numbered from 0. A *line* of axes divides them, its first axis changing fastest.
//! Several lines divide the same processes in different ways, and each repeats until all of them end together.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use arrayvec::ArrayString;

use super::{Mesh, Rank, Slot};
use crate::error::Result;
use crate::{limits, text};

/// Degrees or coordinates, by the names of their axes.
pub type Axes = BTreeMap<String, u32>;
pub type AxisName = ArrayString<16>;

const MOST_FURTHER_AXES: usize = 4;

/// A [`Mesh`] with a map's further axes. Without any, it has the one line `tp, ep`.
///
/// A [`Rank`] names a process by its `tp` and `ep`. Where several share those, the second has `tp` plus the degree.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Grid {
    pub tp: u32,
    pub pp: u32,
    pub ep: u32,
    pub vp: u32,
    pub(crate) further: [Option<(AxisName, u32)>; MOST_FURTHER_AXES],
    /// For `tp`, `ep` and each further axis: its line, and its position in that.
    pub(crate) places: [(u8, u8); 2 + MOST_FURTHER_AXES],
}

impl Default for Grid {
    fn default() -> Self {
        Self::WHOLE
    }
}

impl From<Mesh> for Grid {
    fn from(Mesh { tp, pp, ep, vp }: Mesh) -> Self {
        Self { tp, pp, ep, vp, ..Self::WHOLE }
    }
}

impl Grid {
    pub const WHOLE: Self = Self {
        tp: 1,
        pp: 1,
        ep: 1,
        vp: 1,
        further: [None; MOST_FURTHER_AXES],
        places: [(0, 0), (0, 1), (0, 2), (0, 3), (0, 4), (0, 5)],
    };

    /// Degrees as a user states them, before a map has arranged the axes.
    pub fn stated(mesh: Mesh, axes: &Axes) -> Result<Self> {
        let mut grid = Self::from(mesh).checked()?;
        for (name, degree) in axes {
            if !(1..=limits::RANKS).contains(&u64::from(*degree)) {
                bail!(Usage, "the degree of {name} must be from 1 to {}, unlike {degree}", limits::RANKS);
            }
            grid = grid.with_axis(name, *degree)?;
        }
        Ok(grid)
    }

    pub fn with_axis(mut self, name: &str, degree: u32) -> Result<Self> {
        if self.degree(name).is_some() || ["pp", "vp"].contains(&name) {
            return Err(err!(Usage, "`{name}` is no further axis").help(format!("give its degree with --{name}")));
        }
        match (AxisName::from(name), self.further.iter_mut().find(|place| place.is_none())) {
            (Ok(name), Some(free)) => *free = Some((name, degree)),
            _ => bail!(Usage, "there can be {MOST_FURTHER_AXES} further axes, with names of at most 16 bytes"),
        }
        Ok(self)
    }

    /// Each axis but the stages must be in exactly one of `lines`.
    pub fn arranged(mut self, lines: &[Vec<&str>]) -> Result<Self> {
        let names: Vec<AxisName> = self.axes().map(|(name, _)| name).collect();
        if let Some(unknown) = lines.iter().flatten().find(|name| self.degree(name).is_none()) {
            let help = text::suggest(unknown, names.iter().map(AxisName::as_str));
            return Err(err!(Map: UndefinedName, "a grid has no axis `{unknown}`").fact("name", unknown).help(help));
        }
        for (axis, name) in names.iter().enumerate() {
            if lines.iter().flatten().filter(|other| **other == name.as_str()).count() != 1 {
                bail!(Map, "the axis `{name}` must be in exactly one `grid` line, once");
            }
            for (line, members) in lines.iter().enumerate() {
                if let Some(position) = members.iter().position(|other| *other == name.as_str()) {
                    self.places[axis] = (line as u8, position as u8);
                }
            }
        }
        Ok(self)
    }

    /// The inverse of [`Self::arranged`].
    pub fn lines(self) -> Vec<Vec<AxisName>> {
        let mut placed: Vec<_> = self.places.into_iter().zip(self.axes()).collect();
        placed.sort();
        let lines = placed.chunk_by(|((one, _), _), ((other, _), _)| one == other);
        lines.map(|line| line.iter().map(|(_, (name, _))| *name).collect()).collect()
    }

    pub fn checked(self) -> Result<Self> {
        let ranks = self.width().saturating_mul(self.pp.into()).saturating_mul(self.vp.into());
        if !(1..=limits::RANKS).contains(&ranks) {
            bail!(Usage, "degrees must be at least 1 and make at most {} ranks, unlike {self}", limits::RANKS);
        }
        Ok(self)
    }

    pub fn mesh(self) -> Mesh {
        Mesh { tp: self.tp, pp: self.pp, ep: self.ep, vp: self.vp }
    }

    pub fn is_plain(self) -> bool {
        self == self.mesh().into()
    }

    /// All axes but the stages, with their degrees.
    pub fn axes(self) -> impl Iterator<Item = (AxisName, u32)> {
        let named = |name, degree| Some((AxisName::from(name).ok()?, degree));
        [named("tp", self.tp), named("ep", self.ep)].into_iter().chain(self.further).flatten()
    }

    pub fn further_axes(self) -> Axes {
        self.further.into_iter().flatten().map(|(name, degree)| (name.to_string(), degree)).collect()
    }

    pub fn degree(self, axis: &str) -> Option<u32> {
        self.axes().find(|(name, _)| name.as_str() == axis).map(|(_, degree)| degree)
    }

    /// How many processes each stage has.
    fn width(self) -> u64 {
        let mut products = [1u64; 2 + MOST_FURTHER_AXES];
        for ((line, _), (_, degree)) in self.places.into_iter().zip(self.axes()) {
            products[usize::from(line)] = products[usize::from(line)].saturating_mul(degree.into());
        }
        if products.contains(&0) {
            return 0;
        }
        products.into_iter().fold(1, |width, product| (width / gcd(width, product)).saturating_mul(product))
    }

    /// The coordinate on `axis` of each process number. It is 0 on an axis that the grid lacks.
    pub fn coordinates(self, axis: &str) -> impl Fn(u32) -> u32 + use<> {
        let placed = || self.places.into_iter().zip(self.axes());
        let (mut stride, mut degree) = (1, 1);
        if let Some(((line, position), (_, own))) = placed().find(|(_, (name, _))| name.as_str() == axis) {
            let faster = placed().filter(|(place, _)| place.0 == line && place.1 < position);
            (stride, degree) = (faster.map(|(_, (_, degree))| degree).product(), own);
        }
        move |number| number / stride % degree
    }

    /// The ranks of the first stage, by process number.
    pub fn first_stage(self) -> Vec<Rank> {
        let (tp, ep, mut earlier) = (self.coordinates("tp"), self.coordinates("ep"), HashMap::new());
        let rank = |number| {
            let namesakes: &mut u32 = earlier.entry((tp(number), ep(number))).or_default();
            *namesakes += 1;
            self.rank(tp(number) + (*namesakes - 1) * self.tp, 0, ep(number))
        };
        (0..self.width() as u32).map(rank).collect()
    }

    /// The number of the process that has `rank`, in its stage.
    fn number(self, rank: Rank) -> Option<u32> {
        if self.is_plain() {
            return (rank.tp < self.tp && rank.ep < self.ep).then(|| rank.ep * self.tp + rank.tp);
        }
        let (tp, ep) = (self.coordinates("tp"), self.coordinates("ep"));
        let mut namesakes = (0..self.width() as u32).filter(|&n| (tp(n), ep(n)) == (rank.tp % self.tp, rank.ep));
        namesakes.nth((rank.tp / self.tp) as usize)
    }

    pub fn coordinate(self, rank: Rank, axis: &str) -> u32 {
        match axis {
            "tp" => rank.tp % self.tp,
            "ep" => rank.ep,
            _ => self.number(rank).map_or(0, self.coordinates(axis)),
        }
    }

    /// The first rank that has all these coordinates.
    pub fn find(self, coordinates: &Axes) -> Result<Rank> {
        let mut numbers: Vec<u32> = (0..self.width() as u32).collect();
        for (axis, wanted) in coordinates.iter().filter(|(axis, _)| !["pp", "vp"].contains(&axis.as_str())) {
            if self.degree(axis).is_none() {
                bail!(Usage, "a plan for {self} has no axis `{axis}`");
            }
            let coordinate = self.coordinates(axis);
            numbers.retain(|&number| coordinate(number) == *wanted);
        }
        let [pp, vp] = ["pp", "vp"].map(|axis| coordinates.get(axis).copied().unwrap_or(0));
        match numbers.first() {
            Some(&number) if pp < self.pp && vp < self.vp => Ok(Rank { pp, vp, ..self.first_stage()[number as usize] }),
            _ => {
                let place = text::list(coordinates.iter().map(|(axis, at)| format!("{axis} {at}")), 8);
                Err(err!(Usage, "a plan for {self} has no rank at {place}")
                    .help("compile it with the trainer's degrees"))
            }
        }
    }

    /// Pipeline stages, virtual ones included.
    pub fn stages(self) -> u32 {
        self.pp * self.vp
    }

    /// The rank that has `stage`, counting stages in the order that a batch passes them.
    pub fn rank(self, tp: u32, stage: u32, ep: u32) -> Rank {
        Rank { tp, pp: stage % self.pp, ep, vp: stage / self.pp }
    }

    pub fn stage_of(self, rank: Rank) -> u32 {
        rank.vp * self.pp + rank.pp
    }

    /// One rank for each process, stage by stage. Virtual stages share a process.
    pub fn processes(self) -> impl Iterator<Item = Rank> {
        let first_stage = self.first_stage();
        (0..self.pp).flat_map(move |pp| first_stage.clone().into_iter().map(move |rank| Rank { pp, ..rank }))
    }

    pub fn contains(self, rank: Rank) -> bool {
        rank.pp < self.pp && rank.vp < self.vp && self.number(rank).is_some()
    }

    /// "tp 1, pp 0": the coordinates of `rank` on the axes that are in use.
    pub fn describe(self, rank: Rank) -> String {
        let mut axes = vec![
            ("tp", self.tp, self.coordinate(rank, "tp")),
            ("pp", self.pp, rank.pp),
            ("ep", self.ep, rank.ep),
            ("vp", self.vp, rank.vp),
        ];
        for (name, degree) in self.further.iter().flatten() {
            axes.push((name, *degree, self.coordinate(rank, name)));
        }
        let used: Vec<_> = axes.iter().filter(|axis| axis.1 > 1).map(|(name, _, at)| format!("{name} {at}")).collect();
        if used.is_empty() { "0".into() } else { used.join(", ") }
    }

    /// A slot's name, with its rank if there are several.
    pub fn label(self, slot: &Slot) -> String {
        if self == Self::WHOLE {
            slot.name.clone()
        } else {
            format!("{} (rank {})", slot.name, self.describe(slot.rank))
        }
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.mesh())?;
        self.further.iter().flatten().try_for_each(|(name, degree)| write!(f, ", {name} {degree}"))
    }
}
