//! JSON Lines: an object for each row, whose keys are the columns. A key that a row lacks is a gap.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::Table;
use super::cell::{Cell, EXACT_MAX, is_padding};
use super::columns::{COLUMNS_MAX, Choice};
use super::scan::Scan;
use crate::bytes::Bytes;
use crate::raw::{RawSplit, Request};
use crate::wording::excerpt;

const ONE_OBJECT_A_LINE: &str = "each line must be one object, with null for a gap, as pandas' \
                                 to_json(orient=\"records\", lines=True) writes it";

pub fn read(path: &Path, request: Request) -> Result<RawSplit> {
    Bytes::read_text(path, |text| {
        let keys = Keys::of(text)?;
        let names = keys
            .names
            .iter()
            .map(|key| key.trim_matches(is_padding).into());
        let choice = Choice::new(Some(names.collect()), keys.names.len(), request)?;
        let table = Table::new(path.display(), choice, request)?;
        table.read(request.options.decimal, &|scan| {
            feed(text, &keys, &table.choice, scan)
        })
    })
}

fn feed(text: &str, keys: &Keys, choice: &Choice, scan: &mut Scan) -> Result<()> {
    for (row, line) in lines(text) {
        let mut values = Vec::from_iter(keys.names.iter().map(|_| None));
        let mut repeated = None;
        parse(row, &line, |position, key, value| {
            let column = keys.column(position, key).expect("every key was listed");
            repeated = repeated.or(values[column].replace(value).map(|_| column));
        })?;
        if let Some(column) = repeated {
            bail!("{} occurs twice in its line", choice.place(row, column));
        }
        let is_nested = |&column: &usize| matches!(values[column], Some(Value::Nested));
        if let Some(column) = choice.used().find(is_nested) {
            let name = excerpt(&choice.names[column]);
            bail!(
                "in line {row}, column {name:?} holds a list or an object: leave it out with \
                 --ignore, or give its parts columns of their own. In the file, {ONE_OBJECT_A_LINE}"
            );
        }
        scan.row(row, |column| match &values[column] {
            Some(Value::Plain(cell)) => *cell,
            Some(Value::Text(text)) => Cell::padded(text),
            Some(Value::Nested) | None => Cell::Empty,
        })?;
    }
    Ok(())
}

/// The lines that are not blank, each with its number.
fn lines(text: &str) -> impl Iterator<Item = (usize, Cow<'_, str>)> {
    let end = if text.contains('\n') { '\n' } else { '\r' };
    let lines = text.split(end).map(|line| line.trim_matches(is_padding));
    let filled = (1..).zip(lines).filter(|(_, line)| !line.is_empty());
    filled.map(|(row, line)| (row, with_null_for_nan(line)))
}

/// Python's `json` module writes a gap as a bare `NaN`, which JSON does not have.
fn with_null_for_nan(line: &str) -> Cow<'_, str> {
    if !line.contains("NaN") {
        return line.into();
    }
    let (mut is_quoted, mut is_escaped, mut mended) = (false, false, String::new());
    for piece in line.split_inclusive("NaN") {
        for byte in piece.bytes() {
            is_quoted ^= byte == b'"' && !is_escaped;
            is_escaped = byte == b'\\' && !is_escaped;
        }
        match piece.strip_suffix("NaN").filter(|_| !is_quoted) {
            Some(before) => mended.extend([before, "null"]),
            None => mended.push_str(piece),
        }
    }
    mended.into()
}

/// Every key of a file.
#[derive(Default)]
struct Keys {
    names: Vec<String>,
    columns: HashMap<String, usize>,
}

impl Keys {
    /// A new key goes after the one before it in its line. So a writer that leaves nulls out gives
    /// the same order as one that writes them.
    fn of(text: &str) -> Result<Self> {
        let mut found = Self::default();
        // A linked list: place 0 has the first key, and place k + 1 the key after key k.
        let mut following = vec![None];
        for (row, line) in lines(text) {
            let mut place = 0;
            parse(row, &line, |position, key, IgnoredAny| {
                if let Some(column) = found.column(position, key) {
                    place = column + 1;
                } else if found.names.len() <= COLUMNS_MAX {
                    let after = following[place].replace(found.names.len());
                    following.push(after);
                    found.push(key);
                    place = found.names.len();
                }
            })?;
            ensure!(
                found.names.len() <= COLUMNS_MAX,
                "it has over {COLUMNS_MAX} different keys"
            );
        }
        ensure!(!found.names.is_empty(), "it has no rows");
        let mut keys = Self::default();
        std::iter::successors(following[0], |&key| following[key + 1])
            .for_each(|key| keys.push(&found.names[key]));
        Ok(keys)
    }

    fn push(&mut self, key: &str) {
        self.columns.insert(key.into(), self.names.len());
        self.names.push(key.into());
    }

    /// Most lines have their keys in one order, so a key's `position` in its line is tried first.
    fn column(&self, position: usize, key: &str) -> Option<usize> {
        match self.names.get(position) {
            Some(name) if name == key => Some(position),
            _ => self.columns.get(key).copied(),
        }
    }
}

/// Shows `visit` the position, key and value of each entry of a line's object.
fn parse<'a, V: Deserialize<'a>>(
    row: usize,
    line: &'a str,
    mut visit: impl FnMut(usize, &str, V),
) -> Result<()> {
    let mut reader = serde_json::Deserializer::from_str(line);
    let parsed = reader.deserialize_map(Entries(&mut visit));
    parsed.and_then(|()| reader.end()).map_err(|error| {
        let problem = error.to_string();
        let problem = excerpt(problem.split(" at line ").next().unwrap_or_default());
        anyhow!(
            "line {row}, character {}: {problem}; {ONE_OBJECT_A_LINE}",
            error.column().max(1)
        )
    })
}

struct Entries<'v, V>(&'v mut dyn FnMut(usize, &str, V));

impl<'a, V: Deserialize<'a>> Visitor<'a> for Entries<'_, V> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut entries: A) -> Result<(), A::Error> {
        let mut position = 0;
        while let Some((Value::Text(key), value)) = entries.next_entry()? {
            self.0(position, &key, value);
            position += 1;
        }
        Ok(())
    }
}

/// A JSON value that borrows its text where it can, and keeps nothing of a list or an object.
enum Value<'a> {
    Plain(Cell<'static>),
    Text(Cow<'a, str>),
    Nested,
}

impl<'a> Deserialize<'a> for Value<'a> {
    fn deserialize<D: Deserializer<'a>>(reader: D) -> Result<Self, D::Error> {
        reader.deserialize_any(AnyValue)
    }
}

struct AnyValue;

impl<'a> Visitor<'a> for AnyValue {
    type Value = Value<'a>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Value<'a>, E> {
        Ok(Value::Plain(Cell::Empty))
    }

    fn visit_bool<E>(self, truth: bool) -> Result<Value<'a>, E> {
        Ok(Value::Plain(Cell::Truth(truth)))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value<'a>, E> {
        Ok(whole(number as f64, number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value<'a>, E> {
        Ok(whole(number as f64, number))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value<'a>, E> {
        Ok(Value::Plain(Cell::Number(number)))
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Result<Value<'a>, E> {
        Ok(Value::Text(text.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value<'a>, E> {
        Ok(Value::Text(text.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, list: A) -> Result<Value<'a>, A::Error> {
        IgnoredAny.visit_seq(list).map(|_| Value::Nested)
    }

    fn visit_map<A: MapAccess<'a>>(self, object: A) -> Result<Value<'a>, A::Error> {
        IgnoredAny.visit_map(object).map(|_| Value::Nested)
    }
}

/// A long whole number keeps its digits, which matter if it names a category.
fn whole(rounded: f64, exact: impl ToString) -> Value<'static> {
    match rounded.abs() < EXACT_MAX {
        true => Value::Plain(Cell::Number(rounded)),
        false => Value::Text(exact.to_string().into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_nan_becomes_null() {
        let line = r#"{"NaN": NaN, "b": "\"NaN\\", "c": NaN}"#;
        assert_eq!(
            with_null_for_nan(line),
            r#"{"NaN": null, "b": "\"NaN\\", "c": null}"#
        );
    }
}
