"""The installed C libraries, and programs that are built against them."""

import functools
import shutil
import subprocess
import sysconfig

from . import OWN_WORK, ROOT
from .server import environment

SITE_PACKAGES = sysconfig.get_path("purelib")
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
C = ["cc", "-std=c99", *STRICT]
CPP = ["c++", "-std=c++17", "-pthread", *STRICT]
ASAN = ["-fsanitize=address", "-g"]


def call(*command, cwd=None, seconds=120, **env):
    """Runs a command that must succeed, and returns all its output."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": seconds}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment(**env), **options)
    assert done.returncode == 0, f"{command[0]} ended with {done.returncode}:\n{done.stdout}"
    return done.stdout


@functools.cache
def prefix():
    """It has no ONNX Runtime of its own, so hosts find the one in the tests' cache."""
    folder = OWN_WORK / "prefix"
    shutil.rmtree(folder, ignore_errors=True)
    call(ROOT / "bin/install", folder, "--nofetch", seconds=1200)
    return folder


def build(compiler, output, *inputs):
    """Links the shared library."""
    lib = prefix() / "lib"
    call(*compiler, f"-I{ROOT}/include", *inputs, "-o", output, f"-L{lib}", "-loarlock", f"-Wl,-rpath,{lib}")
    return output


def plugin(output, *inputs):
    call(*C, "-shared", "-fPIC", f"-I{ROOT}/include", *inputs, "-o", output)
    return output
