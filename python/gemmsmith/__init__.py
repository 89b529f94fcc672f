"""Fused matrix multiplication, `outputs = epilogue(a @ b, inputs)`, on an NVIDIA GPU or the CPU.

`matmul` covers a bias and an activation, `fuse` takes any epilogue, and `explain` shows what a call would run.
Tensors may come from PyTorch, NumPy, CuPy or any DLPack producer.
"""

import atexit as _atexit
import os as _os
import sys as _sys

from gemmsmith import _libraries, _native
from gemmsmith._epilogue import functions as _functions
from gemmsmith._epilogue.functions import (
    absmax,
    amax,
    argmax,
    cast,
    clamp,
    column,
    halves,
    heads,
    join_halves,
    join_heads,
    join_pairs,
    logsumexp,
    pairs,
    parts,
    row,
    sum,
    vjp,
)
from gemmsmith._epilogue.value import Value
from gemmsmith._native import Explanation
from gemmsmith._operands.concat import Concat, concat
from gemmsmith._operands.packed import Packed, pack
from gemmsmith._operands.per_group import PerGroup, per_group
from gemmsmith._operands.quantized import Quantized
from gemmsmith._operands.sparse import Sparse24
from gemmsmith._ops.experts import Routing, SortedSlots, combine, moe, route, sort_by_expert
from gemmsmith._ops.fuse import Fused, fuse
from gemmsmith._ops.matmul import explain, matmul
from gemmsmith._ops.quantize import quantize
from gemmsmith._ops.sparsify import sparse24
from gemmsmith._threads import get_num_threads, set_num_threads
from gemmsmith._tuning import TuningResult, tuning

__version__ = _native.version()
__all__ = [
    "Concat",
    "Explanation",
    "Fused",
    "Packed",
    "PerGroup",
    "Quantized",
    "Routing",
    "SortedSlots",
    "Sparse24",
    "TuningResult",
    "Value",
    "absmax",
    "amax",
    "argmax",
    "cast",
    "clamp",
    "column",
    "combine",
    "concat",
    "explain",
    "fuse",
    "get_num_threads",
    "halves",
    "heads",
    "join_halves",
    "join_heads",
    "join_pairs",
    "logsumexp",
    "matmul",
    "moe",
    "pack",
    "pairs",
    "parts",
    "per_group",
    "quantize",
    "route",
    "row",
    "set_num_threads",
    "sort_by_expert",
    "sparse24",
    "sum",
    "tuning",
    "vjp",
]

# The engine's table defines these, and any function added to it. The declarations only tell type checkers.
abs: _functions.Unary
erf: _functions.Unary
exp: _functions.Unary
log: _functions.Unary
rsqrt: _functions.Unary
sigmoid: _functions.Unary
sqrt: _functions.Unary
tanh: _functions.Unary
maximum: _functions.Binary
minimum: _functions.Binary
where: _functions.Select
gelu: _functions.Unary
gelu_tanh: _functions.Unary
relu: _functions.Unary
relu_sq: _functions.Unary
silu: _functions.Unary
geglu: _functions.Binary
glu: _functions.Binary
reglu: _functions.Binary
swiglu: _functions.Binary
swiglu_oai: _functions.LimitedGate

for _name, _function in _functions.TABLE.items():
    if _name not in __all__:
        globals()[_name] = _function
        __all__.append(_name)

# Pickles name a class or function by its module. That is now this one, and was one of these in release 0.2.
for _name in __all__:
    globals()[_name].__module__ = __name__
for _name in "concat", "experts", "functions", "fuse", "matmul", "packed", "per_group", "quantize", "sparsify", "value":
    _sys.modules[f"{__name__}._{_name}"] = _sys.modules[__name__]

_atexit.register(_native.stop_compiling_ahead)
for _folder in _libraries.library_folders():
    _native.add_library_path(_os.fsencode(_folder))
