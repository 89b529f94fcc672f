"""Compiles each family of kernels at real sizes, with one NVRTC: `python -m support.families [menus]`."""

import json
import sys

import numpy as np

import gemmsmith as gs
from support.backends import compiler_complaints
from support.ranges import numpy_dtype

M, N, K, E = 8192, 8192, 4096, 8
FP8 = "float8_e4m3fn"


def empty(*shape, dtype="bfloat16"):
    return np.empty(shape, np.uint8 if dtype == "uint8" else numpy_dtype(dtype))


def scaled(rows, dtype):
    return gs.Quantized(empty(rows, K, dtype=dtype), empty(rows, 1, dtype="float32"))


def calls():
    a, b, experts, offsets = empty(M, K), empty(N, K).T, empty(E, N, K).mT, np.zeros(E + 1, np.int32)
    mx = gs.Quantized(empty(N, K // 2, dtype="uint8"), empty(N, K // 32, dtype="uint8"), format="mxfp4").T
    a_blocks = gs.Quantized(empty(M, K, dtype=FP8), empty(K // 128, M, dtype="float32").T, block=(1, 128))
    b_blocks = gs.Quantized(empty(N, K, dtype=FP8), empty(N // 128, K // 128, dtype="float32"), block=(128, 128)).T
    floats = empty(M, K, dtype="float32"), empty(N, K, dtype="float32").T
    gated = "swiglu(*halves(acc))"
    return {
        "dense": ("acc", (a, b), {}),
        "transposed": ("acc", (empty(K, M).T, empty(K, N)), {}),
        "gelu": ("z = acc + bias\nreturn z, gelu_tanh(z), sum(z, axis=-1)", (a, b, empty(N)), {}),
        "split": ("acc", (empty(256, 65536), empty(256, 65536).T), {}),
        "decode": ("acc", (a[:16], b), {}),
        "thin": ("acc", (a[:1], mx), {}),
        "pointwise": ("acc + x", (a[:, :0], b[:0], empty(M, N)), {}),
        "fp8": ("acc", (scaled(M, FP8), scaled(N, FP8).T), {}),
        "fp8 blocks": (f"quantize({gated}, {FP8}, block=(1, 128))", (a_blocks, b_blocks), {}),
        "int8": ("acc", (scaled(M, "int8"), scaled(N, "int8").T), {}),
        "mxfp4": ("acc", (a, mx), {}),
        "sparse": ("acc", (a, gs.sparse24(np.zeros((K, 1024), a.dtype))), {}),
        "gathered": (gated, (a, experts), {"offsets": offsets, "gather": np.zeros(M, np.int32)}),
        "ragged k": ("acc", (empty(K, M).T, empty(K, N)), {"k_offsets": offsets}),
        "tf32": ("acc", floats, {"precision": "tf32"}),
        "float32": ("acc", floats, {}),
        "ampere": (gated, (a, b), {"arch": "sm_80"}),
    }


def compile_all(whole_menus):
    """Each call's configs, and all that the compiler complained of."""
    configs, complaints = {}, []
    for name, (text, arguments, options) in calls().items():
        fused, options = gs.fuse(text), {"arch": "sm_90", **options}
        plans = [fused.explain(*arguments, **options)]
        plans += [fused.explain(*arguments, **options, config=config) for config in plans[0].menu if whole_menus]
        assert all(step.compiler_log for plan in plans for step in plan.steps)
        configs[name] = [step.config for step in plans[0].steps]
        complaints += [line for plan in plans for line in compiler_complaints(plan)]
    return {"configs": configs, "complaints": complaints}


if __name__ == "__main__":
    print(json.dumps(compile_all("menus" in sys.argv)))
