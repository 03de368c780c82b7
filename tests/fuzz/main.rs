//! Seeded mutations of real files and maps. Any answer will do, except a panic. `scripts/fuzz` searches for longer.

mod jobs;
mod mutate;
mod targets;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use targets::Target;

fn fuzz(name: &str) {
    let target = Target::named(name);
    let (inputs, mut outcomes, mut failures) = (target.inputs(), [0; 2], Vec::new());
    for seed in 0..600 {
        let random = &mut Rng::with_seed(seed);
        let input = mutate::mutate(&inputs[random.usize(..inputs.len())], random);
        match catch_unwind(AssertUnwindSafe(|| target.accepts(&input))) {
            Ok(is_accepted) => outcomes[usize::from(is_accepted)] += 1,
            Err(_) => failures.push(seed),
        }
    }
    assert!(failures.is_empty(), "{name} panicked with the seeds {failures:?}");
    assert!(outcomes[0] > 0 && outcomes[1] > 0, "{name} does not reach both outcomes: {outcomes:?}");
}

#[test]
fn pickles() {
    fuzz("pickles");
}

#[test]
fn archives() {
    fuzz("archives");
}

#[test]
fn headers() {
    fuzz("headers");
}

#[test]
fn configs() {
    fuzz("configs");
}

#[test]
fn gguf() {
    fuzz("gguf");
}

#[test]
fn tokenizers() {
    fuzz("tokenizers");
}

#[test]
fn maps() {
    fuzz("maps");
}

#[test]
fn plans() {
    fuzz("plans");
}

#[test]
fn adapters() {
    fuzz("adapters");
}

#[test]
fn schemes() {
    fuzz("schemes");
}

#[test]
fn settings() {
    fuzz("settings");
}

#[test]
fn saves() {
    fuzz("saves");
}
