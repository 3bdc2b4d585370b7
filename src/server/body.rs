//! HTTP bodies: read within the limits, and sent without a copy.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{self, Poll},
    time::Instant,
};

use bytes::{Buf, Bytes};
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::mpsc;

use super::{context::Context, work};
use crate::{
    error::{Result, error},
    tensor::Buffer,
    wire::{budget::Charge, chunks::Chunks, grpc},
};

pub enum RequestBody {
    /// It came with its head.
    Whole(Bytes),
    Coming(Incoming),
    /// Read to its end, or handed on.
    Taken,
}

impl RequestBody {
    /// In gRPC's framing, `max_body_size` applies to the message after the prefix.
    pub async fn read(
        &mut self,
        is_grpc: bool,
        deadline: Option<Instant>,
        context: &Context,
    ) -> Result<(Bytes, Charge)> {
        let read = match self {
            Self::Whole(body) => {
                let mut charge = context.budget.charge();
                context.budget.check_body(body.len(), "").and_then(|()| charge.raise_to(body.len()))?;
                (std::mem::take(body), charge)
            }
            Self::Coming(body) => gather(body, is_grpc, deadline, context).await?,
            Self::Taken => unreachable!("a body is read once"),
        };
        *self = Self::Taken;
        Ok(read)
    }
}

fn last_bytes(bytes: Bytes, count: usize) -> Bytes {
    bytes.slice(bytes.len() - count..)
}

async fn gather(
    body: &mut Incoming,
    is_grpc: bool,
    deadline: Option<Instant>,
    context: &Context,
) -> Result<(Bytes, Charge)> {
    let mut allowed = None;
    let (budget, prefix) = (&context.budget, if is_grpc { grpc::PREFIX } else { 0 });
    let mut declared = body.size_hint().exact().unwrap_or(0) as usize;
    budget.check_body(declared.saturating_sub(prefix), "")?;
    // A body that comes in one piece stays where the connection read it.
    let (mut first, mut joined, mut length, mut charge) = (Bytes::new(), Buffer::default(), 0, budget.charge());
    while !body.is_end_stream() {
        // A small body has come with its head, and needs no clock.
        let frame = match std::future::poll_fn(|cx| Poll::Ready(Pin::new(&mut *body).poll_frame(cx))).await {
            Poll::Ready(frame) => frame,
            Poll::Pending => {
                let allowed = *allowed.get_or_insert_with(|| Instant::now() + context.spec.read_timeout);
                let until = deadline.map_or(allowed, |deadline| deadline.min(allowed));
                let frame = Box::pin(tokio::time::timeout_at(until.into(), body.frame())).await;
                frame.map_err(|_| if until < allowed { work::late() } else { context.too_slow() })?
            }
        };
        let Some(frame) = frame else { break };
        let frame = frame.map_err(|cause| error!(Malformed, "the body broke off after {length} bytes: {cause}"))?;
        let Some(data) = frame.into_data().ok().filter(|data| !data.is_empty()) else { continue };
        if is_grpc && length == 0 {
            declared = grpc::declared_length(&data).map_or(declared, |message| prefix + message);
            budget.check_body(declared.saturating_sub(prefix), "")?;
        }
        length += data.len();
        budget.check_body(length.saturating_sub(prefix), "at least ")?;
        charge.raise_to(length)?;
        if length == data.len() {
            first = data;
        } else {
            let now = Instant::now();
            allowed = allowed.map(|time| now + context.patience(time.saturating_duration_since(now), data.len()));
            if !first.is_empty() {
                joined = Buffer::ending_aligned(declared);
            }
            joined.reserve_towards(first.len() + data.len(), declared.next_multiple_of(16));
            joined.extend_from_slice(&std::mem::take(&mut first));
            joined.extend_from_slice(&data);
        }
    }
    Ok((if joined.is_empty() { first } else { last_bytes(joined.freeze(), length) }, charge))
}

#[derive(Default)]
pub struct ReplyBody {
    pub data: Option<Chunks>,
    pub trailers: Option<HeaderMap>,
    /// In place of both.
    pub stream: Option<ReplyStream>,
}

pub struct ReplyStream {
    pub frames: mpsc::Receiver<Frame<Chunks>>,
    /// Held until the stream ends, so that its connection does not count as idle.
    pub keeps_busy: Option<Box<dyn Send>>,
}

impl Body for ReplyBody {
    type Data = Chunks;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Chunks>, Infallible>>> {
        if let Some(stream) = &mut self.stream {
            return stream.frames.poll_recv(cx).map(|frame| frame.map(Ok));
        }
        Poll::Ready(self.data.take().map(Frame::data).or_else(|| self.trailers.take().map(Frame::trailers)).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_none() && self.trailers.is_none() && self.stream.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match self.trailers {
            None if self.stream.is_none() => {
                SizeHint::with_exact(self.data.as_ref().map_or(0, Chunks::remaining) as u64)
            }
            _ => SizeHint::default(),
        }
    }
}
