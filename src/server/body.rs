//! HTTP bodies: read within the limits, and sent without a copy.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{self, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::HeaderMap;
use hyper::body::Body;
use tokio::sync::mpsc;

use super::{
    patience::Patience,
    state::{ServerState, late, within},
};
use crate::{
    base::{
        error::{Error, Result, error},
        tensor::Buffer,
    },
    codec::{
        budget::{Charge, Phase},
        chunks::Chunks,
        grpc,
    },
};

/// A request's body, with the charge that its head has opened.
pub enum RequestBody {
    /// The whole body came with the head.
    Whole(Bytes, Charge),
    Coming(Incoming, Charge),
    /// The budget has no room for the request, so its body will not be read.
    Refused(Error),
    /// The body has been read to its end, or handed to a stream.
    Taken,
}

pub enum Incoming {
    Http1(hyper::body::Incoming),
    Http2(h2::RecvStream),
}

/// The next bytes of a body, or the reason why it broke off, or `None` at its end.
type Piece = Option<Result<Bytes, String>>;

impl Incoming {
    pub fn has_ended(&self) -> bool {
        match self {
            Self::Http1(body) => body.is_end_stream(),
            Self::Http2(body) => body.is_end_stream(),
        }
    }

    /// Waits for the next piece, which may be empty.
    async fn next(&mut self) -> Piece {
        poll_fn(|cx| self.poll_next(cx)).await
    }

    fn poll_next(&mut self, cx: &mut task::Context<'_>) -> Poll<Piece> {
        Poll::Ready(match self {
            Self::Http1(body) => ready!(Pin::new(body).poll_frame(cx)).map(|frame| {
                frame.map(|frame| frame.into_data().unwrap_or_default()).map_err(|cause| cause.to_string())
            }),
            Self::Http2(body) => ready!(body.poll_data(cx)).map(|data| {
                let data = data.map_err(|cause| cause.to_string())?;
                _ = body.flow_control().release_capacity(data.len());
                Ok(data)
            }),
        })
    }
}

impl RequestBody {
    /// Reads the whole body, within the limits on size and time. gRPC's prefix does not count towards `max_body_size`.
    pub async fn read(
        &mut self,
        is_grpc: bool,
        declared: impl FnOnce() -> usize,
        deadline: Option<Instant>,
        server: &ServerState,
    ) -> Result<(Bytes, Charge)> {
        let body = match self {
            Self::Whole(body, charge) => {
                server.budget.check_body(body.len(), "")?;
                if charge.raise_to(body.len()).is_err() {
                    Box::pin(wait_to_raise(charge, body.len(), deadline)).await?;
                }
                std::mem::take(body)
            }
            Self::Coming(body, charge) => match gather(body, charge, is_grpc, declared(), deadline, server).await {
                Ok(body) => body,
                Err(error) => {
                    // What was gathered is gone, and the rest may yet be skipped.
                    charge.set_phase(Phase::Served);
                    charge.force(0);
                    return Err(error);
                }
            },
            Self::Refused(error) => return Err(error.clone()),
            Self::Taken => unreachable!("a body is read once"),
        };
        match std::mem::replace(self, Self::Taken) {
            Self::Whole(_, charge) | Self::Coming(_, charge) => Ok((body, charge)),
            _ => unreachable!("the others have returned"),
        }
    }

    /// Takes the body of a gRPC stream.
    pub fn take_stream(&mut self) -> Result<(h2::RecvStream, Charge)> {
        match std::mem::replace(self, Self::Taken) {
            Self::Coming(Incoming::Http2(body), charge) => Ok((body, charge)),
            Self::Refused(error) => Err(error),
            _ => unreachable!("gRPC comes over HTTP/2, and a body is read once"),
        }
    }

    /// Reads and discards the body, up to `most` bytes and for no longer than `limit`.
    pub async fn skip(&mut self, most: usize, limit: Duration) {
        let Self::Coming(body, _) = self else { return };
        let mut left = most;
        let skip = async {
            while left > 0
                && let Some(Ok(piece)) = body.next().await
            {
                left = left.saturating_sub(piece.len().max(1));
            }
        };
        _ = tokio::time::timeout(limit, skip).await;
    }
}

async fn wait_to_raise(charge: &mut Charge, bytes: usize, deadline: Option<Instant>) -> Result<()> {
    let mut patience = Patience::default();
    within(deadline, poll_fn(|cx| patience.poll_raise(cx, charge, bytes))).await
}

async fn gather(
    body: &mut Incoming,
    charge: &mut Charge,
    is_grpc: bool,
    mut declared: usize,
    deadline: Option<Instant>,
    server: &ServerState,
) -> Result<Bytes> {
    let mut allowed = None;
    let budget = &server.budget;
    let prefix = if is_grpc { grpc::PREFIX } else { 0 };
    budget.check_body(declared.saturating_sub(prefix), "")?;
    // A body that comes in one piece stays where the connection read it.
    let mut first = Bytes::new();
    let mut joined = Buffer::default();
    let mut length = 0;
    while !body.has_ended() {
        // A small body usually comes with its head, so the clock is read only if a piece is not ready.
        let frame = match poll_fn(|cx| Poll::Ready(body.poll_next(cx))).await {
            Poll::Ready(frame) => frame,
            Poll::Pending => {
                charge.set_phase(Phase::Awaited);
                let allowed = *allowed.get_or_insert_with(|| Instant::now() + server.spec.read_timeout);
                let until = deadline.map_or(allowed, |deadline| deadline.min(allowed));
                let frame = Box::pin(tokio::time::timeout_at(until.into(), body.next())).await;
                frame.map_err(|_| if until < allowed { late() } else { server.too_slow() })?
            }
        };
        let Some(frame) = frame else { break };
        let data = frame.map_err(|cause| error!(Malformed, "the body broke off after {length} bytes: {cause}"))?;
        if data.is_empty() {
            continue;
        }
        if is_grpc && length == 0 {
            declared = grpc::declared_length(&data).map_or(declared, |message| prefix + message);
            budget.check_body(declared.saturating_sub(prefix), "")?;
        }
        length += data.len();
        budget.check_body(length.saturating_sub(prefix), "at least ")?;
        let held = joined.footprint(declared).max(length).min(declared.max(length)).saturating_sub(prefix);
        if charge.raise_to(held).is_err() {
            Box::pin(wait_to_raise(charge, held, deadline)).await?;
            // The time spent waiting was not the client's.
            allowed = None;
        }
        if length == data.len() {
            first = data;
        } else {
            let now = Instant::now();
            allowed = allowed.map(|time| now + server.time_left(time.saturating_duration_since(now), data.len()));
            if !first.is_empty() {
                // A raw tensor is usually last in its message, so aligning the message's end aligns the tensor.
                joined = Buffer::aligned_at(declared);
            }
            joined.reserve_towards(first.len() + data.len(), declared.next_multiple_of(16));
            joined.extend_from_slice(&std::mem::take(&mut first));
            joined.extend_from_slice(&data);
        }
    }
    charge.set_phase(Phase::Served);
    if joined.is_empty() {
        return Ok(first);
    }
    let padding = joined.len() - length;
    Ok(joined.freeze().slice(padding..))
}

#[derive(Default)]
pub struct ReplyBody {
    pub data: Option<Chunks>,
    /// Whether gRPC's trailers for a success follow the data.
    pub is_grpc_success: bool,
    /// The messages and trailers of a stream, which has no `data`.
    pub stream: Option<mpsc::Receiver<Streamed>>,
    /// The rest of an HTTP/2 request that was answered early.
    pub unread: Option<Box<RequestBody>>,
}

pub enum Streamed {
    Message(Chunks),
    /// A few bytes that only report a state. A stop does not wait for the client to read them.
    Status(Chunks),
    End(HeaderMap),
}
