"""brpc load for models so slow that Python keeps up, and whose answers are checked within a tolerance."""

import itertools
import selectors
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from support.clients import frame
from support.messages import RpcMeta

DRAIN_SECONDS = 30


@dataclass
class Call:
    service: str
    payload: bytes
    # Raises if a reply's payload is wrong.
    check: Callable[[bytes], None]
    timeout_ms: int | None = None


@dataclass
class Outcome:
    # Seconds from when a call was due to its answer, for those answered within the run.
    latencies: list[float] = field(default_factory=list)
    # When each of those answers came.
    times: list[float] = field(default_factory=list)
    # All of them, those after the run too.
    answers: int = 0
    refusals: Counter[int] = field(default_factory=Counter)

    def rate(self) -> float:
        """Answers a second, from one batch's end to another's, so that a batch cut off by the clock is left out."""
        ends = [i for i in range(len(self.times) - 1) if self.times[i + 1] - self.times[i] > 1e-3]
        return (ends[-1] - ends[0]) / (self.times[ends[-1]] - self.times[ends[0]])

    def p99(self) -> float:
        return sorted(self.latencies)[int(len(self.latencies) * 0.99)]


class Connection:
    # Nine bytes as a varint, as is every id after it, so that an id can be patched into a ready frame.
    FIRST_ID = 1 << 56

    def __init__(self, port: int, call: Call, outcome: Outcome) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.outcome, self.buffer, self.sent = outcome, bytearray(), 0
        self.due: dict[int, float] = {}
        self.choose(call)

    def choose(self, call: Call) -> None:
        """While none is in flight."""
        self.call = call
        whole: bytes = frame(call.payload, self.FIRST_ID, service=call.service, timeout_ms=call.timeout_ms)
        self.head = whole[: -len(call.payload) - 9]

    def send(self, due: list[float]) -> None:
        frames = []
        for when in due:
            self.sent += 1
            self.due[self.FIRST_ID + self.sent] = when
            varint = bytes(0x80 | self.sent >> shift & 0x7F for shift in range(0, 56, 7)) + b"\1"
            frames.append(self.head + varint + self.call.payload)
        self.socket.sendall(b"".join(frames))

    def receive(self, until: float) -> int:
        """Returns how many replies were completed."""
        data, count = self.socket.recv(1 << 20), 0
        if not data:
            raise ConnectionResetError("the server closed the connection")
        self.buffer += data
        now = time.perf_counter()
        while len(self.buffer) >= 12:
            size, meta_size = struct.unpack_from(">II", self.buffer, 4)
            if len(self.buffer) < 12 + size:
                break
            meta = RpcMeta.FromString(bytes(self.buffer[12 : 12 + meta_size]))
            due = self.due.pop(meta.correlation_id)
            if meta.response.error_code:
                self.outcome.refusals[meta.response.error_code] += 1
            else:
                self.call.check(bytes(self.buffer[12 + meta_size : 12 + size]))
                self.outcome.answers += 1
                if now <= until:
                    self.outcome.latencies.append(now - due)
                    self.outcome.times.append(now)
            del self.buffer[: 12 + size]
            count += 1
        return count


def _drive(connections: list[Connection], until: float, step: Callable[[Connection | None, int], float]) -> None:
    """`step` hears of replies, or of none, and returns how long it can wait."""
    with selectors.SelectSelector() as selector:
        for connection in connections:
            selector.register(connection.socket, selectors.EVENT_READ, connection)
        while (now := time.perf_counter()) < until or any(each.due for each in connections):
            if now > until + DRAIN_SECONDS:
                raise TimeoutError("some calls were never answered")
            for key, _ in selector.select(step(None, 0) if now < until else 0.1):
                count = key.data.receive(until)
                if time.perf_counter() < until:
                    step(key.data, count)
    for connection in connections:
        connection.socket.close()


def closed_loop(port: int, calls: list[Call], clients: int, seconds: float) -> Outcome:
    """Each client has a connection, and makes the next of the calls as soon as it is answered."""
    outcome, turns = Outcome(), itertools.cycle(calls)
    connections = [Connection(port, calls[0], outcome) for _ in range(clients)]

    def step(connection: Connection | None, replies: int) -> float:
        if connection and replies:
            connection.choose(next(turns))
            connection.send([time.perf_counter()])
        return 0.1

    for connection in connections:
        step(connection, 1)
    _drive(connections, time.perf_counter() + seconds, step)
    return outcome


def open_loop(port: int, streams: list[tuple[Call, float]], seconds: float) -> list[Outcome]:
    """Sends each call at its rate, whatever the replies do."""
    connections = [Connection(port, call, Outcome()) for call, _ in streams]
    start = time.perf_counter()

    def step(_connection: Connection | None, _replies: int) -> float:
        waits = []
        for connection, (_, rate) in zip(connections, streams, strict=True):
            due = int((time.perf_counter() - start) * rate)
            if due > connection.sent:
                connection.send([start + number / rate for number in range(connection.sent + 1, due + 1)])
            waits.append(start + (connection.sent + 1) / rate - time.perf_counter())
        return max(0, min(waits))

    _drive(connections, start + seconds, step)
    return [connection.outcome for connection in connections]
