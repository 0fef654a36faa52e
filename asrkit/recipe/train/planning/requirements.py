"""Settings that act only beside another one. Given without it, they are an error and never a silent switch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import Given

_ONE_CYCLE = ("schedule", ("one_cycle",))
_LFMMI = ("loss", ("mmi",))
_REQUIREMENTS: dict[str, tuple[str, tuple[str, ...]]] = {
    "lr_factor": ("schedule", ("noam",)),
    **dict.fromkeys(["max_lr", "pct_start", "div_factor", "final_div_factor"], _ONE_CYCLE),
    "momentum": ("optimizer", ("sgd",)),
    **dict.fromkeys(["betas", "eps"], ("optimizer", ("adam", "adamw", "noam", "muon"))),
    **dict.fromkeys(["den_scale", "learn_p", "p_file", "use_pruned_intersect", "den_beam"], _LFMMI),
    "threshold": ("sync", ("compress", "asp")),
    "tau": ("sync", ("easgd", "easgd_0")),
    "powersgd_rank": ("sync", ("powersgd",)),
    **dict.fromkeys(["left_context_ms", "train_chunks_ms"], ("streaming", ("true",))),
}
"""For each such setting: the other one, and the values of that under which it acts."""
_BUILT_IN_OPTIMIZERS = ("adam", "adamw", "noam", "muon", "sgd")


def check_requirements(
    settings: Mapping[str, Any], defaults: Mapping[str, Any], given: Mapping[str, Given]
) -> None:
    """Refuse a setting that was given another value than its default, and would do nothing.

    A file's setting passes if a flag or a later file has replaced what it needs, as `--loss ctc` does.
    """
    for key, (other, values) in _REQUIREMENTS.items():
        if key not in given or key not in settings or settings[key] == defaults[key]:
            continue
        value = str(settings[other]).lower()
        is_replaced = other in given and given[other].depth < given[key].depth
        is_a_plugins = other == "optimizer" and value not in _BUILT_IN_OPTIMIZERS
        if not (value in values or is_replaced or is_a_plugins):
            flag = "--" + other.replace("_", "-")
            raise AsrkitError(
                f"{given[key].place}: {key} does nothing with {other} {value}. Add {flag} {values[0]}, or leave it out."
            )
