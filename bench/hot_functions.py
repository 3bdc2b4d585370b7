"""Writes src/hot.ld, from Callgrind's list of what small requests run. Run it as `bin/bench --hot-functions`."""

import re
import subprocess
from pathlib import Path

import onnx

import calls
import servers
from calls import Wire
from load import Contender, packed
from processes import free_port, launched
from support import BINARY, ROOT, triton

HEAD = """\
/* Puts the functions of a small request side by side, on half as many pages, which saves about 5% of its time.
   `bin/bench --hot-functions` writes this file. A stale line does no harm. */
SECTIONS {
  .text.hot : {
"""


def called_often(call: Wire, folder: Path) -> list[str]:
    flag, port = triton.write(folder, {"m": (servers.linear_config(), onnx.load(servers.LINEAR))}), free_port()
    out = folder / "callgrind.out"
    valgrind = ["valgrind", "--tool=callgrind", "--instr-atstart=no", "--demangle=no", "--separate-recs=1"]
    valgrind += ["--compress-strings=no", f"--callgrind-out-file={out}"]
    with (
        launched([*valgrind, BINARY, flag, "--host=127.0.0.1", f"--port={port}"], port) as server,
        packed([call]) as file,
    ):
        subprocess.run(["callgrind_control", "-i", "on", str(server.pid)], check=True, capture_output=True)
        requests = Contender("", server, [call]).turn(file, 3)[0]
        subprocess.run(["callgrind_control", "-d", str(server.pid)], check=True, capture_output=True)
    counts: dict[str, int] = {}
    for name, count in re.findall(r"^cfn=(_[ZR]\S+)\ncalls=(\d+)", out.with_suffix(".out.1").read_text(), re.M):
        counts[name] = counts.get(name, 0) + int(count)
    return [name for name, count in counts.items() if count > requests / 4]


def write() -> None:
    symbols = set(subprocess.check_output(["nm", BINARY], text=True).split())
    patterns: dict[str, None] = {}
    for call in calls.kserve_json(), calls.paddle_json(), calls.brpc(), calls.kserve_grpc():
        with servers.scratch() as folder:
            # The hashes in a name change with every compiler.
            own = (
                re.sub(r"17h[0-9a-f]{16}E.*|\.llvm\..*", "", name)
                for name in called_often(call, folder)
                if name in symbols
            )
            patterns |= dict.fromkeys(sorted(re.sub(r"Cs[0-9A-Za-z]+_", "Cs*_", name) for name in own))
    lines = "".join(f"    *(.text.{pattern}*)\n" for pattern in patterns)
    (ROOT / "src/hot.ld").write_text(f"{HEAD}{lines}  }}\n}} INSERT BEFORE .text;\n")
