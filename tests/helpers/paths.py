"""Places in the checkout."""

from pathlib import Path

HELPERS = Path(__file__).parent
ROOT = HELPERS.parents[1]
RELEASE_1 = ROOT / "tests" / "fixtures" / "0.1.0"
RELEASE_2 = ROOT / "tests" / "fixtures" / "0.2.0"
