//! Lines under headers, which are printed with their indentation.

use indexmap::IndexMap;

#[derive(Default)]
pub struct Outline {
    lines: Vec<String>,
    blocks: IndexMap<String, Outline>,
}

impl Outline {
    /// `path` has the headers above the line, without their colons.
    pub fn add(&mut self, path: &[String], line: String) {
        match path {
            [] => self.lines.push(line),
            [header, rest @ ..] => self.blocks.entry(header.clone()).or_default().add(rest, line),
        }
    }

    pub fn print(&self, depth: usize, text: &mut String) {
        let indent = "  ".repeat(depth);
        for line in &self.lines {
            *text += &format!("{indent}{line}\n");
        }
        for (header, block) in &self.blocks {
            *text += &format!("{indent}{header}:\n");
            block.print(depth + 1, text);
        }
    }
}
