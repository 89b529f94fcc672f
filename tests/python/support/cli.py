"""Runs the `gemmsmith` command in this process."""

import contextlib
import io
import shlex
from pathlib import Path

import pytest

from gemmsmith import _cli

ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def outcome(line: str) -> tuple[object, str, str]:
    """A command line's exit status, standard output and standard error."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    status: object
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = _cli.main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
    out.seek(0)
    return status, out.read(), err.getvalue()


def succeeds(line: str) -> str:
    """Runs a command line that must give no notice, and returns what it printed."""
    status, out, err = outcome(line)
    assert (status, err) == (0, ""), err
    return out


def _folder_contents() -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def fails(line: str) -> str:
    """Runs a command line that must fail with one line and change no file, and returns that line."""
    before = _folder_contents()
    status, out, err = outcome(line)
    assert status in (1, 2), out
    assert (out, err.count("\n")) == ("", 1), out + err
    assert _folder_contents() == before, "a file has changed"
    return err
