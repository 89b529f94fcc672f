"""The fp8 recipes, written out in PyTorch: each product is that of its rounded operands, in float64."""

import torch
import torch.nn.functional as F

RECIPES = ["tensor", "row", "block"]


def _spread(x, rows, columns):
    """Each element's block's greatest magnitude."""
    padded = F.pad(x.abs(), (0, -x.shape[1] % columns, 0, -x.shape[0] % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return blocks.amax((1, 3), keepdim=True).expand_as(blocks).reshape_as(padded)[: len(x), : x.shape[1]]


def rounded(x, recipe, kind="activation", whole=None):
    """The real values of x in fp8, for a sum along its rows. Scales that are not of blocks are those of `whole`."""
    x, whole = (
        (t.bfloat16() if kind == "weight" and t.dtype != torch.float16 else t).float()
        for t in (x, x if whole is None else whole)
    )
    dtype = torch.float8_e5m2 if (recipe, kind) == ("tensor", "gradient") else torch.float8_e4m3fn
    if not x.numel():
        return x.double()
    if recipe == "block":
        greatest = _spread(x, 128 if kind == "weight" else 1, 128)
    else:
        greatest = whole.abs().amax(1, keepdim=True) if recipe == "row" else whole.abs().max()
    scale = (greatest.clamp(min=2**-100).double() / torch.finfo(dtype).max).float()
    if recipe != "tensor":
        fraction, exponent = torch.frexp(scale)
        scale = torch.where(fraction == 0.5, scale, (exponent.double().exp2()).float())
    return (x * (1 / scale.double()).float()).to(dtype).double() * scale


def forward(x, weights, recipe):
    """The results of layers that have one input, side by side."""
    whole = torch.cat(weights) if recipe == "tensor" else None
    return rounded(x, recipe) @ torch.cat([rounded(w, recipe, "weight", whole) for w in weights]).T


def backward(x, weights, dz, recipe):
    """The gradients of x and of each weight."""
    parts, whole = dz.split([len(w) for w in weights], 1), torch.cat(weights)
    dx = sum(
        rounded(part, recipe, "gradient", dz) @ rounded(w.T, recipe, "weight", whole.T).T
        for part, w in zip(parts, weights, strict=True)
    )
    return dx, *(rounded(dz.T, recipe, "gradient") @ rounded(x.T, recipe).T).split([len(w) for w in weights])


class Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx, recipe, x, *weights):
        ctx.recipe = recipe
        ctx.save_for_backward(x, *weights)
        return forward(x, weights, recipe).to(x.dtype)

    @staticmethod
    def backward(ctx, dz):
        x, *weights = ctx.saved_tensors
        return None, *backward(x, weights, dz, ctx.recipe)


def error_of(found, expected):
    return float((found.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def results_of(function, *tensors, unit=1.0):
    """The result, and the gradient of each tensor of floats."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    y = function(*leaves)
    dy = (torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().float() * unit).to(y)
    return y.detach(), *torch.autograd.grad(y, [x for x in leaves if x.requires_grad], dy)


def uneven(*shape, device="cpu", dtype=torch.float32):
    """Random values whose rows and columns differ widely in size, so that a wrong scale shows."""
    sizes = [torch.randn(size).mul(0.7).exp() for size in shape[-2:]]
    return (torch.randn(shape) * sizes[0][:, None] * sizes[1] / shape[-1] ** 0.5).to(device, dtype)
