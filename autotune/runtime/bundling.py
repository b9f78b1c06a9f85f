"""Compiles all that a table's problems can need, at any size and alignment, and writes it as a bundle."""

import io
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from autotune.builder import compiler, cost, pass_source
from autotune.builder.pool import CompilerPool
from autotune.builder.product_source import product_source
from autotune.config import Config
from autotune.device import Device
from autotune.dtypes import DTYPES
from autotune.files import PathLike, write_atomically
from autotune.problems import Conv, Gemm, Problem
from autotune.runtime.bundle import Kernels, current_header, kind_of
from autotune.runtime.describe_conv import ACTIVATION, NAMES, describe_conv
from autotune.runtime.description import Description
from autotune.runtime.dispatch import described
from autotune.runtime.launch import Launch
from autotune.runtime.operands import View
from autotune.runtime.passes import Passes
from autotune.runtime.table import Table
from autotune.search_spaces import space_of

# A fallback is chosen for these sizes. Only topk_softmax makes legality depend on one, and 256 is its widest n.
TYPICAL_SIZES = {"m": 16384, "n": 256, "k": 1024}

Source = tuple[str, str]  # with its target


def write_bundle(table: Table, path: PathLike) -> int:
    """Returns the number of kernels."""
    if names := sorted({entry.problem.kernel for entry in table.kernel_entries}):
        warnings.warn(f"the entries of your own kernels are kept without code: {', '.join(names)}", stacklevel=2)
    sources: set[Source] = set()
    families: dict[tuple[Problem, str], Device] = {}  # what needs a fallback, on each architecture
    for entry in table.entries:
        space = space_of(entry.device)
        if refusal := space.refusal(entry.problem, entry.config):
            warnings.warn(f"the entry for {entry.problem} is kept without its kernel: {refusal}", stacklevel=2)
        else:
            sources.add((product_source(entry.problem, entry.config, space.arch), space.target))
        calls = list(_conv_calls(entry.problem)) if isinstance(entry.problem, Conv) else []
        sources.update(
            (source, space.target) for call in calls for source in _DescribedPasses(call, space.arch).sources
        )
        for problem in dict.fromkeys([entry.problem.key, *(call.problem.key for call in calls)]):
            variants = _variants(problem) if isinstance(problem, Gemm) else [problem]
            families.update({(variant, space.arch): entry.device for variant in variants})
    fallbacks: dict[str, list[Config]] = defaultdict(list)
    for (problem, arch), device in families.items():
        known = fallbacks[kind_of(problem)]
        if (config := _fallback(problem, device, known)) not in known:
            known.append(config)
        needed = product_source(problem, config, arch), *_sizeless_passes(problem, arch)
        sources.update((source, space_of(device).target) for source in needed)
    _compile_and_write(table, sources, fallbacks, path)
    return len(sources)


def _compile_and_write(table: Table, sources: set[Source], fallbacks: dict[str, list[Config]], path: PathLike) -> None:
    with CompilerPool() as pool:
        built = pool.map(lambda each: (compiler.source_key(*each), compiler.build(*each)), sorted(sources))
        kernels = Kernels(dict(built), fallbacks)
    members = {
        "bundle.json": msgspec.json.encode(current_header()),
        "table.json": msgspec.json.encode(table),
        "kernels": msgspec.msgpack.encode(kernels),
    }
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)  # undated, so that builds repeat
    write_atomically(path, buffer.getvalue())


def _fallback(problem: Problem, device: Device, known: Sequence[Config]) -> Config:
    """One of those known if it will do, so that problems share kernels."""
    space, gemm = space_of(device), problem.gemm.for_any_size
    # A TMA store is worth a config of its own, but alignments of a and b change only the passes.
    by_tma = space.hardware.has_tma and not gemm.is_misaligned("out")
    for config in known:
        if (config.epilogue_schedule == "tma") == by_tma and space.refusal(gemm, config) is None:
            return config
    return cost.best_with(gemm, device, {})


def _variants(problem: Gemm) -> Iterator[Problem]:
    """What the same call becomes at other sizes and addresses, as far as a kernel's source can tell."""
    fields: dict[str, Any] = asdict(problem) | TYPICAL_SIZES | {"batch": 1}
    groups = ((1, 9) if problem.ragged_axis == "list" else (8,)) if problem.ragged_axis else (None,)
    # A single row or column has no layout of its own, and counts as having K contiguous.
    layouts = product(sorted({problem.a_layout, "row"}), sorted({problem.b_layout, "col"}))
    # An odd half of a gated product has its b transposed.
    widths = (256, 254) if problem.tree.gated and problem.scaling != "block" else (256,)
    depths = (1024, 1024 - problem.values_per_element)  # a gather treats a K that ends inside 16 bytes apart
    for (a_layout, b_layout), misaligned, count, n, k in product(layouts, ("none", "out"), groups, widths, depths):
        grouping: dict[str, Any] = {} if count is None else {"groups": count, "group_sizes": ()}
        changes: dict[str, Any] = {"a_layout": a_layout, "b_layout": b_layout, "misaligned": misaligned, "n": n, "k": k}
        yield type(problem)(**fields | grouping | changes)


def _conv_calls(problem: Conv) -> Iterator[Description]:
    """At any batch, layout and alignment. Other sizes are compiled into the passes that rearrange its arrays."""
    names, tree = NAMES[type(problem)], problem.tree
    options = problem.out_dtype, problem.epilogue, problem.precision, problem.deterministic
    placings = ((True, 0), (True, problem.element_bytes), (False, 0))  # channels last?, and the address
    for batch, *placed in product((1, 2), placings, placings):
        sized = replace(problem, batch=batch)
        shapes, result = dict(zip(("x", "w", "dy"), sized.shapes, strict=True)), sized.result_shape
        views = [_image(shapes[name], problem.dtype, *each) for name, each in zip(names, placed, strict=True)]
        operand_shapes = {"": (), "m": (result[0], *result[2:]), "n": result[1:2]}
        operands = [
            _image(result, dtype, placed[0][0], 0) if index == "mn" else View.packed(operand_shapes[index], dtype, 0)
            for (_, index, _), dtype in zip(tree.operands, problem.operand_dtypes, strict=True)
        ]
        settings = type(problem), result, problem.stride, problem.padding_pairs, problem.dilation, problem.groups
        for affine_dtype in {problem.dtype, problem.compute_dtype} if problem.input_activation else ("",):
            affine = [View.packed([problem.in_channels], affine_dtype, 0)] * 2 * problem.input_activation
            inputs = (*names, *ACTIVATION)[: 2 + len(affine)]
            form = describe_conv, options, settings, inputs, tuple(each.name for each in tree.operands), 1, 0
            yield described(form, [*views, *affine, *operands])[1]


def _image(shape: Sequence[int], dtype: str, channels_last: bool, pointer: int) -> View:
    return (View.channels_last if channels_last else View.packed)(shape, dtype, 0, pointer)


class _DescribedPasses(Passes):
    """Notes the kernels around a description's products, where the planner would load them."""

    def __init__(self, description: Description, arch: str) -> None:
        self.arch, self.sources = arch, list[str]()
        for step in (*description.before, *description.after):
            self.run(step)

    def add(self, launch: Launch, source: str, *_: Any, **__: Any) -> None:
        self.sources.append(source)


def _sizeless_passes(problem: Problem, arch: str) -> Iterator[str]:
    """Every pass whose source depends on types alone, whether or not some config's plan would run it."""
    yield pass_source.fill_source(arch)
    for element_bytes in {dtype.size for dtype in DTYPES.values()}:  # of factors, widened ones and scales
        yield pass_source.repack_source(arch, element_bytes)
    if scaling := problem.gemm.micro_scaling:
        yield pass_source.widen_source(arch, problem.dtype, scaling)
    for output in problem.tree.outputs:
        if output.reduce:
            for result_dtype in (problem.output_dtype(output), problem.compute_dtype):  # a phase's result stays wide
                yield pass_source.reduce_source(arch, output.reduce, problem.compute_dtype, result_dtype)
