"""One kernel and the way it is launched. docs/search-space.md explains each axis."""

from typing import Annotated, Literal

import msgspec

Extent = Annotated[int, msgspec.Meta(ge=1, le=4096)]

# The axes that decide how the work is cut up. The rest only refine a config.
SHAPE_AXES = (
    *("tile", "warp_tile", "warp_k", "cluster", "cluster_k", "swap"),
    *("schedule", "scheduler", "splits", "loader", "mainloop"),
    *("realign", "resident_b", "sum_pass"),
)
SCALED_MAINLOOPS = ("tcgen05_scaled", "mma_scaled")  # their MMAs apply MXFP8's and NVFP4's scales


class Config(msgspec.Struct, frozen=True, kw_only=True, order=True, cache_hash=True, forbid_unknown_fields=True):
    """Every axis resolved. With `swap`, the M and N of tiles and clusters are the problem's N and M.

    Stored tables hold whole configs, so a new axis needs a default that keeps their meaning.
    """

    tile: tuple[Extent, Extent, Extent]
    cluster: tuple[Extent, Extent] = (1, 1)
    stages: Extent
    schedule: Literal["single", "cooperative", "pingpong", "multistage"]
    scheduler: Literal["static_persistent", "dynamic_persistent", "cluster_launch_control", "stream_k", "group"] = (
        "static_persistent"
    )
    mainloop: Literal["wgmma", "tcgen05", "tcgen05_2sm", "tcgen05_scaled", "mma", "mma_scaled", "dmma", "simt"] = (
        "wgmma"
    )
    loader: Literal["tma", "halo", "cp_async", "registers"] = "tma"
    warp_tile: tuple[Extent, Extent] | None = None  # none on sm90, where the schedule settles it
    warp_k: Extent = 1
    epilogue_tile: tuple[Extent, Extent]
    epilogue_schedule: Literal["tma", "staged", "direct"] = "tma"
    epilogue_stages: Extent = 2
    swap: bool = False
    cluster_k: Extent = 1
    transpose_pass: bool = False
    realign: bool = False
    resident_b: bool = False
    raster: Literal["along_m", "along_n", "along_batch"] = "along_m"
    swizzle: Extent = 1
    decomposition: Literal["data_parallel", "split_k", "hybrid"] = "data_parallel"
    splits: Extent = 1
    sum_pass: bool = False
    fetch_ahead: Extent = 1
    l2_prefetch: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0
    l2_promotion: Literal[128, 256] = 256
    dependent_launch: bool = True

    def __str__(self) -> str:
        """The tile, schedule and stages, then each axis that is not at its default."""
        words = [axis_text(self.tile), self.schedule, f"stages={self.stages}"]
        for field in msgspec.structs.fields(self):
            if not field.required and (value := getattr(self, field.name)) != field.default:
                words.append(field.name if value is True else f"{field.name}={axis_text(value)}")
        return " ".join(words)


def axis_text(value: object) -> str:
    """An axis's value as the command line spells it."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()
