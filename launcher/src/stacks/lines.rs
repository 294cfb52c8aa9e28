//! Finds an instruction's line in the tables of a code object, which have had three formats.

/// How many lines below its function's first the instruction at byte `target` is.
pub(super) fn offset_of(minor: u8, table: &[u8], target: i64) -> i64 {
    if minor >= 11 {
        return in_locations(table, target);
    }
    // Each pair is a span of bytes and a change of line, which Python 3.10 applies to that span,
    // and earlier versions to what follows it.
    let (mut start, mut line) = (0, 0);
    for pair in table.chunks_exact(2) {
        let (end, change) = (start + i64::from(pair[0]), pair[1] as i8);
        if target < if minor == 10 { start } else { end } {
            break;
        }
        let has_no_line = minor == 10 && change == i8::MIN;
        line += if has_no_line { 0 } else { i64::from(change) };
        start = end;
    }
    line
}

/// Each entry begins with the only byte whose top bit is set. That gives its kind and its span.
fn in_locations(table: &[u8], target: i64) -> i64 {
    let (mut end, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        line += match entry[0] >> 3 & 15 {
            kind @ 10..=12 => i64::from(kind - 10),
            13 | 14 => signed(&entry[1..]),
            _ => 0,
        };
        end += 2 * i64::from((entry[0] & 7) + 1);
        if end > target {
            break;
        }
    }
    line
}

/// Six bits in each byte, the lowest first, with the sign in the lowest bit of all.
fn signed(bytes: &[u8]) -> i64 {
    let mut value = 0;
    for (shift, byte) in (0..36).step_by(6).zip(bytes) {
        value |= i64::from(byte & 63) << shift;
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 1 {
        -(value >> 1)
    } else {
        value >> 1
    }
}
