//! The nodes of a workflow. The reader and the response stand at its ends; everything between is an [`Op`].

pub mod call;
pub mod declared;
pub mod image;
pub mod infer;
pub mod limiter;
pub mod pool;
pub mod reader;
pub mod remote;
pub mod response;
pub mod stage;

use futures_util::future::BoxFuture;

use crate::base::{
    error::Result,
    request::RequestContext,
    tensor::{Signature, Tensor},
};

/// What an op knows of the request that it runs for.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub context: RequestContext,
    pub share: &'a pool::Share,
}

/// Named tensors in, named tensors out. The names are in the signature and are matched up once, at load.
pub trait Op: Send + Sync {
    fn signature(&self) -> &Signature;

    /// Both lists are in the signature's order, and the inputs fit it. Dropping the future cancels the work.
    fn run<'a>(&'a self, inputs: Vec<Tensor>, scope: Scope<'a>) -> BoxFuture<'a, Result<Vec<Tensor>>>;
}
