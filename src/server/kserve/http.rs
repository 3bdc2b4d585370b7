//! The routes below `/v2`.

use std::{borrow::Cow, sync::Arc};

use http::{
    HeaderValue, Method, StatusCode,
    header::{ALLOW, HeaderName, RETRY_AFTER},
};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use smallvec::SmallVec;

use super::{
    control::{self, Operation},
    generate,
    infer::{KServe, Transport},
};
use crate::{
    base::error::{Error, Kind, Result, error, quote},
    codec::{json::as_utf8, parse_cost, status},
    server::{
        driver::{self, Encoded},
        exchange::{Exchange, JSON, page, reply},
        head::Reply,
        shared_memory::RegionKind,
        state::ServerState,
    },
};

const JSON_LENGTH: &str = "inference-header-content-length";
const BINARY: HeaderValue = HeaderValue::from_static("application/octet-stream");

enum Route {
    Live,
    Ready,
    Infer,
    Generate,
    GenerateStream,
    Control(Operation),
}

/// Whether the path is KServe's. A service of Paddle's may be called v2 too, and then keeps its methods.
pub fn has(path: &str) -> bool {
    path == "/v2" || path.strip_prefix("/v2/").is_some_and(|rest| !matches!(rest, "inference" | "debug"))
}

/// Returns the route, whether it takes POST rather than GET, and the name and version in its path.
fn parse<'a>(parts: &[&'a str]) -> Option<(Route, bool, [&'a str; 2])> {
    use Route::Control;
    let (route, is_post, name) = match *parts {
        [] => (Control(Operation::ServerMetadata), false, ""),
        ["health", "live"] => (Route::Live, false, ""),
        ["health", "ready"] => (Route::Ready, false, ""),
        ["models", "stats"] => (Control(Operation::Statistics), false, ""),
        ["models", name, ref rest @ ..] if !name.is_empty() => {
            let (version, action) =
                if let ["versions", version, ref action @ ..] = *rest { (version, action) } else { ("", rest) };
            let (route, is_post) = match action {
                ["infer"] => (Route::Infer, true),
                [] => (Control(Operation::ModelMetadata), false),
                ["ready"] => (Control(Operation::ModelReady), false),
                ["config"] => (Control(Operation::ModelConfig), false),
                ["stats"] => (Control(Operation::Statistics), false),
                ["generate"] => (Route::Generate, true),
                ["generate_stream"] => (Route::GenerateStream, true),
                ["trace", "setting"] => (Control(Operation::TraceSettings), true),
                _ => return None,
            };
            return Some((route, is_post, [name, version]));
        }
        ["repository", "index"] => (Control(Operation::Index), true, ""),
        ["repository", "models", name, "load"] => (Control(Operation::Load), true, name),
        ["repository", "models", name, "unload"] => (Control(Operation::Unload), true, name),
        ["trace", "setting"] => (Control(Operation::TraceSettings), true, ""),
        ["logging"] => (Control(Operation::LogSettings), true, ""),
        [kind @ ("systemsharedmemory" | "cudasharedmemory"), ref rest @ ..] => {
            let (name, action) =
                if let ["region", name, ref action @ ..] = *rest { (name, action) } else { ("", rest) };
            let kind = if kind.starts_with("cuda") { RegionKind::Cuda } else { RegionKind::System };
            let operation = match action {
                ["status"] => Operation::RegionStatus(kind),
                ["register"] if !name.is_empty() => Operation::Register(kind),
                ["unregister"] => Operation::Unregister(kind),
                _ => return None,
            };
            (Control(operation), action != ["status"], name)
        }
        _ => return None,
    };
    Some((route, is_post, [name, ""]))
}

pub async fn route(server: &Arc<ServerState>, exchange: &mut Exchange<'_>) -> Reply {
    let name = exchange.head.path.strip_prefix("/v2/models/").and_then(|rest| rest.strip_suffix("/infer"));
    match name.filter(|name| !name.is_empty() && name.bytes().all(|byte| byte != b'/' && byte != b'%')) {
        Some(name) if *exchange.head.method == Method::POST => {
            infer(exchange, [name, ""]).await.unwrap_or_else(|error| failure(&error, None))
        }
        _ => Box::pin(any_route(server, exchange)).await,
    }
}

async fn any_route(server: &Arc<ServerState>, exchange: &mut Exchange<'_>) -> Reply {
    let head = exchange.head;
    let parts = head.path.trim_end_matches('/').split('/').skip(2).take(8);
    let decoded: SmallVec<[Cow<str>; 5]> = parts.map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
    let parts: SmallVec<[&str; 5]> = decoded.iter().map(|part| &**part).collect();
    let Some((route, is_post, names)) = parse(&parts) else {
        let known = "/v2/health/ready, /v2/models/NAME, /v2/models/NAME/infer and /v2/repository/index";
        let error = error!(NotFound, "Not Found: there is no route {}; some are {known}", quote(head.path));
        return failure(&exchange.misrouted(error), None);
    };
    let is_reading = [Method::GET, Method::HEAD].contains(head.method);
    let takes_both = matches!(route, Route::Control(Operation::TraceSettings | Operation::LogSettings));
    let is_allowed = if is_reading { takes_both || !is_post } else { is_post && *head.method == Method::POST };
    if !is_allowed {
        let allowed = match () {
            _ if takes_both => "GET, POST",
            _ if is_post => "POST",
            _ => "GET",
        };
        let error = exchange.misrouted(error!(NoMethod, "Method Not Allowed: use {allowed}"));
        let mut response = failure(&error, Some(StatusCode::METHOD_NOT_ALLOWED));
        response.set(ALLOW, HeaderValue::from_static(allowed));
        return response;
    }
    // Triton's health replies are empty, and its clients read only the status. KServe's own client reads the body.
    match route {
        Route::Live => page(JSON, json!({"live": true}).to_string()),
        Route::Ready => {
            let status = Some(StatusCode::BAD_REQUEST).filter(|_| !server.is_stopping());
            exchange
                .readiness()
                .map_or_else(|error| failure(&error, status), |()| page(JSON, json!({"ready": true}).to_string()))
        }
        Route::Infer => infer(exchange, names).await.unwrap_or_else(|error| failure(&error, None)),
        Route::Generate => generate::once(exchange, names).await.unwrap_or_else(|error| failure(&error, None)),
        Route::GenerateStream => {
            generate::stream(server, exchange, names).await.unwrap_or_else(|error| failure(&error, None))
        }
        Route::Control(operation) => match Box::pin(control(exchange, operation, names)).await {
            Ok(Value::Null) => page(JSON, String::new()),
            Ok(value) => page(JSON, value.to_string()),
            Err(error) => failure(&error, (operation == Operation::ModelReady).then_some(StatusCode::BAD_REQUEST)),
        },
    }
}

async fn control(exchange: &mut Exchange<'_>, operation: Operation, names: [&str; 2]) -> Result<Value> {
    let (body, _charge) = control::read(exchange, operation, |body, charge| {
        let body = &as_utf8(&body, charge)?[..];
        charge.settle(parse_cost::of_json(body))?;
        let parsed = if body.trim_ascii().is_empty() { Ok(Value::Null) } else { serde_json::from_slice(body) };
        parsed.map_err(|cause| error!(Malformed, "failed to parse the request JSON buffer: {cause}"))
    })
    .await?;
    // A GET changes nothing, even if it has a body.
    let body = if *exchange.head.method == Method::POST { body } else { Value::Null };
    let answer = control::answer(exchange, operation, names, body).await?;
    if matches!(operation, Operation::Unregister(_)) {
        exchange.server.regions.released(names[0]).await;
    }
    Ok(answer)
}

async fn infer(exchange: &mut Exchange<'_>, [name, version]: [&str; 2]) -> Result<Reply> {
    let wrong = |text| error!(Malformed, "inference header size should be a number of bytes, got: {}", quote(text));
    let length = exchange.header(JSON_LENGTH).map(|text| text.parse::<usize>().map_err(|_| wrong(text))).transpose();
    let mut protocol = KServe::new(Transport::Http { json_length: length.clone().unwrap_or(None) }, exchange.role);
    protocol.infer.model = name.into();
    protocol.infer.version = version.into();
    let mut message = exchange.read().await;
    if let (Ok(_), Err(error)) = (&message, length) {
        message = Err(error);
    }
    let outcome = driver::serve(exchange.server, &mut protocol, message, &mut exchange.observation).await;
    let Encoded { body, compression, info: length } = outcome?;
    let mut response = reply(if length.is_some() { BINARY } else { JSON }, body, compression);
    if let Some(length) = length {
        response.set(HeaderName::from_static(JSON_LENGTH), length.into());
    }
    Ok(response)
}

/// Makes the reply to a failure. Its status follows the error's kind, unless `status` is given.
pub fn failure(error: &Error, status: Option<StatusCode>) -> Reply {
    let mut response = page(JSON, json!({"error": status::text(error)}).to_string());
    response.status = status.unwrap_or(status::of_kserve(error.kind).http);
    if error.kind == Kind::Overloaded {
        response.set(RETRY_AFTER, 1.into());
    }
    response
}
