//! Matching a file's samples to one input of a model.

mod images;
mod table;

use anyhow::{Context, Result, bail, ensure};

use super::array::Array;
use super::image::Transform;
use super::labels::is_whole;
use super::number::Element;
use super::preparation::{Channels, Preparation};
use super::raw::RawInput;
use super::schema::InputNeed;
use super::set::Input;
use super::shape_text;
use super::supply::{Reader, Scaling, Supply};

const SAY_CHANNELS: &str = "say which with --channels first or --channels last";

pub struct Fit<'a> {
    /// What the model takes. A built-in model has none: it is made to fit the data, and takes
    /// images with their channels first.
    pub need: Option<&'a InputNeed>,
    pub preparation: &'a Preparation,
    pub warnings: &'a mut Vec<String>,
}

struct Fitted {
    reader: Reader,
    shape: Vec<usize>,
    channels: Option<Channels>,
}

impl Fit<'_> {
    pub fn input(&mut self, raw: &RawInput) -> Result<Input> {
        let (fitted, holds_bytes) = match raw {
            RawInput::Array(array, order) => {
                (self.array(array, *order)?, array.element() == Element::U8)
            }
            RawInput::Table(rows) => (self.table(rows)?, false),
            RawInput::Files(files) => {
                let (transform, shape) = self.transform(
                    self.preparation.size().or(self.model_size()),
                    || files.common_size(),
                    || files.channels(),
                )?;
                (
                    Fitted::image(Reader::Files(files.clone(), transform), transform, shape),
                    true,
                )
            }
        };
        let Fitted {
            reader,
            shape,
            channels,
        } = fitted;
        let supply = Supply {
            reader,
            scaling: Scaling::new(self.preparation, holds_bytes, &shape, channels)?,
        };
        let name = self.need.map_or("x", |need| &need.name).into();
        Ok(Input {
            name,
            shape,
            channels,
            supply,
        })
    }

    fn array(&mut self, array: &Array, fixed_order: Option<Channels>) -> Result<Fitted> {
        let stated = fixed_order.or(self.preparation.channels);
        ensure!(
            self.preparation
                .channels
                .is_none_or(|given| Some(given) == stated),
            "--channels does not apply: this format has its own order"
        );
        let size = self.preparation.size();
        let Some(need) = self.need else {
            return match size {
                Some(_) => self.images(array, stated, size),
                None => Ok(self.natural(array, stated)),
            };
        };
        if need.integer && array.element().is_float() {
            check_whole(array, &need.name)?;
        }
        if size.is_none()
            && let Some(fitted) = self.view(array, stated, need)
        {
            return Ok(fitted);
        }
        self.images(array, stated, size).with_context(|| {
            let (have, want) = (shape_text(&array.shape()), shape_text(&need.shape));
            format!(
                "the samples have shape {have}, and the model's input {:?} takes {want}",
                need.name
            )
        })
    }

    /// The samples for a model that is built to fit them.
    fn natural(&mut self, array: &Array, stated: Option<Channels>) -> Fitted {
        let shape = array.shape();
        match shape[..] {
            [] => Fitted::plain(array.clone(), vec![1], None),
            [height, width] => {
                Fitted::plain(array.clone(), vec![1, height, width], Some(Channels::First))
            }
            [_, _, _] => {
                let order = stated.or(Channels::guess(&shape)).unwrap_or_else(|| {
                    self.warn_ambiguous(&shape, "channels first");
                    Channels::First
                });
                Fitted::reordered(array, order, Channels::First)
            }
            _ => Fitted::plain(array.clone(), shape, None),
        }
    }

    /// The samples as the model takes them, if a change of axes alone gives that.
    fn view(
        &mut self,
        array: &Array,
        stated: Option<Channels>,
        need: &InputNeed,
    ) -> Option<Fitted> {
        let (shape, order) = (array.shape(), model_order(need));
        if shape.len() == 3 && need.shape.len() == 3 {
            return self.reorder(array, stated, need);
        }
        let channels = (need.shape.len() == 3).then_some(order);
        if let Some(shape) = same_but_for_ones(&shape, &need.shape) {
            return Some(Fitted::plain(array.clone(), shape, channels));
        }
        let wanted: Vec<usize> = need.shape.iter().copied().collect::<Option<_>>()?;
        if Element::U8.bytes_for(&wanted).ok()? != array.width() {
            return None;
        }
        let is_colour =
            |shape: &[usize]| Channels::guess(shape).is_some_and(|order| order.pick(shape)[2] > 1);
        match (shape.len(), wanted.len(), stated) {
            (1, 3, Some(stated)) => {
                let images = array.field(0, &stated.arrange(order.pick(&wanted)));
                return Some(Fitted::reordered(&images, stated, order));
            }
            (1, _, _) if is_colour(&wanted) => {
                self.warn_ambiguous(&shape, "being in the model's order")
            }
            (_, 1, _) if is_colour(&shape) => self.warnings.push(format!(
                "the model's input is flat, so its channel order is ambiguous: each {} image is \
                 flattened as it is stored",
                shape_text(&shape)
            )),
            (1, _, _) | (_, 1, _) => {}
            _ => return None,
        }
        Some(Fitted::plain(array.clone(), wanted, channels))
    }

    fn reorder(
        &mut self,
        array: &Array,
        stated: Option<Channels>,
        need: &InputNeed,
    ) -> Option<Fitted> {
        let (shape, order) = (array.shape(), model_order(need));
        let other = if order == Channels::First {
            Channels::Last
        } else {
            Channels::First
        };
        let fits = |from: Channels| matches(&order.arrange(from.pick(&shape)), &need.shape);
        let from = match (stated, fits(order), fits(other)) {
            (Some(stated), _, _) => Some(stated).filter(|&stated| fits(stated))?,
            (None, true, true) => Channels::guess(&shape).unwrap_or_else(|| {
                if array.width() > 1 {
                    self.warn_ambiguous(&shape, "being in the model's order");
                }
                order
            }),
            (None, true, false) => order,
            (None, false, true) => other,
            (None, false, false) => return None,
        };
        Some(Fitted::reordered(array, from, order))
    }

    fn warn_ambiguous(&mut self, shape: &[usize], assumed: &str) {
        let shape = shape_text(shape);
        self.warnings.push(format!(
            "the channel order of samples of shape {shape} is ambiguous, and they are read as \
             {assumed}; {SAY_CHANNELS}"
        ));
    }
}

impl Fitted {
    fn plain(array: Array, shape: Vec<usize>, channels: Option<Channels>) -> Self {
        Self {
            reader: Reader::Plain(array),
            shape,
            channels,
        }
    }

    fn reordered(array: &Array, from: Channels, to: Channels) -> Self {
        let array = array.permuted(to.arrange(from.pick(&[0, 1, 2])));
        let shape = array.shape();
        Self::plain(array, shape, Some(to))
    }

    fn image(reader: Reader, transform: Transform, shape: Vec<usize>) -> Self {
        let channels = (shape.len() == 3).then_some(transform.order);
        Self {
            reader,
            shape,
            channels,
        }
    }
}

/// Channels come first in ONNX's operators, so that is the order where nothing shows another.
fn model_order(need: &InputNeed) -> Channels {
    need.channels
        .or(Channels::guess(&need.shape))
        .unwrap_or(Channels::First)
}

fn matches(shape: &[usize], wanted: &[Option<usize>]) -> bool {
    shape.len() == wanted.len()
        && shape
            .iter()
            .zip(wanted)
            .all(|(&axis, wanted)| wanted.is_none_or(|length| length == axis))
}

/// The wanted shape with its free axes filled in, if it differs only by axes of length 1.
fn same_but_for_ones(shape: &[usize], wanted: &[Option<usize>]) -> Option<Vec<usize>> {
    if matches(shape, wanted) {
        return Some(shape.into());
    }
    let mut axes = shape.iter().copied().filter(|&axis| axis != 1);
    let filled = wanted.iter().map(|&wanted| match wanted {
        Some(1) => Some(1),
        _ => axes
            .next()
            .filter(|&axis| wanted.is_none_or(|length| length == axis)),
    });
    let filled = filled.collect::<Option<_>>();
    filled.filter(|_| axes.next().is_none())
}

fn check_whole(array: &Array, name: &str) -> Result<()> {
    let mut values = vec![0.0; array.width()];
    for row in 0..array.rows() {
        array.copy_row(row, &mut values);
        if let Some(value) = values.iter().find(|&&value| !is_whole(value)) {
            bail!("the model's input {name:?} takes whole numbers, and sample {row} has {value}");
        }
    }
    Ok(())
}
