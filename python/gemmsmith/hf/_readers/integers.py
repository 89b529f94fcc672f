"""Integers of 4 or 8 bits in 32-bit words, lowest bits first, each stored as its value plus half the range."""

import torch

import gemmsmith as gs
from gemmsmith.hf._readers.fields import refuse
from gemmsmith.hf._readers.reader import Entry
from gemmsmith.hf._readers.scaled import scales_for
from gemmsmith.hf._schemes import Scheme


def bytes_of(words: torch.Tensor) -> torch.Tensor:
    """Each word of the last axis as its bytes."""
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def codes_of(octets: torch.Tensor, bits: int) -> torch.Tensor:
    """With a byte for each integer of the last axis."""
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(-2)


def paired(codes: torch.Tensor) -> torch.Tensor:
    """Undoes `codes_of` for 4 bits."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def signed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return (codes - (1 << bits - 1)).view(torch.int8)


def claim_order(entry: Entry, scheme: Scheme, depth: int, key: str) -> torch.Tensor | None:
    """`key` has the group of each input. Gives the inputs sorted by group, unless they already are."""
    groups = entry.files.read(entry.checked(key, (depth,), torch.int32, torch.int64))
    length = scheme.group_length(depth)
    in_order, order = groups.sort(stable=True)
    if not torch.equal(in_order, torch.arange(depth, dtype=groups.dtype) // length):
        refuse(f"'{key}' does not put the {depth} inputs in groups of {length}")
    return None if torch.equal(in_order, groups) else order.int()


def integer_weight(
    scheme: Scheme,
    octets: torch.Tensor,
    scales: torch.Tensor,
    zero_point: torch.Tensor | None,
    order: torch.Tensor | None = None,
) -> gs.Quantized:
    """`octets` has the bytes of each output's integers, and the other two have a row for each output too."""
    if order is not None:
        octets = codes_of(octets, scheme.bits).index_select(-1, order.to(octets.device))
        octets = paired(octets) if scheme.bits == 4 else octets
    values, scales = octets if scheme.bits == 4 else signed(octets, 8), scales_for(scheme, scales, 2)
    return gs.Quantized(values, scales, block=scheme.block, zero_point=zero_point, format=scheme.format)
