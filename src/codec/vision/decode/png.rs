//! Decodes PNG with the `image` crate.

use std::io::Cursor;

use bytes::Bytes;
use image::{DynamicImage, GenericImageView, ImageDecoder, ImageFormat, ImageReader};

use super::{Failure, Header, high_bytes, image_of, orientation, size};

pub const SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";

pub fn header(file: &[u8]) -> Result<Header, Failure> {
    let decoder = open(file)?;
    let colour = decoder.color_type();
    // Samples of 16 bits are copied to eight.
    let copy = if colour.bytes_per_pixel() > colour.channel_count() { colour.channel_count() } else { 0 };
    let working_bytes = (colour.bytes_per_pixel() + copy).into();
    Ok(Header { size: size(decoder.dimensions()), working_bytes, orientation: exif(file).and_then(orientation) })
}

pub fn pixels(file: &[u8]) -> Result<DynamicImage, Failure> {
    let image = DynamicImage::from_decoder(open(file)?)?;
    if image.color().bytes_per_pixel() == image.color().channel_count() {
        return Ok(image);
    }
    image_of(size(image.dimensions()), high_bytes(image.as_bytes()))
}

fn open(file: &[u8]) -> Result<impl ImageDecoder, Failure> {
    Ok(ImageReader::with_format(Cursor::new(file), ImageFormat::Png).into_decoder()?)
}

/// Yields each chunk's type and all of its bytes. The last chunk may be cut short.
fn chunks(file: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = &file[SIGNATURE.len()..];
    std::iter::from_fn(move || {
        let length = u32::from_be_bytes(*rest.first_chunk()?) as usize;
        let kind = rest.get(4..8)?;
        Some((kind, rest.split_off(..rest.len().min(length + 12))?))
    })
}

/// Finds the EXIF tags. They may come after the pixels, where the decoder does not look.
fn exif(file: &[u8]) -> Option<&[u8]> {
    chunks(file).take_while(|chunk| chunk.0 != b"IEND").find(|chunk| chunk.0 == b"eXIf")?.1.get(8..)
}

/// Drops the colour profile and compressed texts. They are not used, and can inflate a thousandfold when read.
pub fn without_compressed_metadata(file: Bytes) -> Bytes {
    let is_metadata = |kind: &[u8]| matches!(kind, b"iCCP" | b"zTXt" | b"iTXt");
    if !chunks(&file).any(|chunk| is_metadata(chunk.0)) {
        return file;
    }
    let mut kept = SIGNATURE.to_vec();
    chunks(&file).filter(|chunk| !is_metadata(chunk.0)).for_each(|chunk| kept.extend_from_slice(chunk.1));
    kept.into()
}
