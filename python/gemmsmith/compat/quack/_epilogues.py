"""QuACK's activations and its three epilogues.

`stacked` lists, with commas, the values whose columns are stored as [gate; up]. The sums are formed interleaved.
"""

import math
from collections.abc import Callable

import gemmsmith as gs
from gemmsmith import Value


def _swiglu_oai(gate: Value, up: Value) -> Value:
    return gs.swiglu_oai(gate, up, limit=math.inf)


# A "-tanh" name is another way to evaluate the same function, which is a choice that the engine makes by itself.
PLAIN: dict[str | None, Callable[..., Value]] = {
    None: lambda x: x,
    "relu": gs.relu,
    "relu_sq": gs.relu_sq,
    "gelu_tanh_approx": gs.gelu_tanh,
    "gelu_erf": gs.gelu,
    "quick_gelu": lambda x: x * gs.sigmoid(1.702 * x),
    "silu": gs.silu,
    "silu-tanh": gs.silu,
    "tanh": gs.tanh,
}
GATED: dict[str | None, Callable[..., Value]] = {
    "glu": gs.glu,
    "reglu": gs.reglu,
    "geglu": gs.geglu,
    "swiglu": gs.swiglu,
    "swiglu-tanh": gs.swiglu,
    "swiglu_oai": _swiglu_oai,
    "swiglu_oai-tanh": _swiglu_oai,
}


def _loaded(value: Value, name: str, stacked: str) -> Value:
    return gs.join_pairs(*gs.halves(value)) if name in stacked.split(",") else value


def _stored(value: Value, stacked: str) -> Value:
    return gs.join_halves(*gs.pairs(value)) if "out" in stacked.split(",") else value


def _scaled(value: Value, scale: Value | None) -> Value:
    return value if scale is None else scale * value


def _affine(
    acc: Value, alpha: Value | None, beta: Value | None, C: Value | None, bias: Value | None, stacked: str
) -> Value:
    z = _scaled(_loaded(acc, "acc", stacked), alpha)
    if C is not None:
        z = z + _scaled(_loaded(C, "C", stacked), beta)
    return z if bias is None else z + _loaded(bias, "bias", stacked)


@gs.fuse
def quack_gemm(
    acc: Value,
    alpha: Value | None,
    beta: Value | None,
    C: Value | None,
    bias: Value | None,
    stacked: str,
    sr_seed: Value | None,
    dtype: str,
) -> tuple[Value]:
    z = _stored(_affine(acc, alpha, beta, C, bias, stacked), stacked)
    return (z if sr_seed is None else gs.cast(z, dtype, rounding="stochastic", seed=sr_seed),)


@gs.fuse
def quack_gemm_act(
    acc: Value,
    alpha: Value | None,
    C: Value | None,
    bias: Value | None,
    colvec_bias: Value | None,
    stacked: str,
    activation: str | None,
    store_preact: bool,
) -> tuple[Value, ...]:
    z = _affine(acc, alpha, None, C, bias, stacked)
    if colvec_bias is not None:
        z = z + colvec_bias
    postact = GATED[activation](*gs.pairs(z)) if activation in GATED else PLAIN[activation](z)
    return (_stored(z, stacked), postact) if store_preact else (postact,)


@gs.fuse
def quack_gemm_dact(
    acc: Value, PreAct: Value, colvec_scale: Value | None, activation: str | None, reduce: bool, transposed: bool
) -> tuple[Value, ...]:
    if activation in GATED:
        postact, pullback = gs.vjp(GATED[activation], *gs.pairs(PreAct))
        dx = gs.join_pairs(*pullback(_scaled(acc, colvec_scale)))
    else:
        postact, pullback = gs.vjp(PLAIN[activation], PreAct)
        (dx,) = pullback(_scaled(acc, colvec_scale))
    outputs = (dx, _scaled(postact, colvec_scale))
    return (*outputs, gs.sum(postact * acc, axis=-2 if transposed else -1)) if reduce else outputs
