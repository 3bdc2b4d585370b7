//! Convex shapes in the plane of an image, where y grows downwards.

use std::f64::consts::{FRAC_PI_2, PI};

pub type Point = [f64; 2];
/// Four corners, in the order top left, top right, bottom right, bottom left.
pub type Quad = [Point; 4];

pub fn distance(a: Point, b: Point) -> f64 {
    (a[0] - b[0]).hypot(a[1] - b[1])
}

/// Returns the width and the height, each as the longer of two opposite sides.
pub fn sides(&[a, b, c, d]: &Quad) -> (f64, f64) {
    (distance(a, b).max(distance(d, c)), distance(a, d).max(distance(b, c)))
}

/// Puts four corners in a [`Quad`]'s order.
pub fn ordered(mut corners: [Point; 4]) -> Quad {
    corners.sort_by(|a, b| a[0].total_cmp(&b[0]));
    let upper_first = |a: Point, b: Point| if a[1] <= b[1] { (a, b) } else { (b, a) };
    let (top_left, bottom_left) = upper_first(corners[0], corners[1]);
    let (top_right, bottom_right) = upper_first(corners[2], corners[3]);
    [top_left, top_right, bottom_right, bottom_left]
}

/// Returns the convex hull, by Andrew's monotone chain.
fn hull(mut points: Vec<Point>) -> Vec<Point> {
    points.sort_unstable_by(|a, b| a[0].total_cmp(&b[0]).then(a[1].total_cmp(&b[1])));
    points.dedup();
    let chain = |points: &mut dyn Iterator<Item = &Point>| {
        let mut chain: Vec<Point> = Vec::new();
        for &c in points {
            while matches!(chain[..], [.., a, b] if (b[0] - a[0]) * (c[1] - a[1]) <= (b[1] - a[1]) * (c[0] - a[0])) {
                chain.pop();
            }
            chain.push(c);
        }
        chain.pop();
        chain
    };
    [chain(&mut points.iter()), chain(&mut points.iter().rev())].concat()
}

/// Returns the rectangle of least area around `points`, or `None` for a single point.
/// Such a rectangle always has a side along an edge of their hull.
pub fn tightest_rectangle(points: Vec<Point>) -> Option<Quad> {
    let hull = hull(points);
    let along = |(a, b): (&Point, &Point)| {
        let [cos, sin] = [0, 1].map(|axis| (b[axis] - a[axis]) / distance(*a, *b));
        let extent = |x_share: f64, y_share: f64| {
            let all = hull.iter().map(|point| point[0] * x_share + point[1] * y_share);
            all.fold((f64::MAX, f64::MIN), |(least, most), value| (least.min(value), most.max(value)))
        };
        let (u0, u1) = extent(cos, sin);
        let (v0, v1) = extent(-sin, cos);
        let corners = [(u0, v0), (u1, v0), (u1, v1), (u0, v1)].map(|(u, v)| [u * cos - v * sin, u * sin + v * cos]);
        ((u1 - u0) * (v1 - v0), corners)
    };
    let candidates = hull.iter().zip(hull.iter().cycle().skip(1)).map(along);
    candidates.min_by(|a, b| a.0.total_cmp(&b.0)).map(|best| ordered(best.1))
}

/// Returns the pixel that a point lies in, forgiving a rounding error just below a whole number.
pub fn pixel(point: Point) -> Point {
    point.map(|value| (value + 1e-4).trunc())
}

/// Returns pixels along the outline that lies `margin` outside `quad` and has round corners.
pub fn outline_around(quad: &Quad, margin: f64) -> Vec<Point> {
    /// How far a corner's chords may fall inside its arc.
    const SAG: f64 = 0.25;
    let step = 2.0 * (1.0 - SAG / margin.max(1.0)).acos();
    let outwards = |a: Point, b: Point| (b[1] - a[1]).atan2(b[0] - a[0]) - FRAC_PI_2;
    let mut outline = Vec::new();
    for (index, &corner) in quad.iter().enumerate() {
        let (from, to) = (outwards(quad[(index + 3) % 4], corner), outwards(corner, quad[(index + 1) % 4]));
        let steps = ((to - from).rem_euclid(2.0 * PI) / step).round().max(1.0) as usize;
        let angles = (0..steps).map(|count| from + count as f64 * step).chain([to]);
        outline.extend(
            angles.map(|angle| [corner[0] + margin * angle.cos(), corner[1] + margin * angle.sin()].map(f64::round)),
        );
    }
    outline
}

/// Returns the first and last column that `quad` touches in the row of pixels `y`.
pub fn columns_in_row(quad: &Quad, y: f64) -> Option<(f64, f64)> {
    let ends = (0..4).flat_map(|index| {
        let a = quad[index];
        let b = quad[(index + 1) % 4];
        let (top, bottom) = (a[1].min(b[1]).max(y - 0.5), a[1].max(b[1]).min(y + 0.5));
        let x_at = |y: f64| a[0] + (b[0] - a[0]) * (y - a[1]) / (b[1] - a[1]);
        (top <= bottom).then(|| if a[1] == b[1] { [a[0], b[0]] } else { [x_at(top), x_at(bottom)] })
    });
    ends.flatten().map(|x| (x.round(), x.round())).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// Returns the indices of `quads` row by row from the top, and each row from the left, allowing for a slanted page.
pub fn reading_order(quads: &[Quad]) -> Vec<usize> {
    let lines = quads.iter().filter(|quad| sides(quad).0 >= 2.0 * sides(quad).1);
    let mut slants: Vec<f64> = lines.map(|[a, b, ..]| (b[1] - a[1]).atan2(b[0] - a[0])).collect();
    slants.sort_by(f64::total_cmp);
    let (sin, cos) = slants.get(slants.len() / 2).unwrap_or(&0.0).sin_cos();
    let place = |(index, quad): (usize, &Quad)| {
        let [x, y] = [0, 1].map(|axis| quad.iter().map(|corner| corner[axis]).sum::<f64>() / 4.0);
        (index, x * cos + y * sin, y * cos - x * sin, sides(quad).1)
    };
    let mut places: Vec<_> = quads.iter().enumerate().map(place).collect();
    places.sort_by(|a, b| a.2.total_cmp(&b.2));
    let mut rest = &mut places[..];
    while let Some(&(_, _, top, height)) = rest.first() {
        let length = rest.iter().take_while(|next| next.2 - top <= next.3.min(height) / 2.0).count().max(1);
        rest.split_off_mut(..length).into_iter().for_each(|row| row.sort_by(|a, b| a.1.total_cmp(&b.1)));
    }
    places.into_iter().map(|place| place.0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turned([x, y]: Point, angle: f64) -> Point {
        [500.0 + x * angle.cos() - y * angle.sin(), 500.0 + x * angle.sin() + y * angle.cos()]
    }

    fn line(left: f64, top: f64, width: f64, angle: f64) -> Quad {
        [[left, top], [left + width, top], [left + width, top + 20.0], [left, top + 20.0]].map(|at| turned(at, angle))
    }

    #[test]
    fn a_rectangle_is_found_again_among_points_inside_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let angle = random.f64() * 1.4 - 0.7;
            let width = 40.0 + random.f64() * 300.0;
            let inside = (0..50).map(|_| turned([random.f64() * width, random.f64() * 20.0], angle));
            let quad = line(0.0, 0.0, width, angle);
            let found = tightest_rectangle(inside.chain(quad).collect()).unwrap();
            assert!(found.iter().zip(quad).all(|(a, b)| distance(*a, b) < 1e-6), "{found:?} is not {quad:?}");
        }
    }

    #[test]
    fn a_slanted_table_is_read_row_by_row() {
        for angle in [0.0, 0.2, -0.2] {
            let cells = (0..12).map(|cell| line(f64::from(cell % 3) * 200.0, f64::from(cell / 3) * 24.0, 150.0, angle));
            assert_eq!(reading_order(&cells.rev().collect::<Vec<_>>()), (0..12).rev().collect::<Vec<_>>());
        }
    }
}
