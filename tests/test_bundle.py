import json
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import autotune
from autotune import BuildError, Conv, Gemm, GroupedGemm, InputError, Table
from autotune.builder import compiler, cost
from autotune.builder.product_source import product_source
from autotune.cli import build_app
from autotune.runtime import driver, lookup
from autotune.runtime.bundle import table_in
from autotune.runtime.bundling import write_bundle
from autotune.runtime.planner import plan_for
from autotune.runtime.table import read_table, update_table
from autotune.search_spaces import space_for
from autotune.tuning.verification import Verifier
from autotune.workloads import read_workloads
from tests.random_problems import FAMILIES
from tests.table_helpers import entry
from tests.test_kernels import drawn

DATA = Path(__file__).parent / "data"
EPILOGUE = "acc, sum(acc, n)"


@pytest.fixture(autouse=True)
def unloaded():
    yield
    lookup.unload()


def table_for(device, problem):
    return Table(entries=(entry(problem, config=cost.model_choice(problem, device), device=device),))


def forbid_compiling(monkeypatch):
    compiler.build.cache_clear()
    for name in ("_compile", "compiler_version", "cache_folder"):
        monkeypatch.setattr(compiler, name, lambda *_: pytest.fail("the compiler or its cache was used"))


def test_a_bundle_serves_any_size_and_alignment_without_the_compiler(machine, tmp_path, monkeypatch):
    problem = Gemm(m=16, n=64, k=64, dtype="fp16", a_layout="col", epilogue=EPILOGUE)
    write_bundle(table := table_for(driver.describe_device(0), problem), path := tmp_path / "table.bundle")
    forbid_compiling(monkeypatch)
    assert autotune.load(path, compile=False) == table
    assert autotune.lookup(problem).origin == "exact"
    rng = np.random.default_rng(0)
    for m, n, k in ((16, 64, 64), (1, 64, 64), (301, 64, 64), (24, 35, 19)):
        a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((k, m), (n, k)))
        y, sums = autotune.matmul(machine.put(a).T, machine.put(b).T, epilogue=EPILOGUE)
        assert np.array_equal(machine.get(y), a.T @ b.T)
        assert np.array_equal(machine.get(sums), (a.T @ b.T).sum(1, dtype=float))
    with pytest.raises(BuildError, match="no loaded bundle has a kernel"):
        autotune.matmul(machine.put(a).T, machine.put(b).T, epilogue="relu")


def test_a_convolution_is_served_at_any_batch_and_format(emulated, tmp_path, monkeypatch):
    problem = Conv(batch=4, in_channels=3, out_channels=8, size=(6, 6), filter=3, stride=2, dtype="fp16")
    write_bundle(table_for(driver.describe_device(0), problem), path := tmp_path / "table.bundle")
    forbid_compiling(monkeypatch)
    autotune.load(path, compile=False)
    for batch, order in ((1, (0, 3, 1, 2)), (5, (0, 3, 1, 2)), (3, (0, 1, 2, 3))):
        x, w = (
            emulated.put(np.ones([shape[order.index(axis)] for axis in range(4)], np.float16)).transpose(order)
            for shape in ((batch, 3, 6, 6), (8, 3, 3, 3))
        )
        assert np.array_equal(emulated.get(autotune.conv(x, w, stride=2)), np.full((batch, 8, 2, 2), 27))


def test_a_winner_that_compiles_the_width_in_leaves_other_widths_served(emulated, tmp_path, monkeypatch):
    device = driver.describe_device(0)
    problem = autotune.ConvWgrad(batch=2, in_channels=8, out_channels=8, size=(6, 20), filter=3, dtype="fp16")
    winner = entry(problem, config=cost.best_with(problem, device, {"loader": "halo"}), device=device)
    write_bundle(Table(entries=(winner,)), path := tmp_path / "table.bundle")
    forbid_compiling(monkeypatch)
    autotune.load(path, compile=False)
    for width in (20, 33, 3):
        shapes = (2, 6, width, 8), (2, 4, width - 2, 8)
        x, dy = (emulated.put(np.ones(shape, np.float16)).transpose(0, 3, 1, 2) for shape in shapes)
        dw = autotune.conv_wgrad(x, (8, 8, 3, 3), dy)
        assert np.array_equal(emulated.get(dw), np.full((8, 8, 3, 3), 8 * (width - 2)))


@pytest.mark.parametrize("arch", ["sm90", "sm80", "sm121"])
def test_every_kind_of_problem_has_a_kernel_at_every_size(tmp_path, monkeypatch, arch):
    space, rng = space_for(arch), random.Random(0)
    rows = read_workloads(["fused", "grouped", "quantized", "ragged", "types"])
    problems = list({(p.op, p.dtype, p.epilogue, p.scaling): p for p in (row.problem for row in rows)}.values())
    problems += [GroupedGemm(m=64, n=64, k=64, groups=4, ragged=ragged) for ragged in ("k", "list")]
    problems.append(Gemm(m=64, n=8, k=64, epilogue="topk_softmax(acc, 2)"))
    monkeypatch.setattr(compiler, "build", lambda source, target: compiler.Binary("", b"", 0, 0, False))
    entries = [each for problem in problems for each in table_for(space.reference_device, problem).entries]
    write_bundle(Table(entries=tuple(entries)), path := tmp_path / "table.bundle")
    autotune.load(path, compile=False)
    for problem in problems * 4:
        n = 256 if problem.scaling == "block" else rng.randrange(2, 257, 2)
        other = problem.resized(m=rng.randrange(1, 50_000), n=n, k=rng.randrange(1, 9000))
        source = product_source(other, autotune.lookup(other, arch=arch).config, arch)
        assert compiler.source_key(source, space.target) in compiler.Bundled.binaries


def missing_kernels(cases, path, monkeypatch):
    """Of the real planner's launches, each case with a bundle of its own. Nothing is compiled or run."""
    gpu = driver.gpu_at(0)
    monkeypatch.setattr(gpu, "function", lambda *_: None)
    monkeypatch.setattr(gpu, "resident_clusters", lambda *_: 4)
    for problem, config in cases:
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "build", lambda source, target: compiler.Binary("", b"", 0, 0, False))
            write_bundle(Table(entries=(entry(problem, config=config, device=gpu.device),)), path)
        autotune.load(path, compile=False)
        compiler.build.cache_clear()
        try:
            plan_for(Verifier(problem, np).description, config, gpu)
        except BuildError:
            yield problem, config
        lookup.unload()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bundle_has_every_pass_that_its_winner_is_planned_with(emulated, tmp_path, monkeypatch, family):
    cases = [(problem, config) for problem, (config,) in drawn("sm90", family, 3, 1)]
    assert not list(missing_kernels(cases, tmp_path / "table.bundle", monkeypatch))


def test_a_bundle_has_the_pass_that_transposes_block_scales(emulated, tmp_path, monkeypatch):
    problem = Gemm(m=64, n=128, k=256, dtype="e4m3", scaling="block")
    config = cost.best_with(problem, driver.describe_device(0), {"transpose_pass": True})
    assert not list(missing_kernels([(problem, config)], tmp_path / "table.bundle", monkeypatch))


def test_the_command_needs_no_gpu_and_its_server_no_compiler(tmp_path):
    table = table_for(space_for("sm90").reference_device, Gemm(m=16, n=4096, k=4096))
    update_table(path := tmp_path / "table.json", table.entries)
    result = CliRunner().invoke(build_app(), ["table", "bundle", str(path)])
    assert result.exit_code == 0 and "A bundle is code" in result.output
    refused = CliRunner().invoke(build_app(), ["table", "bundle", str(path), "--out", str(path)])
    assert "is not a bundle" in str(refused.exception) and read_table(path) == table
    script = f"""
import os, sys
os.environ["AUTOTUNE_CACHE"] = {str(tmp_path / "cache")!r}
import autotune
from autotune.builder import compiler, product_source
autotune.load({str(tmp_path / "table.bundle")!r}, compile=False)
problem = autotune.Gemm(m=7777, n=4096, k=4096)
source = product_source.product_source(problem, autotune.lookup(problem, arch="sm90").config, "sm90")
print(compiler.build(source, "sm_90a").cubin[1:4], "cupy" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["b'ELF'", "False"]
    assert not (tmp_path / "cache").exists()


def test_a_bundle_from_another_release_keeps_its_whole_table():
    path, table = DATA / "format1.bundle", read_table(DATA / "format1.json")
    with pytest.raises(InputError, match="Build it again with `autotune table bundle"):
        autotune.load(path, compile=False)
    assert not compiler.Bundled.only
    with pytest.warns(UserWarning, match="its table is used"):
        assert autotune.load(path) == table_in(path) == table
    assert not compiler.Bundled.binaries


def test_what_is_no_usable_bundle_is_refused(tmp_path):
    with pytest.raises(InputError, match="needs a bundle"):
        autotune.load(DATA / "format1.json", compile=False)
    with zipfile.ZipFile(path := tmp_path / "x.bundle", "w") as archive:
        archive.writestr("bundle.json", json.dumps({"format": 2, "more": 1}))
    with pytest.raises(InputError, match="newer format 2"):
        autotune.load(path)


def test_damage_is_refused_or_harmless(tmp_path):
    rng, whole, path = random.Random(0), (DATA / "format1.bundle").read_bytes(), tmp_path / "x.bundle"
    table, refused = table_in(DATA / "format1.bundle"), 0
    for _ in range(300):
        data = bytearray(whole if rng.random() < 0.9 else whole[: rng.randrange(1, len(whole))])
        data[rng.randrange(len(data))] ^= rng.randrange(1, 256)
        path.write_bytes(data)
        try:
            assert table_in(path) == table
        except InputError:
            refused += 1
    assert refused > 150
