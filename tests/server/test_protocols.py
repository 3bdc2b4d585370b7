"""One port, three protocols: framing, compression, errors and the JSON dialect."""

import gzip
import json
import re
import socket
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

from support import HOUSE, HOUSE_PRICE, ROOT, models
from support.clients import Brpc, Grpc, HttpJson, HttpProto, Refused, code, frame
from support.messages import Request, Response, Tensor, array, arrays, request

PRICE = pytest.approx(HOUSE_PRICE, abs=2e-6)


def price(response):
    return arrays(response)["price"].item()


def test_the_reference_row(example, connect):
    response = connect(example).call(request(x=[HOUSE], fetch=["price"]))
    assert price(response) == PRICE
    assert response.outputs[0].engine_name == "general_infer_0"


def test_the_printed_curl_line_works(example, need):
    need("curl")
    line = re.search(r"curl .*", example.log)[0]
    reply = json.loads(subprocess.check_output(f"{line} -sS --noproxy '*'", shell=True))
    assert reply["outputs"][0]["tensor"][0]["float_data"] == [pytest.approx(9.476164)]
    assert example.get("/health") == (200, "OK\n")


def test_the_example_model_is_what_its_script_writes(tmp_path):
    folder = ROOT / "conf/uci_housing"
    subprocess.run([sys.executable, folder / "make_model.py", tmp_path / "m.onnx"], check=True)
    assert onnx.load(tmp_path / "m.onnx") == onnx.load(folder / "model.onnx")


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_compressed_requests(example, connect, compression):
    response = connect(example).call(request(x=[HOUSE] * 3000), compression=compression)
    assert arrays(response)["price"] == pytest.approx(np.full((3000, 1), HOUSE_PRICE), abs=1e-5)


def test_unknown_services_and_methods(example, connect):
    client = connect(example)
    refused = client.refusal(request(x=[HOUSE]), service="Other")
    assert refused.code == code(client, "no service") and "GeneralModelService" in refused.text
    refused = client.refusal(request(x=[HOUSE]), method="infer")
    assert refused.code == code(client, "no method") and "inference and debug" in refused.text


def test_profile_time_has_a_pair_for_each_op_and_one_for_the_call(example, connect):
    client, message = connect(example), request(x=[HOUSE])
    assert len(client.call(message).profile_time) == 2
    message.profile_server = True
    *ops, start, end = client.call(message).profile_time
    assert len(ops) == 6 and [start, *ops, end] == sorted([start, *ops, end])
    assert abs(start / 1e6 - time.time()) < 600


def test_debug_traces_each_op_and_is_not_counted(example):
    before = example.status()["requests"]["successes"]
    with Brpc(example.port) as brpc, HttpProto(example.port) as http, Grpc(example.port) as grpc:
        assert price(brpc.call(request(x=[HOUSE]), method="debug")) == PRICE
        assert price(grpc.call(request(x=[HOUSE]), method="debug")) == PRICE
        for trace in brpc.attachment, http.post(request(x=[HOUSE]).SerializeToString(), method="debug").decode():
            assert re.fullmatch(r"general_reader_0: .*\ngeneral_infer_0: \d+ us; price FP32 \[1, 1\]\n.*\n", trace)
    assert example.status()["requests"]["successes"] == before


def test_a_large_tensor_comes_back_whole(serve, connect):
    x = np.random.default_rng(0).random((100_000, 3), np.float32)
    client = connect(serve(models.identity()))
    for shifted in x, x[1:] + 1:
        np.testing.assert_array_equal(client.infer(x=shifted)["y"], shifted)


def test_brpc_snappy_short_service_names_and_attachments(example):
    with Brpc(example.port) as client:
        assert price(client.call(request(x=[HOUSE]), compression="snappy", service="GeneralModelService")) == PRICE
        client.socket.sendall(frame(request(x=[HOUSE]).SerializeToString() + b"extra", 2**40, attachment_size=5))
        call_id, reply = client.receive()
        assert (call_id, price(reply)) == (2**40, PRICE)


def test_brpc_answers_out_of_order(serve):
    with Brpc(serve(models.spinner()).port) as client:
        client.send(request(x=[500]), call_id=1)
        client.send(request(x=[0]), call_id=2)
        assert [client.receive()[0] for _ in range(2)] == [2, 1]


def test_brpc_many_in_flight(serve):
    with Brpc(serve(models.plus(1), engine="runtime_thread_num: 2").port) as client:
        replies = client.call_all([request(x=[[index]]) for index in range(1000)])
    assert [arrays(reply)["y"].item() for reply in replies] == list(range(1, 1001))


def test_brpc_frames_may_come_byte_by_byte(example):
    with Brpc(example.port) as client:
        for byte in frame(request(x=[HOUSE]).SerializeToString()):
            client.socket.sendall(bytes([byte]))
            time.sleep(0.001)
        assert price(client.receive()[1]) == PRICE


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (frame(b"\xff\xff\xff"), "not a protobuf Request"),
        (frame(b"abc", compress_type=2), "does not inflate"),
        (frame(b"\xff\xff\xff\x7f", compress_type=1), "more bytes than it can hold"),
        (frame(b"abc", compress_type=4), "compress_type 4"),
        (frame(b"abc", attachment_size=4), "attachment_size"),
        (frame(b"abc", attachment_size=-1), "attachment_size"),
        (frame(b"", stream_settings=b""), "stream_settings"),
    ],
    ids=range(7),
)
def test_a_bad_brpc_call_leaves_its_connection_usable(example, bad, words):
    with Brpc(example.port) as client:
        client.socket.sendall(bad)
        refused = client.receive()[1]
        assert refused.code == 1003 and words in refused.text
        assert price(client.call(request(x=[HOUSE]))) == PRICE


def test_a_broken_brpc_stream_is_closed_after_its_earlier_calls_are_answered(example):
    with Brpc(example.port) as client:
        client.socket.sendall(frame(request(x=[HOUSE]).SerializeToString()) + b"PRPC\0\0\0\1\0\0\0\2")
        assert price(client.receive()[1]) == PRICE
        with pytest.raises(ConnectionResetError):
            client.receive()


def test_unpacked_split_and_unknown_protobuf_fields(example):
    floats = np.array(HOUSE, np.float32)
    unpacked = b"".join(b"\x15" + value.tobytes() for value in floats[5:])
    head = Tensor(name="x", elem_type=1, float_data=floats[:5]).SerializeToString()
    body = head + unpacked + b"\x58\x01\x58\x0d" + b"\xf8\x07\x01"
    with HttpProto(example.port) as client:
        assert price(client.call(b"\x0a" + bytes([len(body)]) + body + b"\xfa\x07\x01x")) == PRICE


def test_http_gzips_only_large_replies_and_only_when_asked(example):
    with HttpProto(example.port) as client:
        for rows, accept, gzipped in (1, "gzip", False), (200, "br, gzip", True), (200, "gzip;q=0", False):
            body = client.post(request(x=[HOUSE] * rows).SerializeToString(), {"Accept-Encoding": accept})
            assert (client.reply.headers["Content-Encoding"] == "gzip") == gzipped
            assert len(arrays(Response.FromString(gzip.decompress(body) if gzipped else body))["price"]) == rows


def test_json_dialect(serve):
    graph = "(float[N] f, int64[N] i) => (float[N] g, int64[N] j) { g = Identity(f)\n j = Identity(i) }"
    body = b"""\xef\xbb\xbf{"unknown": {"a": [1, {}]}, "log_id": "7", "fetch_var_names": null, "tensor": [
        {"float_data": ["NaN", "Infinity", "-Infinity", 1, 0.1, null], "elem_type": 1, "shape": [6], "name": "f"},
        {"name": "i", "lod": null,
         "shape": [2.0], "int64_data": ["9007199254740993", -9223372036854775808], "int_data": []}]}\r\n"""
    with HttpJson(serve(models.parse(graph)).port) as client:
        reply = client.post(iter([body[:50], body[50:]]), {"Content-Type": "application/x-www-form-urlencoded"})
    floats, integers = json.loads(reply)["outputs"][0]["tensor"]
    assert floats["float_data"] == ["NaN", "Infinity", "-Infinity", 1.0, float(np.float32(0.1)), "NaN"]
    assert integers == {"int64_data": [2**53 + 1, -(2**63)], "shape": [2], "name": "j", "alias_name": "j"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "the body is empty; POST"),
        (b'{"tensor": [{"name": "x", "shape": [1], "floatData": [1]}]}', 'no data, and its key "floatData" is unknown'),
        (b'{"tensor": [', "line 1 column 12"),
        (b'{"feed": [{"x": [1]}]}', 'no `tensor`, and the key "feed" is unknown'),
        (b'{"tensor": [{"float_data": [[1, 2]]}]}', "a flat array of FP32 values in `float_data`"),
        (b'{"tensor": [{"int_data": [1, null]}]}', "null, expected a flat array of INT32"),
        (b'{"tensor": [{"float_data": [NaN]}]}', 'write "NaN" and "Infinity" in quotes'),
        (b'{"tensor": [{"float_data": [1e39]}]}', "a flat array of FP32"),
        (b'{"tensor": [{"int64_data": [1.5]}]}', "1.5"),
        (b'{"tensor": [{"int_data": [2147483648]}]}', "INT32"),
        (b'{"tensor": [{"tensor_content": "*"}]}', "base64"),
        (b'{"tensor": [{"shape": [1], "shape": [2]}]}', "`shape` comes twice"),
        (b'{"tensor": []} trailing', "trailing"),
        (Request(log_id=1).SerializeToString(), "Content-Type: application/proto"),
    ],
)
def test_bad_json(example, body, words):
    with HttpJson(example.port) as client:
        refused = client.refusal(body)
    assert refused.code == 400 and words in refused.text


def test_bytes_of_no_protocol_get_a_400(example):
    with socket.create_connection(("127.0.0.1", example.port), 30) as connection:
        connection.sendall(b"\x16\x03\x01\x02\x00 hello")
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_captured_requests_of_the_stock_clients(example, samples, serve):
    wire = samples / "wire"
    for name in "plain", "no_fetch", "log_id":
        with Brpc(example.port) as client:
            client.socket.sendall((wire / f"brpc_{name}.request.bin").read_bytes())
            assert price(client.receive()[1]) == PRICE
    for name in "json", "json_gzip", "proto", "proto_gzip":
        with socket.create_connection(("127.0.0.1", example.port), 30) as connection:
            connection.sendall((wire / f"http_{name}.request.bin").read_bytes())
            assert connection.recv(100).startswith(b"HTTP/1.1 200"), name

    graph = """(int64[R, 1] ids_real, uint8[N, 2, 2] img_real, float[N, 2] f_real, string[S] s_real)
        => (uint8[N, 2, 2] price) { price = Identity(img_real) }"""
    with Brpc(serve(models.parse(graph)).port) as client:
        client.socket.sendall((wire / "brpc_multi_feed.request.bin").read_bytes())
        reply = client.receive()[1]
    assert not isinstance(reply, Refused), reply
    np.testing.assert_array_equal(array(reply.outputs[0].tensor[0]), np.arange(8).reshape(2, 2, 2))
