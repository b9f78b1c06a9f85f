"""The public calls against NumPy, on whole numbers, for which every sum is exact."""

import mmap
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import autotune
from autotune import InputError
from autotune.runtime import driver
from autotune.runtime.dispatch import CALLS
from autotune.runtime.libraries import LIBRARIES
from tests.machines import DeviceArray
from tests.random_views import exact
from tests.table_helpers import use

BF16, E4M3 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)


def whole(*shape, dtype=BF16, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(np.float32).astype(dtype)


def stored(values, dtype=BF16):
    return exact(np.asarray(values).astype(np.float32).astype(dtype))


def same(library, result, expected):
    assert tuple(result.shape) == np.shape(expected)
    np.testing.assert_array_equal(library.get(result), expected)


def permuted(array, *order):
    return array.permute(*order) if hasattr(array, "permute") else array.transpose(*order)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        *[((70, 72), (72, 40)), ((1, 64), (64, 8)), ((33, 35), (35, 37)), ((5, 1), (1, 3))],
        *[((64,), (64, 24)), ((24, 64), (64,)), ((64,), (64,)), ((3, 9, 64), (64,))],
        *[((3, 9, 64), (64, 24)), ((3, 1, 64), (64, 24)), ((9, 64), (3, 64, 24)), ((2, 1, 9, 16), (3, 16, 24))],
        *[((0, 16), (16, 8)), ((8, 16), (16, 0)), ((8, 0), (0, 8)), ((0, 8, 16), (0, 16, 8))],
    ],
)
def test_shapes_follow_numpy(library, a_shape, b_shape):
    a, b = whole(*a_shape), whole(*b_shape, seed=1)
    result = autotune.matmul(on_device := library.put(a), library.put(b))
    assert type(result) is type(on_device)
    same(library, result, stored(exact(a) @ exact(b)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, E4M3])
def test_types_and_their_default_results(library, dtype):
    a, b = whole(40, 144, dtype=dtype), whole(144, 48, dtype=dtype)
    result = autotune.matmul(library.put(a), library.put(b))
    result_dtype = np.dtype({np.int8: np.int32, E4M3: BF16}.get(dtype, dtype))
    assert str(result.dtype).endswith(result_dtype.name)
    same(library, result, stored(exact(a) @ exact(b), result_dtype))


@pytest.mark.parametrize(
    "view", [lambda x: x.T[:40, :48], lambda x: x[:40, 8:56], lambda x: x[1:41, 3:51], lambda x: x[:80:2, ::2]]
)
def test_views_as_factors_and_as_out(library, view):
    a, b, out = whole(96, 96), whole(48, 48, seed=1), whole(96, 96, seed=2)
    whole_out = library.put(out)
    target = view(whole_out)
    assert autotune.matmul(view(library.put(a)), library.put(b).T, out=target) is target
    expected = exact(out)
    view(expected)[...] = stored(exact(view(a)) @ exact(b).T)
    same(library, whole_out, expected)


def test_heads_first_batches_and_outputs(library):
    x, w = whole(2, 10, 64), whole(64, 48)
    heads_first = library.put(whole(2, 3, 10, 16))
    expected = stored(exact(x) @ exact(w)).reshape(2, 10, 3, 16).transpose(0, 2, 1, 3)
    for rows in (x, x.reshape(20, 64)):
        autotune.matmul(library.put(rows), library.put(w), out=permuted(heads_first, 0, 2, 1, 3))
        same(library, heads_first, expected)
        heads_first = library.put(whole(2, 3, 10, 16))
    q = whole(2, 10, 3, 16)
    scores = autotune.matmul(permuted(library.put(q), 0, 2, 1, 3), permuted(library.put(q), 0, 2, 3, 1))
    same(library, scores, stored(exact(q).transpose(0, 2, 1, 3) @ exact(q).transpose(0, 2, 3, 1)))


def test_operands_of_every_index_and_several_outputs(library):
    a, b, c = whole(2, 20, 64), whole(64, 24), whole(2, 20, 24)
    row, column, scale = whole(2, 20, dtype=np.float32), whole(1, 24), np.float32([3])
    text = "z = s * acc * row[m] + column[n] + t * c[m, n]; relu(z), fp32(z), sum(z, m), max(z, n), sum(z)"
    operands = {name: library.put(array) for name, array in {"row": row, "column": column, "c": c, "s": scale}.items()}
    results = autotune.matmul(library.put(a), library.put(b), epilogue=text, t=np.float32(0.5), **operands)
    z = 3 * (exact(a) @ exact(b)) * row[..., None] + exact(column) + 0.5 * exact(c)
    for result, expected in zip(results, (stored(z.clip(0)), z, z.sum(1), z.max(2), z.sum((1, 2))), strict=True):
        same(library, result, expected)


def test_out_may_be_the_operand_which_is_not_read_when_beta_is_zero(library):
    a, b, c = whole(70, 64), whole(64, 72), whole(70, 72)
    for beta, start in ((2.0, c), (0.0, np.full_like(c, np.nan))):
        out = library.put(start)
        autotune.matmul(
            library.put(a), library.put(b), epilogue="linear_combination", alpha=0.5, beta=beta, c=out, out=out
        )
        same(library, out, stored(0.5 * exact(a) @ exact(b) + beta * exact(c)))


def test_gate_and_up_are_the_halves_of_one_weight(emulated):
    x, gate, up = whole(20, 64), whole(36, 64, seed=1), whole(36, 64, seed=2)
    result = autotune.matmul(emulated.put(x), emulated.put(np.vstack([gate, up])).T, epilogue="relu(gate) - up")
    same(emulated, result, stored((exact(x) @ exact(gate).T).clip(0) - exact(x) @ exact(up).T))


@pytest.mark.parametrize(("precision", "expected"), [("full", 1 + 2**-12), ("tf32", 1)])
def test_fp32_keeps_all_its_bits_unless_tf32_is_asked_for(emulated, precision, expected):
    a, identity = np.full((8, 32), 1 + 2**-12, np.float32), np.eye(32, dtype=np.float32)
    result = autotune.matmul(emulated.put(a), emulated.put(identity), precision=precision)
    same(emulated, result, np.full((8, 32), expected))


def test_block_scales(library):
    a, b = whole(20, 256, dtype=E4M3), whole(256, 256, dtype=E4M3)
    a_scales, b_scales = (2 ** whole(*shape, dtype=np.float32) for shape in ((20, 2), (2, 2)))
    result = autotune.matmul(
        library.put(a), library.put(b).T, block_scales=(library.put(a_scales), library.put(b_scales).T)
    )
    scaled_b = exact(b) * b_scales.repeat(128, 0).repeat(128, 1)
    same(library, result, stored((exact(a) * a_scales.repeat(128, 1)) @ scaled_b.T))


@pytest.mark.parametrize(
    ("offsets", "ends"),
    [
        ([10, 10, 90], [10, 10, 90]),
        ([0, 0, 0], [0, 0, 0]),
        ([-5, 70, 30], [0, 70, 70]),
        ([20, 2**31 - 1, 50], [20, 104, 104]),
    ],
)
def test_offsets_are_clamped_and_rows_past_the_last_are_zero(library, offsets, ends):
    x, w, dy, on_device = whole(104, 64), whole(3, 64, 40), whole(104, 40), library.put(np.int32(offsets))
    forward, gradient = np.zeros((104, 40)), np.zeros((3, 64, 40))
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        forward[rows], gradient[group] = exact(x[rows]) @ exact(w[group]), exact(x[rows]).T @ exact(dy[rows])
    x[ends[-1] :], dy[ends[-1] :] = np.nan, np.nan
    same(library, autotune.grouped_matmul(library.put(x), library.put(w), on_device), stored(forward))
    same(library, autotune.grouped_matmul(library.put(x).T, library.put(dy), on_device), stored(gradient))


@pytest.mark.parametrize("repeats", [1, 15])
def test_a_list_of_problems_of_different_sizes(library, repeats):
    shapes = [(10, 16, 64), (130, 24, 8), (0, 8, 8), (7, 9, 11), (8, 8, 0)] * repeats
    a, b = [whole(m, k) for m, _, k in shapes], [whole(k, n, seed=1) for _, n, k in shapes]
    biases = [whole(n) for _, n, _ in shapes]
    on_device = ([library.put(each) for each in arrays] for arrays in (a, b, biases))
    results = autotune.grouped_matmul(next(on_device), next(on_device), epilogue="acc + bias[n]", bias=next(on_device))
    for result, left, right, bias in zip(results, a, b, biases, strict=True):
        same(library, result, stored(exact(left) @ exact(right) + exact(bias)))
    assert autotune.grouped_matmul([], []) == []


def test_a_prepared_call_is_right_on_other_arrays_and_other_signatures(library):
    b, bias = whole(64, 24), whole(24)
    call = autotune.prepare(
        autotune.matmul, library.put(whole(16, 64)), library.put(b), epilogue="bias", bias=library.put(bias)
    )
    a, out = whole(17, 72, seed=3), library.put(whole(16, 24))
    for view in (lambda x: x[:16, :64], lambda x: x[:, 1:65]):
        for rows in (library.put(np.ascontiguousarray(view(a))), view(library.put(a))):
            same(library, call(rows, library.put(b)), stored(exact(view(a)) @ exact(b) + exact(bias)))
    assert call(library.put(a[:16, :64]), library.put(b), out=out, bias=library.put(-bias)) is out
    same(library, out, stored(exact(a[:16, :64]) @ exact(b) - exact(bias)))


def test_bad_calls_name_the_cause_and_write_nothing(library):
    host = whole(64, 64)
    a, b, out, vector = library.put(host), library.put(host), library.put(host), library.put(whole(64))
    autotune.matmul(a, b, out=library.put(host))  # the checks must also hold once the signature is known
    bad_calls = {
        "out overlaps a": lambda: autotune.matmul(a, b, out=a),
        "out overlaps b": lambda: autotune.matmul(a, out, out=out.T),
        "out overlaps c": lambda: autotune.matmul(a, b, epilogue="acc + c[m, n]", c=out.T, out=out),
        "a has k = 64 and b has k = 32": lambda: autotune.matmul(a, b[:32], out=out),
        "result has shape": lambda: autotune.matmul(a, b[:, :24], out=out),
        "must be the same": lambda: autotune.matmul(a, library.put(whole(64, 64, dtype=np.float16)), out=out),
        "unsupported element type 'complex64'": lambda: autotune.matmul(
            *[library.put(np.ones((8, 8), np.complex64))] * 2
        ),
        "on the host": lambda: autotune.matmul(host, host),
        "b is a numpy.ndarray": lambda: autotune.matmul(a, host, out=out),
        "b must be an array": lambda: autotune.matmul(a, 2.0),
        "pass it as bias=": lambda: autotune.matmul(a, b, epilogue="acc + bias[n]", out=out),
        "bais is neither": lambda: autotune.matmul(a, b, bais=vector, out=out),
        r"bias\[n\] must have shape \(64,\)": lambda: autotune.matmul(a, b, epilogue="bias", bias=vector[:9], out=out),
        "out is bf16, but the result is fp32": lambda: autotune.matmul(a, b, out_dtype="fp32", out=out),
        "precision must be": lambda: autotune.matmul(a, b, precision="high", out=out),
        "int32": lambda: autotune.grouped_matmul(a, b, library.put(np.float32([64]))),
        "columns in one epilogue tile": lambda: autotune.matmul(
            a, library.put(whole(64, 264)), epilogue="topk_softmax(acc, 2)"
        ),
    }
    for cause, call in bad_calls.items():
        with pytest.raises(InputError, match=cause):
            call()
    for array in (a, out):
        same(library, array, exact(host))


def test_slices_of_one_buffer_that_do_not_meet_are_no_overlap(library):
    host, b = whole(32, 128), whole(64, 64)
    buffer = library.put(host)
    autotune.matmul(buffer[:, :64], library.put(b), out=buffer[:, 64:])
    same(library, buffer[:, 64:], stored(exact(host[:, :64]) @ exact(b)))


def test_record_writes_the_calls_that_ran(emulated, tmp_path):
    x, w = emulated.put(whole(2, 8, 64)), emulated.put(whole(24, 64))
    with autotune.record(tmp_path / "shapes.csv"):
        for _ in range(3):
            autotune.matmul(x, w.T)
    autotune.matmul(x, w.T)
    (row,) = autotune.workloads.read_workloads([tmp_path / "shapes.csv"])
    assert (row.problem, row.count) == (autotune.Gemm(m=16, n=24, k=64), 3)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((24, 64), (64,)), ((64,), (3, 64, 24)), ((3, 3, 64), (64,)), ((64,), (64,))]
)
def test_a_product_with_a_vector_updates_an_operand_of_its_own_shape(library, a_shape, b_shape):
    a, b = whole(*a_shape), whole(*b_shape, seed=1)
    c = np.asarray(whole(*np.shape(acc := exact(a) @ exact(b))))
    out = library.put(c)
    autotune.matmul(library.put(a), library.put(b), epilogue="acc + c[m, n]", c=out, out=out)
    same(library, out, stored(acc + exact(c)))


def test_a_prepared_call_takes_new_numbers_and_types_and_still_refuses_an_overlap(library):
    a, b = whole(16, 64), whole(64, 24)
    x, w, acc = library.put(a), library.put(b), exact(a) @ exact(b)
    call = autotune.prepare(autotune.matmul, x, w, epilogue="acc * s", s=np.float32(2))
    same(library, call(x, w), stored(2 * acc))
    for number in (3, np.float64(3), library.put(np.float32([3]))):
        same(library, call(x, w, s=number), stored(3 * acc))
    same(library, call(library.put(a.astype(np.float16)), library.put(b.astype(np.float16))), 2 * acc)
    with pytest.raises(InputError, match="out overlaps a"):
        call(x, w, out=x.reshape(-1)[: 16 * 24].reshape(16, 24))
    with pytest.raises(InputError, match="no kernel to prepare"):
        autotune.prepare(autotune.grouped_matmul, [], [])


@pytest.mark.parametrize(
    "choices",
    [
        {"scheduler": "stream_k", "splits": 2},
        {"scheduler": "dynamic_persistent", "epilogue_schedule": "staged"},
        {"cluster_k": 2, "swap": True, "epilogue_schedule": "direct"},
    ],
)
def test_threads_update_in_place_once_under_every_way_of_sharing_work(emulated, choices):
    use(autotune.Gemm(m=72, n=48, k=256, epilogue="acc + c[m, n]"), {"tile": (64, 48, 64)} | choices)

    def work(seed):
        a, b, c = (whole(*shape, seed=seed) for shape in ((72, 256), (48, 256), (72, 48)))
        out = emulated.put(c)
        autotune.matmul(emulated.put(a), emulated.put(b).T, epilogue="acc + c[m, n]", c=out, out=out)
        same(emulated, out, stored(exact(a) @ exact(b).T + exact(c)))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(6)))
    assert [call.choice.origin for call in CALLS.values()] == ["exact"]


def far_apart(host, axis, shift):
    """A copy that spans over 2^32 elements along `axis`. Only the pages that it touches take memory."""
    strides = list(host.strides)
    strides[axis] = (2**32 // (host.shape[axis] - 1) // 16 + 1) * 16 * host.itemsize
    size = strides[axis] * (host.shape[axis] - 1) + host.nbytes + 16
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    array = DeviceArray(host.shape, host.dtype, memory, shift * host.itemsize, strides)
    array[...] = host
    return array


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("schedule", "swap", "shift"), [("tma", False, 0), ("staged", False, 1), ("staged", True, 0), ("direct", True, 1)]
)
def test_offsets_past_two_to_the_32_elements(emulated, schedule, swap, shift, axis):
    text, misaligned = "z = acc * s[m] + c[m, n]; z, sum(z, n)", "a+b+out" if shift else "none"
    problem = autotune.Gemm(m=24, n=16, k=32, batch=2, b_layout="row", epilogue=text, misaligned=misaligned)
    use(problem, {"tile": (64, 16, 64), "epilogue_schedule": schedule, "swap": swap})
    hosts = whole(2, 24, 32), whole(2, 32, 16), whole(2, 24), whole(2, 24, 16), whole(2, 24, 16, seed=1)
    a, b, s, c, out, sums = (far_apart(each, axis, shift) for each in (*hosts, whole(2, 24, dtype=np.float32)))
    autotune.matmul(a, b, epilogue=text, s=s, c=c, out=(out, sums))
    z = exact(a) @ exact(b) * exact(s)[..., None] + exact(c)
    same(emulated, out, stored(z))
    same(emulated, sums, z.sum(2))
    assert [call.choice.origin for call in CALLS.values()] == ["exact"]


def test_arrays_on_two_devices_are_refused(emulated, monkeypatch):
    a, b, library = emulated.put(whole(8, 16)), emulated.put(whole(16, 8)), LIBRARIES[DeviceArray]
    view = library.view
    monkeypatch.setattr(library, "view", lambda array, dtype: view(array, dtype)._replace(device=int(array is b)))
    with pytest.raises(InputError, match="a on GPU 0, b on GPU 1"):
        autotune.matmul(a, b)


def test_a_refused_launch_is_an_error_and_leaves_the_call_usable_by_other_threads(emulated):
    a, b = whole(8, 16), whole(16, 8)
    x, w = emulated.put(a), emulated.put(b)
    autotune.matmul(x, w)
    (call,) = CALLS.values()
    config = call.plan.launches[-1].config
    config.gridDimY = 2
    with pytest.raises(autotune.GpuError, match="only x is modelled"):
        autotune.matmul(x, w)
    config.gridDimY = 1
    with ThreadPoolExecutor(1) as pool:
        same(emulated, pool.submit(autotune.matmul, x, w).result(), stored(exact(a) @ exact(b)))


def test_reserved_sms_shrink_the_grid_of_a_known_call(machine):
    a, b, sms = whole(2048, 16), whole(16, 2048 if machine.on_gpu else 8), driver.describe_device(0).sms
    x, w, usable = machine.put(a), machine.put(b), min(sms // 2, 8)
    autotune.matmul(x, w)
    try:
        autotune.reserve_sms(sms - usable)
        same(machine, autotune.matmul(x, w), stored(exact(a) @ exact(b)))
        (call,) = CALLS.values()
        assert call.plan.launches[-1].config.gridDimX <= usable
        autotune.reserve_sms(sms)
        with pytest.raises(InputError, match=f"has only {sms}"):
            autotune.matmul(x, w)
        with pytest.raises(InputError, match="from 0 up, not -1"):
            autotune.reserve_sms(-1)
    finally:
        autotune.reserve_sms(0)


@pytest.mark.parametrize("text", ["gelu(acc + x[m, n])", "erf(acc + x[m, n])"])
def test_approximated_functions_hold_for_every_half_value(machine, text):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    zeros = machine.put(np.zeros((256, 8), np.float16))
    got = exact(machine.get(autotune.matmul(zeros, zeros.T, epilogue=text, x=machine.put(x))))
    with np.errstate(invalid="ignore"):
        x = exact(x)
        wanted = special.erf(x) if "erf" in text else x * special.ndtr(x)  # NaN at -inf, as in PyTorch
    np.testing.assert_allclose(got, wanted, rtol=1.1 * 2**-11, atol=2e-6)  # hardly more than the rounding to fp16


@pytest.mark.parametrize("remembered_bytes", [4096, 1 << 18])
def test_a_call_follows_arrays_that_take_turns(library, monkeypatch, remembered_bytes):
    monkeypatch.setattr("autotune.runtime.launch.MAX_REMEMBERED_BYTES", remembered_bytes)
    hosts = [whole(16, 16, seed=seed) for seed in range(4)]
    arrays, outs = ([library.put(each) for each in hosts] for _ in range(2))
    call, rng = autotune.prepare(autotune.matmul, *arrays[:2], epilogue="s * acc", s=1.0), np.random.default_rng(0)
    for i, j, k, s in rng.integers(0, (4, 2, 2, 2), (60, 4)):
        call(arrays[i], arrays[j], out=outs[k], s=s + 1.0)
        same(library, outs[k], stored((s + 1) * exact(hosts[i]) @ exact(hosts[j])))


def test_only_recent_plans_remember_argument_blocks(emulated, monkeypatch):
    monkeypatch.setattr("autotune.runtime.launch.MAX_REMEMBERING_PLANS", 2)
    monkeypatch.setattr("autotune.runtime.launch._remembering", deque())
    a = emulated.put(whole(16, 16))
    for rows in range(2, 8):
        autotune.matmul(a[:rows], a)
    assert sum(bool(call.plan._blocks) for call in CALLS.values()) == 2


def test_a_plan_whose_addresses_never_recur_stays_small_and_displaces_no_other(emulated, monkeypatch):
    monkeypatch.setattr("autotune.runtime.launch.MAX_REMEMBERING_PLANS", 2)
    monkeypatch.setattr("autotune.runtime.launch.MAX_REMEMBERED_BYTES", 2048)
    monkeypatch.setattr("autotune.runtime.launch._remembering", deque())
    a, outs = emulated.put(whole(16, 16)), emulated.put(whole(200, 4, 16))
    autotune.matmul(a, a)
    for out in outs:
        autotune.matmul(a[:4], a, out=out)
    steady, restless = (call.plan._blocks for call in CALLS.values())
    assert len(steady) == 1
    assert 0 < sum(len(content) for blocks in restless.values() for _, content in blocks) <= 2048
