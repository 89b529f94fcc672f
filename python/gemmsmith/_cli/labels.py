"""What `run` records in a result's file, so that its one-byte elements are not later taken for plain numbers.

A label is a comment in the header of a .npy file, or metadata in a .safetensors file. Other programs pass over both.
"""

import re
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gemmsmith._dtypes import FORMATS, NUMPY_DTYPES, PLAIN_FORMATS

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
PAIRS = {own.values: np.dtype([(own.values, np.uint8)]) for own in FORMATS.values() if own.packing > 1}
"""The bytes of 4-bit values, in types that cannot be converted by mistake."""
E2M1_PAIRS = PAIRS["float4_e2m1fn_x2"]
NPY_PREFIX = " # gemmsmith: "
METADATA_KEY = "gemmsmith"
"""One entry has all labels, as JSON by key. Several would be written in an order that differs between runs."""

TYPES = {**{name: NUMPY_DTYPES[name] for name in PLAIN_FORMATS}, "float8_e8m0fnu": E8M0, **PAIRS}
_FORM = re.compile(rf"({'|'.join(TYPES)})((?: scale| given_scale| zero_point)*)(?: ([0-9]+x[0-9]+))?")


class Label(NamedTuple):
    """Its text is such as "int8 scale zero_point 1x128"."""

    dtype: np.dtype[Any]
    parts: tuple[str, ...] = ()
    """What the values need: a "scale" and a "zero_point" beside them, or a "given_scale", which is not written."""
    block: str | None = None

    def __str__(self) -> str:
        name = next(name for name, dtype in TYPES.items() if dtype == self.dtype)
        return " ".join(filter(None, [name, *self.parts, self.block]))

    @classmethod
    def parse(cls, text: str, owner: object) -> "Label":
        match = _FORM.fullmatch(text)
        if not match:
            raise ValueError(f"{owner} has the label {text[:80]!r}, which this gemmsmith does not know. Upgrade it.")
        return cls(TYPES[match[1]], tuple(match[2].split()), match[3])
