//! `inference.GRPCInferenceService`, and the way to gRPC's own services.

use std::sync::Arc;

use prost::Message as _;
use prost_reflect::DynamicMessage;
use serde_json::{Map, Value, json};

use super::{
    control::{self, Operation},
    describe, health,
    infer::{KServe, Transport},
    reflection, settings, stream,
};
use crate::{
    base::{
        error::{Kind, Result, error, quote},
        proto,
    },
    codec::{compression::Compression, parse_cost, status},
    server::{
        driver,
        exchange::{Exchange, grpc_failure, grpc_reply},
        head::Reply,
        shared_memory::RegionKind::{Cuda, System},
        state::ServerState,
    },
};

const INFERENCE: &str = "/inference.GRPCInferenceService/";
const HEALTH: &str = "/grpc.health.v1.Health/";

const METHODS: [(&str, Operation); 16] = [
    ("ServerMetadata", Operation::ServerMetadata),
    ("ModelReady", Operation::ModelReady),
    ("ModelMetadata", Operation::ModelMetadata),
    ("ModelConfig", Operation::ModelConfig),
    ("ModelStatistics", Operation::Statistics),
    ("RepositoryIndex", Operation::Index),
    ("RepositoryModelLoad", Operation::Load),
    ("RepositoryModelUnload", Operation::Unload),
    ("SystemSharedMemoryStatus", Operation::RegionStatus(System)),
    ("SystemSharedMemoryRegister", Operation::Register(System)),
    ("SystemSharedMemoryUnregister", Operation::Unregister(System)),
    ("CudaSharedMemoryStatus", Operation::RegionStatus(Cuda)),
    ("CudaSharedMemoryRegister", Operation::Register(Cuda)),
    ("CudaSharedMemoryUnregister", Operation::Unregister(Cuda)),
    ("TraceSetting", Operation::TraceSettings),
    ("LogSettings", Operation::LogSettings),
];

pub fn has(path: &str) -> bool {
    path.starts_with(INFERENCE) || path.starts_with(HEALTH) || reflection::PATHS.contains(&path)
}

pub fn is_probe(path: &str) -> bool {
    matches!(path.strip_prefix(INFERENCE), Some("ServerLive" | "ServerReady"))
        || matches!(path, health::CHECK | health::WATCH)
}

pub async fn route(server: &Arc<ServerState>, exchange: &mut Exchange<'_>) -> Reply {
    let path = exchange.head.path;
    let outcome = match path.strip_prefix(INFERENCE) {
        Some("ModelInfer") => unary(exchange).await,
        Some("ModelStreamInfer") => stream::open(server, exchange),
        None if path == health::CHECK => Box::pin(health::check(server, exchange)).await,
        None if path == health::WATCH => Box::pin(health::watch(server, exchange)).await,
        None if reflection::PATHS.contains(&path) => reflection::open(server, exchange),
        method => Box::pin(other(exchange, method.unwrap_or(path)))
            .await
            .map(|bytes| grpc_reply(bytes.into(), Compression::None)),
    };
    outcome.unwrap_or_else(|error| grpc_failure(&error, status::of_kserve(error.kind).grpc))
}

async fn unary(exchange: &mut Exchange<'_>) -> Result<Reply> {
    let mut protocol = KServe::new(Transport::Grpc, exchange.role);
    let mut message = exchange.read().await;
    if let (Ok(message), Some(preferred)) = (&mut message, exchange.preferred_encoding()) {
        message.accepted = preferred;
    }
    let encoded = driver::serve(exchange.server, &mut protocol, message, &mut exchange.observation).await?;
    Ok(grpc_reply(encoded.body, encoded.compression))
}

/// Serves any method but inference, and returns the bytes of its reply.
async fn other(exchange: &mut Exchange<'_>, method: &str) -> Result<Vec<u8>> {
    let server = exchange.server;
    let encode = |json| describe::message(&format!("{method}Response"), json).map(|message| message.encode_to_vec());
    // Probes are answered even on a connection past the limit.
    if is_probe(exchange.head.path) {
        exchange.body.skip(4096, server.spec.read_timeout).await;
        return match method {
            "ServerLive" => encode(json!({"live": true})),
            _ => encode(json!({"ready": server.readiness().is_ok()})),
        };
    }
    let Some(&(name, operation)) = METHODS.iter().find(|each| each.0 == method) else {
        let error = error!(NoMethod, "there is no method {}; docs/kserve.md lists those that there are", quote(method));
        return Err(exchange.misrouted(error));
    };
    let (mut request, _charge) = control::read(exchange, operation, move |body, charge| {
        let descriptor = proto::descriptor(&format!("{name}Request")).expect("each method that is allowed has one");
        charge.settle(parse_cost::of_protobuf(&body, &descriptor))?;
        let request = DynamicMessage::decode(descriptor, body)
            .map_err(|cause| error!(Malformed, "this is no {name}Request: {cause}"))?;
        Ok(proto::to_json(&request))
    })
    .await?;
    // gRPC wraps each parameter's value in a message. It is unwrapped, to match the JSON that comes over HTTP.
    for value in request.get_mut("parameters").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut) {
        *value =
            value.as_object_mut().and_then(|choice| choice.values_mut().next()).map(Value::take).unwrap_or_default();
    }
    let text = |key: &str| request[key].as_str().unwrap_or_default().to_owned();
    let name = text("name") + &text("model_name");
    let version = text("version");
    if matches!(operation, Operation::TraceSettings | Operation::LogSettings) {
        request = settings::from_grpc(request);
    }
    let answer = control::answer(exchange, operation, [&name, &version], request).await;
    if matches!(operation, Operation::Unregister(_)) {
        server.regions.released(&name).await;
    }
    encode(match (operation, answer) {
        (Operation::ModelReady, Err(error)) if error.kind == Kind::InvalidInput => return Err(error),
        (Operation::ModelReady, outcome) => json!({"ready": outcome.is_ok()}),
        (_, Err(error)) => return Err(error),
        (Operation::ModelConfig, Ok(config)) => json!({"config": config}),
        (Operation::TraceSettings, Ok(own)) => settings::traces_to_grpc(&own),
        (Operation::LogSettings, Ok(own)) => settings::log_to_grpc(&own),
        (Operation::Index, Ok(models)) => json!({"models": models}),
        (Operation::RegionStatus(_), Ok(regions)) => {
            let named = |region: &Value| (region["name"].as_str().unwrap_or_default().to_owned(), region.clone());
            json!({"regions": regions.as_array().into_iter().flatten().map(named).collect::<Value>()})
        }
        (_, Ok(Value::Null)) => json!({}),
        (_, Ok(value)) => value,
    })
}
