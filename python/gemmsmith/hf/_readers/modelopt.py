"""NVIDIA's ModelOpt, from config.json or hf_quant_config.json."""

import fnmatch
from collections.abc import Mapping
from typing import Any

import torch

from gemmsmith.hf._readers.fields import checked_block, names_of, one_of, refuse, required, table_of
from gemmsmith.hf._readers.reader import Entry, Reader
from gemmsmith.hf._readers.scaled import Fetch, claim_scaled, one_number
from gemmsmith.hf._schemes import FP8, MXFP4, MXFP8, NVFP4, Inputs, Layer, Scheme
from gemmsmith.hf._stored import Stored

CONFIG_FILE = "hf_quant_config.json"
_ALGORITHMS = {
    "FP8": Scheme(FP8, None, Inputs(None, is_static=True)),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, None, Inputs((1, -1))),
    "FP8_PB_WO": Scheme(FP8, (128, 128)),
    "MXFP8": MXFP8,
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), NVFP4),
}


def _scheme_of(fields: Mapping[str, Any], within: str = "") -> Scheme:
    scheme, size = _ALGORITHMS[required(fields, "quant_algo", *_ALGORITHMS, within=within)], fields.get("group_size")
    if scheme.block is None or size is None:
        return scheme
    if scheme.format == FP8:
        return scheme._replace(block=checked_block(within + "group_size", [size, size]))
    one_of(fields, "group_size", scheme.block[1], within=within)
    return scheme


class ModelOpt(Reader):
    # The cache keeps the model's type, so it needs no scales.
    unread = (r"\.[kv]_scale$",)

    def __init__(self, fields: Mapping[str, Any]) -> None:
        own = fields.get("quantization")
        fields = own if isinstance(own, Mapping) else fields
        self._usual = None if fields.get("quant_algo") == "MIXED_PRECISION" else _scheme_of(fields)
        layers = table_of(fields, "quantized_layers")
        self._by_name = {name: _scheme_of(own, f"quantized_layers['{name}'].") for name, own in layers.items()}
        self._ignored = names_of(fields, "ignore") + names_of(fields, "exclude_modules")

    @staticmethod
    def wrote(fields: Mapping[str, Any]) -> bool:
        return "quant_algo" in fields or isinstance(fields.get("quantization"), Mapping)

    def asks_for(self, layer: Layer) -> bool:
        return not any(fnmatch.fnmatchcase(name, pattern) for name in layer.names for pattern in self._ignored)

    def _scheme_for(self, layer: Layer) -> Scheme:
        """The experts of a layer are listed under their parent's name."""
        owners = [name.rsplit(".", n)[0] for name in layer.names for n in range(name.count(".") + 1)]
        scheme = next((self._by_name[name] for name in owners if name in self._by_name), self._usual)
        if scheme is None:
            refuse(f"'{layer.names[0]}' is quantized, but is not among the checkpoint's quantized_layers")
        return scheme if self.asks_for(layer) else scheme._replace(inputs=None)

    def claim(self, entry: Entry) -> Stored:
        scheme, scales = self._scheme_for(entry.layer), entry.need(entry.beside("weight_scale"))
        outer = entry.need(entry.beside("weight_scale_2")) if scheme.format == "nvfp4" else None

        def parts(fetch: Fetch) -> dict[str, torch.Tensor]:
            own = {"values": fetch(entry.key), "scales": fetch(scales)}
            if scheme.format == FP8 and scheme.block and own["scales"].dim() in (0, 4):  # (rows, 1, columns, 1)
                own["scales"] = own["scales"].flatten(1) if own["scales"].dim() else own["scales"].reshape(1, 1)
            own = {name: x.mT if x.dim() == 3 else x for name, x in own.items()}  # Whole stacks are (E, K, N).
            return own | ({"global_scale": one_number(outer, fetch(outer)).float()} if outer else {})

        return claim_scaled(entry, scheme, scales, parts)._replace(is_out_by_in=True)
