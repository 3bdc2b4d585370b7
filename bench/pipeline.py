"""Paddle's `simple_web_service` on its own pipeline and on ours.

Paddle's listens on every interface, so this file runs itself in a network namespace that has only loopback.
"""

import fcntl
import pickle
import re
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import calls
from load import Contender, race
from overhead import answered
from processes import launched
from rows import Costs, Result, Row, ratios
from servers import scratch
from support import BINARY, downloads
from support.pipelines import ENVIRONMENT, HOUSE_TEXT

PORTS = {"paddle": 18082, "oarlock": 18083}
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def quiet_example(folder: Path, side: str, workers: int) -> None:
    """With no logging for each request, in the script or in Paddle's server."""
    script, config = downloads.simple_web_service(folder) / "web_service.py", folder / "config_cpu.yml"
    text = re.sub(r"_LOGGER\.\w+\(.*?\)\)\n", "pass\n", script.read_text(), flags=re.S)
    text = text.replace("import logging\n", "import logging\nlogging.disable(logging.ERROR)\n")
    script.write_text(text.replace("paddle_serving_server.web_service", "oarlock") if side == "oarlock" else text)
    config.write_text(config.read_text().replace("worker_num: 1\n", f"worker_num: {workers}\n"))


def measure() -> dict[int, list[Costs]]:
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    call = calls.http("/uci/prediction", {"key": ["x"], "value": [HOUSE_TEXT]}, calls.PRICE_TEXT)
    command = [downloads.paddle2_python(), "web_service.py", "config_cpu.yml"]
    env = {**ENVIRONMENT, "OARLOCK_FLAGS": f"--host=127.0.0.1 --port={PORTS['oarlock']}"}
    results = {}
    for workers in 1, 32:
        with scratch() as folder:
            for side in PORTS:
                quiet_example(folder / side, side, workers)
            with (
                launched(command, PORTS["paddle"], folder / "paddle") as theirs,
                launched(command, PORTS["oarlock"], folder / "oarlock", **env) as ours,
            ):
                named = ("Paddle's pipeline", theirs), ("Oarlock", ours)
                both = [
                    Contender(f"worker_num {workers}: {name}", answered(each, call), [call], 32) for name, each in named
                ]
                both[0].rival, both[1].rival = ours, theirs
                race(both, 1)
        results[workers] = [each.costs for each in both]
    return results


def pipeline() -> Iterator[Result]:
    # These need the network.
    downloads.paddle2_python()
    with scratch() as folder:
        downloads.simple_web_service(folder)
    subprocess.run([BINARY, "fetch", "paddle2onnx"], check=True, capture_output=True)
    printed = subprocess.check_output(["unshare", "--map-root-user", "--net", sys.executable, __file__], timeout=600)
    for workers, (theirs, ours) in pickle.loads(printed).items():
        yield from (theirs, ours)
        yield Row(f"simple_web_service, worker_num {workers}: our rate / Paddle's", ratios(ours.rate, theirs.rate), 10)


if __name__ == "__main__":
    pickle.dump(measure(), sys.stdout.buffer)
