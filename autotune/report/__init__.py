"""What a tuning run measured, and the report drawn from it."""

from pathlib import Path


def write_report(directory: str | Path) -> Path:
    """Draw report.html, report.csv and plots/ from the directory's measurements.json. Returns the page's path."""
    from autotune.report.page import write_page  # pandas and matplotlib take a second to import

    return write_page(Path(directory))
