//! Decodes WebP with libwebp, as Pillow and OpenCV do. An animation gives its first frame.

use std::{marker::PhantomData, mem, ptr, slice};

use image::DynamicImage;
use libwebp_sys::{
    VP8StatusCode, WEBP_DEMUX_ABI_VERSION, WebPBitstreamFeatures, WebPChunkIterator, WebPData, WebPDecodeRGBAInto,
    WebPDecodeRGBInto, WebPDemuxDelete, WebPDemuxGetChunk, WebPDemuxGetFrame, WebPDemuxGetI, WebPDemuxInternal,
    WebPDemuxer, WebPFormatFeature, WebPGetFeatures, WebPIterator,
};

use super::{Failure, Header, image_of, orientation, size};
use crate::base::spec::Size;

pub fn header(file: &[u8]) -> Result<Header, Failure> {
    let container = Container::open(file)?;
    // The library holds a lossless image as ARGB, and the result may have alpha too.
    let working_bytes = if has_alpha(file)? { 9 } else { 4 };
    Ok(Header { size: container.canvas(), working_bytes, orientation: container.exif().and_then(orientation) })
}

pub fn pixels(file: &[u8]) -> Result<DynamicImage, Failure> {
    let container = Container::open(file)?;
    let size = container.canvas();
    let frame = container.first_frame().ok_or_else(|| Failure::damaged("it has no frame"))?;
    let channels = if has_alpha(file)? { 4 } else { 3 };
    let decode = if channels == 4 { WebPDecodeRGBAInto } else { WebPDecodeRGBInto };
    let mut samples = vec![0; size.area() * channels];
    let corner = (frame.y_offset as usize * size.width + frame.x_offset as usize) * channels;
    let target = samples.get_mut(corner..).ok_or_else(|| Failure::damaged("its frame is outside its canvas"))?;
    let stride = (size.width * channels) as i32;
    // SAFETY: the fragment is a part of `file`, and the library refuses a frame that does not fit the target's length.
    let written =
        unsafe { decode(frame.fragment.bytes, frame.fragment.size, target.as_mut_ptr(), target.len(), stride) };
    if written.is_null() {
        return Err(Failure::damaged("its pixels cannot be decoded"));
    }
    image_of(size, samples)
}

fn has_alpha(file: &[u8]) -> Result<bool, Failure> {
    // SAFETY: the struct holds only integers.
    let mut features: WebPBitstreamFeatures = unsafe { mem::zeroed() };
    // SAFETY: the pointer and the length are those of `file`.
    match unsafe { WebPGetFeatures(file.as_ptr(), file.len(), &mut features) } {
        VP8StatusCode::VP8_STATUS_OK => Ok(features.has_alpha != 0),
        _ => Err(Failure::damaged("its header cannot be read")),
    }
}

/// The chunks of a file that is as long as its header says. The pointer is never null.
///
/// The library's iterators own nothing, so they need no release.
struct Container<'a>(*mut WebPDemuxer, PhantomData<&'a [u8]>);

impl<'a> Container<'a> {
    fn open(file: &'a [u8]) -> Result<Self, Failure> {
        let data = WebPData { bytes: file.as_ptr(), size: file.len() };
        // SAFETY: the demuxer keeps pointers into `file`, which outlives it. The 0 refuses a partial file.
        let demuxer = unsafe { WebPDemuxInternal(&data, 0, ptr::null_mut(), WEBP_DEMUX_ABI_VERSION as i32) };
        if demuxer.is_null() {
            return Err(Failure::damaged("its chunks are not what its header says"));
        }
        Ok(Self(demuxer, PhantomData))
    }

    fn canvas(&self) -> Size {
        // SAFETY: the demuxer is alive.
        let side = |feature| unsafe { WebPDemuxGetI(self.0, feature) };
        size((side(WebPFormatFeature::WEBP_FF_CANVAS_WIDTH), side(WebPFormatFeature::WEBP_FF_CANVAS_HEIGHT)))
    }

    fn first_frame(&self) -> Option<WebPIterator> {
        // SAFETY: zero is valid for each field, the enums included.
        let mut frame: WebPIterator = unsafe { mem::zeroed() };
        // SAFETY: the demuxer is alive, and `frame` can be written.
        (unsafe { WebPDemuxGetFrame(self.0, 1, &mut frame) } != 0).then_some(frame)
    }

    fn exif(&self) -> Option<&'a [u8]> {
        // SAFETY: the struct holds only integers and raw pointers.
        let mut found: WebPChunkIterator = unsafe { mem::zeroed() };
        // SAFETY: the demuxer is alive, the name has four bytes, and `found` can be written.
        let is_found = unsafe { WebPDemuxGetChunk(self.0, c"EXIF".as_ptr(), 1, &mut found) } != 0;
        // SAFETY: a chunk that was found is a part of the file.
        is_found.then(|| unsafe { slice::from_raw_parts(found.chunk.bytes, found.chunk.size) })
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the demuxer's only owner.
        unsafe { WebPDemuxDelete(self.0) }
    }
}
