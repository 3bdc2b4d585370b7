"""What the tests and benchmarks share: the real binary, clients for its protocols, models and configs."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = ROOT / "target" / os.environ.get("OARLOCK_PROFILE", "release") / "serving"
WORK = ROOT / "target/test"

HOUSE = [0.0137, -0.1136, 0.2553, -0.0692, 0.0582, -0.0727, -0.1583, -0.0584, 0.6283, 0.4919, 0.1856, 0.0795, -0.0332]
HOUSE_PRICE = 18.901152
