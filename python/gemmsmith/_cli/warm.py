"""Fill the kernel cache for an architecture, with no GPU needed."""

import argparse
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from gemmsmith import _native
from gemmsmith._cli import options, problem_list, warm_model

_DEFAULT_TOKENS = 16384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("lists", metavar="LIST", nargs="*", type=Path, help="a file that GEMMSMITH_RECORD wrote")
    problem_list.add_target(parser)
    parser.add_argument("--model", metavar="FILE", type=Path, help="a model's config.json, or the folder that holds it")
    parser.add_argument("--dtype", choices=warm_model.TYPES, help="the model's type (default: what the file says)")
    parser.add_argument(
        "--max-tokens",
        metavar="COUNT",
        type=options.size_from(1, 2**20),
        help=f"serve every M of the model up to this (default: {_DEFAULT_TOKENS})",
    )


def execute(args: argparse.Namespace) -> None:
    if not args.lists and args.model is None:
        raise ValueError("there is nothing to compile. Name a list of problems, or --model.")
    if args.model is None and (args.dtype or args.max_tokens):
        raise ValueError("--dtype and --max-tokens describe a model. Add --model, or leave them out.")
    problem_list.check_target(args)
    jobs: list[tuple[str, Iterable[str]]] = [
        (f"{path}, line {number}", [line]) for path in args.lists for line, number in problem_list.read(path).items()
    ]
    if args.model is not None:
        tokens = range(1, (args.max_tokens or _DEFAULT_TOKENS) + 1)
        layers = warm_model.layers_of(args.model, args.dtype)
        # Small and large M take different kernels, so each part gives a thread something else to compile.
        parts = [tokens[2**power - 1 : 2 ** (power + 1) - 1] for power in range(len(tokens).bit_length())]
        jobs += [
            (f"{args.model}, {name}", chain.from_iterable(map(layer, part)))
            for part in parts
            for name, layer in layers.items()
        ]

    kernels: set[int] = set()
    stopped = False

    def warm(job: tuple[str, Iterable[str]]) -> int:
        place, lines = job
        count = 0
        for line in lines:
            if stopped:
                break
            try:
                kernels.update(_native.warm(line, args.arch, args.sms))
            except (ValueError, TypeError) as error:
                raise ValueError(f"{place}: {error}") from None
            count += 1
        return count

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _native.get_num_threads())) as pool:
        try:
            problems = sum(pool.map(warm, jobs))
        finally:
            stopped = True
    print(f"{args.arch}: the cache holds the {len(kernels)} kernel(s) of {problems} problem(s).")
