//! Combines one engine for each GPU into a single engine, and assigns executors to them in round-robin order.

use std::sync::Arc;

use super::{Engine, Executor, Traits};
use crate::base::{
    error::{Result, list},
    tensor::Signature,
};

/// One or more engines of the same model.
pub struct MultiGpu(pub Vec<Arc<dyn Engine>>);

impl Engine for MultiGpu {
    fn describe(&self) -> String {
        list(self.0.iter().map(|engine| engine.describe()))
    }

    fn signature(&self) -> &Signature {
        self.0[0].signature()
    }

    fn traits(&self) -> Traits {
        self.0[0].traits()
    }

    fn executor(self: Arc<Self>, slot: usize) -> Result<Box<dyn Executor>> {
        self.0[slot % self.0.len()].clone().executor(slot / self.0.len())
    }
}
