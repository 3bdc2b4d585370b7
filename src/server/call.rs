//! One call of Paddle's service, from its bytes to its reply's, whichever transport carried it.

use std::time::Instant;

use bytes::Bytes;

use super::{state::ServerState, work};
use crate::{
    base::{
        error::{Error, Result, bail, quote},
        request::{Request, Response, epoch_micros},
    },
    codec::{
        budget::Charge,
        chunks::Chunks,
        compression::Compression,
        paddle::{json_reader, json_writer, protobuf_reader, protobuf_writer},
    },
    runtime::Target,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Protobuf,
    Json,
}

pub struct Call<'a> {
    pub service: &'a str,
    pub debug: bool,
    pub format: Format,
    pub compression: Compression,
    /// What the reply may be compressed with.
    pub accepted: Compression,
    pub deadline: Option<Instant>,
    /// From the transport, for a request that has none of its own.
    pub log_id: u64,
    pub body: Bytes,
    pub charge: Charge,
}

pub struct Reply {
    pub body: Chunks,
    pub compression: Compression,
    /// A line for each node of a debug call.
    pub trace: String,
}

/// Whether `method` is `debug` rather than `inference`.
pub fn is_debug(server: &ServerState, service: &str, method: &str) -> Result<bool> {
    if !matches!(method, "inference" | "debug") {
        server.runtime.check_service(service)?;
        bail!(NoMethod, "there is no method {}; the methods are inference and debug", quote(method));
    }
    Ok(method == "debug")
}

/// Every failure is counted and logged by the time this returns.
pub async fn serve(server: &ServerState, call: Call<'_>) -> Result<Reply> {
    let Call { service, debug, format, compression, accepted, deadline, log_id, body, mut charge } = call;
    let start = epoch_micros();
    let heavy = work::is_heavy_to_read(body.len(), format == Format::Json, compression);
    let read = if format == Format::Json { json_reader::read } else { protobuf_reader::read };
    let decode = move || {
        let body = compression.inflate(body, &mut charge)?;
        Ok((read(&body, &mut charge)?, charge))
    };
    let refuse = |error: Error| server.refused(server.runtime.check_service(service).err().unwrap_or(error), log_id);
    let admission = server.runtime.admit(deadline).map_err(refuse)?;
    let (mut request, charge): (Request, Charge) =
        work::run(heavy, admission.deadline, decode).await.map_err(refuse)?;
    request.debug = debug;
    let log_id = if request.context.log_id == 0 { log_id } else { request.context.log_id };
    request.context.log_id = log_id;

    let response = server.runtime.infer(&admission, Target::Titled(service), &mut request).await?;
    let tensors = response.outputs.iter().flat_map(|output| &output.tensors);
    let bytes = tensors.map(|fetched| fetched.tensor.data().memory()).sum();
    let heavy = work::is_heavy_to_write(bytes, format == Format::Json, accepted);
    drop(request);
    let encode = move || {
        let call = [start, epoch_micros()];
        let body = if format == Format::Json {
            json_writer::write(&response, call)?
        } else {
            protobuf_writer::write(&response, call)?
        };
        let (body, compression) = work::seal(body, accepted, charge);
        Ok(Reply { body, compression, trace: if debug { trace(&response) } else { String::new() } })
    };
    work::run(heavy, admission.deadline, encode).await.map_err(|error| server.refused(error, log_id))
}

fn trace(response: &Response) -> String {
    response
        .spans
        .iter()
        .map(|span| format!("{}: {} us; {}\n", span.node, span.end - span.start, span.description))
        .collect()
}
