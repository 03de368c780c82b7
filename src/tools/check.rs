//! Reads all of a checkpoint, and reports every fault.

use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use indexmap::IndexMap;
use serde::Serialize;

use super::maps::lint;
use crate::compile::IDENTITY;
use crate::convert::identify::identify;
use crate::convert::{Equality, Input, Map, Options, SearchPath, Way, pipeline, row_order};
use crate::convert::{encoded, encoding};
use crate::dtype::DType;
use crate::error::{Diagnostic, Error, ErrorKind, Result};
use crate::io::Inputs;
use crate::runtime::{self, Target, Task};
use crate::text;

#[derive(Default, Serialize)]
pub struct Findings {
    /// What was checked.
    pub subject: String,
    /// The files on the search path that it was read by.
    pub map_files: Vec<String>,
    pub faults: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
}

impl Findings {
    /// Takes in what is wrong with the subject, and passes on what is wrong with the request or the machine.
    pub(super) fn absorb<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if matches!(error.kind(), ErrorKind::Checkpoint | ErrorKind::Map) => {
                for diagnostic in error.diagnostics() {
                    let known = if diagnostic.is_warning { &mut self.warnings } else { &mut self.faults };
                    known.extend((!known.contains(diagnostic)).then(|| diagnostic.clone()));
                }
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// Takes in what a conversion to Hugging Face would refuse or warn of, and the comparisons that it would make.
    fn absorb_route(&mut self, input: &Input, options: &Options, equalities: &mut Vec<Equality>) -> Result<()> {
        let route = pipeline::route(input, Way::To(IDENTITY), options);
        let lowered = route.and_then(|route| Ok((pipeline::lower(input, &route, options)?.0, route.warnings)));
        let warnings = match lowered {
            // What needs an option is no fault of the files.
            Err(error) if error.kind() == ErrorKind::Usage => vec![error.into_warning()],
            outcome => self.absorb(outcome)?.map_or(vec![], |(lowered, warnings)| {
                *equalities = lowered.equalities;
                [warnings, lowered.warnings].concat()
            }),
        };
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
        Ok(())
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let faults = if self.faults.is_empty() { "no faults".into() } else { text::count(self.faults.len(), "fault") };
        let warnings = if self.warnings.is_empty() {
            String::new()
        } else {
            format!(", {}", text::count(self.warnings.len(), "warning"))
        };
        write!(f, "{}: {faults}{warnings}", crate::error::printable(&self.subject))?;
        super::write_map_files(f, &self.map_files)
    }
}

/// Checks a checkpoint, a `.map` file, a folder of those, or the map of that name.
pub fn check(path: &Path, options: &Options) -> Result<Findings> {
    let is_map_file = path.extension().is_some_and(|extension| extension == "map");
    if is_map_file || !path.exists() && Map::open_among(path, &options.maps).is_ok() {
        return lint(path, &options.maps);
    }
    let files = SearchPath::files_in(path);
    if files.is_empty() {
        return check_checkpoint(path, options);
    }
    let mut all = Findings { subject: path.display().to_string(), ..Findings::default() };
    let folders = [&[path.to_owned()], &options.maps[..]].concat();
    for file in files {
        let found = lint(&file, &folders)?;
        for (known, new) in [(&mut all.faults, found.faults), (&mut all.warnings, found.warnings)] {
            for one in new {
                // Each file has read the others anew, so only the wording tells what is known already.
                if !known.iter().any(|other| other.render(false) == one.render(false)) {
                    known.push(one);
                }
            }
        }
    }
    Ok(all)
}

fn check_checkpoint(path: &Path, options: &Options) -> Result<Findings> {
    // A faulty map is no fault of the checkpoint.
    SearchPath::open(&options.maps)?;
    let mut findings = Findings { subject: path.display().to_string(), ..Findings::default() };
    let Some(mut input) = findings.absorb(Input::open_as_it_is(path, options, Inputs::default()))? else {
        return Ok(findings);
    };
    findings.absorb(input.read_plan())?;
    if input.checkpoint.weights.faults.is_empty() && encoded::quantisation(&input.checkpoint).is_some() {
        match encoding::dequantise(&mut input, options) {
            // A scheme that mapc does not know is no fault of the files.
            Err(error) if error.kind() == ErrorKind::Usage => findings.warnings.push(error.into_warning()),
            outcome => drop(findings.absorb(outcome)?),
        }
    }
    findings.absorb(input.remove_wrapper(options))?;
    let checkpoint = &input.checkpoint;
    findings.warnings.extend(checkpoint.warnings.clone());
    findings.absorb(Error::all(checkpoint.faults(|_| true)))?;
    findings.subject += &format!(" ({}", checkpoint.description);

    let mut equalities: Vec<Equality> = Equality::of_replicas(&checkpoint.weights, |_| true).collect();
    equalities.extend(input.derivation.equalities.iter().cloned());
    let chosen = if checkpoint.weights.faults.is_empty() {
        identify(&input.search.known(None)?, checkpoint, input.saved_with.as_ref(), None, options)
    } else {
        Ok(None)
    };
    match chosen {
        // That the files leave the reading open is no fault of theirs.
        Err(error) if error.kind() == ErrorKind::Usage && options.from.is_none() => {
            findings.warnings.extend(
                error.diagnostics().iter().map(|diagnostic| Diagnostic { is_warning: true, ..diagnostic.clone() }),
            );
        }
        Ok(None) if findings.faults.is_empty() => {
            findings.absorb_route(&input, options, &mut equalities)?;
        }
        outcome => {
            if let Some(reading) = findings.absorb(outcome)?.flatten() {
                findings.subject += &format!(" as {}", reading.program.name());
                findings.map_files = input.search.among(reading.program.files());
                findings.warnings.extend(row_order::warning(&reading, &options.resources).ok().flatten());
                findings.absorb_route(&input, options, &mut equalities)?;
            }
        }
    }
    findings.subject += ")";
    read_everything(&input, &equalities, options, &mut findings)?;
    Ok(findings)
}

/// Each tensor is read on its own, so that one fault hides no other.
fn read_everything(input: &Input, equalities: &[Equality], options: &Options, findings: &mut Findings) -> Result<()> {
    let (checkpoint, resources) = (&input.checkpoint, &options.resources);
    let moments = checkpoint
        .optimizer
        .iter()
        .flat_map(|optimizer| optimizer.moments.tensors.iter().chain(&optimizer.masters.tensors));
    let tensors: Vec<_> = checkpoint.weights.tensors.iter().chain(moments).collect();
    resources.progress.expect(tensors.iter().fold(0, |sum, (_, tensor)| tensor.bytes().saturating_add(sum)));
    let faulty: std::collections::HashSet<_> = checkpoint.weights.faults.iter().map(|(slot, _)| slot).collect();
    let mut non_finite = IndexMap::<&str, u64>::new();
    for (slot, tensor) in tensors.into_iter().filter(|(slot, _)| !faulty.contains(slot)) {
        let count = AtomicU64::new(0);
        let sink = |bytes: &[u8], _| {
            count.fetch_add(count_non_finite(bytes, tensor.dtype), Ordering::Relaxed);
            Ok(())
        };
        findings.absorb(runtime::run(
            &[Task::Write { tensor: tensor.clone(), target: Target::Sink(Box::new(sink)) }],
            resources,
        ))?;
        if let count @ 1.. = count.into_inner() {
            *non_finite.entry(&slot.name).or_default() += count;
        }
    }
    if !non_finite.is_empty() {
        let values = text::count(non_finite.values().sum::<u64>() as usize, "non-finite value");
        let error =
            err!(Checkpoint, "there is NaN or infinity in {}", text::list_folded(non_finite.keys().copied(), 8))
                .note(format!("{values} in all"));
        findings.absorb::<()>(Err(
            error.help("training diverged or overflowed before this save; go back to an earlier step")
        ))?;
    }
    let mut differing = IndexMap::<String, (Error, usize)>::new();
    for equality in equalities {
        let differs = std::sync::OnceLock::new();
        let task = equality.task(|_, _| {
            differs.get_or_init(|| ());
            Ok(())
        });
        findings.absorb(runtime::run(&[task], resources))?;
        if differs.get().is_some() {
            differing.entry(text::folded(&equality.name)).or_insert((equality.error(), 0)).1 += 1;
        }
    }
    let folded = differing.into_iter().map(|(name, (error, count))| {
        if count > 1 { error.note(format!("so it is with {count} pairs of {name}")) } else { error }
    });
    findings.absorb(Error::all(folded))?;
    findings.absorb(input.files.verify_checksums())?;
    input.files.check_unchanged()
}

/// A value is not finite if its bits under a mask are a certain pattern.
fn count_non_finite(bytes: &[u8], dtype: DType) -> u64 {
    macro_rules! count {
        ($bits:ty, $mask:expr, $pattern:expr) => {
            bytes.as_chunks().0.iter().filter(|value| <$bits>::from_le_bytes(**value) & $mask == $pattern).count()
                as u64
        };
    }
    match dtype {
        DType::F64 | DType::C128 => count!(u64, 0x7ff << 52, 0x7ff << 52),
        DType::F32 | DType::C64 => count!(u32, 0xff << 23, 0xff << 23),
        DType::F16 | DType::C32 => count!(u16, 0x7c00, 0x7c00),
        DType::BF16 => count!(u16, 0x7f80, 0x7f80),
        DType::F8E5M2 => count!(u8, 0x7c, 0x7c),
        DType::F8E4M3 => count!(u8, 0x7f, 0x7f),
        DType::F8E4M3Fnuz | DType::F8E5M2Fnuz => bytes.iter().filter(|byte| **byte == 0x80).count() as u64,
        DType::F8E8M0 => bytes.iter().filter(|byte| **byte == 0xff).count() as u64,
        _ => 0,
    }
}
