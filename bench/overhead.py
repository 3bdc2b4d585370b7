"""What a server costs around a model that costs nearly nothing."""

import mmap
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import calls
import servers
from calls import Wire
from load import Contender, cheapest, peak_mebibytes, race
from processes import LONGEST_START, Running
from rows import BASELINE, CORES, PASSES, Result, Row, on_cores, ratios
from support import BINARY, HOUSE, models, triton

CONNECTIONS = (1, "1 connection"), (32, "32 connections")
PROCESSES = 6
POINTS = 921_000
IDENTITY = {"m": (triton.config(0, dims=[-1, 3], more=triton.parameters(intra_op_thread_count=1)), models.identity())}
BENTOML = calls.http("/predict", {"x": HOUSE}, calls.PRICE_TEXT)


def answered(server: Running, call: Wire) -> Running:
    """Waits for the first right answer."""
    while time.perf_counter() < server.started + LONGEST_START:
        with suppress(OSError), socket.create_connection(("127.0.0.1", server.port), LONGEST_START) as line:
            line.sendall(call.request)
            reply = line.recv(4096)
            while reply.startswith(b"HTTP/1.1 200") and call.expected not in reply and (more := line.recv(4096)):
                reply += more
            if call.expected in reply:
                return server
            if reply.startswith(b"HTTP/1.1 500"):
                raise ValueError(reply)
        time.sleep(0.001)
    raise TimeoutError("a server never answered")


def small() -> Iterator[Result]:
    json, grpc, packed = calls.kserve_json(), calls.kserve_grpc(), calls.mosec()
    own = {"KServe JSON": json, "KServe gRPC": grpc, "Paddle JSON": calls.paddle_json(), "brpc": calls.brpc()}
    with ExitStack() as stack:
        start = stack.enter_context
        ours, ways = start(servers.oarlock()), ("batched", "in-place")
        # Each with its settings, of which the best counts.
        others = {
            "Bare, JSON": (json, [start(servers.bare("json", way)) for way in ways]),
            "Bare, gRPC": (grpc, [start(servers.bare("grpc", way)) for way in ways]),
            "Triton, Python backend": (json, [answered(start(servers.tritonserver(on)), json) for on in (True, False)]),
            "mosec": (packed, [answered(start(servers.mosec(batch=size)), packed) for size in (1, 32)]),
            "MLServer": (json, [answered(start(servers.mlserver()), json)]),
            "BentoML": (BENTOML, [answered(start(servers.bentoml()), BENTOML)]),
        }
        if os.environ.get("TRITONSERVER"):
            others["Triton, ONNX backend"] = json, [start(servers.tritonserver(on, True)) for on in (True, False)]
        for count, connections in CONNECTIONS:
            entries = {**{f"Oarlock, {name}": (call, [ours]) for name, call in own.items()}, **others}
            groups = {
                name: [Contender(f"{connections}: {name}", server, [call], count) for server in settings]
                for name, (call, settings) in entries.items()
            }
            if count > 1:
                groups["deep"] = [Contender("1 connection, 64 in flight: Oarlock, brpc", ours, [own["brpc"]], depth=64)]
            race([each for group in groups.values() for each in group])
            best = {name: cheapest(group) for name, group in groups.items()}
            yield from best.values()
            for name in own:
                bare = best["Bare, gRPC" if "gRPC" in name else "Bare, JSON"]
                yield Row(
                    f"{connections}, {name}: CPU / bare",
                    ratios(best[f"Oarlock, {name}"].cpu_us, bare.cpu_us),
                    at_most=1.1 if (count, name) == (1, "KServe JSON") else 1.25,
                )
            plain = best["Oarlock, KServe JSON"]
            for peer, most in ("Triton, Python backend", 0.25), ("mosec", 0.5):
                yield Row(
                    f"{connections}, KServe JSON: CPU / {peer}",
                    ratios(plain.cpu_us, best[peer].cpu_us),
                    at_most=most,
                )
        yield Row("brpc with 64 in flight: rate / HTTP/1.1 on 32 connections", ratios(best["deep"].rate, plain.rate), 3)
    if BASELINE:
        yield from against(BASELINE, own)


def against(baseline: Path, own: dict[str, Wire]) -> Iterator[Result]:
    """Two processes of one build differ by a few percent, so each build's figure is the mean of several."""
    with ExitStack() as stack:
        running = [stack.enter_context(servers.oarlock(binary=build)) for build in [BINARY, baseline] * PROCESSES]
        for (count, connections), (name, call) in product(CONNECTIONS, own.items()):
            race(contenders := [Contender(name, server, [call], count) for server in running], 0.1)
            costs = np.reshape([each.costs.cpu_us for each in contenders], (PROCESSES, 2, PASSES)).mean(axis=0)
            yield Row(f"{connections}, {name}: CPU / the baseline's", ratios(*costs.tolist()))


def points(count: int) -> Any:
    return np.random.default_rng(0).normal(size=(count, 3)).astype(np.float32)


@contextmanager
def regions(server: Running, x: Any) -> Iterator[None]:
    """Registers x, and y, which must hold the same in the end."""
    paths = {name: Path(f"/dev/shm/oarlock-bench-{os.getpid()}-{server.port}-{name}") for name in "xy"}
    try:
        for name, path in paths.items():
            path.write_bytes(x.tobytes() if name == "x" else bytes(x.nbytes))
            region = {"key": f"/{path.name}", "byte_size": x.nbytes}
            triton.plain(server.port, "POST", f"/v2/systemsharedmemory/region/{name}/register", region)
        yield
        with paths["y"].open("r+b") as file:
            if mmap.mmap(file.fileno(), 0)[:] != x.tobytes():
                raise ValueError("shared memory holds a wrong answer")
    finally:
        for path in paths.values():
            path.unlink(missing_ok=True)


def tensor() -> Iterator[Result]:
    x = points(POINTS)
    own = {
        "brpc, raw": calls.brpc(x, x, is_raw=True),
        "HTTP, raw": calls.kserve_binary(x),
        "gRPC, raw": calls.kserve_grpc(x, x),
        "brpc, float_data": calls.brpc(x, x),
        "gRPC, fp32_contents": calls.kserve_grpc(x, x, is_raw=False),
        "shared memory": calls.kserve_shared(x),
    }
    with servers.oarlock(IDENTITY) as ours, servers.echo(x.nbytes) as echo, regions(ours, x), ExitStack() as stack:
        entries = {name: Contender(f"11 MB: Oarlock, {name}", ours, [call]) for name, call in own.items()}
        if BASELINE:
            baseline = stack.enter_context(servers.oarlock(IDENTITY, BASELINE))
            stack.enter_context(regions(baseline, x))
            entries |= {
                f"baseline, {name}": Contender(f"11 MB: Baseline, {name}", baseline, [call])
                for name, call in own.items()
            }
        entries["the echo"] = Contender("11 MB: socket echo", echo, [Wire("echo", x.tobytes(), x.tobytes())])
        race(entries.values())
    yield from (each.costs for each in entries.values())
    bases = [*["the echo"] * 3, "brpc, raw", "gRPC, raw", "the echo"]
    for name, base, most in zip(own, bases, [1.5, 1.25, 2, 1.3, 1.3, 0.35], strict=True):
        yield Row(
            f"11 MB, {name}: CPU / {base}", ratios(entries[name].costs.cpu_us, entries[base].costs.cpu_us), at_most=most
        )
        if BASELINE:
            costs = (entries[each].costs.cpu_us for each in (name, f"baseline, {name}"))
            yield Row(f"11 MB, {name}: CPU / the baseline's", ratios(*costs))


def footprint() -> Iterator[Result]:
    json = calls.kserve_json()
    entries: dict[str, tuple[Callable[[], servers.Launch], Wire]] = {
        "Oarlock": (servers.oarlock, json),
        "Triton, Python backend": (servers.tritonserver, json),
        "mosec": (servers.mosec, calls.mosec()),
        "MLServer": (servers.mlserver, json),
        "BentoML": (servers.bentoml, BENTOML),
    }
    if os.environ.get("TRITONSERVER"):
        entries["Triton, ONNX backend"] = lambda: servers.tritonserver(is_native=True), json

    def once(launch: Callable[[], servers.Launch], call: Wire) -> tuple[float, float]:
        with on_cores(CORES[-1:]), launch() as server:
            answered(server, call)
            seconds = time.perf_counter() - server.started
            time.sleep(0.5)
            return seconds, server.mebibytes()

    # The first round fills the caches.
    rounds = [{name: once(*entry) for name, entry in entries.items()} for _ in range(PASSES + 1)][1:]
    for index, what in enumerate(["seconds from start to first answer", "idle MiB"]):
        figures = {name: [each[name][index] for each in rounds] for name in entries}
        yield from (Row(f"{name}: {what}", passes) for name, passes in figures.items())
        ours = figures.pop("Oarlock")
        yield Row(f"Ours / the best peer's: {what}", ratios(ours, list(map(min, *figures.values()))), at_most=1)


def scale() -> Iterator[Result]:
    def compared(what: str, usual: Contender, tenfold: Contender, units: int = 1) -> Iterator[Result]:
        race([usual, tenfold], 0.3 if units == 1 else 1)
        yield from (usual.costs, tenfold.costs)
        yield Row(what, [each / units for each in ratios(tenfold.costs.cpu_us, usual.costs.cpu_us)], at_most=1.3)

    with servers.oarlock() as one:
        for name, call in ("JSON", calls.kserve_json()), ("gRPC", calls.kserve_grpc()), ("brpc", calls.brpc()):
            usual, tenfold = (
                Contender(f"Connections: Oarlock, {name}, {count}", one, [call], count) for count in (32, 320)
            )
            yield from compared(f"320 connections, {name}: CPU / that with 32", usual, tenfold)
    for name, call in ("JSON", calls.kserve_json()), ("gRPC", calls.kserve_grpc()):
        with servers.bare(name.lower(), "batched") as bare:
            usual, tenfold = (Contender(name, bare, [call], count) for count in (32, 320))
            race([usual, tenfold])
            yield Row(f"  the same for the bare server, {name}", ratios(tenfold.costs.cpu_us, usual.costs.cpu_us))
    # With merging, one model runs once for all 32 connections, and a hundred cannot.
    for setting, merges in ("merging off", False), ("merging on", True):
        linear = servers.linear_config(merges=merges), onnx.load(servers.LINEAR)
        hundred = {f"m{index}": linear for index in range(100)}
        with servers.oarlock({"m0": linear}) as one, servers.oarlock(hundred) as many:
            usual = Contender(f"Models in turn: Oarlock, {setting}, 1", one, [calls.kserve_json("m0")], 32)
            tenfold = Contender(
                f"Models in turn: Oarlock, {setting}, 100", many, list(map(calls.kserve_json, hundred)), 32
            )
            yield from compared(f"100 models, {setting}: CPU / that with one", usual, tenfold)
    x, large = points(POINTS), points(10 * POINTS)
    forms: dict[str, Callable[[Any], Wire]] = {
        "brpc": lambda x: calls.brpc(x, x, is_raw=True),
        "HTTP": calls.kserve_binary,
        "gRPC": lambda x: calls.kserve_grpc(x, x),
    }
    for name, form in forms.items():
        with servers.oarlock(IDENTITY) as one, servers.oarlock(IDENTITY) as other:
            usual, tenfold = (
                Contender(f"Tensor sizes: Oarlock, {name}, 11 MB", one, [form(x)]),
                Contender(f"Tensor sizes: Oarlock, {name}, 110 MB", other, [form(large)]),
            )
            peak = peak_mebibytes(tenfold)
            yield from compared(f"110 MB, {name}: CPU for a byte / that of 11 MB", usual, tenfold, 10)
            yield Row(
                f"110 MB, {name}: peak memory / the tensor",
                [peak * 2**20 / large.nbytes],
                at_most=4,
            )
