//! Data sets: finding the files, reading them, and fitting them to a model.
//!
//! [`DataOptions`] says where the data is, and loads a [`DataSet`] that has what a model [`Needs`].

// `find` finds the splits under a path. A reader yields a `RawSplit`, whose arrays are views of
// its file. `fit` and `labels` match that to the model.

#![warn(missing_docs)]

#[doc(hidden)]
pub mod arguments;
mod array;
mod augment;
#[doc(hidden)]
pub mod bytes;
mod catalog;
mod decimal;
mod encoding;
mod find;
mod fit;
#[doc(hidden)]
pub mod formats;
mod holdout;
mod image;
mod input;
mod labels;
#[doc(hidden)]
pub mod listing;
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
mod targets;
mod unpacked;
mod wording;

#[doc(hidden)]
pub use augment::Augment;
pub use decimal::Decimal;
#[doc(hidden)]
pub use labels::IGNORED;
pub use labels::{Tags, Target};
pub use load::Splits;
pub use number::Sample;
pub use options::DataOptions;
pub use preparation::Channels;
pub use schema::{InputNeed, Needs, Task};
#[doc(hidden)]
pub use schema::{OutputForm, OwnScaling, Schema};
pub use set::DataSet;
#[doc(hidden)]
pub use wording::{excerpt, listed, listed_up_to, shape_text};
