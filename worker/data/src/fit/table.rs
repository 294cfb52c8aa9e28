//! Fitting a table whose columns are encoded.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::{Fit, Fitted, same_but_for_ones};
use crate::encoding::EncodedRows;
use crate::shape_text;
use crate::supply::Reader;

impl Fit<'_> {
    pub(super) fn table(&self, rows: &Arc<EncodedRows>) -> Result<Fitted> {
        ensure!(
            self.preparation.size().is_none(),
            "--resize and --crop need images, and the samples are not"
        );
        let width = rows.encoding.width();
        let shape = match self.need {
            None => vec![width],
            Some(need) => {
                ensure!(
                    !need.integer,
                    "the model's input {:?} takes whole numbers, so the table can have no gaps or \
                     text, and cannot be standardized",
                    need.name
                );
                let fixed: Option<Vec<usize>> = need.shape.iter().copied().collect();
                let fixed = fixed.filter(|shape| shape.iter().product::<usize>() == width);
                let shape = fixed.or_else(|| same_but_for_ones(&[width], &need.shape));
                shape.with_context(|| {
                    format!(
                        "its {} columns make {width} numbers, with one for each category, and the \
                         model's input {:?} takes {}",
                        rows.encoding.treatments.len(),
                        need.name,
                        shape_text(&need.shape)
                    )
                })?
            }
        };
        Ok(Fitted {
            reader: Reader::Table(rows.clone()),
            shape,
            channels: None,
        })
    }
}
