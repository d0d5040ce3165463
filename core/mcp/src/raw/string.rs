//! Finds the end of a JSON string with SIMD, 32 bytes at a time. This matters because a long result is mostly strings.
//!
//! For each class of byte, such as quotes or backslashes, a block yields a bit mask whose lowest bit stands for the
//! first byte. The masks are combined without a loop, so the time does not depend on the number of escapes.

use wide::u8x32;

use super::scan::Trust;

const WIDTH: usize = 32;
const EVEN: u64 = 0x5555_5555;

#[derive(Clone, Copy)]
struct Block(u8x32);

impl Block {
    /// Loads the first 32 of `bytes`. A shorter input is padded with zeros, which count as control characters.
    fn first_of(bytes: &[u8]) -> Self {
        let mut last = [0; WIDTH];
        Self(u8x32::from_array(*bytes.first_chunk().unwrap_or_else(|| {
            last[..bytes.len()].copy_from_slice(bytes);
            &last
        })))
    }

    /// The mask of the bytes that equal one of `bytes`.
    fn any_of<const N: usize>(self, bytes: &[u8; N]) -> u64 {
        let found = bytes.iter().fold(u8x32::splat(0), |found, byte| found | self.0.simd_eq(u8x32::splat(*byte)));
        found.to_bitmask().into()
    }

    /// The mask of the bytes in the range `first..=last`.
    fn in_range(self, first: u8, last: u8) -> u64 {
        let offset = self.0 - u8x32::splat(first);
        offset.min(u8x32::splat(last - first)).simd_eq(offset).to_bitmask().into()
    }

    fn hex_digits(self) -> u64 {
        self.in_range(b'0', b'9') | Self(self.0 | u8x32::splat(0x20)).in_range(b'a', b'f')
    }
}

/// The mask of the bytes that a backslash escapes. In a run of backslashes, the first, the third and so on each escape
/// the next byte.
fn escaped_by(backslashes: u64) -> u64 {
    let starts = backslashes & !(backslashes << 1);
    // Adding a run's lowest bit carries through the run and clears it. This keeps the runs that start at an odd bit.
    let odd_runs = backslashes & (backslashes + (starts & EVEN));
    (backslashes & (odd_runs ^ EVEN)) << 1
}

/// The index just after the closing quote of the string whose content begins at `start`. `None` if the string is
/// invalid or does not end.
#[inline]
pub(crate) fn end_of_string(json: &[u8], start: usize, trust: Trust) -> Option<usize> {
    // Most strings are keys, which end within one block and have no escape.
    if let Some(first) = json.get(start..).and_then(<[u8]>::first_chunk) {
        let block = Block(u8x32::from_array(*first));
        let place = (block.any_of(b"\"\\") | block.in_range(0, 0x1f)).trailing_zeros() as usize;
        if first.get(place) == Some(&b'"') {
            return Some(start + place + 1);
        }
    }
    end_of_any_string(json, start, trust)
}

fn end_of_any_string(json: &[u8], start: usize, trust: Trust) -> Option<usize> {
    // Masks of the bytes that are escaped, and of those that must be hex digits of a `\u` escape. An escape can span
    // two blocks, so the high bits carry over into the next.
    let mut escaped = 0;
    let mut digits = 0;

    for at in (start..json.len()).step_by(WIDTH) {
        let block = Block::first_of(&json[at..]);
        let mut faults = if trust == Trust::Valid { 0 } else { block.in_range(0, 0x1f) };
        let backslashes = block.any_of(b"\\");
        if backslashes | escaped | digits != 0 {
            escaped |= escaped_by(backslashes & !escaped);
            if trust == Trust::Unchecked {
                let unicode = escaped & block.any_of(b"u");
                digits |= unicode << 1 | unicode << 2 | unicode << 3 | unicode << 4;
                faults |= escaped & !(unicode | backslashes | block.any_of(b"\"/bfnrt"));
                faults |= digits & !block.hex_digits();
            }
        }

        let stops = ((block.any_of(b"\"") & !escaped) | faults) as u32;
        if stops != 0 {
            let place = stops.trailing_zeros() as usize;
            return (faults >> place & 1 == 0).then_some(at + place + 1);
        }

        escaped >>= WIDTH;
        digits >>= WIDTH;
    }
    None
}
