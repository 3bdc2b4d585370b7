//! A host's memory as tensor data, and the knowledge of when nothing reads it any more.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use tokio::sync::oneshot;

use crate::base::request::Response;

/// What one request has borrowed.
#[derive(Default)]
pub struct Loans {
    addresses: Vec<Range<usize>>,
    /// Every loan shares the sender, so the channel closes with the last.
    channel: Option<(Arc<oneshot::Sender<()>>, oneshot::Receiver<()>)>,
}

struct Loan {
    bytes: &'static [u8],
    _outstanding: Arc<oneshot::Sender<()>>,
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        self.bytes
    }
}

impl Loans {
    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty()
    }

    /// `bytes` need only last until [`settle`](Self::settle) has finished, or all that this returned is dropped.
    pub fn borrow(&mut self, bytes: &'static [u8]) -> Bytes {
        let (sender, _) = self.channel.get_or_insert_with(|| {
            let (sender, receiver) = oneshot::channel();
            (Arc::new(sender), receiver)
        });
        self.addresses.push(bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len());
        Bytes::from_owner(Loan { bytes, _outstanding: sender.clone() })
    }

    /// Waits until every loan is back. An output that is an input passed through gets memory of its own first.
    pub async fn settle(self, response: Option<&mut Response>) {
        let Some((sender, all_back)) = self.channel else { return };
        for fetched in
            response.into_iter().flat_map(|response| &mut response.outputs).flat_map(|node| &mut node.tensors)
        {
            let bytes = fetched.tensor.bytes();
            // An empty view has no address to go by, and may still hold a loan.
            if bytes.is_empty() || self.addresses.iter().any(|lent| lent.contains(&bytes.as_ptr().addr())) {
                fetched.tensor = fetched.tensor.detached();
            }
        }
        drop(sender);
        _ = all_back.await;
    }
}
