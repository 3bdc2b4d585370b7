//! The routes below `/v2`.

use std::borrow::Cow;

use http::{
    HeaderValue, Method, StatusCode,
    header::{ALLOW, HeaderName, RETRY_AFTER},
};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use smallvec::SmallVec;

use super::{
    control::{self, Ask},
    infer::{self, Encoded, Form},
};
use crate::{
    base::error::{Error, Kind, Result, error, quote},
    codec::{json::as_utf8, kserve::json_reader, status},
    server::{
        exchange::{Exchange, JSON, Message, page, reply},
        head::Reply,
        work,
    },
};

const JSON_LENGTH: &str = "inference-header-content-length";
const BINARY: HeaderValue = HeaderValue::from_static("application/octet-stream");

enum Route {
    Live,
    Ready,
    Infer,
    Control(Ask),
}

/// A service of Paddle's may be called v2 too.
pub fn has(path: &str) -> bool {
    path == "/v2" || path.strip_prefix("/v2/").is_some_and(|rest| !matches!(rest, "inference" | "debug"))
}

/// The route, whether it takes POST rather than GET, and the name and version in its path.
fn parse<'a>(parts: &[&'a str]) -> Option<(Route, bool, [&'a str; 2])> {
    use Route::Control;
    let (route, is_post, name) = match *parts {
        [] => (Control(Ask::ServerMetadata), false, ""),
        ["health", "live"] => (Route::Live, false, ""),
        ["health", "ready"] => (Route::Ready, false, ""),
        ["models", "stats"] => (Control(Ask::Statistics), false, ""),
        ["models", name, ref rest @ ..] if !name.is_empty() => {
            let (version, action) =
                if let ["versions", version, ref action @ ..] = *rest { (version, action) } else { ("", rest) };
            let (route, is_post) = match action {
                ["infer"] => (Route::Infer, true),
                [] => (Control(Ask::ModelMetadata), false),
                ["ready"] => (Control(Ask::ModelReady), false),
                ["config"] => (Control(Ask::ModelConfig), false),
                ["stats"] => (Control(Ask::Statistics), false),
                ["trace", "setting"] | ["generate" | "generate_stream"] => (Control(Ask::Unsupported), true),
                _ => return None,
            };
            return Some((route, is_post, [name, version]));
        }
        ["repository", "index"] => (Control(Ask::Index), true, ""),
        ["repository", "models", name, "load"] => (Control(Ask::Load), true, name),
        ["repository", "models", name, "unload"] => (Control(Ask::Unload), true, name),
        ["trace", "setting"] | ["logging"] => (Control(Ask::Unsupported), true, ""),
        [kind @ ("systemsharedmemory" | "cudasharedmemory"), ref rest @ ..] => {
            let (name, action) =
                if let ["region", name, ref action @ ..] = *rest { (name, action) } else { ("", rest) };
            let [system, cuda] = match action {
                ["status"] => [Ask::RegionStatus, Ask::CudaStatus],
                ["register"] if !name.is_empty() => [Ask::Register, Ask::CudaRegister],
                ["unregister"] => [Ask::Unregister, Ask::CudaUnregister],
                _ => return None,
            };
            (Control(if kind.starts_with("cuda") { cuda } else { system }), action != ["status"], name)
        }
        _ => return None,
    };
    Some((route, is_post, [name, ""]))
}

pub async fn route(exchange: &mut Exchange<'_>) -> Reply {
    let name = exchange.head.path.strip_prefix("/v2/models/").and_then(|rest| rest.strip_suffix("/infer"));
    match name.filter(|name| !name.is_empty() && name.bytes().all(|byte| byte != b'/' && byte != b'%')) {
        Some(name) if *exchange.head.method == Method::POST => {
            infer(exchange, [name, ""]).await.unwrap_or_else(|error| failure(&error, None))
        }
        _ => Box::pin(any_route(exchange)).await,
    }
}

async fn any_route(exchange: &mut Exchange<'_>) -> Reply {
    let head = exchange.head;
    let server = exchange.server;
    let decoded = head
        .path
        .trim_end_matches('/')
        .split('/')
        .skip(2)
        .take(8)
        .map(|part| percent_decode_str(part).decode_utf8_lossy());
    let decoded: SmallVec<[Cow<str>; 5]> = decoded.collect();
    let Some((route, is_post, names)) = parse(&decoded.iter().map(|part| &**part).collect::<SmallVec<[&str; 5]>>())
    else {
        let known = "/v2/health/ready, /v2/models/NAME, /v2/models/NAME/infer and /v2/repository/index";
        return failure(&error!(NotFound, "Not Found: there is no route {}; some are {known}", quote(head.path)), None);
    };
    let is_allowed =
        if is_post { *head.method == Method::POST } else { [Method::GET, Method::HEAD].contains(head.method) };
    if !is_allowed && !matches!(route, Route::Control(Ask::Unsupported)) {
        let allowed = if is_post { "POST" } else { "GET" };
        let mut response =
            failure(&error!(NoMethod, "Method Not Allowed: use {allowed}"), Some(StatusCode::METHOD_NOT_ALLOWED));
        response.set(ALLOW, HeaderValue::from_static(allowed));
        return response;
    }
    let empty = || page(JSON, String::new());
    match route {
        Route::Live => empty(),
        Route::Ready => {
            let status = Some(StatusCode::BAD_REQUEST).filter(|_| !server.is_stopping());
            exchange.readiness().map_or_else(|error| failure(&error, status), |()| empty())
        }
        Route::Infer => infer(exchange, names).await.unwrap_or_else(|error| failure(&error, None)),
        Route::Control(ask) => match Box::pin(control(exchange, ask, names)).await {
            Ok(Value::Null) => empty(),
            Ok(value) => page(JSON, value.to_string()),
            Err(error) => failure(&error, (ask == Ask::ModelReady).then_some(StatusCode::BAD_REQUEST)),
        },
    }
}

async fn control(exchange: &mut Exchange<'_>, ask: Ask, names: [&str; 2]) -> Result<Value> {
    let (body, _charge) = control::read(exchange, ask, |body, charge| {
        let body = &as_utf8(&body, charge)?[..];
        let parsed = if body.trim_ascii().is_empty() { Ok(Value::Null) } else { serde_json::from_slice(body) };
        parsed.map_err(|cause| error!(Malformed, "failed to parse the request JSON buffer: {cause}"))
    })
    .await?;
    control::answer(exchange.server, ask, names, body).await
}

async fn infer(exchange: &mut Exchange<'_>, [name, version]: [&str; 2]) -> Result<Reply> {
    let server = exchange.server;
    let decoded = async {
        let Message { body, compression, deadline, mut charge } = exchange.read().await?;
        let admission = server.runtime.admit(deadline)?;
        let wrong = |text| error!(Malformed, "inference header size should be a number of bytes, got: {}", quote(text));
        let json_length =
            exchange.header(JSON_LENGTH).map(|text| text.parse::<usize>().map_err(|_| wrong(text))).transpose()?;
        let routes = admission.routes.as_deref().filter(|_| json_length == Some(0));
        let raw_for = routes.map(|routes| super::find(&server.runtime, routes, name, version).cloned()).transpose()?;
        let heavy = match json_length {
            // Binary tensors are only looked at if they are strings.
            Some(length) => {
                work::is_heavy_to_read(length, true, compression)
                    || work::is_heavy_to_read(body.len(), false, compression)
            }
            None => work::is_heavy_to_read(body.len(), true, compression),
        };
        let decode = move || {
            let body = compression.inflate(body, &mut charge)?;
            let infer = match raw_for {
                Some(service) => json_reader::read_raw(body, &service.signature, service.max_batch > 0),
                None => json_reader::read(&body, json_length, &mut charge),
            };
            Ok((infer?, charge))
        };
        Ok((work::run(heavy, admission.deadline, decode).await?, admission))
    };
    let ((mut infer, charge), admission) = decoded.await.map_err(|error| server.refused(error, 0))?;
    infer.model = name.into();
    infer.version = version.into();
    let encoded =
        infer::serve(server, exchange.role, admission, &mut infer, (Form::Http, exchange.accepted_encoding()), charge)
            .await?;
    let Encoded { body, compression, json_length } = encoded;
    let mut response = reply(if json_length.is_some() { BINARY } else { JSON }, body, compression);
    response.headers.extend(json_length.map(|length| (HeaderName::from_static(JSON_LENGTH), length.into())));
    Ok(response)
}

/// `status` overrides the one of the error's kind.
pub fn failure(error: &Error, status: Option<StatusCode>) -> Reply {
    let mut response = page(JSON, json!({"error": status::text(error)}).to_string());
    response.status = status.unwrap_or(status::of_kserve(error.kind).http);
    if error.kind == Kind::Overloaded {
        response.set(RETRY_AFTER, 1.into());
    }
    response
}
