//! Decoding text as people save it, and wording lists, sizes and near names.

use std::fmt::Display;

use unit_prefix::NumberPrefix;

use crate::error::Diagnostic;

/// Decodes UTF-8, or what a byte order mark names, and ends lines with `\n`. It also tells whether any bytes were
/// invalid, which become U+FFFD.
pub fn decode(bytes: &[u8]) -> (String, bool) {
    let (text, _, is_faulty) = encoding_rs::UTF_8.decode(bytes);
    (text.trim_end_matches('\x1a').replace("\r\n", "\n").replace('\r', "\n"), is_faulty)
}

pub fn invalid_bytes(file: impl Display) -> Diagnostic {
    let warning = err!(Map, "{file} has bytes that are not valid text, which were read as U+FFFD");
    warning.help("save it as UTF-8").into_warning()
}

/// The candidate that `name` is most likely a misspelling of.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let reach = (name.len() / 3).clamp(1, 3);
    let close = candidates.into_iter().filter(|other| *other != name && other.len().abs_diff(name.len()) <= reach);
    let scored = close.filter(|_| name.len() < 512).map(|other| (strsim::osa_distance(name, other), other));
    scored.filter(|(distance, _)| *distance <= reach).min().map(|(_, other)| other)
}

/// "did you mean ...?" if a candidate is near, or else the candidates.
pub fn suggest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let candidates: Vec<&str> = candidates.into_iter().collect();
    match nearest(name, candidates.iter().copied()) {
        Some(near) => format!("did you mean `{near}`?"),
        None if candidates.is_empty() => "none is defined".into(),
        None => format!("the choices are {}", list(candidates, 24)),
    }
}

/// The first `most` items, and how many more there are.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// "1 tensor", "2 tensors".
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// A size in decimal units, as disks and model cards state it.
pub fn size(bytes: u64) -> String {
    match NumberPrefix::decimal(bytes as f64) {
        NumberPrefix::Standalone(number) => format!("{number:.0} B"),
        NumberPrefix::Prefixed(prefix, number) => format!("{number:.2} {prefix}B"),
    }
}

/// `name` with every segment that is a number replaced by `*`, which is the same for all layers.
pub fn folded(name: &str) -> String {
    name.split('.').map(|part| if is_number(part) { "*" } else { part }).collect::<Vec<_>>().join(".")
}

/// Names with layers folded: "a.*.w (32), b".
pub fn list_folded<'a>(names: impl IntoIterator<Item = &'a str>, most: usize) -> String {
    let mut groups = indexmap::IndexMap::<String, (&str, usize)>::new();
    for name in names {
        groups.entry(folded(name)).or_insert((name, 0)).1 += 1;
    }
    list(groups.iter().map(|(all, &(first, n))| if n == 1 { first.to_owned() } else { format!("{all} ({n})") }), most)
}

/// The boolean that a word is meant for.
pub fn flag(word: &str) -> Option<bool> {
    match word.to_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Whether a name in a map's expressions can have it.
pub fn is_word_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

pub fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The runs of digits in `name`, if it reads as `pattern` with a number for each `#`.
pub fn numbers_in<const N: usize>(name: &str, pattern: &str) -> Option<[u32; N]> {
    let mut literals = pattern.split('#');
    let mut rest = name.strip_prefix(literals.next()?)?;
    let mut numbers = [0; N];
    for (number, literal) in numbers.iter_mut().zip(literals) {
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        *number = rest[..digits].parse().ok().filter(|n| *n < u32::MAX)?;
        rest = rest[digits..].strip_prefix(literal)?;
    }
    rest.is_empty().then_some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_ordinary_encoding_decodes_alike() {
        let text = "\u{feff}# café\r\na: b\r";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &text.as_bytes()[3..], &little, &big] {
            assert_eq!(decode(bytes), ("# café\na: b\n".into(), false));
        }
    }

    #[test]
    fn an_invalid_byte_changes_nothing_else() {
        assert_eq!(decode(&["模型 caf".as_bytes(), b"\xe9!"].concat()), ("模型 caf\u{fffd}!".into(), true));
    }

    #[test]
    fn numbers_are_read_only_from_whole_matches() {
        assert_eq!(numbers_in("mp_rank_12_003", "mp_rank_#_#"), Some([12, 3]));
        assert_eq!(numbers_in::<1>("mp_rank_12_003", "mp_rank_#"), None);
    }
}
