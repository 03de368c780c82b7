//! The direction of dependencies between the modules in `src`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module uses only those before it.
const ORDER: [&str; 23] = [
    "error", "limits", "text", "threads", "marked", "dtype", "mesh", "stored", "syntax", "view", "tensor", "plan",
    "compile", "io", "runtime", "format", "store", "output", "convert", "live", "tools", "cli", "python",
];
/// The code for files and bytes is after the language's, and still knows nothing of it.
const LANGUAGE: [&str; 2] = ["syntax", "compile"];
const FILES: [&str; 5] = ["io", "runtime", "format", "store", "output"];

fn code(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    if !path.is_file() || path.extension().is_none_or(|extension| extension != "rs") {
        return String::new();
    }
    let text = fs::read_to_string(path).unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).map(|line| format!("{line}\n")).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// Each name that can follow `crate::`, with the module that it is from.
fn homes(lib: &str) -> BTreeMap<&str, &str> {
    let mut homes = BTreeMap::from(ORDER.map(|module| (module, module)));
    for export in lib.split("pub use ").skip(1) {
        let path = export.split(';').next().unwrap();
        let module = words(path).next().unwrap();
        for name in words(path.rsplit("::").next().unwrap()) {
            homes.entry(name).or_insert(module);
        }
    }
    homes
}

fn used_by<'a>(module: &str, homes: &BTreeMap<&str, &'a str>) -> BTreeSet<&'a str> {
    let source = code(&Path::new("src").join(module)) + &code(&Path::new("src").join(format!("{module}.rs")));
    let mut used = BTreeSet::new();
    for rest in source.split("crate::").skip(1) {
        let paths = if rest.starts_with('{') { rest.split(';').next().unwrap() } else { words(rest).next().unwrap() };
        used.extend(words(paths).filter_map(|name| homes.get(name)));
    }
    used
}

#[test]
fn every_module_has_its_place() {
    let lib = code(Path::new("src/lib.rs"));
    let declared: BTreeSet<&str> =
        lib.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    assert_eq!(declared, BTreeSet::from(ORDER));
}

#[test]
fn modules_use_only_those_before_them() {
    let lib = code(Path::new("src/lib.rs"));
    let homes = homes(&lib);
    assert!(used_by("convert", &homes).is_superset(&BTreeSet::from(["compile", "store", "error"])));
    let mut wrong = Vec::new();
    for (place, module) in ORDER.into_iter().enumerate() {
        for used in used_by(module, &homes) {
            if ORDER[place + 1..].contains(&used) || FILES.contains(&module) && LANGUAGE.contains(&used) {
                wrong.push(format!("{module} uses {used}"));
            }
        }
    }
    assert_eq!(wrong, Vec::<String>::new());
}
