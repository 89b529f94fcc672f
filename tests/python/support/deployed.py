"""Run as a program, it makes some calls on cuda:0 or the CPU, with no framework. Its first argument picks them."""

import sys

import ml_dtypes
import numpy as np

import gemmsmith as gs
from gemmsmith._cli.buffers import upload

GPU = None if sys.argv[2] == "cpu" else 0


def zeros(*shape, dtype=ml_dtypes.bfloat16):
    return upload(np.zeros(shape, dtype), GPU)


def experts(tokens):
    ids, weights = gs.route(zeros(tokens, 4), 2)
    gs.moe(zeros(tokens, 128), ids, weights, zeros(4, 512, 128).transposed(), zeros(4, 128, 256).transposed())


def layer():
    experts(8)
    gs.quantize(zeros(8, 128), "float8_e4m3fn", block=(1, 128))
    gs.matmul(zeros(8, 128), gs.concat([zeros(128, 64), zeros(128, 32)], -1))


def in_fp8():
    steering = {"bias": zeros(4, dtype=np.float32), "groups": 2, "top_groups": 1}
    ids, weights = gs.route(zeros(8, 4), 2, sigmoid=True, **steering)
    x, w = zeros(8, 128), zeros(4, 128, 128)
    gs.moe(x, ids, weights, w, w, activation="relu", residual=x, fp8="block:always")


def model():
    for tokens in (1, 2, 7, 64, 65, 129, 200):
        experts(tokens)
        for n in (128, 64, 256, 1000):
            gs.matmul(zeros(tokens, 128), zeros(n, 128).transposed())


{"layer": layer, "fp8": in_fp8, "model": model}[sys.argv[1]]()
