"""The operator that the pass puts into graphs. Autograd has been traced by then, so it has no derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.select_algorithm import extern_kernels

from gemmsmith import _native
from gemmsmith.torch._ops import modes, operators


def _compute(text: str, forms: str, leaves: Sequence[Any]) -> Any:
    return _native.launch(operators.recipe_in(text), forms, leaves, None)[1]


def _fake(text: str, forms: str, leaves: Sequence[Any]) -> list[torch.Tensor]:
    return operators.fake(text, forms, *operators.pack(text, leaves), "")


COMPILED = operators.define("compiled(str recipe, str forms, Tensor?[] leaves) -> Tensor[]", _compute, _fake)
operators.count_flops(
    COMPILED, lambda text, forms, leaves: operators.describe(operators.recipe_in(text), forms, leaves)
)


def _call_directly(text: str, forms: str, leaves: Sequence[Any]) -> Any:
    """What Inductor's Python code calls. The dispatcher would take longer than the call itself."""
    return COMPILED(text, forms, leaves) if modes.is_watched() else _compute(text, forms, leaves)


def _lower(*arguments: Any) -> Any:
    results = lowering.fallback_handler(COMPILED)(*arguments)  # type: ignore[no-untyped-call]
    if not torch._inductor.virtualized.V.graph.cpp_wrapper:
        results[0].data.data.inputs[0].python_kernel_name = "extern_kernels.gemmsmith"
    return results


extern_kernels.gemmsmith = _call_directly  # type: ignore[attr-defined]
lowering.make_fallback(COMPILED, lowering.constrain_to_fx_strides, warn=False)  # type: ignore[no-untyped-call]
lowering.register_lowering(COMPILED, type_promotion_kind=None)(_lower)
