"""`torch.compile(model, backend="gemmsmith")`: Inductor, with a pass that takes the products out of its graphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import config, list_mode_options, list_options
from torch._inductor.compile_fx import compile_fx

from gemmsmith import _tuning
from gemmsmith.torch._compiler.contest import HOOK
from gemmsmith.torch._compiler.fusion_pass import FusionPass
from gemmsmith.torch._compiler.layer_pass import fuse_layers
from gemmsmith.torch._ops.modes import check_options

_CALL = 'torch.compile(backend="gemmsmith")'


class Backend:
    """What the entry point names. PyTorch passes on `mode` and `options`."""

    __name__ = "gemmsmith"

    def __call__(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str = "default",
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        settings = {key.replace("-", "_"): value for key, value in (options or {}).items()}
        report = settings.pop("report", None)
        if report is not None and not callable(report):
            raise TypeError(
                f"{_CALL}: the option 'report' is {report!r}, but must be a function of a string. Pass print."
            )
        own = settings.pop("precision", None), settings.pop("batch_invariant", False), settings.pop("max_sms", None)
        check_options(_CALL, *own)
        takes_layers = settings.pop("fuse_layers", None)
        if not isinstance(takes_layers, bool | None):
            raise TypeError(f"{_CALL}: the option 'fuse_layers' is {takes_layers!r}, but must be True, False or None.")
        if settings and (unknown := settings.keys() - {*list_options(), HOOK}):
            raise ValueError(
                f"{_CALL}: {min(unknown)!r} is not an option. Pass 'report', 'fuse_layers', 'precision', "
                "'batch_invariant', 'max_sms', or any of torch._inductor.list_options()."
            )
        settings = {**list_mode_options(mode), **settings}
        if takes_layers or (takes_layers is None and _tuning.is_on()):
            rivals = None if takes_layers else {**settings, HOOK: FusionPass(True, options=own)}
            if (text := fuse_layers(module, own, rivals)) and report is not None:
                report(text)
        settings[HOOK] = FusionPass(_tuning.is_on(), report, settings.get(HOOK, getattr(config, HOOK)), own)
        compiled: Any = compile_fx(module, inputs, config_patches=settings)
        return compiled  # type: ignore[no-any-return]

    def reset(self) -> None:
        """Frees the CUDA graphs, when `torch.compiler.reset` asks."""
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


backend = Backend()
