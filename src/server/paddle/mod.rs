//! Paddle's `GeneralModelService`, as protobuf or JSON, over brpc, HTTP and gRPC.

pub mod brpc;
pub mod http;

use std::sync::Arc;

use bytes::Bytes;

use super::{
    driver::{Call, Encoder, Protocol, Size},
    state::ServerState,
};
use crate::{
    base::{
        error::{Result, bail, quote},
        request::{Request, Response, Span, epoch_micros},
        tensor::Name,
    },
    codec::{
        body_id::{self, Place},
        budget::Charge,
        paddle::{json_reader, json_writer, protobuf_reader, protobuf_writer},
    },
    graph::Service,
    runtime::{Routes, Runtime, unqualified},
};

#[derive(Default)]
struct Paddle {
    service: Name,
    /// Whether the method is `debug` rather than `inference`.
    is_debug: bool,
    is_json: bool,
    /// When the call came, in microseconds since 1970.
    start: i64,
    /// The number in a body that could not be decoded.
    log_id: u64,
}

impl Paddle {
    fn new(server: &ServerState, service: &str, method: &str, is_json: bool) -> Result<Self> {
        if !matches!(method, "inference" | "debug") {
            server.runtime.check_service(service)?;
            bail!(NoMethod, "there is no method {}; the methods are inference and debug", quote(method));
        }
        let service = unqualified(service).into();
        Ok(Self { service, is_debug: method == "debug", is_json, start: epoch_micros(), log_id: 0 })
    }
}

impl Protocol for Paddle {
    /// A debug call's reply comes with a line for each node.
    type ReplyInfo = String;

    fn resolves_first(&self) -> bool {
        true
    }

    fn names_service(&self) -> bool {
        !self.service.is_empty()
    }

    fn log_id(&self) -> u64 {
        self.log_id
    }

    fn resolve(&self, runtime: &Runtime, routes: &Routes) -> Result<Arc<Service>> {
        runtime.service(routes, &self.service).cloned()
    }

    fn size(&self, length: usize) -> Size {
        Size::new(length, self.is_json)
    }

    fn decode(&mut self, body: Bytes, _: Option<&Service>, charge: &mut Charge) -> Result<Request> {
        let read = if self.is_json { json_reader::read } else { protobuf_reader::read };
        let mut outcome = read(&body, charge);
        match &mut outcome {
            Ok(request) => request.debug = self.is_debug,
            Err(error) => {
                let place = if self.is_json { Place::JsonKey("log_id") } else { Place::ProtobufField(4) };
                self.log_id = body_id::find_log_id(&body, place, error, charge);
            }
        }
        outcome
    }

    fn encoder(&mut self, response: Response, _: &Call) -> Result<(Size, impl Encoder<String> + use<>)> {
        let &mut Self { is_debug, is_json, start, .. } = self;
        let write = if is_json { json_writer::write } else { protobuf_writer::write };
        Ok((Size::new(response.memory(), is_json).printing(response.tensors().map(json_writer::cost)), move || {
            let trace = if is_debug { trace(&response) } else { String::new() };
            Ok((write(&response, [start, epoch_micros()])?, trace))
        }))
    }
}

fn trace(response: &Response) -> String {
    let line = |span: &Span| format!("{}: {} us; {}\n", span.node, span.end - span.start, span.description);
    response.spans.iter().map(line).collect()
}
