"""The options of a product, which travel together from a front end to the engine."""

from typing import Any, Literal, NamedTuple, TypeAlias

from gemmsmith._frameworks import Tensor

Precision: TypeAlias = Literal["default", "tf32", "fast"]


class Options(NamedTuple):
    """A new field goes last, here, in `native/call.cpp` and in the schema of `_torch/operators.py`."""

    precision: str = "default"
    max_sms: int | None = None
    config: str | None = None
    offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    gather: Tensor | None = None
    guards_offsets: bool = True
    """Whether offsets are checked, and outputs that the call allocates get zeros past the last one. An expert layer,
    which has sorted its own rows, needs neither."""
    batch_invariant: bool = False

    def indices(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.offsets, self.k_offsets, self.gather


DEFAULTS = Options()


def options_of(
    call: str,
    precision: str,
    max_sms: int | None,
    config: str | None,
    offsets: Tensor | None,
    k_offsets: Tensor | None,
    gather: Tensor | None,
    batch_invariant: bool,
) -> Options:
    """A front end's keywords. Most calls give none, and are spared making a named tuple, which is slow."""
    is_dense = offsets is None and k_offsets is None and gather is None
    if is_dense and max_sms is None and config is None and batch_invariant is False:
        return DEFAULTS if precision == "default" else Options(precision)
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"{call}: 'batch_invariant' is {batch_invariant!r}, but must be True or False.")
    return Options(precision, max_sms, config, offsets, k_offsets, gather, True, batch_invariant)


def per_output(name: str, argument: str, value: Any, count: int) -> tuple[Any, ...]:
    """`out` or `out_dtype` with one entry for each output."""
    if not isinstance(value, (tuple, list)):
        if argument == "out_dtype" or value is None or count == 1:
            return (value,) * count
        got = "is a single value"
    elif len(value) == count:
        return tuple(value)
    else:
        got = f"has length {len(value)}"
    raise ValueError(
        f"{name}: '{argument}' {got}, but the number of outputs is {count}. "
        "Pass a tuple with one entry, which may be None, for each."
    )
