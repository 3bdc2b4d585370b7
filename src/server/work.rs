//! Decoding and encoding, on the network threads while that is light and beside them when it is not.

use std::time::Instant;

use bytes::Buf;

use super::state::stopping;
use crate::{
    base::error::{Error, Result, catch_panic, error},
    codec::{budget::Charge, chunks::Chunks, compression::Compression},
};

const SMALLEST_COMPRESSED: usize = 512;
/// A larger reply counts against the budget until it has left, since a client may be slow to read it.
const LARGEST_UNCHARGED: usize = 64 << 10;

/// Whether making a reply of this many bytes takes over about a millisecond.
pub fn is_heavy_to_write(bytes: usize, is_text: bool, compression: Compression) -> bool {
    bytes > if is_text || compression != Compression::None { 64 << 10 } else { 1 << 20 }
}

/// Compressed bytes can grow a thousandfold.
pub fn is_heavy_to_read(bytes: usize, is_text: bool, compression: Compression) -> bool {
    if compression == Compression::None { is_heavy_to_write(bytes, is_text, compression) } else { bytes > 1024 }
}

/// A reply as it leaves, and how it was compressed. It takes over its request's `charge`.
pub fn seal(body: Chunks, accepted: Compression, charge: Charge) -> (Chunks, Compression) {
    let compression = if body.remaining() >= SMALLEST_COMPRESSED { accepted } else { Compression::None };
    let mut body = compression.deflate(body);
    if body.remaining() > LARGEST_UNCHARGED {
        body.hold(charge.for_reply(body.remaining()));
    }
    (body, compression)
}

/// Heavy work leaves the network threads, so that other requests and their deadlines do not wait for it.
pub async fn run<T: Send + 'static>(
    heavy: bool,
    deadline: Option<Instant>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if !heavy {
        return catch_panic(work);
    }
    let task = tokio::task::spawn_blocking(|| catch_panic(work));
    let _cancel = CancelOnDrop(task.abort_handle());
    let finished = match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline.into(), task).await.map_err(|_| late())?,
        None => task.await,
    };
    finished.unwrap_or_else(|_| Err(stopping()))
}

/// Keeps work that nobody waits for any more from starting.
struct CancelOnDrop(tokio::task::AbortHandle);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub fn late() -> Error {
    error!(
        DeadlineExceeded,
        "the deadline passed while the request was being read or its reply written; allow more time"
    )
}
