"""Contenders take turns under the native load generator, which has the last core."""

import statistics
import struct
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field

from calls import Wire
from processes import Running
from rows import CORES, PASSES, Costs, on_cores
from support import BINARY

NATIVE = BINARY.parent / "examples/bench"
# Short turns let the machine's moods fall on all alike.
TURNS = 4


@dataclass
class Contender:
    name: str
    server: Running
    calls: list[Wire]
    connections: int = 1
    depth: int = 1
    costs: Costs = field(init=False)

    def __post_init__(self) -> None:
        self.costs = Costs(self.name)

    def turn(self, file: str, seconds: float) -> list[float]:
        """Answers, seconds, p50, p99, and the server's CPU seconds."""
        command = [
            NATIVE,
            "load",
            self.calls[0].protocol,
            self.server.port,
            self.connections,
            self.depth,
            seconds,
            file,
        ]
        before = self.server.cpu_seconds()
        printed = subprocess.check_output(list(map(str, command)))
        return [*map(float, printed.split()), self.server.cpu_seconds() - before]


def race(contenders: Iterable[Contender], seconds: float = 0.3, cores: list[int] = CORES[-1:]) -> None:
    """Fills in each one's costs. `seconds` is the length of a turn."""
    with ExitStack() as stack, on_cores(cores):
        entries = [(each, stack.enter_context(tempfile.NamedTemporaryFile())) for each in contenders]
        for contender, file in entries:
            for part in (part for call in contender.calls for part in (call.request, call.expected)):
                file.writelines([struct.pack("<Q", len(part)), part])
            file.flush()
            contender.turn(file.name, seconds)
        for _ in range(PASSES):
            turns = [[contender.turn(file.name, seconds) for contender, file in entries] for _ in range(TURNS)]
            for (contender, _file), own in zip(entries, zip(*turns, strict=True), strict=True):
                counts, times, p50s, p99s, cpus = zip(*own, strict=True)
                costs = contender.costs
                costs.rate.append(sum(counts) / sum(times))
                costs.p50_us.append(statistics.median(p50s) * 1e6)
                costs.p99_us.append(statistics.median(p99s) * 1e6)
                costs.cpu_us.append(sum(cpus) / sum(counts) * 1e6)
                costs.mebibytes.append(contender.server.mebibytes())


def cheapest(contenders: Iterable[Contender]) -> Costs:
    """Of one server's settings, the best."""
    return min((each.costs for each in contenders), key=lambda costs: statistics.median(costs.cpu_us))
