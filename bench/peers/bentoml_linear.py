"""BentoML's service for the linear model."""

import bentoml
from linear import Linear


@bentoml.service(metrics={"enabled": False}, logging={"access": {"enabled": False}})
class Prices:
    def __init__(self) -> None:
        self.model = Linear()

    @bentoml.api  # type: ignore[untyped-decorator]
    async def predict(self, x: list[float]) -> float:
        return float(self.model(x).item())
