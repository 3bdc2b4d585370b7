"""Fetches an example's models from Hugging Face: python from_hub.py detect|ocr|classify FOLDER."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper
from safetensors.numpy import load_file

RESNET = "microsoft/resnet-50"
OCR = {"det": "PaddlePaddle/PP-OCRv4_mobile_det", "rec": "PaddlePaddle/PP-OCRv4_mobile_rec"}
BATCH_NORM_EPSILON = 1e-5


def fetch_ocr(folder: Path, parts: list[str]) -> None:
    for part in parts:
        (folder / part).mkdir()
        for name in "inference.json", "inference.pdiparams", "inference.yml":
            shutil.copy(hf_hub_download(OCR[part], name), folder / part / name)


def fetch_resnet(folder: Path) -> None:
    """The hub has only its weights, so the graph is written here, which spares an install of PyTorch."""
    config = json.loads(Path(hf_hub_download(RESNET, "config.json")).read_text())
    weights = load_file(hf_hub_download(RESNET, "model.safetensors"))
    nodes: list[onnx.NodeProto] = []
    constants: list[onnx.TensorProto] = []

    def node(kind: str, *inputs: str | np.ndarray, **attributes: int | list[int]) -> str:
        names = [each if isinstance(each, str) else f"{len(nodes)}.{index}" for index, each in enumerate(inputs)]
        for name, each in zip(names, inputs, strict=True):
            if not isinstance(each, str):
                constants.append(onnx.numpy_helper.from_array(each, name))
        nodes.append(helper.make_node(kind, names, [str(len(nodes))]))
        nodes[-1].attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        return str(len(nodes) - 1)

    def convolve(x: str, layer: str, stride: int = 1) -> str:
        """With the batch norm after it folded in."""
        kernel, norm = weights[f"{layer}.convolution.weight"], f"{layer}.normalization"
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + BATCH_NORM_EPSILON)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        pads = [kernel.shape[-1] // 2] * 4
        return node("Conv", x, kernel * gain[:, None, None, None], bias, strides=[stride] * 2, pads=pads)

    x = node("Relu", convolve("pixel_values", "resnet.embedder.embedder", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(config["depths"]):
        for index in range(depth):
            block, stride = f"resnet.encoder.stages.{stage}.layers.{index}", 2 if stage and not index else 1
            inner = node("Relu", convolve(x, f"{block}.layer.0"))
            inner = node("Relu", convolve(inner, f"{block}.layer.1", stride))
            shortcut = x if index else convolve(x, f"{block}.shortcut", stride)
            x = node("Relu", node("Add", convolve(inner, f"{block}.layer.2"), shortcut))
    x = node("Flatten", node("GlobalAveragePool", x))
    node("Gemm", x, weights["classifier.1.weight"], weights["classifier.1.bias"], transB=1)
    nodes[-1].output[0] = "logits"

    labels = [config["id2label"][str(index)] for index in range(len(config["id2label"]))]
    images = helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["N", 3, 224, 224])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", len(labels)])
    graph = helper.make_graph(nodes, "resnet", [images], [logits], constants)
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx"
    )
    (folder / "labels.txt").write_text("".join(f"{label}\n" for label in labels))


def fetch(example: str, folder: Path) -> None:
    """The folder appears whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        made = Path(scratch, "models")
        made.mkdir()
        if example == "classify":
            fetch_resnet(made)
        else:
            fetch_ocr(made, ["det", "rec"] if example == "ocr" else ["det"])
        made.rename(folder)


if __name__ == "__main__":
    try:
        fetch(sys.argv[1], Path(sys.argv[2]))
    # The hub's client raises errors of its own and of its HTTP library.
    except Exception as cause:
        reason = str(cause).strip().partition("\n")[0]
        sys.exit(f"error: cannot fetch the models ({reason}); name a folder of yours: bin/example {sys.argv[1]} FOLDER")
