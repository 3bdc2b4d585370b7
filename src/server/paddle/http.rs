//! Paddle's `/SERVICE/METHOD` over HTTP and gRPC, and its form of a failure, which our own pages use too.

use http::HeaderName;

use super::Paddle;
use crate::{
    base::error::{Error, Result, bail, quote},
    codec::{compression::Compression, status},
    server::{
        driver::{self, Encoded},
        exchange::{Exchange, JSON, TEXT, grpc_failure, grpc_reply, page, reply, set_status},
        head::Reply,
    },
};

pub async fn route(exchange: &mut Exchange<'_>) -> Reply {
    let log_id = exchange.header("log-id").and_then(|text| text.parse().ok()).unwrap_or(0);
    exchange.observation.note_log_id(log_id);
    let mut paddle = Paddle::default();
    let mut message = match read_head(exchange, &mut paddle) {
        Ok(()) => exchange.read().await,
        Err(error) => Err(error),
    };
    // Paddle's clients read no other compression than gzip.
    if let Some(message) = message.as_mut().ok().filter(|message| message.accepted != Compression::Gzip) {
        message.accepted = Compression::None;
    }
    match driver::serve(exchange.server, &mut paddle, message, &mut exchange.observation).await {
        Err(error) => failure(&error, exchange.is_grpc),
        Ok(Encoded { body, compression, .. }) if exchange.is_grpc => grpc_reply(body, compression),
        Ok(Encoded { info: trace, .. }) if paddle.is_debug => page(TEXT, trace),
        Ok(Encoded { body, compression, .. }) if paddle.is_json => reply(JSON, body, compression),
        Ok(Encoded { body, compression, .. }) => {
            // Paddle's client compares the reply's type with the one that it sent.
            let kind = exchange.header("content-type");
            reply(kind.and_then(|kind| kind.parse().ok()).unwrap_or(JSON), body, compression)
        }
    }
}

fn read_head(exchange: &Exchange, paddle: &mut Paddle) -> Result<()> {
    exchange.server.check_connection(exchange.over_limit)?;
    let path = exchange.head.path;
    let Some((service, method)) = path.trim_matches('/').split_once('/') else {
        bail!(
            NoService,
            "there is no page {}; POST to /predict, /GeneralModelService/inference or /v2/models/NAME/infer, or GET /health, /ready or /status",
            quote(path)
        );
    };
    *paddle = Paddle::new(exchange.server, service, method, !exchange.is_grpc && is_json(exchange))?;
    Ok(())
}

/// As in brpc, any body that is not declared as protobuf is JSON, even one with curl's default form type.
fn is_json(exchange: &Exchange) -> bool {
    let Some(kind) = exchange.header("content-type").filter(|&kind| kind != "application/json") else {
        return true;
    };
    let kind = kind.split(';').next().unwrap_or("").trim_end();
    let protobuf = ["application/proto", "application/x-protobuf", "application/protobuf"];
    !protobuf.iter().any(|known| kind.eq_ignore_ascii_case(known))
}

pub fn failure_text(error: &Error) -> String {
    format!("[E{}]{}\n", status::of(error.kind).brpc, status::text(error))
}

pub fn failure(error: &Error, is_grpc: bool) -> Reply {
    if is_grpc {
        return grpc_failure(error, status::of(error.kind).grpc);
    }
    let mut response = page(TEXT, failure_text(error));
    set_status(&mut response, error.kind);
    response.set(HeaderName::from_static("x-bd-error-code"), status::of(error.kind).brpc.into());
    response
}
