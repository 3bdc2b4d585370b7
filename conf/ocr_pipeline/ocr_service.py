"""Two models joined by Python, in the form of Paddle's OCR pipeline. It needs OpenCV.

The request is {"key": ["image"], "value": [BASE64]}. conf/ocr does the same and more with no Python.
"""

from __future__ import annotations

import base64
import itertools
import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from oarlock import CustomExceptionCode, Op, RequestOp, WebService

LINE_HEIGHT = 48


def as_input(image: Any, width: int, height: int) -> Any:
    return cv2.resize(image, (width, height)).astype(np.float32).transpose(2, 0, 1)[None] / 127.5 - 1


class DetOp(Op):
    def preprocess(self, input_dicts: dict[str, Any], data_id: int, log_id: int) -> tuple[Any, bool, Any, str]:
        (request,) = input_dicts.values()
        # `b64decode` would skip a space, and so shift every byte after it.
        if " " in str(request["image"]).strip():
            problem = "`image` has a space, which is what a form makes of a `+`; percent-encode the base64 there"
            return {}, True, CustomExceptionCode.INPUT_PARAMS_ERROR, problem
        image = cv2.imdecode(np.frombuffer(base64.b64decode(request["image"]), np.uint8), cv2.IMREAD_COLOR)
        if image is None:
            return {}, True, CustomExceptionCode.INPUT_PARAMS_ERROR, "`image` is no image in base64"
        # Kept with the request, since `postprocess` may come after other requests' `preprocess`.
        request["pixels"] = image
        scale = min(1, 960 / max(image.shape))
        height, width = (max(32, round(side * scale / 32) * 32) for side in image.shape[:2])
        return {"x": as_input(image, width, height)}, False, None, ""

    def postprocess(self, input_dicts: Any, fetch_dict: Any, data_id: int, log_id: int) -> tuple[Any, Any, str]:
        (request,), (chances,) = input_dicts.values(), fetch_dict.values()
        image = request["pixels"]
        is_text = cv2.resize(chances[0, 0], image.shape[1::-1]) > 0.3
        outlines = cv2.findContours(is_text.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        lines = []
        for x, y, width, height in sorted(map(cv2.boundingRect, outlines), key=lambda box: (box[1], box[0])):
            # The detector marks only the core of a line.
            margin = round(0.75 * width * height / (width + height))
            if min(width, height) > 3:
                lines.append(image[max(0, y - margin) : y + height + margin, max(0, x - margin) : x + width + margin])
        return {"lines": lines}, None, ""


class RecOp(Op):
    def init_op(self) -> None:
        self.alphabet = ["", *Path("dictionary.txt").read_text("utf-8").splitlines(), " "]

    def preprocess(self, input_dicts: dict[str, Any], data_id: int, log_id: int) -> tuple[Any, bool, Any, str]:
        lines = input_dicts["det"]["lines"]
        widths = [max(16, LINE_HEIGHT * line.shape[1] // line.shape[0]) for line in lines]
        return [{"x": as_input(line, widths[i], LINE_HEIGHT)} for i, line in enumerate(lines)], False, None, ""

    def postprocess(self, input_dicts: Any, fetch_dict: Any, data_id: int, log_id: int) -> tuple[Any, Any, str]:
        steps = [chances[0].argmax(1) for fetched in fetch_dict for chances in fetched.values()]
        texts = ["".join(self.alphabet[best] for best, _ in itertools.groupby(line)) for line in steps]
        return {"texts": json.dumps(texts, ensure_ascii=False)}, None, ""


class OcrService(WebService):
    def get_pipeline_response(self, read_op: RequestOp) -> Op:
        return RecOp(name="rec", input_ops=[DetOp(name="det", input_ops=[read_op])])


service = OcrService(name="ocr")
service.prepare_pipeline_config(Path(__file__).with_name("config.yml"))
service.run_service()
