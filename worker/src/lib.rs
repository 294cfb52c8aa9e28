//! The built-in jobs of poprun-rs, with their data sets and run folders.
