"""mosec serving the text detector as a careful Python user would: msgpack, OpenCV, float32 throughout."""

import sys
from typing import Any

import cv2
import numpy as np
import onnxruntime
from mosec import Server, Worker
from mosec.mixin import MsgpackMixin

from support import downloads

MEAN, STD = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)


class Detector(MsgpackMixin, Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        sys.path.append(str(downloads.ocr_models().parents[1]))
        from rapidocr_onnxruntime.ch_ppocr_det.utils import DBPostProcess

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        cv2.setNumThreads(1)
        self.session = onnxruntime.InferenceSession(downloads.ocr_detector()[1], options)
        self.boxes = DBPostProcess(thresh=0.3, box_thresh=0.5, unclip_ratio=1.5, use_dilation=True)

    def forward(self, data: dict[str, bytes]) -> dict[str, Any]:
        image = cv2.imdecode(np.frombuffer(data["image"], np.uint8), cv2.IMREAD_COLOR)
        assert image is not None
        height, width = image.shape[:2]
        ratio = min(1, 960 / max(height, width))
        x: Any = cv2.dnn.blobFromImage(image, 1, [round(int(side * ratio) / 32) * 32 for side in (width, height)])
        x *= 1 / (255 * STD[:, None, None])
        x -= (MEAN / STD)[:, None, None]
        return {"boxes": self.boxes(self.session.run(None, {"x": x})[0], (height, width))[0].tolist()}


if __name__ == "__main__":
    server = Server()
    server.append_worker(Detector, timeout=60)
    server.run()
