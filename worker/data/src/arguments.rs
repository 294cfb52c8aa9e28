//! Parsers for the values of command-line options.

/// Parses a count that must be at least 1.
pub fn positive_count(text: &str) -> Result<usize, String> {
    match text.parse() {
        Ok(count) if count > 0 => Ok(count),
        _ => Err("expected a whole number of at least 1".into()),
    }
}

/// Parses a number that is neither NaN nor infinite.
pub fn finite_number(text: &str) -> Result<f32, String> {
    match text.trim().parse::<f32>() {
        Ok(number) if number.is_finite() => Ok(number),
        _ => Err("expected a number".into()),
    }
}

/// Parses a finite number above 0, whose reciprocal is finite too.
pub fn positive_number(text: &str) -> Result<f32, String> {
    match finite_number(text) {
        Ok(number) if number >= f32::MIN_POSITIVE => Ok(number),
        _ => Err("expected a number above 0".into()),
    }
}

/// Parses a finite number of at least 0.
pub fn non_negative_number(text: &str) -> Result<f32, String> {
    match finite_number(text) {
        Ok(number) if number >= 0.0 => Ok(number),
        _ => Err("expected a number of at least 0".into()),
    }
}

/// The word that chooses `value` on the command line.
pub fn word(value: &impl clap::ValueEnum) -> String {
    value
        .to_possible_value()
        .map(|value| value.get_name().into())
        .unwrap_or_default()
}
