"""Any corpus that lhotse can prepare, by its name."""

from __future__ import annotations

import inspect
from pathlib import Path

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError, suggestion
from asrkit.core.fingerprint import fingerprint


def prepared_by_lhotse(name: str, corpus: Path, work: Path) -> Path:
    """Return a folder of the corpus's manifests. They are made once, under `work`."""
    folder = work / f"{name}-{fingerprint(str(corpus.absolute()))}"
    if folder.is_dir():
        return folder
    from lhotse import recipes

    known = [each.removeprefix("prepare_") for each in dir(recipes) if each.startswith("prepare_")]
    if (plain := name.lower().replace("-", "_")) not in known:
        raise AsrkitError(
            f'lhotse has no corpus "{name}".{suggestion(plain, known)} It has: {", ".join(known)}.'
        )
    function = getattr(recipes, f"prepare_{plain}")
    parameters = inspect.signature(function).parameters
    needed = [key for key, each in parameters.items() if each.default is each.empty and key != "output_dir"]
    by_hand = (
        f"Run `lhotse prepare {plain.replace('_', '-')}` yourself, and give the folder of its manifests."
    )
    if len(needed) > 1 or "output_dir" not in parameters:
        raise AsrkitError(f"lhotse needs more than one path for {name}: {', '.join(needed)}. {by_hand}")
    with atomic_path(folder) as partial:
        partial.mkdir()
        try:
            function(corpus.absolute(), output_dir=partial)
        except Exception as error:  # each of lhotse's recipes fails in its own way
            raise AsrkitError(
                f"{corpus}: lhotse cannot prepare it as {name} ({error!r}). {by_hand}"
            ) from None
        if not any(partial.iterdir()):
            raise AsrkitError(
                f"{corpus}: lhotse finds nothing of {name} there. Give the corpus's own folder."
            )
    return folder
