"""The table of readers. Each reads one `quant_method`: its config, and the tensors that it stores for a weight."""

from collections.abc import Mapping
from typing import Any

from gemmsmith.hf._readers.awq import Awq
from gemmsmith.hf._readers.bitsandbytes import BitsAndBytes
from gemmsmith.hf._readers.compressed_tensors import CompressedTensors
from gemmsmith.hf._readers.fields import refuse
from gemmsmith.hf._readers.fp8 import Fp8
from gemmsmith.hf._readers.gptq import Gptq
from gemmsmith.hf._readers.modelopt import ModelOpt
from gemmsmith.hf._readers.mxfp4 import Mxfp4
from gemmsmith.hf._readers.reader import Reader

READERS: dict[str, type[Reader]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}


def reader_for(fields: Mapping[str, Any]) -> Reader:
    """`fields` is a checkpoint's quantization_config. Older ones name no method."""
    method = fields.get("quant_method") or next((name for name, kind in READERS.items() if kind.wrote(fields)), None)
    if not isinstance(method, str) or method not in READERS:
        refuse(f"the checkpoint's quant_method is {method!r}, but must be one of {', '.join(READERS)}")
    return READERS[method](fields)


def plain_name(key: str) -> str | None:
    """What the key would be if its weight were not quantized, where any method renames weights so."""
    endings = (kind.ending for kind in READERS.values() if kind.ending)
    return next((key.removesuffix(own) + plain for own, plain in endings if key.endswith(own)), None)
