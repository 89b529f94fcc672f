"""Signals, a full GPU and bad data, each in a fresh process: `python -m support.disturbances NAME` prints JSON."""

import json
import signal
import sys
import time

import numpy as np

import gemmsmith as gs
from support.ranges import numpy_dtype


def multiply_under_a_timer(dtype):
    """Returns whether signals arrived. faulthandler's own stack for signals would hide a handler on a foreign one."""
    import faulthandler

    faulthandler.disable()
    a, b, ticks = np.ones((512, 1024), numpy_dtype(dtype)), np.ones((1024, 1024), numpy_dtype(dtype)), []
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    while len(ticks) < 100:
        assert (gs.matmul(a, b) == 1024).all()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return True


def interrupt_a_long_call(kind):
    """Returns the share of the result that was computed, and a later call's result."""
    a, b = np.ones((16384, 8192), np.float32), np.ones((8192, 8192), np.float32)
    out = np.zeros((16384, 8192), np.float32)
    gs.set_num_threads(2)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        if kind == "moe":
            gs.moe(a, np.zeros((len(a), 1), np.int32), a[:, :1], b[None], b[None], activation="relu", out=out)
        else:
            gs.matmul(a, b, out=out)
        time.sleep(5)
    except KeyboardInterrupt:
        return [np.count_nonzero(out) / out.size, gs.matmul(a[:1], b[:, :1]).item()]


def load_kernels_on_a_full_gpu():
    """Returns the errors while it was full. Every call must work afterwards."""
    import torch

    x = torch.ones(2048, 512, device="cuda", dtype=torch.bfloat16)
    out, calls = x.new_empty(2048, 2048), [gs.fuse(f"acc + {4 * i}") for i in range(16)]
    held, size, errors = [], 2**36, []
    while size >= 512:
        try:
            held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            size //= 2
    for call in calls:
        try:
            call(x, x.T, out=out, max_sms=8)
        except (RuntimeError, MemoryError) as error:
            errors.append(str(error))
    del held
    torch.cuda.empty_cache()
    assert all((call(x, x.T, out=out, max_sms=8) == 512 + 4 * i).all() for i, call in enumerate(calls))
    return errors


def call_in_a_green_context():
    """Returns how many blocks a call launches in a part of the GPU, on the whole of it, and on the part's stream."""
    import tempfile

    import torch

    x = torch.ones(4096, 512, device="cuda", dtype=torch.bfloat16)
    part = torch.cuda.GreenContext.create(16, 0)

    def call():
        assert (gs.matmul(x, x.T) == 512).all()

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        part.set_context()
        call()
        part.pop_context()
        call()
        with torch.cuda.stream(part.Stream()):
            call()
    with tempfile.NamedTemporaryFile("r") as file:
        profile.export_chrome_trace(file.name)
        with open(file.name) as trace:
            kernels = [
                x for x in json.load(trace)["traceEvents"] if x.get("cat") == "kernel" and "gemmsmith" in x["name"]
            ]
    return [x["args"]["grid"][0] for x in sorted(kernels, key=lambda x: x["ts"])]


def report_bad_data():
    """Returns the next call's error for each kind of bad data, eagerly and in a graph."""
    import torch

    x, w = torch.ones(300, 64, device="cuda").half(), torch.ones(4, 64, 64, device="cuda").half()
    long = torch.ones(16, 140000, device="cuda", dtype=torch.int8)
    good = [0, 100, 100, 230, 300]
    rows, depths = lambda o: gs.matmul(x, w, offsets=o), lambda o: gs.matmul(x.T, x, k_offsets=o)
    calls = {
        "counts": (rows, good, [0, 100, 20, 110, 70]),
        "start": (rows, good, [100, 120, 230, 300, 300]),
        "end": (depths, good, [0, 200, 240, 460, 600]),
        "int8": (lambda o: gs.matmul(long, long.T, k_offsets=o), [0, 70000, 140000], [0, 1, 140000]),
    }

    def next_error():
        torch.cuda.synchronize()
        try:
            gs.matmul(x, w[0])
        except ValueError as error:
            return str(error)

    errors = {}
    for name, (call, right, wrong) in calls.items():
        offsets, graph = torch.tensor(right, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = call(offsets)
        expected = call(offsets)
        assert next_error() is None
        offsets.copy_(torch.tensor(wrong))
        torch.full_like(expected, 7)  # Its memory is what the next result gets.
        assert not call(offsets).any()
        errors[name] = next_error()
        captured.fill_(7)
        graph.replay()
        assert next_error() == errors[name] and not captured.any()
        offsets.copy_(torch.tensor(right))
        graph.replay()
        assert next_error() is None and captured.equal(expected) and expected.any()
    return errors


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
