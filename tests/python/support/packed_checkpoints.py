"""Writers of the checkpoints that pack their weights, as further rows for `checkpoints.write`.

Each draws random codes and scales in a weight's shape, so every code occurs, and computes what they stand for.
"""

import json
import zlib

import torch

from support.checkpoints import FP8, LINEAR

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _nf4_table():
    """Quantiles of the normal distribution, as QLoRA defines them."""
    quantile = torch.distributions.Normal(0, 1).icdf
    above, below = (quantile(torch.linspace(0.9677083, 0.5, count, dtype=torch.float64)[:-1]) for count in (9, 8))
    return (torch.cat((-below, torch.zeros(1), above.flip(0))) / above[0]).float()


class _Draws:
    """The same for the same key."""

    def __init__(self, key):
        self._options = {"generator": torch.Generator().manual_seed(zlib.crc32(key.encode()))}

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, **self._options)

    def around(self, size, *shape):
        return size * (0.5 + torch.rand(shape, **self._options))

    def order(self, count):
        return torch.randperm(count, **self._options)


def words(codes, bits, order=None):
    """int32 along the last axis, with the first code lowest."""
    count = 32 // bits
    fields = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (fields[..., order or list(range(count))] << bits * torch.arange(count)).sum(-1).int()


def _bytes(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def _integers(key, weight, bits, size, symmetric, reordered=False, dtype=torch.float16, least_zero=0):
    """Codes (N, K), zero points and scales (N, groups), each input's group, and the real values."""
    draws, (width, depth) = _Draws(key), weight.shape
    groups = (draws.order(depth) if reordered else torch.arange(depth)) // (depth if size == -1 else size)
    counts = width, int(groups.max()) + 1
    codes, scales = draws.integers(0, 2**bits, width, depth), draws.around(0.2 / 2**bits, *counts).to(dtype)
    zeros = torch.full(counts, 2 ** (bits - 1)) if symmetric else draws.integers(least_zero, 2**bits, *counts)
    return codes, zeros, scales, groups.int(), (codes - zeros[:, groups]) * scales.float()[:, groups]


def _named(key, **tensors):
    return {key.removesuffix("weight") + name: x for name, x in tensors.items()}


def _awq(size):
    def convert(key, weight):
        codes, zeros, scales, _, real = _integers(key, weight, 4, size, False)
        values, zeros = (words(x.T, 4, _AWQ_ORDER) for x in (codes, zeros))
        return _named(key, qweight=values, qzeros=zeros, scales=scales.T), real

    return (
        {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "GEMM"},
        LINEAR,
        convert,
    )


def gptq(bits, size, sym=True, desc_act=False, least_zero=0, **fields):
    """Version 1 subtracts from whole words, as GPTQModel does."""

    def convert(key, weight):
        codes, zeros, scales, groups, real = _integers(key, weight, bits, size, sym, desc_act, least_zero=least_zero)
        zeros = words(zeros.T, bits)
        if fields.get("checkpoint_format") != "gptq_v2":
            zeros -= words(torch.ones(32 // bits, dtype=torch.int64), bits)
        return _named(key, qweight=words(codes, bits).T, qzeros=zeros, scales=scales.T, g_idx=groups), real

    own = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act}
    return own | fields, LINEAR, convert


def _compressed_tensors(format, weights, convert, inputs=None):
    group = {"targets": ["Linear"], "weights": {"strategy": "group"} | weights, "input_activations": inputs}
    fields = {"quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed"}
    return fields | {"config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*gate$"]}, LINEAR, convert


def _pack_quantized(bits, size, symmetric=True, actorder=None):
    def convert(key, weight):
        codes, zeros, scales, groups, real = _integers(key, weight, bits, size, symmetric, actorder, torch.bfloat16)
        own = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
        own |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
        return _named(key, **own, **({"weight_g_idx": groups} if actorder else {})), real

    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": size, "actorder": actorder}
    return _compressed_tensors("pack-quantized", weights | ({"strategy": "channel"} if size == -1 else {}), convert)


def _nvfp4(key, weight):
    """Each weight has an outer scale of its own."""
    draws, (*rows, depth) = _Draws(key), weight.shape
    codes, scales = draws.integers(0, 16, *rows, depth), draws.around(256, *rows, depth // 16).to(FP8)
    outer = draws.around(1e-4)
    return _bytes(codes), scales, outer, _E2M1[codes] * scales.float().repeat_interleave(16, -1) * outer


def _nvfp4_of_compressed_tensors(key, weight):
    values, scales, outer, real = _nvfp4(key, weight)
    own = {"weight_packed": values, "weight_scale": scales, "weight_global_scale": 1 / outer[None]}
    return _named(key, **own, input_global_scale=torch.ones(1)), real


def _nvfp4_of_modelopt(key, weight):
    """A whole stack is (E, K, N), and is quantized along K."""
    is_stack = weight.dim() == 3
    values, scales, outer, real = _nvfp4(key, weight.mT if is_stack else weight)
    values, scales, real = (x.mT if is_stack else x for x in (values, scales, real))
    stem = key + "_" if is_stack else key.removesuffix("weight")
    own = {"weight_scale": scales, "weight_scale_2": outer, "input_scale": torch.ones(())}
    own |= {"k_scale": torch.ones(())} if "k_proj" in key else {}
    return {key: values} | {stem + name: x for name, x in own.items()}, real


def _fp8_of_modelopt(key, weight):
    scale = weight.abs().max() / 448
    values = (weight / scale).clamp(-448, 448).to(FP8)
    return _named(key, weight=values, weight_scale=scale, input_scale=torch.tensor(2**-4)), values.float() * scale


def _mixed_of_modelopt(key, weight):
    return (_fp8_of_modelopt if "self_attn" in key else _nvfp4_of_modelopt)(key, weight)


def _mx(bits):
    def convert(key, weight):
        draws, (width, depth) = _Draws(key), weight.shape
        exponents, codes = draws.integers(-6, -4, width, depth // 32), draws.integers(0, 16, width, depth)
        values = _E2M1[codes] if bits == 4 else (weight * 32).to(FP8)
        own = {"weight_packed": _bytes(codes)} if bits == 4 else {"weight": values}
        real = values.float() * 2.0 ** exponents.repeat_interleave(32, -1)
        return _named(key, **own, weight_scale=(exponents + 127).to(torch.uint8)), real

    weights = {"num_bits": bits, "type": "float", "group_size": 32, "scale_dtype": "torch.uint8"}
    format = "mxfp4-pack-quantized" if bits == 4 else "mxfp8-quantized"
    return _compressed_tensors(format, weights, convert, weights | {"dynamic": True})


def _bitsandbytes(nested, storage):
    def convert(key, weight):
        draws, table, blocks = _Draws(key), _nf4_table(), -(-weight.numel() // 64)
        codes, scales = draws.integers(0, 16, weight.numel()), draws.around(0.15, blocks)
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": list(weight.shape)}
        own = {"quant_map": table, "absmax": scales}
        if nested:
            levels, outer = torch.linspace(-1, 1, 256), draws.around(0.05, -(-blocks // 256))
            indices = draws.integers(0, 256, blocks)
            scales = levels[indices] * outer[torch.arange(blocks) // 256] + 0.15
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.15}
            own |= {"absmax": indices.to(torch.uint8), "nested_absmax": outer, "nested_quant_map": levels}
        own["quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        values = (codes[::2] << 4 | codes[1::2]).to(torch.uint8).view(storage)[:, None]
        real = table[codes] * scales.repeat_interleave(64)[: len(codes)]
        return {key: values} | {f"{key}.{name}": x for name, x in own.items()}, real.view(weight.shape)

    fields = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return fields | {"bnb_4bit_use_double_quant": nested}, LINEAR, convert


def _modelopt(algorithm, convert, **fields):
    own = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "*.gate"]}
    return own | fields, LINEAR + r"|.*experts\.\w+_proj", convert


_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_MIXED = {f"model.layers.0.self_attn.{x}_proj": {"quant_algo": "FP8"} for x in "qkvo"}
_MIXED |= {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:4.2.5"]}}
PACKED = {
    "awq": _awq(32),
    "awq-channel": _awq(-1),
    "gptq": gptq(4, 128),
    "gptq-shifted": gptq(4, 32, sym=False, **GPTQMODEL),
    "gptq-channel": gptq(4, -1, sym=False, least_zero=1),
    "gptq-reordered": gptq(4, 64, sym=False, desc_act=True, checkpoint_format="gptq_v2"),
    "gptq-8": gptq(8, 32, sym=False, **GPTQMODEL),
    "gptq-8-reordered": gptq(8, 64, desc_act=True, checkpoint_format="gptq_v2"),
    "w4a16": _pack_quantized(4, 32),
    "w4a16-shifted": _pack_quantized(4, 64, symmetric=False),
    "w4a16-channel": _pack_quantized(4, -1, symmetric=False),
    "w4a16-reordered": _pack_quantized(4, 32, actorder="group"),
    "w8a16": _pack_quantized(8, -1),
    "w8a16-shifted": _pack_quantized(8, 32, symmetric=False),
    "nvfp4": _compressed_tensors("nvfp4-pack-quantized", _NVFP4, _nvfp4_of_compressed_tensors, _NVFP4),
    "mxfp4-linear": _mx(4),
    "mxfp8": _mx(8),
    "modelopt-nvfp4": _modelopt("NVFP4", _nvfp4_of_modelopt, group_size=16, kv_cache_scheme={"num_bits": 8}),
    "modelopt-fp8": _modelopt("FP8", _fp8_of_modelopt),
    "modelopt-mixed": _modelopt("MIXED_PRECISION", _mixed_of_modelopt, quantized_layers=_MIXED),
    "nf4": _bitsandbytes(False, torch.bfloat16),
    "nf4-nested": _bitsandbytes(True, torch.uint8),
}
