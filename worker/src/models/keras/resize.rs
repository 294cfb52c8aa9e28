//! The layers that resize: `UpSampling` and `Resizing`.

use anyhow::{Result, bail, ensure};

use super::config::Config;
use super::emit::Call;
use super::nodes::Flow;

pub struct Resize {
    /// For each spatial axis, its new size, or else the factor that it grows by.
    amounts: Vec<u16>,
    are_sizes: bool,
    mode: &'static str,
}

impl Resize {
    pub fn by_factors(config: &Config, axes: usize) -> Result<Self> {
        let amounts = config.numbers("size")?;
        ensure!(amounts.len() == axes, "size is {amounts:?}");
        Ok(Self {
            amounts,
            are_sizes: false,
            mode: mode(config, "nearest")?,
        })
    }

    pub fn to_size(config: &Config) -> Result<Self> {
        for setting in ["antialias", "crop_to_aspect_ratio", "pad_to_aspect_ratio"] {
            config.only(setting, false)?;
        }
        config.ignore(&["fill_mode", "fill_value"]);
        Ok(Self {
            amounts: vec![config.get("height")?, config.get("width")?],
            are_sizes: true,
            mode: mode(config, "bilinear")?,
        })
    }
}

fn mode(config: &Config, default: &str) -> Result<&'static str> {
    match &*config.or("interpolation", default.to_owned())? {
        "nearest" => Ok("nearest"),
        "bilinear" => Ok("linear"),
        other => bail!("interpolation is {}", crate::data::excerpt(other)),
    }
}

impl Call<'_> {
    pub fn resize(&mut self, x: Flow, resize: &Resize) -> Result<Flow> {
        let (x, amounts) = (
            self.image(x, resize.amounts.len())?,
            resize.amounts.iter().copied(),
        );
        let mut attributes = vec![
            ("mode", resize.mode.into()),
            ("nearest_mode", "round_prefer_ceil".into()),
        ];
        let absent = self.nodes.absent();
        let inputs = if resize.are_sizes {
            attributes.push(("axes", Vec::from_iter(2..x.rank as i64).into()));
            vec![
                absent,
                absent,
                self.nodes.integers(amounts.map(i64::from).collect()),
            ]
        } else {
            let scales = [1.0; 2].into_iter().chain(amounts.map(f32::from));
            vec![absent, self.nodes.constant(&[x.rank], scales.collect())]
        };
        Ok(self.nodes.map("Resize", x, &inputs, attributes))
    }
}
