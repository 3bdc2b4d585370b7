//! Decodes BMP with the `image` crate.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, codecs::bmp::BmpDecoder};

use super::{Failure, Header, size};

pub fn header(file: &[u8]) -> Result<Header, Failure> {
    let decoder = BmpDecoder::new(Cursor::new(file))?;
    let working_bytes = decoder.color_type().bytes_per_pixel().into();
    Ok(Header { size: size(decoder.dimensions()), working_bytes, orientation: None })
}

pub fn pixels(file: &[u8]) -> Result<DynamicImage, Failure> {
    Ok(DynamicImage::from_decoder(BmpDecoder::new(Cursor::new(file))?)?)
}
