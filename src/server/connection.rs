//! One accepted socket: its protocol, told by its first bytes, and a close that loses no reply.

use std::{sync::Arc, time::Duration};

use bytes::BytesMut;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::{
    brpc,
    context::{Context, LAST_CALL},
    http, http2,
};
use crate::{spec::Speaks, wire::brpc::MAGIC};

/// How long a connection over the limit is kept, to be told so.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
const LONGEST_LINGER: Duration = Duration::from_secs(5);

pub async fn serve(mut stream: TcpStream, context: &Arc<Context>, speaks: Speaks, over_limit: bool) {
    // Replies are written whole, so waiting to fill a packet only delays them.
    _ = stream.set_nodelay(true);
    if over_limit {
        _ = timeout(REFUSAL_TIME, speak(&mut stream, context, speaks, over_limit)).await;
    } else {
        speak(&mut stream, context, speaks, over_limit).await;
    }
    _ = timeout(LONGEST_LINGER, linger(stream)).await;
}

async fn speak(stream: &mut TcpStream, context: &Arc<Context>, speaks: Speaks, over_limit: bool) {
    let Some(first_bytes) = first_bytes(stream, context).await else { return };
    if speaks != Speaks::METRICS && first_bytes.starts_with(MAGIC) {
        Box::pin(brpc::serve(stream, first_bytes, context, over_limit)).await;
    } else {
        Box::pin(http::serve(stream, first_bytes, context, speaks, over_limit)).await;
    }
}

/// Enough bytes to tell the protocols apart; `None` if the client leaves or stays silent.
async fn first_bytes(stream: &mut TcpStream, context: &Context) -> Option<BytesMut> {
    let mut bytes = BytesMut::with_capacity(512);
    while bytes.len() < MAGIC.len().max(http2::START.len()) {
        let patience = if bytes.is_empty() {
            context.spec.idle_timeout.unwrap_or(Duration::MAX)
        } else {
            context.spec.read_timeout
        };
        tokio::select! {
            biased;
            read = timeout(patience, stream.read_buf(&mut bytes)) => { read.ok()?.ok().filter(|&count| count > 0)?; }
            () = context.last_call() => return None,
        }
    }
    Some(bytes)
}

/// Closing with unread bytes resets the connection, and the client may then lose the reply that refused them.
async fn linger(mut stream: TcpStream) {
    _ = stream.shutdown().await;
    let mut discarded = Vec::with_capacity(16 << 10);
    while let Ok(Ok(1..)) = timeout(LAST_CALL, stream.read_buf(&mut discarded)).await {
        discarded.clear();
    }
}
