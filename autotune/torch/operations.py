"""Every operation by name, and a call of one in the runtime's terms."""

from functools import lru_cache
from typing import Any

from torch import Tensor

from autotune.fusion import parse
from autotune.fusion.torch_walk import torch_dtype
from autotune.problems import GroupedGemm
from autotune.runtime.dispatch import Form
from autotune.torch.call import Call, Values
from autotune.torch.convolutions import CONVOLUTIONS, KINDS, empty
from autotune.torch.products import PRODUCTS

OPERATIONS = PRODUCTS | CONVOLUTIONS


@lru_cache(maxsize=4096)
def form_of(call: Call, value_count: int, outs: int = 0) -> Form:
    operation = OPERATIONS[call.operation]
    names = (*operation.inputs, *operation.optional_inputs)[: value_count - len(call.operands)]
    options = call.out_dtype, call.epilogue, call.precision, call.deterministic
    settings = (KINDS[call.operation], call.shape, *call.geometry) if call.geometry else ()
    return operation.describe, options, settings, names, call.operands, 1, outs


def empty_results(call: Call, values: Values, **keywords: Any) -> list[Tensor]:
    """As the runtime allocates them."""
    types: dict[str, Any] = {"dtype": values[0].dtype, "out_dtype": call.out_dtype, "epilogue": call.epilogue}
    typed, result = GroupedGemm(m=0, n=0, k=0, groups=0, **types), OPERATIONS[call.operation].result
    return [
        empty(values[0], *result(call, values, output), dtype=torch_dtype(typed.output_dtype(output)), **keywords)
        for output in parse(call.epilogue).outputs
    ]
