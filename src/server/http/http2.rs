//! An HTTP/2 connection. A stream gets a task of its own only if its answer is not ready at once.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::{self, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use bytes::Buf;
use h2::{
    Reason, RecvStream, SendStream,
    server::{Builder, SendResponse},
};
use http::{Method, Request, header::CONTENT_LENGTH};

use super::socket::{Connection, InFlight, TrackedSocket};
use crate::{
    codec::chunks::Chunks,
    server::{
        body::{Incoming, ReplyBody, RequestBody, Streamed},
        exchange::grpc_success,
        guard::Peer,
        head::{Head, Headers},
        routes,
        state::pin_in_place,
    },
};

pub const START: &[u8] = b"PRI ";
const MOST_STREAMS: u32 = 1024;
const LARGEST_HEAD: u32 = 64 << 10;
/// A reply up to this size, such as an error, is sent even if the budget has no room for it.
const ALWAYS_SENT: usize = 4 << 10;
const MOST_SKIPPED: usize = 16 << 20;
const TIME_TO_SKIP: Duration = Duration::from_secs(1);

/// A waker that can be turned off. A reply need not wake its connection if that is about to be polled anyway.
struct PausableWaker {
    is_paused: AtomicBool,
    task: Waker,
}

impl Wake for PausableWaker {
    fn wake(self: Arc<Self>) {
        if !self.is_paused.load(SeqCst) {
            self.task.wake_by_ref();
        }
    }
}

pub async fn serve(socket: TrackedSocket<'_>, state: &Arc<Connection>, mut peer: Peer) {
    let mut builder = Builder::new();
    // A client may send a whole window unasked, and the read buffer grows to its largest frame. So both follow the budget.
    let budget = state.server.budget.max_total;
    let window = (budget / 64).clamp(256 << 10, 4 << 20) as u32;
    builder.initial_window_size(window).initial_connection_window_size(4 * window);
    builder.max_frame_size((budget / 2048).clamp(16 << 10, 1 << 20) as u32);
    // h2 takes many small unread frames for an attack, but a stream of small messages sends them whatever the window.
    builder.data_frame_budget(8 << 20);
    builder.max_concurrent_streams(MOST_STREAMS).max_header_list_size(LARGEST_HEAD);
    // A client whose deadlines all pass at once resets every stream, and h2 must not take that for an attack.
    builder.max_pending_accept_reset_streams(MOST_STREAMS as usize);
    let Ok(mut connection) = builder.handshake(socket).await else { return };
    // The ages are spread by a tenth each way, so that clients that connected together do not return together.
    let age = state.server.spec.grpc.max_age.filter(|_| peer.protocols.grpc);
    peer.ages_at = age.map(|age| Instant::now() + age.mul_f64(0.9 + 0.2 * fastrand::f64()));
    let mut ageing = peer.ages_at.map(|time| Box::pin(tokio::time::sleep_until(time.into())));
    let mut has_said_goodbye = false;
    let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let pausable = Arc::new(PausableWaker { is_paused: AtomicBool::new(false), task });
    let waker = Waker::from(pausable.clone());
    poll_fn(|cx| {
        // An old connection is never cut off, since a call may be on its way. It ends when its client has moved on.
        let has_aged = ageing.take_if(|timer| timer.as_mut().poll(cx).is_ready()).is_some();
        if (has_aged || state.is_closing.load(Relaxed)) && !std::mem::replace(&mut has_said_goodbye, true) {
            connection.graceful_shutdown();
        }
        while let Some(Ok((request, respond))) =
            task::ready!(connection.poll_accept(&mut task::Context::from_waker(&waker)))
        {
            state.unclaimed.store(0, Relaxed);
            pausable.is_paused.store(true, SeqCst);
            let mut stream = pin_in_place(|| answer(InFlight::new(state.clone()), peer, request, respond));
            if stream.as_mut().poll(&mut task::Context::from_waker(Waker::noop())).is_pending() {
                tokio::spawn(stream);
            }
            pausable.is_paused.store(false, SeqCst);
        }
        Poll::Ready(())
    })
    .await
}

/// Serves one stream. If the client resets it, the request is dropped, which cancels it.
async fn answer(
    in_flight: InFlight<Arc<Connection>>,
    peer: Peer,
    request: Request<RecvStream>,
    mut respond: SendResponse<Chunks>,
) -> Option<()> {
    let state = &*in_flight.0;
    let wants_body = request.method() != Method::HEAD;
    // The block frees the head before any wait that its charge does not cover.
    let reply = {
        let (parts, body) = request.into_parts();
        let mut headers = Headers::new();
        let head = Head::of(&parts, &mut headers);
        let mut charge = state.charge_for(&head);
        let body = match charge.raise_to(0) {
            Ok(()) => RequestBody::Coming(Incoming::Http2(body), charge),
            Err(error) => RequestBody::Refused(error),
        };
        let mut work = pin!(routes::route(&state.server, peer, &head, body));
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending => respond.poll_reset(cx).map(|_| None),
            answered => answered.map(Some),
        })
        .await?
    };
    let (mut response, ReplyBody { mut data, is_grpc_success, stream, unread }) = reply.into_parts();
    if let Some(page) = data.as_mut().filter(|data| data.charge.is_none() && data.remaining() > ALWAYS_SENT) {
        let mut charge = state.account.charge(0);
        if let Err(error) = charge.hold_reply(page.remaining()) {
            state.server.refused(error);
            respond.send_reset(Reason::ENHANCE_YOUR_CALM);
            return None;
        }
        page.charge = Some(charge);
    }
    if let Some(data) = data.as_ref().filter(|_| !is_grpc_success) {
        response.headers_mut().insert(CONTENT_LENGTH, data.remaining().into());
    }
    let data = data.filter(|_| wants_body);
    let mut out = respond.send_response(response, data.is_none() && stream.is_none()).ok()?;
    if let Some(mut data) = data {
        data.await_reading(&state.account);
        out.send_data(data, !is_grpc_success).ok()?;
        if is_grpc_success {
            out.send_trailers(grpc_success()).ok()?;
        }
    }
    if let Some(mut rest) = unread {
        // Ending now would reset the stream, and curl then drops the reply that refused it.
        Box::pin(rest.skip(MOST_SKIPPED, TIME_TO_SKIP)).await;
    }
    let mut stream = stream?;
    loop {
        let next = poll_fn(|cx| match stream.poll_recv(cx) {
            Poll::Pending => out.poll_reset(cx).map(|_| None),
            next => next,
        });
        match next.await? {
            Streamed::End(trailers) if trailers.is_empty() => return out.send_data(Chunks::default(), true).ok(),
            Streamed::End(trailers) => return out.send_trailers(trailers).ok(),
            Streamed::Message(data) => {
                room_in(&mut out).await?;
                out.send_data(data, false).ok()?;
            }
            Streamed::Status(data) => {
                let stop = Box::pin(state.server.drain_grace_over());
                tokio::select! {
                    biased;
                    room = room_in(&mut out) => room?,
                    () = stop => return None,
                }
                out.send_data(data, false).ok()?;
            }
        }
    }
}

/// Waits until the client has taken enough of what was sent before.
async fn room_in(out: &mut SendStream<Chunks>) -> Option<()> {
    out.reserve_capacity(1);
    while out.capacity() == 0 {
        poll_fn(|cx| out.poll_capacity(cx)).await?.ok()?;
    }
    Some(())
}
