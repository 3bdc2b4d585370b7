//! Measures how far a model in a lower precision deviates from its original, on the trial input.

use std::{fmt, sync::Arc};

use super::sample::{REQUESTS, Sampler, deviation};
use crate::{
    base::{
        error::{Result, error},
        tensor::{Tensor, TensorInfo},
    },
    engine::Engine,
};

/// The worst case over all outputs: the largest relative deviation, and the lowest cosine similarity.
pub struct Drift {
    share: f64,
    cosine: f64,
}

impl Drift {
    pub fn is_large(&self) -> bool {
        self.cosine < 0.9
    }
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { share, cosine } = self;
        write!(
            f,
            "the trial answer differs from FP32's by up to {share:.1e} of its largest value, at a cosine of {cosine:.5}"
        )
    }
}

/// Runs both engines on `trial`, which is in the order of `lowered`'s inputs, or else on made-up input.
pub fn measure(original: Arc<dyn Engine>, lowered: Arc<dyn Engine>, trial: Option<Vec<Tensor>>) -> Result<Drift> {
    let ours = lowered.signature();
    let theirs = original.signature();
    let mut executor = lowered.clone().executor(0)?;
    let trial = match trial {
        Some(trial) => trial,
        None => {
            let mut sampler = Sampler::find(ours, &mut *executor)?;
            sampler.vary(&mut *executor);
            sampler.request(REQUESTS - 1)?
        }
    };
    // Engines may list the same tensors in different orders.
    let pick = |tensors: &[Tensor], from: &[TensorInfo], wanted: &[TensorInfo]| -> Result<Vec<Tensor>> {
        let find =
            |info: &TensorInfo| from.iter().position(|each| each.name == info.name).map(|at| tensors[at].clone());
        wanted.iter().map(|info| find(info).ok_or_else(|| error!(Config, "only one of the two has {info}"))).collect()
    };
    let exact = original.clone().executor(0)?.run_whole(&pick(&trial, &ours.inputs, &theirs.inputs)?)?;
    let exact = pick(&exact, &theirs.outputs, &ours.outputs)?;
    let rough = executor.run_whole(&trial)?;
    let mut drift = Drift { share: 0.0, cosine: 1.0 };
    for (rough, exact) in rough.iter().zip(&exact).filter(|(rough, exact)| rough != exact) {
        let dot = |a: &Tensor, b: &Tensor| a.values().zip(b.values()).map(|(a, b)| a * b).sum::<f64>();
        let cosine = dot(rough, exact) / (dot(rough, rough) * dot(exact, exact)).sqrt();
        drift.share = drift.share.max(deviation(rough, exact));
        drift.cosine = drift.cosine.min(if cosine.is_nan() { 0.0 } else { cosine });
    }
    Ok(drift)
}
