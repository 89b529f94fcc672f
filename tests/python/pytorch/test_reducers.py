"""Reducers and their results used again, against PyTorch in float64."""

import pytest
import torch
from support.torch_twin import ON_EACH_DEVICE, check_epilogue, leaves

import gemmsmith as gs


@ON_EACH_DEVICE
def test_logsumexp_has_the_gradient_of_pytorch(device, dtype):
    def epilogue(f, acc, bias, start):
        return f.logsumexp(acc + bias), f.logsumexp(acc, 0, initial=start), f.logsumexp(acc, None, initial=3.0)

    check_epilogue(epilogue, *leaves((24, 16), (16, 40), (40,), (40,), device=device, dtype=dtype))


@pytest.mark.parametrize("size", [1e4, -1e30, 3e38])
def test_the_gradient_of_logsumexp_adds_up_to_one_at_any_magnitude(size):
    x = torch.tensor([[size, size, -torch.inf, size, size]], requires_grad=True)
    result = gs.fuse("logsumexp(acc + x)")(torch.zeros(1, 2), torch.zeros(2, 5), x)
    result.backward(torch.ones(1))
    assert torch.equal(result, x.logsumexp(-1))
    assert x.grad.tolist() == [[0.25, 0.25, 0, 0.25, 0.25]]


def test_the_text_of_logsumexp_keeps_its_axes():
    fused = gs.fuse(gs.fuse(lambda acc: (gs.logsumexp(acc), gs.logsumexp(acc, None))).text())
    assert [x.shape for x in fused(*leaves((3, 2), (2, 5)))] == [(3,), ()]
