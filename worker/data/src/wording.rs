//! How messages show names and shapes.

/// Where the built-in jobs stop.
pub const USE_A_JOB: &str = "For text that needs a tokenizer, or other inputs that need code of \
                             their own, train with popdist.torch.Job (docs/job.md)";

/// `1 row`, `2 rows`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Names for a message: the first few, and a count of the rest.
pub fn listed<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    listed_up_to(40, names)
}

/// The same, with at most `most` names.
pub fn listed_up_to<T: AsRef<str>>(most: usize, names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let shown = names.by_ref().take(most);
    let shown: Vec<String> = shown.map(|name| excerpt(name.as_ref())).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The start of a user's text, with nothing in it that a terminal would act on.
pub fn excerpt(text: &str) -> String {
    let printable = |letter: char| if letter.is_control() { ' ' } else { letter };
    text.chars().take(80).map(printable).collect()
}

/// A shape as messages show it: `3×32×32`.
pub fn shape_text<T: Copy + Into<Option<usize>>>(shape: &[T]) -> String {
    let axis_text = |&axis: &T| {
        axis.into()
            .map_or("any".into(), |length| length.to_string())
    };
    let axes: Vec<String> = shape.iter().map(axis_text).collect();
    if axes.is_empty() {
        "1".into()
    } else {
        axes.join("×")
    }
}
