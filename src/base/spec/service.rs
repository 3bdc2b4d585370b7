//! What clients call, and the graphs behind it.

use std::sync::Arc;

use super::{EnsembleSpec, ImageOpSpec, ModelKey, PipelineSpec, RemoteSpec, StageSpec};
use crate::base::{error::Origin, tensor::Name};

/// The name of each index of an output.
pub type Labels = Arc<[String]>;

/// What a client can call.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceSpec {
    pub name: Name,
    pub version: u64,
    /// They run in turn on one request, and the reply holds the outputs of all. Empty for an ensemble or a pipeline.
    pub workflows: Vec<WorkflowSpec>,
    pub ensemble: Option<EnsembleSpec>,
    pub pipeline: Option<PipelineSpec>,
    /// Whether it only makes another service's workflow callable by its own name.
    pub is_implied: bool,
    /// Whether it uses the request cache, if there is one.
    pub is_cached: bool,
    pub labels: Vec<(Name, Labels)>,
    /// More labels for its metrics.
    pub tags: Vec<(String, String)>,
    /// What KServe's config route shows; `None` leaves all of it to the signature.
    pub config: Option<Arc<serde_json::Value>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkflowSpec {
    pub name: Name,
    /// Whether the nodes of one stage run at the same time.
    pub parallel: bool,
    /// Ordered by stage. The last is the only [`OpSpec::Response`].
    pub nodes: Vec<NodeSpec>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeSpec {
    pub name: Name,
    pub op: OpSpec,
    /// One more than the highest stage among its edges; 0 for readers, and only for them.
    pub stage: usize,
    pub edges: Vec<Edge>,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub enum OpSpec {
    Reader,
    /// A model, or a user-defined op, which is served like one.
    Infer(ModelKey),
    /// With the model that it runs, if it runs one.
    Image(Box<ImageOpSpec>, Option<ModelKey>),
    Python(Box<StageSpec>),
    /// The only node of its workflow.
    Remote(RemoteSpec),
    Response,
}

impl OpSpec {
    pub fn model(&self) -> Option<&ModelKey> {
        match self {
            Self::Infer(key) => Some(key),
            Self::Image(_, key) => key.as_ref(),
            Self::Python(stage) => stage.model(),
            Self::Reader | Self::Remote(_) | Self::Response => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Edge {
    /// The index of an earlier node.
    pub from: usize,
    /// Pairs of the name there and the name here.
    pub renames: Vec<(Name, Name)>,
}

impl WorkflowSpec {
    /// A reader, then the `inner` nodes in turn, then the response. `ends` are the names of the first and the last node.
    pub fn chain<'a>(name: &str, ends: [&'a str; 2], inner: impl IntoIterator<Item = (&'a str, OpSpec)>) -> Self {
        let all = [(ends[0], OpSpec::Reader)].into_iter().chain(inner).chain([(ends[1], OpSpec::Response)]);
        let nodes = all.enumerate().map(|(stage, (name, op))| {
            let edges = stage.checked_sub(1).map(|from| Edge { from, renames: Vec::new() }).into_iter().collect();
            NodeSpec { name: name.into(), op, stage, edges, origin: Origin::CommandLine }
        });
        Self { name: name.into(), parallel: false, nodes: nodes.collect() }
    }
}

impl ServiceSpec {
    pub fn new(name: &str, workflows: Vec<WorkflowSpec>) -> Self {
        Self {
            name: name.into(),
            version: 1,
            workflows,
            ensemble: None,
            pipeline: None,
            is_implied: false,
            is_cached: true,
            labels: Vec::new(),
            tags: Vec::new(),
            config: None,
        }
    }

    /// The servers that it hands its requests to, if that is all that it does.
    pub fn relay(&self) -> Option<&RemoteSpec> {
        let mut nodes = self.workflows.iter().flat_map(|workflow| &workflow.nodes);
        nodes.find_map(|node| if let OpSpec::Remote(remote) = &node.op { Some(remote) } else { None })
    }

    pub fn remotes_mut(&mut self) -> impl Iterator<Item = &mut RemoteSpec> {
        let nodes = self.workflows.iter_mut().flat_map(|workflow| &mut workflow.nodes);
        let of_nodes = nodes.filter_map(|node| match &mut node.op {
            OpSpec::Remote(remote) => Some(remote),
            OpSpec::Python(stage) => stage.remote_mut(),
            _ => None,
        });
        of_nodes
            .chain(self.pipeline.iter_mut().flat_map(|pipeline| &mut pipeline.stages).filter_map(StageSpec::remote_mut))
    }

    pub fn models(&self) -> impl Iterator<Item = &ModelKey> {
        let nodes = self.workflows.iter().flat_map(|workflow| &workflow.nodes);
        let of_nodes =
            nodes.clone().filter_map(|node| if let OpSpec::Python(stage) = &node.op { Some(&**stage) } else { None });
        let of_pipeline = self.pipeline.iter().flat_map(|pipeline| &pipeline.stages);
        let workers = of_nodes.chain(of_pipeline.clone()).filter_map(|stage| stage.code.as_ref());
        nodes.filter_map(|node| node.op.model()).chain(of_pipeline.filter_map(StageSpec::model)).chain(workers)
    }
}
