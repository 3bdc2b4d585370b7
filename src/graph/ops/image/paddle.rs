//! Implements Paddle's GeneralDetectionOp and GeneralRecOp, whose clients decode the recogniser's scores themselves.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{
    Neighbours,
    detect::Detector,
    info,
    input::InputFormat,
    recognise::{LINE_HEIGHT, paint_lines, side},
    tensor,
};
use crate::{
    base::{
        error::{Result, bail},
        spec::{Colours, DetectSpec, Size},
        tensor::{DType, Signature, Tensor, TensorInfo},
    },
    codec::vision::{
        self, ctc,
        lines::Line,
        normalise::{Form, ImageBatch},
    },
    graph::ops::{Op, Scope, infer::Infer, pool::Pool},
};

/// The most pixel columns in all of an image's lines. At PP-OCRv4's 3.3 KB a column, that makes a reply of 870 MB.
const MOST_COLUMNS: usize = 1 << 18;
/// The width and height of the narrowest line that PP-OCR's recognisers were trained on.
const LEAST_RATIO: (usize, usize) = (320, 48);

pub struct Detection {
    detector: Detector,
    form: Arc<Form>,
    width: Option<usize>,
    height: usize,
    signature: Signature,
}

impl Detection {
    pub fn new(
        spec: &DetectSpec,
        height: Option<usize>,
        Neighbours { own, after, pool, notices, .. }: Neighbours,
    ) -> Result<Self> {
        let detector = Detector::new(spec, own, pool, notices)?;
        let next = after.first().cloned().unwrap_or(TensorInfo::new("x", DType::F32, None));
        let InputFormat { form, width, height: fixed_height } = InputFormat::of(&next, &Colours::OF_LINES, None)?;
        let height = side("line_height", height, fixed_height, LINE_HEIGHT)?;
        let signature = Signature {
            inputs: vec![TensorInfo::new(&detector.network.input().name, DType::String, None)],
            outputs: vec![info(&next.name, form.dtype, &form.arrange(-1, form.channels as i64, height as i64, -1))],
        };
        Ok(Self { detector, form, width, height, signature })
    }
}

impl Op for Detection {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn run<'a>(&'a self, inputs: Vec<Tensor>, scope: Scope<'a>) -> BoxFuture<'a, Result<Vec<Tensor>>> {
        Box::pin(async move {
            let (picture, regions) = self.detector.detect(&inputs[0], scope).await?;
            let lines: Vec<Line> =
                regions.iter().map(|region| Line { corners: region.corners, is_upside_down: false }).collect();
            let height = self.height;
            let form = self.form.clone();
            let least = height * LEAST_RATIO.0 / LEAST_RATIO.1;
            let widest = lines.iter().map(|line| line.width_at(height) as usize).fold(least, usize::max);
            let canvas = Size { width: self.width.unwrap_or(widest), height };
            if lines.len() * canvas.width > MOST_COLUMNS {
                bail!(
                    TooLarge,
                    "the image has {} lines of up to {canvas}, too many for one tensor; send it in parts, or serve it with TextDetectionOp and TextRecognitionOp",
                    lines.len()
                );
            }
            let paint = move || match lines.is_empty() {
                // One blank line stands for no text, since Paddle's brpc client raises an exception on an empty tensor.
                true => Ok(ImageBatch::new(&form, 1, canvas).finish()),
                false => paint_lines(&picture, &lines, &form, canvas),
            };
            Ok(vec![self.detector.pool.run(scope, paint).await?])
        })
    }
}

pub struct Recognition {
    model: Infer,
    pool: Arc<Pool>,
    /// Whether the model decodes by itself, and its second output has the probabilities of each line's steps.
    has_steps: bool,
    signature: Signature,
}

impl Recognition {
    pub fn new(Neighbours { own, pool, .. }: Neighbours) -> Self {
        let model = own.expect("the config gives this op a model");
        let mut signature = model.signature().clone();
        let steps = signature.outputs.get_mut(1).filter(|steps| steps.dtype == DType::F32 && steps.lod_levels > 0);
        let has_steps = steps.map(|steps| *steps = info(&steps.name, DType::F32, &[-1, 1])).is_some();
        Self { model, pool, has_steps, signature }
    }
}

impl Op for Recognition {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn run<'a>(&'a self, inputs: Vec<Tensor>, scope: Scope<'a>) -> BoxFuture<'a, Result<Vec<Tensor>>> {
        Box::pin(async move {
            let mut outputs = self.model.run(inputs, scope).await?;
            if self.has_steps {
                let steps = outputs[1].clone();
                outputs[1] = self.pool.run(scope, move || Ok(line_scores(&steps))).await?;
            }
            Ok(outputs)
        })
    }
}

/// Returns each line's score: the mean of its steps' best probabilities, leaving out the steps where the blank, which
/// is the last class, is best. As in Paddle, a line's last step is also left out.
fn line_scores(steps: &Tensor) -> Tensor {
    let score = |line: usize| {
        let steps = steps.slice_items(line..line + 1);
        let classes = steps.shape()[1..].iter().product::<usize>().max(1);
        let best = vision::floats(&steps).chunks(classes).rev().skip(1).map(ctc::best);
        let (sum, count) =
            best.filter(|best| best.0 + 1 < classes).fold((0.0, 0.0), |(sum, count), best| (sum + best.1, count + 1.0));
        (sum / f32::max(count, 1.0)).to_le_bytes()
    };
    tensor(DType::F32, &[steps.items(), 1], (0..steps.items()).map(score))
}
