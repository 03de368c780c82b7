//! Cuts a file into logical lines and nests them by indentation.

use std::sync::Arc;

use crate::error::{Result, SourceFile, Span};
use crate::limits;

/// Tabs count as editors of any width would order them, provided that spaces come after tabs.
const TAB_WIDTH: usize = 8;
/// Bounds the depth of a chain of operators, which nests without brackets.
const LINE_TOKENS: usize = 256;

#[derive(Debug)]
pub struct Line {
    /// From the first to the last character of code, which may be on a later physical line.
    pub span: Span,
    pub children: Vec<Line>,
}

pub fn tree(file: &Arc<SourceFile>) -> Result<Vec<Line>> {
    if let Some(at) = file.text.find(|c: char| c.is_control() && !matches!(c, '\n' | '\t')) {
        let line = 1 + file.text[..at].matches('\n').count();
        return Err(
            err!(Map: Syntax, "{} has a control character on line {line}", file.name).help("a map is plain text")
        );
    }
    let mut lines = logical_lines(file)?.into_iter().peekable();
    let top = lines.peek().map_or(0, |(indent, _)| *indent);
    let tree = nest(&mut lines, top, 0)?;
    lines.next().map_or(Ok(tree), |(_, span)| Err(misaligned(&span)))
}

type Lines = std::iter::Peekable<std::vec::IntoIter<(usize, Span)>>;

fn nest(lines: &mut Lines, indent: usize, depth: usize) -> Result<Vec<Line>> {
    let mut siblings = Vec::new();
    while let Some((found, span)) = lines.next_if(|(found, _)| *found >= indent) {
        if found != indent {
            return Err(misaligned(&span));
        }
        if depth > limits::NESTING {
            return Err(err!(Map: Syntax, "blocks are nested more than {} deep", limits::NESTING).at(&span, ""));
        }
        let deeper = lines.peek().map(|(next, _)| *next).filter(|next| *next > indent);
        let children = deeper.map_or(Ok(vec![]), |deeper| nest(lines, deeper, depth + 1))?;
        siblings.push(Line { span, children });
    }
    Ok(siblings)
}

fn misaligned(span: &Span) -> crate::Error {
    err!(Map: Syntax, "this line is not aligned with any block above it")
        .at(span, "")
        .help("indent it like its neighbours")
}

/// The part of a physical line before its comment.
pub fn code(line: &str) -> &str {
    let mut quoted = false;
    let comment = line.find(|c| {
        quoted ^= c == '"';
        c == '#' && !quoted
    });
    line[..comment.unwrap_or(line.len())].trim_end()
}

fn logical_lines(file: &Arc<SourceFile>) -> Result<Vec<(usize, Span)>> {
    let mut lines = Vec::new();
    let mut open: Option<(usize, Span)> = None;
    let (mut depth, mut operators, mut position) = (0usize, 0, 0);
    for physical in file.text.split_inclusive('\n') {
        let (code, start) = (code(physical), position);
        position += physical.len();
        let margin = code.len() - code.trim_start().len();
        if margin == code.len() {
            continue;
        }
        let widen = |width, c| if c == '\t' { (width / TAB_WIDTH + 1) * TAB_WIDTH } else { width + 1 };
        let (indent, mut span) = open.take().unwrap_or_else(|| {
            operators = 0;
            (code[..margin].chars().fold(0, widen), Span { file: file.clone(), start: start + margin, end: 0 })
        });
        span.end = start + code.len();

        let mut quoted = false;
        let mut inserted = 0usize;
        for c in code.chars() {
            quoted ^= c == '"';
            match c {
                '{' if quoted => inserted += 1,
                '(' | '[' if quoted => inserted += 1,
                '}' | ')' | ']' if quoted => inserted = inserted.saturating_sub(1),
                '(' | '[' | '{' => depth += 1,
                ')' | ']' | '}' => depth = depth.saturating_sub(1),
                _ => {}
            }
            operators += usize::from("+-*/%.[".contains(c) && (!quoted || inserted > 0));
            if depth + inserted > limits::NESTING {
                return Err(err!(Map: Syntax, "brackets are nested more than {} deep", limits::NESTING).at(&span, ""));
            }
        }
        operators +=
            code.split(|c: char| !c.is_alphabetic()).filter(|w| ["or", "and", "not", "else"].contains(w)).count();
        if operators > LINE_TOKENS {
            return Err(err!(Map: Syntax, "this line has more than {LINE_TOKENS} operators")
                .at(&span, "")
                .help("use `let`"));
        }
        if depth > 0 || code.ends_with(',') {
            open = Some((indent, span));
        } else {
            lines.push((indent, span));
        }
    }
    match open {
        Some((_, span)) => {
            let first = Span { end: span.start + code(span.text().lines().next().unwrap_or("")).len(), ..span };
            Err(err!(Map: Syntax, "this line never ends")
                .at(&first, "")
                .help("close its brackets, or remove the last comma"))
        }
        None => Ok(lines),
    }
}
