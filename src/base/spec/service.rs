//! The specs of the services that clients call, and of the graphs behind them.

use std::sync::Arc;

use super::{
    EnsembleSpec, ImageOpSpec, InterfaceSpec, ModelKey, PipelineSpec, RemoteSpec, StageSpec, StepSpec, TaskSpec,
};
use crate::base::{error::Origin, tensor::Name};

/// The name by which Paddle's clients mean the default service.
pub const DEFAULT_SERVICE: &str = "GeneralModelService";

/// The class name for each index of an output.
pub type Labels = Arc<[String]>;

/// A named target that a client can call: a list of workflows, an ensemble or a pipeline.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceSpec {
    pub name: Name,
    pub version: u64,
    /// The workflows, which run in turn and all add outputs to the reply. An ensemble or a pipeline has none.
    pub workflows: Vec<WorkflowSpec>,
    pub ensemble: Option<EnsembleSpec>,
    pub pipeline: Option<PipelineSpec>,
    /// The models that the pipeline's one op calls as a whole, if it is Paddle's older WebService.
    pub chain: Option<WorkflowSpec>,
    /// The tensors that the config lists, for a repository's model whose workflow is one built-in op.
    pub op_interface: Option<InterfaceSpec>,
    /// Whether the service exists only so that another service's workflow can be called by the workflow's name.
    pub is_implied: bool,
    /// Whether the server does without it if it cannot be bound, since nobody asked for it.
    pub is_optional: bool,
    /// The name on a model hub, by which OpenAI's routes also find it.
    pub hub_name: Option<Name>,
    /// Whether a host has loaded it. Such services come and go, so only its exact name reaches one.
    pub is_hosted: bool,
    /// Whether the service uses the request cache, if there is one.
    pub is_cached: bool,
    pub labels: Vec<(Name, Labels)>,
    /// Extra Prometheus labels for the service's metrics.
    pub tags: Vec<(String, String)>,
    /// The config that KServe's config route shows. With `None`, all of it is derived from the signature.
    pub config: Option<Arc<serde_json::Value>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkflowSpec {
    pub name: Name,
    /// Whether the nodes of one stage run at the same time.
    pub parallel: bool,
    /// The nodes, ordered by stage. The last is the only [`OpSpec::Response`].
    pub nodes: Vec<NodeSpec>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeSpec {
    pub name: Name,
    pub op: OpSpec,
    /// The node's depth: one more than the highest stage that it reads. Only readers and a remote node have 0.
    pub stage: usize,
    pub edges: Vec<Edge>,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub enum OpSpec {
    Reader,
    /// A model, or a user-defined op, which is served like one.
    Infer(ModelKey),
    /// A built-in image op, with its model if it runs one.
    Image(Box<ImageOpSpec>, Option<ModelKey>),
    /// A task op, with its model.
    Task(TaskSpec, ModelKey),
    Python(Box<StageSpec>),
    /// A repository's model, which is called as a service. The step maps no tensors, since the node's edges do.
    Service(StepSpec),
    /// A call to another server. It is the only node of its workflow.
    Remote(RemoteSpec),
    Response,
}

impl OpSpec {
    pub fn model(&self) -> Option<&ModelKey> {
        match self {
            Self::Infer(key) | Self::Task(_, key) => Some(key),
            Self::Image(_, key) => key.as_ref(),
            Self::Python(stage) => stage.model(),
            Self::Reader | Self::Service(_) | Self::Remote(_) | Self::Response => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Edge {
    /// The index of an earlier node.
    pub from: usize,
    /// The tensors to rename, as pairs of the name in the earlier node and the name in this one.
    pub renames: Vec<(Name, Name)>,
}

impl WorkflowSpec {
    /// Builds a linear workflow: a reader, the `inner` nodes, and the response. `ends` names the first and the last.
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
        Self { name: name.into(), version: 1, workflows, is_cached: true, ..Self::default() }
    }

    /// Returns the servers that this service forwards its requests to, if forwarding is all that it does.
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
        let stages = self.pipeline.iter_mut().flat_map(|pipeline| &mut pipeline.stages);
        of_nodes.chain(stages.filter_map(StageSpec::remote_mut))
    }

    /// Returns the calls that the workflows or the pipeline make to a repository's models.
    pub fn calls(&self) -> impl Iterator<Item = &StepSpec> {
        let nodes = self.workflows.iter().flat_map(|workflow| &workflow.nodes);
        let of_nodes = nodes.filter_map(|node| match &node.op {
            OpSpec::Service(step) => Some(step),
            OpSpec::Python(stage) => stage.service(),
            _ => None,
        });
        of_nodes.chain(self.pipeline.iter().flat_map(|pipeline| &pipeline.stages).filter_map(StageSpec::service))
    }

    pub fn models(&self) -> impl Iterator<Item = &ModelKey> {
        let nodes = self.workflows.iter().chain(&self.chain).flat_map(|workflow| &workflow.nodes);
        let of_nodes =
            nodes.clone().filter_map(|node| if let OpSpec::Python(stage) = &node.op { Some(&**stage) } else { None });
        let of_pipeline = self.pipeline.iter().flat_map(|pipeline| &pipeline.stages);
        let workers = of_nodes.chain(of_pipeline.clone()).filter_map(|stage| stage.code.as_ref());
        nodes.filter_map(|node| node.op.model()).chain(of_pipeline.filter_map(StageSpec::model)).chain(workers)
    }
}
