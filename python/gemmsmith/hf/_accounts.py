"""Matches a checkpoint with a model that is still empty, and refuses it unless nothing is left over on either side."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from transformers.pytorch_utils import Conv1D

from gemmsmith.hf._checkpoint import Checkpoint, listed, type_name
from gemmsmith.hf._places import Place, Places
from gemmsmith.hf._readers import plain_name
from gemmsmith.hf._readers.reader import Entry, Reader, refuse_incomplete
from gemmsmith.hf._readers.scaled import scale_keys
from gemmsmith.hf._schemes import Layer
from gemmsmith.hf._stored import Stored, real_values

# Constants that older versions of transformers saved, and that models now compute.
_CONSTANTS = r"\.inv_freq$|(^|\.)position_ids$|\.masked_bias$"
_OTHER_MODEL = "Check that its config.json belongs to it"


class Piece(NamedTuple):
    """A stored tensor that is a parameter or a part of one."""

    key: str
    place: Place
    files: Checkpoint
    stored: Stored | None = None
    """If it is quantized."""
    is_turned: bool = False
    """Whether the model has the transpose."""

    @property
    def tensor(self) -> torch.Tensor:
        """With no values."""
        return self.files[self.key]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its real values, as the model has them."""
        if self.stored is None:
            return tuple(self.tensor.shape)
        shape = self.stored.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_turned else shape

    def real(self, dtype: torch.dtype) -> torch.Tensor:
        if self.stored is None:
            return self.files.read(self.key).to(dtype)
        weight = real_values(self.stored.read(torch.device("cpu")), self.stored.order, dtype)
        return weight.mT if self.is_turned else weight


def refuse_missing(names: Iterable[str]) -> None:
    if names := sorted(names):
        raise ValueError(
            f"load_model: the checkpoint has nothing for {listed(names)}, which would stay random. {_OTHER_MODEL}, "
            "and that all its shards are there. To train new parameters, use from_pretrained and then swap_mlps."
        )


def refuse_left_over(keys: Sequence[str]) -> None:
    if keys:
        raise ValueError(
            f"load_model: the model has no place for the checkpoint's {listed(keys)}. {_OTHER_MODEL}. "
            "If the model is right without them, remove them from the files, or use from_pretrained."
        )


def refuse_shape(key: str, shape: Sequence[int], wanted: Sequence[int]) -> NoReturn:
    raise ValueError(
        f"load_model: '{key}' holds a weight of {tuple(shape)}, but the config asks for {tuple(wanted)}. "
        f"{_OTHER_MODEL}."
    )


class Accounts:
    """`pieces` has what the checkpoint holds for each parameter and buffer."""

    def __init__(self, model: Any, files: Checkpoint, places: Places) -> None:
        self._model, self._files, self._places = model, files, places
        self.pieces: dict[str, list[Piece]] = collections.defaultdict(list)
        self._names: dict[str, str] = {}
        self._bare: list[str] = []
        """The weights in floats that have no scale, though the config asks for their layers."""
        for key in files.unclaimed():
            name, place = key, places.of(key)
            if place is None and not files[key].is_floating_point() and (plain := plain_name(key)):
                place = places.of(name := plain)
            if place is not None:
                files.claim(key)
                self._names[key] = name
                self.pieces[place.parameter].append(Piece(key, place, files))

    def claim_scales(self, reader: Reader | None, quantize_activations: bool) -> None:
        """Gives every quantized piece all that belongs to it. None of them reaches a parameter as it is."""
        for pieces in self.pieces.values():
            # A model's own rule may take the scales too, and apply them as it loads.
            keys = {piece.key for piece in pieces}
            if not any(keys.intersection(scale_keys(key)) for key in keys):
                pieces[:] = [self._with_scales(piece, reader, quantize_activations) for piece in pieces]
        for pattern in reader.unread if reader else ():
            for key in filter(re.compile(pattern).search, self._files.unclaimed()):
                self._files.claim(key)
        # Beside weights in 8 bits, one in floats is just not quantized. Beside others in floats, it has lost a scale.
        if self._bare and any(x.stored and x.stored.is_unrounded for pieces in self.pieces.values() for x in pieces):
            refuse_incomplete(self._bare[0], *scale_keys(self._bare[0]))

    def _with_scales(self, piece: Piece, reader: Reader | None, quantize_activations: bool) -> Piece:
        key, place, tensor, name = piece.key, piece.place, piece.tensor, self._names[piece.key]
        wanted = self._places.state[place.parameter]
        if not isinstance(wanted, torch.Tensor) or not wanted.is_floating_point() or wanted.itemsize == 1:
            return piece
        is_whole = not tensor.is_floating_point()
        is_narrow = tensor.itemsize == 1 and tensor.dtype != torch.bool
        is_coded = is_narrow or (is_whole and isinstance(wanted, torch.nn.Parameter))
        is_coded = is_coded or (reader is not None and reader.is_disguised(self._files, key))
        if is_coded and reader is None:
            raise ValueError(
                f"load_model: '{key}' is {type_name(tensor.dtype)}, but the config has no "
                "quantization_config to say what its values stand for. Restore that in config.json."
            )
        if reader is None or not (is_coded or (reader.is_frozen and not is_whole)):
            return piece
        path, _, leaf = place.parameter.rpartition(".")
        module = self._model.get_submodule(path)
        # A rule's pieces, a stack's matrices and a router were linear layers to whatever quantized them.
        is_router = is_coded and type(module).__name__.endswith(("Router", "Gate", "Gating"))
        was_linear = place.rule is not None or (leaf != "weight" and wanted.dim() == 3) or is_router
        classes = {x.__name__ for x in (torch.nn.Linear if was_linear else type(module)).__mro__}
        names = tuple(x.removesuffix(".weight") for x in (name, self._places.name_of(name)))
        layer = Layer(names, frozenset(classes))
        if not is_coded and not reader.asks_for(layer):
            return piece
        stored = reader.claim(Entry(self._files, key, name, layer, quantize_activations))
        if stored is None and name.endswith(".weight") and classes & {"Linear", "Embedding"}:
            self._bare.append(key)
        # A rule takes its pieces as they are stored.
        is_in_by_out = place.rule is None and (isinstance(module, Conv1D) or getattr(module, "is_transposed", False))
        return piece._replace(stored=stored, is_turned=stored is not None and stored.is_out_by_in and is_in_by_out)

    def _check_experts(self, parameter: str, pieces: list[Piece]) -> None:
        """transformers stacks whichever it finds, in their order."""
        first, (experts, rows, *columns) = pieces[0].place, self._places.state[parameter].shape
        found = {(x.place.part, x.place.number) for x in pieces}
        for part in range(first.parts):
            if missing := [e for e in range(experts) if (part, e) not in found]:
                raise ValueError(
                    f"load_model: the checkpoint lacks a weight of expert {missing[0]} for '{parameter}'. "
                    "Check that all its shards are there."
                )
        refuse_left_over([x.key for x in pieces if x.place.number not in range(experts)])
        for piece in pieces:
            if piece.shape != (wanted := (rows // first.parts, *columns)):
                refuse_shape(piece.key, piece.shape, wanted)

    def _filled_by(self, parameter: str, pieces: list[Piece]) -> list[str]:
        first, state = pieces[0], self._places.state
        seen: dict[Place, Piece] = {}
        for piece in pieces:
            other = first if piece.place.rule is not first.place.rule else seen.get(piece.place)
            if other is not None:
                raise ValueError(
                    f"load_model: both '{other.key}' and '{piece.key}' are stored for '{parameter}'. "
                    "Remove one of them from the files."
                )
            seen[piece.place] = piece
        if first.place.stacks_experts:
            self._check_experts(parameter, pieces)
            return [parameter]
        if not isinstance(state[parameter], torch.Tensor):  # A module's extra state.
            return [parameter]
        types = [torch.float32 if x.stored else x.tensor.dtype for x in pieces]
        empty = [(x.place, torch.empty(x.shape, dtype=t, device="meta")) for x, t in zip(pieces, types, strict=True)]
        try:
            results = self._places.arranged(empty)
        except Exception as error:  # The rules are the model's own code, and fail in any way.
            keys = listed([x.key for x in pieces])
            raise ValueError(f"load_model: '{parameter}' cannot be made of {keys}: {error}. {_OTHER_MODEL}.") from None
        for name, result in results.items():
            if name not in state:
                refuse_left_over([first.key])
            if result.shape != state[name].shape:
                refuse_shape(first.key, result.shape, state[name].shape)
        return list(results)

    def _missing(self, filled: set[str]) -> list[str]:
        """One of some tied parameters fills them all."""
        state, tied = self._places.state, self._model.all_tied_weights_keys
        source = {name: id(state.get(tied.get(name), state[name])) for name in state}
        sources, optional = {source[name] for name in filled}, self._model._keys_to_ignore_on_load_missing or ()
        return [x for x in state if source[x] not in sources and not any(re.search(p, x) for p in optional)]

    def _left_over(self, left_out: Iterable[str]) -> list[str]:
        patterns = [_CONSTANTS, *left_out, *(self._model._keys_to_ignore_on_load_unexpected or ())]
        computed = {name for name, _ in self._model.named_buffers(remove_duplicate=False)}
        # The patterns are loose, so they never excuse what lies beside a weight that the model does take.
        layers = {name.removesuffix(".weight") for name in self._names.values() if name.endswith(".weight")}

        def is_excused(key: str) -> bool:
            name = self._places.name_of(key)
            if name in computed or f"{self._model.base_model_prefix}.{name}" in computed:
                return True
            return key.rpartition(".")[0] not in layers and any(re.search(p, x) for p in patterns for x in (key, name))

        return [key for key in self._files.unclaimed() if not is_excused(key)]

    def settle(self, left_out: Iterable[str]) -> None:
        """`left_out` has patterns of keys that the model is meant to do without."""
        counts = collections.Counter(x for name, pieces in self.pieces.items() for x in self._filled_by(name, pieces))
        refuse_left_over([self.pieces[name][0].key for name in self.pieces if counts[name] > 1])
        refuse_missing(self._missing(set(counts)))
        refuse_left_over(self._left_over(left_out))
