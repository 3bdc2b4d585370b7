//! The protocol of Paddle's pipelines: `POST /NAME/prediction`, and `PipelineService` over gRPC.

use std::sync::Arc;

use percent_encoding::percent_decode_str;

use super::{
    exchange::{Exchange, JSON, Message, grpc_reply, reply},
    head::Reply,
    state::ServerState,
    work,
};
use crate::{
    base::error::{Error, Result},
    codec::{
        chunks::Chunks,
        compression::Compression,
        pipeline::{self, Call, json, protobuf},
    },
    graph::Service,
    runtime::{DEFAULT_SERVICE, Routes, Target},
};

const GRPC_PATH: &str = "/baidu.paddle_serving.pipeline_serving.PipelineService/inference";

/// Every service has `prediction`. A pipeline takes any word there, as Paddle's gateway does.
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

/// As in Paddle, a failure is a reply like any other, with its `err_no`.
pub async fn route(exchange: &mut Exchange<'_>) -> Reply {
    let write = if exchange.is_grpc { protobuf::write } else { json::write };
    let (body, compression) = serve(exchange, write)
        .await
        .unwrap_or_else(|error| (write(pipeline::Reply::failure(&error)).unwrap_or_default(), Compression::None));
    if exchange.is_grpc { grpc_reply(body, compression) } else { reply(JSON, body, compression) }
}

/// Every failure is counted and logged by the time this returns.
async fn serve(
    exchange: &mut Exchange<'_>,
    write: fn(pipeline::Reply) -> Result<Chunks>,
) -> Result<(Chunks, Compression)> {
    let server = exchange.server;
    let is_grpc = exchange.is_grpc;
    let accepted = exchange.accepted_encoding();
    let refuse = |error: Error| server.refused(error, 0);
    let Message { body, compression, deadline, mut charge } = exchange.read().await.map_err(refuse)?;
    let mut admission = server.runtime.admit(deadline).map_err(refuse)?;
    let heavy = work::is_heavy_to_read(body.len(), true, compression);
    let decode = move || {
        let body = compression.inflate(body, &mut charge)?;
        Ok((if is_grpc { protobuf::read(&body, &mut charge) } else { json::read(&body, &mut charge) }?, charge))
    };
    let (Call { service, mut request, wants_tensors }, charge) =
        work::run(heavy, admission.deadline, decode).await.map_err(refuse)?;

    let in_path = exchange.head.path.split('/').find(|part| !part.is_empty()).unwrap_or("");
    let name = if is_grpc { service.as_str().into() } else { percent_decode_str(in_path).decode_utf8_lossy() };
    let service = find(server, &admission.take_routes(), &name).map_err(refuse)?;
    if service.has_typed_inputs() {
        let typed = service.clone();
        let feeds = std::mem::take(&mut request.feeds);
        request.feeds =
            work::run(heavy, admission.deadline, move || typed.parse_texts(&feeds)).await.map_err(refuse)?;
    }
    let response = server.runtime.infer(&admission, Target::Found(&service), &mut request).await?;
    let tensors = response.outputs.iter().flat_map(|output| &output.tensors);
    let heavy = work::is_heavy_to_write(tensors.map(|fetched| fetched.tensor.data().memory()).sum(), true, accepted);
    let encode = move || Ok(work::seal(write(pipeline::Reply::new(response, wants_tensors)?)?, accepted, charge));
    work::run(heavy, admission.deadline, encode).await.map_err(|error| server.refused(error, request.context.log_id))
}

/// A pipeline that has no name answers to any.
fn find(server: &ServerState, routes: &Routes, name: &str) -> Result<Arc<Service>> {
    let is_any =
        routes.spec.services.first().and_then(|first| first.pipeline.as_ref()).is_some_and(|own| own.is_nameless);
    server.runtime.service(routes, if is_any || name.is_empty() { DEFAULT_SERVICE } else { name }).cloned()
}
