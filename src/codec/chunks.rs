//! Collects outgoing bytes for one vectored write. Small pieces are copied together, and large ones are referenced.

use std::{collections::VecDeque, io::IoSlice, sync::Arc};

use bytes::{Buf, Bytes};

use crate::base::tensor::Buffer;

/// A piece of fewer bytes is cheaper to copy than to send as a segment of its own.
const COPIED: usize = 4096;
/// The tail keeps at most this capacity once its bytes have been sent.
const KEPT: usize = 32 << 10;

#[derive(Debug, Default)]
pub struct Chunks {
    sealed: VecDeque<Bytes>,
    sealed_length: usize,
    tail: Vec<u8>,
    /// This many bytes of the tail have been sent.
    gone: usize,
    /// The connection counts the clones of this `Arc` to tell whether any reply is still unsent.
    pub unsent_marker: Option<Arc<()>>,
}

impl Chunks {
    /// Returns the buffer at the end, to which small pieces are written.
    pub fn tail(&mut self) -> &mut Vec<u8> {
        &mut self.tail
    }

    pub fn push(&mut self, bytes: Bytes) {
        if bytes.len() < COPIED { self.tail.extend_from_slice(&bytes) } else { self.seal(bytes) }
    }

    fn seal(&mut self, bytes: Bytes) {
        self.seal_tail();
        self.sealed_length += bytes.len();
        self.sealed.push_back(bytes);
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            let rest = Bytes::from(std::mem::take(&mut self.tail)).slice(std::mem::take(&mut self.gone)..);
            self.sealed_length += rest.len();
            self.sealed.push_back(rest);
        }
    }

    /// Puts `bytes` in front. It must be called before anything has been sent.
    pub fn prepend(&mut self, bytes: &[u8]) {
        if self.sealed.is_empty() && self.tail.len() < COPIED {
            self.tail.extend_from_slice(bytes);
            self.tail.rotate_right(bytes.len());
        } else {
            self.sealed_length += bytes.len();
            self.sealed.push_front(Bytes::copy_from_slice(bytes));
        }
    }

    pub fn append(&mut self, mut other: Self) {
        if other.tail.len() >= COPIED {
            other.seal_tail();
        }
        other.sealed.into_iter().for_each(|bytes| self.seal(bytes));
        self.tail.extend_from_slice(&other.tail[other.gone..]);
    }

    /// Keeps `owner` alive until the last byte so far has been sent, even if these chunks are appended to others.
    pub fn hold(&mut self, owner: impl Send + 'static) {
        struct Holding<T>(Bytes, T);

        impl<T> AsRef<[u8]> for Holding<T> {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        self.seal_tail();
        if let Some(last) = self.sealed.pop_back() {
            self.sealed.push_back(Bytes::from_owner(Holding(last, owner)));
        }
    }

    fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.sealed.iter().map(|bytes| &bytes[..]).chain([&self.tail[self.gone..]]).filter(|slice| !slice.is_empty())
    }
}

impl From<Vec<u8>> for Chunks {
    fn from(bytes: Vec<u8>) -> Self {
        Self { tail: bytes, ..Self::default() }
    }
}

impl From<Buffer> for Chunks {
    fn from(mut buffer: Buffer) -> Self {
        if buffer.capacity() < KEPT {
            return std::mem::take(&mut *buffer).into();
        }
        let mut chunks = Self::default();
        chunks.push(buffer.freeze());
        chunks
    }
}

impl Buf for Chunks {
    fn remaining(&self) -> usize {
        self.sealed_length + self.tail.len() - self.gone
    }

    fn chunk(&self) -> &[u8] {
        self.sealed.front().map_or(&self.tail[self.gone..], |bytes| bytes)
    }

    fn chunks_vectored<'a>(&'a self, out: &mut [IoSlice<'a>]) -> usize {
        out.iter_mut().zip(self.slices()).map(|(place, slice)| *place = IoSlice::new(slice)).count()
    }

    fn advance(&mut self, mut count: usize) {
        while let Some(front) = self.sealed.front_mut().filter(|_| count > 0) {
            let step = count.min(front.len());
            front.advance(step);
            count -= step;
            self.sealed_length -= step;
            if front.is_empty() {
                self.sealed.pop_front();
            }
        }
        self.gone += count;
        if self.gone == self.tail.len() {
            self.tail.clear();
            self.tail.shrink_to(KEPT);
            self.gone = 0;
        } else if self.gone > KEPT {
            self.seal_tail();
        }
    }
}
