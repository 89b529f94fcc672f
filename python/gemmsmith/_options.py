"""The options of a product, which travel together from a front end to the engine."""

from typing import NamedTuple

from gemmsmith._frameworks import Tensor


class Options(NamedTuple):
    """A new field goes last, here, in `native/call.cpp` and in the schema of `_torch/operators.py`."""

    precision: str = "default"
    max_sms: int | None = None
    config: str | None = None
    offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    gather: Tensor | None = None
    zero_unused_rows: bool = True
    """Whether outputs that the call allocates get zeros past the last offset. A temporary may do without them."""

    def indices(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.offsets, self.k_offsets, self.gather


DEFAULTS = Options()


def options_of(
    precision: str,
    max_sms: int | None,
    config: str | None,
    offsets: Tensor | None,
    k_offsets: Tensor | None,
    gather: Tensor | None,
) -> Options:
    """A front end's keywords. Most calls give none, and are spared making a named tuple, which is slow."""
    if offsets is None and k_offsets is None and gather is None and max_sms is None and config is None:
        return DEFAULTS if precision == "default" else Options(precision)
    return Options(precision, max_sms, config, offsets, k_offsets, gather)
