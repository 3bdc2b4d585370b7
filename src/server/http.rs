//! An HTTP/1 or HTTP/2 connection, watched for being idle or too slow.

use std::{
    convert::Infallible,
    io::{self, IoSlice},
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{self, Poll, ready},
    time::Duration,
};

use bytes::BytesMut;
use http::{HeaderValue, Version, header::CONNECTION};
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::TcpStream,
};

use super::{context::Context, routes};
use crate::spec::Speaks;

pub const HTTP2_START: &[u8] = b"PRI ";
const MOST_STREAMS: u32 = 1024;
/// How many last calls of a drain a connection with no work is kept for.
const SPARE_CALLS: u32 = 15;
const LARGEST_HEAD: u32 = 64 << 10;

struct Connection {
    context: Arc<Context>,
    in_flight: AtomicUsize,
    /// Set by requests and by replies leaving; cleared by each patrol.
    active: AtomicBool,
    /// Whether bytes have come that are no request yet.
    unfinished_head: AtomicBool,
    /// Each reply that has yet to leave holds a clone.
    unsent: Arc<()>,
}

pub async fn serve(
    stream: &mut TcpStream,
    first_bytes: BytesMut,
    context: &Arc<Context>,
    speaks: Speaks,
    over_limit: bool,
) {
    let state = Arc::new(Connection {
        context: context.clone(),
        in_flight: AtomicUsize::new(0),
        active: AtomicBool::new(true),
        unfinished_head: AtomicBool::new(false),
        unsent: Arc::default(),
    });
    let service = service_fn(|request: http::Request<_>| {
        let in_flight = InFlight::new(state.clone());
        async move {
            let (context, version) = (&in_flight.0.context, request.version());
            let mut response = routes::route(context, speaks, over_limit, request).await;
            if version != Version::HTTP_2 && (over_limit || context.is_draining()) {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            if let Some(data) = &mut response.body_mut().data {
                data.witness = Some(in_flight.0.unsent.clone());
            }
            if let Some(stream) = &mut response.body_mut().stream {
                stream.keeps_busy = Some(Box::new((in_flight.0.unsent.clone(), in_flight)));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let is_http2 = first_bytes.starts_with(HTTP2_START);
    let io = TokioIo::new(Watched { stream, first_bytes, state: &state });
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(4 << 20).initial_connection_window_size(16 << 20).max_frame_size(1 << 20);
        builder.max_concurrent_streams(MOST_STREAMS).max_header_list_size(LARGEST_HEAD).auto_date_header(false);
        // A client whose deadlines all pass at once resets every stream, which is no attack.
        builder.max_pending_accept_reset_streams(MOST_STREAMS as usize);
        drive(builder.serve_connection(io, service), http2::Connection::graceful_shutdown, &state, false).await;
    } else if drive(
        http1::Builder::new().serve_connection(io, service),
        http1::Connection::graceful_shutdown,
        &state,
        true,
    )
    .await
    {
        let text = routes::failure_text(&context.refused(context.too_slow(), 0));
        let reply = format!(
            "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{text}",
            text.len()
        );
        _ = tokio::time::timeout(context.patrol(), stream.write_all(reply.as_bytes())).await;
    }
}

/// Runs the connection to its end. Returns whether it was cut off for sending a request's head too slowly.
async fn drive<C: Future>(connection: C, shut_down: fn(Pin<&mut C>), state: &Connection, watches_head: bool) -> bool {
    let context = &state.context;
    let (mut connection, mut last_call) = (pin!(connection), pin!(context.last_call()));
    let mut patrol = context.patrols();
    let (mut quiet_for, mut head_for, mut closing, mut spare_calls) = (Duration::ZERO, None, false, SPARE_CALLS);
    loop {
        tokio::select! {
            biased;
            _ = &mut connection => return false,
            () = &mut last_call => {
                if !std::mem::replace(&mut closing, true) {
                    shut_down(connection.as_mut());
                }
                // A polite HTTP/2 close waits for the client to answer a ping, which one that is not reading never does.
                let busy = state.in_flight.load(Relaxed) > 0 || Arc::strong_count(&state.unsent) > 1;
                spare_calls = if busy { SPARE_CALLS } else { spare_calls - 1 };
                if spare_calls == 0 {
                    return false;
                }
                last_call.set(context.last_call());
            }
            _ = patrol.tick() => {
                let active = state.active.swap(false, Relaxed) || state.in_flight.load(Relaxed) > 0;
                let waits_for_head = watches_head && !active && state.unfinished_head.load(Relaxed);
                quiet_for = if active { Duration::ZERO } else { quiet_for + context.patrol() };
                head_for = waits_for_head.then(|| head_for.map_or(Duration::ZERO, |time| time + context.patrol()));
                if head_for >= Some(context.spec.read_timeout) {
                    return true;
                }
                if context.spec.idle_timeout.is_some_and(|limit| quiet_for >= limit) {
                    // First politely, so that an HTTP/2 client hears of it.
                    if std::mem::replace(&mut closing, true) {
                        return false;
                    }
                    shut_down(connection.as_mut());
                }
            }
        }
    }
}

struct InFlight(Arc<Connection>);

impl InFlight {
    fn new(state: Arc<Connection>) -> Self {
        state.in_flight.fetch_add(1, Relaxed);
        Self(state)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.active.store(true, Relaxed);
        self.0.unfinished_head.store(false, Relaxed);
        self.0.in_flight.fetch_sub(1, Relaxed);
    }
}

/// The socket, with the bytes that told its protocol put back in front.
struct Watched<'a> {
    stream: &'a mut TcpStream,
    first_bytes: BytesMut,
    state: &'a Connection,
}

impl Watched<'_> {
    fn wrote(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        /// More than the answer to an HTTP/2 ping, which does not make a connection busy.
        const REPLY_BYTES: usize = 64;
        if let Poll::Ready(Ok(REPLY_BYTES..)) = written {
            self.state.active.store(true, Relaxed);
        }
        written
    }
}

impl AsyncRead for Watched<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.first_bytes.is_empty() {
            ready!(Pin::new(&mut *self.stream).poll_read(cx, out))?;
        } else {
            let count = self.first_bytes.len().min(out.remaining());
            out.put_slice(&self.first_bytes.split_to(count));
        }
        self.state.unfinished_head.store(true, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Watched<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut *self.stream).poll_write(cx, bytes);
        self.wrote(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut *self.stream).poll_write_vectored(cx, slices);
        self.wrote(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}
