//! The plain route: `/predict` and `/predict/NAME`.

use std::sync::Arc;

use http::{HeaderValue, Method, StatusCode, header::ALLOW};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{
    exchange::{Exchange, JSON, Message, page, reply, set_status},
    head::Reply,
    state::ServerState,
    work,
};
use crate::{
    base::{
        error::{Error, Result, bail, error, list},
        request::{Fetched, NodeOutput, Request},
        tensor::{Name, TensorInfo},
    },
    codec::{
        compression::Compression,
        plain::{
            media::{Body, Format},
            reply,
            request::{self, Inputs, Query},
        },
        status,
    },
    graph::Service,
    runtime::{Routes, Target},
};

const ROOT: &str = "/predict";

/// A service of Paddle's may be called predict too, and then keeps its methods.
pub fn has(server: &ServerState, path: &str) -> bool {
    match path.strip_prefix(ROOT).map(|rest| rest.trim_end_matches('/')) {
        Some("/inference" | "/debug" | "/prediction") => server.runtime.routes().versions(&ROOT[1..]).next().is_none(),
        Some(rest) => rest.is_empty() || rest.starts_with('/'),
        None => false,
    }
}

pub async fn route(exchange: &mut Exchange<'_>) -> Reply {
    let head = exchange.head;
    let title = percent_decode_str(head.path[ROOT.len()..].trim_matches('/')).decode_utf8_lossy();
    let content_type = exchange.header("content-type").unwrap_or("");
    let format = reply_format(exchange);
    let outcome = match *head.method {
        Method::POST => predict(exchange, &title, content_type, format).await,
        Method::GET | Method::HEAD => describe(exchange, &title),
        _ => {
            let mut response = failure(&error!(NoMethod, "use POST to predict, or GET to see the feeds"), format);
            response.status = StatusCode::METHOD_NOT_ALLOWED;
            response.set(ALLOW, HeaderValue::from_static("GET, HEAD, POST"));
            Ok(response)
        }
    };
    outcome.unwrap_or_else(|error| failure(&error, format))
}

/// Every failure is counted and logged by the time this returns.
async fn predict(exchange: &mut Exchange<'_>, title: &str, content_type: &str, format: Format) -> Result<Reply> {
    let server = exchange.server;
    let accepted = exchange.accepted_encoding();
    let refuse = |error| server.refused(error, 0);
    // The body is read first, since a client that is still sending it may never see a refusal.
    let Message { body, compression, deadline, mut charge } = exchange.read().await.map_err(refuse)?;
    let mut admission = server.runtime.admit(deadline).map_err(refuse)?;
    let service = find(server, &admission.take_routes(), title).map_err(refuse)?;

    let decoded = async {
        let query = query(exchange)?;
        let kind = Body::of(content_type)?;
        let service = service.clone();
        let heavy = work::is_heavy_to_read(body.len(), true, compression);
        let decode = move || {
            let body = compression.inflate(body, &mut charge)?;
            let inputs = Inputs {
                all: &service.signature.inputs,
                is_open: !service.has_typed_inputs(),
                find: &|name| input(&service, name),
            };
            Ok((request::read(&body, &kind, inputs, &mut charge)?, query, charge))
        };
        work::run(heavy, admission.deadline, decode).await
    };
    let (feeds, Query { fetches, is_raw }, charge) = decoded.await.map_err(|error| {
        service.metrics.failed(error.kind, admission.started.elapsed());
        refuse(error)
    })?;
    let picks = Picks::of(&service, &fetches);
    let mut request = Request { feeds, fetches, ..Request::default() };
    let asked = picks.widen(&mut request);
    let mut response = server.runtime.infer(&admission, Target::Found(&service), &mut request).await?;
    picks.narrow(&mut response.outputs, &asked);
    let answer = reply::Reply::new(response, &request.fetches, is_raw).map_err(refuse)?;
    drop((request, service));

    let (bytes, is_slow) = answer.weight(format);
    let encode = move || Ok(work::seal(answer.write(format)?, accepted, charge));
    let encoded = work::run(work::is_heavy_to_write(bytes, is_slow, accepted), admission.deadline, encode).await;
    encoded.map(|(body, compression)| reply(media_type(format), body, compression)).map_err(refuse)
}

/// The fetches of the form `NODE/NAME`, each with its node and its alias. A workflow knows only the alias.
struct Picks(Vec<[Name; 3]>);

impl Picks {
    fn of(service: &Service, fetches: &[Name]) -> Self {
        let is_unknown =
            |fetch: &&Name| fetch.contains('/') && service.sources().all(|source| source.output(fetch).is_none());
        let pick = |fetch: &Name| {
            service.sources().find_map(|source| {
                let output = source.output(fetch.strip_prefix(&*source.node)?.strip_prefix('/')?)?;
                Some([fetch, &source.node, &output.alias].map(Name::clone))
            })
        };
        Self(fetches.iter().filter(is_unknown).filter_map(pick).collect())
    }

    /// Fetches each from every node. Returns the other fetches, if there are picks.
    fn widen(&self, request: &mut Request) -> Vec<Name> {
        request.fetches.retain(|fetch| self.0.iter().all(|pick| pick[0] != *fetch));
        let others = if self.0.is_empty() { Vec::new() } else { request.fetches.to_vec() };
        for [.., alias] in &self.0 {
            if !request.fetches.contains(alias) {
                request.fetches.push(alias.clone());
            }
        }
        others
    }

    /// Leaves the picks, under the names that asked for them, and the `others`.
    fn narrow(&self, outputs: &mut [NodeOutput], others: &[Name]) {
        for NodeOutput { node, tensors } in outputs.iter_mut().filter(|_| !self.0.is_empty()) {
            let named = |[fetch, from, alias]: &[Name; 3]| {
                let tensor = tensors.iter().find(|each| from == node && each.alias == *alias)?.tensor.clone();
                Some(Fetched { name: fetch.clone(), alias: fetch.clone(), tensor })
            };
            let picked: Vec<Fetched> = self.0.iter().filter_map(named).collect();
            tensors.retain(|each| others.contains(&each.alias) || others.contains(&each.name));
            tensors.extend(picked);
        }
    }
}

fn query(exchange: &Exchange) -> Result<Query> {
    Query::parse(exchange.head.query)
}

/// As in the reader, a name wins over an alias.
fn input<'a>(service: &'a Service, name: &str) -> Option<&'a TensorInfo> {
    let named = service.input_bindings().map(|binding| &binding.info).find(|info| info.name == name);
    named.or_else(|| service.signature.inputs.iter().find(|info| info.name == name))
}

/// An empty title means the default service, or the only one.
fn find(server: &ServerState, routes: &Routes, title: &str) -> Result<Arc<Service>> {
    let title = match &routes.spec.default_service {
        _ if !title.is_empty() => title,
        Some(default) => default,
        None => {
            let mut names: Vec<_> = routes.all().filter(|each| !each.0.is_implied).map(|each| &each.0.name).collect();
            names.sort();
            names.dedup();
            let [only] = names[..] else {
                bail!(
                    NoService,
                    "there is no default service; use {ROOT}/NAME, where the names are {}",
                    list(names.iter().take(50))
                );
            };
            only
        }
    };
    server.runtime.service(routes, title).cloned()
}

fn describe(exchange: &Exchange, title: &str) -> Result<Reply> {
    let server = exchange.server;
    server.admit(exchange.over_limit)?;
    let service = find(server, &server.runtime.routes(), title)?;
    query(exchange)?;
    let tensor = |info: &TensorInfo| {
        let mut entry = json!({"name": &*info.name, "type": info.dtype.numpy_name(), "shape": info.signed_dims()});
        if info.lod_levels > 0 {
            entry["lod_levels"] = info.lod_levels.into();
        }
        if info.is_optional {
            entry["optional"] = true.into();
        }
        entry
    };
    let [feeds, mut fetches]: [Value; 2] =
        [&service.signature.inputs, &service.signature.outputs].map(|side| side.iter().map(tensor).collect());
    // The signature's outputs are the outputs, in their order.
    let outputs =
        || service.sources().flat_map(|source| source.outputs.iter().map(|output| (&source.node, &output.alias)));
    for (index, (node, alias)) in outputs().enumerate() {
        if outputs().any(|other| other.1 == alias && other.0 != node) {
            fetches[index]["name"] = format!("{node}/{alias}").into();
        }
    }
    Ok(page(JSON, format!("{}\n", json!({"name": &*service.spec().name, "feeds": feeds, "fetches": fetches}))))
}

fn media_type(format: Format) -> HeaderValue {
    HeaderValue::from_static(format.media_types()[0])
}

pub fn reply_format(exchange: &Exchange) -> Format {
    Format::of_reply(exchange.header("accept").unwrap_or(""), exchange.header("content-type").unwrap_or(""))
}

pub fn failure(error: &Error, format: Format) -> Reply {
    let mut response = reply(media_type(format), reply::failure(status::text(error), format), Compression::None);
    set_status(&mut response, error.kind);
    response
}
