"""What offsets and indices mean, for the reference: each group is an ordinary product of its own slices."""

import itertools
from dataclasses import dataclass

import numpy as np

from support import ranges


@dataclass(frozen=True)
class PerGroup:
    """An input whose first axis is the group."""

    values: np.ndarray


@dataclass(frozen=True)
class Grouping:
    offsets: np.ndarray | None = None
    k_offsets: np.ndarray | None = None
    gather: np.ndarray | None = None

    @property
    def spans(self):
        bounds = self.k_offsets if self.offsets is None else self.offsets
        return list(itertools.starmap(slice, itertools.pairwise(bounds.tolist())))

    def product(self, a, b, multiply):
        if self.gather is not None:
            a = a.rearranged(lambda array: _gathered(array, self.gather, -2 if self.k_offsets is None else -1))
        if self.k_offsets is not None:
            groups = [multiply(a.of_group(e)[:, span], b.of_group(e)[span]) for e, span in enumerate(self.spans)]
            return ranges.joined(np.stack, groups)
        if self.offsets is not None:
            groups = [multiply(a.of_group(e)[span], b[e]) for e, span in enumerate(self.spans)]
            unused = ranges.exactly(np.full((a.values.shape[-2] - self.offsets[-1], b.values.shape[-1]), np.nan))
            return ranges.joined(np.concatenate, [*groups, unused])
        return multiply(a, b)

    def spread(self, argument, rows):
        """An input as one that broadcasts against the whole result."""
        if not isinstance(argument, PerGroup):
            return argument
        matrices = np.stack([np.atleast_2d(values) for values in argument.values])
        if self.offsets is None:
            return matrices
        group_of_row = np.searchsorted(self.offsets[1:-1], np.arange(rows), side="right")
        return matrices[group_of_row, 0]

    def matrices(self, value):
        """Each group's part of a range that has the shape of the whole result."""
        parts = range(len(self.spans)) if self.offsets is None else self.spans
        return [value.at(part) for part in parts]

    def live_rows(self, value):
        return value if self.offsets is None else value.at(slice(self.offsets[-1]))

    def unused_rows(self, shape):
        """A mask of the rows past the last offset, for a result whose first axis is the row."""
        unused = np.zeros(shape, bool)
        if self.offsets is not None:
            unused[self.offsets[-1] :] = True
        return unused


def _gathered(a, indices, axis):
    count = a.shape[axis]
    zeros = np.zeros([1 if other == axis % a.ndim else size for other, size in enumerate(a.shape)], a.dtype)
    return np.concatenate([a, zeros], axis).take(np.where((indices >= 0) & (indices < count), indices, count), axis)
