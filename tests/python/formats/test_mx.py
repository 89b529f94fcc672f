"""MX operands: every code under every scale, and checkpoints whose rows of scales end anywhere."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.case import BF16, COLUMN_MAJOR, FP16, Tensor
from support.microscaling import (
    BLOCK_LENGTH,
    BLOCKS,
    E2M1_VALUES,
    MXFP4,
    MXFP8,
    MXFP8_E5M2,
    SCALE_OF_ONE,
    STORED_TYPES,
    expanded,
    powers,
)
from support.parameters import on_every_backend
from support.ranges import numpy_dtype
from support.table.eight_bit import SHORT_NAMES, a_of, b_of
from support.table.mx import TILE, case
from support.table.thin import THIN

KERNELS = {"thin": f"{THIN}-w4", "narrow": TILE, "copied": "hopper-pingpong-128x192-c2x1"}
DEPTH = 160
# bfloat16 cannot hold the second.
FACTORS = {BF16: 1, FP16: 1 + 2**-10}


def test_the_reference_reads_bytes_as_the_standard_does():
    codes = np.arange(16, dtype=np.uint8)
    assert np.array_equal(codes.view(numpy_dtype("float4_e2m1fn")).astype(float), E2M1_VALUES)
    scales = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(scales.view(numpy_dtype("float8_e8m0fnu")).astype(float), powers(scales))
    assert expanded(np.uint8([[0xF1]]), np.uint8([[128]]), BLOCKS[-1]).tolist() == [[1, -12]]


def one_term_in_each_column(format, codes, scales):
    """A weight with a column for each code under each scale, and what those columns add up to."""
    codes, scales = (x.ravel() for x in np.meshgrid(codes, scales))
    columns = np.arange(len(codes))
    depths = columns * 7 % DEPTH
    values, bytes_of_scales = np.zeros((DEPTH, len(codes)), np.uint8), np.full((5, len(codes)), SCALE_OF_ONE)
    values[depths, columns], bytes_of_scales[depths // BLOCK_LENGTH, columns] = codes, scales
    if format == MXFP4:
        values, terms = values[::2] + 16 * values[1::2], E2M1_VALUES[codes]
    else:
        values = values.view(numpy_dtype(STORED_TYPES[format]))
        terms = values[depths, columns].astype(float)
    return replace(b_of().in_mx(format, -2, values=bytes_of_scales), values=values), terms * powers(scales)


def every_code_and_scale():
    # Under these, every fp8 value is one that bfloat16 holds.
    moderate = [10, 11, 60, 103, 112, 126, 127, 128, 135, 142, 200, 238, 255]
    tables = {MXFP4: (range(16), range(256)), MXFP8: (range(256), moderate), MXFP8_E5M2: (range(256), moderate)}
    for format, table in tables.items():
        with np.errstate(invalid="ignore"):
            b, terms = one_term_in_each_column(format, *table)
        for dtype, (kernel, config) in itertools.product(FACTORS, KERNELS.items()):
            fields = {"a": replace(a_of(dtype), values=FACTORS[dtype]), "b": b, "config": config, "max_sms": None}
            is_rare = kernel == "copied" or (format, dtype) in ((MXFP8, FP16), (MXFP8_E5M2, BF16))
            fields |= {"mnk": (3, len(terms), DEPTH), "runs_on_cpu": kernel == "narrow", "rare": is_rare}
            name = f"codes-{format}-{SHORT_NAMES[dtype]}-{kernel}"
            yield case(name, "subnormal, infinite and NaN products too", **fields), terms * FACTORS[dtype]


def past_the_end():
    a = Tensor("m, k", values=1)
    b = replace(b_of(layout=COLUMN_MAJOR).in_mx(MXFP4, -2, values=SCALE_OF_ONE), values=0x22)
    for m, (kernel, config) in itertools.product(
        (1, 257), {**KERNELS, "split": f"{TILE}-split4", "planned": None}.items()
    ):
        fields = {"a": a, "b": b, "config": config, "max_sms": None, "runs_on_cpu": kernel == "narrow"}
        yield case(f"past-the-end-{kernel}-{m}", "rows of 90 scales, in poison", (m, 256, 2880), **fields), 2880.0


KNOWN_RESULTS = dict(itertools.chain(every_code_and_scale(), past_the_end()))


@on_every_backend(KNOWN_RESULTS)
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_known_result(case, outputs_of):
    (result,) = outputs_of(case)
    np.testing.assert_array_equal(result, np.broadcast_to(np.float32(KNOWN_RESULTS[case]), result.shape))
