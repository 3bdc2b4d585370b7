//! Runs a workflow whose names are all resolved, so that tensors pass between its nodes through numbered slots.

use std::{borrow::Cow, ops::Range, sync::Arc};

use futures_util::{
    FutureExt, StreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use smallvec::SmallVec;

use crate::{
    base::{
        details::{Caller, ReplyDetails},
        error::{Error, Kind, Result, list},
        request::{Part, Request, RequestContext, Response, Span, epoch_micros},
        tensor::{Name, Tensor},
        trace,
    },
    engine::answers::Answer,
    graph::ops::{
        DeviceUse, Op, Scope,
        pool::Reservation,
        reader::{self, InputBinding},
        response::Source,
    },
};

#[derive(Default)]
pub struct Graph {
    pub readers: Vec<(Name, Vec<InputBinding>)>,
    /// The steps, grouped into stages. The steps of one stage run at the same time.
    pub stages: Vec<Vec<Step>>,
    pub response: (Name, Vec<Source>),
    pub slots: usize,
    /// Where each slot's tensor is best left. It is empty until [`place_tensors`](Self::place_tensors) finds a GPU.
    places: Vec<Place>,
}

/// Where a tensor is best left for those who read it. Of several readers' places, the greatest holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Device,
    /// Wherever the request prefers its outputs.
    AsAsked,
    Host,
}

pub struct Step {
    /// Whether the step's errors name its node.
    pub is_named: bool,
    pub node: Name,
    pub op: Box<dyn Op>,
    pub inputs: Vec<Wire>,
    pub outputs: Range<usize>,
}

/// The connection of one of a step's inputs to the slot that holds its tensor.
pub struct Wire {
    pub slot: usize,
    /// Whether the reader fills the slot. Such a tensor is already checked and has one consumer, so it can be moved.
    pub from_reader: bool,
}

/// The state of one request in one graph.
#[derive(Clone, Default)]
pub struct Run {
    slots: SmallVec<[Option<Tensor>; 2]>,
    spans: Vec<Span>,
    details: Option<Box<ReplyDetails>>,
}

impl Graph {
    /// Decides which steps leave their outputs on the GPU. Returns whether the request's inputs may be there too.
    pub fn place_tensors(&mut self) -> bool {
        let steps = || self.stages.iter().flatten();
        if steps().all(|step| step.op.device_use() != DeviceUse::Runs) {
            return false;
        }
        let mut places = vec![Place::Device; self.slots];
        self.response
            .1
            .iter()
            .flat_map(|source| &source.outputs)
            .for_each(|output| places[output.slot] = Place::AsAsked);
        for step in steps().rev() {
            let needed = match step.op.device_use() {
                DeviceUse::None => Place::Host,
                DeviceUse::PassesOn => places[step.outputs.start],
                DeviceUse::Runs => Place::Device,
            };
            step.inputs.iter().for_each(|wire| places[wire.slot] = needed.max(places[wire.slot]));
        }
        self.places = places;
        self.readers.iter().flat_map(|reader| &reader.1).all(|input| self.places[input.slot] == Place::Device)
    }

    /// Returns `context`, with the preference for where `step` leaves its outputs.
    fn context_of<'a>(&self, step: &Step, context: &'a RequestContext) -> Cow<'a, RequestContext> {
        let place = self.places.get(step.outputs.clone()).and_then(|places| places.iter().max());
        let prefers_device = match place {
            None | Some(Place::Host) => false,
            Some(place) => {
                step.op.device_use() == DeviceUse::Runs && (*place == Place::Device || context.prefers_device)
            }
        };
        let mut own = Cow::Borrowed(context);
        if prefers_device != context.prefers_device {
            own.to_mut().prefers_device = prefers_device;
        }
        own
    }

    /// Runs the readers, marking in `used` the feeds that they took.
    pub fn read(&self, request: &Request, run: &mut Run, used: &mut [bool]) -> Result<()> {
        (0..self.slots).for_each(|_| run.slots.push(None));
        for (node, input_bindings) in &self.readers {
            let start = clock(request);
            for binding in input_bindings {
                let (position, tensor) = binding.read(&request.feeds)?;
                position.into_iter().for_each(|position| used[position] = true);
                run.slots[binding.slot] = Some(tensor);
            }
            if let Some(start) = start {
                let slots = &run.slots;
                let made = input_bindings.iter().filter_map(|each| Some((&each.info.name, slots[each.slot].as_ref()?)));
                run.spans.push(span(request, node, start, made));
            }
        }
        Ok(())
    }

    /// Runs the steps after the readers, and adds the outputs and spans to `response`. No step may be decoupled.
    pub async fn finish(&self, request: &Request, run: &mut Run, response: &mut Response) -> Result<()> {
        self.advance(0, request, &request.context, run).await?;
        self.respond(request, run, response);
        Ok(())
    }

    /// Runs the steps after the readers. Each answer of a decoupled step runs the steps after it by itself.
    pub fn stream<'a>(&'a self, request: &'a Request, run: Run) -> BoxStream<'a, Part<Response>> {
        let mut context = request.context.clone();
        if self.stages.len() > 1 {
            // A model that streams for this request must not wait for its reader while that waits for the same model.
            let mut details = context.to_details();
            details.callers.push(Caller::Ensemble(context.clone().numbered().data_id));
            context.details = Some(Arc::new(details));
        }
        self.stream_from(0, request, context, run)
    }

    fn stream_from<'a>(
        &'a self,
        first: usize,
        request: &'a Request,
        context: RequestContext,
        mut run: Run,
    ) -> BoxStream<'a, Part<Response>> {
        let only = |outcome| stream::iter([Part::last(outcome)]).boxed();
        let start = async move {
            let position = self.advance(first, request, &context, &mut run).await?;
            let Some(step) = self.stages.get(position).map(|stage| &stage[0]) else {
                let mut response = Response::default();
                self.respond(request, &mut run, &mut response);
                return Ok(only(Ok(response)));
            };
            let op = step.op.streaming().expect("a decoupled op streams");
            let inputs = step.inputs(&mut run)?;
            let mut own = context.clone();
            let mut traced = own.enter_step(&step.node);
            let mut parts = op.stream(inputs, &request.fetches, own);
            if traced.is_some() {
                let mut failure = None;
                let mut inner = parts;
                let watched = stream::poll_fn(move |cx| {
                    let next = std::task::ready!(inner.poll_next_unpin(cx));
                    failure = failure.or(next.as_ref().and_then(|part| trace::failure_of(&part.outcome)));
                    if let Some(span) = traced.take_if(|_| next.as_ref().is_none_or(|part| part.is_last)) {
                        span.end(failure);
                    }
                    next.into()
                });
                parts = watched.boxed();
            }
            let rest = move |Part { outcome, is_last }: Part<Answer>| match outcome {
                Ok(Answer { tensors, details }) => {
                    let mut run = Run { details, ..run.clone() };
                    run.store(step, tensors.into());
                    let parts = self.stream_from(position + 1, request, context.clone(), run);
                    parts.map(move |part| Part { is_last: is_last && part.is_last, ..part }).boxed()
                }
                Err(error) => stream::iter([Part { outcome: Err(step.blame(error)), is_last }]).boxed(),
            };
            Ok(parts.flat_map(rest).boxed())
        };
        start.map(move |parts| parts.unwrap_or_else(|error| only(Err(error)))).flatten_stream().boxed()
    }

    /// Runs the stages from `first` up to the next that is decoupled, or to the end. Returns the position reached.
    async fn advance(&self, first: usize, request: &Request, context: &RequestContext, run: &mut Run) -> Result<usize> {
        let reservation = &Reservation::default();
        for (position, stage) in self.stages.iter().enumerate().skip(first) {
            match &stage[..] {
                [step] if step.op.streaming().is_none() => {
                    let context = self.context_of(step, context);
                    let outputs = step.run(step.inputs(run)?, request, &context, reservation).await?;
                    run.store(step, outputs);
                }
                [step] if step.op.is_decoupled() => return Ok(position),
                [step] => Box::pin(step.run_alone(request, context, run)).await?,
                steps => Box::pin(self.run_together(steps, request, context, reservation, run)).await?,
            }
        }
        Ok(self.stages.len())
    }

    /// Runs the steps of one stage at the same time.
    async fn run_together(
        &self,
        steps: &[Step],
        request: &Request,
        context: &RequestContext,
        reservation: &Reservation,
        run: &mut Run,
    ) -> Result<()> {
        // They must not borrow the caller's thread, or they would run in turn.
        let own = |step| RequestContext { lends_thread: false, ..self.context_of(step, context).into_owned() };
        let contexts: Vec<RequestContext> = steps.iter().map(own).collect();
        let runs =
            steps.iter().zip(&contexts).map(|(step, own)| Ok(step.run(step.inputs(run)?, request, own, reservation)));
        let outputs = try_join_all(runs.collect::<Result<Vec<_>>>()?).await?;
        steps.iter().zip(outputs).for_each(|(step, outputs)| run.store(step, outputs));
        Ok(())
    }

    fn respond(&self, request: &Request, run: &mut Run, response: &mut Response) {
        response.details = run.details.take();
        let (node, sources) = &self.response;
        let start = clock(request);
        let before = response.outputs.len();
        response.outputs.reserve_exact(sources.len());
        sources.iter().for_each(|source| source.respond(&request.fetches, &run.slots, &mut response.outputs));
        if let Some(start) = start {
            let sent = response.outputs[before..].iter().flat_map(|output| &output.tensors);
            let own = span(request, node, start, sent.map(|fetched| (&fetched.alias, &fetched.tensor)));
            response.spans.extend(run.spans.drain(..).chain([own]));
        }
    }
}

impl Step {
    /// Returns the error of the step's op as a client gets it.
    #[cold]
    pub fn blame(&self, error: Error) -> Error {
        // A Python model's own error reaches the client in exactly its words.
        if self.is_named && !matches!(error.kind, Kind::Model(_)) {
            error.about(format_args!("node {:?}", self.node))
        } else {
            error
        }
    }

    fn inputs(&self, run: &mut Run) -> Result<Vec<Tensor>> {
        let mut inputs = Vec::with_capacity(self.inputs.len());
        for (wire, info) in self.inputs.iter().zip(&self.op.signature().inputs) {
            let slot = &mut run.slots[wire.slot];
            let tensor =
                if wire.from_reader { slot.take() } else { slot.clone() }.expect("a step runs after its dependencies");
            if !wire.from_reader {
                let checked = reader::check_shape(info, tensor.shape()).and_then(|()| reader::check_lod(info, &tensor));
                checked.map_err(|error| {
                    error.about(format_args!("node {:?}: input {:?} from the node before", self.node, info.name))
                })?;
            }
            inputs.push(tensor);
        }
        Ok(inputs)
    }

    async fn run(
        &self,
        inputs: Vec<Tensor>,
        request: &Request,
        context: &RequestContext,
        reservation: &Reservation,
    ) -> Result<Outputs> {
        let scope = Scope { context, reservation };
        let outputs = if context.span.is_some() || wants_spans(request) {
            Box::pin(self.run_timed(inputs, request, scope)).await
        } else {
            self.op.run(inputs, scope).await.map(Outputs::from)
        };
        outputs.map_err(|error| self.blame(error))
    }

    /// Runs the op for a request that is traced or wants spans.
    async fn run_timed(&self, inputs: Vec<Tensor>, request: &Request, scope: Scope<'_>) -> Result<Outputs> {
        let start = clock(request);
        let mut context = scope.context.clone();
        let traced = if self.op.has_span() { context.enter_step(&self.node) } else { None };
        let tensors = self.op.run(inputs, Scope { context: &context, ..scope }).await;
        trace::end(traced, &tensors);
        let tensors = tensors?;
        let made = self.op.signature().outputs.iter().map(|info| &info.name).zip(&tensors);
        let span = start.map(|start| Box::new(span(request, &self.node, start, made)));
        Ok(Outputs { tensors, span })
    }

    /// Runs a streaming op that is not decoupled. It is the only step of its graph, and takes the fetches.
    async fn run_alone(&self, request: &Request, context: &RequestContext, run: &mut Run) -> Result<()> {
        let op = self.op.streaming().expect("the caller has checked");
        let inputs = self.inputs(run)?;
        let mut own = context.clone();
        let traced = own.enter_step(&self.node);
        let part = op.stream(inputs, &request.fetches, own).next().await;
        let answer = part.expect("an op that is not decoupled closes a request with its answer").outcome;
        trace::end(traced, &answer);
        let Answer { tensors, details } = answer.map_err(|error| self.blame(error))?;
        run.details = details;
        run.store(self, tensors.into());
        Ok(())
    }
}

/// What a step has made, with its span if the request wants those.
struct Outputs {
    tensors: Vec<Tensor>,
    span: Option<Box<Span>>,
}

impl From<Vec<Tensor>> for Outputs {
    fn from(tensors: Vec<Tensor>) -> Self {
        Self { tensors, span: None }
    }
}

impl Run {
    /// Returns the tensors in the slots. Right after [`Graph::read`], those are the request's inputs.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.slots.iter().flatten().filter(|tensor| !tensor.is_absent())
    }

    fn store(&mut self, step: &Step, Outputs { tensors, span }: Outputs) {
        self.slots[step.outputs.clone()].iter_mut().zip(tensors).for_each(|(slot, output)| *slot = Some(output));
        if let Some(span) = span {
            self.spans.push(*span);
        }
    }
}

fn wants_spans(request: &Request) -> bool {
    request.profile || request.debug
}

/// Returns the time in microseconds since the epoch, if the request wants spans.
fn clock(request: &Request) -> Option<i64> {
    wants_spans(request).then(epoch_micros)
}

#[cold]
fn span<'a>(request: &Request, node: &Name, start: i64, made: impl Iterator<Item = (&'a Name, &'a Tensor)>) -> Span {
    let end = epoch_micros();
    let describe = || list(made.map(|(name, tensor)| format!("{name} {} {:?}", tensor.dtype(), tensor.shape())));
    Span { node: node.clone(), start, end, description: request.debug.then(describe).unwrap_or_default() }
}
