//! Bytes on their way out: small ones packed together, large ones by reference, all for one vectored write.

use std::{collections::VecDeque, io::IoSlice, sync::Arc};

use bytes::{Buf, Bytes};

use crate::base::tensor::Buffer;

/// Below this, a copy is cheaper than another segment.
const COPIED: usize = 4096;
/// The most of a tail that is kept once it has left.
const KEPT: usize = 32 << 10;

#[derive(Debug, Default)]
pub struct Chunks {
    sealed: VecDeque<Bytes>,
    sealed_length: usize,
    tail: Vec<u8>,
    /// How much of the tail has left.
    gone: usize,
    /// Dropped with these chunks, so that its other holder can tell whether they are still waiting to leave.
    pub witness: Option<Arc<()>>,
}

impl Chunks {
    /// Where small bytes are written.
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

    /// Before any has left.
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

    /// Keeps `owner` alive until the last byte so far has been written, through any `append`.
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
            count = count - step;
            self.sealed_length = self.sealed_length - step;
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
