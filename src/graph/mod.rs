//! Services: workflows, ensembles or pipelines bound to one version of each of their models, and run for one request at a time.

mod bind;
pub mod cache;
mod ensemble;
pub mod ops;
mod pipeline;
mod workflow;

use std::{sync::Arc, time::Instant};

use smallvec::{SmallVec, smallvec};

use self::{
    cache::Cache,
    pipeline::Pipeline,
    workflow::{Graph, Run},
};
use crate::{
    base::{
        error::{Kind, Report, Result, bail, list, quote},
        metrics::ServiceMetrics,
        record::Record,
        request::{Feed, Request, Response},
        spec::{Labels, ModelKey, ServiceSpec, Spec, StepSpec},
        tensor::{Name, Signature, TensorInfo},
    },
    graph::ops::{call::tensor_for, pool::Pool, reader::InputBinding, remote::Remote, response::Source},
    os::reactor::Reactor,
    scheduler::Version,
};

/// A request keeps the service that it started with, and so the same versions from first op to last.
pub struct Service {
    all: Arc<Spec>,
    /// Among the services of `all`.
    position: usize,
    graphs: Vec<Graph>,
    /// In place of graphs, one of these two.
    pub pipeline: Option<Pipeline>,
    relay: Option<Remote>,
    /// Tensors go by their aliases, as in requests and responses.
    pub signature: Signature,
    /// Above 0, every input has the same number of rows, and no more than this unless the model [splits](Self::splits) them.
    pub max_batch: usize,
    /// Of its own models; an ensemble has none.
    pub versions: Vec<Arc<Version>>,
    labels: Vec<(Name, Labels)>,
    pub metrics: Arc<ServiceMetrics>,
    cache: Option<Arc<Cache>>,
}

/// What a service is bound to. `version` has every model that it uses.
pub struct Bindings<'a> {
    pub version: &'a dyn Fn(&ModelKey) -> Arc<Version>,
    pub member: &'a mut dyn FnMut(&StepSpec) -> Result<Arc<Service>>,
    pub metrics: Arc<ServiceMetrics>,
    pub cache: Arc<Cache>,
    pub pool: &'a Arc<Pool>,
    pub reactor: &'a Arc<Reactor>,
    /// The service that it takes over from.
    pub before: Option<&'a Service>,
}

impl Service {
    /// An ensemble that does not fit its members is the error. With errors in `report`, the service must not be run.
    pub fn bind(all: &Arc<Spec>, position: usize, bindings: Bindings, report: &mut Report) -> Result<Self> {
        let spec = &all.services[position];
        let relay = spec.relay().map(|remote| Remote::new(remote, bindings.reactor)).transpose()?;
        let own = spec.workflows.iter().filter(|_| relay.is_none());
        let mut graphs: Vec<Graph> = own.map(|each| bind::graph(each, &bindings, report)).collect();
        let pipeline = spec.pipeline.as_ref().and_then(|pipeline| Pipeline::bind(pipeline, &bindings, report));
        let Bindings { version, member, metrics, cache, .. } = bindings;
        let mut labels = spec.labels.clone();
        if let Some(ensemble) = &spec.ensemble {
            let (graph, inherited) = ensemble::graph(&spec.name, ensemble, member)?;
            graphs.push(graph);
            labels.extend(inherited);
        }
        let versions: Vec<Arc<Version>> = spec.models().map(version).collect();
        let of_model = versions.iter().find_map(|version| Some(version.interface.as_ref()?.max_batch));
        let mut service = Self {
            all: all.clone(),
            position,
            graphs,
            pipeline,
            relay,
            signature: Signature::default(),
            max_batch: of_model.or(spec.ensemble.as_ref().map(|ensemble| ensemble.max_batch)).unwrap_or(0),
            versions,
            labels,
            metrics,
            cache: (spec.is_cached && all.cache_bytes > 0).then_some(cache),
        };
        service.signature = service.find_signature();
        Ok(service)
    }

    fn find_signature(&self) -> Signature {
        if let Some(pipeline) = &self.pipeline {
            return pipeline.signature();
        }
        let named = |alias: &Name, info: &TensorInfo| TensorInfo { name: alias.clone(), ..info.clone() };
        let mut inputs: Vec<TensorInfo> = Vec::new();
        for binding in self.input_bindings() {
            if inputs.iter().all(|input| input.name != binding.alias) {
                inputs.push(named(&binding.alias, &binding.info));
            }
        }
        let outputs = self.sources().flat_map(|source| &source.outputs);
        Signature { inputs, outputs: outputs.map(|output| named(&output.alias, &output.info)).collect() }
    }

    pub fn spec(&self) -> &ServiceSpec {
        &self.all.services[self.position]
    }

    fn splits(&self) -> bool {
        self.versions.iter().any(|version| {
            version.spec.batching.split && version.batcher().is_some_and(|batcher| batcher.unmerged().is_none())
        })
    }

    pub fn labels(&self, output: &str) -> Option<&Labels> {
        self.labels.iter().find(|entry| entry.0 == output).map(|entry| &entry.1)
    }

    /// The tensors that a request must supply. One that feeds several models is listed for each.
    pub fn input_bindings(&self) -> impl Iterator<Item = &InputBinding> {
        self.graphs.iter().flat_map(|graph| &graph.readers).flat_map(|(_, input_bindings)| input_bindings)
    }

    /// Whether it takes only tensors that fit its signature. A pipeline and a relay take whatever comes.
    pub fn has_typed_inputs(&self) -> bool {
        !self.graphs.is_empty()
    }

    /// The feeds, with those that are inputs read from text or converted to their types.
    pub fn parse_texts(&self, feeds: &[Feed]) -> Result<Vec<Feed>> {
        let record = Record::of_feeds(feeds)?;
        let typed = |name: &Name| match self
            .input_bindings()
            .find(|binding| binding.alias == *name || binding.info.name == *name)
        {
            Some(binding) => tensor_for(&record, name, &binding.info),
            None => record.fetch(name).map(|fetched| fetched.tensor),
        };
        record.names().map(|name| Ok(Feed::of(name, &typed(name)?))).collect()
    }

    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.graphs.iter().flat_map(|graph| &graph.response.1)
    }

    /// An error if an engine of its own is broken.
    pub fn readiness(&self) -> Result<()> {
        self.versions.iter().try_for_each(|version| version.readiness())
    }

    /// Engine runs that succeeded. For an ensemble, the requests that it ran.
    pub fn runs(&self) -> u64 {
        match self.spec().ensemble {
            Some(_) => self.metrics.success.count.get().saturating_sub(self.metrics.cache_hit.count.get()),
            None => self.versions.iter().map(|version| version.metrics.runs.count.get()).sum(),
        }
    }

    /// Starts counting one request, which began at `started`.
    pub fn count(&self, started: Instant) -> RequestCount<'_> {
        RequestCount { metrics: &self.metrics, started }
    }

    pub async fn answer(&self, request: &Request) -> Result<Response> {
        let cached = self.cache.as_ref().and_then(|cache| {
            let started = Instant::now();
            let key = cache.key(self.position, request)?;
            Some((cache, key, cache.get(key, self.position, request), started.elapsed()))
        });
        if let Some((.., Some(response), time)) = cached {
            self.metrics.cache_hit.record(time);
            return Ok(response);
        }
        let mut response = Response::default();
        let mut runs = SmallVec::new();
        let mut items = 1;
        if let Some(pipeline) = &self.pipeline {
            response = Box::pin(pipeline.answer(request)).await?;
        } else if let Some(remote) = &self.relay {
            response = Box::pin(remote.call(request)).await?;
        } else {
            self.read(request, &mut runs)?;
            items = self.items(&runs)?;
        }
        for (graph, run) in self.graphs.iter().zip(&mut runs) {
            graph.finish(request, run, &mut response).await?;
        }
        self.metrics.items.add(if request.debug { 0 } else { items as u64 });
        if let Some((cache, key, _, time)) = cached {
            let started = Instant::now();
            cache.put(key, self.position, request, &response);
            self.metrics.cache_miss.record(time + started.elapsed());
        }
        Ok(response)
    }

    async fn answer_member(&self, request: &Request) -> Result<Response> {
        let count = self.count(Instant::now());
        let outcome = self.answer(request).await;
        count.end(&outcome, Instant::now());
        outcome
    }

    /// The rows of a request that has been read; 1 where there is no batch dimension to count.
    fn items(&self, runs: &[Run]) -> Result<usize> {
        if self.max_batch == 0 {
            return Ok(1);
        }
        let name = &self.spec().name;
        let most = self.max_batch;
        let mut all = runs.iter().flat_map(Run::tensors).map(|tensor| tensor.rows());
        let rows = all.next().unwrap_or(1);
        if let Some(other) = all.find(|&other| other != rows) {
            bail!(
                InvalidInput,
                "input batch size does not match other inputs for '{name}': both {rows} and {other} came; send as many rows of each"
            );
        }
        if rows == 0 {
            bail!(InvalidInput, "inference request batch-size must be >= 1 for '{name}'; send at least one row");
        }
        if rows > most && !self.splits() {
            let advice = if self.versions.is_empty() { "" } else { ", or set the parameter `allow_split_request`" };
            bail!(
                InvalidInput,
                "inference request batch-size must be <= {most} for '{name}', but {rows} rows came; send fewer, or raise `max_batch_size`{advice}"
            );
        }
        Ok(rows)
    }

    /// Checks the whole request before any model runs, and starts a run for each graph.
    fn read(&self, request: &Request, runs: &mut SmallVec<[Run; 1]>) -> Result<()> {
        let mut used: SmallVec<[bool; 16]> = smallvec![false; request.feeds.len()];
        runs.resize_with(self.graphs.len(), Run::default);
        for (graph, run) in self.graphs.iter().zip(runs) {
            graph.read(request, run, &mut used)?;
        }
        if let Some(position) = used.iter().position(|used| !used) {
            let name = request.feeds[position].label();
            let twice = request.feeds.iter().filter(|feed| feed.label() == name).count() > 1;
            let problem = if twice { "came twice" } else { "is not an input" };
            bail!(InvalidInput, "tensor {} {problem}; the inputs are {}", quote(name), list(self.input_bindings()));
        }
        for (position, fetch) in request.fetches.iter().enumerate() {
            if request.fetches[..position].contains(fetch) {
                bail!(InvalidInput, "fetch {} is named twice; name it once", quote(fetch));
            }
            if self.sources().all(|source| source.output(fetch).is_none()) {
                let known =
                    self.sources().flat_map(|source| &source.outputs).map(|output| format!("{:?}", output.alias));
                bail!(InvalidInput, "there is no output {} to fetch; the outputs are {}", quote(fetch), list(known));
            }
        }
        Ok(())
    }
}

/// A request in a service's figures. One that is dropped before its end counts as cancelled.
pub struct RequestCount<'a> {
    metrics: &'a ServiceMetrics,
    started: Instant,
}

impl RequestCount<'_> {
    pub fn end(self, outcome: &Result<Response>, now: Instant) {
        match outcome {
            Ok(_) => self.metrics.succeeded(self.started, now),
            Err(error) => self.metrics.failed(error.kind, now - self.started),
        }
        std::mem::forget(self);
    }
}

impl Drop for RequestCount<'_> {
    fn drop(&mut self) {
        self.metrics.failed(Kind::Cancelled, self.started.elapsed());
    }
}
