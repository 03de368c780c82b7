//! Cuts a pickle into opcodes and their operands, without allocating.

use super::Stop;
use crate::limits;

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

/// Refuses a pickle of too many objects before any is made.
pub fn check_count(mut bytes: &[u8]) -> Result<(), Stop> {
    let mut objects = 0;
    while objects + bytes.len() > limits::PICKLE_OBJECTS {
        let Some((opcode, _)) = next(&mut bytes).ok().filter(|(opcode, _)| *opcode != b'.') else { break };
        objects += usize::from(!is_update(opcode));
        if objects > limits::PICKLE_OBJECTS {
            return Err(Stop::Malformed(format!("has more than {} objects", limits::PICKLE_OBJECTS)));
        }
    }
    Ok(())
}
