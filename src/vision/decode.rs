//! Encoded images to upright RGB pixels, in two steps, so that an image's cost is known before it is paid.

use std::{collections::BTreeMap, fmt::Display, io::Cursor};

use base64::{
    Engine, alphabet,
    engine::{GeneralPurpose, general_purpose::NO_PAD},
};
use bytes::Bytes;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage, metadata::Orientation};
use zune_jpeg::{
    JpegDecoder,
    zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions},
};

use crate::{
    error::{Error, Result, bail, error, quote},
    spec::Size,
};

const FORMATS: &str = "JPEG, PNG, WebP or BMP";
const JPEG_END: &[u8] = b"\xff\xd9";
const PNG_SIGNATURE: usize = 8;
/// As in a JPEG. Resizing takes memory for each column and row.
const LONGEST_SIDE: usize = u16::MAX as usize;

/// Rows of 8-bit RGB, never empty.
#[derive(Clone)]
pub struct Picture {
    pub size: Size,
    pub pixels: Bytes,
}

/// An image whose header has been read.
pub struct Encoded {
    /// Once it is upright.
    pub size: Size,
    /// About the most bytes that decoding takes.
    pub memory: usize,
    file: Bytes,
    format: ImageFormat,
    orientation: Orientation,
}

impl Encoded {
    /// `sent` is an image file, or one as base64 text. Nothing of the image's own size is allocated.
    pub fn survey(sent: Bytes, max_pixels: usize) -> Result<Self> {
        let (format, file) = match format_of(&sent) {
            Some(format) => (format, sent),
            None => {
                let file = from_base64(&sent).map_or(sent, Bytes::from);
                (format_of(&file).ok_or_else(|| unknown(&file))?, file)
            }
        };
        let file = if format == ImageFormat::Png { without_packed_notes(file) } else { file };
        let (width, height, pixel_bytes, orientation) = if format == ImageFormat::Jpeg {
            let decoder = open_jpeg(&file)?;
            let (width, height) = decoder.output_dimensions().unwrap_or_default();
            let coefficients = if decoder.buffers_all_coefficients() == Some(true) { 8 } else { 0 };
            (width, height, coefficients, decoder.exif().and_then(|exif| orientation(exif)))
        } else {
            let mut decoder = open(&file, format)?;
            let ((width, height), bytes) = (decoder.dimensions(), decoder.color_type().bytes_per_pixel());
            let exif = match format {
                ImageFormat::Png => png_exif(&file).map(Vec::from),
                _ => decoder.exif_metadata().ok().flatten(),
            };
            (width as usize, height as usize, bytes.into(), exif.and_then(|exif| orientation(&exif)))
        };
        let (orientation, stored) = (orientation.unwrap_or(Orientation::NoTransforms), Size { width, height });
        if stored.area() == 0 {
            return Err(corrupt(format, "it has no pixels"));
        }
        if stored.area() > max_pixels {
            bail!(
                TooLarge,
                "the image is {stored}, over `max_pixels` of {max_pixels}; shrink it, or raise that parameter"
            );
        }
        if width.max(height) > LONGEST_SIDE {
            bail!(
                TooLarge,
                "the image is {stored}, and no side may be over {LONGEST_SIDE}; shrink it, or send it in parts"
            );
        }
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let is_turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        let size = if is_turned { Size { width: height, height: width } } else { stored };
        let memory = stored.area() * (pixel_bytes + if is_turned { 6 } else { 3 });
        Ok(Self { size, memory, file, format, orientation })
    }

    /// Transparent pixels are laid over the grey `backdrop`; without one, alpha is dropped.
    pub fn decode(&self, backdrop: Option<u8>) -> Result<Picture> {
        let mut image = DynamicImage::from(match self.format {
            ImageFormat::Jpeg => decode_jpeg(&self.file)?,
            format => {
                let image = DynamicImage::from_decoder(open(&self.file, format)?);
                flatten(image.map_err(|cause| corrupt(format, cause))?, backdrop)
            }
        });
        image.apply_orientation(self.orientation);
        Ok(Picture { size: self.size, pixels: image.into_bytes().into() })
    }
}

fn format_of(file: &[u8]) -> Option<ImageFormat> {
    use ImageFormat::{Bmp, Jpeg, Png, WebP};
    // "BM" alone also starts words; the size of the header after it is a small number.
    let is_served = |format: &ImageFormat| {
        matches!(format, Jpeg | Png | WebP) || (*format == Bmp && file.get(15..18) == Some(&[0; 3]))
    };
    image::guess_format(file).ok().filter(is_served)
}

/// In either alphabet, with or without padding, line breaks and a `data:` prefix.
fn from_base64(text: &[u8]) -> Option<Vec<u8>> {
    let text = match text.strip_prefix(b"data:") {
        Some(url) => &url[url.iter().position(|&byte| byte == b',')? + 1..],
        None => text,
    };
    let unpadded = &text[..text.iter().rposition(|&byte| byte != b'=' && !byte.is_ascii_whitespace())? + 1];
    // Text that was cut short still decodes, so that the error is of the image that it holds.
    const BASE64: GeneralPurpose =
        GeneralPurpose::new(&alphabet::STANDARD, NO_PAD.with_decode_allow_trailing_bits(true));
    let decode = |text: &[u8]| BASE64.decode(&text[..text.len() - usize::from(text.len() % 4 == 1)]).ok();
    let standard = |&byte: &u8| match byte {
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        _ => (!byte.is_ascii_whitespace()).then_some(byte),
    };
    decode(unpadded)
        .or_else(|| decode(&unpadded.iter().filter_map(standard).collect::<Vec<_>>()))
        .filter(|file| format_of(file).is_some() || other_format(file).is_some())
}

fn other_format(file: &[u8]) -> Option<&'static str> {
    match file {
        [b'G', b'I', b'F', b'8', ..] => Some("GIF"),
        [b'I', b'I', b'*', 0, ..] | [b'M', b'M', 0, b'*', ..] => Some("TIFF"),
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

fn corrupt(format: ImageFormat, cause: impl Display) -> Error {
    let (name, cause) = (format!("{format:?}").to_uppercase(), cause.to_string());
    error!(InvalidInput, "the {name} image is damaged or cut short ({}); send it whole, or save it again", cause.trim())
}

fn open(file: &[u8], format: ImageFormat) -> Result<impl ImageDecoder> {
    ImageReader::with_format(Cursor::new(file), format).into_decoder().map_err(|cause| corrupt(format, cause))
}

/// Some writers keep the prefix that the tags have in a JPEG.
fn orientation(exif: &[u8]) -> Option<Orientation> {
    Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif))
}

/// Each chunk's type, and all of its bytes. The last may be cut short.
fn png_chunks(file: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = &file[PNG_SIGNATURE..];
    std::iter::from_fn(move || {
        let (length, kind) = (u32::from_be_bytes(*rest.first_chunk()?) as usize, rest.get(4..8)?);
        Some((kind, rest.split_off(..rest.len().min(length + 12))?))
    })
}

/// It may come after the pixels, where the decoder does not look.
fn png_exif(file: &[u8]) -> Option<&[u8]> {
    png_chunks(file).take_while(|chunk| chunk.0 != b"IEND").find(|chunk| chunk.0 == b"eXIf")?.1.get(8..)
}

/// A colour profile or a text can inflate a thousandfold as the header is read, and neither is used.
fn without_packed_notes(png: Bytes) -> Bytes {
    let is_note = |kind: &[u8]| matches!(kind, b"iCCP" | b"zTXt" | b"iTXt");
    if !png_chunks(&png).any(|chunk| is_note(chunk.0)) {
        return png;
    }
    let mut kept = png[..PNG_SIGNATURE].to_vec();
    png_chunks(&png).filter(|chunk| !is_note(chunk.0)).for_each(|chunk| kept.extend_from_slice(chunk.1));
    kept.into()
}

/// Whether a JPEG's passes reach the last bit of every coefficient. The decoder takes an end marker after any pass.
fn has_all_passes(mut rest: &[u8]) -> bool {
    // A bit for each coefficient that a component still lacks.
    let (mut lacking, mut is_progressive) = (BTreeMap::new(), false);
    while let Some(at) = memchr::memchr(0xff, rest) {
        rest = &rest[at + 1..];
        let &[marker @ (0xc0..=0xcf | 0xda..=0xfe), high, low, ..] = rest else {
            if rest.first() == Some(&0xd9) {
                break;
            }
            continue;
        };
        let Some(segment) = rest.split_off(..1 + usize::from(u16::from_be_bytes([high, low]))) else { break };
        match (marker, segment.get(3..).unwrap_or_default()) {
            (0xc0..=0xc2, [_, _, _, _, _, _, components @ ..]) => {
                lacking = components.chunks(3).map(|component| (component[0], u64::MAX)).collect();
                is_progressive = marker == 0xc2;
            }
            (0xda, &[_, ref components @ .., first, last, bits]) if !is_progressive || bits & 15 == 0 => {
                let band = if is_progressive { first..=last.min(63) } else { 0..=63 };
                let band = band.fold(0, |all, index| all | 1 << index);
                for component in components.chunks(2) {
                    lacking.entry(component[0]).and_modify(|own| *own &= !band);
                }
            }
            _ => {}
        }
    }
    lacking.values().all(|&own| own == 0)
}

/// Cameras leave stray bytes between headers, so those are read leniently.
fn open_jpeg(file: &[u8]) -> Result<JpegDecoder<ZCursor<&[u8]>>> {
    let options = DecoderOptions::default().jpeg_set_out_colorspace(ColorSpace::RGB).set_strict_mode(false);
    let options = options.set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
    decoder.decode_headers().map_err(|cause| corrupt(ImageFormat::Jpeg, cause))?;
    Ok(decoder)
}

/// The pixels are read strictly, since lenient decoding fills whatever is missing with grey.
fn decode_jpeg(file: &[u8]) -> Result<RgbImage> {
    let mut decoder = open_jpeg(file)?;
    let (width, height) = decoder.output_dimensions().unwrap_or_default();
    if decoder.buffers_all_coefficients() == Some(true) && !has_all_passes(file) {
        return Err(corrupt(ImageFormat::Jpeg, "its last passes are missing"));
    }
    decoder.set_options(decoder.options().set_strict_mode(true));
    let pixels = match decoder.decode() {
        Ok(pixels) => pixels,
        // Some cameras leave out the end marker. With it, rows that are missing still show, but passes would not.
        Err(_) if !file.ends_with(JPEG_END) && decoder.buffers_all_coefficients() == Some(false) => {
            return decode_jpeg(&[file, JPEG_END].concat());
        }
        Err(cause) => return Err(corrupt(ImageFormat::Jpeg, cause)),
    };
    let whole = Some(pixels).filter(|pixels| pixels.len() == width * height * 3);
    let image = whole.and_then(|pixels| RgbImage::from_raw(width as u32, height as u32, pixels));
    image.ok_or_else(|| corrupt(ImageFormat::Jpeg, "its pixels do not fill its size"))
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
