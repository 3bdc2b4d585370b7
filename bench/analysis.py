"""What the analysis of a model's graph adds to its load."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from rows import PASSES, Row
from servers import scratch
from support import ROOT, downloads
from support.server import Server, wait_for


def share_of_load(file: Path) -> float:
    """Measures a reload, since the first load also opens the engine's library."""
    with scratch() as folder:
        copy = Path(shutil.copy(file, folder))
        with Server("--model", copy, "--runtime_thread_num=1", "--log_level=debug", "--reload_settle_ms=0") as server:
            copy.touch()
            load: float = wait_for(lambda: server.model()["last_reload"])["seconds"]
            times = re.findall(r"(?:read the graph|analysed the rows) in ([\d.]+) s", server.log)
    spent = float(times[-2]) + float(times[-1])
    return spent / (load - spent)


def analysis() -> Iterator[Row]:
    files = {
        "the example": ROOT / "conf/uci_housing/model.onnx",
        "MiniLM": downloads.minilm(),
        "PP-OCRv4's detector": downloads.ocr_models() / "ch_PP-OCRv4_det_infer.onnx",
        "PP-OCRv4's recogniser": downloads.ocr_models() / "ch_PP-OCRv4_rec_infer.onnx",
        **{file.stem: file for file in sorted(downloads.exported_models().glob("*.onnx"))},
    }
    for name, file in files.items():
        shares = [100 * share_of_load(file) for _ in range(PASSES)]
        yield Row(f"{name}: the analysis / the rest of the load, %", shares, at_most=10)
