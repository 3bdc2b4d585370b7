"""mosec with MessagePack, its quickest format. $BATCH is the most requests in a batch."""

import os
from typing import Any

from linear import Linear
from mosec import Server, Worker
from mosec.mixin import MsgpackMixin

BATCH = int(os.environ["BATCH"])


class Prices(MsgpackMixin, Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = Linear()

    def forward(self, data: Any) -> Any:
        prices = self.model(data).tolist()
        return prices if BATCH > 1 else prices[0]


if __name__ == "__main__":
    server = Server()
    server.append_worker(Prices, max_batch_size=BATCH, max_wait_time=int(BATCH > 1))
    server.run()
