//! `ModelStreamInfer`: requests that run at the same time, and replies in their order. Those of a decoupled model leave
//! as they come, between the others.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use bytes::Buf;
use futures_util::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{FuturesOrdered, FuturesUnordered},
};
use tokio::sync::mpsc;

use super::{
    infer::{KServe, Transport},
    stream_reader::{Framed, Reader},
};
use crate::{
    base::{
        error::Result,
        request::{Part, Response},
        tensor::Name,
    },
    codec::{
        budget::{Charge, ReplyWindow},
        chunks::Chunks,
        compression::Compression,
        grpc::frame,
        kserve::protobuf_writer,
        status,
    },
    os::access::{Digest, Role},
    server::{
        body::{ReplyBody, Streamed},
        driver::{self, Call, Encoded, Message, Protocol, Turn},
        exchange::{Exchange, GRPC, arrival, grpc_success, grpc_trailers, of_message, reply},
        guard::Peer,
        head::Reply,
        observe::{Arrival, Observation},
        state::ServerState,
    },
};

/// A stream is not read while it has this many calls in flight or its connection has no room, so its client waits.
const MOST_IN_FLIGHT: usize = 1024;

/// What the head of a stream says about all of its messages.
struct Terms {
    server: Arc<ServerState>,
    peer: Peer,
    /// The id of the whole stream.
    id: Name,
    arrival: Arrival,
    credential: Option<Digest>,
    compression: Compression,
    /// What the replies may be compressed with.
    accepted: Compression,
    deadline: Option<Instant>,
    /// Whether the first request that fails ends the stream.
    is_strict: bool,
    /// The open stream's own cost.
    charge: Charge,
}

pub fn open(server: &Arc<ServerState>, exchange: &mut Exchange) -> Result<Reply> {
    server.check_connection(exchange.over_limit).map_err(|error| exchange.refused(error))?;
    let compression = exchange.encoding().map_err(|error| exchange.refused(error))?;
    let accepted = exchange.preferred_encoding().unwrap_or(compression);
    let deadline = exchange.deadline().map_err(|error| exchange.refused(error))?;
    let (body, charge) = exchange.body.take_stream().map_err(|error| exchange.refused(error))?;
    let reader = Reader::new(body, charge.account().clone());
    let terms = Terms {
        server: server.clone(),
        peer: exchange.peer,
        id: exchange.observation.id().clone(),
        arrival: arrival(exchange.peer, exchange.head, true),
        credential: exchange.header("authorization").map(|credential| Digest::of(credential.as_bytes())),
        compression,
        accepted,
        deadline,
        is_strict: exchange.header("triton_grpc_error").is_some_and(|value| value.eq_ignore_ascii_case("true")),
        charge,
    };
    let (sender, frames) = mpsc::channel(16);
    let mut observation = exchange.observation.hand_over();
    tokio::spawn(async move {
        // When the client has gone, dropping its calls cancels them.
        let ending = tokio::select! {
            biased;
            () = sender.closed() => return,
            ending = serve(reader, &terms, &sender) => ending,
        };
        let trailers = match ending {
            Ok(()) => grpc_success(),
            Err(error) => {
                observation.note_failure(&error);
                grpc_trailers(&error, status::of_kserve(error.kind).grpc)
            }
        };
        observation.note_end();
        _ = sender.send(Streamed::End(trailers)).await;
    });
    let mut response = reply(GRPC, Chunks::default(), accepted);
    response.body = ReplyBody { stream: Some(frames), ..ReplyBody::default() };
    Ok(response)
}

impl Terms {
    /// Completes a message, and finds its sender's role anew, since the stream's token may have been revoked.
    fn admit(&self, Framed { body, is_compressed, charge }: Framed) -> Result<(Message, Role)> {
        let role = self.server.guard.role(self.peer, || self.credential, "`Authorization: Bearer TOKEN`")?;
        let compression = of_message(is_compressed, self.compression)?;
        Ok((Message { body, compression, accepted: self.accepted, deadline: self.deadline, charge }, role))
    }

    /// Starts the record of the stream's message of this number, counted from 1.
    fn observe(&self, number: u64) -> Observation {
        Observation::in_stream(&self.server.observer, &self.id, number, &self.arrival)
    }

    /// Returns the reply to a message. A call of a decoupled model has none here, and goes on in `decoupled`.
    async fn answer<'a>(
        &'a self,
        message: Message,
        role: Role,
        number: u64,
        turn: Turn<'a>,
        out: &'a mpsc::Sender<Streamed>,
        decoupled: &mpsc::UnboundedSender<BoxFuture<'a, Result<()>>>,
    ) -> Result<Option<Chunks>> {
        let mut protocol = KServe::new(Transport::GrpcStream, role);
        let mut observation = self.observe(number);
        let outcome = match driver::open(&self.server, &mut protocol, Ok(message), &mut observation).await {
            Ok(call) if call.service.is_decoupled => {
                _ = decoupled.send(self.answer_in_parts(call, protocol, observation, turn, out).boxed());
                return Ok(None);
            }
            Ok(call) => driver::answer(call, &mut protocol, Some(turn), &mut observation).await,
            Err(error) => Err(error),
        };
        observation.note_answer(|| outcome.as_ref().map_or(0, |encoded| encoded.body.remaining()));
        observation.note_end();
        self.frame(&protocol, Part::last(outcome)).map(Some)
    }

    async fn answer_in_parts(
        &self,
        mut call: Call<'_>,
        mut protocol: KServe,
        mut observation: Observation,
        turn: Turn<'_>,
        out: &mpsc::Sender<Streamed>,
    ) -> Result<()> {
        let mut ending = Ok(());
        let send = async |data: Result<Chunks>| {
            let Ok(mut data) = data else { return false };
            data.await_reading(self.charge.account());
            out.send(Streamed::Message(data)).await.is_ok()
        };
        let pass_on =
            |protocol: &KServe, part| send(self.frame(protocol, part).inspect_err(|error| ending = Err(error.clone())));
        let last = match driver::answer_in_parts(&mut call, &mut protocol, Some(turn), &mut observation, pass_on).await
        {
            Ok(false) if protocol.infer.wants_empty_final => {
                let (_, write) = protocol.encoder(Response::default(), &call)?;
                write().map(|(body, info)| Encoded { body, compression: Compression::None, info })
            }
            Ok(_) => return ending,
            Err(error) => Err(error),
        };
        drop(call);
        send(Ok(self.frame(&protocol, Part::last(last))?)).await;
        Ok(())
    }

    /// Returns the message for a reply or a failure, or the error that ends a strict stream.
    fn frame(&self, protocol: &KServe, Part { outcome, is_last }: Part<Encoded<Option<usize>>>) -> Result<Chunks> {
        match outcome {
            Ok(encoded) => Ok(frame(encoded.body, encoded.compression != Compression::None)),
            Err(error) if self.is_strict => Err(error),
            Err(error) => {
                let mut data = frame(protobuf_writer::failure(&protocol.infer, &error, is_last), false);
                data.charge_to(self.charge.account());
                Ok(data)
            }
        }
    }
}

/// Serves the stream, and returns the error that ended it, if one did.
async fn serve(mut reader: Reader, terms: &Terms, out: &mpsc::Sender<Streamed>) -> Result<()> {
    let server = &*terms.server;
    let account = terms.charge.account();
    // The stream has a window of its own, so that leaving it unread holds up no other call of its connection.
    let window = ReplyWindow::new(&server.budget);
    let is_turn_taken = AtomicBool::new(false);
    let (decoupled, mut new_decoupled) = mpsc::unbounded_channel();
    let mut streaming = FuturesUnordered::new();
    let mut calls = FuturesOrdered::new();
    let mut end_of_stream = pin!(server.end_of_stream(terms.peer.ages_at));
    let mut end = None;
    let mut count = 0;
    let mut unsent = VecDeque::new();
    loop {
        let in_flight = calls.len() + unsent.len() + streaming.len() + new_decoupled.len();
        if let Some(ending) = end.take_if(|_| in_flight == 0) {
            return ending;
        }
        let may_start = |length| {
            // With nothing of its own to wait for, a stream goes on, unless it would be refused for unread replies.
            let is_empty = || in_flight == 0 && out.capacity() == out.max_capacity();
            let has_room =
                || account.has_room(length) || (is_empty() && (account.awaited() == 0 || account.fits(length)));
            !is_turn_taken.load(Relaxed) && in_flight < MOST_IN_FLIGHT && has_room()
        };
        tokio::select! {
            biased;
            Ok(place) = out.reserve(), if !unsent.is_empty() => {
                place.send(Streamed::Message(unsent.pop_front().expect("it is not empty")));
            }
            Some(answer) = calls.next() => match answer {
                Ok(None) => {}
                Ok::<Option<Chunks>, _>(Some(mut data)) => {
                    data.await_reading(account);
                    unsent.push_back(data);
                }
                Err(error) => {
                    end = Some(Err(error));
                    calls = FuturesOrdered::new();
                    streaming.clear();
                    while new_decoupled.try_recv().is_ok() {}
                }
            },
            Some(call) = new_decoupled.recv() => streaming.push(call),
            Some(ended) = streaming.next() => if let Err(error) = ended {
                end = Some(Err(error));
                calls = FuturesOrdered::new();
                streaming.clear();
            },
            error = &mut end_of_stream, if end.is_none() => end = Some(Err(error)),
            framed = poll_fn(|cx| reader.poll_next(cx, server, may_start)), if end.is_none() => {
                count += 1;
                match framed.map(|framed| terms.admit(framed?)) {
                    Some(Ok((message, role))) => {
                        let turn = Turn::take(&window, &is_turn_taken);
                        calls.push_back(terms.answer(message, role, count, turn, out, &decoupled));
                    }
                    Some(Err(error)) => end = Some(Err(terms.observe(count).refuse(&server.runtime, error))),
                    None => end = Some(Ok(())),
                }
                if end.is_some() {
                    reader.close();
                }
            }
        }
    }
}
