//! The canonical layout of a `.map` file. Only white space changes, so comments and meaning stay.

use std::collections::HashMap;
use std::sync::Arc;

use super::lines::{Line, code, tree};
use crate::error::{Result, SourceFile};

const INDENT: &str = "  ";
/// Longer heads do not push their neighbours' operations further right.
const WIDEST_ALIGNED_HEAD: usize = 64;

#[derive(Default)]
struct Row {
    depth: usize,
    /// The code up to the point where rules and definitions align, and what follows.
    head: String,
    tail: String,
    comment: String,
}

pub fn format(file: &Arc<SourceFile>) -> Result<String> {
    super::parse(file)?;
    let mut starts = HashMap::new();
    record_depths(&tree(file)?, 0, &mut starts);

    let (mut rows, mut position, mut depth) = (Vec::<Row>::new(), 0, 0);
    for physical in file.text.split_inclusive('\n') {
        let code = code(physical);
        let start = starts.get(&(position + code.len() - code.trim_start().len())).filter(|_| !code.is_empty());
        position += physical.len();
        depth = start.copied().unwrap_or(depth);
        let spaced = respace(code.trim_start());
        let cut = start.and_then(|_| alignment_point(&spaced)).unwrap_or(spaced.len());
        let (head, tail) = (spaced[..cut].to_owned(), spaced[cut..].trim_start().to_owned());
        let row = Row {
            depth: depth + usize::from(start.is_none()),
            head,
            tail,
            comment: physical[code.len()..].trim().into(),
        };
        if !row.is_blank() || rows.last().is_some_and(|last| !last.is_blank()) {
            rows.push(row);
        }
    }
    rows.pop_if(|last| last.is_blank());
    // A comment on its own line belongs to the code below it.
    let mut below = 0;
    for row in rows.iter_mut().rev() {
        if row.head.is_empty() { row.depth = below } else { below = row.depth }
    }

    let mut text = String::new();
    for run in rows.chunk_by(|a, b| a.alignment().is_some() && a.alignment() == b.alignment()) {
        let widths = run.iter().map(|row| row.head.chars().count());
        let width = widths.filter(|width| *width <= WIDEST_ALIGNED_HEAD).max().unwrap_or(0);
        for Row { depth, head, tail, comment } in run {
            let code = if tail.is_empty() { head.clone() } else { format!("{head:width$} {tail}") };
            let gap = if code.is_empty() { "" } else { "  " };
            text += format!("{}{code}{gap}{comment}", INDENT.repeat(*depth)).trim_end();
            text.push('\n');
        }
    }
    Ok(text)
}

impl Row {
    fn is_blank(&self) -> bool {
        self.head.is_empty() && self.comment.is_empty()
    }

    /// Neighbouring rows align if these are equal.
    fn alignment(&self) -> Option<(usize, bool, bool)> {
        (!self.tail.is_empty()).then(|| (self.depth, self.head.ends_with(':'), self.tail.starts_with('=')))
    }
}

fn record_depths(lines: &[Line], depth: usize, starts: &mut HashMap<usize, usize>) {
    for line in lines {
        starts.insert(line.span.start, depth);
        record_depths(&line.children, depth + 1, starts);
    }
}

/// Each character outside strings, with the number of brackets open before it.
fn unquoted(code: &str) -> impl Iterator<Item = (usize, char, usize)> {
    let (mut quoted, mut depth) = (false, 0usize);
    code.char_indices().filter_map(move |(at, c)| {
        quoted ^= c == '"';
        let before = depth;
        match c {
            _ if quoted => return None,
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        Some((at, c, before))
    })
}

/// After a rule's colon, or before a definition's `=` or a record's arrow.
fn alignment_point(code: &str) -> Option<usize> {
    unquoted(code).filter(|(_, _, depth)| *depth == 0).find_map(|(at, c, _)| match c {
        ':' => Some(at + 1),
        ' ' if [" = ", " <-> ", " <- "].iter().any(|sign| code[at..].starts_with(sign)) => Some(at),
        _ => None,
    })
}

/// Single spaces, one on each side of an arrow and after a comma, and none just inside brackets.
fn respace(code: &str) -> String {
    let (mut text, mut next, mut braces) = (String::new(), 0, 0usize);
    let mut pending_space = false;
    for (at, c, _) in unquoted(code) {
        if at < next {
            continue;
        }
        let arrow = ["<->", "->"].into_iter().find(|arrow| code[at..].starts_with(arrow));
        if c.is_whitespace() && at == next {
            (pending_space, next) = (true, at + c.len_utf8());
            continue;
        }
        let token = &code[next..at + arrow.map_or(c.len_utf8(), str::len)];
        next += token.len();
        let hugs = matches!(token, "," | ":" | ")" | "]") || text.is_empty() || text.ends_with(['(', '[']);
        if (pending_space || arrow.is_some()) && !hugs {
            text.push(' ');
        }
        text += token;
        braces = (braces + usize::from(c == '{')).saturating_sub(usize::from(c == '}'));
        pending_space = arrow.is_some() || c == ',' && braces == 0;
    }
    text + &code[next..]
}
