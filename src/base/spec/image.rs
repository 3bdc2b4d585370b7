//! The built-in image ops.

use std::path::PathBuf;

use crate::base::tensor::Name;

#[derive(Clone, Debug, PartialEq)]
pub enum ImageOpSpec {
    Input(ImageInputSpec),
    Classify(ClassifySpec),
    Detect(DetectSpec),
    Direction(DirectionSpec),
    Recognise(RecogniseSpec),
    /// Paddle's GeneralDetectionOp, with the height of its crops unless the next model says it.
    PaddleDetect(DetectSpec, Option<usize>),
    /// Paddle's GeneralRecOp.
    PaddleRecognise,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    /// No image is resized to a longer side.
    pub const LONGEST_SIDE: usize = 1 << 15;

    pub fn area(self) -> usize {
        self.width.saturating_mul(self.height)
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

/// From an encoded image to a model's input.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageInputSpec {
    /// Of the image, and of the tensor that is made of it.
    pub max_pixels: usize,
    /// The grey that shows through transparent pixels; `None` drops the alpha channel.
    pub backdrop: Option<u8>,
    pub fit: Fit,
    pub colours: Colours,
    /// `None` leaves it to the model.
    pub channels_last: Option<bool>,
    /// The model's input to make, where it has several that could be meant.
    pub output: Option<Name>,
    /// The parameters that were given, of those that a model of a fixed size overrules.
    pub limits: Vec<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fit {
    pub resize: Resize,
    /// The tensor's size. The resized image is centred on it, and so cropped or padded.
    pub canvas: Option<Size>,
    /// The grey of padding.
    pub pad: u8,
    pub filter: Filter,
    /// Whether shrinking averages all pixels, as Pillow does, or only the nearest.
    pub antialias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resize {
    /// `None` for the canvas's size.
    Exact(Option<Size>),
    ShortSide(usize),
    /// Grows the short side to `least` and shrinks the long one to `most`, which wins; then rounds both.
    Limit {
        least: usize,
        most: usize,
        /// How far a long image may pass `most`, to keep a short side of half of that.
        longest: usize,
        multiple: usize,
    },
    /// The largest size that fits the canvas.
    Letterbox,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Nearest,
    Linear,
    Cubic,
    Lanczos,
}

/// An element is `(pixel * scale - mean) / std`. Both lists are in the tensor's order of channels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Colours {
    pub is_bgr: bool,
    /// `None` is 1/255 for a float tensor, and 1 for bytes.
    pub scale: Option<f64>,
    pub mean: [f64; 3],
    pub std: [f64; 3],
}

impl Colours {
    /// What PP-OCR's recognisers and direction classifier were trained on.
    pub const OF_LINES: Self = Self { is_bgr: true, scale: None, mean: [0.5; 3], std: [0.5; 3] };
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClassifySpec {
    /// The model's output to take, where it has several.
    pub input: Option<Name>,
    pub top_k: usize,
    /// `None` applies it if the model's graph gives logits.
    pub softmax: Option<bool>,
    pub labels: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DetectSpec {
    pub image: ImageInputSpec,
    pub regions: RegionSpec,
}

/// How a DB detector's map of probabilities becomes boxes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RegionSpec {
    pub threshold: f64,
    pub box_threshold: f64,
    pub unclip_ratio: f64,
    pub dilate: bool,
    pub max_boxes: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DirectionSpec {
    /// `None` leaves it to the model.
    pub size: Option<Size>,
    pub colours: Colours,
    pub threshold: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RecogniseSpec {
    /// `None` for the one that comes with the model.
    pub dictionary: Option<PathBuf>,
    /// `None` leaves it to the model.
    pub height: Option<usize>,
    pub min_width: usize,
    pub max_width: usize,
    pub width_step: usize,
    /// How many lines of a page, in order of width, are padded to the widest among them.
    pub group_size: usize,
    /// The parameters that were given, of the four above.
    pub limits: Vec<&'static str>,
    pub colours: Colours,
    pub min_score: f64,
}
