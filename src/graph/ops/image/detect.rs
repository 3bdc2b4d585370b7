//! Implements TextDetectionOp, which finds the boxes of text in an encoded image with a DB detector.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{
    IMAGE, Neighbours, Network, PIXELS, info,
    input::{Prepared, Preparer},
    tensor,
};
use crate::{
    base::{
        error::{Result, bail},
        spec::{DetectSpec, RegionSpec, Size},
        tensor::{DType, Data, Signature, Tensor, TensorInfo},
    },
    codec::vision::{
        self,
        decode::Picture,
        geometry::Quad,
        regions::{self, Map, Region},
    },
    graph::ops::{Op, Scope, infer::Infer, pool::Pool},
};

pub struct Detector {
    pub network: Network,
    pub pool: Arc<Pool>,
    preparer: Arc<Preparer>,
    regions: RegionSpec,
}

impl Detector {
    pub fn new(spec: &DetectSpec, own: Option<Infer>, pool: Arc<Pool>, notices: &mut Vec<String>) -> Result<Self> {
        let network = Network::new(own, "DB text detector", 4, "[N, 1, height, width]")?;
        let preparer = Preparer::new(&spec.image, network.input(), notices)?;
        Ok(Self { network, pool, preparer, regions: spec.regions })
    }

    pub async fn detect(&self, sent: &Tensor, scope: Scope<'_>) -> Result<(Picture, Vec<Region>)> {
        if sent.strings().len() != 1 {
            bail!(InvalidInput, "{} images came; send one in each request", sent.strings().len());
        }
        let Prepared { tensor, placements, picture } =
            self.preparer.prepare(sent.strings(), check_sides, &self.pool, scope).await?;
        let output = self.network.run(tensor, 4, scope).await?;
        let spec = self.regions;
        let (image, placement) = placements[0];
        let find = move || {
            // Only the first map is read. A detector that was exported for training has more after it.
            let size = match *output.shape() {
                [_, height, width, 1] | [_, _, height, width] => Size { width, height },
                _ => unreachable!("the rank was checked"),
            };
            regions::find(&Map { size, values: &vision::floats(&output)[..size.area()] }, &spec, &placement, image)
        };
        Ok((picture, self.pool.run(scope, find).await?))
    }
}

fn check_sides(size: Size) -> Result<()> {
    if size.width.max(size.height) > i16::MAX as usize {
        bail!(TooLarge, "the image is {size}, but boxes reach only to {}; send it in parts", i16::MAX);
    }
    Ok(())
}

/// Describes the tensors that go from one text op to the next.
pub fn page_infos() -> [TensorInfo; 2] {
    [info("boxes", DType::I16, &[-1, 4, 2]), info(PIXELS, DType::U8, &[-1, -1, 3])]
}

pub fn boxes_tensor(boxes: impl ExactSizeIterator<Item = Quad>) -> Tensor {
    tensor(DType::I16, &[boxes.len(), 4, 2], boxes.flatten().flatten().map(|value| (value as i16).to_le_bytes()))
}

pub struct TextDetection {
    detector: Detector,
    signature: Signature,
}

impl TextDetection {
    pub fn new(spec: &DetectSpec, Neighbours { own, pool, notices, .. }: Neighbours) -> Result<Self> {
        let [boxes, pixels] = page_infos();
        let outputs = vec![boxes, info("box_scores", DType::F32, &[-1]), pixels];
        let signature = Signature { inputs: vec![info(IMAGE, DType::String, &[1])], outputs };
        Ok(Self { detector: Detector::new(spec, own, pool, notices)?, signature })
    }
}

impl Op for TextDetection {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn run<'a>(&'a self, inputs: Vec<Tensor>, scope: Scope<'a>) -> BoxFuture<'a, Result<Vec<Tensor>>> {
        Box::pin(async move {
            let (Picture { size, pixels }, regions) = self.detector.detect(&inputs[0], scope).await?;
            Ok(vec![
                boxes_tensor(regions.iter().map(|region| region.corners)),
                tensor(DType::F32, &[regions.len()], regions.iter().map(|region| region.score.to_le_bytes())),
                Tensor::new(DType::U8, [size.height, size.width, 3][..].into(), Data::Dense(pixels))?,
            ])
        })
    }
}
