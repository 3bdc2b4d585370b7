//! Runs a pipeline, whose stages pass records on. Each stage starts as soon as its sources have finished.

mod recorder;

use std::sync::Arc;

use futures_util::{StreamExt, stream::FuturesUnordered};

use self::recorder::Recorder;
use super::Bindings;
use crate::{
    base::{
        error::{Error, Report, Result, bail, error, list, quote},
        record::Record,
        request::{NodeOutput, Request, RequestContext, Response, Span, epoch_micros},
        spec::{PipelineSpec, StageSpec},
        tensor::{Signature, TensorInfo},
    },
    graph::ops::{limiter::Limiter, stage::Stage},
};

pub struct Pipeline {
    spec: PipelineSpec,
    stages: Vec<Stage>,
    persistent: Arc<Persistent>,
}

/// The state of a pipeline that survives a reload of its models.
struct Persistent {
    limiter: Limiter,
    recorder: Option<Recorder>,
}

impl Pipeline {
    /// Binds the stages. Returns `None` after adding an error to `report`.
    pub fn bind(spec: &PipelineSpec, bindings: &Bindings, report: &mut Report) -> Option<Self> {
        let stage = |own: &StageSpec| {
            let stage = Stage::new(own, bindings.version, &bindings.metrics, bindings.reactor);
            report.keep(stage.map_err(|error| own.origin.locate(error.about(format_args!("op {:?}", own.name)))))
        };
        let stages: Vec<Option<Stage>> = spec.stages.iter().map(stage).collect();
        let before = bindings.before.and_then(|before| before.pipeline.as_ref()).filter(|before| before.spec == *spec);
        let persistent = match before {
            Some(before) => before.persistent.clone(),
            None => Arc::new(Persistent {
                limiter: Limiter::new(spec.max_in_flight, "the pipeline's `worker_num`"),
                recorder: report.keep(Recorder::start(spec))?,
            }),
        };
        let pipeline = Self { spec: spec.clone(), stages: stages.into_iter().collect::<Option<_>>()?, persistent };
        pipeline.check_wiring(report);
        Some(pipeline)
    }

    /// Reports missing or mismatched inputs at load. It checks a stage only if it and its sources have signatures.
    fn check_wiring(&self, report: &mut Report) {
        for (spec, stage) in self.spec.stages.iter().zip(&self.stages) {
            let sources: Option<Vec<&Signature>> =
                spec.sources.iter().map(|&source| self.stages[source?].signature()).collect();
            let Some((own, sources)) = stage.signature().zip(sources) else { continue };
            let given = || sources.iter().flat_map(|source| &source.outputs);
            for input in &own.inputs {
                let problem = match given().filter(|output| output.name == input.name).collect::<Vec<_>>()[..] {
                    [output] if output.may_match(input) => continue,
                    [output] => format!("gets {output}; make the shapes agree"),
                    [] => format!(
                        "its input ops give {}; name one, as in `feed_from: {{{}: OUTPUT}}`",
                        list(given()),
                        input.name
                    ),
                    _ => "two of its input ops give that; keep one in their `fetch_list`".into(),
                };
                report.error(&spec.origin, format!("op {:?} takes {input}, but {problem}", spec.name));
            }
        }
    }

    fn is_last(&self, index: usize) -> bool {
        !self.spec.stages.iter().any(|other| other.sources.contains(&Some(index)))
    }

    /// Returns the pipeline's inputs and outputs, as far as the models of this runtime show them.
    pub fn signature(&self) -> Signature {
        let mut signature = Signature::default();
        for (index, (spec, stage)) in self.spec.stages.iter().zip(&self.stages).enumerate() {
            let Some(own) = stage.signature() else { continue };
            let given = spec.sources.iter().flatten().filter_map(|&source| self.stages[source].signature());
            let known: Vec<&TensorInfo> = given.flat_map(|source| &source.outputs).chain(&signature.inputs).collect();
            let is_new =
                |info: &&TensorInfo| spec.sources.contains(&None) && known.iter().all(|other| other.name != info.name);
            let new: Vec<TensorInfo> = own.inputs.iter().filter(is_new).cloned().collect();
            signature.inputs.extend(new);
            signature.outputs.extend(own.outputs.iter().filter(|_| self.is_last(index)).cloned());
        }
        signature
    }

    pub async fn answer(&self, request: &Request) -> Result<Response> {
        let Persistent { limiter, recorder } = &*self.persistent;
        let sent = Record::of_feeds(&request.feeds)?;
        let start = epoch_micros();
        let context = request.context.numbered();
        let _place = limiter.enter(1).await?;
        let mut spans = Vec::new();
        let mut tries = self.spec.tries;
        let outcome = loop {
            let outcome = self.run(&sent, context, &mut spans).await;
            tries -= 1;
            if tries == 0 || !outcome.as_ref().is_err_and(|error| request.context.may_retry(error)) {
                break outcome;
            }
        };
        recorder.iter().for_each(|recorder| recorder.record(context, start, &spans, outcome.is_ok()));
        let spans = if request.profile || request.debug { spans } else { Vec::new() };
        Ok(Response { outputs: self.respond(request, outcome?)?, spans, is_from_cache: false })
    }

    /// Runs all the stages once, and returns the result of each.
    async fn run(&self, sent: &Record, context: RequestContext, spans: &mut Vec<Span>) -> Result<Vec<Option<Record>>> {
        let specs = &self.spec.stages;
        // Several stages must not borrow the caller's thread, or they could not run in parallel.
        let context = RequestContext { lends_thread: context.lends_thread && specs.len() == 1, ..context };
        let mut results = vec![None::<Record>; specs.len()];
        let mut running = FuturesUnordered::new();
        let mut ended = None;
        loop {
            for (index, spec) in specs.iter().enumerate() {
                // A stage starts when the last of its sources ends.
                let is_due = spec.sources.contains(&ended)
                    && spec.sources.iter().flatten().all(|&source| results[source].is_some());
                if is_due {
                    let record = |source: &Option<usize>| source.map_or(Some(sent), |source| results[source].as_ref());
                    let inputs = spec.sources.iter().filter_map(record);
                    let start = epoch_micros();
                    let run = self.stages[index].run(inputs.cloned().collect(), context);
                    running.push(async move { (index, start, run.await) });
                }
            }
            let Some((index, start, outcome)) = running.next().await else { return Ok(results) };
            let node = specs[index].name.clone();
            spans.push(Span { node: node.clone(), start, end: epoch_micros(), description: String::new() });
            // An op's own error for its client is passed on unchanged.
            let named = |error: Error| {
                if error.kind.is_op_defined() { error } else { error.about(format_args!("op {node:?}")) }
            };
            results[index] = Some(outcome.map_err(named)?);
            ended = Some(index);
        }
    }

    fn respond(&self, request: &Request, results: Vec<Option<Record>>) -> Result<Vec<NodeOutput>> {
        let last = || results.iter().flatten().enumerate().filter(|(index, _)| self.is_last(*index));
        let names = || last().flat_map(|(_, result)| result.names());
        if let Some(name) = request.fetches.iter().find(|name| names().all(|own| own != *name)) {
            bail!(InvalidInput, "there is no output {} to fetch; the outputs are {}", quote(name), list(names()));
        }
        let output = |(index, result): (usize, &Record)| {
            let wanted = result.names().filter(|name| request.fetches.is_empty() || request.fetches.contains(name));
            let node = self.spec.stages[index].name.clone();
            let tensors = wanted.map(|name| result.fetch(name)).collect::<Result<_>>();
            Ok(NodeOutput { tensors: tensors.map_err(|error| error!(Op, "op {node:?}: {error}"))?, node })
        };
        last().map(output).collect()
    }

    pub fn status(&self) -> serde_json::Value {
        let source = |source: &Option<usize>| source.map_or("request", |index| &self.spec.stages[index].name);
        let stage = |spec: &StageSpec| serde_json::json!({"name": &*spec.name, "input_ops": spec.sources.iter().map(source).collect::<Vec<_>>()});
        let limiter = &self.persistent.limiter;
        let stages = self.spec.stages.iter().map(stage).collect::<Vec<_>>();
        serde_json::json!({"ops": stages, "inside": limiter.taken(), "waiting": limiter.waiting()})
    }
}
