"""Runs under the stock packages' Python: stock_load.py CLIENT_CONFIG ADDRESS. Calls until its input closes."""

import select
import sys
import time

import numpy as np
from paddle_serving_client import Client

client = Client()
client.load_client_config(sys.argv[1])
client.connect(sys.argv[2:])
answered, failed, deadline = 0, 0, time.monotonic() + 300
while time.monotonic() < deadline and not select.select([sys.stdin], [], [], 0)[0]:
    result = client.predict(feed={"x": np.float32([[5]])}, fetch=["y"], batch=True)
    is_right = result is not None and result["y"].item() == 6
    answered, failed = answered + is_right, failed + (not is_right)
print("RESULTS", answered, failed)
