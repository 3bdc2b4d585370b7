//! Converts pixels to a model's elements in one pass: order of channels, scale, mean, std, type and layout.

use std::sync::Arc;

use super::{decode::Picture, fit::Placement};
use crate::base::{
    spec::{Colours, Size},
    tensor::{Buffer, DType, Data, Tensor},
};

/// The form in which a model takes images, apart from their size.
pub struct Form {
    pub dtype: DType,
    /// There are 3 channels, or 1 for grey.
    pub channels: usize,
    pub channels_last: bool,
    is_bgr: bool,
    /// Each of the tensor's channels has a table from the 256 pixel values to their elements.
    tables: [Vec<u8>; 3],
}

impl Form {
    pub const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::U8];

    /// Makes the tables. `dtype` must be one of [`TYPES`](Self::TYPES).
    pub fn new(colours: &Colours, dtype: DType, channels: usize, channels_last: bool) -> Self {
        let scale = colours.scale.unwrap_or(if dtype.is_float() { 1.0 / 255.0 } else { 1.0 });
        let tables = [0, 1, 2].map(|channel| {
            let element = |value: u8| (f64::from(value) * scale - colours.mean[channel]) / colours.std[channel];
            (0..=255).flat_map(|value| dtype.encode(element(value))).collect()
        });
        Self { dtype, channels, channels_last, is_bgr: colours.is_bgr, tables }
    }

    /// Puts the parts of a shape, or of a signature's dimensions, in the order of this layout.
    pub fn arrange<T>(&self, rows: T, channels: T, height: T, width: T) -> [T; 4] {
        if self.channels_last { [rows, height, width, channels] } else { [rows, channels, height, width] }
    }

    pub fn bytes(&self, size: Size) -> usize {
        size.area() * self.channels * self.dtype.size()
    }
}

/// A tensor that is being filled with images of one size, one to a row.
pub struct ImageBatch {
    form: Arc<Form>,
    canvas: Size,
    rows: usize,
    bytes: Buffer,
}

impl ImageBatch {
    /// Makes a batch in which every element is 0.
    pub fn new(form: &Arc<Form>, rows: usize, canvas: Size) -> Self {
        let mut bytes = Buffer::with_capacity(rows * form.bytes(canvas));
        bytes.resize(rows * form.bytes(canvas), 0);
        Self { form: form.clone(), canvas, rows, bytes }
    }

    /// Writes the `picture` that `placement` rendered into a row, with the grey `pad` around it if there is one.
    pub fn paint(&mut self, row: usize, picture: &Picture, placement: &Placement, pad: Option<u8>) {
        let form = &*self.form;
        let canvas = self.canvas;
        let out = &mut self.bytes[row * form.bytes(canvas)..][..form.bytes(canvas)];
        let paint_line = match form.dtype.size() {
            1 => paint_line::<1>,
            2 => paint_line::<2>,
            _ => paint_line::<4>,
        };
        if let Some(pad) = pad.filter(|_| picture.size != canvas) {
            let line = vec![[pad; 3]; canvas.width];
            (0..canvas.height).for_each(|y| paint_line(form, &line, out, y * canvas.width));
        }
        let (left, top) = (placement.left.max(0) as usize, placement.top.max(0) as usize);
        for (y, line) in (top..).zip(picture.pixels.as_chunks().0.chunks(picture.size.width)) {
            paint_line(form, line, out, y * canvas.width + left);
        }
    }

    pub fn finish(self) -> Tensor {
        let shape = self.form.arrange(self.rows, self.form.channels, self.canvas.height, self.canvas.width).into();
        Tensor::new(self.form.dtype, shape, Data::Dense(self.bytes.freeze())).expect("the bytes were sized for it")
    }
}

/// Writes `line` into one image's elements of `N` bytes, from its pixel number `start` on.
fn paint_line<const N: usize>(form: &Form, line: &[[u8; 3]], image: &mut [u8], start: usize) {
    let tables: [&[[u8; N]; 256]; 3] =
        form.tables.each_ref().map(|table| table.as_chunks().0.try_into().expect("one element for each value"));
    let image = image.as_chunks_mut::<N>().0;
    let [first, second, third] = tables;
    let elements = |&[red, green, blue]: &[u8; 3]| {
        let (red, blue) = if form.is_bgr { (blue, red) } else { (red, blue) };
        [first[usize::from(red)], second[usize::from(green)], third[usize::from(blue)]]
    };
    if form.channels == 1 {
        for (out, &[red, green, blue]) in image[start..].iter_mut().zip(line) {
            // This is ITU-R 601 luma, with weights of 16 bits.
            let luma = 19595 * usize::from(red) + 38470 * usize::from(green) + 7471 * usize::from(blue);
            *out = first[(luma + (1 << 15)) >> 16];
        }
    } else if form.channels_last {
        image.as_chunks_mut().0[start..].iter_mut().zip(line).for_each(|(out, pixel)| *out = elements(pixel));
    } else {
        let area = image.len() / 3;
        let (first, rest) = image.split_at_mut(area);
        let (second, third) = rest.split_at_mut(area);
        let planes = first[start..].iter_mut().zip(&mut second[start..]).zip(&mut third[start..]);
        planes.zip(line).for_each(|(((first, second), third), pixel)| [*first, *second, *third] = elements(pixel));
    }
}
