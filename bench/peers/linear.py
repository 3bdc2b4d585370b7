"""What every Python peer serves: the linear model on ONNX Runtime with one thread."""

import os
from typing import Any

import numpy as np
import onnxruntime


class Linear:
    def __init__(self) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(os.environ["LINEAR_MODEL"], options)

    def __call__(self, rows: Any) -> Any:
        return self.session.run(None, {"x": np.asarray(rows, np.float32).reshape(-1, 13)})[0]
