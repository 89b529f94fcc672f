"""compressed-tensors: integers in 32-bit words along K, bytes of any format, or floats that are yet to be rounded."""

from collections.abc import Mapping
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.hf._readers.config_groups import FORMATS, Group, Targets, read_group
from gemmsmith.hf._readers.fields import names_of, one_of, refuse, table_of
from gemmsmith.hf._readers.integers import bytes_of, claim_order, codes_of, integer_weight, signed
from gemmsmith.hf._readers.reader import FLOATS, Entry, Reader, contradicts
from gemmsmith.hf._readers.scaled import (
    TYPES,
    Fetch,
    claim_idle,
    claim_inputs,
    claim_scaled,
    need_scales,
    one_number,
    take_scales,
)
from gemmsmith.hf._schemes import FP8, Layer, Scheme
from gemmsmith.hf._stored import Stored


def _shape_of_words(entry: Entry, bits: int) -> tuple[int, int]:
    """A row's last word may be padded, which only `weight_shape` tells."""
    width, words = entry.matrix_shape(torch.int32)
    key = entry.checked(entry.need(entry.name + "_shape"), (2,), torch.int64, torch.int32)
    rows, depth = entry.files.read(key).tolist()
    if rows != width or -(-depth * bits // 32) != words:
        contradicts(key, f"says {[rows, depth]}, but the weight has {(width, words)} words of {bits}-bit integers")
    if depth * bits % 8:
        refuse(f"'{entry.key}' has {depth} inputs, but 4-bit weights need an even number")
    return width, depth


def _claim_words(entry: Entry, group: Group) -> Stored:
    files, (scheme, static) = entry.files, claim_inputs(entry, group.scheme)
    if scheme.format not in ("int4", "int8"):
        refuse(f"'{entry.key}' is I32, but its scheme says {scheme.format}")
    bits, (width, depth), scales = scheme.bits, _shape_of_words(entry, scheme.bits), need_scales(entry)
    counts = -(-width // (scheme.block[0] if scheme.block else 1)), scheme.groups_in(depth)
    is_single = files[scales].numel() == 1 and counts[1] == 1
    entry.checked(scales, tuple(files[scales].shape) if is_single else counts, *FLOATS)
    zeros = entry.need(entry.name + "_zero_point") if scheme.has_zero_points else None
    is_packed = zeros is not None and files[zeros].dtype == torch.int32 and not is_single
    if zeros and is_packed:  # Its words run along N.
        entry.checked(zeros, (-(-counts[0] * bits // 32), counts[1]), torch.int32)
    elif zeros:
        entry.checked(zeros, tuple(files[scales].shape), torch.int8)
    order = claim_order(entry, scheme, depth, entry.need(entry.name + "_g_idx")) if group.is_reordered else None
    claim_idle(entry, scheme, (width, depth))

    def read(device: torch.device) -> gs.Quantized:
        shifts = files.read(zeros, device) if zeros else None
        if shifts is not None:
            shifts = signed(codes_of(bytes_of(shifts.T), bits)[:, : counts[0]], bits).T if is_packed else shifts
            shifts = shifts.expand(counts)
        octets = bytes_of(files.read(entry.key, device))[:, : depth * bits // 8]
        return integer_weight(scheme, octets, files.read(scales, device).expand(counts), shifts, order)

    return Stored(entry.keys, scheme, (width, depth), read, order=order, static=static)


def _claim_bytes(entry: Entry, scheme: Scheme) -> Stored:
    scales = need_scales(entry)
    zeros = entry.need(entry.name + "_zero_point") if scheme.has_zero_points else None
    outer = entry.need(entry.name + "_global_scale") if scheme.format == "nvfp4" else None

    def parts(fetch: Fetch) -> dict[str, torch.Tensor]:
        own = {"values": fetch(entry.key), "scales": fetch(scales)}
        own |= {"zero_point": torch.atleast_2d(fetch(zeros))} if zeros else {}  # type: ignore[no-untyped-call]
        return own | ({"global_scale": one_number(outer, fetch(outer)).float().reciprocal()} if outer else {})

    return claim_scaled(entry, scheme, scales, parts)


def _claim_floats(entry: Entry, scheme: Scheme, scales: str) -> Stored:
    files = entry.files
    if scheme.format not in ("int8", FP8) or scheme.has_zero_points:
        refuse(f"'{entry.key}' is stored unrounded, but only symmetric 8-bit weights may be")
    dtype, values = TYPES[scheme.format], files[entry.key]
    divisor_type = files[scales].dtype if files[scales].itemsize > 1 else values.dtype

    def parts(fetch: Fetch) -> dict[str, torch.Tensor]:
        own = fetch(scales)
        return {"values": own.new_empty((), dtype=dtype).expand(values.shape), "scales": own}

    blank = claim_scaled(entry, scheme, scales, parts)

    def read(device: torch.device) -> gs.Quantized:
        floats, own = files.read(entry.key, device), blank.read(device).scales
        each = gs.Quantized(torch.ones_like(floats, dtype=torch.int8), own, block=scheme.block).dequantize()
        # In the stored types, so that it rounds to the values that compressed-tensors would have stored.
        steps = floats / each.to(divisor_type)
        steps = steps.round().clamp(-128, 127) if scheme.format == "int8" else steps.clamp(-448, 448)
        return gs.Quantized(steps.to(dtype), own, block=scheme.block)

    return blank._replace(read=read, is_unrounded=True)


class CompressedTensors(Reader):
    ending = ".weight_packed", ".weight"

    def __init__(self, fields: Mapping[str, Any]) -> None:
        format = one_of(fields, "format", *FORMATS, "mixed-precision")
        self.is_frozen = one_of(fields, "quantization_status", "compressed", "frozen") == "frozen"
        one_of(fields, "kv_cache_scheme", None)
        one_of(fields, "transform_config", None, {})
        one_of(fields, "moe_sparsity_config", None, {})
        one_of(fields.get("sparsity_config") or {}, "format", "dense", within="sparsity_config.")
        if not (groups := table_of(fields, "config_groups")):
            refuse(f"the checkpoint's config_groups is {fields.get('config_groups')!r}")
        self._by_target: dict[str, Group] = {}
        for group in groups.values():  # Of two groups with the same target, the later has it.
            self._by_target |= dict.fromkeys(names_of(group, "targets") or ["Linear"], read_group(group, format))
        self._targets = Targets("targets", self._by_target)
        self._ignored = Targets("ignore", names_of(fields, "ignore"))

    def asks_for(self, layer: Layer) -> bool:
        return self._targets.first(layer) is not None and self._ignored.first(layer) is None

    def _group_of(self, layer: Layer) -> Group:
        """A layer that the config does not ask for keeps its inputs as they are, but its weight needs its scales."""
        if target := self._targets.first(layer):
            group = self._by_target[target]
            return group.without_inputs() if self._ignored.first(layer) else group
        group, *others = {x.without_inputs() for x in self._by_target.values()}
        if others:
            refuse(f"'{layer.names[0]}' is quantized, but is the target of none of the checkpoint's config_groups")
        return group

    def claim(self, entry: Entry) -> Stored | None:
        dtype = entry.files[entry.key].dtype
        if dtype.is_floating_point and dtype.itemsize > 1:
            scales = take_scales(entry)
            return _claim_floats(entry, self._group_of(entry.layer).scheme, scales) if scales else None
        if dtype == torch.int32 and entry.key != entry.name:
            return _claim_words(entry, self._group_of(entry.layer))
        return _claim_bytes(entry, self._group_of(entry.layer).scheme)
