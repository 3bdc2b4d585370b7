"""check_links.py FILE...: fails if one needs more of a system than docs/install.md says."""

import re
import subprocess
import sys
from collections.abc import Iterator

LIBRARIES = re.compile(r"(libc|libm|libdl|librt|libpthread|libstdc\+\+|libgcc_s|ld-linux[-\w]*)\.so\.\d+")
# Those of Red Hat 8 and Debian 10.
NEWEST = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 25), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}


def faults(file: str) -> Iterator[str]:
    text = subprocess.check_output(["objdump", "--private-headers", file], text=True)
    yield from (f"links {name}" for name in re.findall(r"NEEDED +(\S+)", text) if not LIBRARIES.fullmatch(name))
    paths = [path for line in re.findall(r"R(?:UN)?PATH +(\S+)", text) for path in line.split(":")]
    yield from (f"looks for libraries in {path}" for path in paths if path and not path.startswith("$ORIGIN"))
    for family, version in re.findall(r" ([A-Z]+)_([\d.]+)$", text.partition("Version References")[2], re.M):
        if tuple(map(int, version.split("."))) > NEWEST[family]:
            yield f"needs {family}_{version}"


if __name__ == "__main__":
    sys.exit("\n".join(f"error: {file} {fault}" for file in sys.argv[1:] for fault in faults(file)) or 0)
