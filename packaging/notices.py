"""Prints the licence of every crate that is linked into `serving`. Crates that share a text share its one copy."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path

LICENCE_FILE = re.compile(r"licen[cs]e|copying|copyright|notice|unlicense|patents", re.I)


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


def main() -> None:
    tree = cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none", "--format={p}")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    users = defaultdict(list)
    for package in json.loads(cargo("metadata", "--format-version=1"))["packages"]:
        # The TensorRT shim is compiled from the headers in trtx-sys.
        is_used = (package["name"], f"v{package['version']}") in linked or package["name"] == "trtx-sys"
        if not is_used or package["source"] is None:
            continue
        # A -sys crate keeps its C library, with that library's own licence, in vendor/.
        folder = Path(package["manifest_path"]).parent
        files = sorted([*folder.iterdir(), *folder.glob("vendor/*")])
        texts = [path.read_text(errors="replace") for path in files if LICENCE_FILE.match(path.name) and path.is_file()]
        source = f"The crate ships no licence file; its source is at {package['repository']}."
        for text in texts or [source]:
            users[text.strip()].append(f"{package['name']} {package['version']} ({package['license'] or 'see below'})")
    print("`serving` and liboarlock hold Rust's standard library (MIT OR Apache-2.0), and these crates.")
    print("This software is based in part on the work of the Independent JPEG Group.")
    for text, crates in sorted(users.items(), key=lambda pair: (pair[1], pair[0])):
        print("", "=" * 100, *crates, "-" * 100, text, sep="\n")


if __name__ == "__main__":
    main()
