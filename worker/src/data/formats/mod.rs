//! One reader for each file format.

pub mod idx;
