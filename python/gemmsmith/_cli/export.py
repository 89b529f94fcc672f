"""Write one product's kernels as a CUDA source that builds with nvcc alone."""

import argparse
import os
import re
from pathlib import Path

from gemmsmith._cli import described, export_main, export_source, options, problem_list, quantized, ragged
from gemmsmith._cli.export_product import Product

_TAKEN = re.compile(r"\w+_(t|cast|eq)|co_(await|return|yield)|static_assert|thread_local")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_problem(parser, least_size=1, is_single=True)
    # The options of explain's that cannot be exported are taken too, so that they can be refused by name.
    others = argparse.ArgumentParser(add_help=False)
    ragged.add_arguments(others, from_sizes=True)
    quantized.add_arguments(others, from_sizes=True)
    unsupported = [f"--{name.replace('_', '-')}" for name in ("batch", "per_group", *vars(others.parse_args([])))]
    for flag in unsupported:
        parser.add_argument(flag, nargs="?", const=True, help=argparse.SUPPRESS)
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
    for flag in args.unsupported:
        if getattr(args, flag[2:].replace("-", "_")) is not None:
            raise ValueError(f"{flag} cannot be exported: only one dense product of matrices can. Use the library.")
    if (
        not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)+", args.name)
        or len(args.name) > 64
        or _TAKEN.fullmatch(args.name)
    ):
        raise ValueError(
            f"--name is {args.name!r}, but must be two or more lower-case words joined by underscores, of at most 64 "
            "characters, and not one of C++'s own. Take one such as up_gemm."
        )
    if args.out.suffix != ".cu":
        raise ValueError(f"--out is {str(args.out)!r}, but nvcc needs a name that ends in .cu.")
    problem_list.check_target(args)
    product = Product(args)
    text = export_source.source(product, args.name) + (export_main.source(product, args.name) if args.main else "")
    temporary = args.out.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(args.out)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(args.out)) from None
    print(f"{args.out}: {len(product.plan.launches)} kernel(s). Build it with: {export_source.command(product)} FILE")
