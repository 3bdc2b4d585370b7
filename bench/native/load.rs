//! Closed-loop load over HTTP/1.1, gRPC, brpc or a plain socket. Every reply must hold the bytes that are expected of it.

use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use futures_util::future::try_join_all;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::encoding::{decode_varint, encode_varint};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::Result;

const PATIENCE: Duration = Duration::from_secs(60);
const INFER: &str = "http://127.0.0.1/inference.GRPCInferenceService/ModelInfer";
/// The key of `correlation_id` in a brpc meta.
const ID_KEY: u8 = 4 << 3;

pub struct Plan {
    protocol: String,
    port: u16,
    /// Calls in flight on one brpc connection.
    depth: usize,
    /// Each request, whole as it goes on the wire, and a part of its reply. They take turns.
    calls: Vec<(Bytes, Bytes)>,
}

impl Plan {
    /// The file has each request and each part after its length.
    pub fn read(protocol: &str, port: u16, depth: usize, file: &str) -> Result<Self> {
        let mut rest = Bytes::from(std::fs::read(file)?);
        let mut calls = Vec::new();
        let next = |rest: &mut Bytes| {
            let length = rest.get_u64_le();
            rest.split_to(length as usize)
        };
        while rest.has_remaining() {
            calls.push((next(&mut rest), next(&mut rest)));
        }
        Ok(Self { protocol: protocol.into(), port, depth, calls })
    }

    fn request(&self, number: usize) -> Bytes {
        self.calls[number % self.calls.len()].0.clone()
    }

    fn check(&self, number: usize, reply: &[u8]) -> Result<()> {
        let expected = &self.calls[number % self.calls.len()].1;
        let mut starts = memchr::memmem::find_iter(reply, &expected[..expected.len().min(32)]);
        match starts.any(|start| reply[start..].starts_with(expected)) {
            true => Ok(()),
            false => Err(format!("a wrong answer: {}", reply[..reply.len().min(400)].escape_ascii()).into()),
        }
    }
}

/// Prints the count of answers, the seconds that they took, and the 50th and 99th percentile of their latency.
pub async fn run(plan: Plan, connections: usize, seconds: f64) -> Result<()> {
    let plan: &'static Plan = Box::leak(Box::new(plan));
    let mut streams = Vec::new();
    for _ in 0..connections {
        streams.push(TcpStream::connect(("127.0.0.1", plan.port)).await?);
    }
    let started = Instant::now();
    let time = Duration::from_secs_f64(seconds);
    let clients = streams.into_iter().enumerate().map(|(first, stream)| {
        tokio::spawn(async move {
            stream.set_nodelay(true)?;
            match &*plan.protocol {
                "grpc" => grpc(plan, stream, first, started + time).await,
                "brpc" => brpc(plan, stream, started + time).await,
                _ => in_turn(plan, stream, first, started + time).await,
            }
        })
    });
    let outcomes = tokio::time::timeout(time + PATIENCE, try_join_all(clients)).await??;
    let took = started.elapsed();
    let mut latencies = outcomes.into_iter().collect::<Result<Vec<_>>>()?.concat();
    latencies.sort();
    let at = |percent: usize| latencies[latencies.len() * percent / 100].as_secs_f64();
    println!("{} {} {} {}", latencies.len(), took.as_secs_f64(), at(50), at(99));
    Ok(())
}

async fn fill(stream: &mut TcpStream, buffer: &mut BytesMut, least: usize) -> Result<()> {
    while buffer.len() < least {
        buffer.reserve((least - buffer.len()).max(16 << 10));
        if stream.read_buf(buffer).await? == 0 {
            return Err("the server closed the connection".into());
        }
    }
    Ok(())
}

/// HTTP/1.1, or an echo.
async fn in_turn(plan: &Plan, mut stream: TcpStream, first: usize, until: Instant) -> Result<Vec<Duration>> {
    let mut latencies = Vec::new();
    let mut buffer = BytesMut::new();
    while latencies.is_empty() || Instant::now() < until {
        let number = first + latencies.len();
        let sent = Instant::now();
        stream.write_all(&plan.request(number)).await?;
        let mut length = (plan.protocol == "echo").then(|| plan.request(number).len());
        while length.is_none() {
            let more = buffer.len() + 1;
            fill(&mut stream, &mut buffer, more).await?;
            let mut headers = [httparse::EMPTY_HEADER; 16];
            if let httparse::Status::Complete(head) = httparse::Response::new(&mut headers).parse(&buffer)? {
                let declared = headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
                length = Some(head + str::from_utf8(declared.ok_or("no length")?.value)?.parse::<usize>()?);
            }
        }
        fill(&mut stream, &mut buffer, length.unwrap_or(0)).await?;
        latencies.push(sent.elapsed());
        plan.check(number, &buffer)?;
        buffer.clear();
    }
    Ok(latencies)
}

async fn grpc(plan: &Plan, stream: TcpStream, first: usize, until: Instant) -> Result<Vec<Duration>> {
    let mut builder = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
    builder.initial_stream_window_size(16 << 20).initial_connection_window_size(16 << 20).max_frame_size(4 << 20);
    let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
    let mut latencies = Vec::new();
    let mut reply = Vec::new();
    let _driver = tokio::spawn(connection);
    while latencies.is_empty() || Instant::now() < until {
        let number = first + latencies.len();
        let sent = Instant::now();
        let head = http::Request::post(INFER).header("content-type", "application/grpc").header("te", "trailers");
        let mut body = sender.send_request(head.body(Full::new(plan.request(number)))?).await?.into_body();
        while let Some(frame) = body.frame().await {
            reply.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
        }
        latencies.push(sent.elapsed());
        plan.check(number, &reply)?;
        reply.clear();
    }
    Ok(latencies)
}

/// A request's meta has no id: a call's number is added to it as one.
async fn brpc(plan: &Plan, mut stream: TcpStream, until: Instant) -> Result<Vec<Duration>> {
    let mut sent = Vec::new();
    let mut latencies = Vec::new();
    let mut buffer = BytesMut::new();
    let mut out = Vec::new();
    let sizes = |mut header: &[u8]| (header.get_u32() as usize, header.get_u32() as usize);
    loop {
        while sent.len() < latencies.len() + plan.depth && (sent.is_empty() || Instant::now() < until) {
            let request = plan.request(sent.len());
            let mut id = vec![ID_KEY];
            encode_varint(sent.len() as u64, &mut id);
            sent.push(Instant::now());
            let (body, meta) = sizes(&request[4..]);
            let [body, meta] = [body, meta].map(|size| ((size + id.len()) as u32).to_be_bytes());
            out.extend([b"PRPC", &body[..], &meta, &id].concat());
            if plan.depth > 1 {
                out.extend_from_slice(&request[12..]);
            } else {
                stream.write_all_buf(&mut Buf::chain(&std::mem::take(&mut out)[..], &request[12..])).await?;
            }
        }
        stream.write_all(&out).await?;
        out.clear();
        if latencies.len() == sent.len() {
            return Ok(latencies);
        }
        fill(&mut stream, &mut buffer, 12).await?;
        while buffer.len() >= 12 {
            let (body, meta) = sizes(&buffer[4..]);
            fill(&mut stream, &mut buffer, 12 + body).await?;
            let number = id_in(&buffer[12..12 + meta])?;
            latencies.push(sent.get(number).ok_or("a reply to no call")?.elapsed());
            plan.check(number, &buffer[12..12 + body])?;
            buffer.advance(12 + body);
        }
    }
}

fn id_in(mut meta: &[u8]) -> Result<usize> {
    loop {
        let (key, value) = (decode_varint(&mut meta)?, decode_varint(&mut meta)? as usize);
        match key {
            _ if key == u64::from(ID_KEY) => return Ok(value),
            _ if key & 7 == 2 => meta.advance(value),
            _ => {}
        }
    }
}
