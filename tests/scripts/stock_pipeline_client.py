"""Runs under Paddle Serving's Python: stock_pipeline_client.py PORT TEXT. Sends 13 numbers in each of its forms."""

import json
import sys

import numpy as np
from paddle_serving_server.pipeline import PipelineClient

port, text = sys.argv[1:]
client, x = PipelineClient(), np.array([text.split(",")], np.float32)
client.connect([f"127.0.0.1:{port}"])
forms = {
    "text": (text, {}),
    "string tensor": (text, {"pack_tensor_format": True}),
    "profile": (text, {"profile": True}),
    "repr": (x, {}),
    "tensor": (x, {"pack_tensor_format": True}),
    "npy": (x, {"pack_tensor_format": True, "use_tensor_bytes": True}),
    "pickle": (x.astype(object), {"pack_tensor_format": True, "use_tensor_bytes": True}),
}
replies = {form: client.predict({"x": value, "clientip": "::1"}, **how) for form, (value, how) in forms.items()}
print("RESULTS", json.dumps({form: [r.err_no, dict(zip(r.key, r.value))] for form, r in replies.items()}))
