//! Services: workflows bound to one version of each of their models, and run for one request at a time.

mod bind;
mod graph;

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use self::graph::{Graph, Run};
use crate::{
    error::{Report, Result, bail, list, quote},
    model::Version,
    ops::{reader::Intake, response::Source},
    request::{Request, Response},
    spec::{ModelKey, ServiceSpec},
};

/// A request keeps the service that it started with, and so the same versions from first op to last.
pub struct Service {
    graphs: Vec<Graph>,
}

impl Service {
    /// `version` has every model that the service uses. With errors in `report`, the service must not be run.
    pub fn bind(spec: &ServiceSpec, version: &dyn Fn(&ModelKey) -> Arc<Version>, report: &mut Report) -> Self {
        Self { graphs: spec.workflows.iter().map(|workflow| bind::graph(workflow, version, report)).collect() }
    }

    /// The tensors that a request must supply. One that feeds several models is listed for each.
    pub fn intakes(&self) -> impl Iterator<Item = &Intake> {
        self.graphs.iter().flat_map(|graph| &graph.readers).flat_map(|(_, intakes)| intakes)
    }

    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.graphs.iter().flat_map(|graph| &graph.response.1)
    }

    pub async fn run(&self, request: &Request) -> Result<Response> {
        let (mut response, mut runs) = (Response::default(), SmallVec::new());
        self.read(request, &mut runs)?;
        for (graph, run) in self.graphs.iter().zip(&mut runs) {
            graph.finish(request, run, &mut response).await?;
        }
        Ok(response)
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
            bail!(InvalidInput, "tensor {} {problem}; the inputs are {}", quote(name), list(self.intakes()));
        }
        for (position, fetch) in request.fetches.iter().enumerate() {
            if request.fetches[..position].contains(fetch) {
                bail!(InvalidInput, "fetch {} is named twice; name it once", quote(fetch));
            }
            if self.sources().all(|source| source.offer(fetch).is_none()) {
                let known = self.sources().flat_map(|source| &source.offers).map(|offer| format!("{:?}", offer.alias));
                bail!(InvalidInput, "there is no output {} to fetch; the outputs are {}", quote(fetch), list(known));
            }
        }
        Ok(())
    }
}
