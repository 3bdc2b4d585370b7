//! Answers small, plain HTTP/1.1 requests without hyper. Through hyper, a KServe JSON request of `bin/bench small`
//! takes about 30% more CPU time on 32 connections.
//!
//! At the first request that is of another kind or slow to arrive, hyper takes over the connection and the unanswered
//! bytes. So hyper handles every other rule of HTTP, and refuses every malformed head.

use std::{
    cell::RefCell,
    future::poll_fn,
    mem::MaybeUninit,
    pin::{Pin, pin},
    sync::atomic::Ordering::Relaxed,
    task::Poll,
    time::{Duration, SystemTime},
};

use bytes::{Buf, BytesMut};
use http::{Method, header::CONNECTION};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::socket::{InFlight, TrackedSocket};
use crate::{
    base::{request_id, tensor::buffer::copy_of},
    server::{
        body::RequestBody,
        guard::Peer,
        head::{Head, Reply},
        routes,
    },
};

/// A request of more bytes than this, with its head, goes to hyper.
const LARGEST: usize = 64 << 10;
const MOST_HEADERS: usize = 32;
/// How long to wait for the rest of a request before hyper takes over. Many clients send head and body separately.
const TIME_FOR_THE_REST: Duration = Duration::from_millis(50);
const READ: usize = 4096;

pub enum Ending {
    Closed,
    /// Hyper must take over. The bytes that were read but not answered have been put back.
    ForHyper,
}

enum Found<'a> {
    /// A whole request has come: its head, its body, and the length of both together.
    Whole(Head<'a>, &'a [u8], usize),
    Unfinished,
    Other,
}

fn find<'a>(bytes: &'a [u8], room: &'a mut [MaybeUninit<httparse::Header<'a>>]) -> Found<'a> {
    let mut request = httparse::Request::new(&mut []);
    let start = match request.parse_with_uninit_headers(bytes, room) {
        Ok(httparse::Status::Complete(start)) => start,
        Ok(httparse::Status::Partial) if bytes.len() < LARGEST => return Found::Unfinished,
        _ => return Found::Other,
    };
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'&'..=b'/' | b':' | b'=' | b'?' | b'_');
    let (method, target) = match (request.method, request.path, request.version) {
        (Some("POST"), Some(target), Some(1)) => (&Method::POST, target),
        (Some("GET"), Some(target), Some(1)) => (&Method::GET, target),
        _ => return Found::Other,
    };
    let mut length = None;
    for httparse::Header { name, value } in &*request.headers {
        let is = |other: &str| name.eq_ignore_ascii_case(other);
        if is("content-length")
            && length.is_none()
            && (1..=5).contains(&value.len())
            && value.iter().all(u8::is_ascii_digit)
        {
            length = Some(value.iter().fold(0, |number, digit| number * 10 + usize::from(digit - b'0')));
        } else if is("content-length")
            || is("transfer-encoding")
            || is("expect")
            || is("upgrade")
            || (is("connection") && !value.eq_ignore_ascii_case(b"keep-alive"))
        {
            return Found::Other;
        }
    }
    let end = start + length.unwrap_or(0);
    if end > LARGEST || !target.starts_with('/') || !target.bytes().all(is_plain) {
        return Found::Other;
    }
    let mark = target.bytes().position(|byte| byte == b'?');
    let (path, query) = mark.map_or((target, ""), |mark| (&target[..mark], &target[mark + 1..]));
    // The reply to `generate_stream` comes in chunks, which only hyper writes.
    if path.trim_end_matches('/').ends_with("_stream") {
        return Found::Other;
    }
    let Some(body) = bytes.get(start..end) else { return Found::Unfinished };
    Found::Whole(Head { method, path, query, is_http2: false, headers: request.headers }, body, end)
}

pub async fn serve(socket: &mut TrackedSocket<'_>, peer: Peer) -> Ending {
    let state = socket.state;
    let mut bytes = std::mem::take(&mut socket.unread);
    let mut out = Vec::new();
    let mut due = None;
    loop {
        if bytes.is_empty() && !wait_for_more(socket, &mut bytes).await {
            return Ending::Closed;
        }
        let mut room = [const { MaybeUninit::uninit() }; MOST_HEADERS];
        let (head, body, length) = match find(&bytes, &mut room) {
            Found::Whole(head, body, length) => {
                (head, RequestBody::Whole(copy_of(body), state.account.charge(length - body.len())), length)
            }
            Found::Unfinished => {
                let due = *due.get_or_insert_with(|| tokio::time::Instant::now() + TIME_FOR_THE_REST);
                bytes.reserve(READ);
                match Box::pin(tokio::time::timeout_at(due, socket.read_buf(&mut bytes))).await {
                    Ok(Ok(1..)) => continue,
                    _ => break,
                }
            }
            Found::Other => break,
        };
        let in_flight = InFlight::new(state);
        let mut reply = {
            let mut answer = pin!(routes::route(&state.server, peer, &head, body));
            // If the client leaves, dropping the future cancels its request.
            let answered = poll_fn(|cx| match answer.as_mut().poll(cx) {
                Poll::Pending if bytes.len() == length && socket.is_client_gone(cx) => Poll::Ready(None),
                outcome => outcome.map(Some),
            });
            let Some(reply) = answered.await else { return Ending::Closed };
            reply
        };
        let mut body = reply.body.data.take().unwrap_or_default();
        body.await_reading(&state.account);
        drop(in_flight);
        let is_last = state.is_closing.load(Relaxed) || state.server.is_draining();
        if is_last {
            reply.set(CONNECTION, http::HeaderValue::from_static("close"));
        }
        write_head(&reply, body.remaining(), &mut out);
        let written = if body.remaining() == body.chunk().len() && body.remaining() < READ {
            out.extend_from_slice(body.chunk());
            socket.write_all(&out).await
        } else {
            Box::pin(socket.write_all_buf(&mut Buf::chain(&out[..], &mut body))).await
        };
        if written.is_err() || socket.flush().await.is_err() || is_last {
            return Ending::Closed;
        }
        bytes.advance(length);
        due = None;
    }
    socket.unread = bytes;
    Ending::ForHyper
}

/// Reads more bytes. Returns false if the client has left, or the connection is to close.
async fn wait_for_more(socket: &mut TrackedSocket<'_>, bytes: &mut BytesMut) -> bool {
    let state = socket.state;
    bytes.reserve(READ);
    let mut read = pin!(socket.read_buf(bytes));
    poll_fn(|cx| match Pin::as_mut(&mut read).poll(cx) {
        Poll::Pending if state.is_closing.load(Relaxed) => Poll::Ready(false),
        outcome => outcome.map(|count| matches!(count, Ok(1..))),
    })
    .await
}

fn write_head(Reply { status, headers, request_id: id, .. }: &Reply, length: usize, out: &mut Vec<u8>) {
    thread_local! {
        /// The `date` header's line, and the time until which it is reused.
        static DATE: RefCell<(String, SystemTime)> = const { RefCell::new((String::new(), SystemTime::UNIX_EPOCH)) };
    }
    out.clear();
    let reason = status.canonical_reason().unwrap_or("");
    let mut put = |parts: &[&[u8]]| append(out, parts);
    put(&[b"HTTP/1.1 ", status.as_str().as_bytes(), b" ", reason.as_bytes()]);
    headers.iter().for_each(|(name, value)| put(&[b"\r\n", name.as_ref(), b": ", value.as_bytes()]));
    put(&[b"\r\n", request_id::HEADER.as_bytes(), b": ", id.as_bytes()]);
    DATE.with_borrow_mut(|(line, until)| {
        let now = SystemTime::now();
        if now >= *until {
            *line = format!("\r\ndate: {}\r\n\r\n", httpdate::fmt_http_date(now));
            *until = now + Duration::from_millis(500);
        }
        put(&[b"\r\ncontent-length: ", itoa::Buffer::new().format(length).as_bytes(), line.as_bytes()]);
    });
}

/// One copy of this loop runs faster than five, since a small request's time follows the code that it touches.
#[inline(never)]
fn append(out: &mut Vec<u8>, parts: &[&[u8]]) {
    parts.iter().for_each(|part| out.extend_from_slice(part));
}
