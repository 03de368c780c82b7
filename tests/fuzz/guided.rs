//! The fuzz target that `FUZZ_TARGET` names, under libFuzzer as `scripts/fuzz` builds it.
//!
//! Built plainly, `guided_fuzz samples FOLDER` writes its first inputs, and `guided_fuzz FILE...` replays findings.

#![cfg_attr(fuzzing, no_main)]

mod jobs;
#[cfg(fuzzing)]
mod mutate;
mod targets;

use targets::Target;

thread_local! {
    static TARGET: Target = Target::named(&std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET names the parser"));
}

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    TARGET.with(|target| target.accepts(input));
});

// Half of the changes are libFuzzer's own.
#[cfg(fuzzing)]
libfuzzer_sys::fuzz_mutator!(|input: &mut [u8], size: usize, most: usize, seed: u32| {
    if seed % 2 == 0 {
        return libfuzzer_sys::fuzzer_mutate(input, size, most);
    }
    let changed = mutate::mutate(&input[..size], &mut fastrand::Rng::with_seed(seed.into()));
    let size = changed.len().min(most);
    input[..size].copy_from_slice(&changed[..size]);
    size
});

#[cfg(not(fuzzing))]
fn main() {
    TARGET.with(|target| match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [command, folder] if command == "samples" => {
            for (index, input) in target.inputs().into_iter().enumerate() {
                std::fs::write(format!("{folder}/sample-{index}"), input).unwrap();
            }
        }
        files => {
            for file in files {
                println!("{file}: accepted = {}", target.accepts(&std::fs::read(file).unwrap()));
            }
        }
    });
}
