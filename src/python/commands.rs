//! The commands that work on files.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use serde::Serialize;
use serde_json::json;

use super::interruptibly;
use super::options::options;
use crate::convert::SearchPath;
use crate::tools::{self, Subject, Tolerance};
use crate::{Map, Plan, Result};

/// A map's name, its file, or its very text.
pub fn open_map(map: &Path, folders: &[PathBuf]) -> Result<Map> {
    match map.to_str() {
        Some(text) if text.contains("->") && text.contains(':') && !map.exists() => {
            Map::parse_among(text, &SearchPath::open(folders)?)
        }
        _ => Map::open_among(map, folders),
    }
}

/// A tool's result, with what the command would print as its `text`.
fn printed(result: impl Display + Serialize) -> String {
    let mut fields = json!(result);
    fields["text"] = result.to_string().into();
    fields.to_string()
}

#[pyfunction]
pub fn convert(py: Python, path: PathBuf, to: &str, given: &str) -> PyResult<String> {
    let options = &options(given)?;
    interruptibly(py, &options.resources.progress, || crate::convert(path, to, options))
        .map(|report| json!(report).to_string())
}

#[pyfunction]
pub fn apply(py: Python, map: PathBuf, path: PathBuf, given: &str) -> PyResult<String> {
    let options = &options(given)?;
    let apply = || {
        let subject = if Plan::is_at(&map) {
            Subject::open(&map, &options.maps)?
        } else {
            Subject::Map(open_map(&map, &options.maps)?)
        };
        subject.apply(&path, options)
    };
    interruptibly(py, &options.resources.progress, apply).map(|report| json!(report).to_string())
}

#[pyfunction]
pub fn average(py: Python, paths: Vec<PathBuf>, weights: Vec<f64>, to: &str, given: &str) -> PyResult<String> {
    let options = &options(given)?;
    interruptibly(py, &options.resources.progress, || crate::average(&paths, &weights, to, options))
        .map(|report| json!(report).to_string())
}

#[pyfunction]
pub fn inspect(py: Python, path: PathBuf, given: &str) -> PyResult<String> {
    let options = &options(given)?;
    interruptibly(py, &options.resources.progress, || tools::inspect(&path, options).map(printed))
}

#[pyfunction]
pub fn check(py: Python, path: PathBuf, given: &str) -> PyResult<String> {
    let options = &options(given)?;
    interruptibly(py, &options.resources.progress, || tools::check(&path, options).map(printed))
}

#[pyfunction]
pub fn diff(
    py: Python,
    a: PathBuf,
    b: PathBuf,
    map: Option<PathBuf>,
    tolerance: (f64, f64),
    given: &str,
) -> PyResult<String> {
    let (options, (absolute, relative)) = (&options(given)?, tolerance);
    let compare = || {
        if !(absolute >= 0.0 && relative >= 0.0) {
            bail!(Usage, "--atol and --rtol take numbers that are not negative");
        }
        let map = map.map(|map| open_map(&map, &options.maps)).transpose()?;
        tools::diff([&a, &b], map.as_ref(), Tolerance { absolute, relative }, options).map(printed)
    };
    interruptibly(py, &options.resources.progress, compare)
}
