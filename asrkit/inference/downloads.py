"""The files of a Hugging Face model, in a folder or on the hub. Every family of models gets its files here.

A model on the hub goes to Hugging Face's own cache, and stays at the revision that is there. So a model that has been
downloaded needs no network. Nothing here imports torch.
"""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_json
from asrkit.core.cache import cached, user_cache_folder
from asrkit.core.errors import AsrkitError, machine_failure
from asrkit.core.machine import available_memory
from asrkit.core.progress import progress, readable_size
from asrkit.core.textfile import read_json

_SAFETENSORS = (["model.safetensors"], ["model-*-of-*.safetensors", "model.safetensors.index.json"])
_TORCH_FILES = (["pytorch_model.bin"], ["pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"])
"""The forms of the weights, whole or in shards. Only the first that a model has is downloaded."""
_log = logging.getLogger(__name__)


@contextmanager
def _hub(name: str) -> Iterator[Any]:
    """Yield the hub's client, and turn its errors about the model `name` into one line."""
    not_local = f"{name} is no export, exp/ folder or checkpoint"
    try:
        import huggingface_hub as hub
    except ImportError:
        raise AsrkitError(
            f"{not_local}. If it names a Hugging Face model, install asrkit's extra huggingface."
        ) from None
    hub.logging.set_verbosity_error()
    try:
        yield hub
    except Exception as error:  # the errors of the client and of its transports share no other base
        if isinstance(error, AsrkitError) or machine_failure(error):
            raise
        cause = error.__cause__ if isinstance(error, hub.errors.LocalEntryNotFoundError) else None
        cause = cause or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise AsrkitError(
                f"{not_local}, and Hugging Face does not serve it (HTTP {status}). Check the name. For a private "
                "or gated model, get access on its page, and run: hf auth login"
            ) from None
        reason = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
        raise AsrkitError(
            f"{name} cannot be downloaded: {reason}. Check the connection and run the command again, or give a "
            "folder that holds the model."
        ) from None


def _folder(name: str) -> Path:
    """Return the folder that has the model's config.json, which is downloaded if necessary."""
    if Path(name).is_dir():
        return Path(name)
    with _hub(name) as hub:
        path = hub.try_to_load_from_cache(name, "config.json")
        if not isinstance(path, str):
            hub.model_info(name)  # it fails at once, where a download would retry for half a minute
            path = hub.hf_hub_download(name, "config.json", tqdm_class=_progress_bar(name))
    return Path(path).parent


def _progress_bar(name: str) -> Any:
    return lambda total=None, initial=0, **_: progress(
        None, f"downloading {name}", total, "B", initial=initial, unit_scale=True
    )


def _list_files(name: str) -> dict[str, int]:
    """Return the size in bytes of each file at the top of the model's folder or repository."""
    folder = _folder(name)
    present = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    if Path(name).is_dir():
        return present

    def write_listing(path: Path) -> None:
        with _hub(name) as hub:
            entries = hub.list_repo_tree(name, revision=folder.name)
            sizes = {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
        write_json(path, sizes)

    try:
        inputs = {"name": name, "commit": folder.name}
        return read_json(cached(user_cache_folder() / "hub-files.json", inputs, write_listing))
    except AsrkitError:
        if not any(_matching(present, form) for form in _SAFETENSORS + _TORCH_FILES):
            raise
        return present  # another program downloaded the model, and the hub is out of reach


def _matching(files: dict[str, int], patterns: Sequence[str]) -> dict[str, int]:
    return {file: size for file, size in files.items() if any(fnmatchcase(file, each) for each in patterns)}


def _download(name: str, files: dict[str, int]) -> Path:
    folder = _folder(name)
    missing = [file for file in sorted(files, key=files.__getitem__) if not (folder / file).is_file()]
    if not missing:
        return folder
    needed = sum(files[file] for file in missing)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise AsrkitError(
            f"{name} is a download of {readable_size(needed)}, and {folder.parents[2]} has {readable_size(free)} "
            "free. Free some space, or set HF_HOME to a folder on another disk."
        )
    _log.info(f"downloading {readable_size(needed)} of {name} to {folder.parents[2]}")
    with _hub(name) as hub:
        for file in missing:
            hub.hf_hub_download(name, file, revision=folder.name, tqdm_class=_progress_bar(file))
    return folder


def fetch_config(name: str) -> Any:
    """Return the contents of the model's config.json. No other file is downloaded."""
    return read_json(_folder(name) / "config.json")


def fetch_files(name: str, patterns: Sequence[str]) -> Path:
    """Return the model's folder, with those of its files that match a pattern such as "*.json"."""
    return _download(name, _matching(_list_files(name), patterns))


def fetch_weights(
    name: str, patterns: Sequence[str] = (), bytes_per_parameter: float = 4, or_torch_files: bool = False
) -> list[Path]:
    """Return the model's safetensors files. The files that match `patterns` are then in the same folder.

    A model is refused, before the download, if it would not fit in memory with `bytes_per_parameter` for each weight.
    With `or_torch_files`, a model without safetensors gives its pytorch_model.bin, to be read with `weights_only`.
    """
    files = _list_files(name)
    forms = [*_SAFETENSORS, *(_TORCH_FILES if or_torch_files else ())]
    weights = next(filter(None, (_matching(files, form) for form in forms)), None)
    if weights is None:
        raise AsrkitError(f"{name} has no model.safetensors. Save the model with transformers.")
    config = fetch_config(name)
    stored_bytes = 2 if (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16") else 4
    needed = sum(weights.values()) / stored_bytes * bytes_per_parameter
    if needed > available_memory():
        raise AsrkitError(
            f"{name} needs about {readable_size(needed)} of memory, and this machine has "
            f"{readable_size(available_memory())}. Give a smaller model."
        )
    folder = _download(name, weights | _matching(files, patterns))
    return [folder / file for file in sorted(weights) if not file.endswith(".json")]


def folder_with(folder: Path, *files: str) -> Path | None:
    """Return the folder or its parent, whichever has one of `files`.

    Hugging Face's Trainer keeps the tokenizer in the parent of its checkpoints.
    """
    candidates = (folder, folder.resolve().parent)
    return next((each for each in candidates if any((each / file).is_file() for file in files)), None)
