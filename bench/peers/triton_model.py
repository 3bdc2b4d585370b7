"""model.py for Triton's Python backend, whose stub ignores PYTHONPATH."""

import os
import sys
from typing import Any

sys.path[:0] = os.environ["PEER_PATH"].split(":")

import numpy as np
import triton_python_backend_utils as utils
from linear import Linear


class TritonPythonModel:
    def initialize(self, _: Any) -> None:
        self.model = Linear()

    def execute(self, requests: list[Any]) -> list[Any]:
        prices = self.model(np.concatenate([each.inputs()[0].as_numpy() for each in requests]))
        return [utils.InferenceResponse([utils.Tensor("price", prices[[i]])]) for i in range(len(requests))]
