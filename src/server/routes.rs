//! Checks who sent an HTTP or gRPC request, and passes it to the protocol or page that its path names.

use std::sync::Arc;

use http::{
    HeaderValue, Method, StatusCode,
    header::{
        ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
        ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, VARY, WWW_AUTHENTICATE,
    },
};

use super::{
    body::RequestBody,
    exchange::{Exchange, TEXT, arrival, page},
    guard::{Missing, Peer},
    head::{Head, Reply},
    kserve,
    observe::Observation,
    paddle::{self, http::failure},
    pipeline, plain,
    state::ServerState,
    status, status_page, tasks,
};
use crate::{
    base::{
        error::{Error, Kind, error},
        spec::Protocols,
    },
    os::access::{Digest, Role},
};

pub async fn route(server: &Arc<ServerState>, peer: Peer, head: &Head<'_>, body: RequestBody) -> Reply {
    let is_grpc = head.is_http2 && head.header("content-type").is_some_and(|kind| kind.starts_with("application/grpc"));
    let protocols = peer.protocols;
    // What monitors ask for every few seconds stays out of the access log.
    let is_polled = || is_health(head.path, is_grpc) || matches!(head.path, "/status" | "/metrics");
    let observe = || (!is_polled()).then(|| arrival(peer, head, is_grpc));
    let mut exchange = Exchange {
        server,
        peer,
        head,
        is_grpc,
        over_limit: peer.over_limit,
        role: Role::Anonymous,
        body,
        observation: Observation::new(&server.observer, head.request_id(), observe),
    };
    let shown = || head.header("authorization").map(|credential| Digest::of(credential.as_bytes()));
    let site = head.site_headers();
    let allowed_origin = site.origin.filter(|origin| server.guard.shares_with(origin));
    let role = server
        .guard
        .check_site(peer, &site, || is_read_only(head))
        .and_then(|()| server.guard.role(peer, shown, "`Authorization: Bearer TOKEN`"));
    exchange.role = *role.as_ref().unwrap_or(&Role::Anonymous);
    let refusal = role.err().filter(|_| peer.missing == Some(Missing::Tls) || !is_health(head.path, is_grpc));
    let mut reply = match head.path {
        // A browser sends no token with a preflight, and the answer shows nothing of what is being served.
        _ if allowed_origin.is_some() && *head.method == Method::OPTIONS => preflight(head),
        _ if refusal.is_some() => refuse(&mut exchange, refusal.expect("the guard has checked")),
        _ if protocols == Protocols::METRICS || !(if is_grpc { protocols.grpc } else { protocols.http }) => {
            Box::pin(own_page(&mut exchange, protocols)).await
        }
        path if is_grpc && kserve::grpc::has(path) => kserve::grpc::route(server, &mut exchange).await,
        path if !is_grpc && tasks::has(path) => Box::pin(tasks::route(&mut exchange)).await,
        path if !is_grpc && kserve::http::has(path) => kserve::http::route(server, &mut exchange).await,
        "/health" | "/ready" | "/status" | "/metrics" => Box::pin(own_page(&mut exchange, protocols)).await,
        _ if status_page::is_asked_for(head) => status_page::reply(),
        path if !is_grpc && plain::has(server, path) => Box::pin(plain::route(&mut exchange)).await,
        path if pipeline::has(server, path, is_grpc) => Box::pin(pipeline::route(&mut exchange)).await,
        _ => paddle::http::route(&mut exchange).await,
    };
    if let Some(origin) = allowed_origin {
        share(&mut reply, origin);
    }
    exchange.finish(&mut reply);
    reply
}

/// Whether the request can run and change nothing. The routes that take any method, such as Paddle's, are left out.
fn is_read_only(head: &Head) -> bool {
    [Method::GET, Method::HEAD].contains(head.method)
        && (matches!(head.path, "/" | "/status" | "/metrics") || kserve::http::has(head.path) || tasks::has(head.path))
}

/// Tells a browser that a page of an allowed origin may send any request, with whatever headers it asks for.
#[cold]
fn preflight(head: &Head) -> Reply {
    let mut reply = Reply::default();
    reply.set(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, HEAD, POST"));
    reply.set(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    if let Some(names) = head.header("access-control-request-headers").and_then(|names| names.parse().ok()) {
        reply.set(ACCESS_CONTROL_ALLOW_HEADERS, names);
    }
    reply
}

/// Lets the page that sent the request read `reply`.
#[cold]
fn share(reply: &mut Reply, origin: &[u8]) {
    if let Ok(origin) = HeaderValue::from_bytes(origin) {
        reply.set(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        reply.set(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
        reply.set(VARY, HeaderValue::from_static("origin"));
    }
}

/// Whether the path is a health check, which is all that a client without credentials may ask for.
fn is_health(path: &str, is_grpc: bool) -> bool {
    match is_grpc {
        true => kserve::grpc::is_probe(path),
        false => matches!(path, "/health" | "/ready" | "/v2/health/live" | "/v2/health/ready"),
    }
}

/// Refuses access in the form of the route's other failures. The reply shows nothing of what is being served.
#[cold]
fn refuse(exchange: &mut Exchange, error: Error) -> Reply {
    let error = exchange.refused(error);
    let head = exchange.head;
    let wants_token = error.kind == Kind::Unauthenticated;
    let mut reply = match head.path {
        _ if exchange.is_grpc => return failure(&error, true),
        // The page holds no data, and asks for the token itself.
        _ if wants_token && exchange.peer.protocols.http && status_page::is_asked_for(head) => {
            Reply { status: StatusCode::UNAUTHORIZED, ..status_page::reply() }
        }
        path if tasks::has(path) => tasks::failure(&error, path),
        path if kserve::http::has(path) => kserve::http::failure(&error, None),
        path if path.split('/').nth(1) == Some("predict") => plain::failure(&error, plain::reply_format(exchange)),
        _ => failure(&error, false),
    };
    if wants_token {
        reply.set(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    reply
}

/// Answers /health, /ready, /status and /metrics. Any other path gets an error that names the right port.
async fn own_page(exchange: &mut Exchange<'_>, protocols: Protocols) -> Reply {
    let Exchange { server, head, is_grpc, over_limit, .. } = *exchange;
    let outcome = match head.path {
        "/health" => Ok(page(TEXT, "OK\n".into())),
        "/ready" => exchange.readiness().map(|()| page(TEXT, "OK\n".into())),
        "/status" => status::reply(server, head.query, over_limit).await,
        "/metrics" | "/metrics/" if protocols == Protocols::METRICS => {
            Ok(page(HeaderValue::from_static("text/plain; version=0.0.4"), server.prometheus()))
        }
        _ if protocols == Protocols::METRICS => {
            Err(error!(NoService, "this port serves /metrics, /health, /ready and /status"))
        }
        "/metrics" => {
            Err(error!(NoService, "/metrics is on --metrics-port, or on --prometheus_port with --enable_prometheus"))
        }
        _ if is_grpc => Err(error!(NoService, "this is --http-port; send gRPC to --grpc-port")),
        _ => Err(error!(NoService, "this is --grpc-port; send HTTP to --http-port")),
    };
    let outcome =
        outcome.map_err(|error| if error.kind == Kind::NoService { exchange.misrouted(error) } else { error });
    outcome.unwrap_or_else(|error| failure(&error, is_grpc))
}
