"""Runs under Paddle 2: bag_of_words.py FOLDER SEED < sentences.json. Saves a model that pools each sentence's words.

Prints what Paddle's predictor gives for each sentence alone.
"""

import json
import sys

import numpy as np
import paddle
from paddle import inference, static

folder, seed = sys.argv[1:]
paddle.enable_static()
paddle.seed(int(seed))
words = static.data("words", [-1, 1], "int64", lod_level=1)
embedded = static.nn.embedding(words, [1000, 16]).reshape([-1, 16])
pooled = static.nn.sequence_pool(embedded, "sum")
prediction = static.nn.fc(paddle.tanh(pooled), 2, activation="softmax")
executor = static.Executor(paddle.CPUPlace())
executor.run(static.default_startup_program())
static.save_inference_model(f"{folder}/inference", [words], [prediction], executor)

predictor = inference.create_predictor(inference.Config(f"{folder}/inference.pdmodel", f"{folder}/inference.pdiparams"))
answers = []
for sentence in json.load(sys.stdin):
    handle = predictor.get_input_handle("words")
    handle.copy_from_cpu(np.array(sentence, np.int64).reshape(-1, 1))
    handle.set_lod([[0, len(sentence)]])
    predictor.run()
    answers.append(predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()[0].tolist())
print("RESULTS", json.dumps(answers))
