//! Decodes images to upright RGB pixels. The header is read first, so that the memory is known before it is taken.
//!
//! Each format's module has a `header` and a `pixels`. They give the pixels of Pillow or OpenCV, or refuse the file.

mod bmp;
mod gif;
mod jpeg;
mod png;
mod tiff;
mod webp;

use bytes::Bytes;
use image::{DynamicImage, ImageError, RgbImage, metadata::Orientation};

use crate::base::{
    encoding::base64::{self, Invalid},
    error::{Error, Result, bail, error, quote},
    spec::Size,
};

const FORMATS: &str = "JPEG, PNG, WebP, BMP, GIF or TIFF";
/// Resizing takes memory for each column and row, so a side has JPEG's limit in every format.
const LONGEST_SIDE: usize = u16::MAX as usize;
/// No image has fewer characters than this in base64, so a shorter text is more likely a file name.
const SHORTEST_BASE64: usize = 32;

/// A decoded image, as rows of 8-bit RGB. It is never empty.
#[derive(Clone)]
pub struct Picture {
    pub size: Size,
    pub pixels: Bytes,
}

/// An image whose header has been read.
pub struct Encoded {
    /// The size after the image has been turned upright.
    pub size: Size,
    /// Decoding takes about this many bytes at its peak.
    pub memory: usize,
    file: Bytes,
    format: Format,
    orientation: Orientation,
}

/// A file format, with the functions that decode it.
struct Format {
    name: &'static str,
    header: fn(&[u8]) -> Result<Header, Failure>,
    /// The decoder, which gives pixels at the size of the header and with eight bits a channel.
    pixels: fn(&[u8]) -> Result<DynamicImage, Failure>,
}

const JPEG: Format = Format { name: "JPEG", header: jpeg::header, pixels: jpeg::pixels };
const PNG: Format = Format { name: "PNG", header: png::header, pixels: png::pixels };
const WEBP: Format = Format { name: "WEBP", header: webp::header, pixels: webp::pixels };
const BMP: Format = Format { name: "BMP", header: bmp::header, pixels: bmp::pixels };
const GIF: Format = Format { name: "GIF", header: gif::header, pixels: gif::pixels };
const TIFF: Format = Format { name: "TIFF", header: tiff::header, pixels: tiff::pixels };

struct Header {
    /// The stored size, before `orientation` turns the image.
    size: Size,
    /// The bytes that decoding takes for each pixel, besides the three of the result.
    working_bytes: usize,
    orientation: Option<Orientation>,
}

/// The reason that a decoder gives no pixels.
enum Failure {
    Damaged(String),
    /// The file may be whole, but it uses a part of its format that is not read.
    Unsupported(String),
}

impl Failure {
    fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string())
    }
}

impl From<ImageError> for Failure {
    fn from(cause: ImageError) -> Self {
        match cause {
            ImageError::Unsupported(cause) => Self::Unsupported(cause.to_string()),
            cause => Self::damaged(cause),
        }
    }
}

impl Encoded {
    /// Reads the header of an image file, or of one in base64. It allocates nothing for the pixels.
    pub fn read_header(sent: Bytes, max_pixels: usize) -> Result<Self> {
        let file = if Format::of(&sent).is_some() { sent } else { from_base64(&sent)? };
        let format = Format::of(&file).ok_or_else(|| unknown(&file))?;
        let file = if file.starts_with(png::SIGNATURE) { png::without_compressed_metadata(file) } else { file };
        let header = (format.header)(&file).map_err(|failure| format.refusal(failure))?;
        let Header { size: stored, working_bytes, orientation } = header;
        if stored.area() == 0 {
            return Err(format.refusal(Failure::damaged("it has no pixels")));
        }
        if stored.area() > max_pixels {
            bail!(
                TooLarge,
                "the image is {stored}, over `max_pixels` of {max_pixels}; shrink it, or raise that parameter"
            );
        }
        if stored.width.max(stored.height) > LONGEST_SIDE {
            bail!(
                TooLarge,
                "the image is {stored}, and no side may be over {LONGEST_SIDE}; shrink it, or send it in parts"
            );
        }
        use Orientation::{NoTransforms, Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let orientation = orientation.unwrap_or(NoTransforms);
        let is_turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        let size = if is_turned { Size { width: stored.height, height: stored.width } } else { stored };
        let memory = stored.area() * (working_bytes + if is_turned { 6 } else { 3 });
        Ok(Self { size, memory, file, format, orientation })
    }

    /// Decodes the pixels. Transparent ones are laid over the grey level `backdrop`; if it is `None`, alpha is dropped.
    pub fn decode(&self, backdrop: Option<u8>) -> Result<Picture> {
        let stored = (self.format.pixels)(&self.file).map_err(|failure| self.format.refusal(failure))?;
        let mut image = DynamicImage::from(flatten(stored, backdrop));
        image.apply_orientation(self.orientation);
        Ok(Picture { size: self.size, pixels: image.into_bytes().into() })
    }
}

impl Format {
    fn of(file: &[u8]) -> Option<Self> {
        Some(match file {
            [0xff, 0xd8, 0xff, ..] => JPEG,
            _ if file.starts_with(png::SIGNATURE) => PNG,
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => WEBP,
            // "BM" alone also starts words; the size of the header after it is a small number.
            [b'B', b'M', ..] if file.get(15..18) == Some(&[0; 3]) => BMP,
            [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => GIF,
            [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => TIFF,
            _ => return None,
        })
    }

    fn refusal(&self, failure: Failure) -> Error {
        let (problem, cause, advice) = match failure {
            Failure::Damaged(cause) => ("damaged or cut short", cause, "send it whole, or save it again"),
            Failure::Unsupported(cause) => ("of a kind that cannot be read", cause, "convert it to PNG"),
        };
        error!(InvalidInput, "the {} image is {problem} ({}); {advice}", self.name, cause.trim())
    }
}

fn from_base64(sent: &[u8]) -> Result<Bytes> {
    match base64::decode(sent) {
        Ok(file) if Format::of(&file).is_some() || other_format(&file).is_some() => Ok(file.into()),
        Err(cause @ (Invalid::Space | Invalid::Padding | Invalid::CutShort)) if sent.len() >= SHORTEST_BASE64 => {
            bail!(InvalidInput, "the image cannot be read: {cause}")
        }
        _ => Err(unknown(sent)),
    }
}

fn other_format(file: &[u8]) -> Option<&'static str> {
    match file {
        [b'%', b'P', b'D', b'F', ..] => Some("PDF"),
        [_, _, _, _, b'f', b't', b'y', b'p', ..] => Some("HEIC, AVIF or video"),
        _ => None,
    }
}

fn unknown(file: &[u8]) -> Error {
    let start = String::from_utf8_lossy(&file[..file.len().min(40)]);
    match other_format(file) {
        Some(name) => error!(InvalidInput, "the image is {name}, which cannot be read; convert it to {FORMATS}"),
        None if file.is_empty() => error!(InvalidInput, "the image is empty; send the bytes of a {FORMATS} file"),
        None => error!(
            InvalidInput,
            "this is no {FORMATS} file, nor one in base64: it starts with {}; send a file's bytes, not its name or URL (with curl, --data-binary @FILE)",
            quote(&start)
        ),
    }
}

fn size((width, height): (u32, u32)) -> Size {
    Size { width: width as usize, height: height as usize }
}

/// EXIF tags start with this in a JPEG. Some writers keep it in other formats.
const EXIF_PREFIX: &[u8] = b"Exif\0\0";

fn orientation(exif: &[u8]) -> Option<Orientation> {
    Orientation::from_exif_chunk(exif.strip_prefix(EXIF_PREFIX).unwrap_or(exif))
}

/// Makes an image of grey, grey and alpha, RGB or RGBA, by the number of `samples` that each pixel has.
fn image_of(size: Size, samples: Vec<u8>) -> Result<DynamicImage, Failure> {
    let width = size.width as u32;
    let height = size.height as u32;
    let image = match samples.len().checked_div(size.area()).filter(|count| count * size.area() == samples.len()) {
        Some(1) => image::GrayImage::from_raw(width, height, samples).map(DynamicImage::from),
        Some(2) => image::GrayAlphaImage::from_raw(width, height, samples).map(DynamicImage::from),
        Some(3) => RgbImage::from_raw(width, height, samples).map(DynamicImage::from),
        Some(4) => image::RgbaImage::from_raw(width, height, samples).map(DynamicImage::from),
        _ => None,
    };
    image.ok_or_else(|| Failure::damaged("its pixels do not fill its size"))
}

/// Keeps the high byte of each 16-bit sample, as Pillow and OpenCV do. `wide` is in the machine's byte order.
fn high_bytes(wide: &[u8]) -> Vec<u8> {
    wide.as_chunks().0.iter().map(|&sample| (u16::from_ne_bytes(sample) >> 8) as u8).collect()
}

/// Converts CMYK in which 255 means no ink, as a JPEG stores it, to RGB.
fn rgb_of_inverted_cmyk([cyan, magenta, yellow, black]: [u8; 4]) -> [u8; 3] {
    [cyan, magenta, yellow].map(|own| ((u32::from(own) * u32::from(black) + 127) / 255) as u8)
}

fn flatten(image: DynamicImage, backdrop: Option<u8>) -> RgbImage {
    let Some(backdrop) = backdrop.filter(|_| image.has_alpha()).map(u32::from) else { return image.into_rgb8() };
    let image = image.into_rgba8();
    let mut flat = RgbImage::new(image.width(), image.height());
    for (out, &[red, green, blue, alpha]) in flat.as_chunks_mut().0.iter_mut().zip(image.as_chunks().0) {
        let alpha = u32::from(alpha);
        *out = [red, green, blue].map(|own| ((u32::from(own) * alpha + backdrop * (255 - alpha) + 127) / 255) as u8);
    }
    flat
}
