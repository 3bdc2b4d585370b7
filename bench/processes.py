"""A server under test: started on the first core, and measured with all its descendants."""

import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rows import CORES, on_cores
from support.server import environment

LONGEST_START = 120


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass
class Running:
    pid: int
    port: int
    started: float

    def family(self) -> list[int]:
        pids = [self.pid]
        for pid in pids:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                with suppress(OSError):
                    pids += map(int, children.read_text().split())
        return pids

    @contextmanager
    def paused(self) -> Iterator[None]:
        family = self.family()
        for pid in family:
            os.kill(pid, signal.SIGSTOP)
        yield
        for pid in family:
            os.kill(pid, signal.SIGCONT)

    def cpu_seconds(self) -> float:
        """By each process's CPU clock, which also counts its threads that have ended."""
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.family())

    def mebibytes(self, file: str = "smaps_rollup", field: str = "Pss") -> float:
        """By default a page that several processes share is divided among them."""
        texts = (Path(f"/proc/{pid}/{file}").read_text() for pid in self.family())
        return sum(int(size) for text in texts for size in re.findall(rf"^{field}:\s+(\d+)", text, re.M)) / 1024


@contextmanager
def launched(
    command: Sequence[object], port: int, cwd: Path | None = None, cores: list[int] = CORES[:1], **env: object
) -> Iterator[Running]:
    """Yields once the port takes connections."""
    # Without cached bytecode the Python peers would start several times slower.
    variables = environment(**env, PYTHONDONTWRITEBYTECODE="")
    with tempfile.TemporaryFile("w+") as log:
        with on_cores(cores):
            started, words = time.perf_counter(), list(map(str, command))
            process = subprocess.Popen(words, cwd=cwd, env=variables, stdout=log, stderr=log, start_new_session=True)
        running = Running(process.pid, port, started)
        try:
            while not is_listening(port):
                if process.poll() is not None or time.perf_counter() > started + LONGEST_START:
                    log.seek(0)
                    raise RuntimeError(f"{words[0]} did not start:\n{log.read()}")
                time.sleep(0.001)
            yield running
        finally:
            for pid in running.family() if process.returncode is None else []:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()
