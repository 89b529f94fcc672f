"""The order of work on the GPU: streams, devices, CUDA graphs and dependent launch."""

import numpy as np
import pytest
from support.case import BF16, FP32
from support.late_fill import LATE_FILL

import gemmsmith as gs

pytestmark = pytest.mark.gpu

SIZE = 128
BUSY_CYCLES = 20_000_000  # About 10 ms, in which the host gets far ahead.
BFLOAT16_TWO = 0x4000


def ones(backend, *shape, dtype=BF16):
    return backend.from_numpy(np.ones(shape or (SIZE, SIZE)), dtype)


def values(tensor):
    return tensor.float().unique().tolist()


@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "copied"])
def test_a_call_is_ordered_on_the_current_stream(backend, shift):
    cuda = backend.torch.cuda
    a, b = ones(backend, SIZE, SIZE + 8)[:, shift : shift + SIZE], ones(backend)
    assert values(gs.matmul(a, b)) == [128]
    with cuda.stream(cuda.Stream()):
        cuda._sleep(BUSY_CYCLES)
        a.fill_(2)
        assert values(gs.matmul(a, b)) == [256]


def test_a_call_does_not_wait_for_the_stream(backend):
    cuda = backend.torch.cuda
    a, out = ones(backend), ones(backend)
    gs.matmul(a, a, out=out)
    cuda._sleep(20 * BUSY_CYCLES)
    gs.matmul(a, a, out=out)
    assert not cuda.current_stream().query()


def test_streams_that_run_together_share_no_workspace(backend):
    cuda = backend.torch.cuda
    streams, b = [cuda.Stream() for _ in range(4)], ones(backend)
    shifted = [(ones(backend, SIZE, SIZE + 8) * (index + 1))[:, 1 : SIZE + 1] for index in range(4)]
    results = [[] for _ in streams]
    gs.matmul(shifted[0], b)
    cuda.synchronize()
    for stream in streams:
        with cuda.stream(stream):
            cuda._sleep(BUSY_CYCLES)
    for _ in range(20):
        for stream, a, products in zip(streams, shifted, results, strict=True):
            with cuda.stream(stream):
                products.append(gs.matmul(a, b))
    cuda.synchronize()
    assert [values(backend.torch.stack(products)) for products in results] == [[128], [256], [384], [512]]


@pytest.mark.parametrize("name", ["b", "bias", "out"])
def test_a_tensor_on_another_device_is_refused(backend, name):
    arguments = {"b": ones(backend), "bias": ones(backend, SIZE), "out": ones(backend)}
    arguments[name] = arguments[name].cpu()
    with pytest.raises(ValueError, match=f"'{name}'.*cpu"):
        gs.matmul(ones(backend), arguments.pop("b"), **arguments)
    assert values(arguments["out"]) == [1]


def test_a_second_part_a_seed_or_an_initial_value_on_another_device_is_refused(backend):
    for moved in (2, 3, 4):
        a, first, second, *inputs = (x.cpu() if i == moved else x for i, x in enumerate(training_tensors(backend)))
        with pytest.raises(ValueError, match="cpu"):
            training_step(a, gs.concat((first, second), -1), *inputs)


def test_the_operands_choose_the_device(backend):
    if backend.torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    second = ones(backend).to("cuda:1")
    result = gs.matmul(second, second)
    assert (result.device, values(result), backend.torch.cuda.current_device()) == (second.device, [128], 0)


def test_graph_replays_equal_eager_calls(backend):
    torch = backend.torch
    x, up, down, bias = (ones(backend, *shape) for shape in [(200, 77), (77, 256), (128, 72), (256,)])

    def layer(x):
        # Rows of 77 elements need an aligned copy, and so workspace.
        return gs.matmul(gs.matmul(x, up, bias=bias, activation="swiglu"), down)

    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer(x)
    assert layer(x.repeat(2, 1)).shape == (400, 72)
    for _ in range(12):
        for tensor in (x, up, down, bias):
            tensor.normal_()
        graph.replay()
        assert torch.equal(replayed, layer(x))


@gs.fuse
def training_step(acc, seed, total):
    return gs.cast(acc, BF16, rounding="stochastic", seed=seed), gs.sum(acc, axis=0, initial=total)


def training_tensors(backend):
    """a, both parts of b, the seed and the running sums. The tests that use them share one set of kernels."""
    seed = backend.torch.zeros(1, dtype=backend.torch.int64, device=backend.device)
    return ones(backend, 2048, SIZE), ones(backend), ones(backend), seed, ones(backend, 2 * SIZE, dtype=FP32)


def train(a, first, second, seed, total):
    return training_step(a, gs.concat((first, second), -1), seed, total, out=(None, total))


def test_graph_replays_take_new_seeds_and_repeat_the_sums_of_eager_calls(backend):
    torch = backend.torch
    *operands, seed, total = training_tensors(backend)
    train(*operands, seed, total)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed, _ = train(*operands, seed, total)
    for _ in range(6):
        for tensor in operands:
            tensor.normal_()
        with_old_seed, _ = train(*operands, seed, total.clone())
        seed += 1
        eager, eager_total = train(*operands, seed, total.clone())
        graph.replay()
        assert torch.equal(replayed, eager)
        assert torch.equal(total, eager_total)
        assert not torch.equal(replayed, with_old_seed)


def test_a_chain_of_running_sums_reuses_its_workspace_in_order(backend):
    """Under dependent launch, a product may start while the last call's partial sums are still being read."""
    a, *others, total = training_tensors(backend)
    operands = [a, 2 * a, 4 * a] * 8
    train(a, *others, total)
    backend.torch.cuda._sleep(BUSY_CYCLES)
    for operand in operands:
        train(operand, *others, total)
    assert values(total) == [1 + (1 + 7 * 8) * 2048 * SIZE]


def test_dependent_launch_waits_for_the_second_part_the_seed_and_the_initial_value(backend):
    cupy, torch = pytest.importorskip("cupy"), backend.torch
    late_fill, stream = cupy.RawKernel(LATE_FILL, "late_fill"), cupy.cuda.Stream(non_blocking=True)
    for late in (2, 3, 4):
        tensors = training_tensors(backend)
        tensors[0].normal_()
        settled = [tensor.clone() for tensor in tensors]
        settled[late].view(torch.int16).fill_(BFLOAT16_TWO)
        expected = train(*settled)
        torch.cuda.synchronize()
        target = (np.uint64(tensors[late].data_ptr()), np.int32(tensors[late].nbytes // 2), np.int32(BFLOAT16_TWO))
        with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            late_fill((1,), (256,), target)
            results = train(*tensors)
        stream.synchronize()
        assert list(map(torch.equal, results, expected)) == [True, True], f"tensor {late} was read early"


def test_each_call_of_a_chain_sees_the_last_ones_result(backend):
    """Kernels overlap under dependent launch, and here each reads what the last wrote and overwrites what it read."""
    torch = backend.torch
    start = backend.from_numpy(np.random.default_rng(0).integers(-99, 100, (4096, 1024)), BF16)
    rotation = backend.from_numpy(np.roll(np.eye(1024), 1, axis=1), BF16)
    x, y = start.clone(), torch.empty_like(start)
    gs.matmul(x, rotation, out=y)
    torch.cuda._sleep(BUSY_CYCLES)
    for _ in range(50):
        gs.matmul(x, rotation, out=y)
        gs.matmul(y, rotation, out=x)
    assert torch.equal(x, start.roll(100, dims=1))


@pytest.mark.parametrize("shift", [0, 1], ids=["staged", "direct"])
def test_dependent_launch_waits_for_a_kernel_that_signals_early(backend, shift):
    cupy, torch = pytest.importorskip("cupy"), backend.torch
    late_fill = cupy.RawKernel(LATE_FILL, "late_fill")
    fused = gs.fuse("return acc * scale + bias + shift + c")
    square = (SIZE, SIZE)
    shapes = {"a": square, "b": square, "scale": (), "bias": (SIZE,), "shift": (SIZE, 1), "c": square, "out": square}
    stream, results = cupy.cuda.Stream(non_blocking=True), {}
    for late in shapes:
        tensors = {
            name: ones(backend, int(np.prod(shape)) + shift)[shift:].view(shape) for name, shape in shapes.items()
        }
        *arguments, out = tensors.values()
        fused(*arguments, out=out)
        torch.cuda.synchronize()
        target = (np.uint64(tensors[late].data_ptr()), np.int32(tensors[late].numel()), np.int32(BFLOAT16_TWO))
        with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            late_fill((1,), (256,), target)
            fused(*arguments, out=out)
        stream.synchronize()
        results[late] = values(out)
    # 259 lies halfway between two bf16 values, and rounds to the even one.
    assert results == {"a": [260], "b": [260], "scale": [260], "bias": [132], "shift": [132], "c": [132], "out": [131]}
