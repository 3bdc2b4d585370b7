"""Runs under Paddle 2 or 3: any_size.py FOLDER. Saves small models, each with Paddle's answers at several sizes."""

import sys

import numpy as np
import paddle
from paddle import nn, static
from paddle.base.layer_helper import LayerHelper
from paddle.nn import functional
from paddle.vision import ops

ANY_SIZE = [(1, 4, 8, 8), (1, 4, 12, 6), (1, 4, 9, 11)]


def detector(x, background):
    boxes, scores = ops.yolo_box(nn.Conv2D(4, 16, 1)(x), paddle.full([1, 2], 60, "int32"), [10, 13, 16, 30], 3, 0.01, 4)
    scores = scores.transpose([0, 2, 1])
    if paddle.__version__.startswith("3"):
        return paddle._C_ops.multiclass_nms3(boxes, scores, None, 0.05, 1000, 20, 0.5, False, 1.0, background)[0]
    helper = LayerHelper("multiclass_nms3")
    kept, index, counts = map(helper.create_variable_for_type_inference, ["float32", "int32", "int32"])
    limits = {"score_threshold": 0.05, "nms_top_k": 1000, "nms_threshold": 0.5, "keep_top_k": 20, "nms_eta": 1.0}
    helper.append_op(
        type="multiclass_nms3",
        inputs={"BBoxes": boxes, "Scores": scores},
        outputs={"Out": kept, "Index": index, "NmsRoisNum": counts},
        attrs={"background_label": background, "normalized": False, **limits},
    )
    return kept


def regions(x):
    return ops.roi_align(x, paddle.assign(np.float32([[0, 1, 3, 4]])), paddle.full([1], 1, "int32"), 2, aligned=False)


# Each has the sizes of its input's last two axes, and its layers.
MODELS = {
    "detector": ([-1, -1], lambda x: detector(x, -1)),
    "background_0": ([-1, -1], lambda x: detector(x, 0)),
    "background_1": ([-1, -1], lambda x: detector(x, 1)),
    "sound": ([-1, -1], lambda x: functional.adaptive_avg_pool2d(functional.max_pool2d(x, 3, 2, 1, ceil_mode=True), 1)),
    "adaptive": ([9, 11], lambda x: functional.adaptive_avg_pool2d(x, 3)),
    "ceil_mode": ([-1, -1], lambda x: functional.max_pool2d(x, 2, 2, 1, ceil_mode=True)),
    "transposed": ([-1, -1], lambda x: nn.Conv2DTranspose(4, 2, 3, 2, "SAME")(x)),
    "expand_as": ([-1, -1], lambda x: x[:, :1, :1].expand_as(x)),
    "regions": ([-1, -1], regions),
    "backwards": ([-1, -1], lambda x: x[..., ::-1]),
}

paddle.enable_static()
for name, (sides, layers) in MODELS.items():
    paddle.seed(0)
    program, startup = static.Program(), static.Program()
    with static.program_guard(program, startup):
        x = static.data("x", [-1, 4, *sides])
        y = layers(nn.Conv2D(4, 4, 1)(x))
        executor = static.Executor(paddle.CPUPlace())
        executor.run(startup)
        static.save_inference_model(f"{sys.argv[1]}/{name}/inference", [x], [y], executor, program=program)
        for number, shape in enumerate(ANY_SIZE if -1 in sides else [(1, 4, *sides)]):
            values = np.random.default_rng(number).normal(size=shape).astype(np.float32)
            (answer,) = executor.run(program, feed={"x": values}, fetch_list=[y], return_numpy=False)
            np.savez(f"{sys.argv[1]}/{name}/{number}.npz", x=values, y=np.array(answer))
