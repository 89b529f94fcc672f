"""Runs the torch.compile back end's pass on graphs like Inductor's, and then runs these in eager mode."""

import functools

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.utils._pytree import tree_leaves

from gemmsmith.torch._compiler.fusion_pass import FusionPass
from gemmsmith.torch._compiler.layer_pass import fuse_layers
from support.torch_twin import TOLERANCE


def assert_close(actual, expected, tolerance):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bound = tolerance * expected.double().nan_to_num().abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), atol=bound, rtol=0, equal_nan=True)


def results_of(function, arguments):
    """The outputs, the gradients, and the arguments as the call leaves them."""
    copies = [x if x.requires_grad else x.clone() for x in arguments]
    outputs = tree_leaves(function(*copies))
    leaves = [x for x in copies if x.requires_grad]
    cotangents = [torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype) for y in outputs]
    return [
        *outputs,
        *(torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True) if leaves else ()),
        *copies,
    ]


def assert_same_results(ours, function, *arguments):
    expected = results_of(function, arguments)
    tolerance = TOLERANCE[torch.bfloat16 if any(x.dtype == torch.bfloat16 for x in expected) else torch.float32]
    for actual, wanted in zip(results_of(ours, arguments), expected, strict=True):
        assert_close(actual, wanted, tolerance)


class Rewritten:
    def __init__(self, function, is_tuning=False, layers=False, dynamic=None, fullgraph=True):
        """With `layers`, the pass for whole layers goes first, and its reports go to `layer_reports`."""
        self.layer_reports = []
        self.function, self.reports, self.code = function, [], ""

        def compiler(module, _):
            FusionPass(is_tuning, self.reports.append)(module.graph)
            module.graph.lint()
            module.recompile()
            self.code += module.code
            return make_boxed_func(module)

        partition = functools.partial(min_cut_rematerialization_partition, compiler="inductor")
        backend = aot_autograd(
            fw_compiler=compiler,
            decompositions=select_decomp_table(),
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )

        def with_layers(module, inputs):
            self.layer_reports.append(fuse_layers(module, (None, False, None), None))
            module.graph.lint()
            return backend(module, inputs)

        torch.compiler.reset()
        self.compiled = torch.compile(
            function, backend=with_layers if layers else backend, fullgraph=fullgraph, dynamic=dynamic
        )

    def check(self, *arguments):
        """Compares with eager mode, and returns the report of each graph so far."""
        assert_same_results(self.compiled, self.function, *arguments)
        print(*self.reports, sep="\n")
        return self.reports


def check(function, *arguments):
    return Rewritten(function).check(*arguments)
