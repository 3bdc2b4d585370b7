//! Linear interpolation in OpenCV's fixed-point arithmetic, so that it gives the same bytes as `cv2.resize`.
//!
//! A general resampler rounds between its two passes and so can be one grey level off, which changes what a recogniser
//! reads in one line of twenty. This code also skips the rows that it does not need, and vectorises its vertical pass.

use super::decode::Picture;
use crate::base::spec::Size;

/// The two source positions that a resized pixel lies between, with their weights out of 2048.
type Taps = [(usize, i16); 2];

fn taps(place: usize, own: usize, scaled: usize) -> Taps {
    let at = ((place as f64 + 0.5) * (1.0 / (scaled as f64 / own as f64)) - 0.5) as f32;
    let (before, share) = (at.floor(), at - at.floor());
    let tap = |place: f32, share: f32| ((place as usize).min(own - 1), (share * 2048.0).round_ties_even() as i16);
    [tap(before, 1.0 - share), tap(before + 1.0, share)]
}

/// Resizes `picture` to `scaled`, and appends to `out` only the crop that has this corner and `size`.
pub fn resize(picture: &Picture, scaled: Size, (left, top): (usize, usize), size: Size, out: &mut Vec<u8>) {
    let own = picture.size;
    let pixels = picture.pixels.as_chunks::<3>().0;
    let columns: Vec<Taps> = (left..left + size.width).map(|x| taps(x, own.width, scaled.width)).collect();
    let across = |y: usize, line: &mut [[i16; 3]]| {
        let row = &pixels[y * own.width..][..own.width];
        for (out, &[(a, a_weight), (b, b_weight)]) in line.iter_mut().zip(&columns) {
            let (a, b) = (row[a].map(i32::from), row[b].map(i32::from));
            *out = [0, 1, 2]
                .map(|channel| ((a[channel] * i32::from(a_weight) + b[channel] * i32::from(b_weight)) >> 4) as i16);
        }
    };
    // These cache the last even and the last odd source row, already resized horizontally.
    let mut lines = [(); 2].map(|()| (usize::MAX, vec![[0; 3]; size.width]));
    for y in top..top + size.height {
        let [(upper, upper_weight), (lower, lower_weight)] = taps(y, own.height, scaled.height);
        for y in [upper, lower] {
            if std::mem::replace(&mut lines[y % 2].0, y) != y {
                across(y, &mut lines[y % 2].1);
            }
        }
        let weighed = |value: i16, weight: i16| ((i32::from(value) * i32::from(weight)) >> 16) as i16;
        let pairs = lines[upper % 2].1.as_flattened().iter().zip(lines[lower % 2].1.as_flattened());
        out.extend(pairs.map(|(&a, &b)| ((weighed(a, upper_weight) + weighed(b, lower_weight) + 2) >> 2) as u8));
    }
}
