"""`autotune explain`."""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from autotune.cli.options import Arch, Json, ProblemText, print_columns, print_json, problem_from
from autotune.cli.space import Assignments, choices_from, device_of

if TYPE_CHECKING:
    from autotune.config import Config
    from autotune.device import Device
    from autotune.problems import Problem


def explain(
    problem: ProblemText,
    arch: Arch = None,
    tile: Annotated[str | None, typer.Option(help="Such as 128x256x64. By default the cost model's.")] = None,
    cluster: Annotated[str | None, typer.Option(help="Such as 2x1.")] = None,
    stages: Annotated[str | None, typer.Option(help="A count, or auto.")] = None,
    carveout: Annotated[str | None, typer.Option(help="Bytes of shared memory that auto stages leave free.")] = None,
    schedule: Annotated[str | None, typer.Option(help="single, cooperative, pingpong or multistage.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="A scheduler's tag, such as persistent or stream_k.")] = None,
    assignments: Assignments = None,
    compile_it: Annotated[bool, typer.Option("--compile", help="Build it, and show registers and spills.")] = False,
    json: Json = False,
) -> None:
    """Resolve one config, and show what it occupies or why it cannot run."""
    from autotune.builder import cost
    from autotune.config import axis_text

    parsed, device = problem_from(problem), device_of(arch)
    choices = choices_from(
        assignments,
        tile=tile,
        cluster=cluster,
        stages=stages,
        carveout=carveout,
        schedule=schedule,
        scheduler=scheduler,
    )
    config = cost.best_with(parsed, device, choices) if choices else cost.model_choice(parsed, device)
    facts = _facts(parsed, config, device)
    if compile_it:
        from autotune.builder.product_source import build_product

        binary = build_product(parsed, config, device.arch)
        facts |= {
            "registers": binary.registers,
            "spill_bytes": binary.spill_bytes,
            "serialised_wgmma": binary.serialised,
        }
    if json:
        print_json({"config": config, **facts})
        return
    print_columns(
        ("axis", "value"), ((axis, axis_text(value)) for axis, value in msgspec.structs.asdict(config).items())
    )
    print()
    print_columns(
        ("figure", "value"), ((name, _text(value)) for name, value in facts.items() if value not in ("", [], {}))
    )


def _facts(problem: "Problem", config: "Config", device: "Device") -> dict[str, Any]:
    from autotune.builder import cost
    from autotune.footprint import Footprint, repacked_factors
    from autotune.search_spaces import space_of
    from autotune.tiling import expected_tiling, split_of

    footprint, tree = Footprint(problem, config), problem.tree
    tiling, wave = expected_tiling(footprint), space_of(device).resident_clusters(footprint, device)
    split = split_of(config, tiling, wave)
    outputs = [
        {"dtype": problem.output_dtype(output), "index": ", ".join(axis for axis in "mn" if axis not in output.over)}
        | ({"reduce": output.reduce} if output.reduce else {})
        | ({"block": str(output.block)} if output.block > 1 else {})
        for output in tree.outputs
    ]
    return {
        "threads": footprint.threads,
        "shared_bytes": footprint.shared_bytes,
        "stage_bytes": footprint.stage_bytes,
        "epilogue_bytes": footprint.epilogue_bytes,
        "cluster_tiles": tiling.total,
        "resident_clusters": wave,
        "stream_k": split._asdict() if split.units else {},
        "repacked": [name for name, wanted in zip("ab", repacked_factors(problem.gemm, config), strict=True) if wanted],
        "epilogue": tree.text,
        "operands": [
            {"name": name, "dtype": dtype, "index": ", ".join(index)}
            for (name, index, _), dtype in zip(tree.operands, problem.operand_dtypes, strict=True)
        ],
        "outputs": outputs,
        "modelled_us": round(cost.estimate_us(problem, config, device), 2),
        "estimated_floor_us": round(cost.floor_us(problem, device), 2),
    }


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"[{each}]" if name == "index" else f"{name}={each}" for name, each in value.items())
    return "; ".join(map(_text, value)) if isinstance(value, list) else str(value)
