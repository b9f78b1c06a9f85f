"""What only a GPU can show: streams, graphs, threads, busy SMs and very large arrays."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import autotune
from autotune.runtime import lookup
from tests import machines
from tests.table_helpers import use

pytestmark = pytest.mark.gpu
SHARING = {
    "stream_k": {"scheduler": "stream_k", "decomposition": "hybrid", "tile": (128, 128, 64)},
    "dynamic": {"scheduler": "dynamic_persistent", "tile": (128, 64, 64), "cluster": (2, 1)},
    "cluster_k": {"cluster_k": 4, "tile": (128, 128, 64), "l2_prefetch": 8},
}
PROBLEM = autotune.Gemm(m=640, n=896, k=8192, dtype="fp16")


@pytest.fixture
def torch():
    yield machines.Torch().torch
    lookup.unload()


def whole(torch, *shape, dtype=None):
    return torch.randint(-2, 3, shape, device="cuda", dtype=torch.int8).to(dtype or torch.float16)


def factors(torch):
    a, b = whole(torch, PROBLEM.m, PROBLEM.k), whole(torch, PROBLEM.n, PROBLEM.k).T
    return a, b, (a.double() @ b.double()).half()


@pytest.mark.parametrize("sharing", SHARING)
def test_graphs_that_share_a_pool_are_right_in_any_order_and_a_first_call_may_be_captured(torch, sharing):
    use(PROBLEM, SHARING[sharing] | {"stages": 3})
    cases, pool = [], torch.cuda.graph_pool_handle()
    for _ in range(4):
        (a, b, expected), graph = factors(torch), torch.cuda.CUDAGraph()
        out = torch.empty_like(expected)
        with torch.cuda.graph(graph, pool=pool):
            autotune.matmul(a, b, out=out)
            torch.full((1 << 22,), 7, device="cuda")  # dirties the workspace just freed
        cases.append((graph, out, expected, a, b))
    for index in (3, 0, 2, 0, 1, 3):
        graph, out, expected, *_ = cases[index]
        out.fill_(float("nan"))
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.parametrize("sharing", SHARING)
def test_threads_on_their_own_streams_get_the_same_bits_every_time(torch, sharing):
    use(PROBLEM, SHARING[sharing])

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b, _ = factors(torch)
            a = a * torch.rand_like(a)
            first, *rest = [autotune.matmul(a, b) for _ in range(30)]
            torch.testing.assert_close(first, (a.double() @ b.double()).half(), atol=0.02, rtol=2e-3)
            return all(torch.equal(first, other) for other in rest)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))


def test_a_thread_that_never_touched_cuda_can_call(torch):
    a, b, expected = factors(torch)
    out = torch.empty_like(expected)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(autotune.matmul, a, b, out=out).result()
    assert torch.equal(out, expected)


def test_two_cupy_graphs_from_one_stream_may_run_at_once(torch):
    import cupy

    use(PROBLEM, SHARING["stream_k"])
    cases, capturing = [factors(torch) for _ in range(2)], cupy.cuda.Stream(non_blocking=True)
    outs, graphs = [torch.empty_like(expected) for *_, expected in cases], []
    arrays = [[cupy.from_dlpack(each) for each in (a, b, out)] for (a, b, _), out in zip(cases, outs, strict=True)]
    torch.cuda.synchronize()
    for a, b, out in arrays:
        with capturing:
            capturing.begin_capture()
            autotune.matmul(a, b, out=out)
            graphs.append((capturing.end_capture(), cupy.cuda.Stream(non_blocking=True)))
    for graph, stream in graphs * 20:
        graph.launch(stream)
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out, (*_, expected) in zip(outs, cases, strict=True))


def test_each_kernel_waits_for_what_the_one_before_it_writes(torch):
    """A slow product allows the next kernel in early, and its result is that kernel's factor or offsets."""
    a, b = whole(torch, 64, 1 << 17), whole(torch, 64, 1 << 17).T
    use(autotune.Gemm(m=64, n=64, k=1 << 17, dtype="fp16"), {"tile": (64, 64, 64), "schedule": "single"})
    first, x, w = (a.double() @ b.double()).half(), whole(torch, 100, 64), whole(torch, 64, 64, 64)
    ones, steps = (
        torch.ones((1, 1 << 16), dtype=torch.int8, device="cuda"),
        torch.zeros((64, 1 << 16), dtype=torch.int8, device="cuda"),
    )
    steps[:, :100] = torch.ones(64, 100).tril(1).to(steps)
    for _ in range(3):
        between, offsets = torch.full_like(first, float("nan")), torch.zeros((1, 64), dtype=torch.int32, device="cuda")
        second = autotune.matmul(autotune.matmul(a, b, out=between), w[0], out_dtype="fp32")
        grouped = autotune.grouped_matmul(x, w, autotune.matmul(ones, steps.T, out=offsets)[0])
        assert torch.equal(second, (first.double() @ w[0].double()).float())
        assert torch.equal(grouped[2:65], torch.bmm(x[2:65, None].float(), w[1:].float())[:, 0].half())


@pytest.mark.parametrize(("k", "n"), [(64, 64), (63, 65)])
def test_arrays_past_two_to_the_31_elements(torch, k, n):
    a, b = whole(torch, 2**25 + 2**20, k), whole(torch, k, n)
    offsets = torch.tensor([5, len(a)], dtype=torch.int32, device="cuda")
    expected = torch.cat([rows @ b for rows in a.split(2**22)])
    assert torch.equal(autotune.matmul(a, b), expected)
    assert torch.equal(autotune.grouped_matmul(a, torch.stack([b, b]), offsets), expected)
    result, sums = autotune.matmul(a, b, epilogue="acc + c[m, n], sum(acc, n)", c=expected)
    assert torch.equal(result, 2 * expected) and torch.equal(sums[-999:], expected[-999:].float().sum(1))


def test_a_small_array_at_the_very_end_of_an_allocation(torch):
    torch.cuda.empty_cache()
    whole_block = whole(torch, 16 << 20)
    a, b = whole_block[-24 * 40 :].view(24, 40), whole(torch, 40, 8)
    assert torch.equal(autotune.matmul(a, b), (a.float() @ b.float()).half())


def test_fp8_sums_are_promoted_unless_fast_is_asked_for(torch):
    a, b = (torch.rand(64, 16384, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    expected = a.double() @ b.double().T
    full, fast = (
        (autotune.matmul(a, b.T, out_dtype="fp32", precision=each) / expected - 1).abs().max()
        for each in ("full", "fast")
    )
    assert full < 1e-3 and full < fast


class Foreign:
    """An array of a library that is known only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=Foreign)


def test_dlpack_arrays_come_back_as_their_own_kind(torch):
    a, b, bias = whole(torch, 40, 64), whole(torch, 24, 64).T, whole(torch, 24)
    expected = (a.float() @ b.float() + bias).half()
    out = torch.zeros_like(expected)
    result = autotune.matmul(Foreign(a), Foreign(b), epilogue="bias", bias=Foreign(bias))
    autotune.matmul(Foreign(a), Foreign(b), epilogue="bias", bias=Foreign(bias), out=Foreign(out))
    assert type(result) is Foreign
    assert torch.equal(torch.from_dlpack(result.array), expected)
    assert torch.equal(out, expected)
