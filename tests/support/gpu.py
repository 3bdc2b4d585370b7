"""Where TensorRT's tests run: on test doubles, on a real driver under the TensorRT double, or on the real thing."""

import ctypes.util
import functools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from . import ROOT, hosts, models
from .server import run

DOUBLES = ROOT / "tests/doubles"
# Each flavour's headers, and the names of its library and its parser.
FLAVOURS = {
    "standard": ("TRT-Enterprise-11.4", "libnvinfer.so.11", "libnvonnxparser.so.11"),
    "rtx": ("TRT-RTX-1.7", "libtensorrt_rtx.so.1", "libtensorrt_onnxparser_rtx.so.1"),
}
STUBBED = "Runtime CudaEngine ExecutionContext Builder BuilderConfig NetworkDefinition OptimizationProfile HostMemory"


def has_driver():
    return ctypes.util.find_library("cuda") is not None


def stubs(includes):
    """A class for each interface, whose every method ends the process."""
    text = hosts.call(
        "c++",
        "-std=c++17",
        "-E",
        "-P",
        "-xc++",
        *includes,
        "-include",
        "NvInfer.h",
        "-include",
        "NvOnnxParser.h",
        "/dev/null",
    )

    def stub(namespace, base):
        body = re.search(rf"^class {base}\b[^;{{]*\{{(.*?)^\}};", text, re.S | re.M)[1]
        methods = [re.sub(r"\[\[.*?\]\]", "", each) for each in re.findall(r"virtual ([^;{}]*?)\s*=\s*0;", body)]
        lines = "".join(f"  {each} override {{ require(false, __func__), abort(); }}\n" for each in methods)
        return f"namespace {namespace} {{ struct Stub{base[1:]} : {base} {{\n{lines}}}; }}\n"

    return "".join(stub("nvinfer1::apiv", f"V{name}") for name in STUBBED.split()) + stub("nvonnxparser", "IParser")


@hosts.once_a_run
def doubles(folder):
    """A folder with a folder for the driver and one for each flavour."""
    packages = json.loads(hosts.call("cargo", "metadata", "--format-version=1", "--locked", "--quiet", cwd=ROOT))[
        "packages"
    ]
    headers = Path(next(each for each in packages if each["name"] == "trtx-sys")["manifest_path"]).with_name(
        "TensorRT-Headers"
    )
    compiler = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror"]
    for name in "cuda", *FLAVOURS:
        (folder / name).mkdir(parents=True, exist_ok=True)
    driver = folder / "cuda/libcuda.so.1"
    hosts.call(*compiler, DOUBLES / "cuda.cpp", "-Wl,-soname,libcuda.so.1", "-o", driver)
    # Both names, so that neither leads to a real driver.
    (folder / "cuda/libcuda.so").unlink(missing_ok=True)
    (folder / "cuda/libcuda.so").symlink_to(driver.name)

    def build(flavour):
        (version, library, parser), own = FLAVOURS[flavour], folder / flavour
        includes = "-isystem", headers / version, "-isystem", headers
        (own / "stubs.h").write_text(stubs(includes))
        hosts.call(
            *compiler,
            *includes,
            "-isystem",
            own,
            DOUBLES / "nvinfer.cpp",
            "-Wl,--no-as-needed",
            driver,
            "-o",
            own / library,
        )
        (own / parser).unlink(missing_ok=True)
        (own / parser).symlink_to(library)

    with ThreadPoolExecutor() as pool:
        list(pool.map(build, FLAVOURS))


@functools.cache
def real_rtx():
    done = run("fetch", "tensorrt-rtx")
    assert done.returncode == 0, done.stdout
    return done.stdout.splitlines()[-1]


def on_doubles(flavour="standard"):
    return {"LD_LIBRARY_PATH": doubles() / "cuda", "OARLOCK_TENSORRT": doubles() / flavour}


def _known(model, kind, a, b, dims):
    """Tells the double what the model computes."""
    sizes = [size if size.isdigit() else "-1" for size in dims.split(", ")]
    model.doc_string = f"double: {kind} {a} {b} {len(model.graph.input)} {len(sizes)} {' '.join(sizes)} end"
    return model


def affine(a=2, b=1, dims="N, 3", with_z=False, kind="affine"):
    inputs, last = (f", float[{dims}] z", "Add(sum, z)") if with_z else ("", "Identity(sum)")
    graph = f"(float[{dims}] x{inputs}) => (float[{dims}] y) {{ ax = Mul(x, a) sum = Add(ax, b) y = {last} }}"
    return _known(models.parse(graph, a=np.float32(a), b=np.float32(b)), kind, a, b, dims)


def nonzero():
    return _known(models.parse("(float[N, 64] x) => (int64[2, K] y) { y = NonZero(x) }"), "nonzero", 0, 0, "N, 64")


def head(rows):
    """Has the tensors of an image classifier, and is simple enough for the double."""
    graph = f"""(float[{rows}, 3, 224, 224] images) => (float[{rows}, 1000] output0) {{
        flat = Flatten(images) first = Slice(flat, start, end, axis) output0 = Add(first, b)
    }}"""
    return _known(
        models.parse(graph, start=[0], end=[1000], axis=[1], b=np.float32(1)), "head", 1, 1, f"{rows}, 3, 224, 224"
    )


def layers(dims="N, 64"):
    """Two dense layers, which every precision changes."""
    graph = f"(float[{dims}] x) => (float[{dims}] y) {{ h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }}"
    w, v = np.random.default_rng(0).normal(0, 0.2, (2, 64, 64)).astype(np.float32)
    return models.parse(graph, w=w, v=v)


def shapes(name, least, most):
    bounds = {"min": least, "max": most}
    return "".join(f'{bound}_input_shape {{ key: "{name}" value: "{sizes}" }}\n  ' for bound, sizes in bounds.items())
