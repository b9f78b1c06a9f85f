"""The schedulers' own C++, stepped on the host with the arguments and the grid that a real launch would get."""

import ctypes
import random
from collections import defaultdict, namedtuple
from itertools import pairwise, product

import numpy as np
import pytest
from msgspec.structs import replace

import autotune
from autotune import Gemm, GroupedGemm, RefusedError
from autotune.arithmetic import round_up
from autotune.builder import compiler
from autotune.builder.product_source import prelude
from autotune.footprint import Footprint
from autotune.runtime import driver
from autotune.runtime.dispatch import described
from autotune.runtime.operands import View
from autotune.runtime.planner import plan_for
from autotune.runtime.prepared import request_of
from autotune.search_spaces import space_for
from autotune.tiling import FAN_IN, SUM_LEVELS
from tests import emulator

SPACE, SMS, TILE_K = space_for("sm90"), 132, 64
FIELDS = "k_begin k_end k_origin m n m_end n_end batch group_k blank split_tile first_unit unit last_unit"
Work = namedtuple("Work", FIELDS)
PROBE = f"""
#include "block.cuh"
u32 atomicAdd(u32* counter, u32 value) {{ return (*counter += value) - value; }}
extern "C" __global__ void product(const Params) {{}}
extern "C" void start(Scheduler* state, u32 cluster, u32 clusters) {{ *state = Scheduler(cluster, clusters); }}
extern "C" bool step(Scheduler* state, const Params* params, int* out) {{
  const Work work = state->next(*params);
  for (blockIdx.x = 0; blockIdx.x < CLUSTER; ++blockIdx.x) {{
    const Work share = block_share(work);
    {" ".join(f"*out++ = share.{name};" for name in Work._fields)}
  }}
  return bool(work);
}}
"""
PLAIN = {"tile": (64, 48, TILE_K), "schedule": "single", "epilogue_schedule": "direct"}
SHAPES = {
    "plain": ("", PLAIN),
    "gated_cluster": ("swiglu", PLAIN | {"tile": (128, 64, TILE_K), "cluster": (2, 2)}),
    "swapped": ("", PLAIN | {"cluster": (1, 2), "swap": True}),
}
each_shape = pytest.mark.parametrize(("epilogue", "choices"), SHAPES.values(), ids=SHAPES)


@pytest.fixture
def rng(emulated, monkeypatch, request):
    emulator.install(monkeypatch, sms=SMS)
    return random.Random(request.node.name)


def array(*shape, dtype="bf16"):
    """Padded, and in no memory: nothing here reads it."""
    return View.packed((*shape[:-1], round_up(shape[-1] + 1, 8)), dtype, 0, 1 << 20)._replace(shape=shape)


def size(rng, step=1, most=900):
    return step * rng.choice((0, 1, 64 // step, 384 // step, *(rng.randint(1, most // step) for _ in range(12))))


class Walk:
    """All the work of one call, its clusters taking turns at random."""

    def __init__(self, rng, choices, operation, *arguments, offsets=(), epilogue="", reserved=None):
        form, views, _ = request_of(operation, *arguments, epilogue=epilogue)
        description = described(form, views)[1]
        batched = description.problem.batch > 1 and not description.problem.ragged_axis
        rasters = ("along_m", "along_n", *["along_batch"] * batched)
        order = {"raster": rng.choice(rasters), "swizzle": rng.choice((1, 2, 3, 4, 8, 16))}
        self.config = config = SPACE.resolve(description.problem, SPACE.reference_device, order | choices)
        self.footprint = footprint = Footprint(description.problem, config)
        binary = compiler.build(
            f'{prelude(footprint, "sm90")}\n#include "schedulers/{config.scheduler}.cuh"{PROBE}', "host"
        )
        reserved = rng.choice((0, 16, rng.randint(1, SMS - 8))) if reserved is None else reserved
        plan = plan_for(description, config, driver.gpu_at(0), reserved, binary)
        self.by_cluster = defaultdict(list)
        for launch in plan.launches:
            if hasattr(launch.params, "schedule"):
                assert launch.config.gridDimX <= SMS - reserved
                self._walk(rng, ctypes.CDLL(binary.cubin.decode()), launch, offsets)
        self.works = [work for works in self.by_cluster.values() for work in works]

    def _walk(self, rng, probe, launch, offsets):
        self.schedule, blocks = launch.params.schedule, self.footprint.cluster_size
        offsets, counter = np.int32(offsets), ctypes.c_uint32(0)
        self.schedule.offsets, self.schedule.counters = offsets.ctypes.data, ctypes.addressof(counter)
        states = [(ctypes.c_int32 * 16)() for _ in range(launch.config.gridDimX // blocks)]
        for cluster, state in enumerate(states):
            probe.start(state, cluster, len(states))
        running, shares = list(range(len(states))), (ctypes.c_int32 * len(Work._fields) * blocks)()
        probe.step.restype = ctypes.c_bool
        while running:
            cluster = rng.choice(running)
            if probe.step(states[cluster], ctypes.byref(launch.params), shares):
                self.by_cluster[cluster] += [Work(*share) for share in shares]
                assert len(self.by_cluster[cluster]) < 100_000, "the scheduler does not stop"
            else:
                running.remove(cluster)

    def assert_covers(self, regions):
        """`regions` maps a batch or group to its ranges of output rows, of output columns, and of K."""
        steps, expected, found = (self.footprint.out_tile_m, self.footprint.out_tile_n), {}, defaultdict(list)
        for batch, (rows, columns, depth) in regions.items():
            along_m, along_n = (columns, rows) if self.config.swap else (rows, columns)
            for m, n in product(along_m[:: steps[0]], along_n[:: steps[1]]):
                expected[batch, m, n, along_m.stop, along_n.stop] = depth
        for work in self.works:
            assert work.k_begin < work.k_end, "a block would take this for the end, and leave its cluster waiting"
            if work.m < work.m_end and work.n < work.n_end:  # a cluster's other blocks may hang over the edge
                found[work.batch, work.m, work.n, work.m_end, work.n_end].append(
                    tuple(work.k_origin + TILE_K * k_tile for k_tile in (work.k_begin, work.k_end))
                )
        assert found.keys() == expected.keys()
        for tile, depth in expected.items():
            parts = sorted(found[tile])
            assert all(left[1] == right[0] for left, right in pairwise(parts))
            # Below 0 and past the array TMA reads zeros, but past a group lies the next one.
            spare = 0 if self.footprint.problem.ragged_axis == "k" or not depth else TILE_K * self.config.cluster_k
            assert parts[0][0] <= 0 <= parts[-1][1] - len(depth) <= spare

    def assert_parts_can_be_added(self):
        """What sum_over_units relies on."""
        by_tile = defaultdict(list)
        for work in self.works[:: self.footprint.cluster_size]:
            by_tile[work.batch, work.m, work.n].append(work)
        slots = []
        for parts in map(sorted, by_tile.values()):
            ((first, last),) = {(work.first_unit, work.last_unit) for work in parts}
            assert [work.unit for work in parts] == list(range(first, last + 1))
            assert len(parts) <= FAN_IN**SUM_LEVELS
            for work in parts * (len(parts) > 1):
                slots.append(work.unit + work.split_tile)
        assert len(set(slots)) == len(slots)
        assert all(0 <= slot < self.schedule.split_units + self.schedule.split_tiles for slot in slots)


def walk_product(rng, choices, epilogue, m, n, k, batch=1, reserved=None):
    walk = Walk(
        rng, choices, autotune.matmul, array(batch, m, k), array(batch, n, k).permuted((0, 2, 1)),
        epilogue=epilogue, reserved=reserved,
    )  # fmt: skip
    walk.assert_covers(dict.fromkeys(range(batch), (range(m), range(n >> bool(epilogue)), range(k))))
    return walk


@each_shape
@pytest.mark.parametrize("scheduler", ["static_persistent", "dynamic_persistent"])
def test_persistent_schedulers_give_out_each_tile_once(rng, scheduler, epilogue, choices):
    for _ in range(60):
        sizes = size(rng), size(rng, 16), size(rng), rng.choice((0, 1, 1, 1, 2, 5))
        walk_product(rng, choices | {"scheduler": scheduler}, epilogue, *sizes)


@pytest.mark.parametrize("cluster_k", [2, 3, 4])
def test_a_cluster_shares_out_k(rng, cluster_k):
    for _ in range(60):
        walk_product(rng, PLAIN | {"cluster": (2, 1), "cluster_k": cluster_k}, "", size(rng), size(rng, 8), size(rng))


@each_shape
@pytest.mark.parametrize("decomposition", ["data_parallel", "split_k", "hybrid"])
def test_stream_k_covers_each_k_tile_once_in_parts_that_can_be_added(rng, decomposition, epilogue, choices):
    splits = {"data_parallel": (1,), "split_k": (2, 3, 7, 64, 4096), "hybrid": (1, 1, 1, 2, 5, 64)}[decomposition]
    split = 0
    for _ in range(100):
        reach, k = rng.choice((100, 400, 900)), size(rng, 1, rng.choice((900, 9000, 500_000, 2**28)))
        chosen = choices | {"scheduler": "stream_k", "decomposition": decomposition, "splits": rng.choice(splits)}
        walk = walk_product(rng, chosen, epilogue, size(rng, 1, reach), size(rng, 16, reach), k, rng.choice((1, 1, 3)))
        walk.assert_parts_can_be_added()
        split += any(work.first_unit < work.last_unit for work in walk.works)
    assert split == 0 if decomposition == "data_parallel" else split > 30


@pytest.mark.parametrize(("tiles", "most"), [(1, 8), (33, 16), (133, 65), (200, 97), (400, 194)])
def test_hybrid_stream_k_evens_out_the_clusters(rng, tiles, most):
    """`most` is the K tiles of all tiles over 132 clusters, rounded up, but no fewer than 8."""
    chosen = PLAIN | {"scheduler": "stream_k", "decomposition": "hybrid"}
    walk = walk_product(rng, chosen, "", 64 * tiles, 48, 64 * TILE_K, reserved=0)
    assert max(sum(work.k_end - work.k_begin for work in works) for works in walk.by_cluster.values()) == most


@pytest.mark.parametrize(
    ("raster", "first"), [("along_m", [(0, 0), (0, 1), (1, 0), (1, 1)]), ("along_n", [(0, 0), (1, 0), (0, 1), (1, 1)])]
)
def test_tiles_are_walked_in_bands(rng, raster, first):
    walk = walk_product(rng, PLAIN | {"raster": raster, "swizzle": 2}, "", 5 * 64, 5 * 48, 64, reserved=SMS - 1)
    order = [(work.m // 64, work.n // 48) for work in walk.works]
    assert order[:4] == first
    assert order[-5:] == [(i, 4) if raster == "along_m" else (4, i) for i in range(5)]


def random_offsets(rng, total):
    """Offsets, often with empty groups and sometimes bad, and the ranges that they must be taken to mean."""
    offsets = sorted(rng.choice((0, total, *(rng.randint(0, total) for _ in range(4)))) for _ in range(size(rng, 1, 9)))
    for position in rng.sample(range(len(offsets)), min(len(offsets), rng.choice((0, 0, 1, 3)))):
        offsets[position] = rng.choice((-(2**31), -1, rng.randint(0, total), total + 1, 2**31 - 1))
    offsets = [0] * len(offsets) if rng.random() < 0.1 else offsets
    ends = np.maximum.accumulate([0, *offsets]).clip(max=total).tolist()
    return offsets, [range(begin, end) for begin, end in pairwise([*ends, total])]


@each_shape
def test_ragged_rows_are_covered_once_and_those_past_the_last_group_are_blank(rng, epilogue, choices):
    for _ in range(100):
        m, n, k = size(rng), size(rng, 16, 400), size(rng)
        offsets, rows = random_offsets(rng, m)
        groups = len(offsets)
        arguments = array(m, k), array(groups, n, k).permuted((0, 2, 1)), array(groups, dtype="int32")
        walk = Walk(rng, choices, autotune.grouped_matmul, *arguments, offsets=offsets, epilogue=epilogue)
        columns = range(n >> bool(epilogue))
        walk.assert_covers({group: (each, columns, range(k * (group < groups))) for group, each in enumerate(rows)})
        assert all(work.blank == (work.batch == groups) for work in walk.works)


@pytest.mark.parametrize("shape", ["plain", "swapped"])
def test_ragged_k_gives_each_group_its_own_part_of_k(rng, shape):
    for _ in range(60):
        m, n, k = size(rng, 1, 200), size(rng, 16, 200), size(rng, 1, 9000)
        offsets, (*depths, _) = random_offsets(rng, k)
        arguments = array(k, m).permuted((1, 0)), array(k, n), array(len(offsets), dtype="int32")
        walk = Walk(
            rng, SHAPES[shape][1] | {"tile": (64, 64, 64)}, autotune.grouped_matmul, *arguments, offsets=offsets
        )
        walk.assert_covers({group: (range(m), range(n), depth) for group, depth in enumerate(depths)})
        assert all(work.group_k == depths[work.batch].start for work in walk.works)


@each_shape
def test_a_list_of_problems_is_covered_once(rng, epilogue, choices):
    for _ in range(50):
        sizes = [(size(rng, 1, 400), size(rng, 16, 400), size(rng)) for _ in range(rng.randint(5, 8))]
        a, b = [array(m, k) for m, _, k in sizes], [array(n, k).permuted((1, 0)) for _, n, k in sizes]
        walk = Walk(rng, choices, autotune.grouped_matmul, a, b, epilogue=epilogue)
        walk.assert_covers({i: (range(m), range(n >> bool(epilogue)), range(k)) for i, (m, n, k) in enumerate(sizes)})


DENSE, GROUPED = Gemm(m=512, n=512, k=512), GroupedGemm(m=512, n=512, k=512, groups=4)


@pytest.mark.parametrize(
    ("problem", "tag", "scheduler"),
    [
        *((DENSE, tag, "static_persistent") for tag in ("auto", "persistent", "static_persistent")),
        *((DENSE, tag, tag) for tag in ("dynamic_persistent", "stream_k")),
        *((GROUPED, tag, "group") for tag in ("auto", "persistent", "group")),
    ],
)
def test_each_tag_selects_its_scheduler(problem, tag, scheduler):
    assert SPACE.resolve(problem, SPACE.reference_device, {"scheduler": tag}).scheduler == scheduler


@pytest.mark.parametrize(
    ("problem", "choices", "reason"),
    [
        (DENSE, {"scheduler": "clc"}, "sm90 has no 'clc' scheduler; it has persistent, static_persistent, "),
        (DENSE, {"scheduler": "group"}, "only they, use 'group'"),
        (GROUPED, {"scheduler": "stream_k"}, "this is stream_k"),
        (replace(GROUPED, ragged="list"), {"scheduler": "dynamic_persistent"}, "this is dynamic_persistent"),
        (DENSE, {"scheduler": "stream_k", "decomposition": "split_k", "splits": 1}, "at least 2 splits"),
    ],
)
def test_the_selector_refuses_with_the_reason(problem, choices, reason):
    with pytest.raises(RefusedError, match=reason) as refusal:
        SPACE.resolve(problem, SPACE.reference_device, choices)
    assert refusal.value.rule == "scheduler"
