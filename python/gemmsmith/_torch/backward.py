"""From the cotangents of an epilogue's outputs to the gradients of its product and its inputs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gemmsmith import _native
from gemmsmith._options import Options
from gemmsmith._torch import reductions
from gemmsmith._torch.arguments import DTypeNames, marked
from gemmsmith._torch.derivative import Derivative, Pass, differentiate
from gemmsmith._torch.shapes import Shapes, Size, type_name


class Like(NamedTuple):
    """What a gradient needs to know of a tensor that may not be saved."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> "Like":
        return Like(tensor.shape, tensor.dtype, tensor.device)


@dataclass
class EpilogueBackward:
    """What the forward pass knew of a call, but none of its tensors."""

    product: Callable[..., tuple[torch.Tensor, ...]]
    shapes: Shapes
    derivative: Derivative
    wanted: tuple[bool, ...]
    a: Like
    """An 8-bit one has the type of the product's gradient in place of its own."""
    inputs: list[Any]
    """A `Like` for each tensor, and each number as it is."""
    per_group: tuple[bool, ...]
    output_types: tuple[str, ...]

    def gradients(
        self, tensors: Sequence[Any], saved: torch.Tensor | None, given: Sequence[Any], options: Options
    ) -> list[Any]:
        """The gradients of the product, as a matrix, and of each input. `given` are the cotangents.

        The product's has a's type, or float32 where float16 might not hold it.
        """
        has_cotangent = tuple([cotangent is not None for cotangent in given])
        reusable = tuple([i == self.derivative.saved for i in range(len(given))])
        request = self.wanted, has_cotangent, reusable, self.output_types, type_name(self.a)
        derivative = differentiate(self.derivative.forward, self.shapes.sketch, *request)
        is_wide = self.a.dtype is torch.float16 and any(x is not None and x.dtype is not torch.float16 for x in given)
        dz = self.a._replace(dtype=torch.float32 if is_wide else getattr(torch, derivative.product_gradient_type))
        arguments = [tensor if isinstance(x, Like) else x for tensor, x in zip(tensors, self.inputs, strict=True)]
        arguments = [*marked(arguments, self.per_group)]
        arguments += [saved] * (derivative.saved is not None)
        cotangents, initials = self._spread_reductions(derivative, arguments, given, options)

        found: list[Any] = [None if output is None else cotangents[output] for output in derivative.unchanged]
        if options.offsets is not None:  # The operands' gradients read only live rows in any case.
            found[1:] = [x if x is None else reductions.live_rows(x, options.offsets) for x in found[1:]]
        if derivative.backward:
            arguments += [cotangent for cotangent in cotangents if cotangent is not None]
            dtypes = self._gradient_types(dz, derivative.gradients, derivative.backward.epilogue.output_count)
            outputs = self._run(derivative.backward, arguments, dtypes, options)
            found = [old if i is None else outputs[i] for old, i in zip(found, derivative.gradients, strict=True)]

        if found[0] is not None:
            found[0] = found[0].reshape(self._matrix_shape(self.shapes.n))
            found[0] = found[0] if found[0].dtype is self.a.dtype else found[0].to(dz.dtype)
        for i, (like, output) in enumerate(zip(self.inputs, derivative.gradients[1:], strict=True), 1):
            if found[i] is not None and self.shapes.sketch.varies_by_row_and_group(i - 1):
                assert options.offsets is not None
                found[i] = reductions.in_own_group(found[i], options.offsets)
            if found[i] is not None:
                found[i] = _fitted(found[i], like, is_shared=output is None or derivative.gradients.count(output) > 1)
        for source, gradient in initials:
            like = self.inputs[source]
            part = gradient.reshape(like.shape).to(like.device, like.dtype)
            found[1 + source] = part if found[1 + source] is None else found[1 + source] + part
        return found

    def _matrix_shape(self, columns: Size) -> tuple[Size, ...]:
        return *self.shapes.leading, *[1] * (not self.shapes.has_rows), columns

    def _as_matrix(self, value: Any) -> Any:
        """An input or an output, with the axes that the call lacks because an operand is a vector."""
        if not isinstance(value, torch.Tensor) or value.dim() == 0:
            return value
        value = value if self.shapes.has_columns else value.unsqueeze(-1)
        return value if self.shapes.has_rows else value.unsqueeze(-2)

    def _run(
        self, step: Pass, arguments: Sequence[Any], dtypes: DTypeNames, options: Options
    ) -> tuple[torch.Tensor, ...]:
        inputs = tuple([self._as_matrix(arguments[i]) for i in step.arguments])
        return self._alone(options, step.epilogue, self.shapes.n, inputs, dtypes)

    def _alone(
        self, options: Options, epilogue: _native.Epilogue, n: Size, inputs: tuple[Any, ...], dtypes: DTypeNames
    ) -> tuple[torch.Tensor, ...]:
        """Runs `epilogue` on a product with the call's rows and groups, `n` columns and a K of 0."""
        a_shape, b_shape = self._matrix_shape(0), (0, n)
        options = options._replace(gather=None)
        if options.offsets is not None:
            b_shape = (self.shapes.groups, *b_shape)  # type: ignore[assignment]
        elif options.k_offsets is not None:
            a_shape, options = a_shape[1:], options._replace(k_offsets=torch.zeros_like(options.k_offsets))
        a = torch.empty(a_shape, dtype=self.a.dtype, device=self.a.device)
        return self.product(epilogue, a, a.new_empty(b_shape), inputs, dtypes, options)

    def _spread_reductions(
        self, derivative: Derivative, arguments: Sequence[Any], given: Sequence[Any], options: Options
    ) -> tuple[list[Any], list[tuple[int, torch.Tensor]]]:
        """The cotangents, with those of reductions in their operands' shapes; and the gradients of initial inputs."""
        is_maximum = [each is not None and each[0] != "sum" for each in derivative.reduced]
        operands: list[Any] = [None] * len(given)
        if derivative.unreduced and any(x is not None and y for x, y in zip(given, is_maximum, strict=True)):
            with torch.no_grad():
                values = iter(self._run(derivative.unreduced, arguments, "float32", options))
            operands = [next(values) if each else None for each in is_maximum]

        cotangents, initials = list(given), []
        for i, reduction in enumerate(derivative.reduced):
            if reduction is None or given[i] is None:
                continue
            kind, axes, _, source, constant, columns, per_group = reduction
            shape = [*self.shapes.leading, *[self.shapes.real_size(columns)] * self.shapes.has_columns]
            operand = None if operands[i] is None else operands[i].view(shape)
            if options.offsets is None:
                over = reductions.Axes(shape, axes, per_group)
            else:
                alone = functools.partial(self._alone, options)
                over = reductions.RaggedAxes(shape, axes, per_group, options.offsets, alone)
            initial = constant if source is None else arguments[source]
            if source is not None and self.per_group[source] and initial.tensor is not None:
                initial = initial.tensor.view(self._initial_shape(source, given[i].dim()))
            cotangents[i], to_initial = reductions.spread(kind, over, given[i], operand, initial)
            if source is not None and self.wanted[1 + source]:
                own_shape = self._initial_shape(source, given[i].dim())
                initials.append((source, over.written(to_initial).sum_to_size(own_shape)))
        return cotangents, initials

    def _initial_shape(self, source: int, rank: int) -> tuple[Size, ...]:
        """The shape in which an input broadcasts against a reduction with `rank` axes."""
        shape = self.inputs[source].shape
        return (shape[0], *[1] * (rank - len(shape)), *shape[1:]) if self.per_group[source] else tuple(shape)

    def _gradient_types(self, dz: Like, outputs: Sequence[int | None], count: int) -> tuple[str, ...]:
        """The type of each of `count` outputs: that of the tensors whose gradient it is, or float32 if they differ."""
        owners = list(zip(outputs, (dz, *self.inputs), strict=True))
        names = [{type_name(like) for output, like in owners if output == i} for i in range(count)]
        return tuple([each.pop() if len(each) == 1 and "float64" not in each else "float32" for each in names])


def _fitted(gradient: torch.Tensor, like: Like, *, is_shared: bool) -> torch.Tensor:
    if gradient.shape != like.shape:
        # Autograd would take a fresh view of shared memory for one that it may keep as `.grad` and add into.
        gradient = (gradient.clone() if is_shared else gradient).reshape(like.shape)
    return gradient.to(like.device, like.dtype)
