//! What each release stored still opens, and what a later one stored is refused as such.
//!
//! In `tests/compat/<version>`, `model` is the answer, and `save` was cut from it with NumPy and not with a map.
//! `make.py` says how the rest was stored.

#[path = "compat/1/program.rs"]
mod program_1;

use std::fs;
use std::path::Path;

use mapc::ndarray::ArrayD;
use mapc::{Live, Map, Mesh, Options, Plan, Rank, SaveId};

fn tensors(folder: &Path) -> Vec<(String, Vec<usize>, Vec<u8>)> {
    let bytes = fs::read(folder.join("model.safetensors")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let mut tensors: Vec<_> =
        file.iter().map(|(name, view)| (name.to_owned(), view.shape().to_vec(), view.data().to_vec())).collect();
    tensors.sort();
    tensors
}

#[test]
fn every_stored_format_opens() {
    for release in fs::read_dir("tests/compat").unwrap().map(|entry| entry.unwrap().path()) {
        let (save, out) = (release.join("save"), tempfile::tempdir().unwrap());
        let mut options = Options::default();
        (options.output, options.force) = (Some(out.path().join("model")), true);
        let ways: [&dyn Fn() -> mapc::Result<mapc::Report>; 3] = [
            &|| mapc::convert(&save, "hf", &options),
            &|| Map::open(release.join("toy.map"))?.apply(&save, &options),
            &|| Plan::read(release.join("toy.plan"))?.apply(&save, &options),
        ];
        for convert in ways {
            convert().unwrap();
            assert_eq!(tensors(&out.path().join("model")), tensors(&release.join("model")));
        }
    }
}

const MEGATRON: &str = "tests/corpus/megatron-llama-tp2-pp2";

fn into(folder: &Path) -> Options {
    let mut options = Options::default();
    options.output = Some(folder.into());
    options
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            copy(&entry.path(), &to.join(entry.file_name()));
        } else {
            fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

#[test]
fn stored_plans_of_built_in_maps_give_the_frameworks_answers() {
    let plans: Vec<_> = fs::read_dir("tests/compat/1/plans").unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(plans.len(), 5);
    for plan in plans {
        let (case, out) = (Path::new("tests/corpus").join(plan.file_stem().unwrap()), tempfile::tempdir().unwrap());
        Plan::read(&plan).unwrap().apply(case.join("input"), &into(out.path())).unwrap();
        assert_eq!(tensors(out.path()), tensors(&case.join("expected")), "{}", plan.display());
    }
}

#[test]
fn a_stored_save_converts_to_every_framework_and_finishes() {
    let (save, answer) = (Path::new("tests/compat/1/built-in-save"), Path::new(MEGATRON).join("expected"));
    for framework in ["hf", "megatron", "colossalai", "meta"] {
        let (middle, out) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        mapc::convert(save, framework, &into(middle.path())).unwrap();
        mapc::convert(middle.path(), "hf", &into(out.path())).unwrap();
        assert_eq!(tensors(out.path()), tensors(&answer), "{framework}");
    }

    // A trainer that is upgraded between its save and its finish compiles today's maps.
    let stored = Plan::read("tests/compat/1/plans/megatron-llama-tp2-pp2.plan").unwrap();
    let settings =
        serde_json::from_str(r#"{"transformer_impl": "local", "make_vocab_size_divisible_by": 32}"#).unwrap();
    let (map, config) = (Map::open("megatron.llama").unwrap(), mapc::read_config(&answer).unwrap());
    for plan in [Plan::compile(&map, &config, stored.mesh(), &settings).unwrap(), stored] {
        let step = tempfile::tempdir().unwrap();
        copy(save, step.path());
        plan.finish(step.path(), &SaveId::named(1), &Options::default()).unwrap();
        assert_eq!(tensors(step.path()), tensors(&answer));
    }
}

#[test]
fn a_stored_plan_loads_other_frameworks_files() {
    let plan = Plan::read("tests/compat/1/plans/meta-llama-tp2.plan").unwrap();
    let (case, megatron) = (Path::new("tests/corpus/meta-llama-tp2"), tempfile::tempdir().unwrap());
    mapc::convert(case.join("expected"), "megatron", &into(megatron.path())).unwrap();
    let loaded = |folder: &Path| {
        let mut arrays = Vec::new();
        for (slot, shape) in plan.tensors(Rank::default()) {
            arrays.push((slot, ArrayD::<f32>::zeros(shape.iter().map(|&size| size as usize).collect::<Vec<_>>())));
        }
        let live = arrays.iter_mut().map(|(slot, array)| Live::new_mut(&slot.name, array.view_mut()).unwrap());
        plan.load(folder, &mut live.collect::<Vec<_>>(), Rank::default(), &Options::default()).unwrap();
        arrays
    };
    let metas_own = loaded(&case.join("input"));
    assert!(metas_own.iter().all(|(_, array)| array.iter().any(|value| *value != 0.0)));
    assert_eq!(loaded(&case.join("expected")), metas_own);
    assert_eq!(loaded(megatron.path()), metas_own);
}

#[test]
fn a_users_map_that_extends_built_in_ones_runs_both_ways() {
    let (map, case) = (Map::open("tests/compat/1/extended.map").unwrap(), Path::new(MEGATRON));
    let [whole, shards, back] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    map.apply(case.join("input"), &into(whole.path())).unwrap();
    assert_eq!(tensors(whole.path()), tensors(&case.join("expected")));

    let mut options = into(shards.path());
    (options.reverse, options.mesh) = (true, Mesh { tp: 2, pp: 2, ..Mesh::WHOLE });
    map.apply(case.join("expected"), &options).unwrap();
    mapc::convert(shards.path(), "hf", &into(back.path())).unwrap();
    assert_eq!(tensors(back.path()), tensors(&case.join("expected")));
}

/// Users' maps import these files, and use or override these names.
#[test]
fn the_built_in_maps_keep_their_names() {
    for line in fs::read_to_string("tests/compat/1/names.txt").unwrap().lines() {
        let (file, name) = line.split_once(' ').unwrap();
        let text = fs::read_to_string(Path::new("mappings").join(file)).unwrap();
        let mut rests =
            text.lines().filter_map(|line| line.trim_start().trim_start_matches("override ").strip_prefix(name));
        assert!(rests.any(|rest| rest.starts_with([' ', '(', ':'])), "{line}");
    }
}

#[test]
fn files_from_a_newer_release_say_so() {
    let plan = fs::read_to_string("tests/compat/1/toy.plan").unwrap().replacen("mapc-plan 1", "mapc-plan 999", 1);
    let folder = tempfile::tempdir().unwrap();
    let parts = folder.path().join("mapc-parts/any");
    fs::create_dir_all(&parts)
        .and_then(|()| fs::write(parts.join("tp0-pp0-ep0-shard0.json"), r#"{"version": 999}"#))
        .unwrap();
    let errors = [
        Plan::from_bytes(plan.as_bytes()).err(),
        Map::parse("mapc 999\nnew syntax\n").err(),
        mapc::convert(folder.path(), "hf", &Options::default()).err(),
    ];
    for error in errors.map(|error| error.unwrap().to_string()) {
        assert!(error.contains("version 999") && error.contains("newer mapc"), "{error}");
    }
}
