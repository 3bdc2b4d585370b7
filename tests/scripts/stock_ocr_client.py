"""Runs under the stock packages' Python: stock_ocr_client.py PORT DET_CONFIG REC_CONFIG IMAGE...

For each image it prints a JSON line with the best class of each step of each line.
"""

import base64
import json
import sys
from pathlib import Path

from paddle_serving_client import Client

client = Client()
client.load_client_config(sys.argv[2:4])
client.connect([f"127.0.0.1:{sys.argv[1]}"])
for file in sys.argv[4:]:
    result = client.predict(feed={"x": base64.b64encode(Path(file).read_bytes()).decode()}, fetch=[], batch=True)
    print("RESULTS", json.dumps(result["softmax_11.tmp_0"].argmax(2).tolist()))
