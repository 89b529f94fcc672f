"""QuACK's formulas, written in PyTorch float64."""

import torch

from support.compat import wide

F = torch.nn.functional

PLAIN = {
    None: lambda x: x,
    "relu": F.relu,
    "relu_sq": lambda x: F.relu(x) * x,
    "gelu_tanh_approx": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_erf": F.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "silu-tanh": F.silu,
    "tanh": torch.tanh,
}
GATED = {
    "glu": lambda g, u: torch.sigmoid(g) * u,
    "reglu": lambda g, u: F.relu(g) * u,
    "geglu": lambda g, u: F.gelu(g, approximate="tanh") * u,
    "swiglu": lambda g, u: F.silu(g) * u,
    "swiglu-tanh": lambda g, u: F.silu(g) * u,
    "swiglu_oai": lambda g, u: g * torch.sigmoid(1.702 * g) * (u + 1),
    "swiglu_oai-tanh": lambda g, u: g * torch.sigmoid(1.702 * g) * (u + 1),
}
ACTIVATIONS = [*PLAIN, *GATED]


def activated(activation, z, dim=-1):
    if activation in PLAIN:
        return PLAIN[activation](z)
    return GATED[activation](*z.unflatten(dim, (z.shape[dim] // 2, 2)).unbind(dim))


def backward(activation, acc, preact, scale=None, dim=-1):
    """(dx, postact, the gradient of the scale), by autograd."""
    x = wide(preact).requires_grad_()
    s = (torch.ones(()).double() if scale is None else wide(scale)).expand(acc.shape[:-1]).clone().requires_grad_()
    y = s[..., None] * activated(activation, x, dim)
    dx, ds = torch.autograd.grad(y, (x, s), acc)
    return dx, y.detach(), ds


def logical(name, tensor, concat_layout):
    """The tensor in float64, with stored index b * half + j at 2j + b if `concat_layout` names it."""
    if name not in concat_layout:
        return wide(tensor)
    dim = -2 if name != "bias" and tensor.stride(-1) == 1 else -1
    index = torch.arange(tensor.shape[dim])
    return wide(tensor).index_select(dim, index % 2 * (len(index) // 2) + index // 2)
