//! What each HTTP and gRPC request means.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use http::{
    HeaderMap, HeaderValue, Request, Response, StatusCode, Version,
    header::{ACCEPT_ENCODING, AsHeaderName, CONNECTION, CONTENT_ENCODING, CONTENT_TYPE, HeaderName, RETRY_AFTER},
    request::Parts,
};
use hyper::body::{Body, Incoming};

use super::{
    body::{self, ReplyBody},
    call::{self, Call, Format},
    context::Context,
};
use crate::{
    error::{Error, Kind, Result, bail, error, quote},
    wire::{chunks::Chunks, compression::Compression, grpc, status},
};

const TEXT: HeaderValue = HeaderValue::from_static("text/plain; charset=utf-8");
const JSON: HeaderValue = HeaderValue::from_static("application/json");
const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
const GZIP: HeaderValue = HeaderValue::from_static("gzip");
const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
const TIMEOUT: HeaderName = HeaderName::from_static("x-timeout-ms");
const LOG_ID: HeaderName = HeaderName::from_static("log-id");

#[derive(Clone, Copy, PartialEq)]
pub enum Port {
    Main,
    Metrics,
}

pub async fn route(context: &Context, port: Port, over_limit: bool, request: Request<Incoming>) -> Response<ReplyBody> {
    let (head, body) = request.into_parts();
    let is_grpc = head.version == Version::HTTP_2
        && header(&head, CONTENT_TYPE).is_some_and(|kind| kind.starts_with("application/grpc"));
    let page = |kind, text: String| Ok(reply(kind, text.into_bytes().into()));
    let outcome = match (port, head.uri.path()) {
        (_, "/health") => page(TEXT, "OK\n".into()),
        (_, "/ready") => context.readiness().and_then(|()| page(TEXT, "OK\n".into())),
        (_, "/status") => page(JSON, format!("{:#}\n", status_page(context))),
        (Port::Metrics, "/metrics") => {
            page(HeaderValue::from_static("text/plain; version=0.0.4"), context.runtime.prometheus())
        }
        (Port::Metrics, _) => Err(error!(NoService, "this port serves /metrics, /health, /ready and /status")),
        (Port::Main, "/metrics") => {
            Err(error!(NoService, "/metrics is on --prometheus_port, with --enable_prometheus"))
        }
        (Port::Main, _) => infer(context, &head, body, is_grpc, over_limit).await,
    };
    outcome.unwrap_or_else(|error| if is_grpc { grpc_failure(&error) } else { http_failure(&error) })
}

fn status_page(context: &Context) -> serde_json::Value {
    let mut status = context.runtime.status();
    status["ready"] = context.readiness().is_ok().into();
    status["connections"] = context.connections.load(Relaxed).into();
    status["buffered_bytes"] = context.budget.held().into();
    status
}

fn header(head: &Parts, name: impl AsHeaderName) -> Option<&str> {
    head.headers.get(name).map(|value| value.to_str().unwrap_or("\u{fffd}").trim())
}

async fn infer(
    context: &Context,
    head: &Parts,
    body: Incoming,
    is_grpc: bool,
    over_limit: bool,
) -> Result<Response<ReplyBody>> {
    let log_id = header(head, LOG_ID).and_then(|text| text.parse().ok()).unwrap_or(0);
    let has_body = !body.is_end_stream();
    let read = async {
        context.admit(over_limit)?;
        read_call(context, head, body, is_grpc, log_id).await
    };
    let call = match read.await.map_err(|error| context.refused(error, log_id)) {
        // The rest of the body will not be read, so the connection cannot carry another request.
        Err(error) if head.version != Version::HTTP_2 && has_body => {
            let mut response = http_failure(&error);
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            return Ok(response);
        }
        call => call?,
    };
    let debug = call.debug;
    let answer = call::serve(context, call).await?;
    if debug && !is_grpc {
        return Ok(reply(TEXT, answer.trace.into_bytes().into()));
    }
    let mut response = if is_grpc {
        let mut response = reply(GRPC, grpc::frame(answer.body, answer.gzipped));
        response.body_mut().trailers = Some(HeaderMap::from_iter([(GRPC_STATUS, HeaderValue::from_static("0"))]));
        response
    } else {
        // Paddle's client compares the reply's type with the one that it sent.
        reply(
            head.headers.get(CONTENT_TYPE).filter(|_| format(head) == Format::Protobuf).map_or(JSON, Clone::clone),
            answer.body,
        )
    };
    if answer.gzipped {
        response.headers_mut().insert(if is_grpc { GRPC_ENCODING } else { CONTENT_ENCODING }, GZIP);
    }
    Ok(response)
}

async fn read_call<'a>(
    context: &Context,
    head: &'a Parts,
    body: Incoming,
    is_grpc: bool,
    log_id: u64,
) -> Result<Call<'a>> {
    let Some((service, method)) = head.uri.path().trim_matches('/').split_once('/') else {
        bail!(
            NoService,
            "there is no page {}; POST to /GeneralModelService/inference, or GET /health, /ready or /status",
            quote(head.uri.path())
        );
    };
    let debug = call::is_debug(context, service, method)?;
    let deadline = timeout(head, is_grpc)?.and_then(|timeout| Instant::now().checked_add(timeout));
    let compression = Compression::from_header(header(head, if is_grpc { GRPC_ENCODING } else { CONTENT_ENCODING }))?;
    let (body, charge) = body::read(body, is_grpc, deadline, context).await?;
    let call = Call {
        service,
        debug,
        format: Format::Protobuf,
        compression,
        accepts_gzip: false,
        deadline,
        log_id,
        body,
        charge,
    };
    if !is_grpc {
        return Ok(Call { format: format(head), accepts_gzip: accepts_gzip(head), ..call });
    }
    let (body, compressed) = grpc::unframe(call.body)?;
    if compressed && compression == Compression::None {
        bail!(Malformed, "the message is marked as compressed, but there is no grpc-encoding to say how");
    }
    // Every gRPC client offers gzip, so only one that uses it is taken to want it.
    let accepts_gzip = compression == Compression::Gzip;
    Ok(Call { body, accepts_gzip, compression: if compressed { compression } else { Compression::None }, ..call })
}

/// As in brpc, whatever is not protobuf is JSON, curl's default form type included.
fn format(head: &Parts) -> Format {
    let kind = header(head, CONTENT_TYPE).and_then(|value| value.split(';').next()).unwrap_or("").trim_end();
    let protobuf = ["application/proto", "application/x-protobuf", "application/protobuf"];
    if protobuf.iter().any(|known| kind.eq_ignore_ascii_case(known)) { Format::Protobuf } else { Format::Json }
}

fn accepts_gzip(head: &Parts) -> bool {
    header(head, ACCEPT_ENCODING).unwrap_or("").split(',').any(|offer| {
        let (name, weight) = offer.split_once(';').unwrap_or((offer, ""));
        name.trim().eq_ignore_ascii_case("gzip")
            && weight.trim().strip_prefix("q=").is_none_or(|weight| weight.parse() != Ok(0.0))
    })
}

fn timeout(head: &Parts, is_grpc: bool) -> Result<Option<Duration>> {
    if is_grpc {
        return header(head, GRPC_TIMEOUT).map(grpc::timeout).transpose();
    }
    let parse = |text: &str| {
        let millis = text
            .parse::<u32>()
            .map_err(|_| error!(Malformed, "X-Timeout-Ms must be a whole number of milliseconds, not {}", quote(text)));
        millis.map(|millis| Duration::from_millis(millis.into()))
    };
    header(head, TIMEOUT).map(parse).transpose()
}

fn reply(kind: HeaderValue, data: Chunks) -> Response<ReplyBody> {
    let mut response = Response::new(ReplyBody { data: Some(data), trailers: None });
    response.headers_mut().insert(CONTENT_TYPE, kind);
    response
}

pub fn failure_text(error: &Error) -> String {
    format!("[E{}]{}\n", status::of(error.kind).brpc, status::text(error))
}

fn http_failure(error: &Error) -> Response<ReplyBody> {
    let (status, mut response) = (status::of(error.kind), reply(TEXT, failure_text(error).into_bytes().into()));
    *response.status_mut() = status.http;
    response.headers_mut().insert("x-bd-error-code", status.brpc.into());
    if status.http == StatusCode::SERVICE_UNAVAILABLE && error.kind != Kind::EngineBroken {
        response.headers_mut().insert(RETRY_AFTER, 1.into());
    }
    response
}

fn grpc_failure(error: &Error) -> Response<ReplyBody> {
    let mut response = Response::new(ReplyBody::default());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, GRPC);
    headers.insert(GRPC_STATUS, u16::from(status::of(error.kind).grpc).into());
    headers.insert("grpc-message", grpc::escape(status::text(error)).try_into().expect("escaped to printable ASCII"));
    headers.insert("grpc-accept-encoding", HeaderValue::from_static("gzip,deflate"));
    response
}
