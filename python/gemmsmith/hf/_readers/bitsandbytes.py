"""bitsandbytes' NF4. A weight is one flat run of nibbles, the high one first, and its blocks may cross rows."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.hf._checkpoint import Checkpoint
from gemmsmith.hf._readers.fields import one_of, refuse, required
from gemmsmith.hf._readers.integers import bytes_of
from gemmsmith.hf._readers.reader import FLOATS, Entry, Reader, contradicts
from gemmsmith.hf._schemes import Scheme
from gemmsmith.hf._stored import Stored

_STATE = ".quant_state.bitsandbytes__nf4"


@functools.cache
def _table() -> torch.Tensor:
    """The value of each code, as products have it."""
    codes = torch.arange(16, dtype=torch.uint8)[None]
    weight = gs.Quantized(codes, torch.ones(1, 1), block=(1, 32), format="nf4")
    return weight.dequantize()[0, ::2]  # type: ignore[no-any-return]


def _claim_state(entry: Entry) -> dict[str, Any]:
    key = entry.need(entry.key + _STATE)
    try:
        state = json.loads(bytes(entry.files.read(key).tolist()))
        sizes = [*state["shape"], state["blocksize"]]
        if "nested_blocksize" in state:
            sizes.append(state["nested_blocksize"])
            state["nested_offset"] = float(state["nested_offset"])
        if len(state["shape"]) > 1 and all(type(n) is int and n > 0 for n in sizes):
            return dict(state)
    except (KeyError, TypeError, ValueError):
        pass
    contradicts(key, "is not JSON with the shape of a matrix and a blocksize")


class BitsAndBytes(Reader):
    def __init__(self, fields: Mapping[str, Any]) -> None:
        one_of(fields, "load_in_8bit", False, None)
        required(fields, "load_in_4bit", True)
        required({"bnb_4bit_quant_type": "fp4", **fields}, "bnb_4bit_quant_type", "nf4")

    @staticmethod
    def wrote(fields: Mapping[str, Any]) -> bool:
        return bool(fields.get("load_in_4bit") or fields.get("load_in_8bit"))

    def is_disguised(self, files: Checkpoint, key: str) -> bool:
        """`bnb_4bit_quant_storage` may be any type."""
        return key + _STATE in files

    def claim(self, entry: Entry) -> Stored:
        key, files, state = entry.key, entry.files, _claim_state(entry)
        shape, length, nested = tuple(state["shape"]), state["blocksize"], state.get("nested_blocksize")
        if 2 * files[key].nbytes != math.prod(shape):
            contradicts(key, f"has {files[key].nbytes} bytes, but its quant_state says that it is {shape}")
        # Where blocks cross rows, shorter groups that do not cross them repeat their scales.
        group, blocks = math.gcd(length, shape[-1]), -(-math.prod(shape) // length)
        if group % 32:
            refuse(f"'{key}' has rows of {shape[-1]} in blocks of {length}, but both must be multiples of 32")

        def need(name: str, size: int, *types: torch.dtype) -> str:
            return entry.checked(entry.need(f"{key}.{name}"), (size,), *types)

        table = files.read(need("quant_map", 16, *FLOATS))
        if not torch.allclose(table, _table().to(table.dtype), rtol=1e-6, atol=0):
            refuse(f"'{key}.quant_map' is not the table of NF4")
        absmax = need("absmax", blocks, *([torch.uint8] if nested else FLOATS))
        if nested:
            levels, outer = need("nested_quant_map", 256, *FLOATS), need("nested_absmax", -(-blocks // nested), *FLOATS)

        def read(device: torch.device) -> gs.Quantized:
            scales, octets = files.read(absmax, device), bytes_of(files.read(key, device).flatten())
            if nested:
                each = files.read(outer, device).float().repeat_interleave(nested)[:blocks]
                scales = files.read(levels, device).float()[scales.int()] * each + state["nested_offset"]
            scales = scales.repeat_interleave(length // group)[: math.prod(shape) // group].view(*shape[:-1], -1)
            values = (octets << 4).bitwise_or_(octets >> 4).view(*shape[:-1], -1)
            return gs.Quantized(values, scales, block=(1, group), format="nf4")

        return Stored(entry.keys, Scheme("nf4", (1, group)), shape, read, is_out_by_in=len(shape) == 2)
