"""make_wheel.py STAGE FOLDER: makes the wheel from python/ and an unpacked tarball, and prints its path."""

import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

PYTHON = Path(__file__).resolve().parents[1] / "python"
# ONNX Runtime has no wheel for an older Python. `serving` then fetches the library itself.
ENGINE = 'onnxruntime>={version},<2; python_version >= "3.11"'


def metadata(stage: Path) -> dict[str, list[str]]:
    project = tomllib.loads((PYTHON / "pyproject.toml").read_text())["project"]
    engine = next(stage.glob("lib/onnxruntime/libonnxruntime.so.*.*")).name.removeprefix("libonnxruntime.so.")
    return {
        "Metadata-Version": ["2.4"],
        "Name": [project["name"]],
        "Version": subprocess.check_output([stage / "bin/serving", "--version"], text=True).split()[1:],
        "Summary": ["The Oarlock model-serving runtime: the `serving` command, and Python ops and pipelines for it"],
        "License-Expression": ["Apache-2.0"],
        "License-File": ["LICENSE", "rust-crates.txt"],
        "Requires-Python": [project["requires-python"]],
        "Requires-Dist": [*project["dependencies"], ENGINE.format(version=engine)],
    }


def main(stage: Path, out: Path) -> None:
    fields, tag = metadata(stage), f"py3-none-manylinux_2_28_{platform.machine()}"
    name = f"oarlock-{fields['Version'][0]}"
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        info, scripts = root / f"{name}.dist-info", root / f"{name}.data/scripts"
        shutil.copytree(PYTHON / "oarlock", root / "oarlock", ignore=shutil.ignore_patterns("__pycache__"))
        for folder, files in (scripts, ["bin/serving"]), (info / "licenses", ["LICENSE", "licences/rust-crates.txt"]):
            folder.mkdir(parents=True)
            for file in files:
                shutil.copy(stage / file, folder)
        (info / "METADATA").write_text("".join(f"{key}: {value}\n" for key in fields for value in fields[key]))
        (info / "WHEEL").write_text(f"Wheel-Version: 1.0\nGenerator: oarlock\nRoot-Is-Purelib: false\nTag: {tag}\n")
        subprocess.run([sys.executable, "-m", "wheel", "pack", root, "--dest-dir", out], check=True, stdout=sys.stderr)
    print(out / f"{name}-{tag}.whl")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
