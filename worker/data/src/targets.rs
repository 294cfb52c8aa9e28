//! Learning the scale of a table's regression targets.

use super::encoding::Moments;
use super::labels::Target;
use super::listed;
use super::schema::Needs;
use super::set::DataSet;

/// Settles the scale of a training split's targets, if its table is standardized. A model keeps
/// the scale that it was trained with for as long as it predicts the same columns.
pub fn learn_scales(train: &mut DataSet, needs: &Needs) {
    let (Some(labels), Some(columns)) = (&train.labels, &mut train.columns) else {
        return;
    };
    let Some(encoding) = columns.encoding.as_mut().filter(|it| it.standardized) else {
        return;
    };
    let Target::Values(width) = labels.target else {
        return encoding.target_scales.clear();
    };
    let before = needs.schema.as_ref().and_then(|it| it.columns.as_ref());
    if encoding.target_scales.is_empty() || before.is_none_or(|it| it.labels != columns.labels) {
        let mut moments = vec![Moments::default(); width];
        for row in (0..train.selection.len()).map(|index| train.selection.row(index)) {
            for (index, sums) in moments.iter_mut().enumerate() {
                sums.add(labels.value(row, index));
            }
        }
        let scales = moments
            .iter()
            .filter_map(|it| it.scale(train.selection.len()));
        encoding.target_scales = scales.collect();
    }
    train.notes.push(format!(
        "{}: standardized for the training loss; test scores and predictions are in the table's \
         units",
        listed(&columns.labels)
    ));
}
