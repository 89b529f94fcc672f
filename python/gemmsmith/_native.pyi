"""The C++ engine, as python/native binds it. A `gpu` is the index of a CUDA device, or None for the CPU."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, final

from gemmsmith._options import Options
from gemmsmith._quantized import Block, Quantized
from gemmsmith._quantized_outputs import Packing
from gemmsmith._sparse import Sparse24

def version() -> str: ...
def default_gpu() -> int | None: ...
def cache_folder() -> Path | None: ...
def read_cached_code(file: Path) -> bytes: ...
def cache_code(file: Path, code: bytes) -> None: ...
def _emulate(architecture: str, /) -> None:
    """For tests: does as GEMMSMITH_EMULATE would have, or stops that for "". No other thread may be in the library."""

def get_num_threads() -> int: ...
def set_num_threads(count: int, /) -> None: ...
def add_library_path(folder: bytes, /) -> None: ...
def diagnose() -> list[tuple[str, bool, str, str]]:
    """Subject, whether it was found, detail and remedy."""

def dtype_name(name: str, /) -> str:
    """The full name of a type, such as "bfloat16" for "bf16"."""

@final
class Buffer:
    """A tensor in the engine's terms. Strides count elements."""

    @staticmethod
    def borrow(
        owner: object, address: int, dtype: str, shape: Sequence[int], strides: Sequence[int], gpu: int | None
    ) -> Buffer: ...
    @staticmethod
    def from_dlpack(capsule: object) -> Buffer: ...
    @staticmethod
    def empty(shape: Sequence[int], dtype: str, gpu: int | None) -> Buffer: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def gpu(self) -> int | None: ...
    @property
    def is_read_only(self) -> bool: ...
    def copy(self, gpu: int | None) -> Buffer:
        """A copy of a contiguous buffer."""
    def to_bytes(self) -> bytes:
        """The elements of a contiguous buffer."""
    def transposed(self) -> Buffer: ...
    def viewed(self, dtype: str, /) -> Buffer:
        """The same memory as another type, which the caller keeps to the same size."""
    def window(self, offset: int, shape: Sequence[int], strides: Sequence[int], /) -> Buffer:
        """Another view of the same memory, which the caller keeps within bounds."""
    def share(self) -> Any:
        """A DLPack producer over the same memory."""

@final
class Tuning:
    def __init__(
        self,
        exhaustive: bool,
        max_kernels: int | None,
        seconds: float | None,
        allow: Sequence[str],
        deny: Sequence[str],
        retune: bool,
        progress: bool,
    ) -> None: ...
    def close(self) -> list[tuple[Any, ...]]:
        """Ends it, and returns the fields of each result."""

class Node: ...

def boolean(value: bool, /) -> Node: ...
def integer(value: int, /) -> Node: ...
def real(value: float, /) -> Node: ...
def acc() -> Node: ...
def input(name: str, /) -> Node: ...
def row() -> Node: ...
def column() -> Node: ...
def call(function: str, arguments: Sequence[Node], /) -> Node: ...
def cast(value: Node, dtype: str, stochastic: bool, seed: Node | None, /) -> Node: ...
def quantize_value(
    value: Node, format: str, block: Block | None, power_of_two: bool, symmetric: bool, /
) -> list[Node]: ...
def quantize_value_with(value: Node, format: str, scale: Node, block: Block | None, /) -> Node: ...
def sum(value: Node, axes: Sequence[int], keepdims: bool, initial: Node | None, per_group: bool, /) -> Node: ...
def amax(value: Node, axes: Sequence[int], keepdims: bool, initial: Node | None, per_group: bool, /) -> Node: ...
def absmax(value: Node, axes: Sequence[int], keepdims: bool, initial: Node | None, per_group: bool, /) -> Node: ...
def halves(value: Node, /) -> tuple[Node, Node]: ...
def pairs(value: Node, n: int, /) -> list[Node]: ...
def join_halves(a: Node, b: Node, /) -> Node: ...
def join_pairs(a: Node, b: Node, /) -> Node: ...

@final
class FunctionInfo:
    @property
    def name(self) -> str: ...
    @property
    def summary(self) -> str: ...
    @property
    def positional(self) -> int: ...
    @property
    def is_activation(self) -> bool: ...
    @property
    def parameters(self) -> list[tuple[str, float | None]]:
        """Names and defaults."""

def functions() -> list[FunctionInfo]: ...

@final
class Epilogue:
    @staticmethod
    def build(inputs: Sequence[Node], outputs: Sequence[Node], name: str, /) -> Epilogue: ...
    @staticmethod
    def parse(text: bytes, name: str, /) -> Epilogue: ...
    @staticmethod
    def for_matmul(has_bias: bool, activation: str | None, gate_in_pairs: bool, accumulate: bool, /) -> Epilogue: ...
    @property
    def name(self) -> str: ...
    @property
    def text(self) -> str: ...
    @property
    def inputs(self) -> list[str]: ...
    @property
    def output_count(self) -> int: ...
    @property
    def packings(self) -> tuple[Packing, ...]: ...

def vjp(
    function: Callable[[list[Node]], list[Node]], primals: Sequence[Node], /
) -> tuple[list[Node], Callable[[Sequence[Node]], list[Node]]]:
    """The outputs and the pullback."""

_Reduction: TypeAlias = tuple[
    Literal["sum", "amax", "absmax"], tuple[int, ...] | None, bool, int | None, float | None, int, bool
]

@final
class Gradient:
    """How to differentiate a fused call.

    `backward` and `unreduced` run on a product with K = 0 and the result's shape, batch axes included. Each takes only
    the inputs that it uses out of one list, `(*inputs, saved if any, *cotangents)`, which has a cotangent for each
    output that has one, in order. The cotangent of a reduced output is that of the value that is reduced, in that
    value's full shape: the caller expands it, and for amax and absmax applies the mask and the sign.
    """

    @property
    def forward(self) -> Epilogue:
        """The epilogue to run: the call's own, with the pre-activation appended if `saved` is its `output_count`."""
    @property
    def saved(self) -> int | None:
        """The output of `forward` that the passes read, or None if they do not need the product.

        It depends on `wanted`, but not on `has_cotangent`. To ask again for fewer gradients, mark only this output as
        reusable (or none, if it was appended): the new `saved` is then the same, or None.
        """
    @property
    def saved_type(self) -> str: ...
    @property
    def product_gradient_type(self) -> str:
        """`gradient_type`, or float32 if the product's gradient has to be scaled into float16's range."""
    @property
    def backward(self) -> Epilogue | None:
        """Gives the wanted gradients that are neither zero nor `unchanged`. None if there are none."""
    @property
    def backward_arguments(self) -> list[int]:
        """For each input of `backward`, its position in `(*inputs, saved if any, *cotangents)`."""
    @property
    def gradients(self) -> list[int | None]:
        """For each of `(product, *inputs)`, its output of `backward`; or None if zero, not wanted or `unchanged`.

        The product's has the result's shape. That of an input is summed, with keepdims, over the axes where it has
        size 1 or no axis. It leaves out the input's use as an `initial`.
        """
    @property
    def unchanged(self) -> list[int | None]:
        """For each of `(product, *inputs)`, the output of the call whose cotangent is its gradient as it stands."""
    @property
    def reduced(self) -> list[_Reduction | None]:
        """Per output: kind, axes as written, keepdims, the input or else the constant that is its `initial`, the
        columns of the value that is reduced, and per_group."""
    @property
    def unreduced(self) -> Epilogue | None:
        """Gives the operand of every amax and absmax output, in order, before any absolute value is taken."""
    @property
    def unreduced_arguments(self) -> list[int]:
        """For each input of `unreduced`, its position in `(*inputs, saved if any)`."""

def differentiate(
    epilogue: Epilogue,
    n: int,
    rank: int,
    input_shapes: Sequence[Sequence[int]],
    wanted: Sequence[bool],
    has_cotangent: Sequence[bool],
    reusable: Sequence[bool],
    per_group: Sequence[bool] = (),
    output_types: Sequence[str] = (),
    gradient_type: str = "float32",
) -> Gradient:
    """`n` is the product's columns, and `rank` the result's, at least 2. A number's shape is ().

    `wanted` is for `(product, *inputs)`. The next two are per output: a reusable one is stored at least as precisely as
    `a`. Only widths, and whether a size is 1, affect the result. Raises ValueError if a pass would exceed the limits.
    `per_group` is per input, or empty. The shape of such an input leaves out its first axis.
    """

@final
class Explanation:
    """How a product is carried out. Print it for a summary."""

    @final
    class Step:
        """One kernel launch, or one pass on the CPU."""

        @property
        def purpose(self) -> str: ...
        @property
        def config(self) -> str: ...
        @property
        def kernel(self) -> str: ...
        @property
        def source(self) -> str: ...
        @property
        def compiler_log(self) -> str: ...

    @property
    def arch(self) -> str: ...
    @property
    def steps(self) -> list[Explanation.Step]: ...
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def menu(self) -> list[str]: ...

_DTypes: TypeAlias = str | tuple[str | None, ...] | None

def run(
    epilogue: Epilogue,
    a: Any,
    b: Any,
    inputs: tuple[Any, ...],
    out: Any,
    out_dtype: _DTypes,
    options: Options | None,
) -> tuple[Any, ...] | None:
    """The outputs; or None, with nothing computed, if PyTorch wants a gradient for some argument, or an input
    is a `Quantized`."""

def explain(
    epilogue: Epilogue,
    a: Any,
    b: Any,
    inputs: tuple[Any, ...],
    out: Any,
    out_dtype: _DTypes,
    options: Options | None,
    arch: str,
) -> Explanation: ...
def infer_outputs(
    epilogue: Epilogue, a: Any, b: Any, inputs: tuple[Any, ...], options: Options | None = None
) -> list[tuple[tuple[int, ...], str]]:
    """The shape and default type of each output."""

def measure(
    epilogue: Epilogue,
    sets: Sequence[tuple[Buffer, Buffer, tuple[Any, ...], tuple[Buffer, ...]]],
    options: Options | None,
) -> float:
    """Seconds per call, taking the sets of a, b, inputs and outputs in turn."""

def quantize(
    x: Any, format: str, block: Block | None, scale: Any, power_of_two: bool, out: tuple[Any, ...]
) -> tuple[Any, ...]:
    """`out` has a tensor or None for the values and, unless a `scale` is given, for the scales and any zero points."""

def dequantize(x: Quantized, dtype: str) -> Any: ...
def packed_layout(b: Any) -> list[tuple[str, tuple[int, ...], tuple[int, ...], int]]:
    """The type, shape, strides and bytes of each tensor of a packed weight."""

def pack(b: Any, out: Any) -> None: ...
def sparse24(b: Any, out: Sparse24, prune: bool) -> None: ...
def sparse24_from_cutlass(packed: Any, meta: Any, out: Sparse24) -> None:
    """`meta` is viewed as int32."""

def sparse24_lines(sparse: Sparse24) -> Any:
    """The dense values, with K last whichever way the operand lies."""

@final
class Activation:
    """The traced activation of an expert layer."""

    @staticmethod
    def named(name: str, /) -> Activation: ...
    @staticmethod
    def plain(function: Callable[[Node], Node], /) -> Activation: ...
    @staticmethod
    def gated(function: Callable[[Node, Node], Node], /) -> Activation: ...
    @property
    def is_gated(self) -> bool: ...

# These give their outputs; or None, with nothing computed, if PyTorch wants a gradient for some argument.
def route(logits: Any, top_k: int, softmax: str, renormalize: bool) -> tuple[Any, ...] | None: ...
def sort_by_expert(ids: Any, num_experts: int) -> tuple[Any, ...]: ...
def combine(
    y_rows: Any, rows: Any, weights: Any, out: Any, out_dtype: str | None, max_sms: int | None
) -> tuple[Any, ...] | None: ...
def moe(
    x: Any,
    ids: Any,
    weights: Any,
    w_in: Any,
    w_out: Any,
    bias_in: Any,
    bias_out: Any,
    in_pairs: bool,
    precision: str,
    max_sms: int | None,
    out_dtype: str | None,
    format: str | None,
    batch_invariant: bool,
    activation: Activation,
    out: Any,
    check_only: bool,
) -> tuple[Any, ...] | None:
    """A weight is one tensor, or the two of a concat. With `check_only`, it only refuses wrong types and shapes."""

class ExportedLaunch:
    kernel: str
    purpose: str
    config: str
    source: str
    geometry: str
    shape: list[int]
    tensors: list[list[int]]
    maps: list[list[int]]

class Exported:
    capability: int
    level: int
    workspace_bytes: int
    launches: list[ExportedLaunch]

def warm(line: str, arch: str, sms: int | None) -> list[int]: ...
def export_launches(line: str, arch: str, sms: int | None) -> Exported: ...
def device_header(name: str) -> str: ...
