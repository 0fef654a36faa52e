"""Feature settings that earlier releases stored."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def upgrade_feature_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the feature settings of a data folder, a checkpoint or an export in today's form."""
    return {"resampler": "lhotse", **stored}


def feature_settings_to_fingerprint(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that go into the names of feature shards.

    Releases before the `resampler` field always used lhotse's filter. Leaving that value out keeps their shards valid.
    """
    return {key: value for key, value in settings.items() if (key, value) != ("resampler", "lhotse")}
