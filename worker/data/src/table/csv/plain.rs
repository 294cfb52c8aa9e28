//! A quick reader for the rows that programs write. It leaves every other row to `records`, and
//! gives the same cells.

use crate::decimal::Decimal;
use crate::table::cell::Cell;

/// A `u64` holds any number of this many digits.
const DIGITS_MAX: usize = 19;
/// A word with a 1 in each byte.
const ONES: u64 = u64::from_le_bytes([1; 8]);
const POWERS_OF_TEN: [f64; DIGITS_MAX + 1] = {
    let (mut powers, mut index) = ([1.0; DIGITS_MAX + 1], 1);
    while index <= DIGITS_MAX {
        powers[index] = 10.0 * powers[index - 1];
        index += 1;
    }
    powers
};

#[derive(Clone, Copy)]
pub struct PlainRows {
    separator: u8,
    mark: u8,
}

impl PlainRows {
    /// There is none for a separator that could be part of a number or of a letter.
    pub fn new(separator: char, decimal: Decimal) -> Option<Self> {
        let mark = if decimal == Decimal::Point { '.' } else { ',' };
        (",;|\t".contains(separator) && separator != mark).then_some(Self {
            separator: separator as u8,
            mark: mark as u8,
        })
    }

    /// Reads the row that `text` starts with, and gives its length. The row must have just these
    /// cells, no unusual quotes, and some text after it.
    #[inline]
    pub fn read<'a>(self, text: &'a str, cells: &mut [Cell<'a>]) -> Option<usize> {
        let (bytes, width, mut start) = (text.as_bytes(), cells.len(), 0);
        for (column, cell) in (1..).zip(cells) {
            let end;
            (*cell, end) = match self.number(bytes, start) {
                Some((number, end)) => (Cell::Parsed(text.get(start..end)?, number), end),
                None => self.words(text, start)?,
            };
            if (bytes[end] == self.separator) != (column < width) {
                return None;
            }
            start = end + 1;
        }
        Some(start + usize::from(bytes[start - 1..].starts_with(b"\r\n")))
    }

    #[inline(always)]
    fn ends_cell(self, byte: u8) -> bool {
        (byte == self.separator) | (byte == b'\n') | (byte == b'\r')
    }

    /// A cell that is a short decimal number, and the place of the byte that ends it.
    #[inline(always)]
    fn number(self, bytes: &[u8], start: usize) -> Option<(f64, usize)> {
        let is_negative = *bytes.get(start)? == b'-';
        let first = start + usize::from(is_negative);
        let (whole, places, end) = match self.short_decimal(word_at(bytes, first)?) {
            Some((whole, places, length)) => (whole, places, first + length),
            None => self.long_decimal(bytes, first)?,
        };
        // Both operands are exact, so the quotient is rounded as parsing would round it.
        (end > first && self.ends_cell(bytes[end])).then(|| {
            let size = whole as i64 as f64 / POWERS_OF_TEN[places];
            let sign = u64::from(is_negative) << 63;
            (f64::from_bits(size.to_bits() | sign), end)
        })
    }

    /// The digits that `word` starts with as a whole number, how many follow the mark, and their
    /// length in bytes, if they end within the word. That is 0 if there are none.
    #[inline(always)]
    fn short_decimal(self, word: u64) -> Option<(u64, usize, usize)> {
        let values = word ^ (ONES * u64::from(b'0'));
        let others = non_digits(values);
        let before = others.trailing_zeros() / 8;
        let has_mark = word.unbounded_shr(8 * before) as u8 == self.mark;
        let length = (others & others.wrapping_sub(has_mark.into())).trailing_zeros() / 8;
        let count = length - u32::from(has_mark);
        (length < 8).then(|| {
            let integer = (1 << (8 * before)) - 1;
            let closed_up = values & integer | values >> 8 & !integer;
            let length = if count == 0 { 0 } else { length };
            (
                first_digits(closed_up, count),
                (count - before) as usize,
                length as usize,
            )
        })
    }

    /// The same for any length, with the place of the byte after them, if an `f64` holds them.
    #[inline(always)]
    fn long_decimal(self, bytes: &[u8], first: usize) -> Option<(u64, usize, usize)> {
        let (mut whole, mut end) = digits(bytes, first, 0)?;
        let (count, mut places) = (end - first, 0);
        if bytes[end] == self.mark {
            let fraction = end + 1;
            (whole, end) = digits(bytes, fraction, whole)?;
            places = end - fraction;
        }
        (count + places <= DIGITS_MAX && whole <= 1 << 53).then_some((whole, places, end))
    }

    /// Any other cell, and the place of the byte that ends it.
    #[inline(always)]
    fn words(self, text: &str, start: usize) -> Option<(Cell<'_>, usize)> {
        let rest = &text.as_bytes()[start..];
        if let [b'"', inside @ ..] = rest {
            let length = find_any(inside, [b'"'])?;
            let cell = Cell::padded(&text[start + 1..][..length]);
            return (self.ends_cell(*inside.get(length + 1)?))
                .then_some((cell, start + length + 2));
        }
        let length = find_any(rest, [self.separator, b'\n', b'\r', b'"'])?;
        (rest[length] != b'"').then(|| (Cell::padded(&text[start..][..length]), start + length))
    }
}

/// Looking at eight bytes at once spares the branch on a cell's length, which is hard to predict.
#[inline(always)]
fn word_at(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The place of the first of these bytes.
#[inline(always)]
fn find_any<const N: usize>(bytes: &[u8], wanted: [u8; N]) -> Option<usize> {
    let mut at = 0;
    loop {
        let word = word_at(bytes, at)?;
        // Subtracting 1 sets the top bit of a zero byte. A borrow spoils only later bytes.
        let zeros = |word: u64| word.wrapping_sub(ONES) & !word & (ONES << 7);
        let found =
            (wanted.iter()).fold(0, |found, &it| found | zeros(word ^ (ONES * u64::from(it))));
        if found != 0 {
            return Some(at + found.trailing_zeros() as usize / 8);
        }
        at += 8;
    }
}

/// The top bit of each byte that is 10 or more.
#[inline(always)]
fn non_digits(values: u64) -> u64 {
    // Adding 118 sets it. A carry comes only from a byte beyond ASCII, where every number has ended.
    (values.wrapping_add(ONES * 118) | values) & (ONES << 7)
}

/// The number whose digits are the first `count` bytes of `values`.
#[inline(always)]
fn first_digits(values: u64, count: u32) -> u64 {
    let mut sum = values.unbounded_shl(64 - 8 * count);
    // Neighbours join into numbers of two digits, then four, then eight.
    sum = (sum * 10 + (sum >> 8)) & 0x00ff_00ff_00ff_00ff;
    sum = (sum * 100 + (sum >> 16)) & 0x0000_ffff_0000_ffff;
    (sum * 10_000 + (sum >> 32)) & 0xffff_ffff
}

/// `number` with the digits from `at` on appended, and the place of the byte after them.
#[inline(always)]
fn digits(bytes: &[u8], mut at: usize, mut number: u64) -> Option<(u64, usize)> {
    const SCALES: [u64; 9] = [
        1,
        10,
        100,
        1000,
        10_000,
        100_000,
        1_000_000,
        10_000_000,
        100_000_000,
    ];
    loop {
        let values = word_at(bytes, at)? ^ (ONES * u64::from(b'0'));
        let count = non_digits(values).trailing_zeros() / 8;
        number = number
            .wrapping_mul(SCALES[count as usize])
            .wrapping_add(first_digits(values, count));
        at += count as usize;
        if count < 8 {
            return Some((number, at));
        }
    }
}

#[cfg(test)]
mod tests {
    use poprun_kernels::random::digest;

    use super::super::records::Records;
    use super::*;

    #[test]
    fn a_plain_row_has_the_cells_and_numbers_that_the_full_reader_finds() {
        let pieces = [
            "0", "7", "42", "90071992", "5474099", "3", "-", ".", ".", ",", ",", ";", ";", "\"",
            " ", "e", "é", "/", ":", "\r", "\n", "\u{a0}",
        ];
        let mut numbers = 0;
        for case in 0..250_000 {
            let piece = |index| pieces[digest([case, index]) as usize % pieces.len()];
            let text = String::from_iter((0..1 + case % 9).map(piece)) + "\r\nnext row";
            let (separator, decimal) =
                [(',', Decimal::Point), (';', Decimal::Comma)][case as usize % 2];
            let (plain, mut cells) = (
                PlainRows::new(separator, decimal).unwrap(),
                [Cell::Empty; 2],
            );
            let Some(length) = plain.read(&text, &mut cells) else {
                continue;
            };
            if cells.iter().all(|cell| cell.text().is_empty()) {
                continue;
            }
            let mut records = Records::new(&text, separator);
            let record = records.next().unwrap().unwrap();
            assert_eq!(
                (records.rest(), record.width),
                (&text[length..], 2),
                "{text:?}"
            );
            for (column, cell) in cells.iter().enumerate() {
                assert_eq!(cell.text(), record.cell(column), "{text:?}");
                if let Cell::Parsed(text, number) = cell {
                    assert_eq!(
                        decimal.parse(text).map(f64::to_bits),
                        Some(number.to_bits())
                    );
                    numbers += 1;
                }
            }
        }
        assert!(numbers > 10_000, "{numbers}");
    }
}
