//! Fitting images that need a change of size or of colours.

use anyhow::{Result, bail, ensure};

use super::{Fit, Fitted, SAY_CHANNELS, matches, model_order};
use crate::array::Array;
use crate::image::Transform;
use crate::preparation::{Channels, Preparation, Size};
use crate::schema::InputNeed;
use crate::shape_text;
use crate::supply::Reader;

impl Fit<'_> {
    /// Samples that are images, and need a change of size or of colours.
    pub(super) fn images(
        &mut self,
        array: &Array,
        stated: Option<Channels>,
        size: Option<[usize; 2]>,
    ) -> Result<Fitted> {
        let shape = array.shape();
        let array = match (shape.len(), stated.or(Channels::guess(&shape))) {
            (2, _) => array.clone(),
            (3, Some(order)) => array.permuted(order.pick(&[0, 1, 2])),
            (3, None) => bail!("the channel order is ambiguous: {SAY_CHANNELS}"),
            _ if size.is_some() => {
                bail!("--resize and --crop need images, and the samples are not")
            }
            _ => bail!("they do not fit"),
        };
        let shape = array.shape();
        let (own_size, own_channels) = ([shape[0], shape[1]], shape.get(2).copied().unwrap_or(1));
        let (transform, shape) = self.transform(size, || Ok(own_size), || Ok(own_channels))?;
        transform.check(own_size, own_channels)?;
        if own_channels > transform.channels {
            let wanted = transform.channels;
            self.warnings.push(format!(
                "the images have {own_channels} channels, and are converted to the model's {wanted}"
            ));
        }
        Ok(Fitted::image(
            Reader::Images(array, transform),
            transform,
            shape,
        ))
    }

    /// The height and width of the model's images, if it fixes both.
    pub(super) fn model_size(&self) -> Option<[usize; 2]> {
        let [height, width, _] = image_need(self.need?)?;
        Some([height?, width?])
    }

    /// How to make images into what the model takes, and the shape that results. The data's own
    /// size and channel count are asked for only if nothing else settles them.
    pub(super) fn transform(
        &mut self,
        size: Option<[usize; 2]>,
        own_size: impl Fn() -> Result<[usize; 2]>,
        own_channels: impl Fn() -> Result<usize>,
    ) -> Result<(Transform, Vec<usize>)> {
        let size @ [height, width] = size.map_or_else(own_size, Ok)?;
        let Preparation { resize, crop, .. } = *self.preparation;
        let resize = if crop.is_some() {
            resize
        } else {
            resize.or(Some(Size::Exact(size)))
        };
        let made = |channels, order| Transform {
            resize,
            size,
            channels,
            order,
        };
        let Some(need) = self.need else {
            let channels = own_channels()?;
            return Ok((
                made(channels, Channels::First),
                vec![channels, height, width],
            ));
        };
        if let [Some(count)] = need.shape[..]
            && let Some(channels) = [1, 3]
                .into_iter()
                .find(|channels| channels * height * width == count)
        {
            if channels > 1 {
                self.warnings.push("the model's input is flat, so its channel order is ambiguous: images are flattened with channels last".into());
            }
            return Ok((made(channels, Channels::Last), vec![count]));
        }
        let Some([wanted_height, wanted_width, channels]) = image_need(need) else {
            bail!(
                "the model takes {}, which is not an image of {height}×{width}",
                shape_text(&need.shape)
            );
        };
        let wanted = [wanted_height, wanted_width];
        ensure!(
            matches(&size, &wanted),
            "the images are {height}×{width} and the model's are {}: make them so with --resize or --crop",
            shape_text(&wanted)
        );
        let transform = made(channels.map_or_else(own_channels, Ok)?, model_order(need));
        let shape = transform.order.arrange([height, width, transform.channels]);
        Ok((
            transform,
            if need.shape.len() == 2 {
                size.into()
            } else {
                shape.into()
            },
        ))
    }
}

/// The height, width and channels of an input that can be an image.
fn image_need(need: &InputNeed) -> Option<[Option<usize>; 3]> {
    match need.shape[..] {
        [height, width] => Some([height, width, Some(1)]),
        [_, _, _] => Some(model_order(need).pick(&need.shape)),
        _ => None,
    }
}
