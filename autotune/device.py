"""What tuning, tables and the cost model know about a GPU."""

from typing import Annotated

import msgspec

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Device(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    name: str
    arch: str  # such as "sm90"
    sms: Positive
    clock_mhz: Positive  # the highest boost clock
    memory_gb_per_s: Positive  # bus width times clock
    l2_bytes: Positive
    reserved_sms: Annotated[int, msgspec.Meta(ge=0)] = 0  # left free for other work, such as communication

    @property
    def usable_sms(self) -> int:
        return self.sms - self.reserved_sms


def arch_name(spelling: str) -> str:
    """As Device spells it: "sm90" for "sm_90a" or "SM90"."""
    return spelling.lower().replace("_", "").removesuffix("a")
