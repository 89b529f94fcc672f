"""The options that several commands share."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from gemmsmith import _native
from gemmsmith._cli.files import read_text
from gemmsmith._dtypes import FORMATS, GROUPED_FORMATS

OPERAND_TYPES = ("bfloat16", "float16", "float32", *FORMATS)
_MAX_SIZE = 2**31 - 1
_MAX_TEXT_BYTES = 64 * 1024
_REQUIRED_KEYWORDS = {
    info.name: [key for key, default in info.parameters[info.positional :] if default is None]
    for info in _native.functions()
    if info.is_activation
}
_ACTIVATIONS = [name for name, keywords in _REQUIRED_KEYWORDS.items() if not keywords]
"""Those that a name alone can ask for."""
_MODULE_PREFIX = re.compile(r"\b(?:(?:gs|gemmsmith|np|numpy|jnp|jax|torch|nn|functional|F|math|ml_dtypes)\.)+")
FLOAT32_LIMIT = "too large for float32, the widest type that is computed in, which ends at 3.4e38"


def _type_among(text: str, names: Sequence[str]) -> str:
    try:
        name = text if text in GROUPED_FORMATS else _native.dtype_name(text)
    except (TypeError, ValueError):
        name = None
    if name is None or name not in names:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
    return name


def operand_type(text: str) -> str:
    return _type_among(text, OPERAND_TYPES)


def _result_type(text: str) -> str:
    return _type_among(text, (*OPERAND_TYPES, "int32"))


def size_from(least: int, most: int = _MAX_SIZE) -> Callable[[str], int]:
    def size(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {least} to {most}")
        return int(text)

    return size


def as_number(text: str) -> int | float | None:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def checked_number(argument: str, text: str) -> int | float | None:
    """`as_number`, for a value that the engine will round to float32."""
    number = as_number(text)
    with np.errstate(over="ignore"):
        if number is not None and "inf" not in text.lower() and np.isinf(np.float32(float(text))):
            raise ValueError(f"{argument} is {text}, which is {FLOAT32_LIMIT}. Scale it down, or write inf.")
    return number


def add_problem(parser: argparse.ArgumentParser, *, least_size: int, is_single: bool = False) -> None:
    """Adds what describes a product without giving its values. One that `is_single` has no batch and no groups."""
    size = size_from(least_size)
    in_groups, own_bias = ("", "") if is_single else (", in all groups together", "; groups have their own")
    parser.add_argument("-m", type=size, required=True, help=f"rows of the product{in_groups}")
    parser.add_argument("-n", type=size, required=True, help="columns of b")
    parser.add_argument("-k", type=size, required=True, help="columns of a, and rows of b")
    if not is_single:
        parser.add_argument("--batch", type=size, help="how many products, each with its own a and b")
    parser.add_argument("--dtype", type=operand_type, default="bfloat16", help="type of a and b (default: bfloat16)")
    for tensor, default in (("a", "row"), ("b", "column"), ("out", "row")):
        parser.add_argument(
            f"--layout-{tensor}",
            choices=("row", "column"),
            default=default,
            help=f"whether {tensor} is row-major or column-major (default: {default})",
        )
    parser.add_argument(
        "--bias", action="store_const", const="n", help=f"add a vector of N values to each row{own_bias}"
    )


def add_call(parser: argparse.ArgumentParser) -> None:
    """Adds the options of `gs.matmul`."""
    parser.add_argument("--activation", metavar="NAME", help=f"one of {', '.join(_ACTIVATIONS)}")
    parser.add_argument("--gate-layout", choices=("halves", "pairs"), help="where a gated activation finds gate and up")
    parser.add_argument("--out-dtype", type=_result_type, metavar="DTYPE", help="type of the results")
    parser.add_argument(
        "--precision",
        choices=("default", "tf32", "fast"),
        default="default",
        help="tf32 lets a GPU round float32 operands; fast also allows a coarser tanh, and fp8 sums not promoted",
    )
    parser.add_argument(
        "--batch-invariant", action="store_true", help="a row's bits depend on no other row, nor on their number"
    )
    parser.add_argument("--max-sms", type=size_from(1), metavar="COUNT", help="use at most this many of the GPU's SMs")
    parser.add_argument("--config", metavar="NAME", help="force a config, by the name that explain prints")


def add_epilogue(parser: argparse.ArgumentParser, input_help: str, *, has_groups: bool = True) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--epilogue", metavar="TEXT", help="such as 'z = acc + bias; return z, gelu(z)'")
    source.add_argument("--epilogue-file", metavar="FILE", type=Path, help="a file that holds such text")
    parser.add_argument("--input", metavar="NAME=VALUE", action="append", default=[], help=input_help)
    if has_groups:
        parser.add_argument(
            "--per-group", metavar="NAME", action="append", default=[], help="this input's first axis is the group"
        )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def chosen_gpu(device: str | None) -> int | None:
    if device is None:
        return _native.default_gpu()
    match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", device)
    if not match:
        raise ValueError(f"--device is {device!r}, but must be cpu, cuda or cuda:N.")
    return None if device == "cpu" else int(match[1] or 0)


def device_name(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


def linear_epilogue(args: argparse.Namespace) -> _native.Epilogue:
    """The epilogue of --bias and --activation."""
    name = args.activation
    if name and name not in _ACTIVATIONS:
        option = "--epilogue" if "epilogue" in args else "the --epilogue of run, explain or tune"
        if name in _REQUIRED_KEYWORDS:
            keywords = ", ".join(f"{key}=..." for key in _REQUIRED_KEYWORDS[name])
            raise ValueError(f"--activation is {name!r}, which needs {keywords} as well. Call it in {option}.")
        raise ValueError(
            f"--activation is {name!r}, but must be one of {', '.join(_ACTIVATIONS)}. Write any other in {option}."
        )
    return _native.Epilogue.for_matmul(args.bias is not None, name or None, args.gate_layout == "pairs")


def chosen_epilogue(
    args: argparse.Namespace, default_input: Callable[[str], str] | None = None
) -> tuple[_native.Epilogue, list[str]]:
    """The epilogue, and the text that the command line gives for each of its inputs."""
    if args.epilogue is None and args.epilogue_file is None:
        if args.input:
            raise ValueError("--input needs --epilogue or --epilogue-file.")
        return linear_epilogue(args), [] if args.bias is None else [args.bias]
    if (args.bias, args.activation, args.gate_layout) != (None, None, None):
        raise ValueError("--bias, --activation and --gate-layout cannot join an epilogue. Write them in its text.")
    text = args.epilogue
    if text is None:  # The parser takes only ASCII outside comments, so bytes that are replaced change no result.
        text = read_text(args.epilogue_file, _MAX_TEXT_BYTES, "Check that it holds an epilogue's text.", "replace")
    try:
        epilogue = _native.Epilogue.parse(text.encode(errors="surrogateescape"), "epilogue")
    except (TypeError, ValueError) as error:
        place = "" if args.epilogue_file is None else f"{args.epilogue_file}: "
        hint = _file_hint(args.epilogue) or _prefix_hint(text)
        raise type(error)(f"{place}{str(error).removeprefix('epilogue: ')}{hint}") from None
    try:
        return epilogue, _input_values(epilogue.inputs, args.input, default_input)
    except ValueError as error:  # A file's name with no suffix parses, as an input.
        raise ValueError(f"{error}{_file_hint(args.epilogue)}") from None


def _file_hint(text: str | None) -> str:
    is_name = text is not None and (os.path.isfile(text) or re.fullmatch(r"[\w./~-]+\.(txt|py)", text))
    return f" --epilogue takes the text itself. To read the file {text!r}, use --epilogue-file." if is_name else ""


def _prefix_hint(text: str) -> str:
    prefix = _MODULE_PREFIX.search(re.sub(r"#.*", "", text))
    return f" Functions and types have no prefix here: leave out {prefix[0]!r}." if prefix else ""


def input_arguments(epilogue: _native.Epilogue, args: argparse.Namespace) -> list[str]:
    """What the command line calls each of the epilogue's inputs."""
    return ["--bias"] if args.bias is not None else [f"--input {name}" for name in epilogue.inputs]


def _input_values(names: list[str], assignments: list[str], default: Callable[[str], str] | None) -> list[str]:
    given: dict[str, str] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise ValueError(f"--input is {assignment!r}, but must be NAME=VALUE.")
        if name not in names:
            raise ValueError(f"--input names {name!r}, but the epilogue's inputs are: {', '.join(names) or 'none'}.")
        if name in given:
            raise ValueError(f"--input names {name!r} twice.")
        given[name] = value
    if default is not None:
        return [given.get(name, default(name)) for name in names]
    if missing := [name for name in names if name not in given]:
        raise ValueError(f"the epilogue's input {missing[0]!r} has no value. Add --input {missing[0]}=FILE.")
    return [given[name] for name in names]
