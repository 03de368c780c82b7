//! Targets for the files that only a job with certain options reads: adapters, schemes, settings and training state.

use std::path::Path;

use mapc::{Live, Lora, Options, Plan, Rank, Wanted, ndarray};

use crate::targets::{Part, Sample, converts, header, json, parts_of_folder, shown, spliced};

fn in_corpus(path: &str) -> String {
    format!("tests/corpus/{path}")
}

fn json_or_header(file: &[u8]) -> Vec<Part> {
    [json(file), header(file)].concat()
}

/// JSON and YAML alike.
fn text(file: &[u8]) -> Vec<Part> {
    let is_text = file.len() > 16 && std::str::from_utf8(file).is_ok();
    is_text.then_some((0..file.len(), spliced as _)).into_iter().collect()
}

pub fn adapters(scratch: &Path) -> Vec<Sample> {
    let mut samples = Vec::new();
    for kind in ["patterns-llama", "experts-gptoss", "trainable-tokens-llama", "dora-llama"] {
        let case = in_corpus(&format!("lora-merge-{kind}"));
        let base = Path::new(&case).join("input");
        samples.extend(parts_of_folder(
            scratch,
            &format!("{case}/adapter"),
            json_or_header,
            move |folder, _, mut options| {
                (options.lora, options.base) = (Some(Lora::Merge), Some(base.clone()));
                converts(options, |options| mapc::convert(folder, "hf", options))
            },
        ));
    }
    samples.extend(parts_of_folder(
        scratch,
        &in_corpus("lora-run-verl-fsdp3/input"),
        json,
        |folder, flags, mut options| {
            options.lora = Some(if flags & 1 == 0 { Lora::Merge } else { Lora::Adapter });
            converts(options, |options| mapc::convert(folder, "hf", options))
        },
    ));
    samples
}

/// Quantised models are decoded, moved through a map as they are, or imitated.
pub fn schemes(scratch: &Path) -> Vec<Sample> {
    let kinds = [
        "awq-qwen2",
        "bnb-nf4-nested-qwen3",
        "ct-int4-asym-llama",
        "ct-nvfp4-qwen3",
        "fp8-ue8m0-llama",
        "gptq-actorder-llama",
        "modelopt-nvfp4-llama",
        "mxfp4-gptoss",
    ];
    let mut samples = Vec::new();
    for case in kinds.map(|kind| in_corpus(&format!("dequant-{kind}"))) {
        let dense = Path::new(&case).join("expected");
        samples.extend(parts_of_folder(
            scratch,
            &format!("{case}/input"),
            json_or_header,
            move |folder, flags, mut options| {
                let (input, to) = match flags & 3 {
                    0 => (folder, "vllm"),
                    1 => {
                        options.quantize_like = Some(folder.into());
                        (dense.as_path(), "hf")
                    }
                    _ => {
                        options.dequantize = true;
                        (folder, "hf")
                    }
                };
                converts(options, |options| mapc::convert(input, to, options))
            },
        ));
    }
    samples
}

/// What trainers and libraries keep beside the weights.
pub fn settings(scratch: &Path) -> Vec<Sample> {
    let cases = [
        "megatron-qwen3vl-bridge",
        "megatron-qwen3-verl",
        "litgpt-llama",
        "olmo-olmo2-fsdp2",
        "report-sentence-modules",
        "report-added-tokens-in-padding",
    ];
    let to_hf = |folder: &Path, _, options| converts(options, |options| mapc::convert(folder, "hf", options));
    let mut samples = Vec::new();
    for case in cases {
        samples.extend(parts_of_folder(scratch, &in_corpus(&format!("{case}/input")), text, to_hf));
    }
    samples.extend(parts_of_folder(scratch, &in_corpus("vllm-qwen2-tp2-pp2/input"), header, to_hf));
    samples
}

/// A trainer's parts with their receipts, and a finished folder with its optimizer and state.
pub fn saves(scratch: &Path) -> Vec<Sample> {
    let mut samples = Vec::new();
    for folder in ["tests/compat/3/save", "tests/compat/4/save", "tests/compat/3/finished"] {
        samples.extend(parts_of_folder(scratch, folder, json_or_header, |folder, flags, mut options| {
            options.optimizer = flags & 1 == 0;
            if flags & 2 == 0 {
                return converts(options, |options| mapc::convert(folder, "hf", options));
            }
            resumes(folder, &options)
        }));
    }
    samples
}

fn resumes(folder: &Path, options: &Options) -> bool {
    let plan = Plan::read("tests/compat/3/toy.plan").unwrap();
    let mut arrays = Vec::new();
    for (slot, shape) in plan.tensors(Rank::default()) {
        let shape: Vec<usize> = shape.iter().map(|&size| size as usize).collect();
        arrays.push((slot.name, ndarray::ArrayD::<f32>::zeros(shape)));
    }
    let mut live: Vec<_> =
        arrays.iter_mut().map(|(name, array)| Live::new_mut(name, array.view_mut()).unwrap()).collect();
    let mut wanted = Wanted::default();
    wanted.state = Some(vec![]);
    shown(plan.load_training(folder, &mut live, wanted, Rank::default().into(), options)).is_some()
}
