"""Where in a model each stored tensor belongs, by transformers' own rules, such as for Mixtral's w1, w2 and w3."""

import copy
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import rename_source_key


class Place(NamedTuple):
    """A parameter or buffer of the model, and which piece of it a stored tensor is."""

    parameter: str
    rule: Any = None
    """transformers' converter, if the tensor is not stored as the model has it."""
    part: int = 0
    """Which of the rule's sources it is."""
    number: int | None = None
    """Which it is of a source that is many tensors, such as one for each expert."""

    @property
    def parts(self) -> int:
        return len(self.rule.source_patterns) if self.rule else 1

    @property
    def stacks_experts(self) -> bool:
        """Whether the rule only stacks a matrix of each expert, or puts two such stacks side by side."""
        steps = [(type(x).__name__, getattr(x, "dim", None)) for x in self.rule.operations] if self.rule else []
        return self.parts <= 2 and steps == [("MergeModulelist", 0), ("Concatenate", 1)][: self.parts]


class Places:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [rule for rule in rules if not hasattr(rule, "operations")]
        self._converters = [rule for rule in rules if hasattr(rule, "operations")]
        self._by_pattern = {pattern: rule for rule in self._converters for pattern in rule.source_patterns}
        self._model, self.state = model, model.state_dict(keep_vars=True)

    def _renamed(self, key: str, renamings: list[Any], converters: list[Any]) -> Any:
        return rename_source_key(key, renamings, converters, self._model.base_model_prefix, self.state)

    def name_of(self, key: str) -> str:
        """In the model's terms, whether or not the model has it."""
        return str(self._renamed(key, self._renamings, [])[0])

    def of(self, key: str) -> Place | None:
        name, pattern = self._renamed(key, self._renamings, self._converters)
        if name not in self.state and key in self.state:
            name, pattern = self._renamed(key, [], [])
        if name not in self.state or pattern is None:
            return Place(name) if name in self.state else None
        rule, numbers = self._by_pattern[pattern], re.findall(r"[._](\d+)(?=\.)", key)
        number = int(numbers[-1]) if "*." in pattern and numbers else None
        return Place(name, rule, rule.source_patterns.index(pattern), number)

    def arranged(self, pieces: Iterable[tuple[Place, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """What transformers makes of the pieces of one parameter. A rule may also split them into several."""
        pieces = list(pieces)
        first = pieces[0][0]
        if first.rule is None:
            return {first.parameter: pieces[0][1]}
        rule = copy.deepcopy(first.rule)
        for place, tensor in pieces:
            rule.add_tensor(first.parameter, first.parameter, rule.source_patterns[place.part], tensor)
        results = rule.convert(first.parameter, model=self._model, config=self._model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}
