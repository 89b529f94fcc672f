"""compute-sanitizer, which sees the stray reads that change no result."""

import shutil

import pytest
from support import sanitized

MEMCHECK_SECONDS = 240


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.timeout(MEMCHECK_SECONDS + 30)
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean_where_tensors_end_with_their_allocations():
    status, output = sanitized.finish(*sanitized.start("memcheck", shard=0, shards=2, seconds=MEMCHECK_SECONDS))
    if "Device not supported" in output:
        pytest.skip("needs a GPU that compute-sanitizer can attach to")
    assert status == 0, output
    assert "ERROR SUMMARY: 0 errors" in output


@pytest.mark.parametrize("cluster", ["c2x1", "c1x2"])
def test_the_covering_cases_have_clusters_with_block_scales_and_with_a_sparse_operand(cluster):
    """K is long enough for a stage to be filled a second time."""
    cases = [case for case in sanitized.covering_cases() if cluster in (case.config or "") and case.mnk[2] > 1024]
    assert any(case.a.block and case.weights[0].block for case in cases)
    assert any(case.a.is_sparse or case.weights[0].is_sparse for case in cases)
