"""What each rank of a process group checks against the result of one process. Run as `rank ranks device folder`."""

import copy
import datetime
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gemmsmith as gs
from gemmsmith.torch import MLP, Linear, expert_parallel_moe

H, INNER, TOP_K = 16, 24, 3
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def assert_close(ours, theirs):
    ours = ours.full_tensor() if isinstance(ours, DTensor) else ours
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=2e-5 * float(theirs.detach().abs().max()) if theirs.numel() else 0
    )


def own(tensor, sizes):
    return tensor.split(sizes)[dist.get_rank()]


def mesh_of(*shape, names=None):
    return init_device_mesh(torch.get_default_device().type, shape or (dist.get_world_size(),), mesh_dim_names=names)


def check_experts(tokens, experts, capacity=None, ids=None, as_dtensors=False):
    ranks = dist.get_world_size()
    tokens, share = tokens[:ranks], -(-experts // ranks)
    shares = [len(range(experts)[rank * share : (rank + 1) * share]) for rank in range(ranks)]
    count = sum(tokens)
    ids = torch.randint(-1, experts + 1, (count, TOP_K)) if ids is None else ids.expand(count, -1)
    shapes = (
        (count, H),
        (count, TOP_K),
        (experts, H, 2 * INNER),
        (experts, INNER, H),
        (experts, 2 * INNER),
        (experts, H),
    )
    whole = [torch.randn(shape, requires_grad=True) for shape in shapes]
    dy = torch.randn(count, H)

    kept = []
    for part in ids.split(tokens):
        owners = torch.where((part >= 0) & (part < experts), part // share, -1).flatten()
        places = (owners[:, None] == owners).tril(-1).sum(1)
        kept.append(part.masked_fill(((owners >= 0) & (places >= (capacity or count * TOP_K))).view_as(part), -1))
    expected = gs.moe(whole[0], torch.cat(kept), *whole[1:4], bias_in=whole[4], bias_out=whole[5])
    expected.backward(dy)

    splits = [tokens] * 2 + [shares] * 4
    parts = [own(x.detach(), sizes).requires_grad_() for x, sizes in zip(whole, splits, strict=True)]
    if as_dtensors:
        parts[2:] = [distribute_tensor(x.detach(), mesh_of(), [Shard(0)]).requires_grad_() for x in whole[2:]]
    options = {"bias_in": parts[4], "bias_out": parts[5], "capacity": capacity}
    y, dropped = expert_parallel_moe(
        parts[0], own(ids, tokens), *parts[1:4], num_experts=None if as_dtensors else experts, **options
    )
    y.backward(own(dy, tokens))
    assert_close(y, own(expected, tokens))
    assert int(dropped) == int((kept[dist.get_rank()] != own(ids, tokens)).sum())
    for part, x, sizes in zip(parts, whole, splits, strict=True):
        assert_close(part.grad, x.grad if isinstance(part, DTensor) else own(x.grad, sizes))
    return int((torch.cat(kept) != ids).sum())


@check
def uneven_and_empty_ranks():
    for capacity in None, 60:
        check_experts([7, 0, 19, 1], 8, capacity)
        check_experts([0, 0, 0, 0], 8, capacity)
        check_experts([5, 9, 0, 2], 5, capacity)  # The last of four ranks has no expert.
        check_experts([5, 9, 3, 2], 8, capacity, ids=torch.tensor([[1, 0, 1]]))  # Only the first receives.


@check
def overflow_is_dropped_and_counted():
    assert check_experts([17, 2, 9, 0], 8, capacity=4) > 0


@check
def experts_as_dtensors():
    for experts in 7, 1:
        check_experts([4, 6, 1, 3], experts, as_dtensors=True)


@check
def a_capacity_needs_no_wait():
    """On a GPU the step is captured in a graph. On the CPU, reading any tensor's value would be seen."""
    x, w_in, w_out = (torch.randn(shape).requires_grad_() for shape in ((6, H), (2, H, 2 * INNER), (2, INNER, H)))
    ids, weights = torch.randint(2 * dist.get_world_size(), (6, TOP_K)), torch.rand(6, TOP_K)

    def step():
        y, dropped = expert_parallel_moe(x, ids, weights, w_in, w_out, capacity=12)
        return y.detach(), dropped, *torch.autograd.grad(y.sum(), (x, w_in, w_out))

    class NoReading(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function.__name__ not in ("item", "tolist", "nonzero", "__int__", "__bool__", "__index__")
            return function(*args, **(kwargs or {}))

    with NoReading():
        step()
    if x.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = step()
        ids.random_(2)
        graph.replay()
        assert all(map(torch.equal, results, step()))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mlp = Linear(H, H, activation="gelu"), MLP(H, INNER, bias=True)
        self.router = Linear(H, 4)
        self.w_in, self.w_out = (torch.nn.Parameter(torch.randn(4, *shape) / 4) for shape in ((H, 16), (8, H)))

    def forward(self, x):
        x = x + self.mlp(self.first(x))
        return x + gs.moe(x, *gs.route(self.router(x), 2), self.w_in, self.w_out)


def check_training(reference, model, of_rank=lambda x: x, scale=1):
    """Two steps, so that the second meets weights that were freed and gathered again."""
    for _ in range(2):
        x = torch.randn(4, 4, H, requires_grad=True)
        mine = of_rank(x.detach()).requires_grad_()
        expected, y = reference(x), model(mine)
        expected.square().sum().backward()
        (y.square().sum() * scale).backward()
        assert_close(y, of_rank(expected))
        assert_close(mine.grad, of_rank(x.grad) * scale)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(ours.grad, theirs.grad)


def batch_of_rank(x):
    return x.chunk(dist.get_world_size())[dist.get_rank()]


@check
def ddp():
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(reference := Block()))
    check_training(reference, model, batch_of_rank, dist.get_world_size())


@check
def fsdp2():
    model = copy.deepcopy(reference := Block())
    for unit in model.first, model.mlp, model:
        fully_shard(unit, mesh=mesh_of(), reshard_after_forward=True)
    check_training(reference, model, batch_of_rank, dist.get_world_size())


def mlp_plan(layout):
    first = {name: ColwiseParallel(input_layouts=layout) for name in ("gate_proj", "up_proj")}
    return first | {"down_proj": RowwiseParallel(output_layouts=layout)}


@check
def tensor_parallel_mlp():
    for reference in MLP(H, INNER, bias=True), MLP(H, 5), MLP(H, INNER, activation="swiglu", gated=False):
        plan = {name: style for name, style in mlp_plan(Replicate()).items() if getattr(reference, name) is not None}
        check_training(reference, parallelize_module(copy.deepcopy(reference), mesh_of(), plan))
    model = parallelize_module(copy.deepcopy(reference := MLP(H, INNER)), mesh_of(), mlp_plan(Shard(0)))
    check_training(reference, model, batch_of_rank)


@check
def tensor_parallel_linear():
    for activation, width in ("gelu", INNER), ("swiglu", INNER // 2):
        reference = torch.nn.Sequential(Linear(H, INNER, activation=activation), Linear(width, H, activation="silu"))
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        check_training(reference, parallelize_module(copy.deepcopy(reference), mesh_of(), plan))


@check
def fsdp2_over_tensor_parallel():
    copies = max(dist.get_world_size() // 2, 1)
    mesh = mesh_of(copies, dist.get_world_size() // copies, names=("data", "model"))
    model = parallelize_module(copy.deepcopy(reference := MLP(H, INNER)), mesh["model"], mlp_plan(Replicate()))
    fully_shard(model, mesh=mesh["data"])
    check_training(reference, model, lambda x: x.chunk(copies)[mesh["data"].get_local_rank()], copies)


@check
def expert_parallelism_of_transformers():
    import transformers
    from transformers.distributed import DistributedConfig

    import gemmsmith.hf  # noqa: F401
    from support.checkpoints import tiny_model
    from support.models import results_of

    ranks, device = dist.get_world_size(), torch.get_default_device()
    torch.set_default_device(None)
    try:
        reference, folder = tiny_model("gpt_oss").to(device), Path(sys.argv[4], "model")
        reference.save_pretrained(folder)  # Only the first rank writes.
        dist.barrier()
        by_size = "ep_size" in DistributedConfig.__dataclass_fields__
        config = DistributedConfig(
            tp_size=ranks, **({"ep_size": ranks} if by_size else {"enable_expert_parallel": True})
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, experts_implementation="gemmsmith", distributed_config=config
        )
        assert model.model.layers[0].mlp.experts.num_experts == 4 // ranks
        ours, expected = results_of(model.to(device)), results_of(reference)
        for name in [name for name in expected if "mlp" in name or name == "logits"]:
            assert_close(ours[name], expected[name])
    finally:
        torch.set_default_device(device)


def main(rank, ranks, device, folder):
    """A failure may leave other ranks in a collective, so nothing is tried after it."""
    store = dist.FileStore(str(Path(folder, "store")), int(ranks))
    timeout = datetime.timedelta(seconds=90)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=int(rank), world_size=int(ranks), timeout=timeout)
    torch.set_default_device(device)
    results = {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            function()
            results[name] = "passed"
        except Exception:
            results[name] = traceback.format_exc()
            if int(ranks) > 1:
                break
    print(json.dumps(results), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
