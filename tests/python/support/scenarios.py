"""What tests run in fresh processes: `python -m support.scenarios NAME ARGUMENT...` prints NAME's result as JSON."""

import hashlib
import json
import multiprocessing
import os
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import gemmsmith as gs
from gemmsmith._cli.buffers import download, upload
from support import backends
from support.bad_offsets import cases_with_bad_offsets
from support.case import BF16, FP16, Data
from support.documented import planned_cells
from support.ranges import numpy_dtype
from support.table import CASES

# Large enough for the CPU back end to use its threads.
SIZE = 320
SMALL_KERNEL = "hopper-pingpong-64x32-c1x1"


def _values(backend, tensor):
    return np.unique(backend.to_numpy(tensor).astype(float)).tolist()


def _ones(backend):
    return backend.from_numpy(np.ones((SIZE, SIZE)), BF16)


def _product_of_ones(backend_name, **options):
    backend = backends.named(backend_name)
    return _values(backend, gs.matmul(_ones(backend), _ones(backend), **backend.options(), **options))


def compile_small_kernel():
    """Return whether the kernel came to exist, from the cache or from the compiler."""
    ones = np.ones((SIZE, SIZE), numpy_dtype(BF16))
    print("starting", flush=True)
    return bool(gs.explain(ones, ones, arch="sm_90", config=SMALL_KERNEL).steps[0].compiler_log)


def _fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))


def compile_on_a_full_disk():
    _fill_the_disk()
    return compile_small_kernel()


def check_small_kernel(prepare=lambda: None):
    """Return whether that kernel's result is right. With no framework to import, the process starts quickly."""
    a, b = np.random.default_rng(0).integers(-2, 3, (2, SIZE, SIZE)).astype(np.float32)
    on_gpu = [upload(x.astype(numpy_dtype(BF16)), 0) for x in (a, b, np.full_like(a, np.nan))]
    prepare()
    print("starting", flush=True)
    gs.matmul(*on_gpu[:2], out=on_gpu[2], config=SMALL_KERNEL)
    return np.array_equal(download(on_gpu[2]), (a @ b).astype(numpy_dtype(BF16)))


def check_on_a_full_disk():
    return check_small_kernel(_fill_the_disk)


def compile_from_threads():
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda _: compile_small_kernel(), range(8)))


def compile_layers():
    """Return the compiler's complaints about three large layers."""
    x, weight = np.empty((2, 8192, 4096), numpy_dtype(BF16))
    layers = [{}, {"bias": weight[:2].ravel(), "activation": "gelu_tanh"}, {"activation": "swiglu"}]
    plans = [gs.explain(x, weight.T, arch="sm_90", **layer) for layer in layers]
    assert all(step.compiler_log for plan in plans for step in plan.steps)
    return [complaint for plan in plans for complaint in backends.compiler_complaints(plan)]


def plan_every_height(stride):
    """Return the configs and the numbers of kernels that M from 1 to 16384 needs, and whether all of them exist."""
    x = np.empty((16384, 4096), numpy_dtype(BF16))
    steps, menus = set(), set()
    for m in [*range(1, 300), *range(300, 16384, int(stride)), 16384]:
        plan = gs.explain(x[:m], x[:4096].T, arch="sm_90")
        steps |= {(step.config, step.source, bool(step.compiler_log)) for step in plan.steps}
        menus.add(tuple(plan.menu))
    products = [(config, source) for config, source, _ in steps if config.startswith(("hopper-", "narrow-", "thin-"))]
    return {
        "configs": sorted({config for config, _ in products}),
        "product_kernels": len({source for _, source in products}),
        "menus": sorted(menus),
        "kernels": len({source for _, source, _ in steps}),
        "all_exist": all(exists for _, _, exists in steps),
    }


def serve_while_compiling():
    """Return a digest of products of many heights, some of them captured and one beside a fork."""
    import torch

    torch.manual_seed(0)
    x, weight = torch.randn(2, 2048, 1024, dtype=torch.bfloat16, device="cuda")
    digest = hashlib.sha256()
    for m in (200, 7, 2000, 577, 64):
        graph, eager = torch.cuda.CUDAGraph(), gs.matmul(x[:m], weight.T)
        with torch.cuda.graph(graph):
            replayed = gs.matmul(x[: m + 1], weight.T)
        graph.replay()
        digest.update(torch.cat([eager, replayed]).view(torch.uint8).cpu().numpy())
        if m == 7:
            assert _in_forked_child(abs, -1) == 1
    gs.matmul(x, weight.T, activation="gelu")  # The process ends while this one's menu compiles.
    return digest.hexdigest()


def plan_documented_features():
    return planned_cells()


def run_small_kernel():
    """Return the distinct values of the result, or the error."""
    try:
        return _product_of_ones("gpu", config=SMALL_KERNEL)
    except RuntimeError as error:
        return str(error)


def _in_forked_child(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(40)


def call_after_fork(backend_name):
    return _in_forked_child(_product_of_ones, backend_name)


def call_before_and_after_fork(backend_name):
    return [_product_of_ones(backend_name), call_after_fork(backend_name), _product_of_ones(backend_name)]


def first_calls_from_threads(backend_name):
    """Eight new threads make the process's first calls together. None of them has used the device before."""
    backend = backends.named(backend_name)
    ones, barrier = _ones(backend), threading.Barrier(8)
    outs = [_ones(backend) for _ in range(8)]
    epilogues = [gs.fuse("return acc + 2 * i"), gs.fuse("return 2 * (acc / 2 + i)")]

    def work(index):
        barrier.wait()
        for _ in range(20):
            epilogues[index % 2](ones, ones, float(index), out=outs[index], **backend.options())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    return [_values(backend, out) for out in outs]


def first_call_in_backward(backend_name):
    import torch

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gs.matmul(gradient, gradient, **backend.options())

    backend = backends.named(backend_name)
    x = torch.ones(SIZE, SIZE, dtype=torch.bfloat16, device=getattr(backend, "device", "cpu"), requires_grad=True)
    Linear.apply(x).backward(torch.ones_like(x))
    return x.grad.float().unique().tolist()


def first_call_in_capture():
    """The first call compiles, loads and allocates workspace, all while a graph is being captured."""
    backend = backends.Gpu()
    ones, graph = _ones(backend), backend.torch.cuda.CUDAGraph()
    with backend.torch.cuda.graph(graph):
        results = [gs.matmul(ones[:, 2:], ones[2:]), gs.matmul(ones, ones)]
    ones.fill_(2)
    graph.replay()
    return [_values(backend, result) for result in results]


def first_call_in_capture_while_tuning():
    """One of the captured products is then called eagerly, which must find it still to be tuned."""
    with gs.tuning(max_kernels=2) as in_capture:
        replayed = first_call_in_capture()
    recorded = [path.name for path in Path(os.environ["GEMMSMITH_TUNING_DIR"]).iterdir()]
    with gs.tuning(max_kernels=2) as afterwards:
        eager = _product_of_ones("gpu")
    return {"replayed": replayed, "recorded": recorded, "eager": eager, "tuned": [len(in_capture), len(afterwards)]}


def hash_repeated_calls(backend_name):
    backend, random = backends.named(backend_name), np.random.default_rng(0)
    a, weight = (backend.from_numpy(random.standard_normal((rows, 3584)), FP16) for rows in (16, 512))
    choices = [{}, {"config": "split4"}] if backend_name == "gpu" else [backend.options()]
    rounds = [[gs.matmul(a, weight.T, out_dtype="float32", **options) for options in choices] for _ in range(100)]
    return sorted({hashlib.sha256(np.stack(list(map(backend.to_numpy, results)))).hexdigest() for results in rounds})


def multiply_beside_records():
    """Check 2001×1536×1024 in several types, scale layouts and alignments, and return the plain one's config."""
    import torch

    a, w = (torch.randint(-2, 3, (rows, 1024), device="cuda").bfloat16() for rows in (2001, 1536))
    shifted = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a)
    pairs = [(a, w.T), (a.half(), w.half().T), (shifted, w.T), (a, w.T.contiguous())]
    for blocks in (None, None), ((1, -1), (-1, 1)), ((1, 128), (128, 128)):
        pairs.append(
            [
                gs.quantize(x, "float8_e4m3fn", block=block, power_of_two=True)
                for x, block in zip((a, w.T), blocks, strict=True)
            ]
        )
    for x, y in pairs:
        result = gs.matmul(x, y)
        torch.testing.assert_close(result, (a.double() @ w.double().T).to(result.dtype), atol=0, rtol=0)
    return gs.explain(a, w.T).steps[0].config


def check_cases(*names):
    """Run rows of the table on the GPU, and return the names of those that ran."""
    backend, cases = backends.Gpu(), [case for case in CASES if case.name in names]
    for case in cases:
        print(case.name, flush=True)
        backends.run_and_check(backend, case, Data(case).expected())
    return [case.name for case in cases]


def survive_bad_offsets():
    """Return how many calls left every guard band intact, and were reported by the next."""
    backend, cases = backends.Gpu(), list(cases_with_bad_offsets())
    for case, anything in cases:
        print(case.name, flush=True)
        backends.run_and_check(backend, case, anything)
        try:
            _product_of_ones("gpu")
        except ValueError as error:
            assert "offsets'" in str(error)
        else:
            raise AssertionError("nothing was reported")
    return len(cases)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
