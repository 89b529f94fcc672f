"""The CPU back end's number of threads."""

import operator

from gemmsmith import _native


def get_num_threads() -> int:
    """How many threads a product on the CPU uses: GEMMSMITH_NUM_THREADS, or else every CPU this process may use."""
    return _native.get_num_threads()


def set_num_threads(count: int) -> None:
    """Sets how many threads a product on the CPU uses. It is independent of PyTorch's setting."""
    _native.set_num_threads(operator.index(count))
