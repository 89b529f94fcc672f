"""Write one product's kernels as a CUDA source that builds with nvcc alone."""

import argparse
import os
from pathlib import Path

from gemmsmith import _native
from gemmsmith._cli import described, options, problem_list, quantized, ragged

_FLOATS = ("bfloat16", "float16", "float32")
_FLAGS = {"'name'": "--name", "'config'": "--config", "'with_main'": "--main"}
"""What the command calls the engine's arguments."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_problem(parser, least_size=1, is_single=True)
    # The options of explain's that cannot be exported are taken too, so that they can be refused by name.
    others = argparse.ArgumentParser(add_help=False)
    ragged.add_arguments(others, from_sizes=True)
    quantized.add_arguments(others, from_sizes=True)
    unsupported = {"batch": None, "per_group": [], **vars(others.parse_args([]))}
    for name, default in unsupported.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", nargs="?", const=True, default=default, help=argparse.SUPPRESS
        )
    parser.set_defaults(unsupported=unsupported)
    options.add_call(parser)
    options.add_epilogue(parser, described.INPUT_HELP, has_groups=False)
    problem_list.add_target(parser)
    parser.add_argument(
        "--name", default="exported_gemm", help="the entry's name: two or more words, as in exported_gemm (the default)"
    )
    parser.add_argument("--main", action="store_true", help="add a main that checks and times it")
    parser.add_argument("-o", "--out", metavar="FILE", type=Path, required=True, help="the .cu file to write")


def execute(args: argparse.Namespace) -> None:
    for name, default in args.unsupported.items():
        if getattr(args, name) != default:
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(f"{flag} cannot be exported: only one dense product of matrices can. Use the library.")
    for flag, dtype in (("--dtype", args.dtype), ("--out-dtype", args.out_dtype)):
        if dtype and dtype not in _FLOATS:
            raise ValueError(f"{flag} is {dtype}, which cannot be exported. Take one of {', '.join(_FLOATS)}.")
    if args.out.suffix != ".cu":
        raise ValueError(f"--out is {str(args.out)!r}, but nvcc needs a name that ends in .cu.")
    call = described.call_of(args, None)
    try:
        exported = _native.export_source(call.work(), args.arch, args.sms, args.name, args.main)
    except ValueError as error:
        subject, _, rest = str(error).removeprefix("export_source: ").partition(" ")
        flags = {f"'{name}'": f"--input {name}" for name in call.epilogue.inputs} | _FLAGS
        raise ValueError(f"{flags.get(subject, subject)} {rest}") from None
    temporary = args.out.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        temporary.write_text(exported.source, encoding="utf-8")
        temporary.replace(args.out)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(args.out)) from None
    print(f"{args.out}: {len(exported.configs)} kernel(s). Build it with: {exported.command} FILE")
