"""Writes the page, its plots and its CSV files."""

import base64
import math
from collections import Counter
from pathlib import Path

import jinja2

from autotune.errors import InputError
from autotune.files import write_atomically
from autotune.report import analysis, plots
from autotune.report.frames import problem_frame, to_csv, trial_frame
from autotune.report.measurements import FILE_NAME, read_measurements


def write_page(directory: Path) -> Path:
    source, compressed = directory / FILE_NAME, directory / f"{FILE_NAME}.gz"
    records = read_measurements(compressed if compressed.exists() and not source.exists() else source)
    if not records:
        raise InputError(f"the measurements in {directory} hold no problems")
    problems, trials = problem_frame(records), trial_frame(records)
    free_text = ["name", "device", "library", "missing_libraries", "other_load", "error"]
    write_atomically(directory / "report.csv", to_csv(problems.reset_index(), free_text))
    write_atomically(directory / "trials.csv", to_csv(trials, ["detail"]))

    images = {}
    for plot, title in plots.TITLES.items():
        path = directory / "plots" / f"{plot.__name__}.svg"
        if svg := plots.draw(plot, problems, trials):
            write_atomically(path, svg)
            images[plot.__name__] = title, base64.b64encode(svg).decode()
        else:
            path.unlink(missing_ok=True)  # an earlier run's

    compared = problems.dropna(subset="speedup")
    page = _template().render(
        problems=list(problems.itertuples()),
        losses=list(compared[compared.speedup < 1].sort_values(["saved_us", "speedup"]).itertuples()),
        compared=len(compared),
        verdicts=Counter(compared.verdict),
        saving=analysis.saving(compared, compared.time_us),
        plain_saving=analysis.saving(compared, compared.time_without_dependent_launch_us),
        outcomes=trials.outcome.value_counts().to_dict(),
        failures=analysis.failures(trials),
        missing=analysis.missing_baselines(records),
        setups=Counter((record.device, record.toolchain, record.replayed) for record in records),
        images=images,
    )
    write_atomically(directory / "report.html", page.encode())
    return directory / "report.html"


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, duration=_duration, plural=_plural)
    return environment.get_template("page.html")


def _number(value: float, form: str = "{:,.2f}") -> str:
    return form.format(value) if math.isfinite(value) else "-"


def _duration(time_us: float) -> str:
    scale, unit = next(pair for pair in ((1e6, "s"), (1e3, "ms"), (1, "µs")) if abs(time_us) >= pair[0] or pair[0] == 1)
    return f"{time_us / scale:,.2f}\N{NO-BREAK SPACE}{unit}"


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
