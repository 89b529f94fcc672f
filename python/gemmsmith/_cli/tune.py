"""Time the configs of a product of random matrices on the GPU, and record the fastest for later calls."""

import argparse
import json

from gemmsmith._cli import described, options
from gemmsmith._tuning import PRESETS, tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    described.add_arguments(parser, least_size=1)
    options.add_device(parser)
    parser.add_argument(
        "--preset", choices=PRESETS, default="quick", help="16 kernels within 5 s (the default), or all within 120 s"
    )
    parser.add_argument("--max-kernels", type=options.size_from(1), metavar="COUNT", help="in place of the preset's")
    parser.add_argument("--seconds", type=float, help="in place of the preset's")
    for name, meaning in (("allow", "try only the configs that match"), ("deny", "leave out the configs that match")):
        parser.add_argument(f"--{name}", metavar="PATTERN", action="append", default=[], help=f"{meaning}; repeatable")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.add_argument("--json", action="store_true", help="print a JSON list of the results")


def execute(args: argparse.Namespace) -> None:
    if args.config or args.batch_invariant:
        flag = "--config" if args.config else "--batch-invariant"
        raise ValueError(f"a call with {flag} is never tuned, and uses no record. Leave it out.")
    gpu = options.chosen_gpu(args.device)
    if gpu is None:
        raise ValueError("the device is the CPU, but only a GPU is tuned. See what 'gemmsmith doctor' finds.")
    limits = {name: getattr(args, name) for name in ("max_kernels", "seconds", "allow", "deny")}
    with tuning(args.preset, retune=True, progress=not args.quiet, **limits) as results:
        described.random_call_of(args, gpu).run()
    for result in results:
        if not result.record:
            raise RuntimeError(f"{result.problem}: {result.note}.")
    if args.json:
        print(json.dumps([result._asdict() for result in results], indent=2))
        return
    for result in results:
        print(f"problem  {result.problem}")
        print(f"default  {result.default_config}, {result.default_seconds * 1e6:.1f} us")
        print(f"chosen   {result.config}, {result.seconds * 1e6:.1f} us, of {len(result.times)} configs timed")
        print(f"record   {result.record}")
