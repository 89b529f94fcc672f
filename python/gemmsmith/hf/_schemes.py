"""How a layer is quantized, in terms that hold for every kind of checkpoint."""

from typing import NamedTuple

from gemmsmith._dtypes import FORMATS
from gemmsmith._operands.quantized import Block

FP8 = "float8_e4m3fn"


class Inputs(NamedTuple):
    """How a layer quantizes its input, to the format of its weight."""

    block: Block | None
    is_static: bool = False
    is_symmetric: bool = True
    power_of_two: bool = False


class Scheme(NamedTuple):
    format: str
    block: Block | None
    """Of a weight as (N, K). With None its scales broadcast."""
    inputs: Inputs | None = None
    has_zero_points: bool = False

    @property
    def bits(self) -> int:
        return 8 // FORMATS[self.format].packing

    @property
    def has_byte_scales(self) -> bool:
        """Whether the format itself fixes its groups, and the type of their scales."""
        return FORMATS[self.format].group > 0

    def group_length(self, depth: int) -> int:
        """How many of a row's `depth` weights share a scale."""
        return self.block[1] if self.block and self.block[1] > 0 else depth

    def groups_in(self, depth: int) -> int:
        """How many scales a row of `depth` weights has."""
        return -(-depth // self.group_length(depth)) if depth else 1

    def bytes_for(self, elements: int) -> int:
        """About how much memory that many weights take, with their scales."""
        rows, columns = self.block or (-1, -1)
        scale = 1 if self.has_byte_scales else 4
        return elements * self.bits // 8 + (elements // (rows * columns) * scale if min(rows, columns) > 0 else 0)

    def in_use(self) -> "Scheme":
        """Without its inputs, unless a product can take both operands in 8 bits."""
        inputs = self.inputs
        depths = [block[1] for block in (self.block, inputs and inputs.block) if block and block[1] != -1]
        fits = inputs is not None and all(depth % 128 == 0 for depth in depths) and (inputs.is_symmetric or not depths)
        return self if fits and not self.has_zero_points else self._replace(inputs=None)


NVFP4, MXFP4, MXFP8 = Scheme("nvfp4", (1, 16)), Scheme("mxfp4", (1, 32)), Scheme("mxfp8", (1, 32))


class Layer(NamedTuple):
    """What a config may call a layer by."""

    names: tuple[str, ...]
    """In the checkpoint, and in the model."""
    classes: frozenset[str]
