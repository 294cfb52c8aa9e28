//! Saying what was done to each column, and what in it is doubtful.

use std::collections::HashMap;

use super::feature::Feature;
use crate::encoding::{Encoding, Treatment};
use crate::wording::{counted, excerpt, listed, listed_up_to};

const LINES_MAX: usize = 100;
/// A network learns slowly from a column whose mean is further from 0.
const LARGE_MEAN: f32 = 100.0;

/// A line for each thing that was done, with the columns that it was done to.
pub fn treatments(names: &[String], features: &[Feature], encoding: &Encoding) -> Vec<String> {
    let mut lines: Vec<(String, Vec<&String>)> = Vec::new();
    let mut untold = 0;
    for ((name, feature), treatment) in names.iter().zip(features).zip(&encoding.treatments) {
        let done = describe(feature, treatment, encoding.standardized);
        match lines.iter().position(|(other, _)| *other == done) {
            Some(line) => lines[line].1.push(name),
            None if lines.len() < LINES_MAX => lines.push((done, vec![name])),
            None => untold += 1,
        }
    }
    let rest = (untold > 0).then(|| format!("{untold} more columns are in the run's run.json"));
    let line = |(done, names)| format!("{}: {done}", listed(names));
    lines.into_iter().map(line).chain(rest).collect()
}

fn describe(feature: &Feature, treatment: &Treatment, standardized: bool) -> String {
    match treatment {
        Treatment::Numbers(scale) => {
            let mut text = String::from(match feature.numbers.has_truth_values {
                true => "True and False as 1 and 0",
                false => "numbers",
            });
            if feature.gaps > 0 {
                let gaps = counted(feature.gaps, "gap");
                text += &format!(", {gaps} filled with the training mean ({})", scale.mean);
            }
            text + if standardized { ", standardized" } else { "" }
        }
        Treatment::Categories(names) => {
            let quoted = |name: &String| match name.contains(',') {
                true => format!("\"{name}\""),
                false => name.clone(),
            };
            let filled = Vec::from_iter(names.iter().filter(|name| !name.is_empty()).map(quoted));
            let for_gaps = match filled.len() < names.len() {
                true => ", and one for gaps",
                false => "",
            };
            format!(
                "categories, with an input for each of {}{for_gaps}",
                listed_up_to(6, filled)
            )
        }
        Treatment::LeftOut => "left out, since the training split has no value in it".into(),
    }
}

/// Advice for a table whose numbers reach the model as they are.
pub fn large_numbers(names: &[String], encoding: &Encoding) -> Option<String> {
    let is_large = |treatment: &Treatment| matches!(treatment, Treatment::Numbers(scale) if scale.mean.abs() > LARGE_MEAN);
    let columns = names.iter().zip(&encoding.treatments);
    let large = Vec::from_iter(columns.filter_map(|(name, it)| is_large(it).then_some(name)));
    (!large.is_empty()).then(|| {
        format!(
            "{}: far from 0, so training may go better with --standardize",
            listed_up_to(6, large)
        )
    })
}

/// A warning about the rows whose names have no category. `categories` has that of each code.
pub fn unknown_names(
    name: &str,
    feature: &Feature,
    categories: &[Option<usize>],
) -> Option<String> {
    let coded = feature.names.counted.iter().zip(categories);
    let unknown = coded.filter_map(|(counted, category)| category.is_none().then_some(counted));
    let unknown = Vec::from_iter(unknown.chain(&feature.names.uncoded));
    let rows = unknown.iter().map(|(_, rows)| rows).sum();
    let shown = unknown.iter().map(|(name, _)| match name.as_str() {
        "" => "a gap",
        name => name,
    });
    (rows > 0).then(|| {
        format!(
            "in {}, column {:?} has a value that the training split lacks ({}), which counts as \
             none of its categories",
            counted(rows, "row"),
            excerpt(name),
            listed_up_to(6, shown)
        )
    })
}

/// What spreadsheets call a row that adds up the others.
const TOTALS: [&str; 5] = ["total", "totals", "subtotal", "grand total", "sum"];

/// A warning about a training split's column that is probably not what its user thinks.
pub fn doubt(name: &str, treatment: &Treatment) -> Option<String> {
    let name = excerpt(name);
    match treatment {
        Treatment::Numbers(_) if names_an_id(&name) => Some(format!(
            "column {name:?} is taken for a quantity. If it is an id, leave it out with --ignore, \
             or name it in --categorical"
        )),
        Treatment::Categories(categories) => {
            let mut seen = HashMap::new();
            categories.iter().find_map(|one| {
                let words = Vec::from_iter(one.split_whitespace())
                    .join(" ")
                    .to_lowercase();
                if TOTALS.contains(&words.trim_end_matches(':')) {
                    return Some(format!(
                        "in column {name:?}, {one:?} is taken for a category. If its row adds up \
                         the others, remove that row"
                    ));
                }
                let (other, one) = (excerpt(seen.insert(words, one)?), excerpt(one));
                Some(format!(
                    "in column {name:?}, {other:?} and {one:?} are taken as two categories"
                ))
            })
        }
        _ => None,
    }
}

/// `id`, `user_id`, `Order ID` or `PassengerId`.
fn names_an_id(name: &str) -> bool {
    let last_word = name.rsplit([' ', '_', '.']).next().unwrap_or_default();
    let camel = name.strip_suffix("Id").or(name.strip_suffix("ID"));
    last_word.eq_ignore_ascii_case("id")
        || camel.is_some_and(|start| start.ends_with(char::is_lowercase))
}
