"""A request's id in its reply, the log and the access log, and the settings of the log."""

import json
import re
import time

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2_grpc

from support import models, pipelines, python_models, triton
from support.clients import PATIENCE, Brpc
from support.messages import request
from support.python_models import kserve_request
from support.server import Server, run, wait_for
from support.triton import plain

MODELS = {"m": (triton.config(), {3: models.plus(1)}), "lookup": (None, models.lookup())}
X = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}
GOOD = "POST", "/v2/models/m/infer", {"inputs": [X]}
OURS = "[0-9a-f]{16}"


def lines(text, **fields):
    """The whole JSON lines that have these fields."""
    parsed = (json.loads(line) for line in text.splitlines() if line.startswith("{") and line.endswith("}"))
    return [line for line in parsed if fields.items() <= line.items()]


def logged(server, **fields):
    return wait_for(lambda: lines(server.log, **fields))[0]


def accessed(server, **fields):
    return wait_for(lambda: lines(server.access_log.read_text(), **fields))[0]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ids")
    flags = python_models.PYTHON, "--log_format=json", f"--access_log={folder}/access"
    all_models = {**MODELS, "cases": python_models.cases(), "counter": python_models.counter()}
    with Server(triton.write(folder, all_models), *flags) as server:
        server.access_log = folder / "access"
        yield server


@pytest.fixture
def server(shared):
    """The tests fail more requests than the log takes in a second, so one waits if the next might be dropped."""
    second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())
    if sum(line["timestamp"].startswith(second) for line in lines(shared.log, level="WARN")) > 4:
        time.sleep(1 - time.time() % 1)
    return shared


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        ("/v2/models/m/infer", {"inputs": [X]}, {"inputs": [{**X, "datatype": "FP33"}]}),
        ("/v2/models/m/generate", {"x": [[1]]}, {}),
        ("/v2/models/m/generate_stream", {"x": [[1]]}, {}),
        ("/v1/models/m:predict", {"instances": [[1]]}, {"instances": "none"}),
        ("/predict/m", {"x": [[1]]}, {"z": [[1]]}),
        ("/m/inference", {"tensor": [{"name": "x", "elem_type": 1, "shape": [1, 1], "float_data": [1]}]}, "{"),
        ("/m/prediction", {"key": ["x"], "value": ["[[1]]"]}, {"key": ["z"], "value": ["1"]}),
    ],
)
def test_each_route_answers_with_the_clients_id_or_ours_and_logs_a_failure_by_it(server, path, good, bad):
    status, headers, reply = plain(server.port, "POST", path, good, {"X-Request-Id": f"good{path}"})
    assert (status, headers["X-Request-Id"]) == (200, f"good{path}")
    line = accessed(server, request_id=f"good{path}", model="m", version=3, outcome="ok")
    assert (line["client"], line["protocol"], line["route"]) == ("127.0.0.1", "http", path)
    assert (line["request_bytes"], line["reply_bytes"]) == (len(json.dumps(good)), len(reply)) and line["micros"] > 0

    ours = plain(server.port, "POST", path, bad)[1]["X-Request-Id"]
    assert re.fullmatch(OURS, ours)
    failure = logged(server, request_id=ours, model="m", version=3)
    assert accessed(server, request_id=ours)["outcome"] == failure["kind"]
    assert not lines(server.log, request_id=f"good{path}")


def test_the_header_goes_before_kserves_id_and_that_before_ours(server):
    bad = {"id": "007", "inputs": [{**X, "datatype": "FP33"}]}
    assert plain(server.port, "POST", "/v2/models/m/infer", bad)[1]["X-Request-Id"] == "007"
    assert logged(server, request_id="007")["model"] == "m"
    assert (
        plain(server.port, "POST", "/v2/models/none/infer", {"id": "8", "inputs": []}, {"X-Request-Id": "proxy"})[1][
            "X-Request-Id"
        ]
        == "proxy"
    )
    assert logged(server, request_id="proxy", kserve_id="8")["kind"] == "NotFound"
    _, headers, events = plain(server.port, "POST", "/v2/models/counter/generate_stream", {"id": "events", "x": [2]})
    assert headers["X-Request-Id"] == "events"
    assert accessed(server, request_id="events", outcome="ok")["reply_bytes"] == len(events)
    assert "id" not in json.loads(plain(server.port, *GOOD)[2])


@pytest.mark.parametrize(
    ("path", "faulty", "key", "own"),
    [
        ("/v2/models/m/infer", {"inputs": [{**X, "datatype": "FP33"}]}, "id", "after-inputs"),
        ("/v2/models/m/generate", {"x": {}}, "id", "after-x"),
        ("/v2/models/m/generate_stream", {"x": {}}, "id", "after-x-streamed"),
        ("/m/inference", {"tensor": [{"name": "x", "float_data": ["one"]}]}, "log_id", 501),
        ("/m/prediction", {"key": ["x", "y"], "value": ["1"]}, "logid", 502),
        ("/m/prediction", {"key": 1}, "logid", "503"),
    ],
)
def test_an_id_that_follows_the_fault_in_a_body_names_the_failure(server, path, faulty, key, own):
    assert plain(server.port, "POST", path, {**faulty, key: own})[1]["X-Request-Id"] == str(own)
    assert logged(server, request_id=str(own))["model"] == "m"


def test_a_number_called_id_is_a_value_of_generate_and_stays_out_of_the_log(server):
    ours = plain(server.port, "POST", "/v2/models/m/generate", {"x": {}, "id": 41111111})[1]["X-Request-Id"]
    assert re.fullmatch(OURS, ours) and logged(server, request_id=ours) and "41111111" not in server.log


def test_paddles_log_id_names_a_tensor_that_cannot_be_decoded(server):
    bad = request(x=[[1]])
    bad.tensor[0].elem_type = 99
    bad.log_id = 504
    with Brpc(server.port) as client:
        assert "99" in client.refusal(bad, service="m").text and client.request_id == "504"
    assert logged(server, request_id="504", log_id=504)["model"] == "m"


@pytest.mark.parametrize(
    ("method", "path", "kind"),
    [
        ("POST", "/v2/models/m/inferr", "NotFound"),
        ("GET", "/v2/models/m/infer", "NoMethod"),
        ("GET", "/v1/embeddings", "NoMethod"),
        ("PUT", "/predict/m", "NoMethod"),
        ("GET", "/metrics", "NoService"),
    ],
)
def test_a_wrong_path_method_or_port_is_logged(server, method, path, kind):
    ours = plain(server.port, method, path)[1]["X-Request-Id"]
    assert logged(server, request_id=ours)["kind"] == kind
    assert path == "/metrics" or accessed(server, request_id=ours)["outcome"] == kind


def test_a_clients_id_is_one_bounded_word(server):
    body = {"id": "a model=forged\n\u03c0" + "x" * 5000, "inputs": []}
    kept = ("a%20model=forged%0A%CF%80" + "x" * 128)[:128]
    assert plain(server.port, "POST", "/v2/models/m/infer", body)[1]["X-Request-Id"] == kept
    assert logged(server, request_id=kept)["model"] == "m"
    assert plain(server.port, *GOOD, {"X-Request-Id": "\xe9 " + "y" * 5000})[1]["X-Request-Id"] == "%E9%20" + "y" * 122


def test_grpc_has_the_id_in_its_metadata(server, stub):
    _, call = stub.ModelInfer.with_call(kserve_request("m", [[1]]), PATIENCE, [("x-request-id", "unary")])
    assert dict(call.initial_metadata())["x-request-id"] == "unary"
    assert accessed(server, request_id="unary", protocol="grpc", status=0)["outcome"] == "ok"
    with pytest.raises(grpc.RpcError) as failure:
        stub.ModelInfer(kserve_request("m", [1]), PATIENCE)
    ours = dict(failure.value.trailing_metadata())["x-request-id"]
    assert logged(server, request_id=ours)["model"] == "m" and accessed(server, request_id=ours)["status"] == 3


def test_a_streams_messages_are_known_by_their_ids_or_their_numbers(server, stub):
    messages = [kserve_request("m", [[1]]), kserve_request("m", [1]), kserve_request("counter", [2], id="third")]
    replies = stub.ModelStreamInfer(iter(messages), PATIENCE, [("x-request-id", "stream")])
    assert len(list(replies)) == 4 and dict(replies.initial_metadata())["x-request-id"] == "stream"
    assert logged(server, request_id="stream-2")["model"] == "m"
    outcomes = [accessed(server, request_id=each)["outcome"] for each in ("stream-1", "stream-2", "third")]
    assert outcomes == ["ok", "InvalidInput", "ok"]
    assert accessed(server, request_id="stream")["outcome"] == "ok"


def test_a_streams_own_line_says_how_it_ended(server, stub):
    metadata = [("x-request-id", "strict"), ("triton_grpc_error", "true")]
    with pytest.raises(grpc.RpcError):
        list(stub.ModelStreamInfer(iter([kserve_request("m", [1])]), PATIENCE, metadata))
    assert accessed(server, request_id="strict")["outcome"] == "InvalidInput"


def test_brpc_has_the_id_in_a_user_field(server):
    with Brpc(server.port) as client:
        client.call(request(x=[[1]]), service="m")
        assert re.fullmatch(OURS, client.request_id)
        assert accessed(server, request_id=client.request_id, protocol="brpc")["route"] == "/m/inference"
        bad = request(ids=np.array([[987654]]))
        bad.log_id = 42
        client.refusal(bad, service="lookup")
        assert logged(server, request_id=client.request_id, model="lookup", kind="Engine")["request_id"] == "42"
        client.refusal(bad, service="lookup", request_id=b"own", checksum_type=9)
        assert client.request_id == "own" and logged(server, request_id="own")["kind"] == "Malformed"
        assert accessed(server, request_id="own")["status"] == 1003
    assert "987654" not in server.access_log.read_text()


def test_what_a_python_model_logs_or_raises_has_the_id(server):
    python_models.infer(server.port, "cases", case="raises", headers={"X-Request-Id": "raising"})
    assert "Traceback" in logged(server, request_id="raising", model="cases", version=1, level="ERROR")["message"]
    python_models.infer(server.port, "cases", case="prints", headers={"X-Request-Id": "printing"})
    wait_for(lambda: '"two\\nlines","model":"cases","version":1,"request_id":"printing"' in server.log)


def test_a_request_that_its_client_gives_up_is_logged(server, stub, tmp_path):
    call = stub.ModelInfer.future(kserve_request("cases", id="left", case="until_cancelled", mark=f"{tmp_path}/mark"))
    wait_for((tmp_path / "mark").exists)
    call.cancel()
    assert logged(server, request_id="left", model="cases")["kind"] == accessed(server, request_id="left")["outcome"]
    assert accessed(server, request_id="left")["outcome"] == "Cancelled"


def test_the_access_log_has_other_calls_but_no_probes_and_no_query(server):
    probes = [plain(server.port, "GET", path)[1]["X-Request-Id"] for path in ("/ready", "/status", "/v2/health/live")]
    ours = plain(server.port, "GET", "/v2/models/none?key=private")[1]["X-Request-Id"]
    assert accessed(server, request_id=ours, status=404, outcome="failed")["route"] == "/v2/models/none"
    assert [each for each in probes if each in server.access_log.read_text()] == []


def test_a_flood_of_bad_requests_does_not_hide_a_models_failure(repository):
    server = repository(MODELS)
    with Brpc(server.port) as client:
        for _ in range(100):
            client.refusal(request(z=[1]), service="m")
        client.refusal(request(ids=np.array([[100]])), service="lookup")
        wait_for(lambda: f"request_id={client.request_id} model=lookup version=1 log_id=0 kind=Engine" in server.log)
    assert server.status()["dropped_log_lines"]["rate"] > 0


def test_an_ops_traceback_has_the_id(script):
    server = script("class Own(Op):\n    def preprocess(self, *_):\n        raise KeyError")
    with pipelines.Http(server.port) as client:
        client.refusal(x="1", logid=77)
    wait_for(lambda: "KeyError op=own log_id=77 model=own/workers version=1 request_id=77" in server.log)


def test_the_access_log_may_be_standard_output_and_must_be_writable(repository, tmp_path):
    server = repository(MODELS, "--access_log=-")
    plain(server.port, *GOOD, {"X-Request-Id": "last"})
    server.process.terminate()
    assert server.process.wait(30) == 0 and " INFO access request_id=last model=m version=3 " in server.log
    for command in "check", "start":
        flags = "--model-repository=models", "--host=127.0.0.1", "--port=0", "--access_log=none/access"
        done = run(command, *flags, cwd=tmp_path)
        assert done.returncode == 1 and "--access_log: cannot append to none/access" in done.stdout


def log_settings(client, **changes):
    reply = client.ask("update_log_settings", changes) if changes else client.ask("get_log_settings")
    return (
        {key: next(iter(value.values())) for key, value in reply["settings"].items()} if "settings" in reply else reply
    )


def test_a_client_changes_what_is_logged(repository, kserve, tmp_path):
    server = repository(MODELS, "--log-verbose=1")
    client = kserve(server)
    usual = {"log_file": "", "log_error": True, "log_warning": True, "log_info": True, "log_format": "default"}
    assert log_settings(client) == {**usual, "log_verbose_level": 1}
    assert {"trace", "logging"} < set(client.ask("get_server_metadata")["extensions"])

    client.infer("m", {"x": [[1]]}, request_id="verbose")
    assert log_settings(client, log_verbose_level=0, log_warning=False, log_format="ISO8601") == {
        **usual,
        "log_verbose_level": 0,
        "log_warning": False,
        "log_format": "ISO8601",
    }
    client.refusal("infer", "m", {"z": [[1]]}, request_id="unheard")
    for changes, words in [
        ({"log_warning": True, "log_file": str(tmp_path / "mine")}, "can not be updated"),
        ({"log_error": False}, "always logged"),
        ({"log_format": "json"}, "--log_format"),
        ({"log_format": "xml"}, "default or ISO8601"),
        ({"log_info": None}, "true or false"),
        ({"log_colour": True}, "log_colour"),
    ]:
        assert words in client.refusal("update_log_settings", changes).text
    assert not log_settings(client)["log_warning"] and not (tmp_path / "mine").exists()
    log_settings(client, **usual, log_verbose_level=1)
    client.infer("m", {"x": [[1]]}, request_id="again")

    wait_for(lambda: "DEBUG a request ended request_id=again model=m version=3" in server.log)
    assert "DEBUG a request was read request_id=verbose model=m version=3" in server.log
    assert "unheard" not in server.log and server.log.count("a client has changed the log's settings") == 2
    assert all("a request" in line for line in server.log.split("Started")[-1].splitlines() if "DEBUG" in line)


def test_only_an_admin_changes_settings_and_a_refused_stranger_has_an_id(repository, tmp_path):
    tokens = {name: f"{name}-token-of-some-length" for name in ("client", "admin")}
    for name, token in tokens.items():
        (tmp_path / name).write_text(token)
    server = repository(MODELS, "--token_file=client", "--admin_token_file=admin")

    def status(method, path, body, name):
        return plain(server.port, method, path, body, {"Authorization": f"Bearer {tokens[name]}"})[0]

    for path, body in [("/v2/logging", {"log_info": False}), ("/v2/models/m/trace/setting", {"trace_rate": "5"})]:
        calls = [("GET", "client"), ("POST", "client"), ("POST", "admin"), ("PUT", "admin")]
        assert [status(method, path, body, name) for method, name in calls] == [200, 403, 200, 405]
    code, headers, _ = plain(server.port, "GET", "/v2/logging")
    assert code == 401
    wait_for(lambda: f"request_id={headers['X-Request-Id']} log_id=0 kind=Unauthenticated" in server.log)
