//! Pipelines spelled as text, such as `Et*3|(tt|)*2L`: a letter for each layer, and `|` between stages.
//!
//! The letters are Megatron's: the embedding, a transformer layer, a prediction layer, and the loss.

use crate::error::Result;
use crate::limits;

/// How often each stage has `symbol`.
pub fn counts(layout: &str, symbol: &str) -> Result<Vec<usize>> {
    Ok(written_out(layout)?.split('|').map(|stage| stage.matches(symbol).count()).collect())
}

fn written_out(layout: &str) -> Result<String> {
    let faulty = |cause: &str| {
        err!(Map, "cannot read the pipeline layout `{layout}`: {cause}").help("one looks like Et*3|(tt|)*2L")
    };
    let mut characters = layout.chars().filter(|c| *c != ',' && !c.is_whitespace()).peekable();
    // Where the open group begins, and where the letter or group begins that a `*` would repeat.
    let (mut text, mut group, mut last) = (String::new(), None, None);
    while let Some(c) = characters.next() {
        match c {
            '(' if group.is_none() => (group, last) = (Some(text.len()), None),
            ')' if group.is_some() => last = group.take(),
            '*' => {
                let digits: String = std::iter::from_fn(|| characters.next_if(char::is_ascii_digit)).collect();
                let (Some(start), Ok(times)) = (last.take(), digits.parse::<usize>()) else {
                    return Err(faulty("`*` stands between a letter or a group and a number"));
                };
                let repeated = text.split_off(start);
                if repeated.len().saturating_mul(times).saturating_add(start) > limits::RANKS as usize {
                    return Err(faulty("it is too long"));
                }
                text += &repeated.repeat(times);
            }
            '|' | 'E' | 't' | 'm' | 'L' => {
                last = Some(text.len());
                text.push(c);
            }
            _ => return Err(faulty(&format!("`{c}` cannot stand there"))),
        }
    }
    if group.is_some() { Err(faulty("a bracket is left open")) } else { Ok(text) }
}
