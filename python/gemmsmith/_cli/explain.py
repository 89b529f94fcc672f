"""Print the steps, configs and kernel source for a product, with no GPU needed."""

import argparse
import json

from gemmsmith._cli import described, options

_STEP_FIELDS = ("purpose", "config", "kernel", "source", "compiler_log")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    described.add_arguments(parser, least_size=0)
    parser.add_argument("--arch", help="cpu, or a GPU from sm_80 on, such as sm_90 (default: this machine's device)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--brief", action="store_true", help="leave the source out")
    form.add_argument("--json", action="store_true", help="print one JSON object")


def execute(args: argparse.Namespace) -> None:
    call = described.call_of(args, None if args.arch else options.chosen_gpu(None))
    plan = call.work().explain(args.arch or "")

    if args.json:
        steps = [{field: getattr(step, field) for field in _STEP_FIELDS} for step in plan.steps]
        summary = {"arch": plan.arch, "steps": steps, "workspace_bytes": plan.workspace_bytes, "menu": plan.menu}
        print(json.dumps({**summary, "epilogue": call.epilogue.text}, indent=2))
        return
    print(str(plan).rstrip())
    for number, step in enumerate(plan.steps, start=1):
        if step.source and not args.brief:
            print(f"\n// Step {number}: {step.kernel}\n{step.source.rstrip()}")
