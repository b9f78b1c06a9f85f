"""Entries for tests, and a small world to look them up in. Every time here is made up."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from autotune import Config, Device, Gemm, RefusedError, load, lookup
from autotune.builder.toolchain import Toolchain, kernel_source_hash
from autotune.runtime import driver
from autotune.runtime.lookup import unload
from autotune.runtime.table import Entry, Table
from autotune.search_spaces import space_for

H100 = Device(name="Test H100", arch="sm90", sms=132, clock_mhz=1980, memory_gb_per_s=3352, l2_bytes=50 << 20)
H200 = replace(H100, name="Test H200", memory_gb_per_s=4814)
CONFIG = Config(tile=(128, 128, 64), stages=4, schedule="cooperative", epilogue_tile=(64, 32))


def gemm(m=512, **fields):
    return Gemm(**{"m": m, "n": 4096, "k": 4096} | fields)


def entry(problem=None, *, stages=4, **fields):
    toolchain = Toolchain("made up", "made up", kernel_source_hash())
    plain = Entry(problem or gemm(), replace(CONFIG, stages=stages), H100, toolchain, 10.0, 0.1, 11.0, 12.0, "made up")
    return replace(plain, **fields)


def use(problem, choices):
    """Until `unload`, calls on GPU 0 run this problem with these choices."""
    device = driver.describe_device(0)
    config = space_for("sm90").resolve(problem, device, choices)
    load(Table(format=1, entries=[entry(problem, config=config, device=device)]))
    assert lookup(problem).config == config


MODELLED = replace(CONFIG, stages=2)
ILLEGAL_STAGES = 99


@pytest.fixture
def world(monkeypatch, tmp_path):
    """One H100, no shipped tables, one legality rule, and estimates that a test sets by stage count."""

    def refusal(problem, config):
        return RefusedError("shared_memory", "too many stages") if config.stages == ILLEGAL_STAGES else None

    world = SimpleNamespace(estimates_us={}, gpus=[H100], shipped=tmp_path / "shipped")
    space = SimpleNamespace(arch="sm90", reference_device=H100, refusal=refusal, suits_related_devices=lambda *_: True)
    for name, value in {
        "builder.cost.estimate_us": lambda problem, config, device: world.estimates_us.get(config.stages, 10.0),
        "builder.cost.model_choice": lambda problem, device: MODELLED,
        "runtime.driver.device_count": lambda: len(world.gpus),
        "runtime.driver.describe_device": lambda ordinal: world.gpus[ordinal],
        "search_spaces.space_for": lambda arch: space,
        "paths.SHIPPED_TABLES": world.shipped,
    }.items():
        monkeypatch.setattr(f"autotune.{name}", value)
    monkeypatch.delenv("AUTOTUNE_TABLES", raising=False)
    unload()
    yield world
    unload()
