"""Offsets that break the rules, and the calls that must stay inside their memory when given them."""

from dataclasses import replace

import numpy as np

from support.case import FP32, Case, Data, Output, Tensor
from support.ranges import REAL, Stored
from support.table.common import ragged_k, ragged_rows

LENGTHS = (100, 0, 130, 70)
MOST, LEAST = 2**31 - 1, -(2**31)
BAD_OFFSETS = {
    "not-from-0": [1, 100, 100, 230, 300],
    "negative-start": [-70, 100, 100, 230, 300],
    "negative": [0, -1, -300, -5000, -5000],
    "decreasing": [0, 230, 100, 99, 300],
    "decreasing-at-the-end": [0, 100, 100, 300, 299],
    "one-past-the-end": [0, 100, 100, 230, 301],
    "far-past-the-end": [0, 100, 4000, 4100, 10**6],
    "huge": [0, MOST, MOST, MOST, MOST],
    "alternating": [0, 300, 0, 300, 0],
    "alternating-huge": [MOST, LEAST, MOST, LEAST, MOST],
    "right-in-32-bits": [0, 100, 100, 2**32 + 230, 2**32 + 300],
    "alternating-64-bits": [0, 2**63 - 1, -(2**63), 2**63 - 1, 300],
}


def _cases():
    reduced = {
        "epilogue": "z = acc + bias + c\nreturn z, sum(z, axis=0, per_group=True), sum(z, axis=-1)",
        "inputs": {"bias": Tensor("e, n", per_group=True), "c": Tensor("m, n")},
        "outputs": (Output(), Output(FP32), Output(FP32)),
    }
    rows = [
        (ragged_rows(LENGTHS) | reduced, "hopper-coop-128x128-c1x2-dynamic"),
        (ragged_rows(LENGTHS, k=0) | reduced, None),
        (ragged_rows(LENGTHS, gather="int32"), "hopper-pingpong-64x128-c2x1-static-loadgather"),
        (ragged_k(LENGTHS, gather="int32"), "hopper-pingpong-64x128-c1x1-dynamic-loadgather"),
        (ragged_k(LENGTHS, gather="int32"), "hopper-coop-128x128-c2x1-static-copygather"),
    ]
    for index, (given, config) in enumerate(rows):
        yield Case(f"bad-offsets-{index}", "nothing is accessed out of bounds", **given, config=config, max_sms=4)


def cases_with_bad_offsets():
    """Yield each case with each kind of bad offsets, and an expectation that allows any values."""
    for case in _cases():
        anything = [Stored(REAL, -np.inf, np.inf, np.ones(x.shape, bool), np.False_) for x in Data(case).expected()]
        for name, values in BAD_OFFSETS.items():
            offsets = {"offsets" if case.offsets else "k_offsets": Tensor("e + 1", dtype_of(values), values=values)}
            yield replace(case, name=f"{case.name}-{name}", **offsets), anything


def dtype_of(values):
    return "int32" if max(values) <= MOST else "int64"
