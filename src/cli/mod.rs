//! The `mapc` command: it fills in [`Options`], calls the library, and prints.

mod arguments;
mod terminal;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use clap::{CommandFactory, Parser};

use crate::convert::read_config_with;
use crate::error::{Code, Error, Result};
use crate::io::{Inputs, Location};
use crate::tools::{self, Subject, Tolerance};
use crate::{Map, Options, Plan, Report, output};
use arguments::{Cli, Command, Replicas};
use terminal::Terminal;

/// Runs the command line, whose first word is the program's name, and returns its exit status.
pub fn run_command(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(error) => {
            drop(error.print());
            return error.exit_code() as u8;
        }
    };
    let terminal = Terminal { json: cli.json, quiet: cli.quiet, failure: &OnceLock::new() };
    match run(cli.command, cli.maps, terminal).and_then(|is_clean| terminal.check().map(|()| is_clean)) {
        Ok(is_clean) => u8::from(!is_clean),
        Err(error) => {
            terminal.error(&error);
            2
        }
    }
}

/// Whether nothing was found to differ or to be faulty.
fn run(command: Command, maps: Vec<PathBuf>, terminal: Terminal) -> Result<bool> {
    let mut options = Options { maps, ..Options::default() };
    let progress = &options.resources.progress.clone();
    match command {
        Command::Convert { checkpoint, to, from, job } => {
            job.fill(&mut options)?;
            options.from = from.from;
            summarise(&terminal.watch(progress, || crate::convert(&checkpoint, &to, &options))?, &options, terminal);
        }
        Command::Apply { map, checkpoint, reverse, job } => {
            job.fill(&mut options)?;
            options.reverse = reverse;
            let apply = || Subject::open(&map, &options.maps)?.apply(&checkpoint, &options);
            summarise(&terminal.watch(progress, apply)?, &options, terminal);
        }
        Command::Average { checkpoints, weights, to, from, job } => {
            job.fill(&mut options)?;
            options.from = from.from;
            let average = || crate::average(&checkpoints, &weights, &to, &options);
            summarise(&terminal.watch(progress, average)?, &options, terminal);
        }
        Command::Compile { map, config, output, reverse, force, shape } => {
            shape.fill(&mut options)?;
            refuse_to_replace(&output, force || Plan::is_at(&output))?;
            let (inputs, map) = (Inputs::default(), Map::open_among(map, &options.maps)?);
            let config = config.map(|path| read_config_with(&path, &inputs)).transpose()?.unwrap_or_default();
            terminal.diagnostics(&inputs.warnings());
            output::spare(&Location::of_output(&output)?, &[map.files(), inputs.locations()].concat())?;
            let plan = Plan::compile_on(&map, &config, options.mesh, &options.axes, &options.set)?;
            terminal.diagnostics(plan.warnings());
            if reverse { plan.inverse() } else { plan }.write(&output)?;
            terminal.result(&Written { output });
        }
        Command::Inspect { checkpoint, input } => {
            input.fill(&mut options)?;
            let inspection = tools::inspect(&checkpoint, &options)?;
            terminal.diagnostics(&inspection.warnings);
            terminal.result(&inspection);
        }
        Command::Check { paths, optimizer, from, input, limits } => {
            input.fill(&mut options)?;
            limits.fill(&mut options);
            (options.from, options.optimizer) = (from.from, optimizer);
            return paths.iter().try_fold(true, |is_clean, path| Ok(check(path, &options, terminal)? && is_clean));
        }
        Command::Diff { a, b, map, reverse, atol, rtol, replicas, from, input, limits } => {
            input.fill(&mut options)?;
            limits.fill(&mut options);
            (options.from, options.reverse, options.first_replica) = (from.from, reverse, replicas == Replicas::First);
            let map = map.map(|map| Map::open_among(map, &options.maps)).transpose()?;
            let tolerance = Tolerance { absolute: atol, relative: rtol };
            let diff = terminal.watch(progress, || tools::diff([&a, &b], map.as_ref(), tolerance, &options))?;
            terminal.diagnostics(&diff.warnings);
            terminal.result(&diff);
            return Ok(diff.equal);
        }
        Command::Infer { a, b, output, force, input, limits } => {
            input.fill(&mut options)?;
            limits.fill(&mut options);
            output.iter().try_for_each(|output| refuse_to_replace(output, force))?;
            let inference = terminal.watch(progress, || tools::infer([&a, &b], output.as_deref(), &options))?;
            terminal.diagnostics(&inference.warnings);
            match (&inference.map, output) {
                (Some(map), None) if !terminal.json => {
                    terminal.print(map.trim_end());
                    terminal.remark(&inference);
                    return Ok(inference.exact);
                }
                (Some(map), Some(output)) => {
                    let output = Location::of_output(&output)?;
                    output::spare(&output, &inference.files_read)?;
                    output.write(map.as_bytes(), true)?;
                }
                _ => {}
            }
            terminal.result(&inference);
            return Ok(inference.exact);
        }
        Command::Explain { map, checkpoint, reverse, element, html, shape, input } => {
            input.fill(&mut options)?;
            shape.fill(&mut options)?;
            options.reverse = reverse;
            let explanation = tools::explain(&Subject::open(&map, &options.maps)?, checkpoint.as_deref(), &options)?;
            if let Some(output) = &html {
                refuse_to_replace(
                    output,
                    output.extension().is_some_and(|extension| extension == "html" || extension == "htm"),
                )?;
                let read =
                    [&map].into_iter().chain(&checkpoint).chain(&options.config_path).filter(|path| path.is_file());
                output::spare(&Location::of_output(output)?, &read.cloned().map(Location::Local).collect::<Vec<_>>())?;
                Location::of_output(output)?.write(explanation.html()?.as_bytes(), true)?;
            }
            match (element, html) {
                (Some(element), _) => terminal.result(&explanation.trace(&element)?),
                (None, Some(output)) => terminal.result(&Written { output }),
                (None, None) => terminal.result(&explanation),
            }
        }
        Command::Fmt { paths, check } => return format(&paths, check, terminal),
        Command::List => {
            let catalogue = tools::list(&options.maps)?;
            terminal.diagnostics(&catalogue.warnings);
            terminal.result(&catalogue);
        }
        Command::Lsp { stdio: _ } => tools::serve(&options.maps)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "mapc", &mut script);
            terminal.print(String::from_utf8_lossy(&script));
        }
        Command::Man { folder: Some(folder) } => {
            crate::io::local::create_folder(&folder)?;
            clap_mangen::generate_to(Cli::command(), &folder).map_err(|error| Error::io("write to", &folder, error))?;
        }
        Command::Man { folder: None } => {
            terminal.note(clap_mangen::Man::new(Cli::command()).render(&mut std::io::stdout()))
        }
    }
    Ok(true)
}

#[derive(serde::Serialize)]
struct Written {
    output: PathBuf,
}

impl std::fmt::Display for Written {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "wrote {}", self.output.display())
    }
}

fn refuse_to_replace(path: &Path, is_allowed: bool) -> Result<()> {
    if path.exists() && !is_allowed {
        return Err(err!(Usage, "{} exists", path.display())
            .help("choose another name, or add --force where the command has it"));
    }
    Ok(())
}

/// Among several workers, the leader speaks for all.
fn summarise(report: &Report, options: &Options, terminal: Terminal) {
    let is_leader = options.worker.rank == 0;
    let own: Vec<_> =
        report.warnings.iter().filter(|warning| is_leader || warning.code == Code::CopiesDiffer).cloned().collect();
    terminal.diagnostics(&own);
    if is_leader {
        terminal.result(report);
    }
}

fn check(path: &Path, options: &Options, terminal: Terminal) -> Result<bool> {
    let findings = terminal.watch(&options.resources.progress, || tools::check(path, options))?;
    terminal.diagnostics(&findings.faults);
    terminal.diagnostics(&findings.warnings);
    terminal.result(&findings);
    Ok(findings.faults.is_empty())
}

fn format(paths: &[PathBuf], only_check: bool, terminal: Terminal) -> Result<bool> {
    let mut is_clean = true;
    for path in paths {
        if path.is_dir() {
            let inside = Location::Local(path.clone()).list()?.into_iter().map(|entry| (path.join(&entry.name), entry));
            let wanted = inside.filter(|(path, entry)| {
                !entry.name.starts_with('.') && !path.is_symlink() && (entry.is_folder || entry.name.ends_with(".map"))
            });
            is_clean &= format(&wanted.map(|(path, _)| path).collect::<Vec<_>>(), only_check, terminal)?;
        } else if tools::format_file(path, !only_check)? {
            terminal.remark(format_args!(
                "{} {}",
                path.display(),
                if only_check { "is not formatted" } else { "was formatted" }
            ));
            is_clean &= !only_check;
        }
    }
    Ok(is_clean)
}
