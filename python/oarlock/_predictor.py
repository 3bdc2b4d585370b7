"""A worker that runs a model on Paddle's own predictor, for the models that cannot be converted to ONNX."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ._channel import Channel, Packed, unpack
from ._errors import Refusal
from ._worker import describe

# The server tells a missing Paddle from a bad model by this code.
NO_PADDLE = 3000


def start(channel: Channel, settings: Any) -> tuple[Any, Callable[[], None]]:
    try:
        import paddle
        from paddle import inference
    except ImportError as error:
        raise Refusal(NO_PADDLE, str(error)) from None

    config = inference.Config(*settings["files"])
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(settings["threads"])
    # From 3.0 on these are the defaults, and none of them knows the sequence operators.
    for switch in "enable_new_ir", "enable_new_executor":
        getattr(config, switch, bool)(False)
    getattr(config, "disable_mkldnn", bool)()
    predictor = inference.create_predictor(config)

    def answer() -> None:
        levels, (entries,), body = channel.receive()
        try:
            for name, value in unpack(entries, body).items():
                handle = predictor.get_input_handle(name)
                handle.copy_from_cpu(value)
                handle.set_lod(levels[name])
            predictor.run()
            handles = {name: predictor.get_output_handle(name) for name in settings["outputs"]}
            outputs = Packed({name: np.asarray(handle.copy_to_cpu()) for name, handle in handles.items()})
            channel.send({"done": [handle.lod() for handle in handles.values()]}, [outputs])
        except Exception as error:
            channel.send({"failed": describe(error)})

    return paddle.__version__, answer
