//! The config and degrees that a map is tried on while it is written.

use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::compile::{self, Facts, Focus, Hand, Program, Settings};
use crate::convert::settings::apply_settings;
use crate::dtype::DType;
use crate::error::{Diagnostic, Result};
use crate::format::config;
use crate::mesh::{Axes, Grid, Mesh};
use crate::tools::explain::{Section, sections};

const MARK: &str = "# sample:";
/// The uses of rules that are built in full. Of the rest, one of each kind is.
const BUILT: usize = 1024;

pub struct Sample {
    pub config: Value,
    degrees: Grid,
    settings: Settings,
    /// As in "config.json at tp 2".
    pub title: String,
}

/// What a map does with the sample.
pub struct Trial {
    pub map: String,
    pub rules: Vec<Section>,
    pub findings: Vec<Diagnostic>,
}

/// Where the text after `# sample:` is.
pub fn comment_in(text: &str) -> Option<Range<usize>> {
    let mut start = 0;
    for line in text.split_inclusive('\n') {
        if let Some(rest) = line.trim_start().strip_prefix(MARK) {
            let from = start + line.len() - rest.trim_start().len();
            return Some(from..from + rest.trim().len());
        }
        start += line.len();
    }
    None
}

impl Sample {
    /// By the file's own comment, or else by the editor's `setting`, or else a `config.json` beside the file.
    pub fn find(file: &str, text: &str, setting: Option<&str>) -> Option<Result<Self>> {
        let folder = Path::new(file).parent().unwrap_or(Path::new(""));
        match comment_in(text).map(|comment| &text[comment]).or(setting) {
            Some(stated) => Some(Self::read(folder, stated)),
            None => (folder.is_absolute() && folder.join("config.json").is_file()).then(|| Self::read(folder, "")),
        }
    }

    /// `stated` is a path from `folder`, and then degrees and settings as `name=value`.
    fn read(folder: &Path, stated: &str) -> Result<Self> {
        let (assignments, path): (Vec<&str>, Vec<&str>) =
            stated.split_whitespace().partition(|word| word.contains('='));
        let path = if path.is_empty() { "config.json".into() } else { path.join(" ") };
        let (mut mesh, mut axes, mut settings) = (Mesh::WHOLE, Axes::new(), Settings::new());
        for (name, value) in assignments.iter().filter_map(|word| word.split_once('=')) {
            let degree = || value.parse().map_err(|_| err!(Usage, "{name} is a whole number, and not `{value}`"));
            match name {
                "tp" => mesh.tp = degree()?,
                "pp" => mesh.pp = degree()?,
                "ep" => mesh.ep = degree()?,
                "vp" => mesh.vp = degree()?,
                "etp" => drop(axes.insert(name.into(), degree()?)),
                _ => drop(settings.insert(name.into(), config::scalar(value))),
            }
        }
        // Opening a file must not reach the network, so this is never a model's name on the hub.
        let file: PathBuf = folder.join(crate::io::local::with_home(&path));
        if !file.is_absolute() || !file.is_file() && !file.join("config.json").is_file() {
            let help = "write `# sample: PATH tp=2`, with the path from this file to a config or a model's folder";
            return Err(err!(Usage, "there is no config at {}", file.display()).help(help));
        }
        let degrees = Grid::stated(mesh, &axes)?;
        let title = if degrees == Grid::WHOLE { path } else { format!("{path} at {degrees}") };
        Ok(Self { config: crate::read_config(&file)?, degrees, settings, title })
    }

    /// Gives `ask` what a program's expressions refer to under this sample.
    pub fn with_facts<T>(&self, program: &Program, ask: impl FnOnce(Facts) -> Result<T>) -> Result<T> {
        let mut config = self.config.clone();
        let settings = apply_settings(program, &self.settings, &mut config)?;
        let degrees = if program.is_a_layouts_own() { Grid::WHOLE } else { self.degrees };
        let focus = Focus::Survey { first: BUILT };
        ask(Facts { config: &config, settings: &settings, degrees, focus, ..Facts::default() })
    }

    /// Nothing for a map without a layout, whose shapes only a checkpoint tells.
    pub fn try_on(&self, program: &Program) -> Option<Trial> {
        program.layout_name()?;
        let mut trial = Trial { map: program.name().into(), rules: vec![], findings: vec![] };
        match self.with_facts(program, |facts| compile::write(program, facts, &|_| false)) {
            Ok(compiled) => {
                trial.findings.extend(compiled.faults.iter().flat_map(|fault| fault.diagnostics().to_vec()));
                trial.findings.extend(compiled.warnings);
                // Steps are shown in the order in which the rule has them.
                let circuit = if program.anchor == Hand::Right { compiled.circuit.inverse() } else { compiled.circuit };
                trial.rules = sections(&circuit, DType::F32);
            }
            Err(error) => trial.findings = error.diagnostics().to_vec(),
        }
        Some(trial)
    }
}
