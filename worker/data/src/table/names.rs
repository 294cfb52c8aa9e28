//! The different names in a text column, up to a limit.

use std::collections::HashMap;

use unicode_normalization::UnicodeNormalization;

use crate::excerpt;

/// A longer cell is free text.
pub const NAME_BYTES_MAX: usize = 256;

#[derive(Clone, Default)]
pub struct Names {
    codes: HashMap<String, usize, foldhash::fast::RandomState>,
    /// Each name with its count of rows. A name's place here is its code.
    pub counted: Vec<(String, usize)>,
    /// The start of the first name that was too long or too many, and the rows that have such.
    pub uncoded: Option<(String, usize)>,
}

impl Names {
    /// Starts with names that have a code however many others come.
    pub fn of<'a>(known: impl Iterator<Item = &'a String> + Clone) -> Self {
        Self {
            codes: known.clone().cloned().zip(0..).collect(),
            counted: known.map(|name| (name.clone(), 0)).collect(),
            uncoded: None,
        }
    }

    /// Counts a row with this name, and gives its code, unless it is new and `most` others have one.
    pub fn code(&mut self, name: &str, most: usize) -> Option<usize> {
        if let Some(code) = self.count(name) {
            return Some(code);
        }
        if name.len() <= NAME_BYTES_MAX {
            // macOS spells é as two code points, and most other systems as one.
            let name: String = name.nfc().collect();
            if let Some(code) = self.count(&name) {
                return Some(code);
            }
            let code = self.counted.len();
            if code < most {
                self.codes.insert(name.clone(), code);
                self.counted.push((name, 1));
                return Some(code);
            }
        }
        self.uncoded.get_or_insert_with(|| (excerpt(name), 0)).1 += 1;
        None
    }

    /// Whether every name of a later part would have got a code here.
    pub fn fits(&self, later: &Self, most: usize) -> bool {
        let is_new = |name: &&String| !self.codes.contains_key(*name);
        later.uncoded.is_none()
            && self.codes.len() + later.codes.keys().filter(is_new).count() <= most
    }

    /// Adds the names of a later part, and gives the code here for each of its codes.
    pub fn join(&mut self, later: Self) -> Vec<usize> {
        let join = |(name, rows): (String, usize)| {
            let code = *self.codes.entry(name.clone()).or_insert(self.counted.len());
            match self.counted.get_mut(code) {
                Some(counted) => counted.1 += rows,
                None => self.counted.push((name, rows)),
            }
            code
        };
        later.counted.into_iter().map(join).collect()
    }

    #[inline]
    fn count(&mut self, name: &str) -> Option<usize> {
        let code = *self.codes.get(name)?;
        self.counted[code].1 += 1;
        Some(code)
    }
}
