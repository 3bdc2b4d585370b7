"""An op's way to its model, which runs in the server or on another one."""

from __future__ import annotations

import threading
from typing import Any, Sequence

import numpy as np

from ._channel import Channel, Packed, Record, unpack
from ._errors import CustomException, Refusal


def _raised(outcome: Record | CustomException) -> Record:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class Client:
    def __init__(self, channel: Channel, feed_names: list[str], fetch_names: list[str]) -> None:
        # As the model's prototxt has them.
        self.feed_names_, self.fetch_names_ = feed_names, fetch_names
        # The position in its batch of the request that the op is working on.
        self.position: int | None = None
        self._channel, self._turn = channel, threading.Lock()

    def predict(
        self, feed: Record | list[Record], fetch: Sequence[str] | None = None, batch: bool = False, log_id: int = 0
    ) -> Record:
        """Without `batch`, each array gets a batch dimension. `fetch` is by default the op's `fetch_list`."""
        if self.position is None:
            raise RuntimeError("the model can be called only for a request, and so not in init_op")
        if isinstance(feed, list):
            (feed,) = feed
        if not batch:
            whole = {name for key in feed if key.endswith(".lod") for name in (key, key[: -len(".lod")])}
            feed = {name: value if name in whole else np.asarray(value)[None] for name, value in feed.items()}
        names = [fetch] if isinstance(fetch, str) else list(fetch or ())
        (outcome,) = self.predict_all([[self.position, names]], [self.pack(feed)])
        return _raised(outcome)

    def predict_one(self, feed: Any) -> Record:
        """For the only request of a batch."""
        packed = self.pack(feed)
        with self._turn:
            self._channel.send('{"call":[[0,[]]]}', [packed])
            (failure,), (entries,), body = self._channel.receive()
        if failure:
            raise Refusal(*failure)
        return unpack(entries, body)

    def predict_each(self, feeds: list[Any]) -> list[Record]:
        outcomes = self.predict_all([[self.position, ()]] * len(feeds), list(map(self.pack, feeds))) if feeds else []
        return list(map(_raised, outcomes))

    def pack(self, feed: Any) -> Packed:
        if not isinstance(feed, dict):
            raise TypeError(f"a feed must be a dict, or a list of dicts, not {type(feed).__name__}")
        return Packed(feed, keeps_objects=False)

    def predict_all(self, calls: list[list[Any]], feeds: list[Packed]) -> list[Record | CustomException]:
        """Each call is a request's position and the names to fetch. They reach the model's queue together."""
        with self._turn:
            self._channel.send({"call": calls}, feeds)
            failures, records, body = self._channel.receive()
        return [Refusal(*failure) if failure else unpack(entries, body) for failure, entries in zip(failures, records)]
