//! Draws a result on its picture: boxes with their texts, and labels with their scores.

use std::{path::Path, sync::Once};

use bytes::Bytes;
use image::{RgbImage, codecs::png::PngEncoder};
use serde::Deserialize;
use serde_json::Value;

use super::{
    canvas::{Canvas, Colour, Line, Point, Rect},
    fonts::Fonts,
};
use crate::{
    base::error::{Result, bail, error, list},
    codec::vision::decode::{Encoded, Picture},
};

/// The colours of boxes. Each is dark enough to carry white text.
const PALETTE: [Colour; 6] = [[0, 114, 222], [219, 39, 99], [0, 140, 90], [214, 88, 0], [124, 77, 230], [0, 134, 160]];
const WHITE: Colour = [255; 3];
const PANEL_COLOUR: Colour = [17, 22, 33];
const MOST_PIXELS: usize = 1 << 28;
const LONGEST_TEXT: usize = 120;
const MOST_LABELS: usize = 10;
/// The height of a caption's background, the depth of its baseline, and the space at each end of its text, in ems.
const CAPTION_HEIGHT: f32 = 1.4;
const BASELINE: f32 = 1.05;
const PADDING: f32 = 0.35;

pub struct Painter {
    fonts: Fonts,
    /// A guard that lets the warning about fonts be given only once.
    warned: Once,
}

type Warn<'a> = &'a dyn Fn(&str);

impl Painter {
    /// Makes a painter for `service`, as the `/predict` route describes it. Fails if no output can be drawn.
    pub fn new(service: &Value, font: Option<&Path>) -> Result<Self> {
        let names = || service["fetches"].as_array().into_iter().flatten().filter_map(|fetch| fetch["name"].as_str());
        if !names().any(|name| matches!(parts(name).1, "boxes" | "labels" | "classes")) {
            let problem = "--draw needs the output boxes, labels or classes";
            bail!(Config, "{problem}, but the service gives {}; remove the flag", list(names()));
        }
        Ok(Self { fonts: font.map_or_else(|| Ok(Fonts::installed()), Fonts::named)?, warned: Once::new() })
    }

    /// Draws `result` on the picture in `file`, and returns it as a PNG file.
    pub fn draw(&self, file: Bytes, result: &str, warn: Warn) -> Result<Vec<u8>> {
        let result: Value = serde_json::from_str(result).map_err(|cause| error!(Malformed, "{cause}"))?;
        // If several nodes give boxes, the first whose boxes have texts is drawn.
        let all_boxes = || outputs(&result, "boxes");
        let count = |boxes: &Output| boxes.value.as_array().map_or(0, Vec::len);
        let has_texts = |boxes: &Output| beside(&result, boxes.node, "texts", count(boxes)).is_some();
        let boxes = all_boxes().find(has_texts).or_else(|| all_boxes().next());
        let labels =
            outputs(&result, "labels").chain(outputs(&result, "classes")).find(|labels| labels.value.is_array());
        if boxes.is_none() && labels.is_none() {
            bail!(InvalidInput, "the result has no boxes, labels or classes; fetch one of them");
        }
        let mut canvas = Canvas(upright(file)?);
        let [width, height] = canvas.size();
        let em = ((width * height).sqrt() / 45.0).max(12.0);
        if let Some(Output { node, value }) = boxes {
            let wrong = |_| error!(InvalidInput, "the output \"boxes\" is not finite numbers of the shape [N, 4, 2]");
            let boxes = Vec::<[Point; 4]>::deserialize(value).map_err(wrong)?;
            let captions = ["texts", "box_scores"].iter().find_map(|name| beside(&result, node, name, boxes.len()));
            self.boxes(&mut canvas, &boxes, captions.unwrap_or_default(), em, warn);
        }
        if let Some(labels) = labels {
            let scores = beside(&result, labels.node, "scores", labels.entries().len()).unwrap_or_default();
            self.labels(&mut canvas, labels.entries(), scores, em * 1.25, warn);
        }
        let mut png = Vec::new();
        canvas.0.write_with_encoder(PngEncoder::new(&mut png)).map_err(|cause| error!(Internal, "{cause}"))?;
        Ok(png)
    }

    fn boxes(&self, canvas: &mut Canvas, boxes: &[[Point; 4]], captions: &[Value], em: f32, warn: Warn) {
        let stroke = (em / 9.0).max(1.5);
        let size = canvas.size();
        let colours = || PALETTE.into_iter().cycle();
        boxes.iter().zip(colours()).for_each(|(corners, colour)| canvas.polygon(corners, stroke, colour, 0.08));
        let mut taken: Vec<Rect> = boxes.iter().map(|corners| Rect::around(corners).grown(stroke / 2.0)).collect();
        for (index, (caption, colour)) in captions.iter().take(boxes.len()).zip(colours()).enumerate() {
            // A small box gets a small caption.
            let own = taken[index];
            let em = ((own.bottom - own.top).min(own.right - own.left) * 0.6).min(em).max(em * 0.6).max(10.0);
            let Some(line) = self.line(&caption_text(caption), em, size[0] - 2.0 * PADDING * em, warn) else {
                continue;
            };
            let background =
                place(&boxes[index], index, [line.width + 2.0 * PADDING * em, CAPTION_HEIGHT * em], size, &taken);
            canvas.rounded_rect(background, em / 4.0, colour, 0.95);
            canvas.text(&line, [background.left + PADDING * em, background.top + BASELINE * em], WHITE);
            taken.push(background);
        }
    }

    /// Draws a panel with a row for each label, and behind each label a bar as long as its score.
    fn labels(&self, canvas: &mut Canvas, labels: &[Value], scores: &[Value], em: f32, warn: Warn) {
        let [width, height] = canvas.size();
        let margin = em / 2.0;
        let step = (CAPTION_HEIGHT + 0.15) * em;
        let fitting = (((height - 3.0 * margin) / step) as usize).clamp(1, MOST_LABELS);
        let row = |(index, label): (usize, &Value)| {
            let score = scores.get(index).and_then(|score| score.as_f64());
            let figure = score.and_then(|score| self.line(&format!("{score:.3}"), em, width, warn)).unwrap_or_default();
            let label = self.line(&caption_text(label), em, width - figure.width - 4.0 * em, warn)?;
            Some((label, figure, score.unwrap_or(0.0)))
        };
        let rows: Vec<(Line, Line, f64)> = labels.iter().take(fitting).enumerate().filter_map(row).collect();
        let Some(widest) = rows.iter().map(|row| row.0.width + row.1.width).reduce(f32::max) else { return };
        let inner = widest + (1.2 + 2.0 * PADDING) * em;
        let inset = 1.6 * margin;
        let content = Rect::at([inset, inset], [inner, step * (rows.len() - 1) as f32 + CAPTION_HEIGHT * em]);
        canvas.rounded_rect(content.grown(inset - margin), em / 2.0, PANEL_COLOUR, 0.8);
        for (index, (label, figure, score)) in rows.iter().enumerate() {
            let top = inset + step * index as f32;
            let bar = Rect::at([inset, top], [inner * score.clamp(0.0, 1.0) as f32, CAPTION_HEIGHT * em]);
            if bar.right - bar.left >= 1.0 {
                canvas.rounded_rect(bar, em / 4.0, PALETTE[0], 0.9);
            }
            canvas.text(label, [inset + PADDING * em, top + BASELINE * em], WHITE);
            canvas.text(figure, [content.right - PADDING * em - figure.width, top + BASELINE * em], WHITE);
        }
    }

    /// Lays out `text`, cut to about `room` pixels. Returns `None` if there is no text, or no font at all.
    fn line(&self, text: &str, em: f32, room: f32, warn: Warn) -> Option<Line> {
        let mut line = Line::default();
        for (index, character) in text.trim().chars().enumerate() {
            let is_cut = index == LONGEST_TEXT || (index > 0 && line.width + em > room);
            let character = if is_cut {
                '…'
            } else if character.is_control() {
                ' '
            } else {
                character
            };
            let font = self.fonts.find(character).or_else(|| {
                // Any font will do, since each has a placeholder glyph for the characters that it lacks.
                let any = self.fonts.find('0');
                let problem = match any {
                    Some(_) => format!("no font has {character:?}, so such characters are drawn as blanks or squares"),
                    None => "no font was found, so boxes are drawn alone and labels not at all".into(),
                };
                self.warned.call_once(|| warn(&format!("{problem}; install one, or name one with --font")));
                any
            });
            line.push(font?, character, em);
            if is_cut {
                break;
            }
        }
        (line.width > 0.0).then_some(line)
    }
}

fn upright(file: Bytes) -> Result<RgbImage> {
    let encoded = Encoded::read_header(file, usize::MAX)?;
    if encoded.size.area() > MOST_PIXELS {
        bail!(TooLarge, "it is {}, over {MOST_PIXELS} pixels; shrink it, or leave out --draw", encoded.size);
    }
    let Picture { size, pixels } = encoded.decode(Some(u8::MAX))?;
    Ok(RgbImage::from_raw(size.width as u32, size.height as u32, pixels.into()).expect("pixels fill their size"))
}

struct Output<'a> {
    /// The node that made the output. It is empty unless several nodes give an output of this name.
    node: &'a str,
    value: &'a Value,
}

impl<'a> Output<'a> {
    /// Returns the entries of the first row, or all entries if the output has one dimension.
    fn entries(&self) -> &'a [Value] {
        self.value[0].as_array().or(self.value.as_array()).map_or(&[], Vec::as_slice)
    }
}

/// Splits `NODE/NAME` into its two parts. A bare name has an empty node.
fn parts(key: &str) -> (&str, &str) {
    key.rsplit_once('/').unwrap_or(("", key))
}

fn outputs<'a>(result: &'a Value, name: &'a str) -> impl Iterator<Item = Output<'a>> {
    let all = result.as_object().into_iter().flatten();
    all.filter(move |(key, _)| parts(key).1 == name).map(|(key, value)| Output { node: parts(key).0, value })
}

/// Finds the output `name` of `count` entries that belongs with `node`. Returns `None` if several could.
fn beside<'a>(result: &'a Value, node: &str, name: &'a str, count: usize) -> Option<&'a [Value]> {
    let fits = |other: &Output| (node.is_empty() || ["", node].contains(&other.node)) && other.entries().len() == count;
    let mut fitting = outputs(result, name).filter(fits);
    fitting.next().filter(|_| fitting.next().is_none()).map(|only| only.entries())
}

fn caption_text(entry: &Value) -> String {
    match entry {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => format!("{:.2}", number.as_f64().unwrap_or_default()),
        other => other.to_string(),
    }
}

/// Chooses a caption's place beside its box and inside the picture, to hide as little of `taken` as it can.
/// Above the box wins a tie. `taken[index]` is the box's own bounding rectangle.
fn place(corners: &[Point; 4], index: usize, [width, height]: Point, picture: Point, taken: &[Rect]) -> Rect {
    let own = taken[index];
    let [[above, below], [above_end, below_end]] = [own.left, own.right - width].map(|x| {
        let part = part_between(corners, x, x + width).unwrap_or(own);
        [[x, part.top - height], [x, part.bottom]]
    });
    let middle = (own.top + own.bottom - height) / 2.0;
    let candidates = [above, below, [own.right, middle], [own.left - width, middle], above_end, below_end];
    let places = candidates.into_iter().map(|[x, y]| {
        let inside = [x.min(picture[0] - width).max(0.0), y.min(picture[1] - height).max(0.0)];
        let [unclamped, place] = [[x, y], inside].map(|corner| Rect::at(corner, [width, height]));
        // A caption beside a slanted box overlaps its bounding rectangle but hides nothing, so that is subtracted.
        (place, (taken.iter().map(|other| place.overlap(*other)).sum::<f32>() - unclamped.overlap(own)).round() as u64)
    });
    places.min_by_key(|place| place.1).expect("there are six").0
}

/// Returns the bounding rectangle of the part of a box that lies between two vertical lines.
fn part_between(corners: &[Point; 4], left: f32, right: f32) -> Option<Rect> {
    let edges = corners.iter().zip(corners.iter().cycle().skip(1));
    let crossings = edges.flat_map(|(&[ax, ay], &[bx, by])| {
        let crossed = [left, right].into_iter().filter(move |&x| (ax < x) != (bx < x));
        crossed.map(move |x| [x, ay + (by - ay) * (x - ax) / (bx - ax)])
    });
    let inner = corners.iter().copied().filter(|corner| (left..=right).contains(&corner[0]));
    let points: Vec<Point> = inner.chain(crossings).collect();
    (!points.is_empty()).then(|| Rect::around(&points))
}
