"""Runs compute-sanitizer's tools over each kernel skeleton and loader.

python -m support.sanitized [memcheck synccheck racecheck] [--shards N] [--only REGEX]
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile

import gemmsmith as gs
from support import backends
from support.case import Data
from support.processes import environment_with
from support.table import CASES

TOOLS = ("memcheck", "synccheck", "racecheck")


def traits(case):
    """What chooses a kernel's skeleton, and its loader."""
    kernel = re.match(r"hopper-[a-z]+|[a-z]*", case.config or "")[0]
    words = re.findall(r"swapped|elastic|kcluster|split|dynamic|gather", case.config or "")
    b = case.weights[0]
    is_narrow = case.a.dtype in ("bfloat16", "float16") and b.dtype != case.a.dtype
    is_sparse = case.a.is_sparse or b.is_sparse
    cluster = re.findall(r"-c(2x.|.x2)", case.config or "")
    loader = [*case.indices, is_sparse, is_narrow and (b.format or True), bool(case.a.block)]
    yield "loader", kernel, *loader
    yield "schedule", kernel, *words, bool(cluster)
    if cluster and (b.block or is_sparse):
        # Scales and positions lie in a stage that another block of the cluster refills.
        yield "cluster", kernel, *cluster, "swapped" in words, bool(case.a.block), is_sparse
    if kernel == "narrow":
        yield "decoder", b.dtype, b.format, b.block, case.name.startswith("narrow-across"), case.batch_invariant
    if path := re.match(r"shifted|fold|split-wave|fp32", case.name):
        yield "path", kernel, path[0], len(case.inputs) > 0
    yield "types", kernel.partition("-")[0], case.a.dtype
    yield (
        "epilogue",
        kernel.partition("-")[0],
        *sorted(set(re.findall(r"sum|max|quantize|halves|pairs", case.epilogue)))[:1],
    )


def covering_cases():
    """The smallest case with each trait, among those that go more than once round a ring of stages if there are any."""
    chosen = {}
    cases = [case for case in CASES if case.runs_on_gpu and all(case.mnk) and math.prod(case.mnk) < 2e8]
    for case in sorted(cases, key=lambda case: (case.mnk[2] < 256, math.prod(case.mnk))):
        for trait in traits(case):
            chosen.setdefault(trait, case)
    return list(dict.fromkeys(chosen.values()))


def without_guard_bands():
    """Tensors that end where their allocations do, and the kernels that are no products."""
    import torch

    def ones(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, device="cuda").to(dtype)

    packed = gs.Quantized(ones(256, 1440, dtype=torch.uint8) * 0x22, ones(256, 90, dtype=torch.uint8) * 127)
    w8 = gs.Quantized(ones(256, 2880, dtype=torch.float8_e4m3fn), ones(256, 1, dtype=torch.float32))
    for m in (1, 257, 8352):
        a8 = gs.Quantized(ones(m, 2880, dtype=torch.float8_e4m3fn), ones(m, 1, dtype=torch.float32))
        assert (gs.matmul(a8, w8.T) == 2880).all() and (gs.matmul(ones(m, 2880), packed.T) == 2880).all()
    for tokens in (1, 40, 700):
        ids, weights = gs.route(torch.randn(tokens, 8, device="cuda"), 2)
        leaves = [x.requires_grad_() for x in (ones(tokens, 64), weights, ones(8, 64, 128) / 64, ones(8, 64, 64) / 64)]
        y = gs.moe(leaves[0], ids, *leaves[1:], activation="reglu")
        y.sum().backward()
        assert (y - 1).abs().max() < 0.01
    for format, block in ("float8_e4m3fn", (128, 128)), ("int8", (1, -1)), ("float8_e4m3fn", None), ("mxfp4", None):
        assert (gs.quantize(ones(130, 288), format, block=block).dequantize() - 1).abs().max() < 0.01


def run_shard(index, count, only):
    backend, kernels = backends.Gpu(), set()
    if index == 0:
        return without_guard_bands()
    cases = [case for case in covering_cases() if re.search(only, f"{case.name} {case.config}")]
    for case in cases[index - 1 :: count - 1]:
        trial = backends.Trial(backend, case, Data(case).expected())
        print("case", case.name, flush=True)
        trial.run_as(backends.architecture())
        kernels |= trial.kernels
    print(len(kernels), "kernels")


def start(tool, shard, shards, seconds, only=""):
    """Return a process that runs one shard under `tool`, and the file that it writes to."""
    # A barrier's timeout would fire under a tool, and a caching allocator hides the ends of tensors.
    environment = environment_with(GEMMSMITH_CHECK=0, PYTORCH_NO_CUDA_MEMORY_CACHING=1, OMP_NUM_THREADS=1)
    command = ["timeout", str(seconds), "compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    command += ["--kernel-name", "kns=gemmsmith", "--show-backtrace", "device", "--print-limit", "20"]
    command += [sys.executable, "-m", "support.sanitized", f"--shard={shard}", f"--shards={shards}", f"--only={only}"]
    log = tempfile.TemporaryFile("w+")  # noqa: SIM115
    return subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT), log


def finish(process, log):
    """Return the exit status and the output."""
    with log:
        status = process.wait()
        log.seek(0)
        return status, log.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", default=TOOLS)
    parser.add_argument("--shards", type=int, default=5, help="processes for each tool, at least 2")
    parser.add_argument("--only", default="", help="a pattern for the names or configs of the cases to run")
    parser.add_argument("--shard", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--seconds", type=int, default=600, help="after which a process is ended")
    options = parser.parse_args()
    if options.shard is not None:
        return run_shard(options.shard, options.shards, options.only)
    shards = range(options.shards)
    runs = [
        (tool, *start(tool, shard, options.shards, options.seconds, options.only))
        for tool in options.tools
        for shard in shards
    ]
    for tool, process, log in runs:
        status, output = finish(process, log)
        lines = output.splitlines()
        print(f"{tool}: status {status}", *(lines if status else lines[-2:]), sep="\n  ", flush=True)
    raise SystemExit(any(process.returncode for _, process, _ in runs))


if __name__ == "__main__":
    main()
