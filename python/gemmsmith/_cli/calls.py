"""A command's product, as the engine takes it."""

import argparse
from typing import Any, NamedTuple

from gemmsmith import _native
from gemmsmith._operands.protocol import untracked
from gemmsmith._ops.fuse import product_text


class Call(NamedTuple):
    args: argparse.Namespace
    """They give the options and the results' type."""
    epilogue: _native.Epilogue
    a: Any
    b: Any
    inputs: tuple[Any, ...]
    indices: tuple[Any, ...]
    """The offsets, the offsets along K and the gather. Each may be None."""
    out: tuple[_native.Buffer, ...] | None = None

    def _constants(self) -> tuple[Any, ...]:
        args, epilogue, count = self.args, self.epilogue, self.epilogue.output_count
        settled = {first + part for _, _, first, parts, _, _ in epilogue.packings for part in range(parts)}
        types = tuple(None if position in settled else args.out_dtype for position in range(count))
        zeroed = 2**count - 1 if self.out is None and self.indices[0] is not None else 0
        options = args.precision, args.batch_invariant, args.max_sms, args.config
        return epilogue.text, epilogue.name, count, zeroed, types, *options

    def work(self) -> _native.Work:
        return _native.describe(
            _native.recipe_of(product_text, self._constants()),
            *untracked((self.a, self.b, *self.inputs, *self.indices)),
            self.out,
        )

    def run(self) -> tuple[_native.Buffer, ...]:
        return _native.run(product_text, self._constants(), (self.a, self.b, *self.inputs, *self.indices), self.out)

    def planned_outputs(self) -> list[tuple[tuple[int, ...], str, str]]:
        """The shape, type and layout of each. Scales keep the layout that the engine gives them."""
        scales = {first + part for _, _, first, parts, _, _ in self.epilogue.packings for part in range(1, parts)}
        return [
            (x.shape, x.dtype, "column" if x.is_column_major else "row" if i in scales else self.args.layout_out)
            for i, x in enumerate(self._replace(out=None).work().results)
            if x is not None
        ]
