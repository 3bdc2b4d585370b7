"""Makes requests merge for certain, and counts the batches."""

from .clients import Brpc
from .messages import arrays

ASYNC = "runtime_thread_num: 1 "


def held(rows):
    """Settings under which a batch waits until it has `rows`, which makes merging certain."""
    return f"runtime_thread_num: 1 batch_infer_size: {rows} queue_delay_us: 50000000 "


def together(server, *messages):
    with Brpc(server.port) as client:
        return client.call_all(messages)


def answers(server, *messages):
    return [arrays(reply)["y"].tolist() for reply in together(server, *messages)]


def batches(server):
    size = server.model()["metrics"]["batch_size"]
    return size["count"], size["sum"]


def rows(start, count):
    return [[float(value)] for value in range(start, start + count)]
