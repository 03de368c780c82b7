//! One test for each case in `tests/corpus` and each mode that applies to it. The judge shares no code with mapc.

use std::process::{Command, Output};

use libtest_mimic::{Arguments, Trial};

fn judge(arguments: &[&str]) -> Output {
    let mut command = Command::new("python3");
    command.args(["tests/tools/check_corpus.py", env!("CARGO_BIN_EXE_mapc"), "--corpus", "tests/corpus"]);
    command.args(arguments).output().expect("the corpus is judged by python3")
}

fn main() {
    let listed = String::from_utf8(judge(&["--list"]).stdout).unwrap();
    let mut trials = Vec::new();
    for line in listed.lines() {
        let (case, mode) = line.split_once(' ').unwrap();
        let (case, mode) = (case.to_owned(), mode.to_owned());
        trials.push(Trial::test(format!("{case}::{mode}"), move || {
            let run = judge(&[&case, "--mode", &mode]);
            if run.status.success() {
                return Ok(());
            }
            Err(String::from_utf8_lossy(&[run.stdout, run.stderr].concat()).into())
        }));
    }
    assert!(!trials.is_empty(), "the judge lists no cases");
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
