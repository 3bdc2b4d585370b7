//! What each HTTP and gRPC request means: a page of our own, the plain route, a call of KServe's, or one of Paddle's.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use http::{HeaderName, HeaderValue, StatusCode, header::WWW_AUTHENTICATE};

use super::{
    body::RequestBody,
    call::{self, Call, Format},
    exchange::{Exchange, JSON, Message, TEXT, grpc_failure, grpc_reply, page, reply, set_status},
    guard::{Missing, Peer},
    head::{Head, Reply},
    kserve, pipeline, plain,
    state::ServerState,
    status_page,
};
use crate::{
    base::{
        error::{Error, Kind, Result, bail, error, quote},
        spec::Speaks,
    },
    codec::{compression::Compression, status},
    os::access::{Digest, Role},
};

pub async fn route(server: &Arc<ServerState>, peer: Peer, head: &Head<'_>, body: RequestBody) -> Reply {
    let is_grpc = head.is_http2 && head.header("content-type").is_some_and(|kind| kind.starts_with("application/grpc"));
    let speaks = peer.speaks;
    let over_limit = peer.over_limit;
    let mut exchange = Exchange { server, head, is_grpc, over_limit, role: Role::Anonymous, body };
    let shown = || head.header("authorization").map(|credential| Digest::of(credential.as_bytes()));
    match server.guard.role(peer, shown, "`Authorization: Bearer TOKEN`") {
        Ok(role) => exchange.role = role,
        Err(_) if peer.missing != Some(Missing::Tls) && is_health(head.path, is_grpc) => {}
        Err(error) => {
            let refusal = refuse(&exchange, speaks, server.refused(error, 0));
            return exchange.finish(refusal);
        }
    }
    let reply = match head.path {
        _ if speaks == Speaks::METRICS || !(if is_grpc { speaks.grpc } else { speaks.http }) => {
            own_page(&exchange, speaks)
        }
        path if is_grpc && kserve::grpc::has(path) => kserve::grpc::route(server, &mut exchange).await,
        path if !is_grpc && kserve::http::has(path) => kserve::http::route(&mut exchange).await,
        "/health" | "/ready" | "/status" | "/metrics" => own_page(&exchange, speaks),
        _ if status_page::is_asked_for(head) => status_page::reply(),
        path if !is_grpc && plain::has(server, path) => Box::pin(plain::route(&mut exchange)).await,
        path if pipeline::has(server, path, is_grpc) => Box::pin(pipeline::route(&mut exchange)).await,
        _ => paddle(&mut exchange).await.unwrap_or_else(|error| failure(&error, is_grpc)),
    };
    exchange.finish(reply)
}

/// All that a stranger may ask.
fn is_health(path: &str, is_grpc: bool) -> bool {
    match is_grpc {
        true => kserve::grpc::is_probe(path),
        false => matches!(path, "/health" | "/ready" | "/v2/health/live" | "/v2/health/ready"),
    }
}

/// The refusal, in the form of the route's other failures. It is the same whatever is being served.
#[cold]
fn refuse(exchange: &Exchange, speaks: Speaks, error: Error) -> Reply {
    let head = exchange.head;
    let wants_token = error.kind == Kind::Unauthenticated;
    let mut reply = match head.path {
        _ if exchange.is_grpc => return failure(&error, true),
        // The page holds no data, and asks for the token itself.
        _ if wants_token && speaks.http && status_page::is_asked_for(head) => {
            Reply { status: StatusCode::UNAUTHORIZED, ..status_page::reply() }
        }
        path if kserve::http::has(path) => kserve::http::failure(&error, None),
        path if path.split('/').nth(1) == Some("predict") => plain::failure(&error, plain::reply_format(exchange)),
        _ => http_failure(&error),
    };
    if wants_token {
        reply.set(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    reply
}

/// Or why this port does not serve the request.
fn own_page(exchange @ &Exchange { server, head, is_grpc, .. }: &Exchange, speaks: Speaks) -> Reply {
    let outcome = match head.path {
        "/health" => Ok(page(TEXT, "OK\n".into())),
        "/ready" => exchange.readiness().map(|()| page(TEXT, "OK\n".into())),
        "/status" => Ok(page(JSON, format!("{:#}\n", status_json(server)))),
        "/metrics" | "/metrics/" if speaks == Speaks::METRICS => {
            Ok(page(HeaderValue::from_static("text/plain; version=0.0.4"), server.runtime.prometheus()))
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

fn status_json(server: &ServerState) -> serde_json::Value {
    let mut status = server.runtime.status();
    status["ready"] = server.readiness().is_ok().into();
    status["connections"] = server.connections.load(Relaxed).into();
    status["buffered_bytes"] = server.budget.held().into();
    status
}

async fn paddle(exchange: &mut Exchange<'_>) -> Result<Reply> {
    let log_id = exchange.header("log-id").and_then(|text| text.parse().ok()).unwrap_or(0);
    let call = read_call(exchange, log_id).await.map_err(|error| exchange.server.refused(error, log_id))?;
    let debug = call.debug;
    let format = call.format;
    let answer = call::serve(exchange.server, call).await?;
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
    exchange.server.admit(exchange.over_limit)?;
    let path = exchange.head.path;
    let Some((service, method)) = path.trim_matches('/').split_once('/') else {
        bail!(
            NoService,
            "there is no page {}; POST to /predict, /GeneralModelService/inference or /v2/models/NAME/infer, or GET /health, /ready or /status",
            quote(path)
        );
    };
    let debug = call::is_debug(exchange.server, service, method)?;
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
