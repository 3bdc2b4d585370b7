//! What runs a model. Nothing in here is async, and nothing knows of batches or requests.

pub mod companion;
pub mod onnx;
pub mod user;

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{
    error::Result,
    tensor::{Gather, Signature, Tensor},
};

/// A loaded model. It holds the weights once, however many executors it makes.
pub trait Engine: Send + Sync {
    /// Its name and version, for logs and status.
    fn describe(&self) -> String;

    fn signature(&self) -> &Signature;

    /// Whether inputs of one shape take about the same time whatever their values, so that a measured time holds.
    fn time_follows_shape(&self) -> bool;

    /// Whether a run does nothing but compute its outputs, so that it may get made-up input, or a caller's thread.
    fn is_pure(&self) -> bool {
        true
    }

    /// One for each runtime thread; `slot` counts them from 0.
    fn executor(self: Arc<Self>, slot: usize) -> Result<Box<dyn Executor>>;
}

pub trait Executor: Send {
    /// Takes one run's inputs, in the signature's order. They are not yet joined, so an executor that needs them
    /// in its own memory has them written there directly.
    fn submit(&mut self, inputs: &[Gather]) -> Result<()>;

    /// The outputs of the oldest submitted run, in the signature's order.
    fn wait(&mut self) -> Result<Vec<Tensor>>;

    fn run(&mut self, inputs: &[Gather]) -> Result<Vec<Tensor>> {
        self.submit(inputs)?;
        self.wait()
    }

    /// Runs tensors that need no joining.
    fn run_whole(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut gathers = SmallVec::<[_; 4]>::new();
        inputs.iter().for_each(|input| gathers.push(Gather::single(input)));
        self.run(&gathers)
    }
}
