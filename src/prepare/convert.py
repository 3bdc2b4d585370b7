"""Runs paddle2onnx's converter: python convert.py LIBRARY PROGRAM PARAMETERS OUTPUT.

It calls the library's C++ entry point, not its Python module. The module imports all of Paddle and is built for one
Python version; this way one pinned wheel works under any CPython, whose only job is to supply the symbols.
"""

import ctypes
import os
import sys

EXPORT = "_ZN11paddle2onnx6ExportEPKcS1_PPcPiibbbbbPNS_8CustomOpEiS1_S3_S4_S1_PbbS3_i"
OPSET = 16


def open_library(path: bytes) -> ctypes.CDLL:
    # ctypes alone would bind every symbol now, and another Python version lacks some that are never called.
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    libc.dlerror.restype = ctypes.c_char_p
    handle = libc.dlopen(path, os.RTLD_LAZY)
    if not handle:
        print(os.fsdecode(libc.dlerror()))
        sys.exit(3)
    return ctypes.CDLL(os.fsdecode(path), handle=handle)


def main() -> None:
    library, program, parameters, output = map(os.fsencode, sys.argv[1:])
    export = open_library(library)[EXPORT]
    export.restype = ctypes.c_bool
    model, length = ctypes.c_void_p(), ctypes.c_int()
    calibration, calibration_length, used_external = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_bool()
    converted = export(
        program,
        parameters,
        ctypes.byref(model),
        ctypes.byref(length),
        OPSET,
        True,  # raise the opset if an operator needs it
        False,  # verbose
        True,  # check the result
        True,  # allow experimental operators
        True,  # optimise
        None,  # custom operators
        0,
        b"onnxruntime",
        ctypes.byref(calibration),
        ctypes.byref(calibration_length),
        output + b".data",  # for weights over protobuf's 2 GB
        ctypes.byref(used_external),
        False,  # FP16
        None,
        0,
    )
    if not converted or length.value <= 0:
        sys.exit("the converter gave no model")
    # The name appears only for a whole file, since the caller may never learn the exit status.
    with open(output + b".part", "wb") as file:
        file.write(ctypes.string_at(model, length.value))
    os.rename(output + b".part", output)


if __name__ == "__main__":
    main()
