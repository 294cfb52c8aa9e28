//! Numbers as spreadsheets write them, with either decimal mark and with grouped thousands.

/// The exact decimal form of any `f64` is shorter. Under a wrong separator a cell is a whole row.
const FORMATTED_BYTES_MAX: usize = 2048;

/// A table's decimal mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Decimal {
    /// 1,234.5
    Point,
    /// 1.234,5
    Comma,
}

impl Decimal {
    /// The finite number in a cell.
    #[inline]
    pub fn parse(self, cell: &str) -> Option<f64> {
        let plain = match self {
            Self::Point => cell.parse().ok(),
            Self::Comma => parse_short_with_comma(cell),
        };
        plain
            .or_else(|| self.parse_formatted(cell))
            .filter(|number: &f64| number.is_finite())
    }

    fn parse_formatted(self, cell: &str) -> Option<f64> {
        if cell.len() > FORMATTED_BYTES_MAX {
            return None;
        }
        let (mark, group_mark) = if self == Self::Point {
            ('.', ',')
        } else {
            (',', '.')
        };
        let (sign, digits) = match cell.strip_prefix(['-', '\u{2212}']) {
            Some(digits) => ("-", digits),
            None => ("", cell.strip_prefix('+').unwrap_or(cell)),
        };
        let (whole, fraction) =
            digits.split_at(digits.find([mark, 'e', 'E']).unwrap_or(digits.len()));
        let groups: Vec<&str> = whole
            .split([group_mark, ' ', '\u{a0}', '\u{202f}', '\'', '’'])
            .collect();
        let (first, rest) = groups.split_first()?;
        let leads_groups = (1..=3).contains(&first.len()) && !first.starts_with('0');
        let well_grouped =
            rest.is_empty() || (leads_groups && rest.iter().all(|group| group.len() == 3));
        let whole = groups.concat();
        if !well_grouped
            || !whole.bytes().all(|byte| byte.is_ascii_digit())
            || fraction.contains(group_mark)
        {
            return None;
        }
        format!("{sign}{whole}{}", fraction.replace(mark, "."))
            .parse()
            .ok()
    }
}

/// Reads the usual number with a decimal comma, and allocates nothing.
fn parse_short_with_comma(cell: &str) -> Option<f64> {
    let mut room = [0; 32];
    let copy = room.get_mut(..cell.len())?;
    for (copy, byte) in copy.iter_mut().zip(cell.bytes()) {
        *copy = match byte {
            b'.' => return None,
            b',' => b'.',
            _ => byte,
        };
    }
    str::from_utf8(copy).ok()?.parse().ok()
}

pub fn is_number(cell: &str) -> bool {
    Decimal::Point
        .parse(cell)
        .or_else(|| Decimal::Comma.parse(cell))
        .is_some()
}

/// `True` or `False`, in the letter case of any tool.
#[inline]
pub fn truth_value(cell: &str) -> Option<bool> {
    [("false", false), ("true", true)]
        .into_iter()
        .find_map(|(word, value)| cell.eq_ignore_ascii_case(word).then_some(value))
}

/// What a cell shows about its table's decimal mark.
pub enum Evidence {
    None,
    Proves(Decimal),
    /// It is a different number under each mark, as `1,234` is.
    Ambiguous,
}

pub fn evidence(cell: &str) -> Evidence {
    if !cell.contains(['.', ',']) {
        return Evidence::None;
    }
    match (Decimal::Point.parse(cell), Decimal::Comma.parse(cell)) {
        (Some(_), Some(_)) => Evidence::Ambiguous,
        (Some(_), None) => Evidence::Proves(Decimal::Point),
        (None, Some(_)) => Evidence::Proves(Decimal::Comma),
        (None, None) => Evidence::None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_two_whole_words_are_truth_values() {
        for (cells, want) in [
            (&["true", "True", "TRUE"][..], Some(true)),
            (&["false", "False", "FALSE"], Some(false)),
            (
                &["", "tru", "truee", "fals", "falsy", "falsee", "trué"],
                None,
            ),
        ] {
            assert!(
                cells.iter().all(|cell| truth_value(cell) == want),
                "{cells:?}"
            );
        }
    }

    #[test]
    fn each_mark_reads_its_own_numbers_only() {
        for (cell, point, comma) in [
            ("12", Some(12.0), Some(12.0)),
            ("-1.5", Some(-1.5), None),
            ("\u{2212}1,5", None, Some(-1.5)),
            ("1,5E-03", None, Some(0.0015)),
            ("1,234", Some(1234.0), Some(1.234)),
            ("0,123", None, Some(0.123)),
            ("1.234,5", None, Some(1234.5)),
            ("1,234,567.5", Some(1234567.5), None),
            ("1\u{a0}234,5", None, Some(1234.5)),
            ("1 2", None, None),
            ("1.2.3", None, None),
            ("--1", None, None),
            ("NaN", None, None),
            ("inf", None, None),
            ("1e999", None, None),
            ("", None, None),
        ] {
            assert_eq!(
                (Decimal::Point.parse(cell), Decimal::Comma.parse(cell)),
                (point, comma),
                "{cell}"
            );
        }
    }
}
