//! Decodes JPEG with libjpeg-turbo, as Pillow and OpenCV do. A file is refused if the library would make up pixels.
//!
//! The library reports an error through a callback that must not return. Ours unwinds through its C frames, which are
//! compiled for that and declared `C-unwind`, up to [`catching`].

use std::{
    ffi::{CStr, c_int},
    marker::PhantomData,
    mem,
    panic::{self, AssertUnwindSafe},
    ptr, slice,
};

use image::{DynamicImage, metadata::Orientation};
use mozjpeg_sys::{self as sys, J_COLOR_SPACE, jpeg_common_struct, jpeg_decompress_struct};

use super::{EXIF_PREFIX, Failure, Header, image_of, orientation, rgb_of_inverted_cmyk, size};
use crate::base::spec::Size;

const EXIF_MARKER: c_int = 0xe1;
/// Each scan costs a pass over the whole image, however few bytes it has. Encoders write about ten.
const MOST_SCANS: c_int = 100;
/// The library's `JMSG_LENGTH_MAX`.
const LONGEST_MESSAGE: usize = 200;
/// Warnings that leave every pixel as it was encoded. After `JWRN_JPEG_EOF` the library supplies the end marker, and
/// warns again if it needed data.
const HARMLESS: [sys::J_MESSAGE_CODE; 5] = [
    sys::JWRN_JPEG_EOF,
    sys::JWRN_EXTRANEOUS_DATA,
    sys::JWRN_JFIF_MAJOR,
    sys::JWRN_ADOBE_XFORM,
    sys::JWRN_NOT_SEQUENTIAL,
];
const UNSUPPORTED: [sys::J_MESSAGE_CODE; 5] = [
    sys::JERR_ARITH_NOTIMPL,
    sys::JERR_BAD_PRECISION,
    sys::JERR_CONVERSION_NOTIMPL,
    sys::JERR_IMAGE_TOO_BIG,
    sys::JERR_SOF_UNSUPPORTED,
];

pub fn header(file: &[u8]) -> Result<Header, Failure> {
    catching(|| {
        let decoder = Decoder::open(file);
        // A file of several scans is held whole, as coefficients of two bytes.
        let working_bytes = if decoder.has_several_scans() { 2 * decoder.components().len() } else { 0 };
        Ok(Header { size: decoder.size(), working_bytes, orientation: decoder.orientation() })
    })
}

pub fn pixels(file: &[u8]) -> Result<DynamicImage, Failure> {
    catching(|| {
        let decoder = Decoder::open(file);
        image_of(decoder.size(), decoder.rgb()?)
    })
}

/// Decodes a TIFF's strip or tile, which may be no larger than `largest`, in the colour space that the TIFF states.
pub fn part_of_tiff(file: &[u8], space: J_COLOR_SPACE, largest: Size) -> Result<(Size, Vec<u8>), Failure> {
    catching(|| {
        let mut decoder = Decoder::open(file);
        let size = decoder.size();
        if size.width > largest.width || size.height > largest.height {
            return Err(Failure::damaged("a strip or tile is larger than its tags say"));
        }
        decoder.state.jpeg_color_space = space;
        Ok((size, decoder.rgb()?))
    })
}

/// Turns the library's errors into results. Every use of a [`Decoder`] must be inside it.
fn catching<T>(work: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| match payload.downcast::<Failure>() {
        Ok(failure) => Err(*failure),
        Err(other) => panic::resume_unwind(other),
    })
}

/// The library keeps pointers to these callbacks, so they must not move.
struct Callbacks {
    errors: sys::jpeg_error_mgr,
    progress: sys::jpeg_progress_mgr,
}

/// A decompressor that has read a file's header.
struct Decoder<'a> {
    state: Box<jpeg_decompress_struct>,
    /// The pointer comes from a `Box`, and is freed after `state` is destroyed.
    callbacks: *mut Callbacks,
    file: PhantomData<&'a [u8]>,
}

impl<'a> Decoder<'a> {
    fn open(file: &'a [u8]) -> Self {
        // SAFETY: both structs hold only numbers, raw pointers, optional functions, and enums that have a zero.
        let mut decoder = unsafe {
            Self {
                state: Box::new(mem::zeroed()),
                callbacks: Box::into_raw(Box::new(mem::zeroed())),
                file: PhantomData,
            }
        };
        let callbacks = decoder.callbacks;
        let state = &mut *decoder.state;
        // SAFETY: the calls are in the library's documented order, and `callbacks` and `file` outlive `state`.
        unsafe {
            let errors = sys::jpeg_std_error(&mut (*callbacks).errors);
            errors.error_exit = Some(fail);
            errors.emit_message = Some(fail_on_damage);
            (*callbacks).progress.progress_monitor = Some(limit_scans);
            state.common.err = &raw mut (*callbacks).errors;
            sys::jpeg_create_decompress(state);
            state.common.progress = &raw mut (*callbacks).progress;
            sys::jpeg_mem_src(state, file.as_ptr(), file.len() as _);
            sys::jpeg_save_markers(state, EXIF_MARKER, u16::MAX.into());
            sys::jpeg_read_header(state, true.into());
        }
        decoder
    }

    fn size(&self) -> Size {
        size((self.state.image_width, self.state.image_height))
    }

    fn has_several_scans(&self) -> bool {
        // SAFETY: the header has been read.
        unsafe { sys::jpeg_has_multiple_scans(&self.state) != 0 }
    }

    fn components(&self) -> &[sys::jpeg_component_info] {
        // SAFETY: reading the header made this array, which lasts until the decompressor is finished or destroyed.
        unsafe { slice::from_raw_parts(self.state.comp_info, self.state.num_components as usize) }
    }

    fn orientation(&self) -> Option<Orientation> {
        // SAFETY: the saved markers are a list that ends in null, and last as long as the decompressor.
        let follow = |marker: *mut sys::jpeg_marker_struct| unsafe { marker.as_ref() };
        let markers = std::iter::successors(follow(self.state.marker_list), |marker| follow(marker.next));
        // SAFETY: a saved marker has `data_length` bytes.
        let mut contents = markers.map(|marker| unsafe { slice::from_raw_parts(marker.data, marker.data_length as _) });
        contents.find(|content| content.starts_with(EXIF_PREFIX)).and_then(orientation)
    }

    /// Returns whether the scans had every bit of every component. The library itself accepts a file that ends
    /// after any scan.
    fn has_all_scans(&self) -> bool {
        let lacking_bits = self.state.coef_bits.cast::<[c_int; sys::DCTSIZE2]>();
        let components = self.components();
        // SAFETY: only a progressive file has this array, with an entry for each coefficient of each component.
        let lacking_bits =
            (!lacking_bits.is_null()).then(|| unsafe { slice::from_raw_parts(lacking_bits, components.len()) });
        // A component gets its table at its first scan.
        components.iter().all(|component| !component.quant_table.is_null())
            && lacking_bits.unwrap_or_default().as_flattened().iter().all(|&bits| bits == 0)
    }

    fn rgb(mut self) -> Result<Vec<u8>, Failure> {
        let is_cmyk = matches!(self.state.jpeg_color_space, J_COLOR_SPACE::JCS_CMYK | J_COLOR_SPACE::JCS_YCCK);
        self.state.out_color_space = if is_cmyk { J_COLOR_SPACE::JCS_CMYK } else { J_COLOR_SPACE::JCS_EXT_RGB };
        // SAFETY: the header has been read. This reads all the scans of a file that has several.
        unsafe { sys::jpeg_start_decompress(&mut self.state) };
        if !self.has_all_scans() {
            return Err(Failure::damaged("its last passes are missing"));
        }
        let size = self.size();
        let mut rgb = vec![0; size.area() * 3];
        let mut cmyk = vec![[0; 4]; if is_cmyk { size.width } else { 0 }];
        for row in rgb.chunks_exact_mut(size.width * 3) {
            let mut target = if is_cmyk { cmyk.as_mut_ptr().cast() } else { row.as_mut_ptr() };
            // SAFETY: no scaling is set, so the target holds one row in the output's colour space. A source in memory
            // never suspends, so the row is written or the call fails.
            unsafe { sys::jpeg_read_scanlines(&mut self.state, &mut target, 1) };
            for (pixel, &inks) in row.as_chunks_mut().0.iter_mut().zip(&cmyk) {
                *pixel = rgb_of_inverted_cmyk(inks);
            }
        }
        Ok(rgb)
    }
}

impl Drop for Decoder<'_> {
    fn drop(&mut self) {
        // SAFETY: a decompressor may be destroyed in any state, zeroed too, and nothing uses the callbacks after that.
        unsafe {
            sys::jpeg_destroy_decompress(&mut self.state);
            drop(Box::from_raw(self.callbacks));
        }
    }
}

/// Unwinds without calling the panic hook, since a damaged file is no bug.
fn unwind_with(failure: Failure) -> ! {
    panic::resume_unwind(Box::new(failure))
}

fn last_code(state: &jpeg_common_struct) -> sys::J_MESSAGE_CODE {
    // SAFETY: `Decoder::open` sets `err` before any call that could report.
    unsafe { (*state.err).msg_code as _ }
}

extern "C-unwind" fn fail(state: &mut jpeg_common_struct) {
    type FormatMessage = Option<unsafe extern "C-unwind" fn(*mut jpeg_common_struct, *mut u8)>;
    let mut message = [0; LONGEST_MESSAGE];
    // SAFETY: `err` is set. The bindings declare the buffer as shared and too short, so the function is given its C
    // signature, which has the same ABI.
    unsafe {
        if let Some(format) = mem::transmute::<Option<_>, FormatMessage>((*state.err).format_message) {
            format(state, message.as_mut_ptr());
        }
    }
    let cause = CStr::from_bytes_until_nul(&message).unwrap_or_default().to_string_lossy().into_owned();
    unwind_with(if UNSUPPORTED.contains(&last_code(state)) {
        Failure::Unsupported(cause)
    } else {
        Failure::Damaged(cause)
    })
}

/// Fails on any warning that is not harmless. A `level` below 0 is a warning, and the others are traces.
extern "C-unwind" fn fail_on_damage(state: &mut jpeg_common_struct, level: c_int) {
    if level < 0 && !HARMLESS.contains(&last_code(state)) {
        fail(state);
    }
}

extern "C-unwind" fn limit_scans(state: &mut jpeg_common_struct) {
    // SAFETY: only decompressors get this callback, and the common fields are the start of theirs.
    let scan = unsafe { (*ptr::from_mut(state).cast::<jpeg_decompress_struct>()).input_scan_number };
    if scan > MOST_SCANS {
        unwind_with(Failure::Unsupported(format!("it has over {MOST_SCANS} passes")));
    }
}
