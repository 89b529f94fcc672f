"""Takes a case to GPUs other than Hopper, whether they are real, emulated or only compiled for."""

import contextlib
import os
import re
import zlib

import gemmsmith as gs

HOPPER = "sm_90"
# By level of instructions, within which architectures share their kernels.
LEVELS = (("sm_80", "sm_86"), ("sm_89",), ("sm_100", "sm_110", "sm_120"))
ARCHITECTURES = tuple(name for level in LEVELS for name in level)
# It stands for a later GPU, whose kernels the driver compiles from PTX.
UNKNOWN = "sm_130"

# Only these have the registers for promoted sums, default float32 and sparse operands.
SMALL_TILES = ("16x64-w1x4", "32x128-w1x4", "64x64-w2x2", "64x128-w2x2", "128x128-w2x4")
TILES = (*SMALL_TILES, "128x128-w2x2", "128x256-w2x4", "256x128-w4x2")
BLACKWELL_TILES = tuple(f"{rows}x{columns}" for rows in (128, 256) for columns in (32, 64, 128, 256))
STRATEGY = re.compile(r"-(?:split\d+|dynamic|static|loadgather|copygather)")


def emulated_by_environment():
    return os.environ.get("GEMMSMITH_EMULATE", "")


@contextlib.contextmanager
def emulating(architecture):
    try:
        gs._native._emulate(architecture)
        yield
    finally:
        gs._native._emulate(emulated_by_environment())


def as_portable(config, tile=None):
    """A config with the same strategy. Without a tile, the planner picks one."""
    return "-".join(filter(None, ("portable", tile))) + "".join(STRATEGY.findall(config))


def own_configs(case, architecture):
    """The kernels that only this architecture has, which come first for every case that they accept."""
    config = case.config or ""
    pick = zlib.crc32(repr((config, case.epilogue, case.a.dtype, case.weights[0].dtype)).encode())
    words = "".join(word for word in STRATEGY.findall(config) if "split" not in word)
    if architecture in ("sm_100", "sm_103"):
        return [f"blackwell-{BLACKWELL_TILES[pick % len(BLACKWELL_TILES)]}{words}", f"blackwell{words}"]
    scaled = f"portable-blockscaled-{SMALL_TILES[pick % len(SMALL_TILES)]}{''.join(STRATEGY.findall(config))}"
    return [scaled, "portable-blockscaled"] if architecture in ("sm_120", "sm_121") else []


def configs_to_try(case, architecture):
    """What stands for a case's config, best first. A Hopper tile becomes any portable one that the planner accepts.

    Which comes first depends only on what sets kernels apart anyway. So cases that share a kernel on Hopper share one
    here too, and yet each level of instructions takes them through another tile.
    """
    config, fallback = case.config or "", [None] * case.config_is_optional
    is_portable = bool(re.match(r"portable-\d", config))
    if architecture == HOPPER or not (is_portable or config.startswith(("hopper-", "narrow"))):
        return [case.config, *fallback]
    kernel = (STRATEGY.sub("", config), case.epilogue, case.a.dtype, case.weights[0].dtype)
    level = next((index for index, names in enumerate(LEVELS) if architecture in names), len(LEVELS))
    first = zlib.crc32(repr(kernel).encode()) + 3 * level
    # Both steps are coprime to the number of tiles. This one spreads what the large tiles refuse over the small ones.
    tiles = [TILES[(first + 5 * step) % len(TILES)] for step in range(len(TILES))]
    return [*[config] * is_portable, *(as_portable(config, tile) for tile in tiles), *fallback]


def first_accepted(case, architecture, explain):
    """The first of `configs_to_try` that `explain`, a function of a config, does not refuse, and its explanation."""
    *others, last = *own_configs(case, architecture), *configs_to_try(case, architecture)
    for config in filter(None, others):
        try:
            return config, explain(config)
        except ValueError as refusal:
            if config not in str(refusal):
                raise
    return last, explain(last)
