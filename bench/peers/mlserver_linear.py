"""MLServer's runtime for the linear model."""

from typing import Any

from linear import Linear
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Prices(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self.model = Linear()
        return True

    async def predict(self, payload: Any) -> Any:
        prices = self.model(NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("price", prices)])
