"""Rewrites an ONNX model in a lower precision: python precision.py PACKAGES MODE INPUT OUTPUT [SAMPLE...].

The inputs and outputs keep their types. INPUT is a private copy, beside which the tools may write.
"""

import os
import sys
from typing import Any, NoReturn

sys.path.insert(0, sys.argv[1])
try:
    import numpy as np
    import onnx
    from onnxruntime import quantization
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel
except ImportError as error:
    print(error)
    sys.exit(3)

# Ranges for each channel need opset 13.
LEAST_OPSET = 13
# Protobuf's limit is 2 GiB.
LARGEST_WHOLE = 1800 << 20


def refuse(reason: str) -> NoReturn:
    print(" ".join(reason.split()))
    sys.exit(4)


class Samples:
    """Feeds the calibrator one file at a time, each checked against the model's inputs."""

    def __init__(self, model: Any, files: list[str]) -> None:
        weights = {weight.name for weight in model.graph.initializer}
        self.inputs = {each.name: each.type.tensor_type for each in model.graph.input if each.name not in weights}
        self.files = iter(files)

    def get_next(self) -> dict[str, Any] | None:
        file = next(self.files, None)
        if file is None:
            return None
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {next(iter(self.inputs)): loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:
            refuse(f"the sample {file} cannot be read; save plain arrays with numpy.savez: {error}")
        if set(arrays) != set(self.inputs):
            advice = f"name each array, as in numpy.savez(file, {next(iter(self.inputs))}=...)"
            refuse(f"the sample {file} has {sorted(arrays)}, but the model takes {sorted(self.inputs)}; {advice}")
        return {name: self.fitted(file, name, array) for name, array in arrays.items()}

    def fitted(self, file: str, name: str, array: Any) -> Any:
        wanted = self.inputs[name]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(wanted.elem_type)
        dims = [dim.dim_value if dim.dim_value > 0 else -1 for dim in wanted.shape.dim]
        if array.ndim == len(dims) - 1:
            array = array[None]
        fits = array.ndim == len(dims) and all(dim in (-1, size) for dim, size in zip(dims, array.shape, strict=True))
        if (wanted.HasField("shape") and not fits) or not np.can_cast(array.dtype, dtype, "same_kind"):
            came = f"{array.dtype} {list(array.shape)}"
            refuse(f"{name!r} in the sample {file} is {came}, but the model takes {dtype} {dims}")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            refuse(f"{name!r} in the sample {file} has a NaN or an infinity, which would spoil the ranges; remove it")
        return array.astype(dtype)


def is_large(model: Any) -> bool:
    return sum(len(weight.raw_data) for weight in model.graph.initializer) > LARGEST_WHOLE


def to_fp16(model: Any) -> Any:
    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=is_large(model)))
    # The casts are added at the end, and TensorRT's parser wants nodes in order.
    converted.topological_sort()
    return converted.model


def to_int8(model: Any, mode: str, scratch: str, samples: list[str]) -> Any:
    # Without VNNI, products of full 8-bit values overflow on x86.
    options = {
        "per_channel": True,
        "reduce_range": mode != "int8-tensorrt",
        "use_external_data_format": is_large(model),
    }
    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if mode == "int8-dynamic":
        # A dynamically quantised convolution is slower than a plain one.
        quantization.quantize_dynamic(model, scratch, ["MatMul", "Gather", "Attention", "LSTM"], **options)
    else:
        if opset < LEAST_OPSET:
            model = onnx.version_converter.convert_version(model, LEAST_OPSET)
        operators = ["Conv", "MatMul", "Gemm"]
        if mode == "int8-tensorrt":
            # It takes only symmetric INT8, and quantises biases and outputs itself as it fuses.
            extra = {"ActivationSymmetric": True, "QuantizeBias": False, "DedicatedQDQPair": True}
            options["extra_options"] = {**extra, "OpTypesToExcludeOutputQuantization": operators}  # type: ignore[assignment]
        else:
            options["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(model, scratch, Samples(model, samples), op_types_to_quantize=operators, **options)
    result = onnx.load(scratch)
    if not any("Quantize" in node.op_type or "Dequantize" in node.op_type for node in result.graph.node):
        advice = "add --use_calib and --calib_dir, which cover convolutions too, or " if mode == "int8-dynamic" else ""
        refuse(f"the model has no operator that {mode} quantises; {advice}use --precision=fp32")
    return result


def main() -> None:
    mode, source, output, *samples = sys.argv[2:]
    model = onnx.load(source)
    result = to_fp16(model) if mode == "fp16" else to_int8(model, mode, f"{source}.int8", samples)
    result.metadata_props.add(key="oarlock.precision", value=mode)
    # The name appears only for a whole file, since the caller may never learn the exit status.
    onnx.save(
        result, f"{output}.part", format="protobuf", save_as_external_data=is_large(result), location="model.data"
    )
    os.rename(f"{output}.part", output)


if __name__ == "__main__":
    main()
