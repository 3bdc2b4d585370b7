//! What the HTTP and gRPC routes of every dialect share: headers, a request's whole message, and replies.

use std::time::{Duration, Instant};

use bytes::Buf;
use http::{
    HeaderMap, HeaderValue, StatusCode,
    header::{CONNECTION, CONTENT_ENCODING, CONTENT_TYPE, HeaderName, RETRY_AFTER},
};

use super::{
    body::RequestBody,
    driver::Message,
    guard::Peer,
    head::{Head, Reply},
    observe::{Arrival, Observation},
    state::ServerState,
};
use crate::{
    base::{
        error::{Error, Kind, Result, bail, error, quote},
        request_id,
        trace::{TraceParent, parent},
    },
    codec::{chunks::Chunks, compression::Compression, grpc, status},
    os::access::Role,
};

pub const TEXT: HeaderValue = HeaderValue::from_static("text/plain; charset=utf-8");
pub const JSON: HeaderValue = HeaderValue::from_static("application/json");
pub const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// A request whose body has yet to be read.
pub struct Exchange<'a> {
    pub server: &'a ServerState,
    pub peer: Peer,
    pub head: &'a Head<'a>,
    pub is_grpc: bool,
    /// Whether the connection is kept only to be refused.
    pub over_limit: bool,
    pub role: Role,
    pub body: RequestBody,
    pub observation: Observation,
}

/// Describes how a request came, for the access log and its trace.
#[cold]
pub fn arrival(peer: Peer, head: &Head, is_grpc: bool) -> Arrival {
    Arrival {
        protocol: if is_grpc { "grpc" } else { "http" },
        route: request_id::clean(head.path.as_bytes()),
        client: peer.address,
        parent: head.header(parent::HEADER).and_then(|text| TraceParent::parse(text.as_bytes())),
        trace_state: head.header("tracestate").unwrap_or("").into(),
    }
}

impl<'a> Exchange<'a> {
    pub fn header(&self, name: &str) -> Option<&'a str> {
        self.head.header(name)
    }

    /// Counts and logs a failure of this request that the driver has not seen, and returns it.
    pub fn refused(&mut self, error: Error) -> Error {
        self.observation.refuse(&self.server.runtime, error)
    }

    /// Logs the failure of a request for a wrong path, method or port, and returns it. It may have been meant as an
    /// inference, but is not counted as one.
    #[cold]
    pub fn misrouted(&mut self, error: Error) -> Error {
        self.server.runtime.log_failure(&error, self.observation.subject());
        self.observation.note_failure(&error);
        error
    }

    /// Fails unless the server is ready. The reason names models and files, so only a known client gets it.
    pub fn readiness(&self) -> Result<()> {
        self.server.readiness().map_err(|error| match self.role {
            Role::Anonymous if !self.server.is_stopping() => {
                error!(Unavailable, "the server is not ready; its log says why")
            }
            _ => error,
        })
    }

    pub fn encoding(&self) -> Result<Compression> {
        Compression::from_header(self.header(if self.is_grpc { "grpc-encoding" } else { "content-encoding" }))
    }

    /// Chooses the compression of an HTTP reply.
    fn accepted_encoding(&self) -> Compression {
        let Some(offered) = self.header("accept-encoding") else { return Compression::None };
        let offers = |wanted: &str| {
            offered.split(',').any(|offer| {
                let (name, weight) = offer.split_once(';').unwrap_or((offer, ""));
                name.trim().eq_ignore_ascii_case(wanted)
                    && weight.trim().strip_prefix("q=").is_none_or(|weight| weight.parse() != Ok(0.0))
            })
        };
        let preferred = [Compression::Gzip, Compression::Zlib];
        preferred.into_iter().find(|each| offers(each.header())).unwrap_or(Compression::None)
    }

    /// Returns the compression that `--grpc-infer-response-compression-level` asks for, if the gRPC client reads it.
    pub fn preferred_encoding(&self) -> Option<Compression> {
        let level = self.server.spec.grpc.gzip_level?;
        let mut offered = self.head.headers.iter().filter(|header| header.name == "grpc-accept-encoding");
        let has_gzip = |names: &[u8]| names.split(|&byte| byte == b',').any(|name| name.trim_ascii() == b"gzip");
        offered.any(|header| has_gzip(header.value)).then_some(Compression::GzipAt(level))
    }

    pub fn deadline(&self) -> Result<Option<Instant>> {
        let millis = |text: &str| {
            let wrong =
                |_| error!(Malformed, "X-Timeout-Ms must be a whole number of milliseconds, not {}", quote(text));
            text.parse::<u32>().map(|millis| Duration::from_millis(millis.into())).map_err(wrong)
        };
        let timeout = if self.is_grpc {
            self.header("grpc-timeout").map(grpc::timeout)
        } else {
            self.header("x-timeout-ms").map(millis)
        };
        Ok(timeout.transpose()?.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub async fn read(&mut self) -> Result<Message> {
        self.server.check_connection(self.over_limit)?;
        let deadline = self.deadline()?;
        let compression = self.encoding()?;
        // Every gRPC client offers gzip, so for gRPC the reply follows the request.
        let accepted = if self.is_grpc { compression } else { self.accepted_encoding() };
        let declared = || self.head.header("content-length").and_then(|text| text.parse().ok()).unwrap_or(0);
        let (body, charge) = self.body.read(self.is_grpc, declared, deadline, self.server).await?;
        let mut message = Message { body, compression, accepted, deadline, charge };
        if self.is_grpc {
            let is_compressed;
            (message.body, is_compressed) = grpc::unframe(message.body)?;
            message.compression = of_message(is_compressed, compression)?;
        }
        Ok(message)
    }

    /// Gives the reply the request's id, and deals with a body that was not read to its end: HTTP/2 skips the rest, and
    /// HTTP/1 closes the connection.
    pub fn finish(&mut self, response: &mut Reply) {
        response.request_id = self.observation.id().clone();
        self.observation.note_reply(|| describe(response, self.is_grpc));
        if matches!(&self.body, RequestBody::Coming(body, _) if !body.has_ended()) {
            match self.head.is_http2 {
                true => response.body.unread = Some(std::mem::replace(&mut self.body, RequestBody::Taken).into()),
                false => response.set(CONNECTION, HeaderValue::from_static("close")),
            }
        }
    }
}

/// Returns a reply's code in its own protocol, whether that is a success, and the bytes of its body.
#[cold]
fn describe(response: &Reply, is_grpc: bool) -> (i32, bool, usize) {
    let bytes = response.body.data.as_ref().map_or(0, Buf::remaining);
    if !is_grpc {
        return (response.status.as_u16().into(), response.status.is_success(), bytes);
    }
    // A failure has its status among its headers, and a success in its trailers.
    let header = response.headers.iter().find(|header| header.0 == GRPC_STATUS);
    let code = header.and_then(|header| header.1.to_str().ok()?.parse().ok()).unwrap_or(0);
    (code, code == 0, bytes)
}

/// Works out the compression of one gRPC message from its flag and its call's header.
pub fn of_message(is_compressed: bool, of_call: Compression) -> Result<Compression> {
    if is_compressed && of_call == Compression::None {
        bail!(Malformed, "the message is marked as compressed, but there is no grpc-encoding to say how");
    }
    Ok(if is_compressed { of_call } else { Compression::None })
}

pub fn reply(kind: HeaderValue, data: Chunks, compression: Compression) -> Reply {
    let mut response = Reply::default();
    if compression != Compression::None {
        let name = if kind == GRPC { GRPC_ENCODING } else { CONTENT_ENCODING };
        response.set(name, HeaderValue::from_static(compression.header()));
    }
    response.headers.push((CONTENT_TYPE, kind));
    response.body.data = Some(data);
    response
}

pub fn page(kind: HeaderValue, text: String) -> Reply {
    reply(kind, text.into_bytes().into(), Compression::None)
}

/// Gives a failure its HTTP status and, where waiting may help, says for how long.
pub fn set_status(response: &mut Reply, kind: Kind) {
    response.status = status::of(kind).http;
    if response.status == StatusCode::SERVICE_UNAVAILABLE && kind != Kind::EngineBroken {
        response.set(RETRY_AFTER, 1.into());
    }
}

pub fn grpc_reply(message: Chunks, compression: Compression) -> Reply {
    let mut response = reply(GRPC, grpc::frame(message, compression != Compression::None), compression);
    response.body.is_grpc_success = true;
    response
}

pub fn grpc_success() -> HeaderMap {
    let mut trailers = HeaderMap::new();
    trailers.insert(GRPC_STATUS, const { HeaderValue::from_static("0") });
    trailers
}

pub fn grpc_trailers(error: &Error, code: u8) -> HeaderMap {
    let message = grpc::escape(status::text(error)).try_into().expect("escaped to printable ASCII");
    HeaderMap::from_iter([(GRPC_STATUS, u16::from(code).into()), (HeaderName::from_static("grpc-message"), message)])
}

pub fn grpc_failure(error: &Error, code: u8) -> Reply {
    let mut response = Reply::default();
    response.set(CONTENT_TYPE, GRPC);
    grpc_trailers(error, code).iter().for_each(|(name, value)| response.set(name.clone(), value.clone()));
    response.set(HeaderName::from_static("grpc-accept-encoding"), HeaderValue::from_static("gzip,deflate"));
    response
}
