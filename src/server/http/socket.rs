//! An HTTP connection's socket, and the signs of life that its idle checks go by.

use std::{
    io::{self, IoSlice},
    ops::Deref,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{self, Poll, ready},
};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{os::access::Stream, server::state::ServerState};

pub struct Connection {
    pub server: Arc<ServerState>,
    pub in_flight: AtomicUsize,
    /// Whether a request has ended or a reply has been written since the last idle check.
    pub active: AtomicBool,
    /// Whether bytes have been read since the last request ended. With none in flight, they are an unfinished head.
    pub unfinished_head: AtomicBool,
    /// Whether the connection has been told to take no more requests.
    pub is_closing: AtomicBool,
    /// Each unsent reply holds a clone of this, so its count shows whether there are any.
    pub unsent: Arc<()>,
}

/// Counts one request as in flight until it is dropped.
pub struct InFlight<S: Deref<Target = Connection>>(pub S);

impl<S: Deref<Target = Connection>> InFlight<S> {
    pub fn new(state: S) -> Self {
        state.in_flight.fetch_add(1, Relaxed);
        Self(state)
    }
}

impl<S: Deref<Target = Connection>> Drop for InFlight<S> {
    fn drop(&mut self) {
        self.0.active.store(true, Relaxed);
        self.0.unfinished_head.store(false, Relaxed);
        self.0.in_flight.fetch_sub(1, Relaxed);
    }
}

/// The socket, with bytes that have been read put back in front.
pub struct TrackedSocket<'a> {
    pub stream: &'a mut Stream,
    pub unread: BytesMut,
    pub state: &'a Connection,
}

impl TrackedSocket<'_> {
    fn wrote(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        /// A shorter write may be the answer to an HTTP/2 ping, which does not make a connection busy.
        const REPLY_BYTES: usize = 64;
        if let Poll::Ready(Ok(REPLY_BYTES..)) = written {
            self.state.active.store(true, Relaxed);
        }
        written
    }
}

impl AsyncRead for TrackedSocket<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            ready!(Pin::new(&mut *self.stream).poll_read(cx, out))?;
        } else {
            let count = self.unread.len().min(out.remaining());
            out.put_slice(&self.unread.split_to(count));
        }
        self.state.unfinished_head.store(true, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TrackedSocket<'_> {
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
