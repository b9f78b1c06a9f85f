"""MXFP8 and NVFP4 by the path that every architecture has: a pass widens the factors to bf16."""

import ml_dtypes
import numpy as np
import pytest

import autotune
from autotune import Gemm, GroupedGemm, InputError
from autotune.runtime import driver
from autotune.runtime.bundling import write_bundle
from autotune.search_spaces import ARCHITECTURES, space_for
from autotune.workloads import problem_text, read_workloads
from tests.test_bundle import forbid_compiling, table_for
from tests.test_kernels import assert_right

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu


def scaled_identity_product(machine, a, a_scales, identity):
    ones = np.ones((len(identity), a_scales.shape[1]), a_scales.dtype)
    scales = machine.put(a_scales), machine.put(ones).T
    return machine.get(autotune.matmul(machine.put(a), machine.put(identity).T, block_scales=scales, out_dtype="fp32"))


@pytest.mark.parametrize("arch", ["sm90", "sm75"])
def test_every_nvfp4_code_times_every_scale_is_exact(machine, stand_in, arch):
    stand_in(arch)
    codes, scales = np.arange(32, dtype=np.uint8) % 16, np.arange(127, dtype=np.uint8).view(E4M3)
    a, scales = np.tile(codes[::2] | codes[1::2] << 4, (127, 1)), np.stack([scales, scales[::-1]], 1)
    one = 2 * np.eye(32, dtype=np.uint8)
    result = scaled_identity_product(machine, a, scales, one[:, ::2] | one[:, 1::2] << 4)
    np.testing.assert_array_equal(result, E2M1[codes] * scales.astype(float).repeat(16, 1))


def test_every_mxfp8_code_is_exact_under_far_apart_scales(machine):
    codes = np.arange(256, dtype=np.uint8)
    a = np.tile(np.where(codes % 128 == 127, 0, codes).astype(np.uint8).view(E4M3), (5, 1))
    scales = 2.0 ** np.random.default_rng(0).integers(-110, 110, (5, 8))
    result = scaled_identity_product(machine, a, scales.astype(E8M0), np.eye(256).astype(E4M3))
    np.testing.assert_array_equal(result, a.astype(float) * scales.repeat(32, 1))


@pytest.mark.parametrize(
    "problem",
    [
        Gemm(m=70, n=90, k=133, batch=2, dtype="e5m2", scaling="mxfp8", a_layout="col", epilogue="swiglu"),
        Gemm(m=70, n=88, k=650, dtype="e2m1", b_layout="row", epilogue="acc * scale"),
        Gemm(m=5, n=8, k=0, dtype="e2m1"),
        GroupedGemm(m=100, n=64, k=96, groups=3, dtype="e2m1", group_sizes=(30, 0, 50)),
    ],
)
def test_the_default_passes_the_tuners_check(machine, problem):
    assert_right([(problem, [autotune.lookup(problem).config])], machine)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture_has_a_default(arch):
    problem = Gemm(m=300, n=512, k=1024, dtype="e2m1")
    assert space_for(arch).refusal(problem.widened, autotune.lookup(problem, arch=arch).config) is None


@pytest.mark.parametrize(("columns", "scaling"), [("dtype=e2m1", "nvfp4"), ("dtype=e4m3 scaling=mxfp8", "mxfp8")])
def test_a_workload_names_the_format(columns, scaling):
    (row,) = read_workloads([f"gemm m=8 n=16 k=64 {columns}"])
    assert (row.problem.scaling, row.problem.out_dtype, row.problem.flops) == (scaling, "bf16", 2 * 8 * 16 * 64)
    assert read_workloads([problem_text(row.problem)])[0].problem == row.problem


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dtype": "e2m1", "k": 33}, "k must be even"),
        ({"scaling": "mxfp8"}, "need e4m3 or e5m2 factors, not bf16"),
        ({"dtype": "e4m3", "scaling": "nvfp4"}, "need e2m1x2 factors"),
        ({"out_dtype": "uint8"}, "unsupported element type 'uint8'"),
        ({"epilogue": "e2m1x2(acc)"}, "there is no function"),
    ],
)
def test_a_bad_problem_is_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        Gemm(**{"m": 8, "n": 8, "k": 32} | fields)


def test_a_bundle_serves_other_sizes(emulated, tmp_path, monkeypatch):
    write_bundle(table_for(driver.describe_device(0), Gemm(m=16, n=64, k=64, dtype="e2m1")), tmp_path / "t.bundle")
    forbid_compiling(monkeypatch)
    autotune.load(tmp_path / "t.bundle", compile=False)
    a, scales = emulated.put(np.full((9, 21), 0x24, np.uint8)), emulated.put(np.full((9, 3), 2, E4M3))
    assert (emulated.get(autotune.matmul(a, a.T, block_scales=(scales, scales.T))) == 21 * (4**2 + 2**2)).all()


def test_a_bad_call_is_refused(emulated):
    a, scales = emulated.put(np.zeros((8, 16), np.uint8)), emulated.put(np.ones((8, 1), E4M3))
    with pytest.raises(InputError, match="a: unsupported element type 'uint8', which serves only for NVFP4 factors"):
        autotune.matmul(a, a.T)
    with pytest.raises(InputError, match=r"must be e4m3 of shape \(8, 2\)"):
        autotune.matmul(a, a.T, block_scales=(scales, scales.T))


def test_bytes_in_the_wrong_place_are_refused_by_their_own_name(emulated):
    raw, x, fp8 = (emulated.put(np.zeros((8, 8), dtype)) for dtype in (np.uint8, np.float16, E4M3))
    image, vector = x.reshape(1, 8, 8), raw[0]
    for name, call in {
        "bias": lambda: autotune.matmul(x, x, epilogue="bias", bias=vector),
        "out": lambda: autotune.matmul(x, x, out=raw),
        "offsets": lambda: autotune.grouped_matmul(x, x, vector),
        "a's block scales": lambda: autotune.matmul(fp8, fp8, block_scales=(raw[:, :1], raw[:1])),
        "input_scale": lambda: autotune.conv(image, image, input_scale=vector, input_bias=vector),
        "b is": lambda: autotune.matmul(fp8, raw, block_scales=(fp8[:, :1], fp8[:1])),
    }.items():
        with pytest.raises(InputError, match=f"{name}.*uint8"):
            call()
