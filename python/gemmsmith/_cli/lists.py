"""Reads a LIST of indices or offsets. Text that may stand for other integers than it seems to is refused."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np

from gemmsmith._cli import files, reading
from gemmsmith._cli.buffers import Array

_Fault: TypeAlias = tuple[int, str, str]
"""Where it is in the text, what stands there, and the cause with its remedy."""

_MAX_BYTES = 16 * 2**20
# np.savetxt writes integers as 2.000000000000000000e+00.
_NUMBER = re.compile(r"[-+]?[0-9]+(?:\.([0-9]*))?(?:[eE]([-+]?[0-9]{1,4}))?")
_WORD = re.compile(r'"[^"\n]*"|[^\s,;]+')
_LINE = re.compile(r"[^\s,;](?:.*\S)?")
_COMMENT = re.compile(r"#.*")
_FRAMED_COMMENT = re.compile(r"^(#{2,})[ \t]*\n(?:#+[ \t]+\S.*\n|#[ \t]*\n)+\1[ \t]*$", re.MULTILINE)
_FIRST_WORD_OF_COMMENT = re.compile(r"(#[^\s,;\"]*)([ \t]+[^\W\d])?")
_EMPTY_CELL = re.compile(
    r"""(?: \A | [,;] (?=[ \t]*\n) ) \s* ([,;])  # A separator that follows no value.
    | \n [ \t]* ([,;]) (?=[,; \t]*\n [\s,;]* [^\s,;])  # A line of separators, with values after it.
    | (?<=[^\s,;]) [ ]* ([,;][ \t]*[,;] | \t[ ]*\t) (?=[,; \t]*[^\s,;])  # Two, but not empty columns at a line's end.
    """,
    re.VERBOSE,
)
_THOUSANDS = r"(?<![\w.])[1-9][0-9]{0,2}"


def is_written_out(text: str) -> bool:
    """Whether a LIST is the integers themselves, and no file's name."""
    return re.fullmatch(r"[-+0-9,\s\[\]]*", text) is not None


def _blanked(match: re.Match[str]) -> str:
    """Blanks keep every place and line where it was."""
    return re.sub(r".", " ", match[0])


def _error_cells(text: str) -> Iterator[_Fault]:
    """Spreadsheets translate their errors, so those are known by their form: #N/A, #REF!, #NAME?, #NV or ####."""
    for comment in _COMMENT.finditer(_FRAMED_COMMENT.sub(_blanked, text)):
        (word, prose), *_ = _FIRST_WORD_OF_COMMENT.findall(comment[0])
        is_marked = re.fullmatch(r"#([^\W\d]{1,3}/\w{1,2}|[¡¿]?[^\W\d]\S*[!?]|error)", word, re.IGNORECASE)
        if is_marked or (not prose and (word.isupper() or re.fullmatch("##+", word))):
            cause = "which looks like a spreadsheet's error. Put an integer there, or start a comment with '# '."
            yield comment.start(), word, cause


def _wrong_words(body: str) -> Iterator[_Fault]:
    for match in _WORD.finditer(body):
        word = match[0]
        number = _NUMBER.fullmatch(word.strip('"'))
        if number and float(number[0]).is_integer():
            if number[1] and (number[2] or "").startswith("+") and int(number[2]) > len(number[1]):
                yield match.start(), word, "whose last digits were rounded away. Save the integers in full."
        elif "..." in word or "…" in word:
            yield match.start(), word, "so it was cut short in printing. Save all of it, as np.savetxt does."
        elif re.search(r"[][()]", word):
            yield match.start(), word, "but a list has one pair of brackets at most, around all of it. Flatten it."
        else:
            header = " If the line is a header, start it with '# '." * (not re.search("[0-9]", body[: match.start()]))
            yield match.start(), word, f"but must be integers with commas or white space between them.{header}"


def _is_wrapped(lines: list[str], counts: list[int]) -> bool:
    """Whether lines with these numbers of values are plainly one long line that was wrapped, and no table."""
    if any(re.search(r"[;\t]|, *,", line) for line in lines):
        return False
    *commas, last_comma = (line.endswith(",") for line in lines)
    is_even = len(set(counts)) == 1
    if all(commas):
        return counts[0] > 1 and not (last_comma and is_even)
    return not (any(commas) or last_comma or is_even) and min(counts[:-1]) > 2


def _columns(body: str) -> Iterator[_Fault]:
    lines = list(_LINE.finditer(body))
    counts = [len(_WORD.findall(line[0])) for line in lines]
    if len(lines) < 2 or max(counts) < 2 or _is_wrapped([line[0] for line in lines], counts):
        return
    line = next(line for line, count in zip(lines, counts, strict=True) if count > 1)
    yield (
        line.start(),
        line[0],
        "which is a second column, or a number with a separator in it. Keep one plain integer on each line, or put "
        "[ ] around all of them if they are one list.",
    )


def _empty_cells(body: str) -> Iterator[_Fault]:
    cause = "where a cell is empty. Put an integer there, or take the separator out."
    for match in _EMPTY_CELL.finditer(body):
        group = match.lastindex or 0
        yield match.start(group), match[group], cause
    lines = list(itertools.islice(_LINE.finditer(body), 2))
    if len(lines) == 1 and (last := re.search(r"[,;][ \t]*[,;]", lines[0][0])):  # The last cell of a row.
        yield lines[0].start(), last[0], cause


def _split_numbers(body: str) -> Iterator[_Fault]:
    """Separators that the rest of the list shows to lie within a number, as in 999 1,000 or 2,0;7,0."""
    words = [word.strip('"') for word in _WORD.findall(body)]
    patterns = [rf"{_THOUSANDS}[\u00a0\u2009\u202f][0-9]{{3}}\b"]
    if len(set(map(len, words))) > 1:  # Otherwise the zeros are padding.
        patterns.append(rf"{_THOUSANDS}[, ]0[0-9]{{2}}\b")
    if not all("." in word for word in words):
        patterns.append(rf"{_THOUSANDS}\.000\b")
    if re.search(r"[0-9],? +[0-9]", body) and not re.search(r"[0-9],(?![0-9]{3}\b)[0-9]", body):
        patterns.append(rf"{_THOUSANDS},[0-9]{{3}}\b")
    if re.search(r"[0-9] *[;\t] *[-0-9]", body) or re.fullmatch(r"\s*(?:[0-9]+,[0-9]+ +)+[0-9]+,[0-9]+\s*", body):
        patterns.append(r"\b[0-9]+,[0-9]+")
    for match in re.finditer("|".join(patterns), body):
        cause = "which may be one number with a separator in it. Write plain integers, with one kind of separator."
        yield match.start(), match[0], cause


def _parsed(text: str, subject: str) -> Array:
    """The integers of a list, as float64. An error starts with `subject`."""
    body = _COMMENT.sub(lambda comment: " " * len(comment[0]), text)
    inner = body.strip()
    has_brackets = inner[:1] + inner[-1:] in ("[]", "()")
    if has_brackets:
        body = body.replace(inner, f" {inner[1:-1]} ", 1)
    columns = () if has_brackets else _columns(body)
    for place, found, cause in itertools.chain(
        _error_cells(text), _wrong_words(body), columns, _empty_cells(body), _split_numbers(body)
    ):
        line = text.count("\n", 0, place) + 1
        raise ValueError(f"{subject}, which has {found[:40]!r} on line {line}, {cause}")
    words = _WORD.findall(body)
    if not words:
        raise ValueError(f"{subject}, which has nothing in it, but must be integers, such as 0,16,40.")
    return np.array([float(word.strip('"')) for word in words])


def _read_vector(flag: str, text: str) -> Array:
    _, _, array, label = reading.read(text)
    is_quantized = label is not None and bool(label.parts)
    if array.dtype.kind not in "iu" or array.ndim != 1 or is_quantized:
        held = f"{array.shape} {'quantized ' * is_quantized}{array.dtype}"
        raise TypeError(f"{flag} is {text}, which holds {held}, but must hold a vector of integers.")
    return array.astype(np.float64)


def read(flag: str, text: str | None) -> Array | None:
    """A vector from the command line, from a tensor's file or from a text file."""
    if text is None:
        return None
    if is_written_out(text):
        array = _parsed(text, f"{flag} is {text!r}")
    elif reading.is_tensor_file(text):
        array = _read_vector(flag, text)
    else:
        array = _parsed(files.read_text(Path(text), _MAX_BYTES, "Save it as .npy."), f"{flag} is {text}")
    # An index that saturates is still out of range.
    limits = np.iinfo(np.int32)
    return np.asarray(np.clip(array, limits.min, limits.max), np.int32)
