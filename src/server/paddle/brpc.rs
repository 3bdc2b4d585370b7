//! A brpc connection: many calls in flight, answered in any order, on one task.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::Arc,
    task::{self, Poll},
    time::{Duration, Instant},
};

use bytes::{Buf, BytesMut};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Paddle;
use crate::{
    base::{
        error::{Error, Kind, Result},
        request_id,
        tensor::Name,
    },
    codec::{
        brpc::{self, Decoder, Frame},
        budget::{Account, Charge},
        chunks::Chunks,
        compression::Compression,
        status,
    },
    os::access::{Digest, Stream},
    server::{
        driver::{self, Message, Size},
        guard::Peer,
        half_close::Probe,
        observe::{Arrival, Observation},
        patience::Patience,
        state::{ServerState, pin_in_place, stopping},
        timers::{Timer, Timers},
    },
};

/// At this many calls in flight, or `MOST_UNSENT` bytes of replies, the connection is not read, so its client waits.
const MOST_IN_FLIGHT: usize = 4096;
const MOST_UNSENT: usize = 16 << 20;

pub async fn serve(
    stream: &mut Stream,
    first_bytes: BytesMut,
    server: &ServerState,
    peer: Peer,
    account: &Arc<Account>,
) {
    // brpc sends a credential only with the first call. It is checked again for every call, since it may be revoked.
    let mut credential = None;
    let over_limit = peer.over_limit;
    let mut admit = |shown: &[u8]| {
        if !shown.is_empty() {
            credential = Some(Digest::of(shown));
        }
        server.guard.role(peer, || credential, "authentication_data").map(drop)
    };
    let mut decoder = Decoder::new(first_bytes, account.clone());
    let mut calls = FuturesUnordered::new();
    let mut out = Outbox::default();
    let mut patience = Patience::default();
    let mut timers = Timers::new(server).await;
    // The quiet time grows by one interval at each idle check, so that no request has to read the clock for it.
    let mut quiet_for = Duration::ZERO;
    // This holds the time that an unfinished frame has left, and its length at the last idle check.
    let mut arriving: Option<(Duration, usize)> = None;
    let mut told_of_drain = false;
    // This is set once the client has sent its last byte. It may still be waiting for its replies.
    let mut has_ended = false;
    let mut open = true;
    let mut closing = false;
    let mut fresh_bytes = true;
    let mut just_answered = false;
    loop {
        while open && fresh_bytes {
            // The flag is read once for each frame, so that the match below and `answer` agree on whether it is set.
            let is_draining = server.is_draining();
            // A client with calls of its own in flight waits for those, however long they take.
            let is_busy = !calls.is_empty() || !out.is_sent();
            let waits = |refusal: Option<&Error>| match refusal {
                None => is_busy,
                Some(error) => (is_busy && error.kind == Kind::Overloaded) || patience.outwaits(error, account),
            };
            match decoder.next_frame(&mut admit, waits) {
                // A brpc client that gets error 2003 shuns the address, which may be a balancer's. If its connection
                // is closed instead, it connects again.
                Ok(Some(_)) if server.spec.closes_brpc && is_draining => open = false,
                Ok(Some(frame)) => {
                    calls.push(pin_in_place(|| answer(server, frame, &peer, is_draining)));
                    arriving = None;
                    closing = closing || over_limit;
                    told_of_drain = is_draining;
                }
                Ok(None) if decoder.is_waiting() => break,
                Ok(None) => fresh_bytes = false,
                Err(error) => {
                    server.refused(error);
                    open = false;
                }
            }
            patience.end();
        }
        let is_sent = out.is_sent();
        if (closing || !open) && calls.is_empty() && is_sent {
            return;
        }
        let is_waiting = open && fresh_bytes;
        let is_full = calls.len() >= MOST_IN_FLIGHT || out.chunks.remaining() >= MOST_UNSENT;
        // A body that has been started is read to its end, or its client would seem to have stalled.
        let reads = open && !is_waiting && (!is_full || decoder.is_in_body());
        let owes_reply = !calls.is_empty();
        // In this order, every reply that is ready joins the buffer before it is written.
        let event = poll_fn(|cx| {
            let mut has_replies = false;
            while let Poll::Ready(Some((id, request_id, reply))) = calls.poll_next_unpin(cx) {
                has_replies = true;
                just_answered |= reply.is_ok();
                out.push(id, &request_id, reply, account);
            }
            if has_replies {
                return Poll::Ready(Event::Answered);
            }
            if !is_sent && let Poll::Ready(written) = out.poll_send(stream, account, cx) {
                return Poll::Ready(written.map_or(Event::Gone, |()| Event::Wrote));
            }
            let on_socket = match () {
                _ if reads => pin!(stream.read_buf(&mut decoder.space())).poll(cx).map(Event::of_read),
                _ if is_waiting && patience.retry_soon(cx) => Poll::Ready(Event::Retry),
                _ if is_sent && owes_reply && (has_ended || stream.is_peer_closed(cx)) => {
                    out.probe.poll_gone(stream, brpc::MAGIC[0], cx).map(|()| Event::Gone)
                }
                _ => Poll::Pending,
            };
            if on_socket.is_ready() { on_socket } else { timers.poll_next().map(Event::Timer) }
        });
        match event.await {
            Event::Answered | Event::Retry => {}
            Event::Wrote => quiet_for = Duration::ZERO,
            Event::Read(count) => {
                account.add_traffic(count);
                fresh_bytes = true;
            }
            Event::Ended => {
                has_ended = true;
                open = false;
            }
            // Dropping the calls cancels them.
            Event::Gone => return,
            Event::Timer(Timer::DrainCheck) if closing => {}
            // brpc cannot announce a close. A client that was just answered gets time to call again and be refused.
            Event::Timer(Timer::DrainCheck) => {
                let uploading = decoder.unfinished().is_some() && !told_of_drain;
                closing = calls.is_empty() && is_sent && !uploading && !std::mem::take(&mut just_answered);
            }
            Event::Timer(Timer::IdleCheck) => {
                let unfinished = decoder.unfinished().filter(|_| reads);
                arriving = unfinished.map(|(bytes, _)| match arriving {
                    None => (server.spec.read_timeout, bytes),
                    Some((left, seen)) => (
                        server.time_left(left.saturating_sub(server.check_interval()), bytes.saturating_sub(seen)),
                        bytes,
                    ),
                });
                if let Some((_, id)) = unfinished
                    && arriving.is_some_and(|(left, _)| left < server.check_interval() / 2)
                {
                    let mut observation = Observation::new(&server.observer, Name::default(), || None);
                    let error = observation.refuse(&server.runtime, server.too_slow());
                    id.into_iter().for_each(|id| out.push(id, observation.id(), Err(error.clone()), account));
                    open = false;
                }
                if server.spec.idle_timeout.is_some_and(|limit| quiet_for >= limit) {
                    return;
                }
                quiet_for = if calls.is_empty() && unfinished.is_none() {
                    quiet_for + server.check_interval()
                } else {
                    Duration::ZERO
                };
            }
        }
    }
}

/// What a connection has waited for.
enum Event {
    Answered,
    Wrote,
    Read(usize),
    /// The client sends no more.
    Ended,
    /// It is time to see whether the budget has room for the next frame.
    Retry,
    Gone,
    Timer(Timer),
}

impl Event {
    fn of_read(read: io::Result<usize>) -> Self {
        match read {
            Ok(0) => Self::Ended,
            Ok(count) => Self::Read(count),
            // A TLS client may shut its socket's sending half without announcing that.
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Self::Ended,
            Err(_) => Self::Gone,
        }
    }
}

/// The replies that have yet to be sent.
#[derive(Default)]
struct Outbox {
    chunks: Chunks,
    /// Each reply's charge, with what `sent` will be once it has left.
    charges: VecDeque<(usize, Charge)>,
    sent: usize,
    needs_flush: bool,
    probe: Probe,
}

impl Outbox {
    fn is_sent(&self) -> bool {
        !self.needs_flush && !self.chunks.has_remaining()
    }

    fn push(&mut self, id: i64, request_id: &str, mut reply: Result<(Chunks, String)>, account: &Arc<Account>) {
        let charge = reply.as_mut().ok().and_then(|(payload, _)| payload.charge.take());
        let before = self.chunks.remaining();
        brpc::write_reply(&mut self.chunks, id, request_id, reply);
        let mut charge = charge.unwrap_or_else(|| account.charge(0));
        charge.force(self.chunks.remaining() - before);
        charge.await_reading();
        if self.probe.take_lead() {
            self.chunks.advance(1);
        }
        self.charges.push_back((self.sent + self.chunks.remaining(), charge));
    }

    /// Writes some of the replies, or flushes the stream if none is left.
    fn poll_send(
        &mut self,
        stream: &mut Stream,
        account: &Account,
        cx: &mut task::Context<'_>,
    ) -> Poll<io::Result<()>> {
        let out = &mut self.chunks;
        if !out.has_remaining() {
            return Pin::new(stream).poll_flush(cx).map_ok(|()| self.needs_flush = false);
        }
        // A vectored write costs the kernel more, so a single piece is sent with a plain write.
        let count = task::ready!(match out.chunk().len() < out.remaining() {
            true => pin!(stream.write_buf(out)).poll(cx),
            false => Pin::new(&mut *stream).poll_write(cx, out.chunk()).map_ok(|count| {
                out.advance(count);
                count
            }),
        })?;
        self.needs_flush = !matches!(stream, Stream::Plain(_));
        self.sent += count;
        account.add_traffic(count);
        while self.charges.front().is_some_and(|(end, _)| *end <= self.sent) {
            self.charges.pop_front();
        }
        Poll::Ready(if count == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(()) })
    }
}

/// Passes a call on if it matches its checksum.
async fn verify(mut call: brpc::Call) -> Result<brpc::Call> {
    let Some(checksum) = call.checksum.take() else { return Ok(call) };
    let is_heavy = Size::new(checksum.covered_bytes(&call.payload), false).is_heavy_to_read(Compression::None);
    driver::run(is_heavy, None, move || checksum.verify(&call.payload).map(|()| call)).await
}

/// Returns the call's id, the request's, and the payload and attachment of its reply.
async fn answer(
    server: &ServerState,
    frame: Frame,
    peer: &Peer,
    is_draining: bool,
) -> (i64, Name, Result<(Chunks, String)>) {
    let mut observation = Observation::new(&server.observer, frame.ids.request_id, || {
        let route = |head: &brpc::Head| request_id::clean(&[b"/", &head.service[..], b"/", &head.method].concat());
        let route = frame.call.as_ref().map_or("-".into(), |call| route(&call.head));
        let parent = frame.ids.parent;
        Some(Arrival { protocol: "brpc", route, client: peer.address, parent, trace_state: Name::default() })
    });
    observation.note_log_id(frame.ids.log_id);
    let mut paddle = Paddle::default();
    let call = match frame.call {
        Ok(call) if call.checksum.is_some() => Box::pin(verify(call)).await,
        call => call,
    };
    let message = call.and_then(|brpc::Call { head, payload, charge, .. }| {
        if is_draining {
            return Err(stopping());
        }
        server.check_connection(peer.over_limit)?;
        paddle = Paddle::new(server, text(&head.service), text(&head.method), false)?;
        let deadline = head.timeout.map(|timeout| Instant::now() + timeout);
        Ok(Message { body: payload, compression: head.compression, accepted: Compression::None, deadline, charge })
    });
    let encoded = driver::serve(server, &mut paddle, message, &mut observation).await;
    observation.note_reply(|| match &encoded {
        Ok(encoded) => (0, true, encoded.body.remaining()),
        Err(error) => (status::of(error.kind).brpc, false, 0),
    });
    (frame.id, observation.id().clone(), encoded.map(|encoded| (encoded.body, encoded.info)))
}

fn text(name: &[u8]) -> &str {
    str::from_utf8(name).unwrap_or("\u{fffd}")
}
