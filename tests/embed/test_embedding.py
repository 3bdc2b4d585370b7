"""The C interface, through the scenarios in tests/hosts. A scenario that passes prints only what it means to."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from support import ROOT, configs, downloads, hosts, models, triton, troublemakers
from support.clients import Brpc
from support.configs import node, own_node, workflow
from support.messages import request, tensor
from support.server import environment, run

MERGING = "runtime_thread_num: 2"


@pytest.fixture
def play(tmp_path):
    """play(scenario, flag, ...) runs under AddressSanitizer, with its leak check, unless told `build="plain"`."""
    programs = hosts.scenarios()
    return lambda *arguments, build="sanitized", **more: hosts.call(programs / build, *arguments, cwd=tmp_path, **more)


@pytest.fixture
def plus(tmp_path):
    """The model m adds 1; two.onnx and three.onnx lie beside it."""
    onnx.save(models.plus(2), tmp_path / "two.onnx")
    onnx.save(models.plus(3), tmp_path / "three.onnx")
    return configs.write(tmp_path, models.plus(1), engine=MERGING)


@pytest.fixture
def zoo(tmp_path):
    through = models.parse("(float[N, W] x) => (float[N, W] x) { unused = Identity(x) }")
    zoo = {"plus": models.plus(1), "lookup": models.lookup(), "strings": models.identity("string"), "through": through}
    return configs.write(tmp_path, zoo)


@pytest.fixture
def hooked(tmp_path):
    hook = own_node("hook", "Hook", "in", more="concurrency: 1 max_queue_size: 2")
    return configs.write(
        tmp_path, models.plus(1), workflows=workflow("w", node("in", "Reader"), hook, node("out", "Response", "hook"))
    )


def test_tensors_of_every_kind_come_back_and_outlive_their_inputs(play, zoo):
    assert play("tensors", zoo) == ""


@pytest.mark.parametrize("scenario", ["without_workers", "with_workers"])
def test_a_host_survives_what_is_known_to_crash_run_for_ever_or_take_all_memory(play, tmp_path, scenario):
    divide = models.parse("(int64[N] a, int64[N] b) => (int64[N] y) { y = Div(a, b) }")
    flagfile = configs.write(
        tmp_path, {"divide": divide, "counter": troublemakers.counter(), "filler": troublemakers.filler()}
    )
    assert play(scenario, flagfile, "--max_run_s=1", f"--max_engine_bytes={100 << 20}", "--thread=1") == ""


def test_models_and_services_are_listed_with_their_tensors(play, tmp_path):
    general = (
        'feed_var { name: "x" alias_name: "in" feed_type: 1 } fetch_var { name: "y" alias_name: "out" fetch_type: 1 }'
    )
    flagfile = configs.write(tmp_path, models.plus(1, dims="N, 1"), general={"m": general})
    listed = "m 1: x 1 -1 1; y 1 -1 1;\nm 0: in 1 -1 1; out 1 -1 1;\n"
    assert play("listing", flagfile) == listed + run("--version").stdout


def test_an_error_has_the_text_that_a_network_client_gets(play, zoo, start):
    two, ids = np.float32([1, 2]), np.int64([100])
    short = tensor("x", [two])
    short.shape[1] = 3
    cases = [
        (6, "nothing", request()),
        (4, "plus", request()),
        (4, "plus", request(x=two)),
        (4, "plus", request(short)),
        (4, "plus", request(x=ids[None])),
        (4, "plus", request(tensor("x", two[:, None], lod=[0, 3]))),
        (4, "plus", request(x=two[None], fetch=["z"])),
        (11, "lookup", request(ids=ids)),
    ]
    with Brpc(start(zoo).port) as client:
        told = [f"{code} {client.refusal(message, service=name).text}" for code, name, message in cases]
    assert play("refusals", zoo).splitlines() == told


@pytest.mark.parametrize(
    "scenario",
    [
        "bad_arguments",
        "failed_openings",
        "reloading",
        "calls_from_callbacks",
        "two_runtimes_close_each_other",
        "answers_that_wait_count_as_in_progress",
        "cycles_with_ports",
        "the_process_is_left_alone",
    ],
)
def test_with_a_model(play, plus, scenario):
    assert play(scenario, plus) == ""


@pytest.mark.parametrize(
    "scenario", ["deadlines_and_cancellation", "the_default_time_limit", "borrowing", "draining", "a_drain_out_of_time"]
)
def test_with_an_op_that_holds_requests(play, hooked, scenario):
    assert play(scenario, hooked) == ""


@pytest.fixture
def files(plus, tmp_path):
    """More models for a host to load."""
    more = {
        "other": models.lookup(),
        "renaming": models.plus(5, x="y", y="z"),
        "from_y": models.plus(10, x="y", y="x"),
        "counter": troublemakers.counter(),
    }
    for name, model in more.items():
        onnx.save(model, tmp_path / f"{name}.onnx")
    return plus


@pytest.mark.parametrize(
    "scenario",
    [
        "loading_and_unloading",
        "loading_beside_a_config",
        "a_request_outlasts_the_unloading_of_its_model",
        "models_share_the_threads_that_the_host_allows",
        "an_idle_runtime_has_four_threads",
    ],
)
def test_with_models_to_load(play, files, scenario):
    assert play(scenario, files) == ""


def test_a_repository_takes_no_other_model_but_can_unload_its_own(play, tmp_path):
    repository = triton.write(tmp_path, {"m": (triton.config(8), models.plus(1))})
    assert play("loading_beside_a_repository", repository) == ""


@pytest.mark.parametrize("isolation", ["never", "auto"])
def test_a_large_model_from_memory_touches_no_disk(play, tmp_path, isolation):
    """A file without a name is made by opening its folder, so the spy sees those too."""
    onnx.save(models.heavy_plus(3, side=1100), tmp_path / "large.onnx")
    assert (tmp_path / "large.onnx").stat().st_size > 4 << 20
    spy = hosts.plugin(tmp_path / "spy.so", ROOT / "tests/hosts/open_spy.c")
    flags = (
        f"--onnxruntime={run('fetch', 'onnxruntime').stdout.strip()}",
        f"--isolation={isolation}",
        "--cache_dir=cache",
    )
    (temporary := tmp_path / "temporary").mkdir()
    spied = {"LD_PRELOAD": spy, "TMPDIR": temporary, "WRITES_FILE": tmp_path / "writes", "build": "plain"}
    assert play("a_model_from_memory", "large.onnx", "", *flags, **spied) == f"3.000 {int(isolation == 'auto')}\n"
    assert [(tmp_path / name).exists() for name in ("writes", "cache")] == [False, False] and not os.listdir(temporary)
    if isolation == "auto":
        play("a_model_from_a_path", "--model=large.onnx", *flags, **spied)
        assert "cache" in (tmp_path / "writes").read_text()


def test_a_paddle_model_loads_from_memory(play, tmp_path):
    folder = downloads.uci_housing(tmp_path / "example")
    (tmp_path / "parameters").write_bytes(b"".join(file.read_bytes() for file in sorted(folder.glob("fc_0.*"))))
    tools = [f"--{name}={run('fetch', name).stdout.strip()}" for name in ("onnxruntime", "paddle2onnx")]
    assert play("a_model_from_memory", folder / "__model__", "parameters", *tools, "--cache_dir=cache") == "22.738 0\n"
    assert not [file for file in (tmp_path / "cache").rglob("*") if file.is_file()]


@pytest.mark.parametrize("scenario", ["own_buffers", "repeated_calls_each_get_their_own_answer"])
def test_with_models_of_every_kind(play, zoo, scenario):
    assert play(scenario, zoo) == ""


def test_outputs_that_are_views_or_constants_are_never_stale(play, tmp_path):
    outputs = "float[N, 2] same, float[N, 2] again, float[M] flat, float[N, 2] cast, float[2] table, float[2] folded"
    graph = f"""(float[N, 2] x, float w) => ({outputs}, int64[2] sizes, float[N, 2] sum, float[N, 2] later) {{
        same = Identity(x)
        again = Identity(same)
        flat = Reshape(x, all)
        cast = Cast <to = 1> (x)
        folded = Neg(table)
        sizes = Shape(x)
        sum = Add(x, w)
        later = Relu(sum)
    }}"""
    flagfile = configs.write(tmp_path, models.parse(graph, all=[-1], table=np.float32([1, 2])))
    assert play("a_repeated_call_agrees_with_a_queued_one", flagfile) == ""


@pytest.mark.parametrize("flag", ["--isolation=never", "--isolation=auto", "--runtime_thread_num=1"])
def test_cancelling_stops_a_run_that_has_begun(play, files, flag):
    assert play("cancelling_stops_a_run", flag) == ""


def test_cancelling_stops_a_small_models_long_run(play, tmp_path):
    steps = " ".join(f"v{step + 1} = MatMul(v{step}, w)" for step in range(4000))
    graph = f"(float[N, 256] x) => (float[N, 256] y) {{ v0 = Identity(x) {steps} y = Identity(v4000) }}"
    model = models.parse(graph, w=np.zeros((256, 256), np.float32))
    assert play("cancelling_stops_a_small_models_long_run", configs.write(tmp_path, model), build="plain") == ""


@pytest.mark.parametrize(("form", "most"), [("response", 6), ("buffer", 4)])
def test_a_blocking_call_allocates_little(play, tmp_path, form, most):
    """Two of them are the tensors themselves, one in and one out."""
    counter = hosts.plugin(tmp_path / "counter.so", ROOT / "tests/hosts/allocation_counter.c")
    flagfile, file = configs.write(tmp_path, models.plus(1)), tmp_path / "count"

    def count_for(calls):
        file.write_bytes(bytes(8))
        counted = {"LD_PRELOAD": counter, "COUNT_FILE": file, "COUNT_LIBRARY": "liboarlock"}
        play("calling_often", calls, form, flagfile, build="plain", **counted)
        return int.from_bytes(file.read_bytes(), sys.byteorder)

    assert 0 < round((count_for(5100) - count_for(100)) / 5000) <= most


@pytest.mark.parametrize("flag", ["--max_run_threads=0", "--max_run_threads=1", "--runtime_thread_num=1"])
def test_an_op_calls_models_within_its_requests_deadline_and_cancellation(play, files, flag):
    assert play("ops_call_models", flag) == ""


def test_an_op_in_a_workflow_file_calls_the_engine_of_its_node(play, tmp_path):
    nodes = node("in", "Reader"), own_node("m", "Caller", "in", times=2), node("out", "Response", "m")
    flagfile = configs.write(tmp_path, {"m": models.plus(1), "spare": models.plus(2)}, workflows=workflow("w", *nodes))
    (warning,) = play("an_op_calls_the_engine_of_its_node", flagfile).splitlines()
    assert '"spare" is loaded, but' in warning and "only an op can call it" in warning


def test_a_runtime_can_be_freed_in_any_callback(play, hooked, tmp_path):
    file = tmp_path / "conf/workflow.prototxt"
    file.write_text(file.read_text().replace("max_queue_size: 2", ""))
    assert play("closing_from_callbacks", hooked) == ""


def test_a_stuck_log_callback_delays_no_answer(play, plus):
    assert play("a_stuck_log_callback", plus) == ""


@pytest.mark.parametrize("scenario", ["a_hundred_cycles", pytest.param("a_thousand_cycles", marks=pytest.mark.full)])
def test_cycles_leave_no_thread_descriptor_or_memory(play, plus, scenario):
    assert play(scenario, plus, seconds=600) == ""


@pytest.mark.parametrize("engine", ["", f"{MERGING} queue_delay_us: 2000"])
def test_each_thread_gets_its_own_answer_merged_or_not(play, tmp_path, engine):
    status = json.loads(play("many_threads", configs.write(tmp_path, models.plus(1), engine=engine), "--thread=3"))
    sizes = status["models"][0]["metrics"]["batch_size"]
    assert (sizes["sum"], sizes["count"] < 800) == (800, bool(engine))


def test_an_answer_never_holds_another_callers_memory(play, tmp_path):
    model = models.parse("(float[N, 1] x, float[1000] table) => (float[N, 1] y, float[1000] table) { y = Identity(x) }")
    engine = "runtime_thread_num: 1 batch_infer_size: 2 queue_delay_us: 30000000 row_independence: INDEPENDENT"
    assert play("a_shared_input_passed_through", configs.write(tmp_path, model, engine=engine)) == ""


def test_two_runtimes_share_the_engine_and_nothing_else(play, plus, tmp_path):
    (tmp_path / "same.so").symlink_to(run("fetch", "onnxruntime").stdout.strip())
    assert play("two_runtimes", plus) == ""


def test_a_host_can_open_the_network_port(plus, tmp_path, connect):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [hosts.scenarios() / "sanitized", "listening", plus]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), **pipes) as host:
        host.port = int(host.stdout.readline())
        assert connect(host).call(request(x=[[5.0]])).outputs[0].tensor[0].float_data == [6]
    assert host.returncode == 0


def test_a_handle_inherited_over_fork_gives_an_error(play, plus, tmp_path):
    assert play("forking", plus, build="plain") == ""
    assert play("forking_under_load", configs.write(tmp_path, models.spinner()), build="plain") == ""


def test_a_request_behind_a_callers_own_run_keeps_its_deadline(play, tmp_path):
    assert play("waiting_behind_a_lent_thread", configs.write(tmp_path, models.spinner()), build="plain") == ""


@pytest.mark.parametrize("build", ["plain", "sanitized"])
@pytest.mark.parametrize("engine", ["", MERGING])
@pytest.mark.parametrize(
    "scenario",
    [
        "never_closing",
        "closing_from_an_early_exit_handler",
        "closing_from_a_late_exit_handler",
        "exiting_from_a_callback",
    ],
)
def test_exit_under_load_neither_crashes_nor_hangs(play, tmp_path, scenario, engine, build):
    flagfile = configs.write(tmp_path, models.spinner(), engine=engine)
    assert play(scenario, flagfile, build=build) == ("" if scenario == "never_closing" else "closed\n")


def test_exit_from_a_signal_handler_does_not_wait_for_the_call_that_it_interrupted(play, hooked):
    assert play("exiting_from_a_signal_handler", hooked, build="plain", seconds=25) == "closed\n"


def test_a_paddle_model_converts_in_a_host_that_ignores_its_children(play, tmp_path):
    tools = [f"--{name}={run('fetch', name).stdout.strip()}" for name in ("onnxruntime", "paddle2onnx")]
    model = downloads.uci_housing(tmp_path / "example")
    assert play("children_are_ignored", f"--model={model}", "--cache_dir=fresh", *tools, build="plain") == "22.738\n"


def test_the_engine_never_asks_the_environment_about_telemetry(plus, tmp_path):
    """So its answer comes from us. The engine alone does ask, which shows that the spy works."""
    spy = hosts.plugin(tmp_path / "spy.so", ROOT / "tests/hosts/getenv_spy.c")
    # With a variable such as CI set, it would not get as far as asking.
    bare = (
        "env",
        "-i",
        "ORT_DISABLE_TELEMETRY=1",
        f"LD_PRELOAD={spy}",
        f"OARLOCK_CACHE={environment()['OARLOCK_CACHE']}",
    )
    script = "import onnxruntime; onnxruntime.InferenceSession('two.onnx')"
    assert "the environment was asked" in hosts.call(*bare, sys.executable, "-c", script, cwd=tmp_path)
    assert hosts.call(*bare, hosts.scenarios() / "plain", "the_process_is_left_alone", plus, cwd=tmp_path) == ""
