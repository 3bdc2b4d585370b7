//! The steps of an inference request, the same for every protocol: admit, decode, resolve, infer, encode and count.

use std::{mem::take, sync::Arc, time::Instant};

use bytes::{Buf, Bytes};

use super::state::{ServerState, late, stopping};
use crate::{
    base::{
        error::{Error, Result, catch_panic},
        request::{Request, Response},
    },
    codec::{budget::Charge, chunks::Chunks, compression::Compression},
    graph::Service,
    runtime::{Admission, Routes, Runtime},
};

const SMALLEST_COMPRESSED: usize = 512;
/// A larger reply counts against the budget until it has left, since a client may be slow to read it.
const LARGEST_UNCHARGED: usize = 64 << 10;

/// What a protocol supplies to the driver. A value serves one request, and keeps what its reply needs from it.
pub trait Protocol: Default + Send + 'static {
    /// What the transport needs to know of a reply besides its body.
    type ReplyInfo: Send + 'static;

    /// Whether the service is resolved before the body is decoded. Otherwise the body may name it.
    fn resolves_first(&self) -> bool;

    /// Whether a request that is not admitted must be decoded all the same, so that its refusal can carry its id.
    fn decodes_refused(&self) -> bool {
        false
    }

    fn resolve(&self, runtime: &Runtime, routes: &Routes) -> Result<Arc<Service>>;

    /// Says how much there is to decode in a body of `length` bytes.
    fn size(&self, length: usize) -> Size;

    /// Reads an inflated body, on any thread. It gets the service if that [resolves first](Self::resolves_first).
    fn decode(&mut self, body: Bytes, service: Option<&Service>, charge: &mut Charge) -> Result<Request>;

    /// Completes the request once both its body and its service are known, just before it runs.
    async fn prepare(&mut self, _call: &mut Call<'_>) -> Result<()> {
        Ok(())
    }

    /// Puts the service's error into the words that this protocol's clients expect.
    fn explain(&self, error: Error, _call: &Call) -> Error {
        error
    }

    /// Returns the size of the reply, and a function that writes it on any thread.
    fn encoder(&mut self, response: Response, call: &Call)
    -> Result<(Size, impl Encoder<Self::ReplyInfo> + use<Self>)>;
}

/// A function that writes a reply's body.
pub trait Encoder<Info>: FnOnce() -> Result<(Chunks, Info)> + Send + 'static {}

impl<Info, F: FnOnce() -> Result<(Chunks, Info)> + Send + 'static> Encoder<Info> for F {}

/// A request as its transport delivered it.
pub struct Message {
    pub body: Bytes,
    pub compression: Compression,
    /// What the reply may be compressed with.
    pub accepted: Compression,
    pub deadline: Option<Instant>,
    pub charge: Charge,
}

/// A request that has been admitted, decoded and resolved.
pub struct Call<'a> {
    pub server: &'a ServerState,
    pub admission: Admission,
    pub service: Arc<Service>,
    pub request: Request,
    pub charge: Charge,
}

pub struct Encoded<Info> {
    pub body: Chunks,
    pub compression: Compression,
    pub info: Info,
}

/// Serves one request. If `message` is an error, that is the outcome. Every failure is counted and logged once.
///
/// `log_id` comes from the transport, and is used if the request's body has none.
pub async fn serve<P: Protocol>(
    server: &ServerState,
    protocol: &mut P,
    message: Result<Message>,
    log_id: u64,
) -> Result<Encoded<P::ReplyInfo>> {
    let runtime = &*server.runtime;
    let message = message.map_err(|error| server.refused(error, log_id))?;
    let accepted = message.accepted;
    let mut admission = match runtime.admit(message.deadline) {
        Ok(admission) => admission,
        Err(error) => {
            if protocol.decodes_refused() {
                _ = Box::pin(decode(protocol, None, message.deadline, message)).await;
            }
            return Err(server.refused(error, log_id));
        }
    };
    let Admission { started, deadline, .. } = admission;
    let refuse = |error: Error, service: Option<&Service>, log_id| {
        service.inspect(|service| service.metrics.failed(error.kind, started.elapsed()));
        server.refused(error, log_id)
    };

    // The routes are dropped as soon as the service is known, so that a request keeps no other model from being freed.
    let mut resolve = |protocol: &P| protocol.resolve(runtime, &admission.routes.take().expect("it resolves once"));
    let early = protocol.resolves_first().then(|| resolve(protocol)).transpose();
    let early = early.map_err(|error| refuse(error, None, log_id))?;
    let decoded = decode(protocol, early.as_ref(), deadline, message).await;
    let (mut request, charge) = decoded.map_err(|error| refuse(error, early.as_deref(), log_id))?;
    let log_id = if request.context.log_id == 0 { log_id } else { request.context.log_id };
    request.context.log_id = log_id;
    let service = early.map_or_else(|| resolve(protocol), Ok).map_err(|error| refuse(error, None, log_id))?;

    let mut call = Call { server, admission, service, request, charge };
    protocol.prepare(&mut call).await.map_err(|error| refuse(error, Some(&call.service), log_id))?;
    let response = runtime.infer(&call.admission, &call.service, &mut call.request).await;
    let response = response.map_err(|error| protocol.explain(error, &call))?;

    call.request.feeds.clear();
    let (size, write) = protocol.encoder(response, &call).map_err(|error| refuse(error, None, log_id))?;
    drop(call.service);
    let charge = call.charge;
    let encode = move || write().map(|(body, info)| seal(body, info, accepted, charge));
    let encoded = run(size.is_heavy_to_write(accepted), call.admission.deadline, encode).await;
    encoded.map_err(|error| refuse(error, None, log_id))
}

async fn decode<P: Protocol>(
    protocol: &mut P,
    service: Option<&Arc<Service>>,
    deadline: Option<Instant>,
    Message { body, compression, mut charge, .. }: Message,
) -> Result<(Request, Charge)> {
    let is_heavy = protocol.size(body.len()).is_heavy_to_read(compression);
    let read = move |protocol: &mut P, service: Option<&Service>| {
        let body = compression.inflate(body, &mut charge)?;
        Ok((protocol.decode(body, service, &mut charge)?, charge))
    };
    if !is_heavy {
        return catch_panic(|| read(protocol, service.map(Arc::as_ref)));
    }
    let mut moved = take(protocol);
    let service = service.cloned();
    let read_there = move || Ok((read(&mut moved, service.as_deref()), moved));
    let outcome;
    (outcome, *protocol) = Box::pin(run(true, deadline, read_there)).await?;
    outcome
}

/// Compresses a reply if that is worth while, and passes the request's charge on to it.
fn seal<Info>(body: Chunks, info: Info, accepted: Compression, charge: Charge) -> Encoded<Info> {
    let compression = if body.remaining() >= SMALLEST_COMPRESSED { accepted } else { Compression::None };
    let mut body = compression.deflate(body);
    if body.remaining() > LARGEST_UNCHARGED {
        body.hold(charge.for_reply(body.remaining()));
    }
    Encoded { body, compression, info }
}

/// The bytes to be read or written. Work on them is heavy if it takes over about a millisecond.
#[derive(Clone, Copy)]
pub struct Size {
    pub all: usize,
    /// The part of `all` that is parsed or printed, and not only copied.
    pub text: usize,
}

impl Size {
    pub fn new(bytes: usize, is_text: bool) -> Self {
        Self { all: bytes, text: if is_text { bytes } else { 0 } }
    }

    pub fn is_heavy_to_write(self, compression: Compression) -> bool {
        let slow = if compression == Compression::None { self.text } else { self.all };
        slow > 64 << 10 || self.all > 1 << 20
    }

    /// A compressed body is heavy much sooner, since it can grow a thousandfold.
    pub fn is_heavy_to_read(self, compression: Compression) -> bool {
        if compression == Compression::None { self.is_heavy_to_write(compression) } else { self.all > 1024 }
    }
}

/// Runs light work here, and heavy work on another thread so that other requests and their deadlines do not wait.
pub async fn run<T: Send + 'static>(
    is_heavy: bool,
    deadline: Option<Instant>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if !is_heavy {
        return catch_panic(work);
    }
    let task = tokio::task::spawn_blocking(|| catch_panic(work));
    let _cancel = CancelOnDrop(task.abort_handle());
    let finished = match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline.into(), task).await.map_err(|_| late())?,
        None => task.await,
    };
    finished.unwrap_or_else(|_| Err(stopping()))
}

/// Keeps work from starting once nobody waits for it.
struct CancelOnDrop(tokio::task::AbortHandle);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
