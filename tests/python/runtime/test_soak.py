"""Mixed calls from several threads, each on a stream of its own: every repetition has the same bits, in flat memory."""

import contextlib
import ctypes
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

THREADS = 4
MIB = 2**20


def mixed_calls(device):
    def normal(*shape):
        return torch.randn(shape, device=device).bfloat16()

    def forced(config):
        return {"config": config} if device == "cuda" else {}

    w, experts, w_out, bias = normal(128, 256).T, normal(4, 128, 256).mT, normal(4, 256, 64).mT, normal(128)
    w8, w4 = gs.quantize(w.T, "float8_e4m3fn", block=(128, 128)).T, gs.quantize(w.T, "mxfp4").T
    sparse, summed = gs.sparse24(w, prune=True), gs.fuse("sum(acc * acc, axis=0)")
    for rows in (1, 24, 200):
        x = normal(rows, 256)
        ids, weights = gs.route(normal(rows, 4), 2)
        order = gs.sort_by_expert(ids, 4)
        yield lambda x=x: gs.matmul(x, w, bias=bias, activation="gelu")
        yield lambda x=x: gs.matmul(x, w, **forced("split2"))
        yield lambda x=x: gs.matmul(x, w, activation="swiglu", **forced("portable"))
        yield lambda x=x: gs.matmul(gs.quantize(x, "float8_e4m3fn", block=(1, 128)), w8)
        yield lambda x=x: gs.matmul(x, w4)
        yield lambda x=x: gs.matmul(x, sparse)
        yield lambda x=x: summed(x, w)
        yield lambda x=x, r=order: gs.matmul(x, experts, offsets=r.offsets, gather=r.tokens, **forced("dynamic"))
        yield lambda x=x, ids=ids, weights=weights: gs.moe(x, ids, weights, experts, w_out)


def heap_bytes():
    """What malloc has handed out. Resident memory would also count the holes between."""

    class Mallinfo2(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Mallinfo2
    gc.collect()
    _, _, _, _, mapped, _, _, in_use, _, _ = mallinfo2().fields
    return mapped + in_use


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("device", "count"),
    [
        ("cpu", 2_000),
        pytest.param("cpu", 200_000, marks=pytest.mark.long),
        pytest.param("cuda", 200_000, marks=pytest.mark.gpu),
    ],
)
def test_soak(device, count):
    calls = list(mixed_calls(device))
    expected = [call().view(torch.uint8) for call in calls]
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in range(THREADS)]
    if device == "cuda":
        torch.cuda.synchronize()

    def differences(thread, repetitions):
        choose = random.Random(thread).randrange
        with torch.cuda.stream(streams[thread]) if device == "cuda" else contextlib.nullcontext():
            found = 0
            for _ in range(repetitions // 50):
                chosen = [choose(len(calls)) for _ in range(50)]
                results = torch.cat([calls[i]().view(torch.uint8).flatten() for i in chosen])
                found = found + (results != torch.cat([expected[i].flatten() for i in chosen])).sum()
            return int(found)

    def memory():
        return heap_bytes(), torch.cuda.memory_allocated() if device == "cuda" else 0

    with ThreadPoolExecutor(THREADS) as pool:
        assert not any(pool.map(differences, range(THREADS), [400] * THREADS))
        before = memory()
        assert not any(pool.map(differences, range(THREADS), [count // THREADS] * THREADS))
        after = memory()
    print(f"the heap grew by {(after[0] - before[0]) / MIB:.1f} MiB")
    # A leak of 32 bytes in each of 200,000 calls would show.
    assert after[0] - before[0] < 4 * MIB and after[1] == before[1]
