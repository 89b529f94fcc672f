"""The product to export: its tensors, its launches, and how those follow the tensors' strides."""

import argparse
from typing import NamedTuple

from gemmsmith import _native
from gemmsmith._cli import described, options, problem_list
from gemmsmith._cli.buffers import placeholder
from gemmsmith._dtypes import STORED_DTYPES

FLOATS = ("bfloat16", "float16", "float32")
# As in src/problem/product.hpp.
_FIRST_INPUT, _FIRST_OUTPUT = 14, 30
WORKSPACE_SLOT = 38
ALIGNMENT = 16


class Tensor(NamedTuple):
    field: str
    """Its name in a list of problems, and in the entry."""
    slot: int
    dtype: str
    shape: tuple[int, ...]
    layout: str = "row"

    @property
    def size(self) -> int:
        return int(STORED_DTYPES[self.dtype].itemsize)

    @property
    def stride(self) -> int:
        """From one line to the next, with no gaps. It is 0 for what has only one line, or lines of one element."""
        if len(self.shape) < 2 or 1 in self.shape:
            return 0
        return self.shape[0 if self.layout == "column" else 1]

    def text(self, gap: int = 0) -> str:
        strides = (1, self.stride + gap) if self.layout == "column" else (self.stride + gap, 1)
        return problem_list.tensor(self.dtype, self.shape, strides if self.stride else None)


class Number(NamedTuple):
    field: str
    slot: int
    value: float

    @property
    def is_integer(self) -> bool:
        return isinstance(self.value, int)


def _require_float(flag: str, dtype: str) -> str:
    if dtype not in FLOATS:
        raise ValueError(f"{flag} is {dtype}, which cannot be exported. Take one of {', '.join(FLOATS)}.")
    return dtype


def _fixed_parts(plan: _native.Exported) -> object:
    """What the entry cannot change for another stride."""
    return plan.workspace_bytes, [
        (
            each.source,
            each.geometry,
            each.shape,
            [t[:2] + t[10:] for t in each.tensors],
            [m[:10] + m[14:] for m in each.maps],
        )
        for each in plan.launches
    ]


class Product:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.epilogue, texts = options.chosen_epilogue(args, lambda _: "[n]")
        if self.epilogue.packings:
            raise ValueError("the epilogue's quantize(...) cannot be exported. Use the library.")
        dtype = _require_float("--dtype", args.dtype)
        self.operands = [
            Tensor("a", 0, dtype, (args.m, args.k), args.layout_a),
            Tensor("b", 1, dtype, (args.k, args.n), args.layout_b),
        ]
        values = tuple(described.input_of(text, args, None, dtype, None) for text in texts)
        self.inputs = [self._input(i, value) for i, value in enumerate(values)]
        a, b = (placeholder(operand.shape, dtype, None) for operand in self.operands)
        out_dtype = args.out_dtype and _require_float("--out-dtype", args.out_dtype)
        self.outputs = [
            Tensor(f"out{i}", _FIRST_OUTPUT + i, out_dtype or default, tuple(shape), args.layout_out)
            for i, (shape, default) in enumerate(_native.infer_outputs(self.epilogue, a, b, values))
        ]
        self.parameters = [*self.operands, *self.inputs, *self.outputs]
        self.tensors = [each for each in self.parameters if isinstance(each, Tensor)]
        self.plan = self._planned(args.config)
        # The planner might prefer another config for other strides, although this one serves them.
        configs = (each.config for each in self.plan.launches if each.config.startswith(("hopper", "portable", "thin")))
        self.config = next(configs, args.config)
        wider = {tensor.slot: self._planned(self.config, tensor) for tensor in self.tensors if tensor.stride}
        self.wider = {slot: plan for slot, plan in wider.items() if _fixed_parts(plan) == _fixed_parts(self.plan)}
        """For each tensor whose stride may grow, the plan with 16 bytes more of it. Offsets and strides follow it."""

    def _input(self, index: int, value: _native.Buffer | float) -> Tensor | Number:
        field, slot, name = f"in{index}", _FIRST_INPUT + index, self.epilogue.inputs[index]
        if not isinstance(value, _native.Buffer):
            if isinstance(value, int) and not -(2**31) <= value < 2**31:
                raise ValueError(f"--input {name} is an integer of more than 32 bits, which cannot be exported.")
            return Number(field, slot, value)
        if len(value.shape) > 2:
            raise ValueError(f"--input {name} has {len(value.shape)} axes, but only matrices can be exported.")
        return Tensor(field, slot, value.dtype, tuple(value.shape))

    def _planned(self, config: str | None, wider: Tensor | None = None) -> _native.Exported:
        args = self.args
        fields = {each.field: each.text(ALIGNMENT // each.size if each == wider else 0) for each in self.tensors}
        for each in self.inputs:
            if isinstance(each, Number):
                fields[each.field] = "integer" if each.is_integer else "real"
        fields |= {name: str(int(args.precision == name)) for name in ("fast", "tf32")}
        fields |= {"batch_invariant": str(int(args.batch_invariant))}
        if args.max_sms:
            fields["max_sms"] = str(args.max_sms)
        if config:
            if config.split() != [config]:
                raise ValueError(f"--config is {config!r}, but must be a name that explain lists.")
            fields["config"] = config
        return _native.export_launches(problem_list.product(fields, self.epilogue.text), args.arch, args.sms)
