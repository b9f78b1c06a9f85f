"""Reports, drawn from made-up measurements."""

import base64
import csv
import gzip
import random
import re
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from autotune.builder.toolchain import Toolchain
from autotune.config import Config
from autotune.device import Device
from autotune.errors import InputError
from autotune.problems import Gemm, GroupedGemm
from autotune.report import analysis, write_report
from autotune.report.frames import problem_frame, trial_frame
from autotune.report.measurements import (
    Final,
    Finalist,
    Record,
    Timing,
    Trial,
    read_measurements,
    write_measurements,
)
from tests.command import status_of

DEVICE = Device(name="Made-up GPU", arch="sm90", sms=100, clock_mhz=1000, memory_gb_per_s=1000, l2_bytes=1 << 20)
PLOTS = {"speedup", "speed_against_m", "roofline", "convergence", "tile_by_stages", "axes_that_mattered"}


def config(tile_n=128, stages=4, **axes):
    return Config(tile=(128, tile_n, 64), stages=stages, schedule="cooperative", epilogue_tile=(64, 32), **axes)


def record(ours_us=10.0, library_us=20.0, missing=None, **fields):
    winner = Finalist(config(), Timing(ours_us, 0.1), Timing(ours_us + 1, 0.1))
    libraries = {"eager": Timing(library_us * 2, 0.1), "cublaslt": Timing(library_us, 0.1)} if library_us else {}
    defaults = {
        "problem": Gemm(m=16, n=1024, k=1024),
        "trials": (Trial(config=config(64), time_us=ours_us * 2), Trial(config=config(), time_us=ours_us)),
        "final": Final((winner,), libraries, missing or {}),
        "winner": winner,
        "floor_us": ours_us * 0.8,
    }
    setup = {"device": DEVICE, "toolchain": Toolchain("nvrtc 0", "0", "abc")}
    return Record(peak_flops_per_us=4e8, peak_bytes_per_us=1e6, **setup | defaults | fields)


def random_records(count, trials=30):
    rng = random.Random(count)
    for index in range(count):
        shape = random.Random(index // 3)
        problem = Gemm(m=2 ** rng.randrange(14), n=shape.randrange(1, 40) * 256, k=shape.randrange(1, 40) * 256)
        time_us = 2 + max(problem.flops / 4e8, problem.bytes_moved / 1e6) * rng.uniform(1.05, 1.4)
        configs = [
            config(rng.randrange(1, 17) * 16, rng.randrange(2, 9), swap=rng.random() < 0.5, swizzle=rng.choice((1, 4)))
            for _ in range(trials)
        ]
        tried = [
            Trial(config=c, time_us=time_us * (1 + abs(c.tile[1] - 128) / 200 + 0.5 / c.stages + rng.random() / 9))
            if rng.random() > 0.05
            else Trial(config=c, outcome=rng.choice(("wrong", "hung", "unbuildable")), detail="a made-up failure")
            for c in configs
        ]
        fields = {"problem": problem, "name": f"layer {index // 3}", "count": rng.randrange(1, 33)}
        yield record(time_us, time_us * rng.lognormvariate(0.08, 0.12), trials=tuple(tried), **fields)


class Report:
    def __init__(self, directory, records):
        write_measurements(directory / "measurements.json", records)
        self.html = write_report(directory).read_text()
        self.text = " ".join(re.sub(r"<[^>]*>", " ", self.html).split())
        self.plots = {path.stem: path.read_bytes() for path in (directory / "plots").glob("*")}
        self.problems, self.trials = (
            list(csv.DictReader((directory / name).read_text("utf-8-sig").splitlines()))
            for name in ("report.csv", "trials.csv")
        )

    def plot_text(self, name):
        return " ".join(ElementTree.fromstring(self.plots[name]).itertext())


@pytest.mark.parametrize("name", ["measurements.json", "recording.json.gz"])
def test_measurements_read_back(tmp_path, name):
    records = [*random_records(2), record(problem=GroupedGemm(m=8, n=8, k=8, groups=2), winner=None, error="no memory")]
    write_measurements(tmp_path / name, records)
    assert read_measurements(tmp_path / name) == records
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b" if name.endswith("gz") else b'{"format":1')


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("m.json", b'{"format": 1, "records": [{', "damaged"),
        ("m.json", b'{"format": 1, "records": [{}]}', "missing required field"),
        ("m.json", b'{"format": 1, "records": [{"problem": {"op": "gemm", "m": -1, "n": 1, "k": 1}}]}', "m must be"),
        ("m.json", b"\xff\xfe", "damaged"),
        ("m.json", b'{"format": 2, "records": 7}', "upgrade"),
        ("m.json.gz", b"{}", "damaged"),
        ("m.json.gz", gzip.compress(b'{"format": 1, "records": []}', mtime=0)[:-9], "damaged"),
    ],
)
def test_bad_measurements_name_the_file_and_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_measurements(tmp_path / name)


def test_the_answer_comes_first_and_is_weighted_by_count(tmp_path):
    records = [record(10, 40, count=10), record(20, 10, count=3, name="loser"), record(5, 0, {"eager": "no torch"})]
    report = Report(tmp_path, records)
    answer = report.text[: report.text.index("Failures by kind")]
    assert "Time saved over the workload 270.00 µs (62.8%)" in answer
    assert "Geometric mean speed-up 1.41x" in answer
    assert "saves 257.00 µs" in answer and "leave out 1 problem " in answer
    assert re.search(r"library still wins .* loser .* cublaslt 0.50x 30.00 µs", answer)
    assert "eager 1 no torch" in report.text and "Floor, µs (estimate)" in report.text
    assert [row["saved_us"] for row in report.problems] == ["300.0", "-30.0", ""]
    assert "replayed" not in report.text

    embedded = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', report.html)
    assert set(report.plots) == PLOTS and set(map(base64.b64decode, embedded)) == set(report.plots.values())
    assert not re.search(r'<script|<link|(src|href)="(?!data:|#)', report.html)


def test_names_stay_text_and_replays_are_labelled(tmp_path):
    name = '=<b>$\\frac{$ 层\x07,\n"x'
    failed = Trial(config=config(), outcome="wrong", detail="\t@<i>")
    one = record(name=name, replayed=True, missing={"<u>": "<s>"})
    report = Report(tmp_path, [replace(one, trials=(failed, *one.trials))])
    assert not re.search("<b>\\$|<[ius]>", report.html) and "=&lt;b&gt;$\\frac{$ 层" in report.html
    assert report.problems[0]["name"] == "'=<b>$\\frac{$ 层 , \"x" and report.trials[0]["detail"] == "'@<i>"
    assert "=<b>$\\frac{$ 层" in report.plot_text("speedup")
    assert all("(replayed)" in report.plot_text(plot) for plot in PLOTS)
    assert "Time saved over the workload replayed" in report.text
    assert {row["replayed"] for row in report.problems + report.trials} == {"True"}


def test_a_large_run_lists_every_problem_but_draws_no_names(tmp_path):
    report = Report(tmp_path, random_records(200, trials=8))
    assert (len(report.problems), len(report.trials), set(report.plots)) == (200, 1600, PLOTS)
    assert "layer 66" in report.text and not any("layer" in report.plot_text(plot) for plot in PLOTS)


def test_with_no_library_there_is_no_speedup(tmp_path):
    report = Report(tmp_path, [record(library_us=0), record(0.0, 0, problem=Gemm(m=0, n=8, k=8), count=0)])
    assert "No library was timed" in report.text and "nan" not in report.text.split()
    assert set(report.plots) == PLOTS - {"speedup"}


@pytest.mark.parametrize("trials", [(), (Trial(config=config(), outcome="out_of_bounds", detail="row 9"),)])
def test_only_failures_still_make_a_report(tmp_path, trials):
    (tmp_path / "plots").mkdir()
    (tmp_path / "plots/roofline.svg").write_text("an earlier run's")
    report = Report(tmp_path, [record(trials=trials, winner=None, final=None, error="nothing passed")])
    assert "No problem has a winner" in report.text and "nothing passed" in report.text and not report.plots
    assert ("out of bounds 1 1 row 9" if trials else "No trial failed") in report.text


def test_a_difference_within_the_spreads_is_no_verdict():
    frame = problem_frame([record(10, 10.15), record(10, 9.85), record(10, 10.3), record(10, 9.7), record(10, 0)])
    assert list(frame.verdict) == ["within noise", "within noise", "faster", "slower", ""]


def test_conclusions_about_the_search():
    times = {(64, 2): 30, (64, 4): 20, (128, 4): 10, (128, 2): 11, (256, 4): 40}
    timed = [Trial(config=config(*key), time_us=time_us) for key, time_us in times.items()]
    wrong = Trial(config=config(32), outcome="wrong", time_us=1)
    trials = trial_frame([record(trials=(timed[0], wrong, *timed[1:])), record(trials=(timed[2],))])
    assert analysis.best_so_far(trials).to_dict("list") == {1: [3, 3, 2, 1, 1, 1], 2: [1] * 6}
    grid = analysis.tile_by_stages(trials.dropna(subset="slowdown"))
    assert list(grid.index) == ["128x64x64", "128x128x64", "128x256x64"] and list(grid["4"]) == [2, 1, 4]
    costs = analysis.axis_costs(trials.dropna(subset="slowdown"))
    assert costs.T.to_dict("list") == {"stages": [1.1, 1.1, 1], "tile": [3, 2, 1]}


def test_the_command_redraws_or_says_what_is_missing(tmp_path, capsys):
    assert status_of("report", tmp_path) == 2
    assert "measurements.json" in capsys.readouterr().err
    write_measurements(tmp_path / "measurements.json.gz", [record(trials=(), winner=None, final=None)])
    assert status_of("report", tmp_path) == 0
    assert capsys.readouterr().out.strip() == str(tmp_path / "report.html")
    assert "did not finish" in (tmp_path / "report.html").read_text()
