"""autotune report"""

from pathlib import Path
from typing import Annotated

import typer


def report(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a tuning run.")],
) -> None:
    """Redraw a run's report from its measurements. Needs no GPU."""
    from autotune.report import write_report

    print(write_report(directory))
