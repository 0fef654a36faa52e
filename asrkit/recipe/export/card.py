"""An export's README.md: a model card with its origin, licence, data and WER, and how to run each of its forms.

It names no folder of the user's. Its header is that of Hugging Face's cards, so the hub reads it, and so does the
export of any model that is fine-tuned from this one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from asrkit.core.atomic import write_lines
from asrkit.core.checkpoint import peek_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.inference.downloads import fetch_files
from asrkit.inference.exported import HUGGING_FACE, ONNX_FILES
from asrkit.inference.locating import choose_checkpoint, locate_model
from asrkit.scoring.error_rates import ErrorCounts

CARD = "README.md"
SHERPA_ONNX = "sherpa-onnx"
_MOST_ANCESTORS = 20


class Provenance(NamedTuple):
    """The model that an export copies, or was fine-tuned from."""

    name: str
    hub_name: str | None = None
    """That of the open model behind it."""
    licence: str | None = None
    datasets: Sequence[str] = ()


def _words(value: object) -> list[str]:
    """Return the names in a field of a header. The card is another's text, so anything else is dropped."""
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str) and re.fullmatch(r"\w[\w ./+-]*", each)]


def _read_header(model: str) -> Mapping[str, Any]:
    with suppress(AsrkitError, OSError, yaml.YAMLError):  # the new card then says that the licence is unknown
        text = read_text(fetch_files(model, [CARD]) / CARD)
        if (found := re.match(r"---\s*\n(.*?)\n---", text, re.DOTALL)) and isinstance(
            header := yaml.safe_load(found[1]), dict
        ):
            return header
    return {}


def find_origin(model: Path) -> Provenance:
    """Return what the card of `model` says. For a run of train.py, follow its --init-from to a model with a card."""
    name = model.name
    for step in range(_MOST_ANCESTORS):
        location = locate_model(model)
        if location is None:
            break
        if location.kind in ("huggingface", "export"):
            header = _read_header(location.name)
            is_on_hub = not location.path.exists()
            hub_names = [location.name] if is_on_hub else _words(header.get("base_model"))
            return Provenance(
                location.name if is_on_hub and not step else name,
                next(iter(hub_names), None),
                next(iter(_words(header.get("license"))), None),
                _words(header.get("datasets")),
            )
        with suppress(AsrkitError):
            path = (
                location.path if location.kind == "checkpoint" else choose_checkpoint(location.path, "best")
            )
            if earlier := peek_checkpoint(path).get("settings", {}).get("init_from"):
                model = Path(earlier)
                continue
        break
    return Provenance(name)


def _origin_lines(origin: Provenance | None, is_trained: bool) -> Iterator[str]:
    if origin is None:
        yield "It was trained from scratch. Its licence is its owner's choice, within the licences of its data."
        return
    source = f"`{origin.name}`"
    if origin.hub_name:
        link = f"[{origin.hub_name}](https://huggingface.co/{origin.hub_name})"
        source = link if origin.hub_name == origin.name else f"{source}, which comes from {link}"
    yield (
        f"It was fine-tuned from {source}."
        if is_trained
        else f"It is {source}, converted and not trained further."
    )
    if origin.licence:
        yield f"That model's licence is {origin.licence}. Its terms, such as giving credit, apply to this export."
    else:
        yield "That model's licence is unknown: no card that states one was found. Check it before you share this."


def _usage_lines(
    folder: Path, runs_onnx: bool, onnx_interface: str, pipeline_arguments: tuple[str, str]
) -> Iterator[str]:
    runtimes = [runtime for runtime, file in ONNX_FILES.items() if (folder / file).exists()]
    yield from ("In this folder:", "", "```bash", "asrkit transcribe . talk.wav")
    yield from (f"asrkit transcribe . talk.wav --runtime {runtime}" for runtime in runtimes if runs_onnx)
    if (folder / SHERPA_ONNX).exists():
        yield f"python {SHERPA_ONNX}/transcribe.py talk.wav --int8    # needs: pip install sherpa-onnx soundfile"
    yield "```"
    if any((folder / HUGGING_FACE).glob("*.safetensors")):
        to_build, to_call = pipeline_arguments
        yield from ("", "```python", "from transformers import pipeline", "")
        yield f'recognize = pipeline("automatic-speech-recognition", "{HUGGING_FACE}"{to_build})'
        yield from (f'print(recognize("talk.wav"{to_call})["text"])', "```")
    if runtimes:
        yield from ("", f"{onnx_interface} An `.int8.onnx` file is the same graph with 8-bit matrices.")


def write_card(
    folder: Path,
    origin: Provenance | None,
    training: Sequence[str],
    measured_on: str,
    errors: Mapping[str, ErrorCounts],
    onnx_interface: str,
    runs_onnx: bool = True,
    pipeline_arguments: tuple[str, str] = ("", ""),
    rate_name: str = "WER",
) -> None:
    """Write the card of the forms that are in `folder`.

    Args:
        training: lines on the data that asrkit trained it on, if it did.
        measured_on: a sentence about the set, or one that says how to measure the WER.
        errors: those of each form on that set.
    """
    header: dict[str, Any] = {"pipeline_tag": "automatic-speech-recognition"}
    data = list(training)
    if origin:
        header |= {
            "license": origin.licence,
            "base_model": origin.hub_name,
            "datasets": list(origin.datasets),
        }
        data.append(f"- The data of `{origin.name}`: {', '.join(origin.datasets) or 'not listed in a card'}")
    lines = ["---", yaml.safe_dump({key: value for key, value in header.items() if value}).strip(), "---", ""]
    lines += ["# An asrkit model", "", "## Origin and licence", "", *_origin_lines(origin, bool(training))]
    lines += [
        "",
        "## Data",
        "",
        *data,
        "",
        f"## {'Word error rate' if rate_name == 'WER' else rate_name.capitalize()}",
        "",
        measured_on,
    ]
    if origin and (origin.hub_name or not training):
        lines.append(
            f"An open model may have heard any public corpus, so its {rate_name} stands apart from results "
            "from scratch."
        )
    if errors:
        lines += ["", f"| Form | {rate_name} (%) | Errors | Words |", "|---|---|---|---|"]
        lines += [
            f"| {form} | {each.rate:.2f} | {each.errors} | {each.words} |" for form, each in errors.items()
        ]
    lines += [
        "",
        "## How to run it",
        "",
        *_usage_lines(folder, runs_onnx, onnx_interface, pipeline_arguments),
    ]
    write_lines(folder / CARD, lines)
