"""A kernel that only reads: the least time for any call that must read as much."""

import torch
import triton
from triton import language

WORDS_PER_BLOCK = 8192


def _read(words: language.tensor, never: language.tensor, count: language.tensor, width: language.constexpr) -> None:
    language.extra.cuda.gdc_wait()
    language.extra.cuda.gdc_launch_dependents()
    at = language.program_id(0) * width + language.arange(0, width)
    mix = language.xor_sum(language.load(words + at, mask=at < count, other=0, eviction_policy="evict_first"), 0)
    # The compiler cannot tell that the words do not matter.
    language.store(never, mix, mask=mix == -1)


_kernel = triton.jit(_read)


def read(words: torch.Tensor) -> None:
    """`words` are int32, and none is negative."""
    blocks = triton.cdiv(len(words), WORDS_PER_BLOCK)
    _kernel[(blocks,)](words, words, len(words), WORDS_PER_BLOCK, num_warps=8, launch_pdl=True)
