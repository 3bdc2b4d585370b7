//! `ModelStreamInfer`: requests that run at the same time, and replies in their order.

use std::{collections::VecDeque, pin::pin, sync::Arc, time::Instant};

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, stream::FuturesOrdered};
use http::HeaderMap;
use tokio::sync::mpsc;

use super::infer::{KServe, Transport};
use crate::{
    base::{
        error::{Error, Result, bail, error},
        tensor::Buffer,
    },
    codec::{
        budget::Charge,
        chunks::Chunks,
        compression::Compression,
        grpc::{PREFIX, frame},
        kserve::protobuf_writer,
        status,
    },
    os::access::Role,
    server::{
        body::{Incoming, ReplyBody, RequestBody, Streamed},
        driver::{self, Message},
        exchange::{Exchange, GRPC, grpc_success, grpc_trailers, of_message, reply},
        head::Reply,
        state::{ServerState, stopping},
    },
};

/// A stream is not read while it has this many calls in flight or half of the budget is spent, so its client waits.
const MOST_IN_FLIGHT: usize = 1024;

pub fn open(server: &Arc<ServerState>, exchange: &mut Exchange) -> Result<Reply> {
    server.check_connection(exchange.over_limit).map_err(|error| server.refused(error, 0))?;
    let compression = exchange.encoding()?;
    let deadline = exchange.deadline()?;
    let is_strict = exchange.header("triton_grpc_error").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let RequestBody::Coming(body) = std::mem::replace(&mut exchange.body, RequestBody::Taken) else {
        unreachable!("gRPC comes over HTTP/2")
    };
    let reader =
        Reader { server: server.clone(), role: exchange.role, body, rest: Bytes::new(), compression, deadline };
    let (sender, frames) = mpsc::channel(16);
    tokio::spawn(async move {
        // When the client has gone, dropping its calls cancels them.
        tokio::select! {
            biased;
            () = sender.closed() => {}
            trailers = serve(reader, is_strict, &sender) => drop(sender.send(Streamed::End(trailers)).await),
        }
    });
    let mut response = reply(GRPC, Chunks::default(), compression);
    response.body = ReplyBody { stream: Some(frames), ..ReplyBody::default() };
    Ok(response)
}

/// Serves the stream, and returns its trailers. If it `is_strict`, the first request that fails ends the stream.
async fn serve(reader: Reader, is_strict: bool, out: &mpsc::Sender<Streamed>) -> HeaderMap {
    let server = &reader.server.clone();
    let role = reader.role;
    let call = |message| async move {
        let mut protocol = KServe::new(Transport::GrpcStream, role);
        match driver::serve(server, &mut protocol, Ok(message), 0).await {
            Ok(encoded) => Ok(frame(encoded.body, encoded.compression != Compression::None)),
            Err(error) if is_strict => Err(error),
            Err(error) => Ok(frame(protobuf_writer::failure(&protocol.infer, &error), false)),
        }
    };
    let failed = |error: Error| grpc_trailers(&error, status::of_kserve(error.kind).grpc);
    let mut messages =
        pin!(futures_util::stream::unfold(reader, async |mut reader| Some((reader.next().await.transpose()?, reader))));
    let mut calls = FuturesOrdered::new();
    let mut drain_grace_over = pin!(server.drain_grace_over());
    let mut end = None;
    let mut unsent = VecDeque::new();
    let mut is_reading = false;
    loop {
        let in_flight = calls.len() + unsent.len();
        if let Some(trailers) = end.take_if(|_| in_flight == 0) {
            return trailers;
        }
        // Once reading has started it goes on to the end of the message, since the message's read timeout is running.
        is_reading |= in_flight == 0 || (in_flight < MOST_IN_FLIGHT && !server.budget.is_half_spent());
        tokio::select! {
            biased;
            Ok(place) = out.reserve(), if !unsent.is_empty() => {
                place.send(Streamed::Message(unsent.pop_front().expect("it is not empty")));
            }
            Some(answer) = calls.next() => match answer {
                Ok(data) => unsent.push_back(data),
                Err(error) => (end, calls) = (Some(failed(error)), FuturesOrdered::new()),
            },
            () = &mut drain_grace_over, if end.is_none() => end = Some(failed(stopping())),
            message = messages.next(), if end.is_none() && is_reading => {
                is_reading = false;
                match message {
                    Some(Ok(message)) => calls.push_back(call(message)),
                    Some(Err(error)) => end = Some(failed(server.refused(error, 0))),
                    None => end = Some(grpc_success()),
                }
            }
            else => return failed(stopping()),
        }
    }
}

struct Reader {
    server: Arc<ServerState>,
    role: Role,
    body: Incoming,
    /// The bytes of the last frame that have yet to be read.
    rest: Bytes,
    compression: Compression,
    deadline: Option<Instant>,
}

impl Reader {
    /// Reads the next message. A stream may be silent between messages for any time, but must keep its pace within one.
    async fn next(&mut self) -> Result<Option<Message>> {
        if self.rest.is_empty() && !self.refill().await? {
            return Ok(None);
        }
        let mut charge = self.server.budget.charge();
        let mut allowed = Instant::now() + self.server.spec.read_timeout;
        let mut prefix = self.take(PREFIX, &mut charge, &mut allowed).await?;
        let flag = prefix.get_u8();
        let length = prefix.get_u32() as usize;
        if flag > 1 {
            bail!(Malformed, "the stream has bytes that are no gRPC message");
        }
        self.server.budget.check_body(length, "")?;
        let compression = of_message(flag == 1, self.compression)?;
        let body = self.take(length, &mut charge, &mut allowed).await?;
        Ok(Some(Message { body, compression, accepted: self.compression, deadline: self.deadline, charge }))
    }

    async fn take(&mut self, length: usize, charge: &mut Charge, allowed: &mut Instant) -> Result<Bytes> {
        if length <= self.rest.len() {
            return charge.raise_to(length).map(|()| self.rest.split_to(length));
        }
        let mut joined = Buffer::default();
        loop {
            let part = self.rest.split_to(self.rest.len().min(length - joined.len()));
            charge.raise_to(joined.len() + part.len())?;
            joined.reserve_towards(part.len(), length);
            joined.extend_from_slice(&part);
            if joined.len() == length {
                return Ok(joined.freeze());
            }
            let now = Instant::now();
            *allowed = now + self.server.time_left(allowed.saturating_duration_since(now), part.len());
            let has_more = tokio::time::timeout_at((*allowed).into(), self.refill()).await;
            if !has_more.map_err(|_| self.server.too_slow())?? {
                bail!(Malformed, "the stream ended inside a message");
            }
        }
    }

    /// Reads the next frame into `rest`. Returns false at the end of the stream.
    async fn refill(&mut self) -> Result<bool> {
        while let Some(data) = self.body.next().await {
            let data = data.map_err(|cause| error!(Malformed, "the stream broke off: {cause}"))?;
            if !data.is_empty() {
                self.rest = data;
                return Ok(true);
            }
        }
        Ok(false)
    }
}
