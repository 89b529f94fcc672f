"""The engine's derivative of an epilogue, asked for once per sketch of a call."""

import functools
from typing import Any, NamedTuple

from gemmsmith import _native
from gemmsmith._torch.shapes import COLUMNS, Sketch

FLOAT_TYPES = ("bfloat16", "float16", "float32")


class Pass(NamedTuple):
    """An epilogue to run on a product with K = 0, and the places of its inputs in (*inputs, saved, *cotangents)."""

    epilogue: _native.Epilogue
    arguments: list[int]


class Derivative(NamedTuple):
    """`_native.Gradient`, with each property converted only once."""

    forward: _native.Epilogue
    saved: int | None
    saved_type: str
    product_gradient_type: str
    backward: Pass | None
    unreduced: Pass | None
    gradients: list[int | None]
    unchanged: list[int | None]
    reduced: list[Any]
    inputs_read: frozenset[int]


@functools.lru_cache(maxsize=1024)
def differentiate(
    epilogue: _native.Epilogue,
    sketch: Sketch,
    wanted: tuple[bool, ...],
    has_cotangent: tuple[bool, ...],
    reusable: tuple[bool, ...],
    output_types: tuple[str, ...],
    gradient_type: str,
) -> Derivative:
    has_rows, has_columns = len(sketch.a[0]) > 1, len(sketch.b[0]) > 1

    def as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
        shape = shape if has_columns else (*shape, 1)
        return shape if has_rows else (*shape[:-1], 1, shape[-1])

    shapes = [x[0] if isinstance(x, tuple) else () for x in sketch.inputs]
    shapes = [x[1:] if grouped else x and as_matrix(x) for x, grouped in zip(shapes, sketch.per_group, strict=True)]
    per_group = [grouped and not sketch.varies_by_row_and_group(i) for i, grouped in enumerate(sketch.per_group)]
    rank = sketch.leading + 1 + (not has_rows)
    request = shapes, wanted, has_cotangent, reusable, per_group, output_types, gradient_type
    found = _native.differentiate(epilogue, COLUMNS, rank, *request)
    backward = Pass(found.backward, found.backward_arguments) if found.backward else None
    unreduced = Pass(found.unreduced, found.unreduced_arguments) if found.unreduced else None
    reduced = found.reduced
    read = {i for step in (backward, unreduced) if step for i in step.arguments}
    read.update(each[3] for each in reduced if each and each[0] != "sum" and each[3] is not None)
    forward = found.forward if found.saved == epilogue.output_count else epilogue
    types = found.saved_type, found.product_gradient_type
    return Derivative(
        forward, found.saved, *types, backward, unreduced, found.gradients, found.unchanged, reduced, frozenset(read)
    )
