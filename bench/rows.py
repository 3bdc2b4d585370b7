"""What every benchmark shares: its rows of figures, and the cores that it runs on."""

import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

PASSES = 3
SECONDS = 5
CORES = sorted(os.sched_getaffinity(0))


@dataclass
class Row:
    name: str
    passes: list[float]
    at_least: float | None = None
    at_most: float | None = None

    def holds(self) -> bool:
        value = statistics.median(self.passes)
        return (self.at_least is None or value >= self.at_least) and (self.at_most is None or value <= self.at_most)

    def __str__(self) -> str:
        target = f">= {self.at_least}" if self.at_least else f"<= {self.at_most}" if self.at_most else ""
        figure = f"{statistics.median(self.passes):.4g} ({min(self.passes):.4g} to {max(self.passes):.4g})"
        return f"{self.name:68} {figure:28} {target} {'' if self.holds() else 'MISSED'}".rstrip()


@contextmanager
def on_cores(cores: list[int]) -> Iterator[None]:
    """Processes and threads that start inside stay there."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
