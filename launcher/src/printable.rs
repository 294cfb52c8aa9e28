//! A program's text, made fit to quote on a terminal.

/// Leaves out colours and cursor movements, and puts a space for any other control character.
pub(crate) fn printable(text: &str) -> String {
    let mut parts = text.split("\x1b[");
    let first = parts.next().unwrap_or_default();
    let after_sequence = |part| str::split_once(part, |c| ('@'..='~').contains(&c)).map(|it| it.1);
    let rest = parts.filter_map(after_sequence);
    let characters = std::iter::once(first).chain(rest).flat_map(str::chars);
    characters
        .map(|c| if c.is_control() { ' ' } else { c })
        .collect()
}
