"""Fill the kernel cache for an architecture, with no GPU needed."""

import argparse
import os
import sys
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
    parser.add_argument(
        "--adapter", metavar="FOLDER", type=Path, help="holds the adapter_config.json of a peft adapter"
    )
    parser.add_argument("--no-training", action="store_true", help="leave out the model's loss and its gradients")


def _swapped(args: argparse.Namespace, max_tokens: int) -> list[Iterable[str]]:
    """The problems of the model under gemmsmith.hf, in parts."""
    from gemmsmith._cli import warm_swapped  # It needs PyTorch and transformers.

    path = args.model / "config.json" if args.model.is_dir() else args.model
    return warm_swapped.problems_of(path, warm_swapped.Use(args.dtype, args.adapter, not args.no_training, max_tokens))


def _parts_of_model(args: argparse.Namespace) -> list[tuple[str, Iterable[str]]]:
    tokens = range(1, (args.max_tokens or _DEFAULT_TOKENS) + 1)
    if args.adapter and not (args.adapter / "adapter_config.json").is_file():
        raise ValueError(f"{args.adapter} holds no adapter_config.json. Name a folder that peft has saved.")
    layers = warm_model.layers_of(args.model, args.dtype) if warm_model.is_described(args.model) else {}
    try:
        swapped, failure = _swapped(args, len(tokens)), "it makes no call"
    except Exception as error:  # A model's code may raise anything.
        swapped, failure = [], f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"
    if not swapped:
        message = f"{args.model} is not covered under gemmsmith.hf ({failure})."
        if args.adapter:
            raise ValueError(f"{message} {warm_model.RECORD}")
        try:
            layers = warm_model.layers_of(args.model, args.dtype)
        except ValueError as error:
            raise ValueError(f"{message} As for its layers alone, {error}") from None
        print(f"gemmsmith warm: {message} Only its layers as single calls are.", file=sys.stderr)
    # Small and large M take different kernels, so each part gives a thread something else to compile.
    parts = [tokens[2**power - 1 : 2 ** (power + 1) - 1] for power in range(len(tokens).bit_length())]
    alone = [(name, chain.from_iterable(map(layer, part))) for part in parts for name, layer in layers.items()]
    return [(f"{args.model}, {name}", lines) for name, lines in (*alone, *(("swapped", part) for part in swapped))]


def execute(args: argparse.Namespace) -> None:
    if not args.lists and args.model is None:
        raise ValueError("there is nothing to compile. Name a list of problems, or --model.")
    if args.model is None and (args.dtype or args.max_tokens or args.adapter or args.no_training):
        raise ValueError(
            "--adapter, --no-training, --dtype and --max-tokens describe a model. Add --model, or leave them out."
        )
    problem_list.check_target(args)
    jobs: list[tuple[str, Iterable[str]]] = [
        (f"{path}, line {number}", [line]) for path in args.lists for line, number in problem_list.read(path).items()
    ]
    if args.model is not None:
        jobs += _parts_of_model(args)

    kernels: set[int] = set()
    seen: set[int] = set()
    stopped = False

    def warm(job: tuple[str, Iterable[str]]) -> None:
        place, lines = job
        for line in lines:
            if stopped:
                break
            if hash(line) in seen:
                continue
            seen.add(hash(line))
            try:
                kernels.update(_native.warm(line, args.arch, args.sms))
            except (ValueError, TypeError) as error:
                raise ValueError(f"{place}: {error}") from None

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _native.get_num_threads())) as pool:
        try:
            list(pool.map(warm, jobs))
        finally:
            stopped = True
    print(f"{args.arch}: the cache holds the {len(kernels)} kernel(s) of {len(seen)} problem(s).")
