//! Implements GeneralInferOp, which runs one version of one model.

use std::sync::Arc;

use futures_util::{future::BoxFuture, stream::BoxStream};

use super::{DeviceUse, Op, Scope, StreamingOp};
use crate::{
    base::{
        error::Result,
        metrics::ServiceMetrics,
        request::{Part, RequestContext},
        tensor::{Lod, Name, Signature, Tensor},
    },
    engine::answers::Answer,
    scheduler::Version,
};

/// A model version, with the metrics of the service that it is part of.
pub struct Infer(pub Arc<Version>, pub Arc<ServiceMetrics>);

impl Op for Infer {
    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn device_use(&self) -> DeviceUse {
        let runs = self.0.batcher().is_some_and(|batcher| batcher.engine().traits().takes_device_tensors);
        if runs { DeviceUse::Runs } else { DeviceUse::None }
    }

    fn run<'a>(&'a self, mut inputs: Vec<Tensor>, scope: Scope<'a>) -> BoxFuture<'a, Result<Vec<Tensor>>> {
        Box::pin(async move {
            let sequences = Sequences::take(&mut inputs, self.signature());
            let outputs = self.0.infer(inputs, scope.context, &self.1.spent).await?;
            sequences.pass_on(outputs, self.signature())
        })
    }

    fn streaming(&self) -> Option<&dyn StreamingOp> {
        self.0.has_instances().then_some(self)
    }

    fn is_decoupled(&self) -> bool {
        self.0.is_decoupled()
    }
}

impl StreamingOp for Infer {
    /// Such a model is the only step of its graph, so the fetches are its own outputs.
    fn stream(&self, inputs: Vec<Tensor>, fetches: &[Name], context: RequestContext) -> BoxStream<'_, Part<Answer>> {
        self.0.answers(inputs, fetches, context, &self.1.spent)
    }
}

/// The LoD offsets of a node's inputs, each with its number of rows. As in Paddle, an output with as many rows as an
/// input inherits its offsets, even if the engine has none.
pub struct Sequences(Vec<(usize, Lod)>);

impl Sequences {
    /// Notes the offsets of `inputs`, and removes those that the engine does not take.
    pub fn take(inputs: &mut [Tensor], signature: &Signature) -> Self {
        let mut sequences = Vec::new();
        for (input, info) in inputs.iter_mut().zip(&signature.inputs).filter(|(input, _)| !input.lod().is_empty()) {
            let lod = if info.lod_levels == 0 { input.take_lod() } else { input.lod().clone() };
            sequences.push((input.rows(), lod));
        }
        Self(sequences)
    }

    pub fn pass_on(self, outputs: Vec<Tensor>, signature: &Signature) -> Result<Vec<Tensor>> {
        if self.0.is_empty() {
            return Ok(outputs);
        }
        let inherit = |(index, output): (usize, Tensor)| {
            let open =
                output.lod().is_empty() && !output.shape().is_empty() && signature.outputs[index].has_variable_rows();
            match self.0.iter().find(|(rows, _)| open && *rows == output.rows()) {
                Some((_, lod)) => output.with_lod(lod.clone()),
                None => Ok(output),
            }
        };
        outputs.into_iter().enumerate().map(inherit).collect()
    }
}
