"""Calls among signals, on a full or divided GPU, and with bad data on the device."""

import pytest
from support.processes import result_of, start_module

import gemmsmith as gs


def outcome(*arguments):
    return result_of(start_module("support.disturbances", *arguments, GEMMSMITH_CHECK=None))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_signals_during_cpu_products(dtype):
    assert outcome("multiply_under_a_timer", dtype)


@pytest.mark.parametrize("kind", ["matmul", "moe"])
def test_ctrl_c_interrupts_a_long_cpu_call(kind):
    share, later = outcome("interrupt_a_long_call", kind)
    assert share < 1 and later == 8192


@pytest.mark.gpu
@pytest.mark.long  # It would starve the tests that run beside it.
@pytest.mark.timeout(120)
def test_a_kernel_that_was_first_loaded_on_a_full_gpu_works_later():
    assert all("memory" in error for error in outcome("load_kernels_on_a_full_gpu"))


@pytest.mark.gpu
@pytest.mark.hopper
def test_each_context_has_its_own_occupancy():
    part, whole, on_stream = outcome("call_in_a_green_context")
    assert part == on_stream <= 16 and whole > 100


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_bad_data_is_reported_by_the_next_call_and_leaves_zeros():
    errors = outcome("report_bad_data")
    words = {"counts": "falls from 100 to 20", "start": "starts at 100", "end": "must not pass K", "int8": "131071"}
    assert {name: error for name, error in errors.items() if words[name] not in str(error)} == {}


@pytest.mark.gpu
@pytest.mark.timeout(150)
def test_a_number_that_changes_under_cuda_graphs():
    torch = pytest.importorskip("torch")
    scaled, x = gs.fuse("acc * alpha"), torch.ones(64, 64, device="cuda", dtype=torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, alpha: scaled(x, x.T, alpha), mode="reduce-overhead")
    for make in float, torch.tensor:
        assert [compiled(x, make(alpha))[0, 0].item() for alpha in (1.0, 2.0, 3.0, 4.0, 0.5)] == [64, 128, 192, 256, 32]


@pytest.mark.gpu
def test_streams_and_graphs_that_run_together_share_no_count_of_tiles():
    torch = pytest.importorskip("torch")
    x = torch.randint(-2, 3, (3000, 256), device="cuda").bfloat16()
    expected, streams = (x.float() @ x.float().T).bfloat16(), [torch.cuda.Stream() for _ in range(4)]
    outs, graphs = [torch.empty_like(expected) for _ in streams], [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, out in zip(graphs, outs, strict=False):
        with torch.cuda.graph(graph, stream=streams[-1]):
            gs.matmul(x, x.T, out=out, max_sms=20)
    for _ in range(30):
        for out in outs:
            out.fill_(torch.nan)
        torch.cuda.synchronize()
        for index, (stream, out) in enumerate(zip(streams, outs, strict=True)):
            with torch.cuda.stream(stream):
                graphs[index].replay() if index < 2 else gs.matmul(x, x.T, out=out, max_sms=20)
        torch.cuda.synchronize()
        assert all(out.equal(expected) for out in outs)
