//! Runs the cases in `tests/language`. A case is a map after a line `#=== title`, with lines that say what it does:
//!
//! - `#: config JSON`, `#: mesh JSON` and `#: set JSON`: what it is compiled for.
//! - `#: in NAME SHAPE [RANK]`: an input. Elements count up from 0 across all inputs; `#: again` repeats the last values.
//! - `#: out NAME SHAPE VALUES [RANK]`: an output. The inverse must give the inputs back, unless there is `#: lossy`.
//! - `#: reverse`: the inputs are the right side's.
//! - `#: error TEXT`: one line for each error, in order. `TEXT` is fragments of it, separated by ` ... `.
//! - `#: warning TEXT`: the same for a warning that there must be.
//! - `#: args JSON`: it reads a checkpoint that has these `args` and one tensor, `w`. `#: reverse` writes one instead.
//! - `#: gives JSON`: the whole config that this gives, or in reverse the `args`. There are just the warnings listed.
//! - `#: check`: the map goes to `mapc check`, and is not run. It must have just the errors and warnings listed.
//!
//! Each file's messages are also kept whole, in a `.messages` file beside it. `UPDATE_EXPECT=1` rewrites those.

use std::path::Path;
use std::process::Command;

use libtest_mimic::{Arguments, Trial};
use mapc::ndarray::ArrayD;
use mapc::{Diagnostic, Live, Map, Mesh, Options, Plan, Rank, Slot};
use safetensors::tensor::{Dtype, TensorView};
use serde_json::Value;

const ARGS_FILE: &str = "framework_args.json";

type Tensors = Vec<(Slot, ArrayD<f32>)>;
type Fields = serde_json::Map<String, Value>;

#[derive(Default, Clone)]
struct Case {
    title: String,
    text: String,
    config: Value,
    args: Option<Value>,
    record: Value,
    mesh: Fields,
    settings: Fields,
    inputs: Tensors,
    outputs: Tensors,
    errors: Vec<String>,
    warnings: Vec<String>,
    is_lossy: bool,
    is_reversed: bool,
    is_only_checked: bool,
}

#[derive(Default)]
struct Outcome {
    outputs: Tensors,
    record: Value,
    errors: Vec<String>,
    warnings: Vec<String>,
}

impl Outcome {
    fn note(&mut self, diagnostics: &[Diagnostic]) {
        for diagnostic in diagnostics {
            let known = if diagnostic.is_warning { &mut self.warnings } else { &mut self.errors };
            if !known.contains(&diagnostic.render(false)) {
                known.push(diagnostic.render(false));
            }
        }
    }
}

impl Case {
    fn parse(title: &str, text: &str) -> Self {
        let mut case = Self { title: title.into(), text: text.into(), ..Self::default() };
        let (mut next, mut last) = (0, 0);
        for line in text.lines().filter_map(|line| line.strip_prefix("#: ")) {
            let (keyword, rest) = line.split_once(' ').unwrap_or((line, ""));
            let (name, values) = rest.split_once(' ').unwrap_or_default();
            let values: Vec<Value> =
                serde_json::Deserializer::from_str(values).into_iter().map_while(Result::ok).collect();
            let shape = || serde_json::from_value::<Vec<usize>>(values[0].clone()).unwrap();
            let slot = |at: usize| {
                let rank = values.get(at).map(|rank| serde_json::from_value::<Rank>(rank.clone()).unwrap());
                Slot::new(name, rank.unwrap_or_default())
            };
            match keyword {
                "config" => case.config = serde_json::from_str(rest).unwrap(),
                "args" => case.args = Some(serde_json::from_str(rest).unwrap()),
                "gives" => case.record = serde_json::from_str(rest).unwrap(),
                "mesh" => case.mesh = serde_json::from_str(rest).unwrap(),
                "set" => case.settings = serde_json::from_str(rest).unwrap(),
                "again" => next = last,
                "lossy" => case.is_lossy = true,
                "reverse" => case.is_reversed = true,
                "check" => case.is_only_checked = true,
                "error" => case.errors.push(rest.into()),
                "warning" => case.warnings.push(rest.into()),
                "in" => {
                    (last, next) = (next, next + shape().iter().product::<usize>());
                    let counted = (last..next).map(|n| n as f32).collect();
                    case.inputs.push((slot(1), ArrayD::from_shape_vec(shape(), counted).unwrap()));
                }
                "out" => {
                    let stated = serde_json::from_value(values[1].clone()).unwrap();
                    case.outputs.push((slot(2), ArrayD::from_shape_vec(shape(), stated).unwrap()));
                }
                other => panic!("{title}: unknown line `{other}`"),
            }
        }
        case
    }

    fn compile(&self) -> mapc::Result<Plan> {
        let mut axes = self.mesh.clone();
        let mut degree = |axis: &str| axes.remove(axis).map_or(1, |degree| degree.as_u64().unwrap() as u32);
        let mesh = Mesh { tp: degree("tp"), pp: degree("pp"), ep: degree("ep"), vp: degree("vp") };
        let axes = serde_json::from_value(axes.into()).unwrap();
        let plan = Plan::compile_on(&Map::parse(&self.text)?, &self.config, mesh, &axes, &self.settings)?;
        Ok(if self.is_reversed { plan.inverse() } else { plan })
    }

    /// Records travel only with files.
    fn converted(&self, args: &Value) -> Outcome {
        let (input, output) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let tensor = TensorView::new(Dtype::U8, vec![1], &[0]).unwrap();
        safetensors::serialize_to_file([("w", tensor)], None, &input.path().join("model.safetensors")).unwrap();
        for (name, record) in [("config.json", &self.config), (ARGS_FILE, args)] {
            if !record.is_null() {
                std::fs::write(input.path().join(name), record.to_string()).unwrap();
            }
        }
        let mut options = Options::default();
        (options.output, options.reverse, options.sync) = (Some(output.path().into()), self.is_reversed, false);
        let mut outcome = Outcome::default();
        match Map::parse(&self.text).and_then(|map| map.apply(input.path(), &options)) {
            Ok(report) => {
                let name = if self.is_reversed { ARGS_FILE } else { "config.json" };
                outcome.record = mapc::read_config(output.path().join(name)).unwrap();
                outcome.note(&report.warnings);
            }
            Err(error) => outcome.note(error.diagnostics()),
        }
        outcome
    }

    fn outcome(&self) -> Outcome {
        if let Some(args) = &self.args {
            return self.converted(args);
        }
        if self.is_only_checked {
            return checked(&self.text);
        }
        let mut outcome = Outcome::default();
        let result = self.compile().and_then(|plan| {
            outcome.note(plan.warnings());
            run(&plan, &self.inputs)
        });
        match result {
            Ok((outputs, warnings)) => {
                outcome.outputs = outputs;
                outcome.note(&warnings);
            }
            Err(error) => outcome.note(error.diagnostics()),
        }
        outcome
    }

    fn check(&self) {
        let Outcome { outputs, record, errors, warnings } = self.outcome();
        let describes = |wanted: &String, found: &String| wanted.split(" ... ").all(|part| found.contains(part));
        let all = [errors.concat(), warnings.concat()].concat();
        assert_eq!(errors.len(), self.errors.len(), "{all}");
        assert!(self.errors.iter().zip(&errors).all(|(wanted, found)| describes(wanted, found)), "{all}");
        for wanted in &self.warnings {
            assert!(warnings.iter().any(|found| describes(wanted, found)), "no `{wanted}` in {all}");
        }
        assert_eq!(record, self.record);
        if self.is_only_checked || self.args.is_some() {
            return assert_eq!(warnings.len(), self.warnings.len(), "{all}");
        }
        assert_eq!(outputs, sorted(self.outputs.clone()));
        if errors.is_empty() && !self.is_lossy {
            let back = run(&self.compile().unwrap().inverse(), &outputs).unwrap_or_else(|error| panic!("{error}"));
            assert_eq!(back.0, sorted(self.inputs.clone()));
        }
    }
}

fn run(plan: &Plan, inputs: &Tensors) -> mapc::Result<(Tensors, Vec<Diagnostic>)> {
    let live: Vec<Live> =
        inputs.iter().map(|(slot, array)| Live::new(&slot.name, array.view()).unwrap().on(slot.rank)).collect();
    let transform = plan.transform(&live, &Options::default())?;
    let blank = |shape: &[u64]| ArrayD::zeros(shape.iter().map(|&size| size as usize).collect::<Vec<_>>());
    let mut outputs: Tensors = transform.outputs().map(|(slot, _, shape)| (slot.clone(), blank(shape))).collect();
    let targets =
        outputs.iter_mut().map(|(slot, array)| Live::new_mut(&slot.name, array.view_mut()).unwrap().on(slot.rank));
    let warnings = transform.run(&mut targets.collect::<Vec<_>>())?;
    Ok((sorted(outputs), warnings))
}

fn checked(text: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("case.map"), text).unwrap();
    let run = Command::new(env!("CARGO_BIN_EXE_mapc")).args(["check", "case.map"]).current_dir(&folder).output();
    let mut messages: Vec<String> = Vec::new();
    for line in String::from_utf8(run.unwrap().stderr).unwrap().split_inclusive('\n') {
        match messages.last_mut() {
            Some(last) if !line.starts_with("  error:") && !line.starts_with("  warning:") => *last += line,
            _ => messages.push(line.into()),
        }
    }
    let (warnings, errors) = messages.into_iter().partition(|message| message.starts_with("  warning:"));
    Outcome { errors, warnings, ..Outcome::default() }
}

fn sorted(mut tensors: Tensors) -> Tensors {
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    tensors
}

fn compare_messages(cases: &[Case], stored: &Path) {
    let mut text = String::new();
    for case in cases.iter().filter(|case| !case.errors.is_empty() || !case.warnings.is_empty()) {
        let outcome = case.outcome();
        text += &format!("=== {}\n{}{}\n", case.title, outcome.errors.concat(), outcome.warnings.concat());
    }
    let lines: String = text.lines().map(|line| format!("{}\n", line.trim_end())).collect();
    expect_test::expect_file![stored].assert_eq(&lines);
}

fn main() {
    let mut trials = Vec::new();
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/language")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|extension| extension != "cases") {
            continue;
        }
        let (text, topic) = (std::fs::read_to_string(&path).unwrap(), path.file_stem().unwrap().display().to_string());
        let titled = text.split("#=== ").filter_map(|case| case.split_once('\n'));
        let cases: Vec<Case> = titled.map(|(title, text)| Case::parse(title, text)).collect();
        assert!(!cases.is_empty(), "{topic} has no cases");
        for case in cases.clone() {
            trials.push(Trial::test(format!("{topic}::{}", case.title), move || {
                case.check();
                Ok(())
            }));
        }
        if cases.iter().any(|case| !case.errors.is_empty()) {
            trials.push(Trial::test(format!("{topic}::whole messages"), move || {
                compare_messages(&cases, &path.with_extension("messages"));
                Ok(())
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
