"""The `gemmsmith` command. It holds its tensors in the engine's own buffers, so it needs no framework."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from gemmsmith import _native
from gemmsmith._cli import bench, doctor, explain, export, run, tune, verify, warm

_COMMANDS = {
    "doctor": doctor,
    "verify": verify,
    "run": run,
    "bench": bench,
    "explain": explain,
    "tune": tune,
    "warm": warm,
    "export": export,
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # argparse's own pattern takes -1e-3, -inf and the list -1,0 for options.
        self._negative_number_matcher = re.compile(r"-(\.?\d|(inf|infinity|nan)$)", re.IGNORECASE)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See '{self.prog} --help'.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gemmsmith", description="Fused matrix multiplication.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gemmsmith {_native.version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return "out of memory"
    return " ".join(line.strip() for line in str(error).splitlines())


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may hold bytes that are not text.
    args = _parser().parse_args(argv)
    try:
        args.execute(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError, TypeError, RuntimeError, MemoryError) as error:
        print(f"gemmsmith {args.command}: {_describe(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
