"""The options that give operands and results their types, scales and zero points."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gemmsmith import _native
from gemmsmith._cli import options
from gemmsmith._cli.buffers import Array
from gemmsmith._cli.labels import TYPES, Label
from gemmsmith._dtypes import FORMATS, GROUP_STEP, GROUPED_FORMATS, NAMES, PLAIN_FORMATS
from gemmsmith._operands import groups
from gemmsmith._operands.quantized import Block, Quantized, assembled, block_counts
from gemmsmith._ops.quantized_outputs import packing_of_each

_NAMED_BLOCKS: dict[str, Block | None] = {"tensor": None, "matrix": (-1, -1), "row": (1, -1), "column": (-1, 1)}

_Maker: TypeAlias = Callable[[tuple[int, ...], str, str], Any]
"""Gives a tensor of a shape, a type and a layout."""


def _block_text(text: str) -> str:
    if text not in _NAMED_BLOCKS and not re.fullmatch(r"[1-9][0-9]{0,8}x[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not {', '.join(_NAMED_BLOCKS)} or a size such as 1x128")
    return text


def block_of(text: str | None) -> Block | None:
    if text is None or text in _NAMED_BLOCKS:
        return _NAMED_BLOCKS[text or "tensor"]
    rows, columns = text.split("x")
    return int(rows), int(columns)


def block_within(block: Block | None, shape: tuple[int, ...]) -> str | None:
    """Its size in a tensor of this shape, as text. Blocks that cut the tensor alike have the same."""
    if block is None:
        return None
    sizes = (axis if size == -1 else min(size, axis) for size, axis in zip(block, (1, 1, *shape)[-2:], strict=True))
    return "x".join(str(max(size, 1)) for size in sizes)


def add_arguments(parser: argparse.ArgumentParser, *, from_sizes: bool) -> None:
    """A command that works `from_sizes` makes up the scales and the zero points."""
    group = parser.add_argument_group(
        "quantized tensors",
        f"A BLOCK is what shares a scale: {', '.join(_NAMED_BLOCKS)}, or a size such as 1x128. "
        f"The types {', '.join(GROUPED_FORMATS)} need none.",
    )
    for x in "ab":
        group.add_argument(f"--dtype-{x}", type=options.operand_type, metavar="DTYPE", help=f"--dtype for {x} alone")
        group.add_argument(f"--block-{x}", type=_block_text, metavar="BLOCK", help=f"{x} has a scale for each")
        if from_sizes:
            group.add_argument(f"--zero-point-{x}", action="store_true", help=f"{x} has a zero point for each scale")
        else:
            group.add_argument(f"--scale-{x}", metavar="VALUE", help=f"a file or a number that multiplies {x}")
            group.add_argument(
                f"--zero-point-{x}", metavar="VALUE", help=f"likewise, subtracted from an int8 or int4 {x} first"
            )
            group.add_argument(
                f"--global-scale-{x}", metavar="VALUE", help=f"likewise, a further factor of an nvfp4 {x}"
            )
    if from_sizes:
        group.add_argument("--pack-b", action="store_true", help="b is laid out as gs.pack does it, not by --layout-b")
    group.add_argument(
        "--block-out", type=_block_text, metavar="BLOCK", help="quantize to --out-dtype, and find a scale for each"
    )


def _block_along_k(x: str, format: str, text: str | None) -> str:
    own = FORMATS[format]
    usual, whole = ("1x{}", "row") if x == "a" else ("{}x1", "column")
    if text is None:
        return usual.format(own.group or own.default_group)
    length = (block_of(text) or (0, 0))[x == "a"]
    if text == usual.format(own.group) or (not own.group and text == whole):
        return text
    if not own.group and text == usual.format(length) and length % GROUP_STEP == 0:
        return text
    if own.group:
        raise ValueError(f"--block-{x} is {text}, but {format} has blocks of {usual.format(own.group)}. Leave it out.")
    raise ValueError(
        f"--block-{x} is {text}, but {format} has groups along K. Pass {whole}, or {usual.format('G')} where G is a "
        f"multiple of {GROUP_STEP}."
    )


class Described(NamedTuple):
    """An operand of a command that works from sizes."""

    dtype: str
    block_text: str | None
    """None if there are no scales."""
    has_zero_point: bool

    @classmethod
    def of(cls, args: argparse.Namespace, x: str) -> "Described":
        dtype, block, has_zero_point = (getattr(args, f"{name}_{x}") for name in ("dtype", "block", "zero_point"))
        dtype = dtype or args.dtype
        if dtype in GROUPED_FORMATS:
            block = _block_along_k(x, dtype, block)
            if args.k % FORMATS[dtype].packing:
                raise ValueError(f"-k is {args.k}, but {dtype} holds two elements in a byte. Choose an even size.")
        elif block is not None and dtype not in PLAIN_FORMATS:
            raise ValueError(f"--block-{x} is {block}, but {x} is {dtype}. Choose an 8-bit type with --dtype-{x}.")
        if has_zero_point and (block is None or not FORMATS[dtype].has_zero_points):
            raise ValueError(
                f"--zero-point-{x} needs an int8 or int4 {x} with scales. Pass --dtype-{x} and --block-{x}."
            )
        return cls(dtype, block, has_zero_point)

    @property
    def block(self) -> Block | None:
        return block_of(self.block_text)

    def operand(self, shape: tuple[int, ...], layout: str, make: _Maker, make_scales: _Maker | None = None) -> Any:
        """An operand of what `make` gives, with its scales and zero points from `make_scales` if there is one."""
        own = FORMATS.get(self.dtype)
        if own is None:
            return make(shape, self.dtype, layout)
        along_rows = self.block is not None and self.block[0] == 1
        stored = block_counts(shape, (1, own.packing) if along_rows else (own.packing, 1))
        values, make = make(stored, own.stored, layout), make_scales or make
        if self.block_text is None:
            return values
        counts = () if self.block is None else block_counts(shape, self.block)
        layout = "row" if along_rows == bool(own.group) else "column"  # As `gs.quantize` lays them out.
        zero_point = make(counts, "int32", layout) if self.has_zero_point else None
        scales = make(counts, groups.scales_type(self.dtype), layout)
        matrices = (*shape[:-2], 1, 1) if len(shape) > 2 else ()
        global_scale = make(matrices, "float32", "row") if own.has_global_scale else None
        return assembled(values, scales, self.block, zero_point, self.dtype, global_scale)

    def __str__(self) -> str:
        scales = "" if self.block_text is None or FORMATS[self.dtype].group else f" by {self.block_text}"
        return f"{self.dtype}{scales}{' with zero points' * self.has_zero_point}"


def wide_type(*operands: Described) -> str:
    """The type of a bias, or of another input, that goes with these operands."""
    return next((x.dtype for x in operands if x.dtype not in FORMATS), "bfloat16")


def number_type(format: str) -> np.dtype[Any]:
    """NumPy's type for one value of a format, with a byte to itself. Importing ml_dtypes has given it the names."""
    return np.dtype(FORMATS[format].values.removesuffix("_x2"))


def _numbers_of(codes: Array, format: str) -> Array:
    if FORMATS[format].group:
        return codes.view(number_type(format))
    # NumPy has neither an int4 that counts from -8 nor NormalFloat4, so the CPU says what each code stands for.
    each = np.arange(16, dtype=np.uint8)
    table: Array = Quantized(each[0::2] + 16 * each[1::2], 1, block=(1, -1), format=format).dequantize()
    return table[codes]


def real_values(tensor: Array | Quantized) -> Array:
    """What a tensor on the host stands for. This is NumPy's work, so it can check the engine."""
    if not isinstance(tensor, Quantized):
        return tensor

    def spread(part: Array) -> Array:
        for axis, size in zip((-2, -1), tensor.block or (), strict=False):
            if size > 1:
                part = part.take(np.arange(tensor.shape[axis]) // size, axis)
        return part.astype(np.float32)

    own, values = FORMATS[tensor.format], tensor.values
    if own.packing > 1:
        codes = np.stack([values & 15, values >> 4], -1 if tensor.block and tensor.block[0] == 1 else -2)
        values = _numbers_of(codes.reshape(tensor.shape), own.name)
    real: Array = values.astype(np.float32)
    if tensor.zero_point is not None:
        real -= spread(tensor.zero_point)
    real *= spread(tensor.scales.view(TYPES[own.scales]) if own.group else tensor.scales)
    if tensor.global_scale is not None:
        real *= tensor.global_scale
    return real


def with_quantized_result(epilogue: _native.Epilogue, args: argparse.Namespace) -> _native.Epilogue:
    """The epilogue, followed by what --block-out or an MX or 4-bit --out-dtype asks for."""
    group = FORMATS[args.out_dtype].group if args.out_dtype in FORMATS else 0
    has_groups = args.out_dtype in GROUPED_FORMATS
    if args.block_out is None and not has_groups:
        return epilogue
    if getattr(args, "epilogue", None) is not None or getattr(args, "epilogue_file", None) is not None:
        flag, rest = (
            (f"--out-dtype {args.out_dtype}", args.out_dtype) if has_groups else ("--block-out", "format, block=...")
        )
        raise ValueError(f"{flag} cannot join an epilogue. Write quantize(value, {rest}) in its text.")
    if group and args.block_out not in (None, f"1x{group}"):
        raise ValueError(
            f"--block-out is {args.block_out}, but {args.out_dtype} has blocks of 1x{group}. Leave it out."
        )
    if not has_groups and args.out_dtype not in PLAIN_FORMATS:
        raise ValueError(f"--block-out is {args.block_out}, so --out-dtype must be one of {', '.join(PLAIN_FORMATS)}.")
    inputs = [_native.input(name) for name in epilogue.inputs]
    (result,) = epilogue.apply(_native.acc(), inputs)
    parts = _native.quantize_value(result, args.out_dtype, block_of(args.block_out), False, True)
    return _native.Epilogue(inputs, parts, epilogue.name)


def part_counts(epilogue: _native.Epilogue) -> list[int]:
    """For each result, how many tensors it has: its values, and any scales and zero points."""
    return [x[3] if x else 1 for x in packing_of_each(epilogue.packings, epilogue.output_count)]


def labels_of(epilogue: _native.Epilogue, outputs: Sequence[Array]) -> list[Label | None]:
    """A label for each output whose elements are one-byte numbers."""
    labels = [Label(x.dtype) if NAMES.get(x.dtype) in PLAIN_FORMATS else None for x in outputs]
    for format, block, first, count, _, constant in epilogue.packings:
        values = outputs[first]
        if (own := FORMATS[format]).group:
            labels[first : first + 2] = Label(TYPES[own.values], ("scale",), f"1x{own.group}"), Label(TYPES[own.scales])
        elif own.packing > 1 and block is not None:
            length = block[1] if block[1] > 0 else GROUP_STEP * -(-max(2 * values.shape[-1], 1) // GROUP_STEP)
            labels[first] = Label(TYPES[own.values], ("scale", "zero_point")[: count - 1], f"1x{length}")
        elif count > 1:
            labels[first] = Label(values.dtype, ("scale", "zero_point")[: count - 1], block_within(block, values.shape))
        elif constant != 1:
            labels[first] = Label(values.dtype, ("given_scale",))
    return labels
