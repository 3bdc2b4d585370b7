//! One accepted socket: its handshake, its protocol, told by its first bytes, and a close that loses no reply.

use std::{io::ErrorKind, sync::Arc, time::Duration};

use bytes::BytesMut;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use super::{
    brpc,
    context::{Context, LAST_CALL},
    guard::{Door, Lack, Peer},
    http, http2,
};
use crate::{
    base::{error::error, spec::Speaks},
    codec::brpc::MAGIC,
    os::access::{Stream, tls},
};

/// How long a connection over the limit is kept, to be told so.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
const LONGEST_LINGER: Duration = Duration::from_secs(5);

pub async fn serve(socket: TcpStream, context: &Arc<Context>, door: &Door, over_limit: bool) {
    // Replies are written whole, so waiting to fill a packet only delays them.
    _ = socket.set_nodelay(true);
    let (mut stream, lacks) = match door.tls {
        None => (Stream::Plain(socket), None),
        Some(_) => {
            let patience = if over_limit { REFUSAL_TIME } else { context.spec.read_timeout };
            let Ok(Some(greeted)) = timeout(patience, Box::pin(greet(socket, context, door))).await else { return };
            greeted
        }
    };
    let peer = Peer { speaks: door.speaks, over_limit, lacks };
    if over_limit || lacks == Some(Lack::Tls) {
        _ = timeout(REFUSAL_TIME, speak(&mut stream, context, peer)).await;
    } else {
        speak(&mut stream, context, peer).await;
    }
    linger(stream).await;
}

/// A client that starts without TLS is kept, to be told so in its own protocol.
async fn greet(socket: TcpStream, context: &Context, door: &Door) -> Option<(Stream, Option<Lack>)> {
    let mut first = [0];
    tokio::select! {
        biased;
        peeked = socket.peek(&mut first) => peeked.ok().filter(|&count| count > 0)?,
        () = context.last_call() => return None,
    };
    if first != [tls::FIRST_BYTE] {
        return Some((Stream::Plain(socket), Some(Lack::Tls)));
    }
    let acceptor = TlsAcceptor::from(door.tls.as_ref()?.get().clone());
    let too_late = async {
        context.last_call().await;
        tokio::time::sleep(REFUSAL_TIME).await;
    };
    let shaken = tokio::select! {
        shaken = acceptor.accept(socket).into_fallible() => shaken,
        () = too_late => return None,
    };
    match shaken {
        Ok(stream) => {
            let is_stranger = door.wants_certificate && stream.get_ref().1.peer_certificates().is_none();
            Some((Stream::Tls(Box::new(stream.into())), is_stranger.then_some(Lack::Certificate)))
        }
        Err((cause, socket)) => {
            // A load balancer's check may leave half way.
            if cause.kind() == ErrorKind::InvalidData {
                let from = socket.peer_addr().map_or("a client".into(), |address| address.ip().to_string());
                context.refused(error!(Unauthenticated, "no TLS with {from}: {}", tls::explain(&cause)), 0);
            }
            linger(Stream::Plain(socket)).await;
            None
        }
    }
}

async fn speak(stream: &mut Stream, context: &Arc<Context>, peer: Peer) {
    let Some(first_bytes) = first_bytes(stream, context).await else { return };
    if first_bytes[0] == tls::FIRST_BYTE {
        context
            .refused(error!(Unsecured, "a client began TLS, which this port lacks; add --tls_cert, or use http://"), 0);
    }
    if peer.speaks != Speaks::METRICS && first_bytes.starts_with(MAGIC) {
        Box::pin(brpc::serve(stream, first_bytes, context, peer)).await;
    } else {
        Box::pin(http::serve(stream, first_bytes, context, peer)).await;
    }
}

/// Enough bytes to tell the protocols apart; `None` if the client leaves or stays silent.
async fn first_bytes(stream: &mut Stream, context: &Context) -> Option<BytesMut> {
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
async fn linger(mut stream: Stream) {
    let wait_for_the_end = async {
        _ = stream.shutdown().await;
        let mut discarded = Vec::with_capacity(16 << 10);
        while let Ok(Ok(1..)) = timeout(LAST_CALL, stream.socket().read_buf(&mut discarded)).await {
            discarded.clear();
        }
    };
    _ = timeout(LONGEST_LINGER, wait_for_the_end).await;
}
