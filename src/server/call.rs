//! One call of Paddle's service, from its bytes to its reply's, whichever transport carried it.

use std::time::Instant;

use bytes::{Buf, Bytes};

use super::context::Context;
use crate::{
    error::{Error, Result, bail, catch_panic, error, quote},
    request::{Request, Response, epoch_micros},
    wire::{
        budget::Charge,
        chunks::Chunks,
        compression::{self, Compression},
        paddle::{json_reader, json_writer, protobuf_reader, protobuf_writer},
    },
};

const SMALLEST_GZIPPED: usize = 512;
/// A larger reply counts against the budget until it has left, since a client may be slow to read it.
const LARGEST_UNCHARGED: usize = 64 << 10;
/// Compressed bytes can grow a thousandfold.
const LIGHT_TO_INFLATE: usize = 1024;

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
    pub accepts_gzip: bool,
    pub deadline: Option<Instant>,
    /// From the transport, for a request that has none of its own.
    pub log_id: u64,
    pub body: Bytes,
    pub charge: Charge,
}

pub struct Reply {
    pub body: Chunks,
    pub gzipped: bool,
    /// A line for each node of a debug call.
    pub trace: String,
}

/// Whether `method` is `debug` rather than `inference`.
pub fn is_debug(context: &Context, service: &str, method: &str) -> Result<bool> {
    if !matches!(method, "inference" | "debug") {
        context.runtime.check_service(service)?;
        bail!(NoMethod, "there is no method {}; the methods are inference and debug", quote(method));
    }
    Ok(method == "debug")
}

/// Every failure is counted and logged by the time this returns.
pub async fn serve(context: &Context, call: Call<'_>) -> Result<Reply> {
    let Call { service, debug, format, compression, accepts_gzip, deadline, log_id, body, mut charge } = call;
    let start = epoch_micros();
    let heavy =
        body.len() > if compression == Compression::None { light_bytes(format, false) } else { LIGHT_TO_INFLATE };
    let read = if format == Format::Json { json_reader::read } else { protobuf_reader::read };
    let decode = move || {
        let body = compression.inflate(body, &mut charge)?;
        Ok((read(&body, &mut charge)?, charge))
    };
    let refuse = |error: Error| context.refused(context.runtime.check_service(service).err().unwrap_or(error), log_id);
    let admission = context.runtime.admit(deadline).map_err(refuse)?;
    let (mut request, charge): (Request, Charge) = run(heavy, admission.deadline, decode).await.map_err(refuse)?;
    request.debug = debug;
    let log_id = if request.log_id == 0 { log_id } else { request.log_id };
    request.log_id = log_id;

    let response = context.runtime.infer(&admission, service, request).await?;
    let tensors = response.outputs.iter().flat_map(|output| &output.tensors);
    let heavy =
        tensors.map(|fetched| fetched.tensor.data().memory()).sum::<usize>() > light_bytes(format, accepts_gzip);
    let encode = move || {
        let call = [start, epoch_micros()];
        let body = if format == Format::Json {
            json_writer::write(&response, call)?
        } else {
            protobuf_writer::write(&response, call)?
        };
        let gzipped = accepts_gzip && body.remaining() >= SMALLEST_GZIPPED;
        let trace = if debug { trace(&response) } else { String::new() };
        let mut body = if gzipped { compression::gzip(body) } else { body };
        if body.remaining() > LARGEST_UNCHARGED {
            body.hold(charge.for_reply(body.remaining()));
        }
        Ok(Reply { body, gzipped, trace })
    };
    run(heavy, admission.deadline, encode).await.map_err(|error| context.refused(error, log_id))
}

/// The size up to which encoding or decoding takes under about a millisecond.
fn light_bytes(format: Format, compressed: bool) -> usize {
    if format == Format::Json || compressed { 64 << 10 } else { 1 << 20 }
}

/// Heavy work leaves the network threads, so that other requests and their deadlines do not wait for it.
async fn run<T: Send + 'static>(
    heavy: bool,
    deadline: Option<Instant>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if !heavy {
        return catch_panic(work);
    }
    let task = tokio::task::spawn_blocking(|| catch_panic(work));
    let _cancel = CancelOnDrop(task.abort_handle());
    let finished = match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline.into(), task).await.map_err(|_| late())?,
        None => task.await,
    };
    finished.unwrap_or_else(|_| Err(super::context::stopping()))
}

/// Keeps work that nobody waits for any more from starting.
struct CancelOnDrop(tokio::task::AbortHandle);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub fn late() -> Error {
    error!(
        DeadlineExceeded,
        "the deadline passed while the request was being read or its reply written; allow more time"
    )
}

fn trace(response: &Response) -> String {
    response
        .spans
        .iter()
        .map(|span| format!("{}: {} us; {}\n", span.node, span.end - span.start, span.description))
        .collect()
}
