//! Commands that look at checkpoints and maps, and convert nothing. Each result prints as text or as JSON.

mod arrangement;
mod check;
mod compare;
mod diff;
mod explain;
mod infer;
mod inspect;
mod lsp;
mod maps;

pub use check::{Findings, check};
pub use compare::Tolerance;
pub use diff::diff;
pub use explain::{Subject, explain};
pub use infer::infer;
pub use inspect::inspect;
pub use lsp::serve;
pub use maps::{format_file, list};

use crate::error::printable;

/// A line that says which of the user's maps were used, if any were.
fn write_map_files(f: &mut std::fmt::Formatter<'_>, files: &[String]) -> std::fmt::Result {
    if files.is_empty() {
        return Ok(());
    }
    write!(f, "\nread by {} (on the search path)", printable(&crate::text::list(files, 8)))
}

/// Rows with their columns aligned.
fn table(rows: &[Vec<String>]) -> String {
    let rows: Vec<Vec<String>> = rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let width = |column: usize| {
        rows.iter()
            .filter(|row| column + 1 < row.len())
            .map(|row| row[column].chars().count().min(80))
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        row.iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect::<String>()
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
