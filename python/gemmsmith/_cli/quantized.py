"""The options that give operands and results their types, scales and zero points."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from gemmsmith import _native
from gemmsmith._cli import options
from gemmsmith._cli.buffers import Array
from gemmsmith._cli.labels import E2M1_PAIRS, E8M0, Label
from gemmsmith._dtypes import FORMATS, MX_BLOCK, MX_FORMATS, NAMES
from gemmsmith._options import Options
from gemmsmith._quantized import Block, Quantized, assembled, block_counts

_NAMED_BLOCKS: dict[str, Block | None] = {"tensor": None, "matrix": (-1, -1), "row": (1, -1), "column": (-1, 1)}
_E2M1_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)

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
        f"The types {', '.join(MX_FORMATS)} need none.",
    )
    for x in "ab":
        group.add_argument(f"--dtype-{x}", type=options.operand_type, metavar="DTYPE", help=f"--dtype for {x} alone")
        group.add_argument(f"--block-{x}", type=_block_text, metavar="BLOCK", help=f"{x} has a scale for each")
        if from_sizes:
            group.add_argument(f"--zero-point-{x}", action="store_true", help=f"{x} has a zero point for each scale")
        else:
            group.add_argument(f"--scale-{x}", metavar="VALUE", help=f"a file or a number that multiplies {x}")
            group.add_argument(
                f"--zero-point-{x}", metavar="VALUE", help=f"likewise, subtracted from an int8 {x} first"
            )
    group.add_argument(
        "--block-out", type=_block_text, metavar="BLOCK", help="quantize to --out-dtype, and find a scale for each"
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
        if dtype in MX_FORMATS:
            along_k = "1x32" if x == "a" else "32x1"
            if block not in (None, along_k):
                raise ValueError(f"--block-{x} is {block}, but {dtype} has blocks of {along_k}. Leave it out.")
            if dtype == "mxfp4" and args.k % 2:
                raise ValueError(f"-k is {args.k}, but mxfp4 holds two elements in a byte. Choose an even size.")
            block = along_k
        elif block is not None and dtype not in FORMATS:
            raise ValueError(f"--block-{x} is {block}, but {x} is {dtype}. Choose an 8-bit type with --dtype-{x}.")
        if has_zero_point and (dtype != "int8" or block is None):
            raise ValueError(f"--zero-point-{x} needs an int8 {x} with scales. Pass --dtype-{x} int8 and --block-{x}.")
        return cls(dtype, block, has_zero_point)

    @property
    def block(self) -> Block | None:
        return block_of(self.block_text)

    def operand(self, shape: tuple[int, ...], layout: str, make: _Maker, make_scales: _Maker | None = None) -> Any:
        """An operand of what `make` gives, with its scales and zero points from `make_scales` if there is one."""
        stored = block_counts(shape, (1, 2) if self.block == MX_BLOCK else (2, 1)) if self.dtype == "mxfp4" else shape
        values, make = make(stored, MX_FORMATS.get(self.dtype, self.dtype), layout), make_scales or make
        if self.block_text is None:
            return values
        counts, layout = (
            () if self.block is None else block_counts(shape, self.block),
            _scale_layout(self.dtype, self.block),
        )
        zero_point = make(counts, "int32", layout) if self.has_zero_point else None
        scales = make(counts, "uint8" if self.dtype in MX_FORMATS else "float32", layout)
        return assembled(values, scales, self.block, zero_point, self.dtype)

    def __str__(self) -> str:
        scales = "" if self.block_text is None or self.dtype in MX_FORMATS else f" by {self.block_text}"
        return f"{self.dtype}{scales}{' with zero points' * self.has_zero_point}"


def _scale_layout(format: str, block: Block | None) -> str:
    """The layout that `gs.quantize` gives scales."""
    if format in MX_FORMATS:
        return "row" if block == MX_BLOCK else "column"
    return "column" if block is not None and block[0] == 1 else "row"


def wide_type(*operands: Described) -> str:
    """The type of a bias, or of another input, that goes with these operands."""
    return next((x.dtype for x in operands if x.dtype not in (*FORMATS, *MX_FORMATS)), "bfloat16")


def real_values(tensor: Array | Quantized) -> Array:
    """What a tensor on the host stands for. This is NumPy's work alone, so it can check the engine."""
    if not isinstance(tensor, Quantized):
        return tensor

    def spread(part: Array) -> Array:
        for axis, size in zip((-2, -1), tensor.block or (), strict=False):
            if size > 1:
                part = part.take(np.arange(tensor.shape[axis]) // size, axis)
        return part.astype(np.float32)

    if tensor.format == "mxfp4":
        codes = np.stack([tensor.values & 15, tensor.values >> 4], -1 if tensor.block == MX_BLOCK else -2)
        real: Array = _E2M1_VALUES[codes].reshape(tensor.shape)
    else:
        real = tensor.values.astype(np.float32)
    if tensor.zero_point is not None:
        real -= spread(tensor.zero_point)
    real *= spread(tensor.scales.view(E8M0) if tensor.format in MX_FORMATS else tensor.scales)
    return real


def with_quantized_result(epilogue: _native.Epilogue, args: argparse.Namespace) -> _native.Epilogue:
    """The epilogue, followed by what --block-out or an MX --out-dtype asks for."""
    is_mx = args.out_dtype in MX_FORMATS
    if args.block_out is None and not is_mx:
        return epilogue
    if getattr(args, "epilogue", None) is not None or getattr(args, "epilogue_file", None) is not None:
        flag, rest = (
            (f"--out-dtype {args.out_dtype}", args.out_dtype) if is_mx else ("--block-out", "format, block=...")
        )
        raise ValueError(f"{flag} cannot join an epilogue. Write quantize(value, {rest}) in its text.")
    if is_mx and args.block_out not in (None, "1x32"):
        raise ValueError(f"--block-out is {args.block_out}, but {args.out_dtype} has blocks of 1x32. Leave it out.")
    if not is_mx and args.out_dtype not in FORMATS:
        raise ValueError(f"--block-out is {args.block_out}, so --out-dtype must be one of {', '.join(FORMATS)}.")
    statements, _, result = epilogue.text.strip().rpartition("return ")
    block = block_of(args.block_out)
    keyword = "" if block is None or is_mx else f", block={block}"
    text = f"{statements}return quantize({result}, {args.out_dtype}{keyword})"
    return _native.Epilogue.parse(text.encode(), epilogue.name)


def _scale_layouts(epilogue: _native.Epilogue) -> dict[int, str]:
    """The layout of each output that holds scales or zero points, by its position."""
    return {
        first + part: _scale_layout(format, block)
        for format, block, first, count, _, _ in epilogue.packings
        for part in range(1, count)
    }


def part_counts(epilogue: _native.Epilogue) -> list[int]:
    """For each result, how many tensors it has: its values, and any scales and zero points."""
    counts = {first: count for _, _, first, count, _, _ in epilogue.packings}
    followers = _scale_layouts(epilogue)
    return [counts.get(position, 1) for position in range(epilogue.output_count) if position not in followers]


def labels_of(epilogue: _native.Epilogue, outputs: Sequence[Array]) -> list[Label | None]:
    """A label for each output whose elements are one-byte numbers."""
    labels = [Label(x.dtype) if NAMES.get(x.dtype) in FORMATS else None for x in outputs]
    for format, block, first, count, _, constant in epilogue.packings:
        values = outputs[first]
        if format in MX_FORMATS:
            labels[first] = Label(E2M1_PAIRS if format == "mxfp4" else values.dtype, ("scale",), "1x32")
            labels[first + 1] = Label(E8M0)
        elif count > 1:
            labels[first] = Label(values.dtype, ("scale", "zero_point")[: count - 1], block_within(block, values.shape))
        elif constant != 1:
            labels[first] = Label(values.dtype, ("given_scale",))
    return labels


def output_types(epilogue: _native.Epilogue, out_dtype: str | None) -> tuple[str | None, ...]:
    """--out-dtype for each output whose type no `quantize` has settled."""
    settled = {first + part for _, _, first, count, _, _ in epilogue.packings for part in range(count)}
    return tuple(None if position in settled else out_dtype for position in range(epilogue.output_count))


def planned_outputs(
    epilogue: _native.Epilogue, a: Any, b: Any, inputs: tuple[Any, ...], call: Options, args: argparse.Namespace
) -> list[tuple[tuple[int, ...], str, str]]:
    """The shape, type and layout of each output, for a command that works from sizes."""
    layouts, asked = _scale_layouts(epilogue), output_types(epilogue, args.out_dtype)
    return [
        (shape, asked[position] or dtype, layouts.get(position, args.layout_out))
        for position, (shape, dtype) in enumerate(_native.infer_outputs(epilogue, a, b, inputs, call))
    ]
