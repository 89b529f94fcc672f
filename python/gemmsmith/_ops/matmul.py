"""`gs.matmul`: a product with the epilogue of a linear layer."""

from typing import Any, Literal

from gemmsmith import _dispatch, _native
from gemmsmith._dispatch import Precision, option_fields, per_output, type_field
from gemmsmith._dtypes import GROUPED_FORMATS, DType
from gemmsmith._epilogue.activations import Activation, activation_field
from gemmsmith._frameworks import Tensor
from gemmsmith._operands.protocol import tensors_of, untracked
from gemmsmith._operands.quantized import Block, Quantized, note_origin
from gemmsmith._ops.quantize import quantizing_fields
from gemmsmith._ops.quantized_outputs import check_quantized_type

_NO_TENSOR = Quantized, tuple, list


def layout_field(call: str, gate_layout: Any) -> str:
    if not isinstance(gate_layout, str) or gate_layout not in ("halves", "pairs"):
        raise ValueError(f"{call}: 'gate_layout' is {gate_layout!r}, but must be 'halves' or 'pairs'.")
    return f"gate_layout={gate_layout}"


def matmul_text(
    activation: str, gate_layout: Any, accumulate: Any, zeroes: bool, form: Any, out_dtype: Any, *options: Any
) -> str:
    """`form` is that of a quantized result. `zeroes` is whether rows past the last offset become zeros."""
    if accumulate not in (False, True):
        raise TypeError(f"matmul: 'accumulate' is {accumulate!r}, but must be True or False.")
    if form is not None:
        check_quantized_type("matmul", per_output("matmul", "out_dtype", out_dtype, 1)[0], form[0])
    result = type_field("matmul", out_dtype) if form is None else quantizing_fields(*form)
    fields = f"{layout_field('matmul', gate_layout)} accumulate={bool(accumulate):d} zero_unused_rows={zeroes:d}"
    return f"matmul {option_fields('matmul', *options)} {fields} {result} {activation}"


def _targets(out: Any, accumulate: bool) -> tuple[Any, tuple[Tensor, ...] | None]:
    """The form of a quantized `out`, and the tensors to write."""
    if isinstance(out, Quantized):
        return _form_of(out, accumulate), tuple(tensors_of(out))
    targets = per_output("matmul", "out", out, 1)
    return None, None if targets[0] is None else targets


def explained(
    recipe: _native.Recipe, arguments: tuple[Any, ...], out: _dispatch.Outputs, arch: Any
) -> _native.Explanation:
    if not isinstance(arch, str | None):
        raise TypeError(f"explain: 'arch' is {arch!r}, but must be None or a name such as 'sm_90' or 'cpu'.")
    return _native.describe(recipe, *untracked(arguments), out).explain(arch or "")


def _form_of(out: Quantized, accumulate: bool) -> tuple[str, Block, bool]:
    if accumulate:
        raise TypeError("matmul: 'out' is a Quantized, but 'accumulate' needs a plain tensor. Use gs.fuse.")
    if out.block is None:
        raise TypeError(
            "matmul: 'out' is a Quantized with no block, whose scales could be meant as given or as found. Give it a "
            "block, such as (1, -1), to have them found, or return gs.quantize(...) from a function under gs.fuse."
        )
    if out.format in GROUPED_FORMATS and out.block[0] != 1:
        raise ValueError(
            f"matmul: 'out' is a transposed {out.format}, but a result's groups lie along its rows. "
            "Pass out.mT, and swap the operands."
        )
    return out.format, out.block, out.zero_point is None


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | float | None = None,
    activation: Activation | None = None,
    gate_layout: Literal["halves", "pairs"] = "halves",
    accumulate: bool = False,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
    gather: Tensor | None = None,
    precision: Precision = "default",
    batch_invariant: bool = False,
    max_sms: int | None = None,
    config: str | None = None,
) -> Tensor:
    """Computes `activation(a @ b + bias)` in one pass, summing in float32, or for int8 operands exactly.

    Shapes and broadcasting are `numpy.matmul`'s. The result is the same kind of tensor as `a`, on the same device,
    and ordered on that framework's current stream. With PyTorch, the call is differentiable, follows autocast and
    can be compiled.

    Args:
        a: (..., M, K), with any strides. Like `b`, it may be fp8 or int8, plain or as a `gs.Quantized`.
        b: (..., K, N), with any strides. Pass a linear layer's weight as `w.T`. Either operand may be 2:4 sparse: see
            `gs.sparse24`.
        bias: A number, or a tensor that broadcasts against the product. With `offsets`, a matrix is (E, N).
        activation: A name such as "gelu", or a function of (x) or of (gate, up). A gated one halves the width.
            Numbers that a function reads from its surroundings are compiled in, anew whenever they change.
        gate_layout: Whether gate and up are the left and right halves, or the even and odd columns.
        accumulate: Adds the result into `out`.
        out: Where to write the result. It is also returned. A `gs.Quantized` with a block gets its scales found.
        out_dtype: The result's type, by default `a`'s. For an 8-bit `a` it is bfloat16, but for plain int8 it is
            int32, or float32 once the value has met a float.
        offsets: Ragged rows: E + 1 integers from 0, on the operands' device. Rows from `offsets[e]` up to
            `offsets[e + 1]` meet `b[e]`, of (E, K, N). Later rows are zero in a new result, and untouched in `out`.
        k_offsets: Ragged K, likewise: `a` is (M, K), `b` is (K, N), and the result is (E, M, N).
        gather: Indices into `a`'s rows, or with `k_offsets` into its columns. One out of range stands for zeros.
        precision: "tf32" lets a GPU round float32 operands to tf32. "fast" also allows its coarser tanh, and fp8 sums
            that are not promoted to float32.
        batch_invariant: A row's bits depend on nothing but that row: not on M, its position or its neighbours. It is
            refused with `k_offsets`.
        max_sms: A speed hint: use at most this many of the GPU's SMs. The CPU ignores it.
        config: A speed hint: force a config, by the name that `explain` prints.
    """
    form, targets = (
        _targets(out, accumulate) if isinstance(out, _NO_TENSOR) else (None, None if out is None else (out,))
    )
    field = "" if activation is None else activation_field("matmul", activation)
    zeroes = offsets is not None and targets is None
    constants = field, gate_layout, accumulate, zeroes, form, out_dtype, precision, batch_invariant, max_sms, config
    results = _dispatch.call(matmul_text, constants, (a, b, bias, offsets, k_offsets, gather), targets)
    return results[0] if form is None else note_origin(out)  # type: ignore[arg-type]


def explain(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | float | None = None,
    activation: Activation | None = None,
    gate_layout: Literal["halves", "pairs"] = "halves",
    accumulate: bool = False,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
    gather: Tensor | None = None,
    precision: Precision = "default",
    batch_invariant: bool = False,
    max_sms: int | None = None,
    config: str | None = None,
    arch: str | None = None,
) -> _native.Explanation:
    """Describes the steps, configs and kernel source of the same call of `matmul`, without running it.

    `arch`, such as "sm_90" or "cpu", plans for that architecture in place of the operands' device, and needs no GPU.
    Kernels are compiled, and cached, if NVRTC is there.
    """
    form, targets = _targets(out, accumulate)
    field = "" if activation is None else activation_field("matmul", activation)
    zeroes = offsets is not None and targets is None
    constants = field, gate_layout, accumulate, zeroes, form, out_dtype, precision, batch_invariant, max_sms, config
    recipe = _native.recipe_of(matmul_text, constants)
    return explained(recipe, (a, b, bias, offsets, k_offsets, gather), targets, arch)
