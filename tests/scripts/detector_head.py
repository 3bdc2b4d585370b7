"""Runs under Paddle 2: detector_head.py FOLDER BACKGROUND. Saves an NMS, and its answer for FOLDER/inputs.npz."""

import sys

import numpy as np
import paddle
from paddle import static
from paddle.base.layer_helper import LayerHelper

folder, background = sys.argv[1:]
paddle.enable_static()
feeds = [static.data("boxes", [-1, 4, 4]), static.data("scores", [-1, 2, 4])]
scaled = feeds[0] * static.create_parameter([1], "float32", default_initializer=paddle.nn.initializer.Constant(2))
helper = LayerHelper("multiclass_nms3")
kept, index, counts = map(helper.create_variable_for_type_inference, ["float32", "int32", "int32"])
limits = {"score_threshold": 0.3, "nms_top_k": 10, "nms_threshold": 0.5, "keep_top_k": 10, "nms_eta": 1.0}
helper.append_op(
    type="multiclass_nms3",
    inputs={"BBoxes": scaled, "Scores": feeds[1]},
    outputs={"Out": kept, "Index": index, "NmsRoisNum": counts},
    attrs={"background_label": int(background), "normalized": False, **limits},
)
executor = static.Executor(paddle.CPUPlace())
executor.run(static.default_startup_program())
static.save_inference_model(f"{folder}/m/inference", feeds, [kept, counts], executor)
answers = executor.run(feed=dict(np.load(f"{folder}/inputs.npz")), fetch_list=[kept, counts], return_numpy=False)
np.savez(f"{folder}/answers.npz", *map(np.array, answers))
