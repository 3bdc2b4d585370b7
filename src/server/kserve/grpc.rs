//! `inference.GRPCInferenceService`, and gRPC's own health service.

use std::sync::Arc;

use prost::Message as _;
use prost_reflect::DynamicMessage;
use serde_json::{Map, Value, json};

use super::{
    control::{self, Ask},
    describe,
    infer::{self, Encoded, Form},
    stream,
};
use crate::{
    base::{
        error::{Kind, Result, bail, catch_panic, error, quote},
        proto,
    },
    codec::{
        compression::Compression,
        kserve::{Infer, protobuf_reader},
        status,
    },
    os::access::Role,
    server::{
        exchange::{Exchange, Message, grpc_failure, grpc_reply},
        head::Reply,
        state::ServerState,
        work,
    },
};

const INFERENCE: &str = "/inference.GRPCInferenceService/";
const HEALTH: &str = "/grpc.health.v1.Health/";

const ASKS: [(&str, Ask); 16] = [
    ("ServerMetadata", Ask::ServerMetadata),
    ("ModelReady", Ask::ModelReady),
    ("ModelMetadata", Ask::ModelMetadata),
    ("ModelConfig", Ask::ModelConfig),
    ("ModelStatistics", Ask::Statistics),
    ("RepositoryIndex", Ask::Index),
    ("RepositoryModelLoad", Ask::Load),
    ("RepositoryModelUnload", Ask::Unload),
    ("SystemSharedMemoryStatus", Ask::RegionStatus),
    ("SystemSharedMemoryRegister", Ask::Register),
    ("SystemSharedMemoryUnregister", Ask::Unregister),
    ("CudaSharedMemoryStatus", Ask::CudaStatus),
    ("CudaSharedMemoryRegister", Ask::CudaRegister),
    ("CudaSharedMemoryUnregister", Ask::CudaUnregister),
    ("TraceSetting", Ask::Unsupported),
    ("LogSettings", Ask::Unsupported),
];

pub fn has(path: &str) -> bool {
    path.starts_with(INFERENCE) || path.starts_with(HEALTH)
}

pub fn is_probe(path: &str) -> bool {
    matches!(path.strip_prefix(INFERENCE), Some("ServerLive" | "ServerReady"))
        || path.strip_prefix(HEALTH) == Some("Check")
}

pub async fn route(server: &Arc<ServerState>, exchange: &mut Exchange<'_>) -> Reply {
    let path = exchange.head.path;
    let outcome = match path.strip_prefix(INFERENCE) {
        Some("ModelInfer") => unary(exchange).await,
        Some("ModelStreamInfer") => stream::open(server, exchange),
        method => Box::pin(other(exchange, method.unwrap_or(path)))
            .await
            .map(|bytes| grpc_reply(bytes.into(), Compression::None)),
    };
    outcome.unwrap_or_else(|error| grpc_failure(&error, status::of_kserve(error.kind).grpc))
}

async fn unary(exchange: &mut Exchange<'_>) -> Result<Reply> {
    let message = exchange.read().await.map_err(|error| exchange.server.refused(error, 0))?;
    let encoded = infer(
        exchange.server,
        exchange.role,
        message,
        &mut Infer::default(),
        (Form::Unary, exchange.accepted_encoding()),
    )
    .await?;
    Ok(grpc_reply(encoded.body, encoded.compression))
}

/// After an error `infer` has what could be read of the request's id and names.
pub async fn infer(
    server: &ServerState,
    role: Role,
    message: Message,
    infer: &mut Infer,
    reply: (Form, Compression),
) -> Result<Encoded> {
    let Message { body, compression, deadline, mut charge } = message;
    let heavy = work::is_heavy_to_read(body.len(), false, compression);
    let decode = move |infer: &mut Infer| {
        let body = compression.inflate(body, &mut charge)?;
        protobuf_reader::read(&body, infer, &mut charge).map(|()| charge)
    };
    // A stream's refusal must still carry its request's id.
    let admission = server.runtime.admit(deadline);
    let charge = match &admission {
        Err(error) if reply.0 != Form::Streamed => Err(error.clone()),
        _ if !heavy => catch_panic(|| decode(infer)),
        _ => {
            let deadline = admission.as_ref().map_or(deadline, |each| each.deadline);
            let beside = move || {
                let mut infer = Infer::default();
                Ok((decode(&mut infer), infer))
            };
            Box::pin(work::run(heavy, deadline, beside)).await.and_then(|(charge, read)| {
                *infer = read;
                charge
            })
        }
    };
    let both = charge.and_then(|charge| Ok((admission?, charge)));
    let (admission, charge) = both.map_err(|error| server.refused(error, 0))?;
    infer::serve(server, role, admission, infer, reply, charge).await
}

/// The reply's bytes.
async fn other(exchange: &mut Exchange<'_>, method: &str) -> Result<Vec<u8>> {
    let server = exchange.server;
    let encode = |json| describe::message(&format!("{method}Response"), json).map(|message| message.encode_to_vec());
    // Probes are answered even on a connection past the limit.
    if is_probe(exchange.head.path) {
        exchange.body.skip(4096, server.spec.read_timeout).await;
        return match method {
            "ServerLive" => encode(json!({"live": true})),
            "ServerReady" => encode(json!({"ready": server.readiness().is_ok()})),
            // `status`, as SERVING or NOT_SERVING.
            _ => Ok(vec![0x08, if server.readiness().is_ok() { 1 } else { 2 }]),
        };
    }
    let Some(&(name, ask)) = ASKS.iter().find(|each| each.0 == method) else {
        bail!(NoMethod, "there is no method {}; docs/kserve.md lists those that there are", quote(method));
    };
    let (mut request, _charge) = control::read(exchange, ask, move |body, _| {
        let descriptor = proto::descriptor(&format!("{name}Request")).expect("each method that is allowed has one");
        let request = DynamicMessage::decode(descriptor, body)
            .map_err(|cause| error!(Malformed, "this is no {name}Request: {cause}"))?;
        Ok(proto::to_json(&request))
    })
    .await?;
    // Over HTTP a parameter is its value, not a message with one.
    for value in request.get_mut("parameters").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut) {
        *value =
            value.as_object_mut().and_then(|choice| choice.values_mut().next()).map(Value::take).unwrap_or_default();
    }
    let text = |key: &str| request[key].as_str().unwrap_or_default().to_owned();
    let name = text("name") + &text("model_name");
    let version = text("version");
    encode(match (ask, control::answer(server, ask, [&name, &version], request).await) {
        (Ask::ModelReady, Err(error)) if error.kind == Kind::InvalidInput => return Err(error),
        (Ask::ModelReady, outcome) => json!({"ready": outcome.is_ok()}),
        (_, Err(error)) => return Err(error),
        (Ask::ModelConfig, Ok(config)) => json!({"config": config}),
        (Ask::Index, Ok(models)) => json!({"models": models}),
        (Ask::RegionStatus | Ask::CudaStatus, Ok(regions)) => {
            let named = |region: &Value| (region["name"].as_str().unwrap_or_default().to_owned(), region.clone());
            json!({"regions": regions.as_array().into_iter().flatten().map(named).collect::<Value>()})
        }
        (_, Ok(Value::Null)) => json!({}),
        (_, Ok(value)) => value,
    })
}
