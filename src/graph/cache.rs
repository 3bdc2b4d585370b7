//! Caches responses by their whole request, within a byte limit, and evicts the least recently used first.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use lru::LruCache;
use parking_lot::Mutex;

use crate::base::{
    details::{Parameters, ReplyDetails, memory_of},
    request::{Feed, Fetched, Form, NodeOutput, Request, Response, Types},
    tensor::{Data, Lod, Name, Tensor},
};

pub struct Cache {
    pub capacity: usize,
    hasher: RandomState,
    held: Mutex<Held>,
}

struct Held {
    /// The entries by hash. Each holds its whole request, which a hit must equal, so a collision only costs a miss.
    entries: LruCache<u64, Arc<Entry>>,
    bytes: usize,
}

struct Entry {
    service: usize,
    feeds: Vec<Feed>,
    fetches: Vec<Name>,
    form: Form,
    outputs: Vec<NodeOutput>,
    parameters: Option<Parameters>,
    types: Option<Box<Types>>,
    details: Option<Box<ReplyDetails>>,
    bytes: usize,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            hasher: RandomState::new(),
            held: Mutex::new(Held { entries: LruCache::unbounded(), bytes: 0 }),
        }
    }

    /// Returns the request's hash, or `None` if the request cannot be cached.
    pub fn key(&self, service: usize, request: &Request) -> Option<u64> {
        // A script's own request and response ops see more of a message than its feeds.
        let is_plain = !request.debug && !matches!(request.form, Form::Message(_));
        let is_plain = is_plain && request.context.details.as_ref().is_none_or(|details| details.sequence.id.is_none());
        let cacheable = self.capacity > 0 && is_plain && request_bytes(request) < self.capacity;
        cacheable.then(|| self.hasher.hash_one((service, &request.feeds, &request.fetches, parameters(request))))
    }

    pub fn get(&self, key: u64, service: usize, request: &Request) -> Option<Response> {
        let entry = self.held.lock().entries.get(&key)?.clone();
        let same = entry.service == service && entry.feeds == request.feeds && entry.fetches[..] == request.fetches[..];
        let hit = || Response {
            outputs: entry.outputs.clone(),
            spans: Vec::new(),
            is_from_cache: true,
            types: entry.types.clone(),
            details: entry.details.clone(),
        };
        (same && entry.form == request.form && entry.parameters.as_ref() == parameters(request)).then(hit)
    }

    pub fn put(&self, key: u64, service: usize, request: &Request, response: &Response) {
        let tensors = response.outputs.iter().flat_map(|output| &output.tensors);
        let fixed = size_of::<Fetched>() + Tensor::OVERHEAD;
        let answer_bytes: usize = tensors.map(|each| fixed + memory(each.tensor.data(), each.tensor.lod())).sum();
        let of_details = response.details.as_ref().map_or(0, |details| memory_of(&details.parameters));
        let bytes = size_of::<Entry>() + request_bytes(request) + answer_bytes + of_details;
        if bytes > self.capacity {
            return;
        }
        // The tensors are copied, because the originals are views of network buffers and of whole batches.
        let detach = |output: &NodeOutput| NodeOutput {
            node: output.node.clone(),
            tensors: output
                .tensors
                .iter()
                .map(|each| Fetched { tensor: each.tensor.detached(), ..each.clone() })
                .collect(),
        };
        let entry = Arc::new(Entry {
            service,
            feeds: request.feeds.iter().map(|feed| Feed { data: feed.data.detached(), ..feed.clone() }).collect(),
            fetches: request.fetches.to_vec(),
            form: request.form.clone(),
            outputs: response.outputs.iter().map(detach).collect(),
            parameters: parameters(request).cloned(),
            types: response.types.clone(),
            details: response.details.clone(),
            bytes,
        });
        let Held { entries, bytes: total } = &mut *self.held.lock();
        *total = *total + bytes - entries.put(key, entry).map_or(0, |old| old.bytes);
        while *total > self.capacity {
            *total -= entries.pop_lru().map_or(*total, |(_, old)| old.bytes);
        }
    }

    pub fn bytes(&self) -> usize {
        self.held.lock().bytes
    }

    /// Empties the cache. The entries are freed on the caller's thread, outside the lock, so that no request waits.
    pub fn clear(&self) {
        let _freed_after_unlock =
            std::mem::replace(&mut *self.held.lock(), Held { entries: LruCache::unbounded(), bytes: 0 });
    }
}

fn parameters(request: &Request) -> Option<&Parameters> {
    request.context.details.as_ref().map(|details| &details.parameters).filter(|all| !all.is_empty())
}

fn memory(data: &Data, lod: &Lod) -> usize {
    data.memory() + lod.levels().iter().map(|level| size_of_val(&level[..])).sum::<usize>()
}

fn request_bytes(request: &Request) -> usize {
    let feeds = request
        .feeds
        .iter()
        .map(|feed| size_of::<Feed>() + feed.name.len() + feed.alias.len() + memory(&feed.data, &feed.lod));
    feeds.sum::<usize>() + size_of_val(&request.fetches[..]) + parameters(request).map_or(0, memory_of)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_collision_is_a_miss() {
        let request = |fetch: &str| Request { fetches: [fetch.into()][..].into(), ..Request::default() };
        let cache = Cache::new(10_000);
        cache.put(7, 0, &request("a"), &Response::default());
        assert!(cache.get(7, 0, &request("a")).is_some());
        assert!(cache.get(7, 0, &request("b")).is_none());
        assert!(cache.get(7, 1, &request("a")).is_none());
    }

    #[test]
    fn outputs_without_elements_count_for_what_they_take() {
        for (count, is_kept) in [(10, true), (100, false)] {
            let empty = Fetched { name: "y".into(), alias: "y".into(), tensor: Tensor::absent() };
            let outputs = vec![NodeOutput { node: "infer".into(), tensors: vec![empty; count] }];
            let cache = Cache::new(10_000);
            cache.put(7, 0, &Request::default(), &Response { outputs, ..Response::default() });
            assert_eq!(cache.get(7, 0, &Request::default()).is_some(), is_kept);
        }
    }
}
