//! Decoding a PNG or JPEG file to upright grey or RGB pixels.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::array::Array;
use crate::bytes::{Bytes, DEFLATE_RATIO_MAX};
use crate::number::{ByteOrder, Element};

const PIXELS_MAX: usize = 1 << 27;
/// A JPEG spends at least a bit on each block of 8×8 pixels.
const JPEG_PIXELS_PER_BYTE_MAX: usize = 8 * 64;
const DAMAGED: &str = "it is truncated or damaged";

pub struct Header {
    /// Height and width when upright.
    pub size: [usize; 2],
    pub grey: bool,
}

pub struct Picture {
    /// A row for each line of pixels, each with one to four channels.
    pub pixels: Array,
    /// The value of a full channel.
    pub white: f32,
}

enum Decoder<'a> {
    Png(Box<png::Reader<Cursor<&'a [u8]>>>),
    Jpeg(Box<JpegDecoder<ZCursor<&'a [u8]>>>),
}

/// An image as it is stored, with its headers read.
struct Stored<'a> {
    decoder: Decoder<'a>,
    size: [usize; 2],
    channels: usize,
    orientation: Orientation,
}

pub fn header(file: &[u8]) -> Result<Header> {
    let stored = open(file)?;
    Ok(Header {
        size: stored.orientation.upright_size(stored.size),
        grey: stored.channels <= 2,
    })
}

pub fn picture(file: &[u8]) -> Result<Picture> {
    let Stored {
        decoder,
        size,
        channels,
        orientation,
    } = open(file)?;
    let (pixels, element) = match decoder {
        Decoder::Png(mut reader) => {
            let mut pixels = vec![0; reader.output_buffer_size().context(DAMAGED)?];
            let frame = reader.next_frame(&mut pixels).context(DAMAGED)?;
            ensure!(
                [frame.height as usize, frame.width as usize] == size,
                DAMAGED
            );
            (
                pixels,
                if frame.bit_depth == png::BitDepth::Sixteen {
                    Element::U16
                } else {
                    Element::U8
                },
            )
        }
        Decoder::Jpeg(decoder) => (jpeg_pixels(*decoder, file)?, Element::U8),
    };
    ensure!(
        pixels.len() == element.bytes_for(&[size[0], size[1], channels])?,
        DAMAGED
    );
    let pixels = Bytes::new(orientation.make_upright(pixels, size));
    let [height, width] = orientation.upright_size(size);
    Ok(Picture {
        pixels: Array::new(&pixels, element, ByteOrder::Big, &[height, width, channels])?,
        white: if element == Element::U16 {
            65535.0
        } else {
            255.0
        },
    })
}

/// The content decides the format, since names such as `photo.jpg` are often wrong.
fn open(file: &[u8]) -> Result<Stored<'_>> {
    let (stored, pixels_per_byte_max) = match file {
        [0x89, b'P', b'N', b'G', ..] => (open_png(file)?, 8 * DEFLATE_RATIO_MAX as usize),
        [0xff, 0xd8, ..] => (open_jpeg(file)?, JPEG_PIXELS_PER_BYTE_MAX),
        _ => bail!("it is neither a PNG nor a JPEG image"),
    };
    let [height, width] = stored.size;
    let pixels = height.saturating_mul(width);
    ensure!(
        pixels <= PIXELS_MAX,
        "it is {height}×{width}, past the limit of {PIXELS_MAX} pixels"
    );
    ensure!(
        pixels / pixels_per_byte_max <= file.len(),
        "it is truncated: its header claims {height}×{width} pixels, more than it can hold"
    );
    Ok(stored)
}

fn open_png(file: &[u8]) -> Result<Stored<'_>> {
    let mut decoder = png::Decoder::new(Cursor::new(file));
    decoder.set_transformations(png::Transformations::EXPAND);
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let reader = decoder.read_info().context(DAMAGED)?;
    let info = reader.info();
    Ok(Stored {
        size: [info.height as usize, info.width as usize],
        channels: reader.output_color_type().0.samples(),
        orientation: Orientation::from_exif(info.exif_metadata.as_deref()),
        decoder: Decoder::Png(Box::new(reader)),
    })
}

fn open_jpeg(file: &[u8]) -> Result<Stored<'_>> {
    // Without its vector code, the decoder gives the same pixels on every CPU.
    let options = DecoderOptions::default()
        .set_use_unsafe(false)
        .set_strict_mode(false);
    let options = options
        .set_max_width(u16::MAX.into())
        .set_max_height(u16::MAX.into());
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
    decoder.decode_headers().context(DAMAGED)?;
    let (width, height) = decoder.dimensions().context(DAMAGED)?;
    let grey = decoder.input_colorspace() == Some(ColorSpace::Luma);
    let colours = if grey {
        ColorSpace::Luma
    } else {
        ColorSpace::RGB
    };
    decoder.set_options(options.jpeg_set_out_colorspace(colours));
    Ok(Stored {
        size: [height, width],
        channels: colours.num_components(),
        orientation: Orientation::from_exif(decoder.exif().map(Vec::as_slice)),
        decoder: Decoder::Jpeg(Box::new(decoder)),
    })
}

/// The lenient decoder forgives the small faults of cameras, but it also paints the missing part of
/// a cut file grey. So a file whose last scan has no end marker must pass the strict one.
fn jpeg_pixels(mut decoder: JpegDecoder<ZCursor<&[u8]>>, file: &[u8]) -> Result<Vec<u8>> {
    let last_marker = file
        .windows(2)
        .rfind(|pair| matches!(pair, [0xff, 0xd9 | 0xda]));
    if last_marker != Some(&[0xff, 0xd9]) {
        decoder.set_options(decoder.options().set_strict_mode(true));
    }
    decoder.decode().context(DAMAGED)
}

/// How stored pixels differ from the upright image.
#[derive(Clone, Copy, Default, PartialEq)]
struct Orientation {
    transposed: bool,
    rows_reversed: bool,
    columns_reversed: bool,
}

impl Orientation {
    fn from_exif(tiff: Option<&[u8]>) -> Self {
        let code = tiff.and_then(orientation_code).unwrap_or(1);
        Self {
            transposed: matches!(code, 5..=8),
            rows_reversed: matches!(code, 3 | 4 | 6 | 7),
            columns_reversed: matches!(code, 2 | 3 | 7 | 8),
        }
    }

    fn upright_size(self, [height, width]: [usize; 2]) -> [usize; 2] {
        if self.transposed {
            [width, height]
        } else {
            [height, width]
        }
    }

    fn make_upright(self, stored: Vec<u8>, size @ [height, width]: [usize; 2]) -> Vec<u8> {
        if self == Self::default() || stored.is_empty() {
            return stored;
        }
        let pixel_bytes = stored.len() / (height * width);
        let [upright_height, upright_width] = self.upright_size(size);
        let mut upright = Vec::with_capacity(stored.len());
        for y in 0..upright_height {
            for x in 0..upright_width {
                let (row, column) = if self.transposed { (x, y) } else { (y, x) };
                let row = if self.rows_reversed {
                    height - 1 - row
                } else {
                    row
                };
                let column = if self.columns_reversed {
                    width - 1 - column
                } else {
                    column
                };
                upright.extend(&stored[(row * width + column) * pixel_bytes..][..pixel_bytes]);
            }
        }
        upright
    }
}

/// The orientation tag of an Exif block. Cameras write many faulty tags, which do not spoil it.
fn orientation_code(tiff: &[u8]) -> Option<u32> {
    let read = exif::Reader::new()
        .continue_on_error(true)
        .read_raw(tiff.into());
    let exif = read
        .or_else(|error| error.distill_partial_result(drop))
        .ok()?;
    exif.get_field(exif::Tag::Orientation, exif::In::PRIMARY)?
        .value
        .get_uint(0)
}
