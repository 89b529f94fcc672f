"""Lists of problems: reads their files. The engine reads and writes the lines."""

import argparse
from pathlib import Path

from gemmsmith import _native
from gemmsmith._cli import files, options

_FORMAT, _VERSION = "gemmsmith problems", "1"
_MAX_LIST_BYTES = 64 * 2**20
_MAX_LINE_LENGTH = 256 * 2**10


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", required=True, help="a GPU from sm_80 on, such as sm_90")
    parser.add_argument(
        "--sms", type=options.size_from(1, 4096), metavar="COUNT", help="its SMs (default: the most common GPU's)"
    )


def check_target(args: argparse.Namespace) -> None:
    empty = "product a=float32[0,1] b=float32[1,1] out0=float32[0,1] epilogue=acc"
    _native.warm(empty, args.arch, args.sms)


def read(path: Path) -> dict[str, int]:
    """Each distinct problem, with the number of its first line."""
    lines: dict[str, int] = {}
    has_header = False
    text = files.read_text(path, _MAX_LIST_BYTES, "Check its name, or split it.")
    for number, whole in enumerate(text.split("\n"), start=1):
        line = whole.removeprefix("\ufeff").strip()  # Lists that were joined keep their marks and headers.
        if not line or line.startswith("#"):
            continue
        if line.startswith(f"{_FORMAT} "):
            version = line.removeprefix(_FORMAT).strip()
            if version != _VERSION:
                raise ValueError(
                    f"{path}, line {number}: the list has version {version[:20]!r}, but this gemmsmith reads version "
                    f"{_VERSION}. Upgrade gemmsmith, or record the list again."
                )
            has_header = True
        elif not has_header:
            break
        elif len(line) > _MAX_LINE_LENGTH:
            raise ValueError(f"{path}, line {number}: it is longer than the limit of {_MAX_LINE_LENGTH} characters.")
        else:
            lines.setdefault(line, number)
    if not has_header:
        raise ValueError(
            f"{path} does not start with '{_FORMAT} {_VERSION}', so it is no list of problems. "
            "Record one with GEMMSMITH_RECORD, or give a config.json to --model."
        )
    return lines
