"""Checks and times many contenders at once. One that is absent or fails is recorded, and the others go on."""

import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import timing
import torch
from results import OURS, Row
from torch import Tensor
from verify import verify, wrong_rows
from workloads import Options


@dataclass(frozen=True)
class Entrant:
    """Both functions are called only if the entrant takes part, so that nothing is prepared in vain."""

    contender: Callable[[], timing.Contender]
    # The right result for the first argument set. A contender that computes nothing has none.
    expected: Callable[[], Tensor] | None = None
    count_wrong: Callable[[Tensor, Tensor], int] = wrong_rows


@dataclass(frozen=True)
class Comparison:
    """The entrants of one row. The others are under the headings of their columns."""

    ours: str
    peers: Mapping[str, str] = field(default_factory=dict)
    context: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    times: dict[str, float]
    # Why each other entrant has no time.
    absent: dict[str, str]

    def row(self, name: str, comparison: Comparison, config: str, flops: int) -> Row:
        """A row can do without a peer, but not without any of gemmsmith's own times."""
        entrants = [comparison.ours, *comparison.peers.values(), *comparison.context.values()]
        absent = {entrant: self.absent[entrant] for entrant in entrants if entrant in self.absent}
        if failed := [entrant for entrant in absent if entrant.startswith(OURS)]:
            raise RuntimeError(f"{failed[0]}: {absent[failed[0]]}")
        peers, context = (
            {heading: self.times[entrant] for heading, entrant in others.items() if entrant in self.times}
            for others in (comparison.peers, comparison.context)
        )
        return Row(name, config, self.times[comparison.ours], peers, context, flops, absent=absent)


def hold(
    entrants: Mapping[str, Entrant], sets: Sequence[timing.ArgumentSet], timer: timing.Timer, options: Options
) -> Outcome:
    contenders, absent = {}, {}
    for name, entrant in entrants.items():
        if options.without and re.search(options.without, name):
            absent[name] = "left out on request"
            continue
        try:
            contenders[name] = _checked(name, entrant, sets[0])
        except ModuleNotFoundError as error:
            absent[name] = f"{str(error.name).partition('.')[0]} is not installed"
        except Exception as error:
            traceback.print_exc(limit=-2)
            absent[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    return Outcome(timer(contenders, sets) if contenders else {}, absent)


def _checked(name: str, entrant: Entrant, arguments: timing.ArgumentSet) -> timing.Contender:
    contender = entrant.contender()
    first = contender(*arguments)
    if entrant.expected:
        # The next result is likely to get this memory, where what an earlier call wrote would hide what it does not.
        first.fill_(torch.nan)
        del first
        verify({name: contender}, arguments, entrant.expected(), count_wrong=entrant.count_wrong)
    return contender


def by_name(*names: str) -> dict[str, str]:
    """For a `Comparison` whose headings are the entrants' own names."""
    return {name: name for name in names}


def copies(tensors: Sequence[Tensor], count: int) -> list[Sequence[Tensor]]:
    return [tensors, *([tensor.clone() for tensor in tensors] for _ in range(count - 1))]


def untimed(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Converts each input once. A timer passes through all the inputs before it captures any call."""
    return cache(convert)
