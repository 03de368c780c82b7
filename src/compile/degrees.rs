//! Finds the degrees at which a map can be written, for `inspect` and for the advice in a refusal.

use indexmap::IndexMap;

use super::arrangement::Arrangement;
use super::bind::Binder;
use super::claims::{self, Known};
use super::flatten::flatten;
use super::{Facts, Focus, Leftovers, Program, layout};
use crate::error::Result;
use crate::mesh::Grid;
use crate::text;

const HIGHEST: u32 = 128;
/// No model divides by this prime, so a map that takes it only copies the tensors along that axis.
const ODD_DEGREE: u32 = 251;
const MOST_NAMED: usize = 16;

type Field = fn(&mut Grid) -> &mut u32;
const AXES: [(&str, Field); 4] = [
    ("tp", |mesh| &mut mesh.tp),
    ("pp", |mesh| &mut mesh.pp),
    ("ep", |mesh| &mut mesh.ep),
    ("vp", |mesh| &mut mesh.vp),
];

/// If one of the degrees in `facts` is at fault, the values that it could have.
pub fn working_degrees(program: &Program, facts: Facts) -> Option<String> {
    if facts.degrees == Grid::WHOLE {
        return None;
    }
    with_trial(program, facts, |can_write| advice(facts.degrees, can_write))
}

/// For each axis that can split the model, the degrees that it can have while the others are 1.
pub fn possible_degrees(program: &Program, facts: Facts) -> IndexMap<&'static str, Vec<u32>> {
    with_trial(program, Facts { degrees: Grid::WHOLE, ..facts }, |can_write| {
        let mut possible = IndexMap::new();
        // Virtual stages need several real ones.
        for (name, field) in AXES.into_iter().filter(|(name, _)| *name != "vp") {
            let works = |degree: u32| {
                let mut degrees = Grid::WHOLE;
                *field(&mut degrees) = degree;
                can_write(degrees)
            };
            if works(ODD_DEGREE) {
                continue;
            }
            let degrees: Vec<u32> = (1..=HIGHEST).filter(|degree| works(*degree)).collect();
            if degrees.len() > 1 {
                possible.insert(name, degrees);
            }
        }
        possible
    })
}

/// Gives `ask` a test of whether the map can be written at some degrees.
fn with_trial<T>(program: &Program, facts: Facts, ask: impl FnOnce(&dyn Fn(Grid) -> bool) -> T) -> T {
    // Hundreds of degrees are tried, and few change the layout or which rule has which tensor.
    let asked = flatten(program, facts, &[]).ok();
    let asked_layout = asked.as_ref().and_then(|flat| {
        flat.scope.watch();
        layout::expand(program, &flat.scope).ok()
    });
    let earlier = asked.as_ref().zip(asked_layout.as_ref()).map(|(flat, layout)| {
        let claims = claims::claim(flat, program.anchor, Known::Layout(layout), None);
        (flat, layout, claims, flat.scope.reads())
    });

    let can_write = |degrees: Grid| -> Result<bool> {
        let flat = flatten(program, Facts { degrees, focus: Focus::Survey { first: 0 }, ..facts }, &[])?;
        if !flat.faults.is_empty() {
            return Ok(false);
        }
        let (mesh, leftovers) = (Arrangement::new(&flat, degrees)?, Leftovers::default());
        if let Some((asked, layout, claims, reads)) = &earlier
            && flat.rules.len() == asked.rules.len()
            && flat.rules.iter().zip(&asked.rules).all(|(rule, other)| rule.claims_like(other))
            && flat.scope.agrees_with(reads)
        {
            let binder = Binder::from_layout(&flat, program.anchor, layout, mesh, None);
            return Ok(binder.binds_without_fault(claims));
        }
        let layout = layout::expand(program, &flat.scope)?;
        Ok(Binder::from_layout(&flat, program.anchor, &layout, mesh, None).run(&leftovers, true).faults.is_empty())
    };
    ask(&|degrees| can_write(degrees).unwrap_or(false))
}

fn advice(asked: Grid, can_write: impl Fn(Grid) -> bool) -> Option<String> {
    let mut advice = Vec::new();
    for (name, field) in AXES {
        let degree = *field(&mut { asked });
        if degree == 1 {
            continue;
        }
        let works = |mut degrees: Grid, degree: u32| {
            *field(&mut degrees) = degree;
            can_write(degrees)
        };
        // The other degrees stay as they were asked for, unless one of them is at fault too.
        let is_at_fault = |others: &Grid| works(*others, 1) && !works(*others, degree);
        if let Some(others) = [asked, Grid::WHOLE].into_iter().find(is_at_fault) {
            let degrees = (1..=HIGHEST).filter(|degree| works(others, *degree));
            advice.push(format!("--{name} can be {}", text::list(degrees.take(MOST_NAMED + 1), MOST_NAMED)));
        }
    }
    (!advice.is_empty()).then(|| advice.join("; "))
}
