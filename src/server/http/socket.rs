//! An HTTP connection's socket: the signs of life that its idle checks go by, and the memory that its reads take.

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

use crate::{
    codec::budget::{Account, Charge},
    os::access::Stream,
    server::{half_close::Probe, head::Head, patience::Patience, state::ServerState},
};

/// A connection's fixed cost covers a read buffer of this size.
const INCLUDED_BUFFER: usize = 24 << 10;
const USUAL_HEAD: usize = 8 << 10;

pub struct Connection {
    pub server: Arc<ServerState>,
    pub account: Arc<Account>,
    pub in_flight: AtomicUsize,
    /// Whether a request has ended or a reply has been written since the last idle check.
    pub active: AtomicBool,
    /// The bytes read since the last request ended that no request is charged for, such as an unfinished head.
    pub unclaimed: AtomicUsize,
    /// Whether the connection has been told to take no more requests.
    pub is_closing: AtomicBool,
    /// Whether an HTTP/1 reply is being sent in chunks. A client that has gone then shows when one is written.
    pub is_streaming: AtomicBool,
}

impl Connection {
    /// Starts the charge of a request whose head has been parsed into a map of its own.
    pub fn charge_for(&self, head: &Head) -> Charge {
        /// What a header takes in the map and in the `Head`, besides its text.
        const ENTRY: usize = 160;
        let headers = head.headers.iter().map(|header| ENTRY + header.name.len() + header.value.len());
        self.account.charge(head.path.len() + head.query.len() + headers.sum::<usize>())
    }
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
        self.0.unclaimed.store(0, Relaxed);
        self.0.in_flight.fetch_sub(1, Relaxed);
    }
}

/// The code that reads from a socket.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    Direct,
    Hyper,
    Http2,
}

/// The socket, with bytes that have been read put back in front.
pub struct TrackedSocket<'a> {
    pub stream: &'a mut Stream,
    pub unread: BytesMut,
    pub state: &'a Connection,
    pub reader: Reader,
    /// The size of the reader's buffer, as far as it has shown. A buffer is taken never to shrink.
    buffer_size: usize,
    probe: Probe,
    patience: Patience,
}

impl<'a> TrackedSocket<'a> {
    pub fn new(stream: &'a mut Stream, unread: BytesMut, state: &'a Connection, reader: Reader) -> Self {
        Self { stream, unread, state, reader, buffer_size: 0, probe: Probe::default(), patience: Patience::default() }
    }

    /// Returns whether an HTTP/1 client that is owed a reply has gone. If not, the task is woken when it may have.
    pub fn is_client_gone(&mut self, cx: &mut task::Context<'_>) -> bool {
        self.stream.is_peer_closed(cx) && self.probe.poll_gone(self.stream, b'H', cx).is_ready()
    }

    /// Charges for the reader's buffers having `grown` past the included size. If there is no room for that in time, the connection fails.
    #[cold]
    fn poll_charge_buffers(&mut self, cx: &mut task::Context<'_>, grown: usize) -> Poll<io::Result<()>> {
        let Connection { server, account, in_flight, unclaimed, .. } = self.state;
        let checked = match self.reader {
            Reader::Direct | Reader::Http2 => account.check_buffers(grown),
            Reader::Hyper if in_flight.load(Relaxed) == 0 && unclaimed.load(Relaxed) > USUAL_HEAD => {
                account.check_long_head(grown)
            }
            // Otherwise hyper's buffer grows only while the budget accepts a body, which can be refused with a reply.
            Reader::Hyper => Ok(()),
        };
        if let Err(error) = checked {
            if !self.patience.lasts() {
                return Poll::Ready(Err(io::Error::other(server.refused(error).message)));
            }
            self.patience.retry_soon(cx);
            return Poll::Pending;
        }
        self.patience.end();
        account.set_buffers(grown);
        Poll::Ready(Ok(()))
    }

    fn wrote(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        /// A shorter write may be the answer to an HTTP/2 ping, which does not make a connection busy.
        const REPLY_BYTES: usize = 64;
        if let Poll::Ready(Ok(count @ REPLY_BYTES..)) = written {
            self.state.active.store(true, Relaxed);
            self.state.account.add_traffic(count);
        }
        written
    }
}

impl AsyncRead for TrackedSocket<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Connection { account, in_flight, unclaimed, .. } = self.state;
        if !self.unread.is_empty() {
            let count = self.unread.len().min(out.remaining());
            out.put_slice(&self.unread.split_to(count));
            if self.unread.is_empty() {
                self.unread = BytesMut::new();
            }
            unclaimed.store(unclaimed.load(Relaxed).max(count), Relaxed);
            return Poll::Ready(Ok(()));
        }
        // An HTTP/1 reader keeps the unclaimed bytes in its buffer. h2 passes them on in frames, which are freed later.
        let room = out.remaining();
        let waiting = unclaimed.load(Relaxed);
        let (in_buffer, in_frames) = if self.reader == Reader::Http2 { (0, waiting) } else { (waiting, 0) };
        self.buffer_size = self.buffer_size.max(in_buffer + room);
        let grown = (self.buffer_size + in_frames).saturating_sub(INCLUDED_BUFFER);
        if grown != account.buffers() {
            ready!(self.poll_charge_buffers(cx, grown))?;
        }
        ready!(Pin::new(&mut *self.stream).poll_read(cx, out))?;
        let count = room - out.remaining();
        account.add_traffic(count);
        if in_flight.load(Relaxed) == 0 || account.is_paused() {
            unclaimed.store(unclaimed.load(Relaxed) + count, Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TrackedSocket<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if !bytes.is_empty() && self.probe.take_lead() {
            return Poll::Ready(Ok(1));
        }
        let written = Pin::new(&mut *self.stream).poll_write(cx, bytes);
        self.wrote(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // A vectored write costs the kernel more, and h2 asks for one even if it has a single piece.
        if let [only] = slices {
            return self.poll_write(cx, only);
        }
        if slices.iter().any(|slice| !slice.is_empty()) && self.probe.take_lead() {
            return Poll::Ready(Ok(1));
        }
        let written = Pin::new(&mut *self.stream).poll_write_vectored(cx, slices);
        self.wrote(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        // Hyper does not read while it waits for an answer, but it flushes at every wake.
        let awaits_reply = self.state.in_flight.load(Relaxed) > 0 && !self.state.is_streaming.load(Relaxed);
        if self.reader == Reader::Hyper && awaits_reply && self.is_client_gone(cx) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        Pin::new(&mut *self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}
