"""The benchmarks. Every figure is a ratio within one run; the exit status is 1 if one misses its target."""

import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import onnxruntime
from tritonclient.grpc import service_pb2, service_pb2_grpc

from images import images
from rows import CORES, PASSES, SECONDS, Row, on_cores
from support import BINARY, HOUSE, HOUSE_PRICE, ROOT, configs, downloads, hosts, models, triton
from support.messages import Response, request
from support.server import Server
from traffic import Call, closed_loop, open_loop


@contextmanager
def serving(engine: str, *flags: str, cores: list[int] = CORES[:1]) -> Iterator[tuple[Any, Path]]:
    """A server of MiniLM, with the linear example beside it as `neighbour`. The caller moves to the last core."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flagfile = configs.write(folder, {"minilm": None, "neighbour": None}, engine=engine)
        shutil.copy(downloads.minilm(), folder / "minilm/model.onnx")
        shutil.copy(ROOT / "conf/uci_housing/model.onnx", folder / "neighbour")
        with on_cores(cores):
            server = Server(flagfile, *flags, cwd=folder)
        with server, on_cores(CORES[-1:]):
            yield server, folder


class MiniLm:
    """The engine called directly, on one thread of the server's core."""

    def __init__(self, tokens: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(downloads.minilm(), options)
        ids = np.random.default_rng(0).integers(1000, 30000, (1, tokens))
        self.feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        self.expected = self.session.run(None, self.feed)[0].ravel()

    def rate(self, batch: int) -> float:
        feed = {name: np.repeat(value, batch, 0) for name, value in self.feed.items()}
        with on_cores(CORES[:1]):
            self.session.run(None, feed)
            start, rows = time.perf_counter(), 0
            while (took := time.perf_counter() - start) < SECONDS:
                rows += len(self.session.run(None, feed)[0])
        return rows / took

    def call(self, timeout_ms: int | None = None) -> Call:
        def check(payload: bytes) -> None:
            served = np.array(Response.FromString(payload).outputs[0].tensor[0].float_data)
            if np.abs(served - self.expected).max() > 1e-4:
                raise ValueError("MiniLM gave a wrong answer")

        return Call("minilm", request(**self.feed).SerializeToString(), check, timeout_ms)


def neighbour_call() -> Call:
    def check(payload: bytes) -> None:
        if abs(Response.FromString(payload).outputs[0].tensor[0].float_data[0] - HOUSE_PRICE) > 1e-5:
            raise ValueError("the linear model gave a wrong answer")

    return Call("neighbour", request(x=[HOUSE]).SerializeToString(), check)


def batching() -> Iterator[Row]:
    for tokens in 8, 32:
        model, means, ratios = MiniLm(tokens), [], []
        with serving("runtime_thread_num: 1") as (server, _):
            for _pass in range(PASSES):
                before = server.model("minilm")["metrics"]["batch_size"]
                served = closed_loop(server.port, model.call(), 32, SECONDS).rate()
                after = server.model("minilm")["metrics"]["batch_size"]
                means.append((after["sum"] - before["sum"]) / (after["count"] - before["count"]))
                ratios.append(served / model.rate(round(means[-1])))
        yield Row(f"MiniLM, {tokens} tokens, 32 clients: mean batch", means, at_least=8)
        yield Row("  throughput / the engine's own at that batch size", ratios, at_least=0.9)


def memory() -> Iterator[Row]:
    def resident(threads: int) -> tuple[int, int]:
        with serving(f"runtime_thread_num: {threads}") as (server, _):
            closed_loop(server.port, call, 32, SECONDS)
            return server.proc("VmRSS"), server.proc("VmHWM")

    call = MiniLm(32).call()
    passes = [(resident(1), resident(4)) for _ in range(PASSES)]
    yield Row("MiniLM, 32 tokens, 32 clients: resident MiB with 1 runtime thread", [one[0] / 1024 for one, _ in passes])
    yield Row("  resident memory, 4 threads / 1", [four[0] / one[0] for one, four in passes], at_most=1.3)
    yield Row("  peak memory, 4 threads / 1", [four[1] / one[1] for one, four in passes], at_most=1.3)


def reload() -> Iterator[Row]:
    model, stop = MiniLm(32), threading.Event()
    streams = [(model.call(), model.rate(1) * 0.4), (neighbour_call(), 200.0)]
    with serving("runtime_thread_num: 1", "--reload_settle_ms=0", cores=CORES[:2]) as (server, folder):

        def reload_without_pause() -> None:
            while not stop.is_set():
                (folder / "minilm/marker").touch()
                time.sleep(0.05)

        def p99s() -> list[float]:
            with on_cores(CORES[:2]):
                outcomes = open_loop(server.port, streams, 2 * SECONDS)
            if any(outcome.refusals for outcome in outcomes):
                raise ValueError("a request failed")
            return [outcome.p99() for outcome in outcomes]

        passes, counts = [], []
        for _ in range(PASSES):
            steady, before = p99s(), server.model("minilm")["generation"]
            stop.clear()
            toucher = threading.Thread(target=reload_without_pause, daemon=True)
            toucher.start()
            passes.append((steady, p99s()))
            stop.set()
            toucher.join()
            counts.append(server.model("minilm")["generation"] - before)
            time.sleep(3)
    yield Row(f"MiniLM at 40% load, reloaded without pause: reloads in {2 * SECONDS} s", counts, at_least=1)
    for index, name in enumerate(["MiniLM", "the neighbour"]):
        yield Row(f"  steady p99 of {name}, ms", [steady[index] * 1000 for steady, _ in passes])
        yield Row(
            "    p99 during reloads / steady", [busy[index] / steady[index] for steady, busy in passes], at_most=2
        )


def overload() -> Iterator[Row]:
    """On one core the refusals take their time from the engine, so that row shows their cost and has no target."""
    model = MiniLm(32)
    for cores, timeout_ms in (2, None), (2, 1000), (1, None):
        ratios, growth = [], []
        with serving("runtime_thread_num: 1", cores=CORES[:cores]) as (server, _):
            for _pass in range(PASSES):
                peak = closed_loop(server.port, model.call(), 64, SECONDS).rate()
                before = server.proc("VmRSS")
                (outcome,) = open_loop(server.port, [(model.call(timeout_ms), 10 * peak)], 2 * SECONDS)
                ratios.append(outcome.rate() / peak)
                growth.append(server.proc("VmRSS") / before)
        case = f"{cores} core(s), " + (f"deadline {timeout_ms} ms" if timeout_ms else "no deadline")
        yield Row(f"MiniLM at 10 x capacity, {case}: answers / peak", ratios, at_least=0.9 if cores > 1 else None)
        yield Row("  resident memory after / before", growth, at_most=1.2)


def int8() -> Iterator[Row]:
    """Merging speeds up FP32 more, so that row shows how much is left and has no target."""
    model, lowest = MiniLm(32), [1.0]

    def check(payload: bytes) -> None:
        served = np.array(Response.FromString(payload).outputs[0].tensor[0].float_data)
        lowest[0] = min(lowest[0], served @ model.expected / np.linalg.norm(served) / np.linalg.norm(model.expected))

    rough, tools = (
        Call("minilm", request(**model.feed).SerializeToString(), check),
        f"--onnx_tools={hosts.SITE_PACKAGES}",
    )
    for mode, engine in ("merged", "runtime_thread_num: 1"), ("whole", ""):
        flags, ratios = (engine, "--thread=1"), []
        with serving(*flags) as (exact, _), on_cores(CORES), serving(*flags, "--precision=int8", tools) as (lowered, _):
            for _pass in range(PASSES):
                rate = closed_loop(lowered.port, rough, 32, SECONDS).rate()
                ratios.append(rate / closed_loop(exact.port, model.call(), 32, SECONDS).rate())
        yield Row(
            f"MiniLM, 32 tokens, 32 clients, {mode}: --precision=int8 / FP32 throughput",
            ratios,
            None if engine else 1.6,
        )
    yield Row("  the lowest cosine of an answer to FP32's", lowest, at_least=0.97)


def embedding() -> Iterator[Row]:
    """bench/host.cpp prints a line of figures for each pass."""

    def passes(*arguments: object) -> list[list[float]]:
        return [list(map(float, line.split())) for line in hosts.call(host, *arguments, cwd=folder).splitlines()]

    with tempfile.TemporaryDirectory() as name:
        folder, engine = Path(name), hosts.call(BINARY, "fetch", "onnxruntime").strip()
        host = hosts.build([*hosts.CPP, "-O2"], folder / "host", ROOT / "bench/host.cpp", "-ldl")
        with on_cores(CORES[:1]):
            times = passes(
                "call", PASSES, engine, ROOT / "conf/uci_housing/model.onnx", f"--flagfile={ROOT}/conf/proj.conf"
            )
        yield Row("The example model from C: microseconds of a bare ONNX Runtime call", [bare for _, bare in times])
        yield Row("  a blocking call in synchronous mode / that", [ours / bare for ours, bare in times], at_most=2)

        flagfile = configs.write(folder, {"minilm": None}, engine="runtime_thread_num: 1")
        shutil.copy(downloads.minilm(), folder / "minilm/model.onnx")
        runs = passes("threads", PASSES, flagfile)
        yield Row("MiniLM, 8 tokens, 32 host threads: mean batch", [batch for batch, _ in runs], at_least=8)
        yield Row("  throughput / that of one host thread", [gain for _, gain in runs])


def large() -> Iterator[Row]:
    """A Python client's whole round trip: from an array, through an identity model, to an array."""
    points = np.random.default_rng(0).normal(size=(921000, 3)).astype(np.float32)

    def typed(client: Any) -> Any:
        own = {
            "name": "x",
            "datatype": "FP32",
            "shape": points.shape,
            "contents": {"fp32_contents": points.ravel().tolist()},
        }
        reply = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="m", inputs=[own]))
        return np.frombuffer(reply.raw_output_contents[0], np.float32).reshape(points.shape)

    def raw(client: Any) -> Any:
        return client.infer("m", {"x": points}, [client.output("y")])["y"]

    def milliseconds(call: Callable[[Any], Any], client: Any) -> float:
        times = []
        for _ in range(5):
            started = time.perf_counter()
            answer = call(client)
            times.append((time.perf_counter() - started) * 1000)
            assert np.array_equal(answer, points)
        return statistics.median(times)

    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        server = stack.enter_context(
            Server(triton.write(Path(name), {"m": (triton.config(0, dims=[-1, 3]), models.identity())}))
        )
        unary, http, text = (stack.enter_context(kind(server.port)) for kind in (triton.Grpc, triton.Http, triton.Json))
        options = [("grpc.max_receive_message_length", -1)]
        stub = service_pb2_grpc.GRPCInferenceServiceStub(
            stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{server.port}", options))
        )
        ways = {
            "raw bytes over gRPC": (raw, unary),
            "raw bytes over HTTP": (raw, http),
            "fp32_contents": (typed, None),
            "JSON": (raw, text),
        }
        passes = [{way: milliseconds(*how) for way, how in ways.items()} for _ in range(PASSES)]
    first, *others = ways
    yield Row(f"921000 x 3 float32 in and out from Python: ms as {first}", [each[first] for each in passes])
    for way in others:
        yield Row(f"  as {way} / that", [each[way] / each[first] for each in passes])


CASES: dict[str, Callable[[], Iterator[Row]]] = {
    case.__name__: case for case in (batching, memory, reload, overload, embedding, int8, large, images)
}


def main() -> None:
    if len(CORES) < 2 or not set(sys.argv[1:]) <= set(CASES):
        sys.exit(f"usage: bin/bench [{' | '.join(CASES)}]..., on a machine with two cores or more")
    print(f"{BINARY.name}: median (least to most) of {PASSES} passes")
    missed = False
    for name in sys.argv[1:] or CASES:
        for row in CASES[name]():
            print(row, flush=True)
            missed |= not row.holds()
    sys.exit(missed)


if __name__ == "__main__":
    main()
