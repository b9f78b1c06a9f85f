import ctypes
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import autotune

ROOT = Path(__file__).parent.parent
PLACES = {  # in the checkout -> in the wheel
    "autotune": "autotune",
    "kernels": "autotune/kernels",
    "search_spaces": "autotune/search_spaces",
    "results/tables": "autotune/results/tables",
    "results/recordings": "autotune/results/recordings",
}


def test_the_wheel_holds_everything_under_one_name_and_finds_it(tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    for folder in PLACES:
        (project / folder).mkdir(parents=True)
        (project / folder / "marker.txt").touch()
        if (ROOT / folder).is_dir():
            ignore = shutil.ignore_patterns("__pycache__", ".*")
            shutil.copytree(ROOT / folder, project / folder, dirs_exist_ok=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(project)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    assert {path.name for path in site.iterdir()} == {"autotune", f"gpu_autotune-{autotune.__version__}.dist-info"}
    for folder, place in PLACES.items():
        files = [file.relative_to(project / folder) for file in (project / folder).rglob("*") if file.is_file()]
        assert [file for file in files if not (site / place / file).is_file()] == []
    script = "from autotune.paths import *; print(KERNELS, SHIPPED_TABLES, RECORDINGS, sep='\\n')"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True).splitlines()
    assert found == [str(site / PLACES[name]) for name in ("kernels", "results/tables", "results/recordings")]


@pytest.mark.parametrize(("driver", "extra"), [(None, "cu13"), (0, "cu13"), (12080, "cu12"), (13000, "cu13")])
def test_quickstart_picks_the_extra_that_the_driver_can_run(monkeypatch, driver, extra):
    def library(name):
        if driver is None:
            raise OSError(name)
        return SimpleNamespace(cuDriverGetVersion=lambda pointer: setattr(pointer._obj, "value", driver))

    monkeypatch.setattr(ctypes, "CDLL", library)
    assert runpy.run_path(str(ROOT / "quickstart"))["cuda_extra"]() == extra
