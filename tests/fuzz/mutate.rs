//! Small changes of the kinds that get past a parser's first checks.

use fastrand::Rng;

/// An input of a [`Target`](super::targets::Target), with other options and a changed sample.
pub fn mutate(input: &[u8], random: &mut Rng) -> Vec<u8> {
    let [sample, _, payload @ ..] = input else { return input.to_vec() };
    let mut payload = payload.to_vec();
    match std::str::from_utf8(&payload) {
        Ok("") => {}
        Ok(text) if random.u8(..8) > 0 => payload = mutate_text(text, random).into_bytes(),
        _ if random.u8(..32) == 0 => payload.truncate(random.usize(..payload.len())),
        _ => mutate_bytes(&mut payload, random),
    }
    [vec![*sample, random.u8(..)], payload].concat()
}

const NUMBERS: [&str; 12] = [
    "0",
    "1",
    "2",
    "3",
    "-1",
    "7",
    "65537",
    "2147483648",
    "4294967295",
    "281474976710656",
    "9223372036854775807",
    "18446744073709551615",
];

/// Changes bytes without moving any, so that offsets around them stay true.
fn mutate_bytes(bytes: &mut [u8], random: &mut Rng) {
    let range = 0..bytes.len();
    for _ in 0..random.usize(1..4) {
        let (at, length) = (random.usize(range.clone()), 1 << random.usize(..4));
        let end = (at + length).min(range.end);
        match random.u8(..6) {
            0 => bytes[at] ^= 1 << random.u8(..8),
            1 => bytes[at] = random.u8(..),
            2 => bytes[at] = random.choice(*b"()]}NKMJhjqrtRbusea0Q.\x81\x85\x86\x88\x8a\x94").unwrap(),
            3 => bytes[at..end].fill(random.choice([0, 0x7f, 0xff]).unwrap()),
            4 => {
                let from = random.usize(range.start..=range.end - (end - at));
                bytes.copy_within(from..from + end - at, at);
            }
            // The operand of a pickled integer, which keeps the pickle whole and makes its sizes lie.
            _ => (at..range.end - 1)
                .find(|&at| b"KMJ".contains(&bytes[at]))
                .into_iter()
                .for_each(|at| bytes[at + 1] = random.choice([0, 1, 2, 3, 127, 255]).unwrap()),
        }
    }
}

/// Replaces, repeats, moves or removes words, numbers and lines.
fn mutate_text(text: &str, random: &mut Rng) -> String {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || *byte >= 0x80;
    let mut tokens: Vec<&[u8]> = text.as_bytes().chunk_by(|a, b| is_word(a) && is_word(b)).collect();
    for _ in 0..random.usize(1..3) {
        let (at, other) = (random.usize(..tokens.len()), random.usize(..tokens.len()));
        let next = |from: usize, test: &dyn Fn(&[u8]) -> bool| {
            (from..tokens.len()).find(|&at| test(tokens[at])).unwrap_or(from)
        };
        match random.u8(..8) {
            0..=2 => {
                let number = next(at, &|token| token[0].is_ascii_digit());
                tokens[number] = random.choice(NUMBERS).unwrap().as_bytes();
            }
            3 | 4 => {
                let (word, other) = (next(at, &|token| is_word(&token[0])), next(other, &|token| is_word(&token[0])));
                tokens[word] = tokens[other];
            }
            5 => tokens.insert(at, tokens[other]),
            6 if tokens.len() > 1 => drop(tokens.remove(at)),
            _ => {
                let (start, place) = (next(at, &|token| token == b"\n"), next(other, &|token| token == b"\n"));
                let line = tokens[start..next((start + 1).min(tokens.len() - 1), &|token| token == b"\n")].to_vec();
                tokens.splice(place..place, line);
            }
        }
    }
    String::from_utf8(tokens.concat()).unwrap()
}
