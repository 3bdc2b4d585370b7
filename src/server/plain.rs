//! The plain route: `/predict` and `/predict/NAME`.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header::ALLOW};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{
    driver::{self, Call, Encoder, Protocol, Size},
    exchange::{Exchange, JSON, page, reply, set_status},
    head::Reply,
    state::ServerState,
};
use crate::{
    base::{
        error::{Error, Result, bail, error, list},
        request::{Fetched, Form, NodeOutput, Request, Response},
        spec::Takes,
        tensor::{Name, TensorInfo},
    },
    codec::{
        budget::Charge,
        compression::Compression,
        plain::{
            media::{Body, Format},
            reply,
            request::{self, Inputs, Query},
        },
        status,
    },
    graph::Service,
    runtime::{Routes, Runtime},
};

const ROOT: &str = "/predict";

/// Whether the path is this route's. A service of Paddle's may be called predict too, and then keeps its methods.
pub fn has(server: &ServerState, path: &str) -> bool {
    match path.strip_prefix(ROOT).map(|rest| rest.trim_end_matches('/')) {
        Some("/inference" | "/debug" | "/prediction") => server.runtime.routes().versions(&ROOT[1..]).next().is_none(),
        Some(rest) => rest.is_empty() || rest.starts_with('/'),
        None => false,
    }
}

pub async fn route(exchange: &mut Exchange<'_>) -> Reply {
    let title = percent_decode_str(exchange.head.path[ROOT.len()..].trim_matches('/')).decode_utf8_lossy();
    route_to(exchange, &title).await
}

/// Serves a request for the service `title`, whatever its path is.
pub async fn route_to(exchange: &mut Exchange<'_>, title: &str) -> Reply {
    let head = exchange.head;
    let format = reply_format(exchange);
    let outcome = match *head.method {
        Method::POST => predict(exchange, title, format).await,
        Method::GET | Method::HEAD => describe(exchange, title),
        _ => {
            let error = exchange.misrouted(error!(NoMethod, "use POST to predict, or GET to see the feeds"));
            let mut response = failure(&error, format);
            response.status = StatusCode::METHOD_NOT_ALLOWED;
            response.set(ALLOW, HeaderValue::from_static("GET, HEAD, POST"));
            Ok(response)
        }
    };
    outcome.unwrap_or_else(|error| failure(&error, format))
}

async fn predict(exchange: &mut Exchange<'_>, title: &str, format: Format) -> Result<Reply> {
    let mut plain = Plain {
        title: title.into(),
        query: exchange.head.query.into(),
        content_type: exchange.header("content-type").unwrap_or("").into(),
        format,
        ..Plain::default()
    };
    let message = exchange.read().await;
    plain.defaults = title.is_empty().then(|| Defaults::of(&exchange.server.runtime.routes())).flatten();
    let encoded = driver::serve(exchange.server, &mut plain, message, &mut exchange.observation).await?;
    Ok(reply(media_type(format), encoded.body, encoded.compression))
}

#[derive(Default)]
struct Plain {
    title: Name,
    query: Name,
    content_type: Name,
    /// The format of the reply.
    format: Format,
    /// Whether arrays of numbers are wanted as typed bytes rather than as lists.
    is_raw: bool,
    node_fetches: NodeFetches,
    plain_fetches: Vec<Name>,
    defaults: Option<Defaults>,
    /// The one of `defaults` that the body is for.
    chosen: Option<Arc<Service>>,
}

impl Protocol for Plain {
    type ReplyInfo = ();

    fn resolves_first(&self) -> bool {
        self.defaults.is_none()
    }

    fn resolve(&self, runtime: &Runtime, routes: &Routes) -> Result<Arc<Service>> {
        self.chosen.clone().map_or_else(|| find(runtime, routes, &self.title), Ok)
    }

    fn size(&self, length: usize) -> Size {
        Size::new(length, true)
    }

    fn decode(&mut self, body: Bytes, service: Option<&Service>, charge: &mut Charge) -> Result<Request> {
        let Query { fetches, is_raw } = Query::parse(&self.query)?;
        let kind = Body::of(&self.content_type)?;
        let defaults = self.defaults.take();
        let (service, request) = match (service, &defaults) {
            (Some(service), _) => (service, read(&body, &kind, service, charge)),
            (None, defaults) => {
                let (service, request) =
                    defaults.as_ref().expect("it resolves first without them").read(&body, &kind, charge);
                self.chosen = Some(service.clone());
                (&**service, request)
            }
        };
        let mut request = Request { fetches, ..request? };
        if matches!(kind, Body::Bare) && !self.content_type.starts_with("text/") && is_list_for_text(&body, service) {
            bail!(
                Malformed,
                r#"the body is a JSON list; send {{"text": [...]}}, or for one literal text Content-Type: text/plain"#
            );
        }
        self.is_raw = is_raw;
        self.node_fetches = NodeFetches::of(service, &request.fetches);
        self.plain_fetches = self.node_fetches.widen(&mut request);
        Ok(request)
    }

    fn encoder(&mut self, mut response: Response, call: &Call) -> Result<(Size, impl Encoder<()> + use<>)> {
        self.chosen = None;
        self.node_fetches.narrow(&mut response.outputs, &self.plain_fetches);
        let answer = reply::Reply::new(response, &call.request.fetches, self.is_raw)?;
        let format = self.format;
        let (bytes, is_text) = answer.weight(format);
        Ok((Size::new(bytes, is_text).printing(answer.print_costs(format)), move || Ok((answer.write(format)?, ()))))
    }
}

/// Reads the feeds for `service`.
pub fn read(body: &Bytes, kind: &Body, service: &Service, charge: &mut Charge) -> Result<Request> {
    let pipeline = service.spec().pipeline.as_ref();
    let inputs = Inputs {
        all: &service.signature.inputs,
        is_open: !service.has_typed_inputs(),
        takes: pipeline.map_or(Takes::Tensors, |pipeline| pipeline.takes),
        find: &|name| input(service, name),
    };
    let (feeds, types) = request::read(body, kind, inputs, charge)?;
    let has_code = pipeline.is_some_and(|pipeline| pipeline.stages.iter().any(|stage| stage.code.is_some()));
    let form = if has_code { Form::Typed(types.into()) } else { Form::Tensors };
    Ok(Request { feeds, form, ..Request::default() })
}

/// Returns whether a bare body that would be one text was more likely meant as several.
fn is_list_for_text(body: &[u8], service: &Service) -> bool {
    service.versions.iter().any(|version| !version.spec.tasks.is_empty())
        && matches!(&service.signature.inputs[..], [only] if only.name == "text")
        && body.trim_ascii_start().starts_with(b"[")
        && serde_json::from_slice::<serde::de::IgnoredAny>(body).is_ok()
}

/// The default service, which takes a model's raw tensors, and that model's task. The body shows which is meant.
struct Defaults {
    raw: Arc<Service>,
    task: Arc<Service>,
}

impl Defaults {
    fn of(routes: &Routes) -> Option<Self> {
        let task = routes.service(routes.spec.default_task.as_ref()?).ok()?.clone();
        Some(Self { raw: routes.default.clone()?, task })
    }

    /// Reads the body for the raw service if that takes it, and else for the task. If neither does, the error is that of
    /// the service whose input the body names.
    fn read(&self, body: &Bytes, kind: &Body, charge: &mut Charge) -> (&Arc<Service>, Result<Request>) {
        let names_input = |service: &Service| {
            let start = &body[..body.len().min(256)];
            service.signature.inputs.iter().any(|info| memchr::memmem::find(start, info.name.as_bytes()).is_some())
        };
        let raw = read(body, kind, &self.raw, charge);
        if raw.is_ok() || body.starts_with(b"\x93NUMPY") {
            return (&self.raw, raw);
        }
        match read(body, kind, &self.task, charge) {
            Err(_) if names_input(&self.raw) && !names_input(&self.task) => (&self.raw, raw),
            outcome => (&self.task, outcome),
        }
    }
}

/// The fetches of the form `NODE/NAME`, each as `[fetch, node, alias]`. The workflow is asked only for the alias.
#[derive(Default)]
struct NodeFetches(Vec<[Name; 3]>);

impl NodeFetches {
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

    /// Replaces each `NODE/NAME` fetch with its alias. If there were any, it returns the other fetches.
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

    /// Keeps the outputs that `others` names, and adds each `NODE/NAME` output under that full name.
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

/// Finds an input by its name or else its alias, as the reader does.
fn input<'a>(service: &'a Service, name: &str) -> Option<&'a TensorInfo> {
    let named = service.input_bindings().map(|binding| &binding.info).find(|info| info.name == name);
    named.or_else(|| service.signature.inputs.iter().find(|info| info.name == name))
}

/// Finds a service. An empty title means the default service, or the only one.
fn find(runtime: &Runtime, routes: &Routes, title: &str) -> Result<Arc<Service>> {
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
    runtime.service(routes, title).cloned()
}

fn describe(exchange: &Exchange, title: &str) -> Result<Reply> {
    let server = exchange.server;
    server.check_connection(exchange.over_limit)?;
    let routes = server.runtime.routes();
    let mut described = description(&*find(&server.runtime, &routes, title)?);
    Query::parse(exchange.head.query)?;
    if let Some(defaults) = Defaults::of(&routes).filter(|_| title.is_empty()) {
        described["task"] = description(&defaults.task);
    }
    Ok(page(JSON, format!("{described}\n")))
}

fn description(service: &Service) -> Value {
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
    // `outputs` is in the signature's order, so its index is also the index into `fetches`.
    let outputs =
        || service.sources().flat_map(|source| source.outputs.iter().map(|output| (&source.node, &output.alias)));
    for (index, (node, alias)) in outputs().enumerate() {
        if outputs().any(|other| other.1 == alias && other.0 != node) {
            fetches[index]["name"] = format!("{node}/{alias}").into();
        }
    }
    json!({"name": &*service.spec().name, "feeds": feeds, "fetches": fetches})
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
