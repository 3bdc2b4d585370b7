//! A request and its answer, whichever protocol carried them.

use std::time::{Instant, SystemTime, UNIX_EPOCH};

use smallvec::SmallVec;

use crate::tensor::{DType, Data, Lod, Name, Tensor};

/// Dropping the future that serves a request cancels it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub feeds: Vec<Feed>,
    /// Aliases or names of the outputs wanted; none means all.
    pub fetches: SmallVec<[Name; 2]>,
    pub urgency: Urgency,
    pub log_id: u64,
    /// Asks for a [`Span`] for each node.
    pub profile: bool,
    /// Asks for spans with descriptions, and passes by the cache and the request counters.
    pub debug: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Urgency {
    pub deadline: Option<Instant>,
    /// Higher goes first in a queue.
    pub priority: u32,
}

/// An input as the client sent it, not yet held against any model.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Feed {
    pub name: Name,
    pub alias: Name,
    pub dtype: DType,
    pub shape: SmallVec<[i64; 4]>,
    /// Whether `shape` may leave out the variable dimensions, for the model's signature to complete.
    pub short_shape: bool,
    pub data: Data,
    pub lod: Lod,
}

impl Feed {
    /// The name that the client knows it by.
    pub fn label(&self) -> &str {
        if self.name.is_empty() { &self.alias } else { &self.name }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Response {
    pub outputs: Vec<NodeOutput>,
    pub spans: Vec<Span>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeOutput {
    pub node: Name,
    pub tensors: Vec<Fetched>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fetched {
    pub name: Name,
    pub alias: Name,
    pub tensor: Tensor,
}

/// When a node ran, in microseconds since 1970.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub node: Name,
    pub start: i64,
    pub end: i64,
    /// The tensors that it made, for a debug request.
    pub description: String,
}

pub fn epoch_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
}
