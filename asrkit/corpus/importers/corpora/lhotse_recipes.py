"""Any corpus that lhotse can prepare, by its name."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError, suggestion
from asrkit.core.fingerprint import fingerprint
from asrkit.corpus.importers.lines import raise_if_machine_failure


def _by_hand(name: str) -> str:
    command = name.lower().replace("_", "-")
    return f"Run `lhotse prepare {command}` yourself, and give the folder of its manifests."


def _recipe(name: str) -> Callable[..., object]:
    """Return lhotse's function for a corpus, if it needs no more than the corpus's folder."""
    from lhotse import recipes

    known = [each.removeprefix("prepare_") for each in dir(recipes) if each.startswith("prepare_")]
    plain_name = name.lower().replace("-", "_")
    if plain_name not in known:
        raise AsrkitError(
            f'lhotse has no corpus "{name}".{suggestion(plain_name, known)} It has: {", ".join(known)}.'
        )
    function = getattr(recipes, f"prepare_{plain_name}")
    parameters = inspect.signature(function).parameters
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    paths = [key for key in required if key != "output_dir"]
    if len(paths) > 1 or "output_dir" not in parameters:
        raise AsrkitError(f"lhotse needs more than one path for {name}: {', '.join(paths)}. {_by_hand(name)}")
    return function


def prepared_by_lhotse(name: str, corpus: Path, work: Path) -> Path:
    """Return a folder of the corpus's manifests. They are made once, under `work`."""
    folder = work / f"{name}-{fingerprint(str(corpus.absolute()))}"
    if folder.is_dir():
        return folder
    prepare = _recipe(name)
    with atomic_path(folder) as partial:
        partial.mkdir()
        try:
            prepare(corpus.absolute(), output_dir=partial)
        except Exception as error:  # each of lhotse's recipes fails in its own way
            raise_if_machine_failure(error)
            raise AsrkitError(
                f"{corpus}: lhotse cannot prepare it as {name} ({error!r}). {_by_hand(name)}"
            ) from None
        if not any(partial.iterdir()):
            raise AsrkitError(
                f"{corpus}: lhotse finds nothing of {name} there. Give the corpus's own folder."
            )
    return folder
