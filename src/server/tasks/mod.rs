//! The routes that the clients of embedding and reranking services speak, KServe v1, and the OpenAPI description.

mod embeddings;
mod kserve_v1;
mod openapi;
mod rerank;
mod services;

use http::{HeaderValue, Method, StatusCode, header::ALLOW};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{
    driver::{self, Protocol},
    exchange::{Exchange, JSON, page, reply, set_status},
    head::Reply,
};
use crate::{
    base::{
        error::{Error, Result, error},
        spec::ServiceSpec,
    },
    codec::status,
};

const MODELS: &str = "/v1/models";

enum Route<'a> {
    Embeddings,
    Rerank,
    Models,
    Model(&'a str),
    Predict(&'a str),
    OpenApi,
}

fn parse(path: &str) -> Option<Route<'_>> {
    Some(match path.trim_end_matches('/') {
        "/v1/embeddings" => Route::Embeddings,
        "/rerank" | "/v1/rerank" | "/v2/rerank" => Route::Rerank,
        "/openapi.json" => Route::OpenApi,
        MODELS => Route::Models,
        other => {
            let name = other.strip_prefix(MODELS)?.strip_prefix('/')?;
            name.strip_suffix(":predict").or(name.strip_suffix("%3Apredict")).map_or(Route::Model(name), Route::Predict)
        }
    })
}

pub fn has(path: &str) -> bool {
    parse(path).is_some()
}

pub async fn route(exchange: &mut Exchange<'_>) -> Reply {
    let head = exchange.head;
    let route = parse(head.path).expect("the caller has checked");
    let is_post = matches!(route, Route::Embeddings | Route::Rerank | Route::Predict(_));
    if !if is_post { *head.method == Method::POST } else { [Method::GET, Method::HEAD].contains(head.method) } {
        let allowed = if is_post { "POST" } else { "GET, HEAD" };
        let error = error!(NoMethod, "this route takes {allowed}; /openapi.json lists them all");
        let mut response = failure(&exchange.misrouted(error), head.path);
        response.status = StatusCode::METHOD_NOT_ALLOWED;
        response.set(ALLOW, HeaderValue::from_static(allowed));
        return response;
    }
    let decoded = |name| percent_decode_str(name).decode_utf8_lossy();
    let outcome = match route {
        Route::Embeddings => infer(exchange, embeddings::Embeddings::default()).await,
        Route::Rerank => infer(exchange, rerank::Rerank::default()).await,
        Route::Predict(name) => infer(exchange, kserve_v1::Predict::of(&decoded(name))).await,
        Route::Models => describe(exchange, || Ok(models(exchange))),
        Route::Model(name) => describe(exchange, || model(exchange, &decoded(name))),
        Route::OpenApi => describe(exchange, || Ok(openapi::document(exchange.server))),
    };
    outcome.unwrap_or_else(|error| failure(&error, head.path))
}

async fn infer(exchange: &mut Exchange<'_>, mut protocol: impl Protocol<ReplyInfo = ()>) -> Result<Reply> {
    let message = exchange.read().await;
    let encoded = driver::serve(exchange.server, &mut protocol, message, &mut exchange.observation).await?;
    Ok(reply(JSON, encoded.body, encoded.compression))
}

fn describe(exchange: &Exchange, describe: impl FnOnce() -> Result<Value>) -> Result<Reply> {
    exchange.server.check_connection(exchange.over_limit)?;
    Ok(page(JSON, format!("{}\n", describe()?)))
}

fn entry(spec: &ServiceSpec) -> Value {
    json!({"id": services::title(spec), "object": "model", "created": 0, "owned_by": "oarlock"})
}

/// OpenAI's clients read `data`, and KServe's `models`.
fn models(exchange: &Exchange) -> Value {
    let routes = exchange.server.runtime.routes();
    let specs = || services::listed(&routes).map(|service| service.spec());
    let names: Vec<&str> = specs().map(|spec| &*spec.name).collect();
    json!({"object": "list", "data": specs().map(entry).collect::<Vec<_>>(), "models": names})
}

fn model(exchange: &Exchange, name: &str) -> Result<Value> {
    let runtime = &exchange.server.runtime;
    let service = services::named(runtime, &runtime.routes(), name)?;
    service.readiness()?;
    let mut described = entry(service.spec());
    described["name"] = (*service.spec().name).into();
    described["ready"] = true.into();
    Ok(described)
}

/// Returns an error in the form that the clients of this path read.
pub fn failure(error: &Error, path: &str) -> Reply {
    let message = status::text(error);
    let body = if matches!(parse(path), Some(Route::Rerank | Route::Predict(_))) {
        json!({"error": message})
    } else {
        let kind = if status::of(error.kind).http.is_client_error() { "invalid_request_error" } else { "server_error" };
        json!({"error": {"message": message, "type": kind, "param": null, "code": null}})
    };
    let mut response = page(JSON, format!("{body}\n"));
    set_status(&mut response, error.kind);
    response
}
