"""Writes the example model, price = x @ WEIGHTS + BIAS: python make_model.py OUTPUT.onnx.

The 14 numbers are the trained parameters of the `uci_housing` model that the PaddlePaddle authors ship in
paddle-serving-server 0.9.0, under the Apache License 2.0.
"""

import sys

import onnx
from onnx import TensorProto, helper

WEIGHTS = [
    *(-1.2234571, 2.6744263, -2.9778128, 4.2247267, -1.8155596, 8.564677, -1.2634788),
    *(-3.5473316, -0.48484063, -2.262299, -6.6933007, 2.0948195, -10.552703),
]
BIAS = 22.738298


def build() -> onnx.ModelProto:
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "weights"], ["sum"]), helper.make_node("Add", ["sum", "bias"], ["price"])],
        "uci_housing",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", len(WEIGHTS)])],
        [helper.make_tensor_value_info("price", TensorProto.FLOAT, ["batch", 1])],
        [
            helper.make_tensor("weights", TensorProto.FLOAT, [len(WEIGHTS), 1], WEIGHTS),
            helper.make_tensor("bias", TensorProto.FLOAT, [1], [BIAS]),
        ],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


if __name__ == "__main__":
    onnx.save(build(), sys.argv[1])
