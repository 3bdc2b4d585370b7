//! Decodes the first frame of a GIF with the `gif` crate.

use gif::{DecodeOptions, Decoder, DecodingError, Frame};
use image::DynamicImage;

use super::{Failure, Header, image_of};
use crate::base::spec::Size;

const MOST_SPARE_PIXELS: usize = 4096;

impl From<DecodingError> for Failure {
    fn from(cause: DecodingError) -> Self {
        Self::damaged(cause)
    }
}

pub fn header(file: &[u8]) -> Result<Header, Failure> {
    let (decoder, frame) = open(file)?;
    // Each pixel takes one byte as an index, and four as RGBA.
    Ok(Header { size: canvas(&decoder, &frame), working_bytes: 5, orientation: None })
}

pub fn pixels(file: &[u8]) -> Result<DynamicImage, Failure> {
    let (mut decoder, frame) = open(file)?;
    let size = canvas(&decoder, &frame);
    let mut indices = vec![0; decoder.buffer_size()];
    decoder.read_into_buffer(&mut indices)?;
    // Damaged data may still fill the frame, but then runs on past it. Sound encoders add only a few spare pixels.
    if decoder.fill_buffer(&mut [0; MOST_SPARE_PIXELS])? {
        return Err(Failure::damaged("it has more pixels than its frame"));
    }

    let mut colours = [[0, 0, 0, 255]; 256];
    for (colour, entry) in colours.iter_mut().zip(decoder.palette()?.chunks_exact(3)) {
        colour[..3].copy_from_slice(entry);
    }
    if let Some(index) = frame.transparent {
        colours[usize::from(index)][3] = 0;
    }
    // As in Pillow, what the frame leaves uncovered has the transparent colour, or else the first.
    let mut pixels = vec![colours[usize::from(frame.transparent.unwrap_or(0))]; size.area()];
    let rows = pixels.chunks_exact_mut(size.width).skip(frame.top.into());
    for (row, indices) in rows.zip(indices.chunks_exact(frame.width.into())) {
        for (pixel, &index) in row[frame.left.into()..].iter_mut().zip(indices) {
            *pixel = colours[usize::from(index)];
        }
    }
    image_of(size, pixels.into_flattened())
}

/// Reads up to the pixels of the first frame, which is not empty.
fn open(file: &[u8]) -> Result<(Decoder<&[u8]>, Frame<'static>), Failure> {
    let mut options = DecodeOptions::new();
    options.allow_unknown_blocks(true);
    let mut decoder = options.read_info(file)?;
    let frame = decoder.next_frame_info()?.filter(|frame| frame.width > 0 && frame.height > 0).cloned();
    Ok((decoder, frame.ok_or_else(|| Failure::damaged("it has no frame"))?))
}

/// As in Pillow, the canvas grows to hold a frame that reaches past it.
fn canvas(decoder: &Decoder<&[u8]>, frame: &Frame) -> Size {
    let side = |stated: u16, start: u16, length: u16| usize::from(stated).max(usize::from(start) + usize::from(length));
    Size {
        width: side(decoder.width(), frame.left, frame.width),
        height: side(decoder.height(), frame.top, frame.height),
    }
}
