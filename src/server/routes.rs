//! What each HTTP and gRPC request means: a page of our own, the plain route, a call of KServe's, or one of Paddle's.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use http::{HeaderName, HeaderValue};

use super::{
    body::RequestBody,
    call::{self, Call, Format},
    context::Context,
    exchange::{Exchange, JSON, Message, TEXT, grpc_failure, grpc_reply, page, reply, set_status},
    head::{Head, Reply},
    kserve, pipeline, plain,
};
use crate::{
    error::{Error, Result, bail, error, quote},
    spec::Speaks,
    wire::{compression::Compression, status},
};

pub async fn route(
    context: &Arc<Context>,
    speaks: Speaks,
    over_limit: bool,
    head: &Head<'_>,
    body: RequestBody,
) -> Reply {
    let is_grpc = head.is_http2 && head.header("content-type").is_some_and(|kind| kind.starts_with("application/grpc"));
    let mut exchange = Exchange { context, head, is_grpc, over_limit, body };
    let reply = match head.path {
        _ if speaks == Speaks::METRICS || !(if is_grpc { speaks.grpc } else { speaks.http }) => {
            own_page(&exchange, speaks)
        }
        path if is_grpc && kserve::grpc::has(path) => kserve::grpc::route(context, &mut exchange).await,
        path if !is_grpc && kserve::http::has(path) => kserve::http::route(&mut exchange).await,
        "/health" | "/ready" | "/status" | "/metrics" => own_page(&exchange, speaks),
        path if !is_grpc && plain::has(context, path) => Box::pin(plain::route(&mut exchange)).await,
        path if pipeline::has(context, path, is_grpc) => Box::pin(pipeline::route(&mut exchange)).await,
        _ => paddle(&mut exchange).await.unwrap_or_else(|error| failure(&error, is_grpc)),
    };
    exchange.finish(reply)
}

/// Or why this port does not serve the request.
fn own_page(&Exchange { context, head, is_grpc, .. }: &Exchange, speaks: Speaks) -> Reply {
    let outcome = match head.path {
        "/health" => Ok(page(TEXT, "OK\n".into())),
        "/ready" => context.readiness().map(|()| page(TEXT, "OK\n".into())),
        "/status" => Ok(page(JSON, format!("{:#}\n", status_page(context)))),
        "/metrics" | "/metrics/" if speaks == Speaks::METRICS => {
            Ok(page(HeaderValue::from_static("text/plain; version=0.0.4"), context.runtime.prometheus()))
        }
        _ if speaks == Speaks::METRICS => {
            Err(error!(NoService, "this port serves /metrics, /health, /ready and /status"))
        }
        "/metrics" => {
            Err(error!(NoService, "/metrics is on --metrics-port, or on --prometheus_port with --enable_prometheus"))
        }
        _ if is_grpc => Err(error!(NoService, "this is --http-port; send gRPC to --grpc-port")),
        _ => Err(error!(NoService, "this is --grpc-port; send HTTP to --http-port")),
    };
    outcome.unwrap_or_else(|error| failure(&error, is_grpc))
}

fn failure(error: &Error, is_grpc: bool) -> Reply {
    if is_grpc { grpc_failure(error, status::of(error.kind).grpc) } else { http_failure(error) }
}

fn status_page(context: &Context) -> serde_json::Value {
    let mut status = context.runtime.status();
    status["ready"] = context.readiness().is_ok().into();
    status["connections"] = context.connections.load(Relaxed).into();
    status["buffered_bytes"] = context.budget.held().into();
    status
}

async fn paddle(exchange: &mut Exchange<'_>) -> Result<Reply> {
    let log_id = exchange.header("log-id").and_then(|text| text.parse().ok()).unwrap_or(0);
    let call = read_call(exchange, log_id).await.map_err(|error| exchange.context.refused(error, log_id))?;
    let (debug, format) = (call.debug, call.format);
    let answer = call::serve(exchange.context, call).await?;
    Ok(match () {
        _ if exchange.is_grpc => grpc_reply(answer.body, answer.compression),
        _ if debug => page(TEXT, answer.trace),
        _ => {
            // Paddle's client compares the reply's type with the one that it sent.
            let kind = exchange.header("content-type").filter(|_| format == Format::Protobuf);
            reply(kind.and_then(|kind| kind.parse().ok()).unwrap_or(JSON), answer.body, answer.compression)
        }
    })
}

async fn read_call<'a>(exchange: &mut Exchange<'a>, log_id: u64) -> Result<Call<'a>> {
    exchange.context.admit(exchange.over_limit)?;
    let path = exchange.head.path;
    let Some((service, method)) = path.trim_matches('/').split_once('/') else {
        bail!(
            NoService,
            "there is no page {}; POST to /predict, /GeneralModelService/inference or /v2/models/NAME/infer, or GET /health, /ready or /status",
            quote(path)
        );
    };
    let debug = call::is_debug(exchange.context, service, method)?;
    let Message { body, compression, deadline, charge } = exchange.read().await?;
    let format = if exchange.is_grpc { Format::Protobuf } else { format(exchange) };
    // Paddle's clients read gzip alone.
    let accepted =
        Some(exchange.accepted_encoding()).filter(|&each| each == Compression::Gzip).unwrap_or(Compression::None);
    Ok(Call { service, debug, format, compression, accepted, deadline, log_id, body, charge })
}

/// As in brpc, whatever is not protobuf is JSON, curl's default form type included.
fn format(exchange: &Exchange) -> Format {
    let Some(kind) = exchange.header("content-type").filter(|&kind| kind != "application/json") else {
        return Format::Json;
    };
    let kind = kind.split(';').next().unwrap_or("").trim_end();
    let protobuf = ["application/proto", "application/x-protobuf", "application/protobuf"];
    if protobuf.iter().any(|known| kind.eq_ignore_ascii_case(known)) { Format::Protobuf } else { Format::Json }
}

pub fn failure_text(error: &Error) -> String {
    format!("[E{}]{}\n", status::of(error.kind).brpc, status::text(error))
}

fn http_failure(error: &Error) -> Reply {
    let mut response = page(TEXT, failure_text(error));
    set_status(&mut response, error.kind);
    response.set(HeaderName::from_static("x-bd-error-code"), status::of(error.kind).brpc.into());
    response
}
