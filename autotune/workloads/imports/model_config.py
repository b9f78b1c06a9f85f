"""A Hugging Face config.json: its stacks of blocks, their types, and a row for each layer and number of tokens."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.problems import SCALE_BLOCK, Gemm, GroupedGemm
from autotune.workloads.imports.model_layers import Layer, Stack
from autotune.workloads.imports.products import ROW_SCALES, TENSOR_SCALES, Skipped, element_type, typed_product
from autotune.workloads.row import Row

SIGNATURE = re.compile(r"\A\s*\{")
DEFAULT_TOKENS = (1, 16, 128, 2048)

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")

Json = Mapping[str, Any]


class ModelOptions(NamedTuple):
    tokens: Sequence[int] = ()
    tensor_parallel: int = 1
    separate_projections: bool = False


def read_model_config(text: str, label: str, options: ModelOptions, skipped: Skipped) -> Iterator[Row]:
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{label}, line {error.lineno}, column {error.colno}: not JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{label} is nested too deeply, or has too long a number, for a model config") from None
    try:
        yield from _rows(config, options, lambda reason: skipped(f"{label}: {reason}"))
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


def _section(config: Json, *keys: str) -> Json:
    return next((value for key in keys if isinstance(value := config.get(key), dict)), {})


def _rows(config: Json, options: ModelOptions, skipped: Skipped) -> Iterator[Row]:
    text = _section(config, *_TEXT_SECTIONS) or config
    model = str(config.get("model_type", "model"))[:80]
    quantization = _section(config, "quantization_config") or _section(text, "quantization_config")
    for stack, layers in _stacks(config, text, options, skipped):
        given = (section.get(key) for section in (stack.config, config, text) for key in ("dtype", "torch_dtype"))
        dtype = element_type(str(next(filter(None, given), "bf16")))
        for layer in layers:
            name = " ".join(filter(None, (model, stack.role, layer.name)))
            fields: dict[str, Any] = {"n": layer.n, "k": layer.k, "dtype": dtype, "out_dtype": dtype, "epilogue": "acc"}
            if quantization and stack.role != "vision" and _is_quantized(layer, quantization):
                try:
                    fields |= _quantized_fields(quantization)
                except InputError as error:
                    skipped(f"{name!r}: {error}")
                    continue
            if stack.family == "gpt2" and layer.part != "head":
                fields["b_layout"] = "row"  # Conv1D stores [k, n]
            for tokens in dict.fromkeys(options.tokens or DEFAULT_TOKENS):
                yield Row(_problem(layer, tokens, fields), name, layer.repeats)


def _problem(layer: Layer, tokens: int, fields: dict[str, Any]) -> Gemm:
    epilogue = fields["epilogue"] + (" + bias[n]" if layer.bias else "")
    if not layer.experts:
        return typed_product(fields | {"m": tokens, "epilogue": epilogue}, bias=fields["out_dtype"])
    grouped = {"m": tokens * layer.experts_per_token, "groups": layer.experts}
    grouped_epilogue = re.sub(r"b_scale(?!\[)", "b_scale[g]", epilogue.replace("[n]", "[g, n]"))
    return typed_product(fields | grouped | {"epilogue": grouped_epilogue}, GroupedGemm, bias=fields["out_dtype"])


def _stacks(config: Json, text: Json, options: ModelOptions, skipped: Skipped) -> Iterator[tuple[Stack, list[Layer]]]:
    family = str(text.get("model_type") or config.get("model_type"))
    language = Stack(text, family, "", options.tensor_parallel, options.separate_projections)
    if "hybrid_override_pattern" in text or _section(text, "ffn_config"):
        raise InputError(f"the blocks of {family[:80]!r} are not supported; record a run of the model instead")
    for kind in dict.fromkeys(language.other_layer_types):
        skipped(f"the token mixing of the {kind[:40]!r} layers: only attention is imported")
    two_stacks = text.get("is_encoder_decoder") or "decoder_layers" in text or "num_decoder_layers" in text
    for role in ("encoder", "decoder") if two_stacks else ("",):
        stack = replace(language, role=role)
        yield stack, list(stack.layers())

    if vision := _section(config, "vision_config"):
        tower = replace(language, config=vision, role="vision")
        tower.family = str(vision.get("model_type", family)).removesuffix("_vision")
        try:
            yield tower, list(tower.layers())
            skipped("the patch embedding and projector of vision_config: only its blocks are imported")
        except InputError as error:
            skipped(f"vision_config: {error}")
    for key in config:
        if key not in (*_TEXT_SECTIONS, "vision_config") and {"hidden_size", "d_model"} & {*_section(config, key)}:
            skipped(f"{key[:40]!r}: only the language model and the vision tower are imported")


def _is_quantized(layer: Layer, quantization: Json) -> bool:
    """Routers and lm_head stay in the model's type, and so does attention where the config exempts it as a whole."""
    exempt = str([quantization.get(key) for key in ("modules_to_not_convert", "ignored_layers", "ignore")])
    return layer.part == "mlp" or (layer.part == "attention" and not re.search(r"\*\.?self_attn[.*]*'", exempt))


def _quantized_fields(quantization: Json) -> dict[str, str]:
    method = str(quantization.get("quant_method") or "an unnamed method")[:40]
    dtype = "e5m2" if quantization.get("fmt") == "e5m2" else "e4m3"
    block, by_row = quantization.get("weight_block_size"), method == "fbgemm_fp8"
    if method == "compressed-tensors":
        groups = _section(quantization, "config_groups")
        group = _section(groups, *groups)
        weights, activations = _section(group, "weights"), _section(group, "input_activations")
        if (weights.get("num_bits"), activations.get("num_bits")) != (8, 8):
            raise InputError("compressed-tensors is supported only with 8-bit weights and 8-bit activations")
        dtype = "int8" if weights.get("type") == "int" else dtype
        block = weights.get("block_structure") or weights.get("group_size")
        by_row = weights.get("strategy") == "channel" or activations.get("strategy") == "token"
    elif method not in ("fp8", "fbgemm_fp8") and quantization.get("quant_algo") != "FP8":
        raise InputError(f"weights quantized with {method!r} are not supported")
    if not block:
        return {"dtype": dtype, "epilogue": ROW_SCALES if by_row else TENSOR_SCALES}
    if block != [SCALE_BLOCK, SCALE_BLOCK] or dtype == "int8":
        raise InputError(f"{dtype} scales on blocks of {str(block)[:40]} are not supported, only fp8 on 128x128")
    return {"dtype": dtype, "scaling": "block"}
