"""Real parts for the tests: tiny graphs, a server process, image files and the dense oracle."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
PORTRAIT = ROOT / "model_store/portrait"
GOLDEN = Path(os.environ.get("GOLDEN_DATA", ROOT / "tests/golden"))
