"""The CPU's packed and widened products, on every instruction set that it chooses among."""

import pytest
from support import cpu_weights
from support.processes import result_of, start_module


@pytest.mark.parametrize("kind", cpu_weights.KINDS)
def test_a_weight_is_multiplied_exactly_in_every_layout(kind):
    cpu_weights.check_kind(kind)


@pytest.mark.parametrize("check", cpu_weights.CHECKS)
def test_special_values_and_groups(check):
    check()


@pytest.mark.parametrize(
    ("ours", "onednn"),
    [
        ("avx512", "AVX512_CORE_BF16"),
        ("avx512", "AVX512_CORE"),
        ("avx512", "AVX2"),
        ("avx2", "ALL"),
        ("baseline", "SSE41"),
    ],
)
def test_every_instruction_set_is_right(ours, onednn):
    process = start_module("support.cpu_weights", GEMMSMITH_MAX_CPU_ISA=ours, ONEDNN_MAX_CPU_ISA=onednn)
    assert result_of(process) == len(cpu_weights.KINDS)


def test_an_unknown_instruction_set_is_refused():
    _, errors = start_module("support.cpu_weights", GEMMSMITH_MAX_CPU_ISA="avx3").communicate()
    assert "GEMMSMITH_MAX_CPU_ISA is 'avx3', but it must be 'baseline', 'avx2' or 'avx512'" in errors
