"""Llama 4's experts, which lack transformers' interface. The model has two stacks, and a checkpoint may have MLPs."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers.quantizers.base import SequentialLlama4TextExperts

import gemmsmith as gs
from gemmsmith.hf._experts import weight_of
from gemmsmith.hf._modules import options_of


def is_stacked(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def stacked_forward(module: Any, hidden_states: torch.Tensor) -> Any:
    """For compressed stacks. Each expert has an equal share of the rows."""
    x, options = hidden_states.view(module.num_experts, -1, module.hidden_size), options_of(module, hidden_states)
    gate, up = gs.matmul(x, weight_of(module, "gate_up_proj"), **options).chunk(2, -1)
    return gs.matmul(up * module.act_fn(gate), weight_of(module, "down_proj"), **options).flatten(0, 1)


def separate_experts(model: Any, keys: Iterable[str]) -> bool:
    """Makes an MLP of each expert that is stored as one, as transformers does. Whether there was any."""
    stems = {found[1] for key in keys if (found := re.search(r"(layers\.\d+\.feed_forward\.experts)\.\d+\.", key))}
    stacked = [path for path, module in model.named_modules() if is_stacked(module)]
    paths = [path for path in stacked if path.endswith(tuple(stems))]
    for path in stacked:
        model.get_submodule(path).is_transposed = True
    for path in paths:
        with torch.device("meta"):
            model.set_submodule(path, SequentialLlama4TextExperts(model.config.get_text_config()))
    return bool(paths)


def stack_experts(model: Any, parameters: Iterable[str]) -> None:
    """Gives the model its stacks back, frozen and with the real values, where these ends of names ask for one."""
    ends = tuple(f".{name}" for name in parameters)
    for path, experts in list(model.named_modules()):
        names = f".{path}.gate_up_proj", f".{path}.down_proj"
        if isinstance(experts, SequentialLlama4TextExperts) and any(name.endswith(ends) for name in names):
            from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

            with torch.device("meta"):
                stacked = Llama4TextExperts(experts[0].config).train(experts.training)
            gate_up = [torch.cat((x.gate_proj.weight.data, x.up_proj.weight.data)).T for x in experts]
            down = [x.down_proj.weight.data.T for x in experts]
            stacked.gate_up_proj = torch.nn.Parameter(torch.stack(gate_up), requires_grad=False)
            stacked.down_proj = torch.nn.Parameter(torch.stack(down), requires_grad=False)
            model.set_submodule(path, stacked)
