"""The layers on several ranks: gloo's on loopback, and NCCL's single one. support/ranks.py has the checks."""

import re
from pathlib import Path

import pytest
from support.processes import results_of_all, start_module

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from gemmsmith.torch import expert_parallel_moe  # noqa: E402


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), (4, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)])
def test_every_rank_agrees_with_one_process(ranks, device, tmp_path):
    def start(rank):
        variables = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": ranks,
            "OMP_NUM_THREADS": 1,
            "GEMMSMITH_CHECK": None,
        }
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        variables |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        return start_module("support.ranks", rank, ranks, device, tmp_path, **variables)

    results = results_of_all({rank: start(rank) for rank in range(ranks)}, 240)
    for rank, own in results.items():
        failures = [own] if isinstance(own, str) else [text for text in own.values() if text != "passed"]
        print(f"rank {rank}:", *failures, sep="\n")
    assert all(isinstance(own, dict) and set(own.values()) == {"passed"} for own in results.values())


def test_bad_arguments_are_refused_before_any_collective(tmp_path):
    x, ids, weights = torch.ones(3, 8), torch.zeros(3, 2, dtype=torch.int64), torch.ones(3, 2)
    experts = torch.ones(2, 8, 16), torch.ones(2, 8, 8)
    with pytest.raises(RuntimeError, match="init_process_group"):
        expert_parallel_moe(x, ids, weights, *experts)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for arguments, options, error, words in [
            ((x, ids, weights), {"capacity": 0}, ValueError, "'capacity' is 0"),
            ((x, ids, weights), {"capacity": 1.5}, TypeError, "'capacity' is 1.5"),
            ((x, ids, weights), {"num_experts": 3}, ValueError, "must hold 3 of 3"),
            ((x, ids, weights), {"out": x}, TypeError, "'out'"),
            ((x, weights, weights), {}, TypeError, "'ids' is torch.float32"),
            ((x[:2], ids, weights), {}, ValueError, r"\(2, 8\), \(3, 2\)"),
        ]:
            with pytest.raises(error, match=words):
                expert_parallel_moe(*arguments, *experts, **options)
    finally:
        torch.distributed.destroy_process_group()


def test_the_example_learns():
    example = Path(__file__).parents[3] / "examples/expert_parallel.py"
    launch = "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    process = start_module(*launch, "--nproc-per-node=2", example, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    output, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 3
