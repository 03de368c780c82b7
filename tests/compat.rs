//! What each release stored still opens, and what a later one stored is refused as such.
//!
//! In `tests/compat/<version>`, `model` is the answer, and `save` was cut from it with NumPy and not with a map.

use std::fs;
use std::path::Path;

use mapc::{Map, Options, Plan};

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
