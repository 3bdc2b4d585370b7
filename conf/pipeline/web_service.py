"""The example model between two halves of Python: 13 numbers in, a sum in dollars out."""

from __future__ import annotations

from typing import Any

import numpy as np

from oarlock import Op, RequestOp, WebService


class PriceOp(Op):
    def preprocess(self, input_dicts: dict[str, Any], data_id: int, log_id: int) -> tuple[Any, bool, Any, str]:
        (request,) = input_dicts.values()
        features = np.array(request["x"].split(","), np.float32).reshape(1, 13)
        return {"x": features}, False, None, ""

    def postprocess(self, input_dicts: Any, fetch_dict: Any, data_id: int, log_id: int) -> tuple[Any, Any, str]:
        (thousands,) = fetch_dict.values()
        return {"price": f"${thousands.item() * 1000:,.0f}"}, None, ""


class HouseService(WebService):
    def get_pipeline_response(self, read_op: RequestOp) -> Op:
        return PriceOp(name="price", input_ops=[read_op])


service = HouseService(name="house")
service.prepare_pipeline_config("config.yml")
service.run_service()
