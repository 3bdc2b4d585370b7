//! The protocol of Paddle's pipelines: `POST /NAME/prediction`, and `PipelineService` over gRPC.

use std::sync::Arc;

use bytes::Bytes;
use percent_encoding::percent_decode_str;

use super::{
    driver::{self, Call, Encoded, Encoder, Protocol, Size},
    exchange::{Exchange, JSON, grpc_reply, reply},
    head::Reply,
    plain,
    state::ServerState,
};
use crate::{
    base::{
        error::{Error, Result},
        request::{Envelope, Form, Request, Response},
        spec::{DEFAULT_SERVICE, PipelineSpec},
        tensor::Name,
    },
    codec::{
        body_id::{self, Place},
        budget::Charge,
        chunks::Chunks,
        compression::Compression,
        pipeline::{self, json, protobuf},
        print_cost,
    },
    graph::Service,
    runtime::{Routes, Runtime},
};

const GRPC_PATH: &str = "/baidu.paddle_serving.pipeline_serving.PipelineService/inference";

/// Whether the path is this protocol's. Every service has `/NAME/prediction`, and a pipeline takes any word in place of
/// `prediction`, as Paddle's gateway does.
pub fn has(server: &ServerState, path: &str, is_grpc: bool) -> bool {
    if is_grpc || (path.ends_with("/inference") && !server.has_pipeline) {
        return path == GRPC_PATH;
    }
    match path.trim_matches('/').split_once('/') {
        Some((_, "prediction")) => true,
        Some((name, method)) if !name.ends_with(DEFAULT_SERVICE) && !method.contains('/') => {
            server.runtime.routes().versions(name).any(|(spec, _)| spec.pipeline.is_some())
        }
        _ => false,
    }
}

/// Returns the name of the service, if the path is that of Paddle's older WebService, which has its own messages.
fn older_service(server: &ServerState, path: &str) -> Option<Name> {
    let routes = server.has_pipeline.then(|| server.runtime.routes())?;
    let name = &routes.spec.services.first().filter(|first| first.chain.is_some())?.name;
    let named = path.trim_matches('/').strip_suffix("/prediction")?;
    (percent_decode_str(named).decode_utf8_lossy() == name.as_str()).then(|| name.clone())
}

/// Serves one request. As in Paddle, a failure is a reply like any other, with its `err_no`.
pub async fn route(exchange: &mut Exchange<'_>) -> Reply {
    if let Some(name) = older_service(exchange.server, exchange.head.path) {
        return Box::pin(plain::route_to(exchange, &name)).await;
    }
    let is_grpc = exchange.is_grpc;
    let in_path = exchange.head.path.split('/').find(|part| !part.is_empty()).unwrap_or("");
    let service = percent_decode_str(in_path).decode_utf8_lossy().into();
    let path = if is_grpc { Name::default() } else { exchange.head.path.into() };
    let mut protocol = Pipeline { service, is_grpc, path, ..Pipeline::default() };
    let message = exchange.read().await;
    let outcome = driver::serve(exchange.server, &mut protocol, message, &mut exchange.observation).await;
    let (body, compression) = match outcome {
        Ok(Encoded { body, compression, .. }) => (body, compression),
        Err(error) => {
            let usual = || write(pipeline::Reply::failure(&error), is_grpc).unwrap_or_default();
            (protocol.own_failure(&error).unwrap_or_else(usual), Compression::None)
        }
    };
    if is_grpc { grpc_reply(body, compression) } else { reply(JSON, body, compression) }
}

#[derive(Default)]
struct Pipeline {
    /// HTTP names the service in the path, and gRPC in the body.
    service: Name,
    is_grpc: bool,
    wants_tensors: bool,
    /// The path and the body are kept until the service is known, whose script may want the message as it came.
    path: Name,
    body: Bytes,
    envelope: Option<Arc<Envelope>>,
    /// The number in a body that could not be decoded.
    log_id: u64,
}

impl Pipeline {
    /// Returns the reply that the script's response op made for this failure.
    fn own_failure(&self, error: &Error) -> Option<Chunks> {
        let (code, reply) = self.envelope.as_ref()?.reply.get()?;
        (*code == error.kind.pipeline_code()).then(|| chunk(reply.clone()))
    }
}

impl Protocol for Pipeline {
    type ReplyInfo = ();

    fn resolves_first(&self) -> bool {
        false
    }

    fn names_service(&self) -> bool {
        !self.is_grpc
    }

    fn log_id(&self) -> u64 {
        self.log_id
    }

    fn resolve(&self, runtime: &Runtime, routes: &Routes) -> Result<Arc<Service>> {
        let first = routes.spec.services.first().and_then(|first| first.pipeline.as_ref());
        // A pipeline that has no name answers to any.
        let is_default = self.service.is_empty() || first.is_some_and(|pipeline| pipeline.is_nameless);
        runtime.service(routes, if is_default { DEFAULT_SERVICE } else { &self.service }).cloned()
    }

    fn size(&self, length: usize) -> Size {
        Size::new(length, true)
    }

    fn decode(&mut self, body: Bytes, _: Option<&Service>, charge: &mut Charge) -> Result<Request> {
        let read = if self.is_grpc { protobuf::read(&body, charge) } else { json::read(&body, charge) };
        let place = if self.is_grpc { Place::ProtobufField(6) } else { Place::JsonKey("logid") };
        let read = read.inspect_err(|error| self.log_id = body_id::find_log_id(&body, place, error, charge))?;
        if self.is_grpc {
            self.service = read.service;
        }
        self.wants_tensors = read.wants_tensors;
        self.body = body;
        Ok(read.request)
    }

    /// Turns the texts that this protocol carries into the tensors that a model's service declares.
    async fn prepare(&mut self, call: &mut Call<'_>) -> Result<()> {
        let request = std::mem::take(&mut self.body);
        let has_own_ops = |spec: &PipelineSpec| spec.request_op().or(spec.response_op()).is_some();
        if call.service.spec().pipeline.as_ref().is_some_and(has_own_ops) {
            let envelope = Envelope { path: self.path.clone(), request, ..Envelope::default() };
            call.request.form = Form::Message(self.envelope.insert(envelope.into()).clone());
        } else if call.service.has_typed_inputs() {
            drop(request);
            let is_heavy = Size::new(call.request.memory(), true).is_heavy_to_read(Compression::None);
            let service = call.service.clone();
            let feeds = std::mem::take(&mut call.request.feeds);
            let parse = move || service.parse_texts(&feeds);
            call.request.feeds = driver::run(is_heavy, call.admission.deadline, parse).await?;
            call.charge.add(call.request.memory())?;
        }
        Ok(())
    }

    fn encoder(&mut self, response: Response, _: &Call) -> Result<(Size, impl Encoder<()> + use<>)> {
        let &mut Self { is_grpc, wants_tensors, .. } = self;
        let size = Size::new(response.memory(), true);
        let size =
            if is_grpc && wants_tensors { size } else { size.printing(response.tensors().map(print_cost::in_json)) };
        let own = self.envelope.as_ref().and_then(|envelope| envelope.reply.get()).map(|reply| reply.1.clone());
        let size = own.as_ref().map_or(size, |own| Size::new(own.len(), false));
        Ok((size, move || match own {
            Some(own) => Ok((chunk(own), ())),
            None => Ok((write(pipeline::Reply::new(response, wants_tensors)?, is_grpc)?, ())),
        }))
    }
}

fn chunk(bytes: Bytes) -> Chunks {
    let mut chunks = Chunks::default();
    chunks.push(bytes);
    chunks
}

fn write(reply: pipeline::Reply, is_grpc: bool) -> Result<Chunks> {
    if is_grpc { protobuf::write(reply) } else { json::write(reply) }
}
