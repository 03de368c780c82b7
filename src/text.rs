//! Decoding text as people save it, and wording lists, sizes and near names.

use std::fmt::Display;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

/// Decodes UTF-8, UTF-16 or Windows-1252, with or without a byte order mark, and ends lines with `\n`.
pub fn decode(bytes: &[u8]) -> String {
    let guess = match bytes {
        [0, 1..=255, ..] => UTF_16BE,
        [1..=255, 0, ..] => UTF_16LE,
        _ if std::str::from_utf8(bytes).is_ok() => UTF_8,
        _ => WINDOWS_1252,
    };
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or((guess, 0));
    let text = encoding.decode_without_bom_handling(&bytes[mark..]).0;
    text.trim_start_matches('\u{feff}').trim_end_matches('\x1a').replace("\r\n", "\n").replace('\r', "\n")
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
    indicatif::DecimalBytes(bytes).to_string()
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
        let text = "# café\r\na: b\r\n";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &big, b"# caf\xe9\ra: b\r", format!("\u{feff}{text}").as_bytes()] {
            assert_eq!(decode(bytes), "# café\na: b\n");
        }
    }

    #[test]
    fn numbers_are_read_only_from_whole_matches() {
        assert_eq!(numbers_in("mp_rank_12_003", "mp_rank_#_#"), Some([12, 3]));
        assert_eq!(numbers_in::<1>("mp_rank_12_003", "mp_rank_#"), None);
    }
}
