"""Typed settings: nested frozen dataclasses, filled from one flat namespace of keys.

A key is a field's name, wherever its dataclass is nested, so each part keeps its own settings and the
user still types `--num-epochs`. A `variant` field holds one of several dataclasses, chosen by another
key; only the chosen one's keys exist.
"""

from asrkit.core.settings.building import build_settings, flatten, leaves, restore_settings, variant_keys
from asrkit.core.settings.fields import bounded, named, variant
from asrkit.core.settings.values import Given, as_path
from asrkit.core.settings.yaml_files import read_yaml_settings

__all__ = [
    "Given",
    "as_path",
    "bounded",
    "build_settings",
    "flatten",
    "leaves",
    "named",
    "read_yaml_settings",
    "restore_settings",
    "variant",
    "variant_keys",
]
