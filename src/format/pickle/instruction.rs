//! Cuts a pickle into opcodes and their operands, without allocating.

use super::Stop;

/// Takes the next opcode and its operand off `bytes`.
#[inline]
pub fn next<'a>(bytes: &mut &'a [u8]) -> Result<(u8, &'a [u8]), Stop> {
    let opcode = *bytes.split_off_first().ok_or(Stop::Truncated)?;
    let mut counted = |width: usize| bytes.split_off(..width).map(unsigned);
    let length = match opcode {
        b'K' | b'q' | b'h' | 0x80 => Some(1),
        b'M' => Some(2),
        b'J' | b'r' | b'j' => Some(4),
        b'G' | 0x95 => Some(8),
        b'U' | b'C' | 0x8a | 0x8c => counted(1),
        b'X' | b'T' | b'B' | 0x8b => counted(4),
        0x8d | 0x8e | 0x96 => counted(8),
        b'I' | b'L' | b'c' => {
            let mut line_ends = (1..).zip(*bytes).filter(|(_, byte)| **byte == b'\n');
            line_ends.nth(usize::from(opcode == b'c')).map(|(end, _)| end)
        }
        _ => return Ok((opcode, &[])),
    };
    length.and_then(|length| bytes.split_off(..length)).map(|operand| (opcode, operand)).ok_or(Stop::Truncated)
}

pub fn unsigned(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |n, byte| n << 8 | usize::from(*byte))
}

/// Whether it only stores, fetches, groups or fills objects that there are already.
pub fn is_update(opcode: u8) -> bool {
    matches!(
        opcode,
        0x80 | 0x95 | b'(' | b'0'..=b'2' | b'q' | b'r' | 0x94 | b'h' | b'j' | b'a' | b'e' | 0x90 | b's' | b'u' | b'b'
    )
}

/// What a first pass over a pickle tells.
#[derive(Default)]
pub struct Survey {
    pub objects: usize,
    /// A bit for each place in the memo that is ever fetched. Python stores nearly every object, and fetches few.
    fetched: Vec<u64>,
}

impl Survey {
    /// It ends early at a fault, which the second pass reports, or after `most` objects.
    pub fn of(mut bytes: &[u8], most: usize) -> Self {
        let (mut survey, places) = (Self::default(), 2 * bytes.len() + 256);
        while let Some((opcode, operand)) = next(&mut bytes).ok().filter(|(opcode, _)| *opcode != b'.') {
            survey.objects += usize::from(!is_update(opcode));
            if survey.objects > most {
                break;
            }
            if let (b'h' | b'j', place) = (opcode, unsigned(&operand[..operand.len().min(4)]))
                && place < places
            {
                survey.fetched.resize(survey.fetched.len().max(place / 64 + 1), 0);
                survey.fetched[place / 64] |= 1 << (place % 64);
            }
        }
        survey
    }

    pub fn is_fetched(&self, place: usize) -> bool {
        self.fetched.get(place / 64).is_some_and(|bits| bits >> (place % 64) & 1 == 1)
    }
}
