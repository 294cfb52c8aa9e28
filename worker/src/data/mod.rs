//! Data sets: finding the files, reading them, and fitting them to a model.
//!
//! A reader in [`formats`] yields a [`source::RawSplit`], whose arrays are views of the file.
//! [`fit`] and [`labels`] match it to what the model [`Needs`], which gives a [`DataSet`].

mod array;
pub(crate) mod bytes;
mod fit;
mod formats;
mod holdout;
mod labels;
mod options;
mod schema;
mod set;
mod source;

pub use array::{ByteOrder, Element, Sample};
pub use labels::Target;
pub use options::{DataOptions, Splits};
pub use schema::{InputNeed, Needs, Schema, Task};
pub use set::{DataSet, Input};

/// Names for a message: the first few, and a count of the rest.
pub(crate) fn listed<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    const SHOWN_MAX: usize = 40;
    let mut names = names.into_iter();
    let shown = names.by_ref().take(SHOWN_MAX);
    let shown: Vec<String> = shown
        .map(|name| name.as_ref().chars().take(80).collect())
        .collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
