"""Overload, deadlines and the stated limits: each refusal is prompt, and in its protocol's own terms."""

import gzip
import socket
import struct
import time

import numpy as np
import pytest

from support import models, triton
from support.clients import Brpc, Grpc, HttpJson, HttpProto, Refused, code, frame
from support.messages import Request, Tensor, arrays, request
from support.server import wait_for

ONE_AT_A_TIME = "--num_threads=1"
# A run that outlasts any test, so that whatever is answered was answered while the engine was busy.
FOREVER = request(x=[1e6])


@pytest.fixture
def occupy():
    """occupy(server, more) starts an endless run, and queues `more` requests behind it."""
    clients = []

    def occupy(server, more=0, message=FOREVER):
        clients.append(Brpc(server.port))
        clients[-1].send(message, timeout_ms=600_000)
        wait_for(lambda: server.model()["metrics"]["batch_size"]["count"] == 1)
        for _ in range(more):
            clients[-1].send(message)
        wait_for(lambda: server.model()["queued"] == more)
        return clients[-1]

    yield occupy
    for client in clients:
        client.close()


def test_a_full_queue_refuses_at_once(serve, connect, occupy):
    server = serve(models.spinner(), ONE_AT_A_TIME, engine="max_queue_size: 2")
    occupy(server, more=2)
    client = connect(server)
    refused = client.refusal(request(x=[0]))
    assert refused.code == code(client, "overloaded") and "`max_queue_size`" in refused.text
    assert not isinstance(client, HttpProto) or client.reply.headers["Retry-After"] == "1"
    assert server.model()["metrics"]["refusals"]["queue_full"] == 1


def test_max_concurrency(serve, connect, occupy):
    server = serve(models.spinner(), "--max_concurrency=1")
    busy, client = occupy(server), connect(server)
    refused = client.refusal(request(x=[0]))
    assert refused.code == code(client, "overloaded") and "--max_concurrency" in refused.text
    assert server.status()["services"][0]["requests"]["failures"]["REJECTED"] == 1
    busy.close()
    wait_for(lambda: server.status()["buffered_bytes"] == 0)
    assert client.infer(x=[0])["y"] == [0]


def test_buffered_bytes_are_bounded_and_given_back(serve, connect, occupy):
    server = serve(models.spinner(), "--max_body_size=1000000", "--max_buffered_bytes=1000000")
    busy = occupy(server, message=request(x=np.full(220_000, 1e6, np.float32)))
    client, message = connect(server), request(x=np.zeros(32_000, np.float32))
    refused = client.refusal(message)
    assert refused.code == code(client, "overloaded") and "--max_buffered_bytes" in refused.text
    busy.close()
    wait_for(lambda: server.status()["buffered_bytes"] == 0)
    assert len(arrays(client.call(message))["y"]) == 32_000


@pytest.mark.parametrize("by_default", [False, True])
def test_a_deadline_fires_while_every_thread_is_busy(serve, connect, occupy, by_default):
    server = serve(models.spinner(), ONE_AT_A_TIME, f"--request_timeout_ms={200 * by_default}")
    occupy(server)
    client, started = connect(server), time.monotonic()
    refused = client.refusal(request(x=[0]), timeout_ms=None if by_default else 200)
    assert refused.code == code(client, "deadline") and time.monotonic() - started >= 0.19
    wait_for(lambda: server.model()["queued"] == 0)


def test_expired_and_disconnected_requests_never_reach_the_engine(serve, occupy):
    server = serve(models.spinner(), ONE_AT_A_TIME)
    first = occupy(server, message=request(x=[1500]))
    with Brpc(server.port) as brpc, HttpProto(server.port) as http, Grpc(server.port) as grpc:
        assert brpc.refusal(FOREVER, timeout_ms=20).code == 1008
        brpc.send(FOREVER)
        http.connection.request(
            "POST", "/m/inference", FOREVER.SerializeToString(), {"Content-Type": http.content_type}
        )
        call = grpc.connection.unary_unary("/m/inference").future(FOREVER.SerializeToString())
        wait_for(lambda: server.model()["queued"] == 3)
        call.cancel()
    first.receive()
    assert first.infer(x=[0])["y"] == [0]
    metrics = server.model()["metrics"]
    assert (metrics["runs"], metrics["refusals"]) == (2, {"queue_full": 0, "deadline": 1, "cancelled": 3})


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_max_body_size_governs_every_protocol_sent_or_inflated(serve, connect, compression):
    client = connect(serve(models.identity(), "--max_body_size=20000"))
    refused = client.refusal(request(x=np.zeros((1000, 1000), np.float32)), compression=compression)
    assert refused.code == code(client, "too large") and "--max_body_size of 20000" in refused.text
    assert client.infer(x=np.zeros((1, 3000), np.float32))["y"].shape == (1, 3000)


def test_chunked_bodies_and_snappy_are_bounded_too(serve):
    server = serve(models.identity(), "--max_body_size=300000")
    with HttpJson(server.port) as http, pytest.raises(Refused, match=r"413.*at least"):
        http.post(iter([b" " * 10_000] * 100))
    with Brpc(server.port) as brpc:
        assert (
            "inflated to 4000" in brpc.refusal(request(x=np.zeros((1000, 1000), np.float32)), compression="snappy").text
        )


def test_counts_in_a_request_are_bounded(example, connect):
    client = connect(example)
    for message, words in [
        (Request(tensor=[Tensor(name="x")] * 1025), "more than 1024 tensors"),
        (Request(fetch_var_names=["y"] * 1025), "more than 1024 fetch names"),
        (request(Tensor(name="x", shape=[1] * 33)), "more than 32 dimensions"),
        (request(Tensor(name="x" * 1025)), "more than 1024 bytes in one name"),
        (request(Tensor(name="x", elem_type=20, data=[""] * (2**20 + 1))), "more than 1048576 strings"),
    ]:
        refused = client.refusal(message)
        assert refused.code == code(client, "too large") and words in refused.text


def test_json_nesting_is_bounded(example):
    with HttpJson(example.port) as client:
        assert "more than 32 levels of JSON nesting" in client.refusal(b'{"a":' + b"[" * 1_000_000).text


def raw(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), 30)
    connection.sendall(data)
    return connection


def declared(size):
    """The starts of requests that claim `size` bytes."""
    brpc = frame(b"abc")
    http = f"POST /m/inference HTTP/1.1\r\nContent-Length: {size}\r\n\r\nabc".encode()
    return [brpc[:4] + struct.pack(">I", size) + brpc[8:], http]


def test_a_declared_size_alone_allocates_nothing_large(serve):
    server = serve(models.identity())
    before = server.proc("VmData")
    connections = [raw(server, start) for start in declared(500 << 20) * 20]
    wait_for(lambda: server.status()["buffered_bytes"] >= 40 * (8 << 10))
    assert server.status()["buffered_bytes"] < 40 * (16 << 10)
    assert server.proc("VmData") - before < 64 << 10
    for connection in connections:
        connection.close()


def test_dribbling_clients_are_told_and_cut_off(serve):
    server = serve(models.identity(), "--read_timeout_s=1", "--idle_timeout_s=0")
    starts = [*declared(200), declared(100_000)[0], b"POST /m/inference HTTP/1.1\r\nX-Slow: "]
    waiting = [raw(server, start) for start in starts]
    for connection in waiting:
        connection.setblocking(False)

    def dribble():
        for connection in list(waiting):
            try:
                assert b"--read_timeout_s" in connection.recv(1000)
                waiting.remove(connection)
                connection.close()
            except BlockingIOError:
                connection.send(b"a")
        time.sleep(0.2)
        return not waiting

    wait_for(dribble, 15)


def test_idle_connections_close_but_busy_ones_do_not(serve, occupy):
    server = serve(models.spinner(), "--idle_timeout_s=1")
    busy = occupy(server)
    with Brpc(server.port) as brpc, HttpJson(server.port) as http, Grpc(server.port) as grpc, raw(server, b""):
        for client in brpc, http, grpc:
            client.infer(x=[0])
        wait_for(lambda: server.status()["connections"] == 2)
        assert grpc.infer(x=[0])["y"] == [0]
    assert busy.infer(x=[0])["y"] == [0]


def test_a_long_request_through_hyper_is_not_taken_for_a_slow_head(repository):
    slow = triton.config(0, backend="identity", more=triton.parameters(execute_delay_ms=2000))
    server = repository({"m": (slow, None)}, "--idle_timeout_s=1", "--read_timeout_s=1")
    assert triton.plain(server.port, "POST", "/predict/m", {"x": [1]}, {"Connection": "close"})[0] == 200


def test_connections_past_the_limit_are_refused_in_their_own_protocol(serve, connect):
    server = serve(models.identity(), "--max_connections=1")
    with Brpc(server.port) as first:
        first.infer(x=[[1]])
        client = connect(server)
        refused = client.refusal(request(x=[[1]]))
        assert refused.code == code(client, "overloaded") and "--max_connections" in refused.text
        assert server.get("/health")[0] == 200


def test_a_client_that_never_reads_cannot_make_the_server_grow(serve):
    server = serve(models.identity())
    payload = frame(request(x=np.zeros((1, 250_000), np.float32)).SerializeToString())
    with raw(server, payload) as connection, pytest.raises(TimeoutError):
        connection.settimeout(2)
        for _ in range(1500):
            connection.sendall(payload)
    assert server.proc("VmHWM") < 500 << 10


def test_neither_empty_rows_nor_tiny_ones_can_make_endless_work(serve):
    server = serve(models.identity("uint8"), engine="runtime_thread_num: 1 batch_infer_size: 1")
    with Brpc(server.port) as client:
        for shape in [2**31 - 1, 0], [0, 2**27]:
            assert "is empty, but" in client.refusal(request(Tensor(name="x", elem_type=7, shape=shape))).text
        assert "raise `batch_infer_size`" in client.refusal(request(x=np.zeros((2**20, 1), np.uint8))).text


def test_slow_runs_in_the_past_refuse_nobody_now(serve):
    server = serve(models.spinner(), ONE_AT_A_TIME)
    with Brpc(server.port) as client:
        for _ in range(2):
            client.infer(x=[500])
        for call_id in range(20):
            client.send(request(x=[0]), call_id=call_id, timeout_ms=1500)
        assert not any(isinstance(client.receive()[1], Refused) for _ in range(20))


def test_decoded_bytes_count_against_the_budget(serve, connect):
    client = connect(serve(models.identity("int64"), "--max_body_size=3000000", "--max_buffered_bytes=3000000"))
    refused = client.refusal(request(x=np.zeros((1, 500_000), np.int64)))
    assert refused.code == code(client, "too large") and "decoded" in refused.text


def test_a_fast_start_does_not_pay_for_a_long_silence(serve):
    server = serve(models.identity(), "--read_timeout_s=1")
    for start in declared(50 << 20):
        with raw(server, start + bytes(40 << 20)) as connection:
            assert b"--read_timeout_s" in connection.recv(1000)


def test_the_default_deadline_and_max_concurrency_cover_decoding(serve):
    server = serve(models.identity("int64"), "--request_timeout_ms=10", "--max_concurrency=2")
    payload = gzip.compress(b"\x0a\x85\x80\x80\x08\x0a\x80\x80\x80\x08" + bytes(1 << 24))
    with Brpc(server.port) as client:
        client.socket.sendall(frame(payload, compress_type=2) * 20)
        refusals = [client.receive()[1] for _ in range(20)]
    assert {each.code for each in refusals} == {1008, 2004}
    assert all("being read" in each.text for each in refusals if each.code == 1008)
