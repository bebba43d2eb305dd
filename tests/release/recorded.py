"""What the release ba18e56 wrote and answered. `make.py` in its folder says how that was made."""

import json
from pathlib import Path

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-ba18e56"
RECORDED = json.loads((RELEASE / "recorded.json").read_bytes())
