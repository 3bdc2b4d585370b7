//! Holds one loaded, tried and warmed version of a model, with the scheduler that runs its requests.

mod checks;
mod comparison;
mod describe;
mod load;
mod task;
mod text;
mod warmup;

use std::{path::Path, sync::Arc};

use futures_util::{StreamExt, stream::BoxStream};

pub use self::{checks::keeps_clients, comparison::check_drift, task::LoadedTask, text::TextModel};
use super::{
    instances::InstanceBatcher,
    merged::{Batcher, Independence},
    whole::RequestBatcher,
};
use crate::{
    base::{
        error::{Result, bail},
        metrics::{ModelMetrics, Spent},
        record::Record,
        request::{Part, RequestContext},
        spec::{BatchSpec, InterfaceSpec, Labels, ModelSpec, TaskSpec},
        tensor::{Name, Signature, Tensor},
    },
    engine::{Invocation, Placement, answers::Answer, prepare::scores::ScoreKinds},
    os::workers::Workers,
};

pub struct Version {
    pub spec: Arc<ModelSpec>,
    /// The count of loads: 1 for the model's first version, and one more with each reload.
    pub generation: u64,
    /// The model's metrics, which all its versions share.
    pub metrics: Arc<ModelMetrics>,
    /// A sentence on how a change of precision affects the answers, if the precision was changed.
    pub drift: Option<String>,
    /// The spec's interface, completed from the model.
    pub interface: Option<InterfaceSpec>,
    /// The contents of each of the spec's label files.
    label_files: Vec<Labels>,
    /// What each of the spec's tasks needs, or why this version cannot do that task.
    tasks: Vec<Result<Arc<LoadedTask>>>,
    /// Whether each output holds logits or probabilities. It is empty unless the spec needs to know.
    pub score_kinds: ScoreKinds,
    batch_spec: BatchSpec,
    batching: Batching,
}

/// The version's scheduler, which depends on the kind of engine.
enum Batching {
    Rows(Box<Batcher>),
    Requests(RequestBatcher),
    Instances(Box<InstanceBatcher>),
}

impl Version {
    /// Runs tensors, which are in the signature's order. Dropping the future cancels the request.
    pub async fn infer(&self, inputs: Vec<Tensor>, context: &RequestContext, spent: &Spent) -> Result<Vec<Tensor>> {
        let traced = context.span.is_some().then(|| {
            let mut own = Box::new(context.clone());
            own.enter_model(&self.spec.key);
            own
        });
        let context = traced.as_deref().unwrap_or(context);
        match &self.batching {
            Batching::Rows(batcher) => batcher.infer(inputs, context, spent).await,
            Batching::Instances(batcher) if !self.is_decoupled() => {
                let part = batcher.answers(inputs, &[], context.clone(), spent).next().await;
                Ok(part.expect("a model that is not decoupled closes a request with its answer").outcome?.tensors)
            }
            _ => bail!(Internal, "{} does not give one answer of tensors; please report this", self.spec.key),
        }
    }

    /// Returns whether the model takes [`answers`](Self::answers), by which it learns more of a request than its tensors.
    pub fn has_instances(&self) -> bool {
        self.instances().is_some()
    }

    fn instances(&self) -> Option<&InstanceBatcher> {
        if let Batching::Instances(batcher) = &self.batching { Some(batcher) } else { None }
    }

    /// Notes that clients can no longer reach the model, since it is unloaded or the server is stopping.
    pub fn drain(&self) {
        self.instances().into_iter().for_each(InstanceBatcher::drain);
    }

    pub fn is_decoupled(&self) -> bool {
        self.interface.as_ref().is_some_and(|interface| interface.is_decoupled)
    }

    /// Queues tensors for a model that [has instances](Self::has_instances). Dropping the stream cancels the request.
    pub fn answers<'a>(
        &'a self,
        inputs: Vec<Tensor>,
        fetches: &[Name],
        mut context: RequestContext,
        spent: &'a Spent,
    ) -> BoxStream<'a, Part<Answer>> {
        context.enter_model(&self.spec.key);
        self.instances().expect("the caller has checked").answers(inputs, fetches, context, spent)
    }

    /// Runs a request of records. Dropping the future cancels it.
    pub async fn invoke(&self, mut request: Invocation, spent: &Spent) -> Result<Record> {
        request.context.enter_model(&self.spec.key);
        let Batching::Requests(batcher) = &self.batching else {
            bail!(Internal, "{} takes tensors, but got records; please report this", self.spec.key);
        };
        batcher.invoke(request, spent).await
    }

    /// Returns the row batcher, or `None` for an engine that takes whole requests.
    pub fn batcher(&self) -> Option<&Batcher> {
        if let Batching::Rows(batcher) = &self.batching { Some(batcher) } else { None }
    }

    pub fn signature(&self) -> &Signature {
        match &self.batching {
            Batching::Rows(batcher) => &batcher.signature,
            Batching::Requests(batcher) => batcher.engine().signature(),
            Batching::Instances(batcher) => &batcher.signature,
        }
    }

    /// Returns the names of the models that a user-defined op calls.
    pub fn callees(&self) -> &[Name] {
        if let Batching::Requests(batcher) = &self.batching { batcher.engine().callees() } else { &[] }
    }

    pub fn workers(&self) -> Option<&Workers> {
        match &self.batching {
            Batching::Rows(batcher) => batcher.engine().workers(),
            Batching::Requests(batcher) => batcher.engine().workers(),
            Batching::Instances(batcher) => batcher.engine.workers(),
        }
    }

    pub fn placement(&self) -> Placement {
        match &self.batching {
            Batching::Rows(batcher) => batcher.engine().placement(),
            Batching::Requests(batcher) => batcher.engine().workers().map_or_else(
                || Placement::in_process("it is the host's or a plug-in's own code"),
                Placement::in_python,
            ),
            Batching::Instances(batcher) => batcher.engine.placement(),
        }
    }

    pub fn queued(&self) -> usize {
        match &self.batching {
            Batching::Rows(batcher) => batcher.queued(),
            Batching::Requests(batcher) => batcher.queued(),
            Batching::Instances(batcher) => batcher.queued(),
        }
    }

    /// Returns whether different requests share batches.
    pub fn merges(&self) -> bool {
        self.batcher().map_or(self.batch_spec.max_items.is_some(), Batcher::merges)
    }

    /// Returns the labels in `path`, which is one of the spec's label files.
    pub fn labels(&self, path: &Path) -> Labels {
        let position = self.spec.label_files.iter().position(|each| each == path);
        self.label_files[position.expect("the config attaches an op's labels to its model")].clone()
    }

    /// Returns what was loaded for one of the spec's tasks.
    pub fn task(&self, task: &TaskSpec) -> Result<Arc<LoadedTask>> {
        let position = self.spec.tasks.iter().position(|each| each == task);
        self.tasks[position.expect("the config attaches an op's task to its model")].clone()
    }

    /// Returns whether several rows of one request get the answers that they would get alone.
    pub fn has_independent_rows(&self) -> bool {
        let is_proven = self.batcher().is_some_and(|batcher| batcher.independence == Independence::Proven);
        self.merges() || (is_proven && self.batch_spec.independent != Some(false))
    }

    /// Fails if the engine is broken, or makes no progress.
    pub fn readiness(&self) -> Result<()> {
        let key = &self.spec.key;
        let stall = match &self.batching {
            Batching::Rows(batcher) => batcher.stall(),
            Batching::Requests(batcher) => batcher.stall(),
            Batching::Instances(batcher) => batcher.stall(),
        };
        if let Some(seconds) = stall.map(|time| time.as_secs()) {
            bail!(
                Unavailable,
                "{key} makes no progress: none of its runs has ended for {seconds} s; lower --max_run_s, or set --request_timeout_ms"
            );
        }
        let fault = match &self.batching {
            Batching::Rows(batcher) => batcher.engine().fault(),
            Batching::Requests(batcher) => batcher.engine().workers().and_then(Workers::fault),
            Batching::Instances(batcher) => batcher.engine.fault(),
        };
        match fault {
            Some(fault) => Err(fault.about(key)),
            None if self.batcher().is_some_and(Batcher::is_broken) => {
                bail!(EngineBroken, "the engine of {key} is broken; reload the model or restart")
            }
            None => Ok(()),
        }
    }
}
