"""Say what was found on this machine, what is missing, and how to get it."""

import argparse
import json

from gemmsmith import _native
from gemmsmith._cli.options import device_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(args: argparse.Namespace) -> None:
    findings = _native.diagnose()
    device = device_name(_native.default_gpu())
    if args.json:
        rows = [dict(zip(("subject", "found", "detail", "remedy"), finding, strict=True)) for finding in findings]
        print(json.dumps({"version": _native.version(), "default_device": device, "findings": rows}, indent=2))
        return
    print(f"gemmsmith {_native.version()}, default device {device}")
    width = max(len(subject) for subject, *_ in findings)
    for subject, found, detail, remedy in findings:
        print(f"{'found' if found else 'missing':7}  {subject:{width}}  {detail}")
        if remedy:
            print(f"{'':7}  {'':{width}}  {remedy}")
