//! Data sets: finding the files, reading them, and fitting them to a model.
//!
//! [`DataOptions`] says where the data is, and loads a [`DataSet`] that has what a model [`Needs`].

// `source` finds the splits under a path. A reader yields a `RawSplit`, whose arrays are views of
// its file. `fit` and `labels` match that to the model.

mod array;
pub(crate) mod bytes;
mod catalog;
mod fit;
pub(crate) mod formats;
mod holdout;
mod image;
mod labels;
mod load;
mod number;
mod options;
mod preparation;
mod raw;
mod schema;
mod set;
mod source;
mod supply;
mod table;
mod unpacked;

pub use labels::Target;
pub use load::Splits;
pub use number::Sample;
pub use options::DataOptions;
pub use preparation::Channels;
pub use schema::{InputNeed, Needs, Task};
pub(crate) use schema::{OwnScaling, Schema};
pub use set::DataSet;
pub use table::Decimal;

/// Names for a message: the first few, and a count of the rest.
pub(crate) fn listed<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    listed_up_to(40, names)
}

pub(crate) fn listed_up_to<T: AsRef<str>>(
    most: usize,
    names: impl IntoIterator<Item = T>,
) -> String {
    let mut names = names.into_iter();
    let shown = names.by_ref().take(most);
    let shown: Vec<String> = shown.map(|name| excerpt(name.as_ref())).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The start of a user's text, with nothing in it that a terminal would act on.
pub(crate) fn excerpt(text: &str) -> String {
    let printable = |letter: char| if letter.is_control() { ' ' } else { letter };
    text.chars().take(80).map(printable).collect()
}

/// A shape as messages show it: `3×32×32`.
pub(crate) fn shape_text<T: Copy + Into<Option<usize>>>(shape: &[T]) -> String {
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
