"""Where the shipped files lie: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).parent
ROOT = PACKAGE if (PACKAGE / "kernels").is_dir() else PACKAGE.parent
KERNELS = ROOT / "kernels"
SHIPPED_TABLES = ROOT / "results" / "tables"
RECORDINGS = ROOT / "results" / "recordings"
