"""Runs under the stock packages' Python: stock_clients.py MODE PORT CLIENT_CONFIG CALLS. Prints a JSON line of results.

CALLS is a JSON list of [feed, batch]; a feed's value is [dtype, nested lists], a string, or a list of lod offsets.
"""

import json
import sys

import numpy as np
from google.protobuf.json_format import MessageToDict
from paddle_serving_client import Client
from paddle_serving_client.httpclient import HttpClient

mode, port, config, calls = sys.argv[1:]
client = Client() if mode == "brpc" else HttpClient()
client.load_client_config(config)
if mode != "brpc":
    client.set_http_proto("json" not in mode)
    client.set_use_grpc_client(mode == "grpc")
    client.set_request_compress("gzip" in mode)
    client.set_response_compress("gzip" in mode)
client.connect([f"127.0.0.1:{port}"])

results = []
for feed, batch in json.loads(calls):
    feed = {k: v if isinstance(v, str) or k.endswith(".lod") else np.array(v[1], v[0]) for k, v in feed.items()}
    result = client.predict(feed=feed, fetch=client.fetch_names_, batch=batch, log_id=7)
    if result is not None and mode == "brpc":
        result = {name: np.asarray(value).tolist() for name, value in result.items()}
    elif result is not None:
        reply = result if isinstance(result, dict) else MessageToDict(result, preserving_proto_field_name=True)
        tensors = reply["outputs"][0]["tensor"]
        result = {each["alias_name"]: np.reshape(each["float_data"], each["shape"]).tolist() for each in tensors}
    results.append(result)
print("RESULTS", json.dumps(results))
