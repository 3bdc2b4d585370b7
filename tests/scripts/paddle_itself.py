"""Runs under Paddle 3: paddle_itself.py FOLDER [PROGRAM PARAMETERS]. Writes FOLDER/y.npy for FOLDER/x.npy.

Without a program it makes a small network, and saves it in Paddle 3's format as FOLDER/model/inference.
"""

import sys

import numpy as np
import paddle
from paddle import inference, nn

folder, *files = sys.argv[1:]
x = np.load(f"{folder}/x.npy")
if files:
    config = inference.Config(*files)
    config.disable_mkldnn()
    y = inference.create_predictor(config).run([paddle.to_tensor(x)])[0]
else:
    paddle.seed(0)
    network = nn.Sequential(nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2))
    network.eval()
    y = network(paddle.to_tensor(x))
    spec = paddle.static.InputSpec([None, 3, 8, 8], "float32", "x")
    paddle.jit.save(network, f"{folder}/model/inference", input_spec=[spec])
np.save(f"{folder}/y.npy", y.numpy())
