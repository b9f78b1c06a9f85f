import json

import pytest

from autotune.errors import InputError
from autotune.problems import Gemm, GroupedGemm
from autotune.workloads import Row, read_workloads, sources


@pytest.fixture
def skipped():
    return []


@pytest.fixture
def read(tmp_path, skipped):
    def read(content, **options):
        path = tmp_path / "input"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return read_workloads([path], skipped=skipped.append, **options)

    return read


def test_tunableop(read, skipped):
    rows = read(
        "Validator,PT_VERSION,2.9.0\n"
        "GemmTunableOp_Half_TN,tn_256_24_512,Default,inf\n"
        "GemmAndBiasTunableOp_tf32_NT,nt_64_32_16_ld_64_33_64,Default,0.1,BLAS_PARAMS: - { M: 64, N: 32 }\n"
        "GemmStridedBatchedTunableOp_BFloat16_NN,nn_64_8_30_B_6_ld_64_32_64\n"
        "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_64_32_16_ld_16_16_64_rw_1_bias_None\n"
        "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_Half_TN,tn_64_32_16_ld_16_16_64_rw_0_bias_Half\n"
        "GemmTunableOp_c10::complex<float>_NN,nn_8_8_8\n"
        "GemmTunableOp_Half_TN,tn_25"
    )
    biased = {"epilogue": "acc + bias[n]", "misaligned": "a"}
    assert [row.problem for row in rows] == [
        Gemm(m=24, n=256, k=512, dtype="fp16"),
        Gemm(m=32, n=64, k=16, dtype="tf32", a_layout="col", b_layout="row", **biased),
        Gemm(m=8, n=64, k=30, batch=6, b_layout="row", misaligned="none"),
        Gemm(m=32, n=64, k=16, dtype="e4m3", out_dtype="fp16", epilogue="scaled"),
    ]
    for message, line, cause in zip(skipped, (6, 7, 8), ("fnuz", "complex", "tn_25"), strict=True):
        assert f"line {line}:" in message and cause in message


def log_line(compute="", dtype="R_16BF", out="rows=64 cols=8 ld=64", beta="0", level="Trace"):
    return (
        f"[2026-01-01 10:00:00][cublasLt][1][{level}][cublasLtMatmul] "
        f"A=0X10 Adesc=[type={dtype} rows=32 cols=64 ld=32] B=0X20 Bdesc=[type={dtype} rows=32 cols=8 ld=32] "
        f"C=0X30 Cdesc=[type=R_16BF {out}] D=0X30 Ddesc=[type=R_16BF {out}] "
        f"computeDesc=[computeType=COMPUTE_32F transa=OP_T {compute}] algo=[algoId=1] beta={beta} stream=0X0\n"
    )


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        (log_line(), {}),
        (log_line(beta="?"), {"epilogue": "acc + beta * c[m, n]"}),
        (log_line("epilogue=EPILOGUE_GELU_BIAS biasPointer=0x40"), {"epilogue": "bias_gelu_tanh"}),
        (log_line(out="rows=64 cols=8 ld=65 batchCount=3 stridedBatchOffset=520"), {"batch": 3, "misaligned": "out"}),
        (
            log_line("epilogue=EPILOGUE_BIAS", out="rows=64 cols=8 ld=8 order=ORDER_ROW"),
            {"m": 64, "n": 8, "epilogue": "acc + bias[m]"},
        ),
        (
            log_line("aScalePointer=0x50 bScalePointer=0x0 fastAccumMode=1", "R_8F_E4M3"),
            {"dtype": "e4m3", "epilogue": "acc * b_scale", "precision": "fast"},
        ),
        (
            log_line("aScaleMode=BLK128x128_32F bScaleMode=VEC128_32F", "R_8F_E4M3"),
            {"dtype": "e4m3", "scaling": "block"},
        ),
    ],
)
def test_cublaslt_call(read, line, fields):
    assert read(line) == [Row(Gemm(**{"m": 8, "n": 64, "k": 32} | fields))]


@pytest.mark.parametrize("max_file_bytes", [1000, sources.MAX_FILE_BYTES])
def test_cublaslt_counts_calls_and_lists_the_rest(read, skipped, monkeypatch, max_file_bytes):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", max_file_bytes)
    step = "loss 0.5\n" + log_line(level="Api") + log_line() + log_line(dtype="R_4F_E2M1")
    assert read(step * 5 + log_line()[:120]) == [Row(Gemm(m=8, n=64, k=32), count=5)]
    assert "line 4 and 4 more: the type 'R_4F_E2M1'" in skipped[0]
    assert "line 21: the line is incomplete" in skipped[1]


def test_a_file_with_nothing_to_run_is_refused_after_the_reasons(read, skipped):
    with pytest.raises(InputError, match="no problem that we can run"):
        read(log_line("aScaleMode=VEC32_UE8M0 bScaleMode=VEC32_UE8M0", "R_8F_E4M3"))
    assert "VEC32_UE8M0" in skipped[0]


def test_cutlass(read, skipped):
    rows = read(
        "a line of the profiler's report\n"
        * 80
        + "Problem,Provider,OperationKind,Operation,m,n,k,A,B,C,D,alpha,beta,batch_count,op_class,problem-sizes\n"
        "1,CUTLASS,gemm,one,64,32,16,f16:row,f16:column,void:column,f16:column,1,0,1,tensorop,\n"
        "1,CUTLASS,gemm,two,64,32,16,f16:row,f16:column,void:column,f16:column,1,0,1,simt,\n"
        "2,CUTLASS,gemm,one,64,32,16,f32:row,f32:row,f32:row,,2,1,4,tensorop,\n"
        "3,CUTLASS,grouped_gemm,one,,,,bf16:row,bf16:column,bf16:row,,1,0,,tensorop,'[8x64x32][24x64x32]'\n"
        "4,CUTLASS,spgemm,one,64,32,16,f16:row,f16:column,f16:row,,1,0,1,tensorop,\n"
    )
    assert rows == [
        Row(Gemm(m=32, n=64, k=16, dtype="fp16")),
        Row(Gemm(m=64, n=32, k=16, batch=4, dtype="tf32", b_layout="row", epilogue="alpha * acc + beta * c[m, n]")),
        Row(GroupedGemm(m=32, n=64, k=32, groups=2, group_sizes=(8, 24))),
    ]
    assert len(skipped) == 1 and "line 86: the operation kind 'spgemm'" in skipped[0]


DENSE = {
    **{"model_type": "llama", "hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64},
    **{"intermediate_size": 640, "num_hidden_layers": 3, "vocab_size": 1001, "torch_dtype": "float16"},
}
SPARSE = DENSE | {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def shapes(rows):
    return {row.name.split(" ", 1)[1]: (row.problem.n, row.problem.k, row.count) for row in rows}


def test_dense_config(read):
    rows = read(DENSE, tokens=[1, 16])
    assert {(row.problem.m, row.problem.dtype) for row in rows} == {(1, "fp16"), (16, "fp16")}
    common = {"o": (256, 512, 3), "down": (256, 640, 3), "lm_head": (1001, 256, 1)}
    assert shapes(rows) == common | {"qkv": (768, 256, 3), "gate_up": (1280, 256, 3)}
    assert shapes(read(DENSE, separate_projections=True)) == common | {
        **{"q": (512, 256, 3), "k": (128, 256, 3), "v": (128, 256, 3), "gate": (640, 256, 3), "up": (640, 256, 3)}
    }


def test_tensor_parallel_copies_key_value_heads_that_it_cannot_split(read):
    assert shapes(read(DENSE, tensor_parallel=4)) == {
        **{"qkv": (256, 256, 3), "o": (256, 128, 3), "gate_up": (320, 256, 3), "down": (256, 160, 3)},
        "lm_head": (251, 256, 1),
    }
    with pytest.raises(InputError, match=r"attention heads \(8\) cannot be split evenly over 3"):
        read(DENSE, tensor_parallel=3)


def test_gpt2_is_ungated_with_bias_and_transposed_weights(read):
    rows = read({"model_type": "gpt2", "n_embd": 64, "n_head": 2, "n_layer": 2, "vocab_size": 96}, tokens=[4])
    assert rows[2] == Row(Gemm(m=4, n=256, k=64, b_layout="row", epilogue="acc + bias[n]"), "gpt2 up", 2)
    assert rows[-1].problem == Gemm(m=4, n=96, k=64)


def test_deepseek_config(read):
    latent = {"kv_lora_rank": 32, "q_lora_rank": 48, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24}
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    rows = read(SPARSE | latent | fp8 | {"first_k_dense_replace": 1, "n_shared_experts": 3}, tokens=[5])
    assert shapes(rows) == {
        **{"q_a": (48, 256, 3), "q_b": (192, 48, 3), "kv_a": (40, 256, 3), "kv_b": (320, 32, 3), "o": (256, 192, 3)},
        **{"gate_up": (1280, 256, 1), "down": (256, 640, 1), "router": (16, 256, 2), "lm_head": (1001, 256, 1)},
        **{"experts gate_up": (256, 256, 2), "experts down": (256, 128, 2)},
        **{"shared gate_up": (768, 256, 2), "shared down": (256, 384, 2)},
    }
    problems = {row.name: row.problem for row in rows}
    experts = GroupedGemm(m=10, n=256, k=128, groups=16, dtype="e4m3", out_dtype="fp16", scaling="block")
    assert problems["llama experts down"] == experts
    assert problems["llama router"].dtype == problems["llama lm_head"].dtype == "fp16"


def test_nested_config(read, skipped):
    vision = {"hidden_size": 32, "num_heads": 2, "depth": 5, "intermediate_size": 80, "hidden_act": "gelu"}
    found = shapes(read({"text_config": SPARSE, "vision_config": vision, "audio_config": {"d_model": 8}}))
    assert "gate_up" not in found
    assert (found["experts gate_up"], found["vision up"]) == ((256, 256, 3), (80, 32, 5))
    assert "patch embedding" in skipped[0] and "audio_config" in skipped[1]


def test_quantization(read, skipped):
    group = {"weights": {"num_bits": 8, "type": "int", "strategy": "channel"}, "input_activations": {"num_bits": 8}}
    int8 = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    expected = Gemm(m=1, n=768, k=256, dtype="int8", out_dtype="fp16", epilogue="scaled")
    assert read(DENSE | {"quantization_config": int8})[0].problem == expected
    four_bit = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    assert list(shapes(read(DENSE | {"quantization_config": four_bit}))) == ["qkv", "o", "lm_head"]
    assert len(skipped) == 2 and all("mxfp4" in message for message in skipped)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"hidden_size": 8,\n}', "line 2, column 1"),
        ('{"a":' * 100_000, "nested too deeply"),
        ({"model_type": "resnet"}, "no transformer"),
        (DENSE | {"hidden_size": "big"}, "hidden_size must be"),
        (DENSE | {"num_hidden_layers": 10**9}, "at most"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_config(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("odd", [None, -1, 1.5, "x", [], [[]], {}, {"a": 1}, True])
def test_an_odd_value_in_a_config_gives_rows_or_our_error(read, odd):
    for key in [*SPARSE, "layer_types", "quantization_config", "text_config", "vision_config", "mlp_only_layers"]:
        try:
            assert read(SPARSE | {key: odd}, tokens=[1])
        except InputError as error:
            assert "input: " in str(error)
