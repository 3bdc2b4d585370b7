"""The installed C libraries, and programs that are built against them."""

import functools
import os
import shutil
import subprocess
import sysconfig
import uuid

from . import ROOT, WORK
from .downloads import one_at_a_time
from .server import environment

SITE_PACKAGES = sysconfig.get_path("purelib")
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
C = ["cc", "-std=c99", *STRICT]
CPP = ["c++", "-std=c++17", "-pthread", *STRICT]
ASAN = ["-fsanitize=address", "-g1"]
RUN = os.environ.get("PYTEST_XDIST_TESTRUNUID") or uuid.uuid4().hex


def call(*command, cwd=None, seconds=120, **env):
    """Runs a command that must succeed, and returns all its output."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": seconds}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment(**env), **options)
    assert done.returncode == 0, f"{command[0]} ended with {done.returncode}:\n{done.stdout}"
    return done.stdout


def once_a_run(fill):
    """Turns `fill(folder)` into a function that returns the folder, which all processes of one test run share."""

    @one_at_a_time
    @functools.wraps(fill)
    def filled():
        folder, stamp = WORK / fill.__name__, WORK / f"{fill.__name__}.run"
        if not stamp.exists() or stamp.read_text() != RUN:
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            stamp.write_text(RUN)
        return folder

    return filled


@once_a_run
def prefix(folder):
    """It has no ONNX Runtime of its own, so hosts find the one in the tests' cache."""
    call(ROOT / "bin/install", folder, "--nofetch", seconds=1200)


def build(compiler, output, *inputs):
    """Links the shared library."""
    lib = prefix() / "lib"
    call(*compiler, f"-I{ROOT}/include", *inputs, "-o", output, f"-L{lib}", "-loarlock", f"-Wl,-rpath,{lib}")
    return output


@once_a_run
def scenarios(folder):
    """The program of tests/hosts, as `plain` and `sanitized`. Its files compile as one, to parse the headers once."""
    first, *others = sorted((ROOT / "tests/hosts").glob("*.cpp"))
    included = [word for file in others for word in ("-include", file)]
    folder.mkdir()
    build(CPP, folder / "plain", *included, first)
    build([*CPP, *ASAN], folder / "sanitized", *included, first)


def plugin(output, *inputs):
    call(*C, "-shared", "-fPIC", f"-I{ROOT}/include", *inputs, "-o", output)
    return output
