//! `generate` and `generate_stream`: a request as one JSON object, and its replies as one, or as server-sent events.

use std::{future::ready, mem::take, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header::CACHE_CONTROL};
use serde_json::json;
use tokio::sync::{mpsc, oneshot};

use super::infer;
use crate::{
    base::{
        error::{Error, Result, error},
        request::{Part, Request, Response},
        tensor::{Buffer, Name},
    },
    codec::{
        body_id::Place,
        budget::Charge,
        chunks::Chunks,
        compression::Compression,
        kserve::{Infer, generate},
        print_cost, status,
    },
    graph::Service,
    runtime::{Routes, Runtime},
    server::{
        body::{ReplyBody, Streamed},
        driver::{self, Call, Encoded, Encoder, Message, Protocol, Size},
        exchange::{Exchange, JSON, reply},
        head::Reply,
        observe::Observation,
        state::ServerState,
    },
};

const EVENTS: HeaderValue = HeaderValue::from_static("text/event-stream; charset=utf-8");

#[derive(Default)]
struct Generate {
    infer: Infer,
    is_streamed: bool,
}

impl Generate {
    fn new([name, version]: [&str; 2], is_streamed: bool) -> Self {
        Self { infer: Infer { model: name.into(), version: version.into(), ..Infer::default() }, is_streamed }
    }
}

impl Protocol for Generate {
    type ReplyInfo = ();

    fn resolves_first(&self) -> bool {
        true
    }

    fn kserve_id(&self) -> &str {
        &self.infer.id
    }

    fn resolve(&self, runtime: &Runtime, routes: &Routes) -> Result<Arc<Service>> {
        super::find(runtime, routes, &self.infer.model, &self.infer.version).cloned()
    }

    fn size(&self, length: usize) -> Size {
        Size::new(length, true)
    }

    fn decode(&mut self, body: Bytes, service: Option<&Service>, charge: &mut Charge) -> Result<Request> {
        let read = generate::read(&body, &service.expect("it resolves first").signature, charge);
        let mut read = read.inspect_err(|error| self.infer.find_id(&body, Place::JsonKey("id"), error, charge))?;
        self.infer.id = take(&mut read.id);
        Ok(read.request)
    }

    fn explain(&self, error: Error, call: &Call) -> Error {
        infer::explain(error, &self.infer.model, call)
    }

    fn encoder(&mut self, response: Response, call: &Call) -> Result<(Size, impl Encoder<()> + use<>)> {
        let size = Size::new(response.memory(), true).printing(response.tensors().map(print_cost::in_json));
        let reply = infer::reply(response, &call.service, &[], &self.infer);
        let [start, end]: [&[u8]; 2] = if self.is_streamed { [b"data: ", b"\n\n"] } else { [b"", b""] };
        Ok((size, move || {
            let mut out = Buffer::with_capacity(256);
            out.extend_from_slice(start);
            generate::write(&reply, &mut out)?;
            out.extend_from_slice(end);
            Ok((out.into(), ()))
        }))
    }
}

pub async fn once(exchange: &mut Exchange<'_>, names: [&str; 2]) -> Result<Reply> {
    let mut protocol = Generate::new(names, false);
    let message = exchange.read().await;
    let observation = &mut exchange.observation;
    let mut call = driver::open(exchange.server, &mut protocol, message, observation).await?;
    if !call.service.is_decoupled {
        let Encoded { body, compression, .. } = driver::answer(call, &mut protocol, None, observation).await?;
        return Ok(reply(JSON, body, compression));
    }
    let mut outcomes = Vec::new();
    let keep = |_: &Generate, part: Part<_>| {
        outcomes.push(part.outcome);
        ready(matches!(outcomes[..], [Ok(_)]))
    };
    driver::answer_in_parts(&mut call, &mut protocol, None, observation, keep).await?;
    match <[_; 1]>::try_from(outcomes.into_iter().collect::<Result<Vec<_>>>()?) {
        Ok([Encoded { body, compression, .. }]) => Ok(reply(JSON, body, compression)),
        Err(all) => {
            let count = if all.is_empty() { "none" } else { "several" };
            let error = error!(
                InvalidInput,
                "generate expects model to produce exactly 1 response, but it gave {count}; use generate_stream"
            );
            // The runtime has counted the request already.
            exchange.server.runtime.log_failure(&error, observation.subject());
            observation.note_failure(&error);
            Err(error)
        }
    }
}

/// Replies once the first answer has come, since that decides the status. A task sends the rest.
pub async fn stream(server: &Arc<ServerState>, exchange: &mut Exchange<'_>, names: [&str; 2]) -> Result<Reply> {
    let protocol = Generate::new(names, true);
    let message = exchange.read().await.map(|message| Message { accepted: Compression::None, ..message });
    let (begin, begun) = oneshot::channel();
    let (out, events) = mpsc::channel(16);
    let server = server.clone();
    let mut observation = exchange.observation.hand_over();
    tokio::spawn(async move {
        // When the client has gone, dropping its call cancels it.
        tokio::select! {
            biased;
            () = out.closed() => {}
            () = send_events(&server, protocol, message, &mut observation, begin, &out) => {}
        }
    });
    if let Ok((id, start)) = begun.await {
        exchange.observation.set_id(id);
        start?;
    }
    let mut response = reply(EVENTS, Chunks::default(), Compression::None);
    response.set(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    response.body = ReplyBody { stream: Some(events), ..ReplyBody::default() };
    Ok(response)
}

/// Sends each answer as an event. `begin` gets the request's id, and the first answer if that is an error.
async fn send_events(
    server: &ServerState,
    mut protocol: Generate,
    message: Result<Message>,
    observation: &mut Observation,
    begin: oneshot::Sender<(Name, Result<()>)>,
    out: &mpsc::Sender<Streamed>,
) {
    let call = driver::open(server, &mut protocol, message, observation).await;
    let id = observation.id().clone();
    let begin = move |start| _ = begin.send((id, start));
    let mut call = match call {
        Ok(call) => call,
        Err(error) => return begin(Err(error)),
    };
    let account = call.charge.account().clone();
    let mut begin = Some(begin);
    let mut send = |outcome: Result<Encoded<()>>| {
        let event = match (outcome, begin.take()) {
            (Ok(encoded), begin) => {
                begin.into_iter().for_each(|begin| begin(Ok(())));
                Some(encoded.body)
            }
            (Err(error), None) => {
                Some(format!("data: {}\n\n", json!({"error": status::text(&error)})).into_bytes().into())
            }
            (Err(error), Some(begin)) => {
                begin(Err(error));
                None
            }
        };
        let account = &account;
        async move {
            let Some(mut event) = event else { return false };
            event.await_reading(account);
            out.send(Streamed::Message(event)).await.is_ok()
        }
    };
    let outcome =
        driver::answer_in_parts(&mut call, &mut protocol, None, observation, |_, part| send(part.outcome)).await;
    if let Err(error) = outcome {
        drop(call);
        send(Err(error)).await;
    }
    begin.into_iter().for_each(|begin| begin(Ok(())));
    _ = out.send(Streamed::End(HeaderMap::new())).await;
}
