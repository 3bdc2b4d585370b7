//! Bytes on their way out: small ones packed together, large ones by reference, all for one vectored write.

use std::{collections::VecDeque, io::IoSlice, sync::Arc};

use bytes::{Buf, Bytes, BytesMut};

/// Below this, a copy is cheaper than another segment.
const COPIED: usize = 4096;

#[derive(Debug, Default)]
pub struct Chunks {
    sealed: VecDeque<Bytes>,
    sealed_length: usize,
    tail: BytesMut,
    /// Dropped with these chunks, so that its other holder can tell whether they are still waiting to leave.
    pub witness: Option<Arc<()>>,
}

impl Chunks {
    /// Where small bytes are written.
    pub fn tail(&mut self) -> &mut BytesMut {
        &mut self.tail
    }

    pub fn push(&mut self, bytes: Bytes) {
        if bytes.len() < COPIED { self.tail.extend_from_slice(&bytes) } else { self.seal(bytes) }
    }

    fn seal(&mut self, bytes: Bytes) {
        self.sealed_length += self.tail.len() + bytes.len();
        if !self.tail.is_empty() {
            self.sealed.push_back(self.tail.split().freeze());
        }
        self.sealed.push_back(bytes);
    }

    pub fn append(&mut self, other: Self) {
        other.sealed.into_iter().for_each(|bytes| self.seal(bytes));
        self.push(other.tail.freeze());
    }

    /// Keeps `owner` alive until the last byte so far has been written, through any `append`.
    pub fn hold(&mut self, owner: impl Send + 'static) {
        struct Holding<T>(Bytes, T);

        impl<T> AsRef<[u8]> for Holding<T> {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        if !self.tail.is_empty() {
            let tail = self.tail.split().freeze();
            self.seal(tail);
        }
        if let Some(last) = self.sealed.pop_back() {
            self.sealed.push_back(Bytes::from_owner(Holding(last, owner)));
        }
    }

    fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.sealed.iter().map(|bytes| &bytes[..]).chain([&self.tail[..]]).filter(|slice| !slice.is_empty())
    }
}

impl From<Vec<u8>> for Chunks {
    fn from(bytes: Vec<u8>) -> Self {
        Self { tail: Bytes::from(bytes).into(), ..Self::default() }
    }
}

impl Buf for Chunks {
    fn remaining(&self) -> usize {
        self.sealed_length + self.tail.len()
    }

    fn chunk(&self) -> &[u8] {
        self.sealed.front().map_or(&self.tail, |bytes| bytes)
    }

    fn chunks_vectored<'a>(&'a self, out: &mut [IoSlice<'a>]) -> usize {
        out.iter_mut().zip(self.slices()).map(|(place, slice)| *place = IoSlice::new(slice)).count()
    }

    fn advance(&mut self, mut count: usize) {
        while let Some(front) = self.sealed.front_mut().filter(|_| count > 0) {
            let step = count.min(front.len());
            front.advance(step);
            (count, self.sealed_length) = (count - step, self.sealed_length - step);
            if front.is_empty() {
                self.sealed.pop_front();
            }
        }
        self.tail.advance(count);
    }
}
