"""Operands and comparisons for the tests of `gemmsmith.compat`, whose references are PyTorch float64.

Operands are multiples of 1/8, so every sum before an activation is exact in fp32, and a linear result must equal the
rounded reference. Each distinct GPU kernel costs half a second, so sweeps run there for only a few cases.
"""

import pytest
import torch

NAN = float("nan")

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def sweep(name, cases, on_gpu):
    """Parametrize by `device` and `name`: every case on the CPU, and those of `on_gpu` on the GPU."""
    cpu = [pytest.param("cpu", case, id=f"cpu-{case}") for case in cases]
    gpu = [pytest.param("cuda", case, id=f"cuda-{case}", marks=pytest.mark.gpu) for case in on_gpu]
    return pytest.mark.parametrize(("device", name), cpu + gpu)


def maker(device):
    """Makes tensors of multiples of 1/8 up to `bound`, whose last axis is contiguous unless `transposed`."""
    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.bfloat16, bound=1, transposed=False):
        if transposed:
            return make(*shape[:-2], shape[-1], shape[-2], dtype=dtype, bound=bound).mT
        return (torch.randint(-8 * bound, 8 * bound + 1, shape, generator=generator) / 8).to(device, dtype)

    return make


def wide(tensor):
    return tensor.detach().cpu().double()


def poisoned(tensor):
    return tensor.fill_(NAN)


def assert_rounded(actual, expected):
    torch.testing.assert_close(actual.detach().cpu(), expected.to(actual.dtype), rtol=0, atol=0)


def assert_near(actual, expected):
    """Allows the last rounding, and a function's error relative to the largest value, since factors multiply it."""
    coarse_tanh = actual.is_cuda and actual.dtype != torch.float32
    largest = expected.abs().max().item() if expected.numel() else 0
    atol = (1e-3 if coarse_tanh else 4e-6) * largest
    torch.testing.assert_close(wide(actual), expected, rtol=torch.finfo(actual.dtype).eps, atol=atol)


def rounded_to(expected, dtype):
    """What a store to `dtype` makes of float64 values. PyTorch's own conversion to fp8 does not saturate."""
    largest = torch.finfo(dtype).max if dtype.itemsize == 1 else float("inf")
    return expected.clamp(-largest, largest).to(dtype).double()


def assert_stored(actual, expected):
    """`assert_rounded` for any float type."""
    torch.testing.assert_close(wide(actual), rounded_to(expected, actual.dtype), rtol=0, atol=0, equal_nan=True)
