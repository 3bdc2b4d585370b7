//! Cuts a line of text out of a picture, and straightens it.

use super::{
    decode::Picture,
    geometry::{self, Quad},
};
use crate::base::spec::Size;

/// A box at least this many times as tall as it is wide holds text that runs downwards.
const TALL: f64 = 1.5;

#[derive(Clone, Copy)]
pub struct Line {
    pub corners: Quad,
    pub is_upside_down: bool,
}

impl Line {
    /// Returns the size of the line's box, and whether the box is tall and must be turned on its side.
    fn measure(&self) -> (Size, bool) {
        let (width, height) = geometry::sides(&self.corners);
        let size = Size { width: (width as usize).max(1), height: (height as usize).max(1) };
        (size, size.height as f64 >= TALL * size.width as f64)
    }

    /// Returns the line's width once it is horizontal and scaled to `height`.
    pub fn width_at(&self, height: usize) -> f64 {
        let (size, is_tall) = self.measure();
        let (along, across) = if is_tall { (size.height, size.width) } else { (size.width, size.height) };
        height as f64 * (along as f64 / across as f64)
    }

    /// Cuts the line out at the picture's own scale, horizontal and the right way up.
    pub fn cut(&self, picture: &Picture) -> Picture {
        let (size, is_tall) = self.measure();
        let mut pixels = warp(picture, &self.corners, size);
        let Size { width, height } = size;
        if is_tall {
            let columns = (0..width).rev().flat_map(|x| (0..height).map(move |y| y * width + x));
            pixels = columns.map(|index| pixels[index]).collect();
        }
        if self.is_upside_down {
            pixels.reverse();
        }
        let size = if is_tall { Size { width: height, height: width } } else { size };
        Picture { size, pixels: pixels.into_flattened().into() }
    }
}

/// Returns the pixels of `quad`, mapped to a rectangle of `size` by a perspective transform.
fn warp(picture: &Picture, quad: &Quad, size: Size) -> Vec<[u8; 3]> {
    let [[x0, y0], [x1, y1], [x2, y2], [x3, y3]] = *quad;
    // This is the homography from the unit square, in closed form. For a parallelogram, both slopes are 0.
    let (skew_x, skew_y) = (x0 - x1 + x2 - x3, y0 - y1 + y2 - y3);
    let area = (x1 - x2) * (y3 - y2) - (x3 - x2) * (y1 - y2);
    let slope = |cross: f64| if area == 0.0 { 0.0 } else { cross / area };
    let g = slope(skew_x * (y3 - y2) - (x3 - x2) * skew_y);
    let h = slope((x1 - x2) * skew_y - skew_x * (y1 - y2));
    let mut pixels = Vec::with_capacity(size.area());
    for row in 0..size.height {
        let v = row as f64 / size.height as f64;
        pixels.extend((0..size.width).map(|column| {
            let u = column as f64 / size.width as f64;
            let depth = 1.0 / (g * u + h * v + 1.0);
            let x = ((x1 - x0 + g * x1) * u + (x3 - x0 + h * x3) * v + x0) * depth;
            let y = ((y1 - y0 + g * y1) * u + (y3 - y0 + h * y3) * v + y0) * depth;
            sample(picture, x, y)
        }));
    }
    pixels
}

/// Returns the weights of cubic convolution, with OpenCV's sharpness of -0.75, at `share` of the way to the next pixel.
fn weights(share: f32) -> [f32; 4] {
    let near = |t: f32| (1.25 * t - 2.25) * t * t + 1.0;
    let far = |t: f32| ((-0.75 * t + 3.75) * t - 6.0) * t + 3.0;
    [far(share + 1.0), near(share), near(1.0 - share), far(2.0 - share)]
}

/// Interpolates the colour at a point. Past the picture's edge, its last pixel repeats.
fn sample(picture: &Picture, x: f64, y: f64) -> [u8; 3] {
    /// A point this near to a pixel takes its colour without interpolation, as every point of an upright box does.
    const NEAR: f64 = 1e-6;
    let Size { width, height } = picture.size;
    let pixels = picture.pixels.as_chunks::<3>().0;
    let split = |value: f64, side: usize| {
        let whole = ((value + NEAR) as i32).clamp(0, side as i32 - 1);
        (whole as usize, value - f64::from(whole))
    };
    let (x, x_share) = split(x, width);
    let (y, y_share) = split(y, height);
    if x_share < NEAR && y_share < NEAR {
        return pixels[y * width + x];
    }
    let around = |at: usize, side: usize| [at.saturating_sub(1), at, (at + 1).min(side - 1), (at + 2).min(side - 1)];
    let columns = around(x, width);
    let x_weights = weights(x_share as f32);
    let mut sum = [0.5_f32; 3];
    for (y, y_weight) in around(y, height).into_iter().zip(weights(y_share as f32)) {
        for (x, x_weight) in columns.into_iter().zip(x_weights) {
            let pixel = pixels[y * width + x];
            let weight = x_weight * y_weight;
            sum = [0, 1, 2].map(|channel| sum[channel] + f32::from(pixel[channel]) * weight);
        }
    }
    sum.map(|value| value as u8)
}
