//! Learning a table's encoding from its training rows, and refusing text that is no category.

use anyhow::{Result, bail, ensure};

use super::columns::COLUMNS_MAX;
use super::feature::{DECLARED_CATEGORIES_MAX, Feature, Kind};
use super::names::NAME_BYTES_MAX;
use crate::encoding::{Encoding, Moments, Treatment};
use crate::holdout::Selection;
use crate::wording::{USE_A_JOB, excerpt, listed};

/// Fewer different names than this say too little about whether they would repeat.
const TELLING_NAMES: usize = 8;
const ROWS_AT_ONCE: usize = 128;

/// Refuses the text columns whose names would not recur in new rows.
pub fn refuse_free_text(names: &[String], features: &[Feature]) -> Result<()> {
    let (mut refused, mut reasons) = (Vec::new(), Vec::new());
    for (name, feature) in names.iter().zip(features) {
        if let (true, Some((example, _))) = (feature.is_declared, &feature.names.uncoded) {
            bail!(
                "column {:?} has over {DECLARED_CATEGORIES_MAX} different values, or one of over \
                 {NAME_BYTES_MAX} bytes ({example:?}): leave it out with --ignore. {USE_A_JOB}",
                excerpt(name)
            );
        }
        if let Some(reason) = why_not_categories(feature) {
            reasons.push(format!("column {:?} {reason}", excerpt(name)));
            refused.push(name);
        }
    }
    let list = listed(&refused).replace(", ", ",");
    let is_one_word = |letter: char| letter.is_alphanumeric() || "_,.-".contains(letter);
    let quote = if list.chars().all(is_one_word) {
        ""
    } else {
        "'"
    };
    reasons.truncate(10);
    ensure!(
        refused.is_empty(),
        "{}. Leave such columns out with --ignore {quote}{list}{quote}, or name those that are \
         categories in --categorical. {USE_A_JOB}",
        reasons.join("; ")
    );
    Ok(())
}

fn why_not_categories(feature: &Feature) -> Option<String> {
    if feature.is_declared || feature.kind != Kind::Categories {
        return None;
    }
    if let Some((example, _)) = &feature.names.uncoded {
        return Some(format!(
            "is free text or an id, with too many or too long values, such as {example:?}"
        ));
    }
    let filled = || {
        feature
            .names
            .counted
            .iter()
            .filter(|(name, _)| !name.is_empty())
    };
    let (different, cells) = (filled().count(), filled().map(|(_, rows)| rows).sum());
    let example = excerpt(&filled().next()?.0);
    if filled().all(|(name, _)| starts_with_date(name)) {
        return Some(format!(
            "holds dates such as {example:?}, which a model can use only as numbers"
        ));
    }
    (different >= TELLING_NAMES && 2 * different > cells).then(|| {
        format!(
            "is free text or an id, with {different} different values in {cells} cells, such as \
             {example:?}"
        )
    })
}

/// Whether it starts as `2024-01-31`, `31.01.2024` or `1/31/2024` does.
fn starts_with_date(name: &str) -> bool {
    let day = name.split([' ', 'T']).next().unwrap_or_default();
    let digits = |part: &str| part.parse::<u16>().map_or(0, |_| part.len());
    let parts = Vec::from_iter(day.split(['-', '/', '.']).map(digits));
    matches!(parts[..], [4, 1..=2, 1..=2] | [1..=2, 1..=2, 4])
}

/// `cells` has what each feature gave for each row, and only the `training` rows count.
pub fn learn(
    cells: &[u8],
    features: &[Feature],
    training: Selection,
    standardized: bool,
) -> Result<Encoding> {
    let mut moments = vec![Moments::default(); features.len()];
    let unseen = |feature: &Feature| vec![false; feature.names.counted.len()];
    let mut seen = Vec::from_iter(features.iter().map(unseen));
    // Column by column, so that the sums stay in registers, over rows that stay in the cache.
    let (cells, mut starts) = (cells.as_chunks().0, Vec::new());
    for first in (0..training.len()).step_by(ROWS_AT_ONCE) {
        let rows = first..training.len().min(first + ROWS_AT_ONCE);
        starts.clear();
        starts.extend(rows.map(|index| training.row(index) * features.len()));
        for (column, (moments, seen)) in moments.iter_mut().zip(&mut seen).enumerate() {
            let values = starts
                .iter()
                .map(|start| f32::from_le_bytes(cells[start + column]));
            let values = values.filter(|value| !value.is_nan());
            if seen.is_empty() {
                let mut sums = *moments;
                values.for_each(|number| sums.add(number));
                *moments = sums;
            } else {
                values.for_each(|code| seen[code as u32 as usize] = true);
            }
        }
    }
    let treatment = |((feature, moments), seen): ((&Feature, Moments), Vec<bool>)| {
        let names = feature.names.counted.iter().zip(seen);
        let names = names.filter(|it| it.1).map(|((name, _), _)| name.clone());
        let mut names = Vec::from_iter(names);
        names.sort();
        match moments.scale(training.len()) {
            Some(scale) => Treatment::Numbers(scale),
            None if names.iter().all(String::is_empty) => Treatment::LeftOut,
            None => Treatment::Categories(names),
        }
    };
    let encoding = Encoding {
        treatments: Vec::from_iter(features.iter().zip(moments).zip(seen).map(treatment)),
        standardized,
        target_scales: Vec::new(),
    };
    let width = encoding.width();
    ensure!(width > 0, "every column but the labels' is empty");
    ensure!(
        width <= COLUMNS_MAX,
        "its categories make {width} inputs, past the limit of {COLUMNS_MAX}: leave some columns \
         out with --ignore"
    );
    Ok(encoding)
}
