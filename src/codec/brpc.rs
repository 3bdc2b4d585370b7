//! Reads and writes brpc's `baidu_std` frames: `PRPC`, the body's size, the meta's size, meta, payload, attachment.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, BufMut, Bytes, BytesMut, buf::Limit};
use prost::Message;
use smallvec::SmallVec;

use super::{
    budget::{Account, Charge, Phase},
    chunks::Chunks,
    compression::Compression,
    paddle::protobuf_reader,
    protobuf::{delimited_length, integer, open, text},
    status,
};
use crate::base::{
    error::{Error, Kind, Result, bail, error},
    proto::brpc::{RpcMeta, RpcRequestMeta, RpcResponseMeta, UserField},
    request::RequestContext,
    request_id,
    tensor::{Buffer, Name},
    trace::{SpanContext, TraceParent, parent},
};

pub const MAGIC: &[u8] = b"PRPC";
pub const HEADER: usize = 12;
const LARGEST_META: usize = 64 << 10;
/// One read has room for this many bytes. A larger body gets a buffer of its own.
const READ: usize = 16 << 10;

/// A request frame. A call that is refused still has an id to answer to.
pub struct Frame {
    pub id: i64,
    pub ids: CallIds,
    pub call: Result<Call>,
}

/// What a call's meta says of the request that it is part of.
pub struct CallIds {
    pub log_id: u64,
    /// The caller's id for the request, or an empty one.
    pub request_id: Name,
    pub parent: Option<TraceParent>,
}

impl CallIds {
    pub fn of(context: &RequestContext) -> Self {
        let parent = context.span.as_ref().map(SpanContext::as_parent);
        Self { log_id: context.log_id, request_id: context.id.clone(), parent }
    }

    fn read(meta: &RpcMeta) -> Self {
        let request = meta.request.as_ref();
        let given = request.and_then(|request| request.request_id.as_deref());
        let field = meta.user_fields.iter().find(|field| field.key() == parent::HEADER.as_bytes());
        Self {
            log_id: request.map_or(0, |request| request.log_id() as u64),
            request_id: given.map(request_id::clean).unwrap_or_default(),
            parent: field.and_then(|field| TraceParent::parse(field.value())),
        }
    }
}

pub struct Call {
    pub head: Head,
    pub payload: Bytes,
    pub checksum: Option<Checksum>,
    pub charge: Charge,
}

/// A call's checksum that has yet to be verified, with the attachment that it may cover.
pub struct Checksum {
    expected: u32,
    attachment: Bytes,
}

impl Call {
    fn new(head: Head, mut payload: Bytes, mut charge: Charge) -> Self {
        charge.set_phase(Phase::Served);
        let checksum =
            head.checksum.map(|expected| Checksum { expected, attachment: payload.slice(head.payload_length..) });
        payload.truncate(head.payload_length);
        Self { head, payload, checksum, charge }
    }
}

impl Checksum {
    /// Checks the payload as it was sent, which is before it is inflated. A client may have the attachment covered too.
    pub fn verify(&self, payload: &[u8]) -> Result<()> {
        // brpc masks its CRC as LevelDB does.
        let is_expected = |crc: u32| crc.rotate_right(15).wrapping_add(0xa282_ead8) == self.expected;
        let crc = crc32c::crc32c(payload);
        if !is_expected(crc) && !is_expected(crc32c::crc32c_append(crc, &self.attachment)) {
            bail!(
                Malformed,
                "the request does not match its CRC-32C checksum, so it was damaged on the way; send it again"
            );
        }
        Ok(())
    }

    pub fn covered_bytes(&self, payload: &[u8]) -> usize {
        payload.len() + self.attachment.len()
    }
}

#[derive(Debug)]
pub struct Head {
    pub service: Bytes,
    pub method: Bytes,
    pub compression: Compression,
    pub timeout: Option<Duration>,
    payload_length: usize,
    checksum: Option<u32>,
}

/// Cuts a byte stream into frames.
pub struct Decoder {
    buffer: BytesMut,
    state: State,
    account: Arc<Account>,
    is_waiting: bool,
}

#[allow(clippy::large_enum_variant, reason = "a connection has only one")]
enum State {
    Header,
    /// A large body is being read straight into its own buffer.
    Body {
        id: i64,
        ids: CallIds,
        head: Head,
        body: Buffer,
        /// This many bytes of padding align the body's tensor. `length` counts them too.
        skipped: usize,
        length: usize,
        charge: Charge,
    },
    /// This many bytes of a refused body have yet to be discarded.
    Skip(usize),
}

impl Decoder {
    pub fn new(first_bytes: BytesMut, account: Arc<Account>) -> Self {
        Self { buffer: first_bytes, state: State::Header, account, is_waiting: false }
    }

    /// Returns whether the last [`next_frame`](Self::next_frame) chose to wait for memory. It must then be called
    /// again before anything more is read.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    /// Returns whether a body has been charged for and is still coming.
    pub fn is_in_body(&self) -> bool {
        matches!(self.state, State::Body { .. })
    }

    /// Returns room for the next read. Take every frame with [`next_frame`](Self::next_frame) before calling it again.
    pub fn space(&mut self) -> Limit<&mut (dyn BufMut + Send)> {
        let (space, room): (&mut (dyn BufMut + Send), _) = match &mut self.state {
            State::Body { body, length, .. } => {
                body.reserve_towards((*length - body.len()).min(READ), *length);
                let room = (*length).min(body.capacity()) - body.len();
                (&mut **body, room)
            }
            _ => {
                if self.buffer.capacity() - self.buffer.len() < READ / 4 {
                    self.buffer.reserve(READ);
                }
                (&mut self.buffer, usize::MAX)
            }
        };
        space.limit(room)
    }

    /// If a frame is unfinished, returns how many of its bytes have come, and its id once that is known.
    pub fn unfinished(&self) -> Option<(usize, Option<i64>)> {
        match &self.state {
            State::Header if self.buffer.is_empty() => None,
            State::Header => {
                Some((self.buffer.len(), meta(&self.buffer).ok().flatten().map(|found| found.0.correlation_id())))
            }
            State::Body { id, body, .. } => Some((body.len(), Some(*id))),
            State::Skip(_) => Some((0, None)),
        }
    }

    /// Charges for a long meta, which alone makes the buffer outgrow what its connection has paid for.
    fn charge_unfinished_meta(&self) -> Result<()> {
        let grown = self.buffer.len().saturating_sub(READ);
        if grown > self.account.buffers() {
            self.account.check_buffers(grown)?;
            self.account.set_buffers(grown);
        }
        Ok(())
    }

    /// Returns the next whole frame. After an error the stream cannot be followed further.
    /// `admit` gets each call's `authentication_data`, and may refuse the call before its body is kept.
    /// `waits` says whether to wait for memory. It gets the error that the call would otherwise be refused with, or
    /// `None` if the connection merely has no room to spare.
    pub fn next_frame(
        &mut self,
        mut admit: impl FnMut(&[u8]) -> Result<()>,
        mut waits: impl FnMut(Option<&Error>) -> bool,
    ) -> Result<Option<Frame>> {
        self.is_waiting = false;
        loop {
            match std::mem::replace(&mut self.state, State::Header) {
                State::Skip(left) if left > self.buffer.len() => {
                    self.state = State::Skip(left - self.buffer.len());
                    self.buffer.clear();
                    return Ok(None);
                }
                State::Skip(left) => self.buffer.advance(left),
                State::Body { id, ids, head, body, skipped, length, mut charge } => {
                    if let Err(error) = charge.raise_to(body.footprint(length) - skipped) {
                        self.is_waiting = waits(Some(&error));
                        if !self.is_waiting {
                            self.state = State::Skip(length - body.len());
                            return Ok(Some(Frame { id, ids, call: Err(error) }));
                        }
                    }
                    if self.is_waiting || body.len() < length {
                        charge.set_phase(if self.is_waiting { Phase::Paused } else { Phase::Awaited });
                        self.state = State::Body { id, ids, head, body, skipped, length, charge };
                        return Ok(None);
                    }
                    return Ok(Some(Frame {
                        id,
                        ids,
                        call: Ok(Call::new(head, body.freeze().slice(skipped..), charge)),
                    }));
                }
                State::Header => {
                    let Some((meta, meta_length, length)) = meta(&self.buffer)? else {
                        return self.charge_unfinished_meta().map(|()| None);
                    };
                    let id = meta.correlation_id();
                    let ids = CallIds::read(&meta);
                    let start = HEADER + meta_length;
                    let admitted = admit(meta.authentication_data())
                        .and_then(|()| self.account.budget().check_body(meta_length + length, ""));
                    let head = match admitted.and_then(|()| head(meta, length)) {
                        Ok(head) => head,
                        Err(error) => {
                            self.state = State::Skip(start + length);
                            return Ok(Some(Frame { id, ids, call: Err(error) }));
                        }
                    };
                    if !self.account.has_room(length) && waits(None) {
                        self.is_waiting = true;
                        return Ok(None);
                    }
                    let mut charge = self.account.charge(2 * meta_length);
                    if self.buffer.len() >= start + length {
                        let raised = charge.raise_to(length);
                        if raised.as_ref().is_err_and(|error| waits(Some(error))) {
                            self.is_waiting = true;
                            return Ok(None);
                        }
                        self.buffer.advance(start);
                        let body = self.buffer.split_to(length).freeze();
                        return Ok(Some(Frame { id, ids, call: raised.map(|()| Call::new(head, body, charge)) }));
                    }
                    if length < READ {
                        return Ok(None);
                    }
                    let mut body =
                        Buffer::aligned_at(protobuf_reader::large_data_at(&self.buffer[start..]).unwrap_or(length));
                    let skipped = body.len();
                    let length = body.len() + length;
                    body.reserve_towards(self.buffer.len() - start, length);
                    body.extend_from_slice(&self.buffer[start..]);
                    self.buffer.clear();
                    self.state = State::Body { id, ids, head, body, skipped, length, charge };
                }
            }
        }
    }
}

/// Returns the first frame's meta, its length and the length of what follows it, or `None` until the meta has come.
fn meta(bytes: &[u8]) -> Result<Option<(RpcMeta, usize, usize)>> {
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        bail!(Malformed, "a brpc frame does not start with PRPC; the sizes in the frame before it may be wrong");
    }
    let Some(mut sizes) = bytes.get(MAGIC.len()..HEADER) else { return Ok(None) };
    let (body, length) = (sizes.get_u32() as usize, sizes.get_u32() as usize);
    if length > body.min(LARGEST_META) {
        bail!(
            Malformed,
            "a brpc frame of {body} bytes declares a meta of {length}; it must fit the frame and {LARGEST_META}"
        );
    }
    let Some(encoded) = bytes.get(HEADER..HEADER + length) else { return Ok(None) };
    // This copy takes one allocation, which the names in the meta then share.
    let meta = RpcMeta::decode(Bytes::from_owner(SmallVec::<[u8; 128]>::from_slice(encoded)))
        .map_err(|cause| error!(Malformed, "a brpc frame's meta cannot be parsed: {cause}"))?;
    Ok(Some((meta, length, body - length)))
}

fn compression(meta: &RpcMeta) -> Result<Compression> {
    Ok(match meta.compress_type() {
        0 => Compression::None,
        1 => Compression::Snappy,
        2 => Compression::Gzip,
        3 => Compression::Zlib,
        other => {
            bail!(Malformed, "compress_type {other} is not supported; use 0 (none), 1 (snappy), 2 (gzip) or 3 (zlib)")
        }
    })
}

fn checksum(meta: &RpcMeta) -> Result<Option<u32>> {
    match (meta.checksum_type(), meta.checksum_value().try_into()) {
        (0, _) => Ok(None),
        (1, Ok(value)) => Ok(Some(u32::from_be_bytes(value))),
        (1, Err(_)) => {
            bail!(Malformed, "checksum_value has {} bytes, but a CRC-32C has 4", meta.checksum_value().len())
        }
        (other, _) => bail!(Malformed, "checksum_type {other} is not supported; use 0 (none) or 1 (CRC-32C)"),
    }
}

fn head(meta: RpcMeta, length: usize) -> Result<Head> {
    let compression = compression(&meta)?;
    let checksum = checksum(&meta)?;
    if meta.chunk_info.is_some() || meta.stream_settings.is_some() || meta.content_type() != 0 {
        bail!(
            Malformed,
            "chunk_info, stream_settings and content_type are not supported; send one whole protobuf request"
        );
    }
    let attachment = meta.attachment_size();
    let Some(payload_length) = usize::try_from(attachment).ok().and_then(|attachment| length.checked_sub(attachment))
    else {
        bail!(Malformed, "attachment_size is {attachment}, but only {length} bytes follow the meta");
    };
    let Some(request) = meta.request else { bail!(Malformed, "the frame's meta has no `request`") };
    let timeout = u64::try_from(request.timeout_ms()).ok().filter(|&millis| millis > 0).map(Duration::from_millis);
    Ok(Head {
        service: request.service_name,
        method: request.method_name,
        compression,
        timeout,
        payload_length,
        checksum,
    })
}

/// Appends the reply to call `id`: a payload with its attachment, or an error. The request's id goes in a user field.
pub fn write_reply(out: &mut Chunks, id: i64, request_id: &str, reply: Result<(Chunks, String), Error>) {
    let (failure, (payload, attachment)) = match reply {
        Ok(reply) => (None, reply),
        Err(error) => (Some(error), Default::default()),
    };
    // The meta is written by hand, since a generated user field would cost each reply two allocations.
    write_start(out, payload.remaining() + attachment.len(), |meta| {
        const RESPONSE: u32 = 2;
        const COMPRESS_TYPE: u32 = 3;
        const CORRELATION_ID: u32 = 4;
        const ATTACHMENT_SIZE: u32 = 5;
        const USER_FIELDS: u32 = 9;
        const ERROR_CODE_0: &[u8] = b"\x08\x00";
        let failure = failure.map(failure_meta);
        text(meta, RESPONSE, failure.as_deref().unwrap_or(ERROR_CODE_0));
        integer(meta, COMPRESS_TYPE, 0);
        integer(meta, CORRELATION_ID, id);
        if !attachment.is_empty() {
            integer(meta, ATTACHMENT_SIZE, attachment.len() as i64);
        }
        open(meta, USER_FIELDS, delimited_length(1, request_id::HEADER.len()) + delimited_length(2, request_id.len()));
        text(meta, 1, request_id::HEADER.as_bytes());
        text(meta, 2, request_id.as_bytes());
    });
    out.append(payload);
    out.tail().put_slice(attachment.as_bytes());
}

#[cold]
fn failure_meta(error: Error) -> Vec<u8> {
    let error_code = Some(status::of(error.kind).brpc);
    RpcResponseMeta { error_code, error_text: Some(status::text(&error).into()) }.encode_to_vec()
}

/// Writes a frame's header, and has `write_meta` add its meta. The caller adds the `length` bytes that follow them.
fn write_start(out: &mut Chunks, length: usize, write_meta: impl FnOnce(&mut Vec<u8>)) {
    let out = out.tail();
    let start = out.len();
    out.extend_from_slice(&[0; HEADER]);
    write_meta(out);
    let meta_length = out.len() - start - HEADER;
    let mut header = &mut out[start..][..HEADER];
    header.put_slice(MAGIC);
    header.put_u32((meta_length + length) as u32);
    header.put_u32(meta_length as u32);
}

/// Frames a call of another server's `inference`. Its id is always 1, so its connection must have no other in flight.
pub fn write_call(service: &str, ids: &CallIds, timeout: Duration, token: Option<String>, payload: &[Bytes]) -> Chunks {
    let request = RpcRequestMeta {
        service_name: service.to_owned().into(),
        method_name: "inference".into(),
        log_id: Some(ids.log_id as i64),
        request_id: (!ids.request_id.is_empty()).then(|| ids.request_id.to_string().into()),
        timeout_ms: Some(timeout.as_millis().saturating_add(1).try_into().unwrap_or(i32::MAX)),
    };
    let field = |own: TraceParent| UserField { key: Some(parent::HEADER.into()), value: Some(own.to_string().into()) };
    let mut out = Chunks::default();
    let meta = RpcMeta {
        request: Some(request),
        user_fields: ids.parent.into_iter().map(field).collect(),
        correlation_id: Some(1),
        authentication_data: token.map(Into::into),
        ..RpcMeta::default()
    };
    write_start(&mut out, payload.iter().map(Bytes::len).sum(), |out| meta.encode_raw(out));
    payload.iter().for_each(|piece| out.push(piece.clone()));
    out
}

/// Returns the lengths of a reply's meta and of its whole body.
pub fn reply_sizes(header: &[u8; HEADER]) -> Result<(usize, usize)> {
    let sizes = header.strip_prefix(MAGIC).map(|mut sizes| (sizes.get_u32() as usize, sizes.get_u32() as usize));
    match sizes {
        Some((body, meta)) if meta <= body.min(LARGEST_META) && body <= i32::MAX as usize => Ok((meta, body)),
        _ => bail!(Unavailable, "what answers there does not speak brpc"),
    }
}

/// Returns a reply's payload, or the error that the reply reports.
pub fn read_reply(mut body: Bytes, meta_length: usize) -> Result<(Bytes, Compression)> {
    let unreadable = |cause: &dyn std::fmt::Display| error!(Op, "its reply cannot be read: {cause}");
    let meta = RpcMeta::decode(body.split_to(meta_length)).map_err(|cause| unreadable(&cause))?;
    if let Some(failure) = meta.response.as_ref().filter(|response| response.error_code() != 0) {
        let kind = match failure.error_code() {
            1003 => Kind::InvalidInput,
            1004 => Kind::Unauthenticated,
            1008 => Kind::DeadlineExceeded,
            2003 => Kind::Unavailable,
            1011 | 2004 => Kind::Overloaded,
            _ => Kind::Op,
        };
        return Err(Error { kind, message: format!("[E{}]{}", failure.error_code(), failure.error_text()) });
    }
    let length = body
        .len()
        .checked_sub(meta.attachment_size() as usize)
        .ok_or_else(|| unreadable(&"its attachment is cut short"))?;
    Ok((body.slice(..length), compression(&meta).map_err(|error| unreadable(&error))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_is_a_masked_crc32c_of_the_payload_with_or_without_the_attachment() {
        // The CRC-32C of these nine digits is the standard check value, 0xe3069283.
        const MASKED: u32 = 0xc78a_b0e5;
        for (payload, attachment, expected, is_right) in [
            ("123456789", "", MASKED, true),
            ("123456789", "more", MASKED, true),
            ("1234", "56789", MASKED, true),
            ("123456780", "", MASKED, false),
            ("123456789", "", 0xe306_9283, false),
        ] {
            let checksum = Checksum { expected, attachment: attachment.into() };
            assert_eq!(checksum.verify(payload.as_bytes()).is_ok(), is_right, "{payload} {attachment}");
        }
    }
}
