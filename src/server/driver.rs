//! The steps of an inference request, the same for every protocol: admit, decode, resolve, infer, encode and count.

#![expect(clippy::manual_async_fn, reason = "an `async fn` copies each argument once more, and these are large")]

use std::{
    mem::{replace, take},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, StreamExt};

use super::{
    observe::Observation,
    patience,
    state::{ServerState, late, stopping, within},
};
use crate::{
    base::{
        error::{Error, Kind, Result, bail, catch_panic, error},
        request::{Feed, Part, Request, Response},
        tensor::TensorInfo,
    },
    codec::{
        budget::{Budget, Charge, ReplyWindow, SharePermit},
        chunks::Chunks,
        compression::Compression,
    },
    engine::answers,
    graph::Service,
    runtime::{Admission, Routes, Runtime},
};

const SMALLEST_COMPRESSED: usize = 512;
const LARGEST_LIGHT_TEXT: usize = 64 << 10;
/// Printing numbers adds about this many times their bytes.
const PRINTED_GROWTH: usize = 3;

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

    /// Whether enough has been read to [`resolve`](Self::resolve). The log then names the model of a refused request.
    fn names_service(&self) -> bool {
        self.resolves_first()
    }

    /// Returns the `id` of a KServe request once that has been decoded, even if the rest could not be.
    fn kserve_id(&self) -> &str {
        ""
    }

    /// Returns Paddle's number for a request whose body could not be decoded, or 0.
    fn log_id(&self) -> u64 {
        0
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

impl Message {
    fn is_heavy(&self, protocol: &impl Protocol) -> bool {
        protocol.size(self.body.len()).is_heavy_to_read(self.compression)
    }
}

/// A request that has been admitted, decoded and resolved.
pub struct Call<'a> {
    pub server: &'a ServerState,
    pub admission: Admission,
    pub service: Arc<Service>,
    pub request: Request,
    pub charge: Charge,
    /// What the reply may be compressed with.
    accepted: Compression,
    /// Whether the reply that is being encoded is the request's last.
    pub is_last: bool,
}

pub struct Encoded<Info> {
    pub body: Chunks,
    pub compression: Compression,
    pub info: Info,
}

/// A call's turn to enter its stream's window. The stream starts no other call until this is dropped. Its replies leave
/// in order, so a later call that took the last place would wait for ever behind an earlier one that has none.
pub struct Turn<'a> {
    window: &'a ReplyWindow,
    is_taken: &'a AtomicBool,
}

impl<'a> Turn<'a> {
    pub fn take(window: &'a ReplyWindow, is_taken: &'a AtomicBool) -> Self {
        is_taken.store(true, Relaxed);
        Self { window, is_taken }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.is_taken.store(false, Relaxed);
    }
}

/// Serves one request. If `message` is an error, that is the outcome. Every failure is counted and logged once.
pub fn serve<P: Protocol>(
    server: &ServerState,
    protocol: &mut P,
    message: Result<Message>,
    observation: &mut Observation,
) -> impl Future<Output = Result<Encoded<P::ReplyInfo>>> {
    async move {
        let call = open(server, protocol, message, observation).await?;
        answer(call, protocol, None, observation).await
    }
}

/// Takes the steps of [`serve`] up to the run. [`answer`] or [`answer_in_parts`] takes the rest.
pub fn open<'a, P: Protocol>(
    server: &'a ServerState,
    protocol: &mut P,
    message: Result<Message>,
    observation: &mut Observation,
) -> impl Future<Output = Result<Call<'a>>> {
    async move {
        let runtime = &*server.runtime;
        let mut message = message.map_err(|error| refuse_unread(runtime, protocol, None, observation, error))?;
        observation.note_request(message.body.len());
        let mut admission = match runtime.admit(message.deadline) {
            Ok(admission) => admission,
            Err(error) => {
                if protocol.decodes_refused() {
                    _ = Box::pin(decode(protocol, None, message.deadline, &mut message)).await;
                }
                return Err(refuse_unread(runtime, protocol, None, observation, error));
            }
        };
        let Admission { started, deadline, .. } = admission;
        let refuse = |error: Error, service: Option<&Service>, protocol: &P, observation: &mut Observation| {
            refuse_unread(runtime, protocol, service.map(|service| (service, started)), observation, error)
        };

        // The routes are dropped as soon as the service is known, so that a request keeps no other model from being freed.
        let mut resolve = |protocol: &P| protocol.resolve(runtime, &admission.routes.take().expect("it resolves once"));
        let early = protocol.resolves_first().then(|| resolve(protocol)).transpose();
        let early = early.map_err(|error| refuse(error, None, protocol, observation))?;
        let decoded = match message.is_heavy(protocol) {
            false => decode_here(protocol, early.as_deref(), &mut message),
            true => Box::pin(decode(protocol, early.as_ref(), deadline, &mut message)).await,
        };
        let mut request = decoded.map_err(|error| refuse(error, early.as_deref(), protocol, observation))?;
        observation.note_log_id(request.context.log_id);
        observation.note_kserve_id(protocol.kserve_id());
        let service = early.map_or_else(|| resolve(protocol), Ok);
        let service = service.map_err(|error| refuse(error, None, protocol, observation))?;
        observation.note_service(&service);
        observation.begin();
        observation.complete(&mut request.context);

        let Message { accepted, charge, .. } = message;
        let mut call = Call { server, admission, service, request, charge, accepted, is_last: true };
        let prepared = protocol.prepare(&mut call).await;
        prepared.map_err(|error| refuse_run(runtime, &call.admission, &call.service, observation, error))?;
        Ok(call)
    }
}

/// Runs a call, and encodes its reply. A call of a stream brings its `turn`.
pub fn answer<P: Protocol>(
    mut call: Call<'_>,
    protocol: &mut P,
    turn: Option<Turn<'_>>,
    observation: &mut Observation,
) -> impl Future<Output = Result<Encoded<P::ReplyInfo>>> {
    async move {
        let Call { server, admission, service, request, charge, .. } = &mut call;
        let runtime = &*server.runtime;
        let is_small = charge.is_small();
        let expected = service.share.expected_reply(is_small, || declared_reply(service));
        let share = match (!charge.needs_window(expected)).then(|| take_share(service, request, charge)) {
            Some(Ok(share)) => share,
            _ => {
                let room = within(admission.deadline, wait_for_room(service, request, charge, expected, turn.as_ref()));
                Box::pin(room).await.map_err(|error| refuse_run(runtime, admission, service, observation, error))?
            }
        };
        drop(turn);
        let unanswered = LogIfDropped(runtime, observation);
        let response = runtime.infer(admission, service, request).await;
        std::mem::forget(unanswered);
        drop(share);
        let response = response.inspect_err(|error| observation.note_failure(error));
        let response = response.map_err(|error| protocol.explain(error, &call))?;

        call.request.feeds.clear();
        let (size, write) = protocol.encoder(response, &call).map_err(|error| observation.refuse(runtime, error))?;
        call.service.share.note_reply(is_small, size.all + size.text * PRINTED_GROWTH);
        drop(call.service);
        let encoded = match size.is_heavy_to_write(call.accepted) {
            false => encode_here(write, call.accepted, call.charge),
            true => Box::pin(encode(size, write, call.accepted, call.admission.deadline, call.charge)).await,
        };
        encoded.map_err(|error| observation.refuse(runtime, error))
    }
}

/// Runs a call that may get any number of replies, and gives each to `send`, which returns whether to go on. Nothing runs
/// far ahead of that. Returns whether the last reply was marked as such.
///
/// If `send` is kept waiting for `--read_timeout_s` or past the deadline, the call fails, since the model may be waiting
/// for it in turn.
pub async fn answer_in_parts<P: Protocol, F: Future<Output = bool>>(
    call: &mut Call<'_>,
    protocol: &mut P,
    turn: Option<Turn<'_>>,
    observation: &mut Observation,
    mut send: impl FnMut(&P, Part<Encoded<P::ReplyInfo>>) -> F,
) -> Result<bool> {
    let server = call.server;
    let runtime = &*server.runtime;
    let service = call.service.clone();
    let deadline = call.admission.deadline;
    let account = call.charge.account().clone();
    let mut request = call.request.clone();
    let room = async {
        // This is for the answers that wait between the model and here.
        patience::retry(&account, || call.charge.settle(answers::WINDOW)).await?;
        patience::retry(&account, || take_share(&service, &request, &mut call.charge)).await
    };
    let share = within(deadline, room).await;
    let _share = share.map_err(|error| refuse_run(runtime, &call.admission, &service, observation, error))?;
    drop(turn);
    let mut parts = runtime.infer_in_parts(&call.admission, &service, &mut request);
    loop {
        let unanswered = LogIfDropped(runtime, observation);
        let next = parts.next().await;
        std::mem::forget(unanswered);
        let Some(Part { outcome, is_last }) = next else { break };
        call.is_last = is_last;
        let outcome = match outcome {
            Ok(response) => {
                let encoder = protocol.encoder(response, call);
                let (size, write) = encoder.map_err(|error| observation.refuse(runtime, error))?;
                let encoded = encode(size, write, call.accepted, deadline, account.charge(0)).await;
                // A reply that cannot be sent ends the call, since its client would otherwise miss one unawares.
                let encoded = encoded.map_err(|error| observation.refuse(runtime, error))?;
                observation.note_answer(|| encoded.body.remaining());
                Ok(encoded)
            }
            Err(error) => {
                observation.note_failure(&error);
                Err(protocol.explain(error, call))
            }
        };
        let sent =
            tokio::time::timeout(server.spec.read_timeout, send(protocol, Part { outcome, is_last })).map(|sent| {
                let seconds = server.spec.read_timeout.as_secs();
                sent.map_err(|_| {
                    error!(SlowClient, "no reply was read for {seconds} s (--read_timeout_s); read them as they come")
                })
            });
        // The last reply holds up no model, and may itself say that the deadline has passed.
        let goes_on = within(deadline.filter(|_| !is_last), sent).await;
        let goes_on = goes_on.map_err(|error| observation.refuse(runtime, error))?;
        if is_last {
            observation.note_end();
        }
        if is_last || !goes_on {
            return Ok(true);
        }
    }
    observation.note_end();
    call.is_last = true;
    Ok(false)
}

/// A guard that logs its request as cancelled, unless it is forgotten. A client that gives up wants to find that too.
struct LogIfDropped<'a>(&'a Runtime, &'a Observation);

impl Drop for LogIfDropped<'_> {
    #[cold]
    fn drop(&mut self) {
        let error = error!(Cancelled, "its client left, or its connection was closed, before the answer");
        self.0.log_failure(&error, self.1.subject());
    }
}

/// Counts and logs the failure of a request that has not become a call, with as much as is known of it. `resolved` has
/// its service and the time of its admission, if it got so far.
#[cold]
fn refuse_unread(
    runtime: &Runtime,
    protocol: &impl Protocol,
    resolved: Option<(&Service, Instant)>,
    observation: &mut Observation,
    error: Error,
) -> Error {
    observation.note_log_id(protocol.log_id());
    observation.note_kserve_id(protocol.kserve_id());
    let is_unknown = matches!(error.kind, Kind::NoService | Kind::NotFound);
    if let Some((service, started)) = resolved {
        observation.note_service(service);
        service.metrics.failed(error.kind, started.elapsed());
    } else if !is_unknown
        && protocol.names_service()
        && let Ok(service) = protocol.resolve(runtime, &runtime.routes())
    {
        observation.note_service(&service);
        // A model's own figures must show that it is being refused for load, whichever limit does that.
        if error.kind == Kind::Overloaded {
            service.metrics.failed(error.kind, Duration::ZERO);
        }
    }
    // A sender who has not been let in must not be able to ask for spans.
    if !matches!(error.kind, Kind::Unsecured | Kind::Unauthenticated | Kind::Forbidden) {
        observation.begin();
    }
    observation.refuse(runtime, error)
}

/// Counts and logs the failure of a call that its service has not seen.
#[cold]
fn refuse_run(
    runtime: &Runtime,
    admission: &Admission,
    service: &Service,
    observation: &mut Observation,
    error: Error,
) -> Error {
    service.metrics.failed(error.kind, admission.started.elapsed());
    observation.refuse(runtime, error)
}

/// Does what [`encode_here`] does, on another thread if the work is heavy.
async fn encode<Info: Send + 'static>(
    size: Size,
    write: impl Encoder<Info>,
    accepted: Compression,
    deadline: Option<Instant>,
    mut charge: Charge,
) -> Result<Encoded<Info>> {
    let is_heavy = size.is_heavy_to_write(accepted);
    if is_heavy {
        // The outputs may have to wait for a thread.
        check_printed(size.printed, charge.budget()).and_then(|()| charge.hold_reply(size.all + size.printed))?;
    }
    run(is_heavy, deadline, move || encode_here(write, accepted, charge)).await
}

fn check_printed(bytes: usize, budget: &Budget) -> Result<()> {
    let most = budget.max_total;
    if bytes > most {
        bail!(
            TooLarge,
            "written as text or lists, the reply may take {bytes} bytes, over --max_buffered_bytes of {most}; ask for raw or binary outputs, or raise that flag"
        );
    }
    Ok(())
}

/// Returns the bytes of a reply by the service's signature, with every variable dimension as 1.
#[cold]
fn declared_reply(service: &Service) -> usize {
    let bytes = |info: &TensorInfo| {
        let sizes = info.dims.iter().flatten().map(|size| size.unwrap_or(1));
        sizes.fold(info.dtype.size(), usize::saturating_mul)
    };
    service.signature.outputs.iter().map(bytes).fold(0, usize::saturating_add)
}

/// Books all that a decoded request holds while it waits for its service, and counts it in that service's share.
fn take_share<'a>(service: &'a Service, request: &Request, charge: &mut Charge) -> Result<Option<SharePermit<'a>>> {
    let share = service.share.take(charge, &service.spec().name)?;
    // The fixed cost of a request includes a few tensors.
    let tensors = (request.feeds.len() + request.fetches.len()).saturating_sub(4);
    charge.settle(tensors * size_of::<Feed>()).map(|()| share)
}

/// Does what [`take_share`] does, but first waits until there is room for the request and its `expected` reply.
async fn wait_for_room<'a>(
    service: &'a Service,
    request: &Request,
    charge: &mut Charge,
    expected: usize,
    turn: Option<&Turn<'_>>,
) -> Result<Option<SharePermit<'a>>> {
    let account = charge.account().clone();
    if charge.needs_window(expected) {
        patience::retry(&account, || charge.settle(0)).await?;
        charge.enter(turn.map_or(&account.window, |turn| turn.window), expected).await;
        // The reply may yet turn out small, so the request runs even if this wait does not help.
        _ = patience::retry(&account, || account.budget().check_overdraft()).await;
    }
    patience::retry(&account, || take_share(service, request, charge)).await
}

/// Takes the message's body, and reads it on this thread.
fn decode_here(protocol: &mut impl Protocol, service: Option<&Service>, message: &mut Message) -> Result<Request> {
    let Message { body, compression, charge, .. } = message;
    catch_panic(|| {
        if *compression != Compression::None {
            *body = compression.inflate(take(body), charge)?;
        }
        protocol.decode(take(body), service, charge)
    })
}

/// Does what [`decode_here`] does, on another thread if the work is heavy.
async fn decode<P: Protocol>(
    protocol: &mut P,
    service: Option<&Arc<Service>>,
    deadline: Option<Instant>,
    message: &mut Message,
) -> Result<Request> {
    let is_heavy = message.is_heavy(protocol);
    // The charge goes with the body, since the work may outlast a request that has passed its deadline.
    let empty = Message { body: Bytes::new(), charge: message.charge.account().charge(0), ..*message };
    let mut moved = (take(protocol), replace(message, empty));
    let service = service.cloned();
    let read = move || Ok((decode_here(&mut moved.0, service.as_deref(), &mut moved.1), moved));
    let outcome;
    (outcome, (*protocol, *message)) = run(is_heavy, deadline, read).await?;
    outcome
}

/// Writes a reply on this thread, compresses it if that is worth while, and passes the request's charge on to it.
fn encode_here<Info>(write: impl Encoder<Info>, accepted: Compression, mut charge: Charge) -> Result<Encoded<Info>> {
    catch_panic(|| {
        let (mut body, info) = write()?;
        let compression = if body.remaining() >= SMALLEST_COMPRESSED { accepted } else { Compression::None };
        if compression != Compression::None {
            body = compression.deflate(body);
        }
        charge.hold_reply(body.remaining())?;
        body.charge = Some(charge);
        Ok(Encoded { body, compression, info })
    })
}

/// The bytes to be read or written. Work on them is heavy if it takes over about a millisecond.
#[derive(Clone, Copy)]
pub struct Size {
    pub all: usize,
    /// The part of `all` that is parsed or printed, and not only copied.
    pub text: usize,
    /// For a reply that is heavy to print, the most bytes that its text can take.
    pub printed: usize,
    /// Whether the work waits for a GPU.
    pub waits: bool,
}

impl Size {
    pub fn new(bytes: usize, is_text: bool) -> Self {
        Self { all: bytes, text: if is_text { bytes } else { 0 }, printed: 0, waits: false }
    }

    /// Adds the bound on a reply's text. `costs` are those of the tensors that will be printed.
    pub fn printing(self, costs: impl Iterator<Item = usize>) -> Self {
        Self { printed: if self.text > LARGEST_LIGHT_TEXT { costs.sum() } else { 0 }, ..self }
    }

    pub fn is_heavy_to_write(self, compression: Compression) -> bool {
        let slow = if compression == Compression::None { self.text } else { self.all };
        slow > LARGEST_LIGHT_TEXT || self.all > 1 << 20 || self.waits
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
