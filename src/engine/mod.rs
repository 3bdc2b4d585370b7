//! What runs a model. Nothing in here is async, and nothing knows of batches or requests.

pub mod analysis;
pub mod companion;
pub mod cuda;
pub mod identity;
pub mod interface;
pub mod multi_gpu;
pub mod one_by_one;
pub mod onnx;
pub mod prepare;
pub mod python;
pub mod tensorrt;
pub mod user;

use std::{collections::VecDeque, sync::Arc};

use smallvec::SmallVec;

use crate::base::{
    error::{Error, Result},
    tensor::{Gather, Signature, Tensor},
};

/// What decides how an engine may be run.
#[derive(Clone, Copy)]
pub struct Traits {
    /// Whether inputs of one shape take about the same time whatever their values, so that a measured time holds.
    pub time_follows_shape: bool,
    /// Whether a float input that changes during a run can spoil nothing but that run's numbers.
    pub bears_changing_floats: bool,
    /// If so, it gets nothing but real requests, and only on runtime threads.
    pub has_side_effects: bool,
    /// If so, it runs only on runtime threads, and each executor's first run is slow.
    pub is_on_gpu: bool,
    /// How many batches a runtime thread has in hand at once, so that one is copied while another runs.
    pub lanes: usize,
}

impl Default for Traits {
    fn default() -> Self {
        Self {
            time_follows_shape: false,
            bears_changing_floats: false,
            has_side_effects: false,
            is_on_gpu: false,
            lanes: 1,
        }
    }
}

/// A loaded model. It holds the weights once, however many executors it makes.
pub trait Engine: Send + Sync {
    /// Its name and version, for logs and status.
    fn describe(&self) -> String;

    fn signature(&self) -> &Signature;

    /// The engine that this one wraps, if any. That one then answers for the four methods below.
    fn inner(&self) -> Option<&dyn Engine> {
        None
    }

    fn traits(&self) -> Traits {
        self.inner().map(Engine::traits).unwrap_or_default()
    }

    /// Why it can do nothing, for as long as that is so.
    fn fault(&self) -> Option<Error> {
        self.inner()?.fault()
    }

    /// The state of its child processes, if it has any.
    fn workers(&self) -> Option<serde_json::Value> {
        self.inner()?.workers()
    }

    /// Lets its child processes end in order. It can run nothing afterwards.
    fn dismiss_workers(&self) {
        self.inner().into_iter().for_each(Engine::dismiss_workers);
    }

    /// Where a Python op takes its requests.
    fn desk(&self) -> Option<&python::op::Desk> {
        None
    }

    /// One for each lane of each runtime thread. `slot` counts from 0, through every thread's first lane first.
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

/// An executor that does all its work when it is waited for.
pub fn deferred(run: impl FnMut(Vec<Tensor>) -> Result<Vec<Tensor>> + Send + 'static) -> Box<dyn Executor> {
    struct Deferred<F>(F, VecDeque<Vec<Tensor>>);

    impl<F: FnMut(Vec<Tensor>) -> Result<Vec<Tensor>> + Send> Executor for Deferred<F> {
        fn submit(&mut self, inputs: &[Gather]) -> Result<()> {
            self.1.push_back(inputs.iter().map(Gather::to_tensor).collect());
            Ok(())
        }

        fn wait(&mut self) -> Result<Vec<Tensor>> {
            self.0(self.1.pop_front().expect("a run is submitted before it is waited for"))
        }
    }

    Box::new(Deferred(run, VecDeque::new()))
}
