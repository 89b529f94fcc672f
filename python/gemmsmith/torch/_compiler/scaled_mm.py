"""Brings `F.scaled_mm` into graphs, where Dynamo would break them at it."""

from typing import Any

import torch
from torch._dynamo import trace_rules

OPERATORS: list[Any] = []
"""What may stand for it in a graph."""
_ARGUMENTS = (
    "(Tensor mat1, Tensor mat2, Tensor[] scale_a, int[] recipe_a, int[] swizzle_a, Tensor[] scale_b, int[] recipe_b, "
    "int[] swizzle_b, Tensor? bias, ScalarType? out_dtype, int[] contraction_dim, bool use_fast_accum) -> Tensor"
)


def _fake(a: torch.Tensor, b: torch.Tensor, *others: Any) -> torch.Tensor:
    if a.dim() != 2 or b.dim() != 2:
        raise ValueError(f"scaled_mm: the operands have {a.dim()} and {b.dim()} axes, but must be matrices.")
    return a.new_empty(a.shape[0], b.shape[1], dtype=others[7] or a.dtype)


def _register() -> None:
    """It gets an operator of its own, since on fake tensors PyTorch's refuses valid MXFP4."""
    function = vars(torch)["_scaled_mm_v2"]
    OPERATORS.append(torch.ops.aten._scaled_mm_v2.default)
    if "torch._scaled_mm_v2" in trace_rules.torch_c_binding_in_graph_functions:
        return
    tags = [torch.Tag.needs_exact_strides]
    call = torch.library.custom_op(
        "gemmsmith::scaled_mm", lambda *x: function(*x), mutates_args=(), schema=_ARGUMENTS, tags=tags
    )
    call.register_fake(_fake)
    OPERATORS.append(operator := torch.ops.gemmsmith.scaled_mm.default)

    @torch.compiler.substitute_in_graph(function, skip_signature_check=True)
    def traced(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 12 or keywords:  # `F.scaled_mm` gives them all.
            return torch.ops.aten._scaled_mm_v2.default(*arguments, **keywords)
        return operator(*arguments)


if hasattr(torch, "_scaled_mm_v2"):
    _register()
