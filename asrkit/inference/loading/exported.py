"""Reading an export: one movable folder with all that a trained system needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asrkit.core.checkpoint import load_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import flatten, restore_settings
from asrkit.core.textfile import read_json
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.scorers.ngram import EXPORTED_FOLDER, NgramScorer
from asrkit.decoding.search.graph import DecodingGraph
from asrkit.decoding.search.graph_search import Scales, SearchConfig
from asrkit.inference.loading.neural_lms import exported_lm
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.inference.scorers import ScorerContext, build_scorers
from asrkit.inference.voice.speech_finder import AudioProfile
from asrkit.lang.lexicon.speller import Speller

FORMAT_VERSION = 2
"""Only an export that is searched as a transducer has version 2. A reader of version 1 would take it for CTC."""
DESCRIPTION = "export.json"
ONNX_FILES = {"onnx": "model.onnx", "onnx-int8": "model.int8.onnx"}
"""The file that each runtime runs."""


def chunk_file(whole_file: Path) -> Path:
    """Return the file of the streaming form of one of `ONNX_FILES`."""
    return whole_file.with_name(whole_file.name.replace("model", "chunk"))


def read_description(folder: Path) -> dict[str, Any]:
    """Return the contents of an export's `export.json`, if this release can read them."""
    description = read_json(folder / DESCRIPTION)
    if not isinstance(description, dict) or not isinstance(description.get("format_version"), int):
        raise AsrkitError(f"{folder / DESCRIPTION} was not written by asrkit export. Give another folder.")
    if description["format_version"] > FORMAT_VERSION:
        raise AsrkitError(f"{folder} was exported by a newer asrkit. Upgrade, or export it again.")
    return description


def describe_pipeline(pipeline: Pipeline, scorer_names: Sequence[str]) -> dict[str, Any]:
    """Return the entries of `export.json` from which `Export.pipeline` builds the same again."""
    scales = pipeline.scales
    search_scales = {name: scales.pop(name) for name in Scales._fields}
    if pipeline.joiner:
        search_scales["internal_lm_scale"] = scales.pop("internal_lm_scale")
    return {
        "format_version": FORMAT_VERSION if pipeline.joiner else 1,
        "search": flatten(pipeline.config),
        "prefix_beam": pipeline.prefix_beam,
        "scales": search_scales,
        "scorers": list(scorer_names),
        "num_paths": pipeline.num_paths,
        "rescoring": scales if scorer_names else None,
    }


class Export:
    """An export's model and speller. The graph, which is larger, is loaded only by `pipeline`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._description = read_description(folder)
        self._place = str(folder / DESCRIPTION)
        self.model = TrainedModel(load_checkpoint(folder / "model.pt"), str(folder / "model.pt"))
        self.speller = Speller.load(folder, self.model.token_set)
        self.model.check_tokens(self.speller.tokens, folder / "tokens.txt")

    def audio_profile(self) -> AudioProfile | None:
        """Return what the export says of its model's own audio. Those of the first release say nothing."""
        stored = self._description.get("audio")
        if stored is None:
            return None
        if not isinstance(stored, dict):
            names = ", ".join(field.name for field in dataclasses.fields(AudioProfile))
            raise AsrkitError(f'{self._place}: "audio" must hold the settings {names}. Correct it.')
        return restore_settings(AudioProfile, stored, self._place)

    def pipeline(self) -> Pipeline:
        """Return the export's graph, scales and scorers."""
        graph_path = self.folder / "graph.npz"
        if not graph_path.is_file():
            raise AsrkitError(f"{graph_path} is missing. Copy the whole export.")
        graph = DecodingGraph.load(graph_path)
        self.model.check_tokens(graph.tokens, graph_path)

        description = self._description
        try:
            search = restore_settings(SearchConfig, description["search"], self._place)
            scales = {name: float(description["scales"][name]) for name in Scales._fields}
            is_transducer = "internal_lm_scale" in description["scales"]
            if is_transducer:
                scales["internal_lm_scale"] = float(description["scales"]["internal_lm_scale"])
            rescoring = description["rescoring"] or {}
            scales |= {name: float(value) for name, value in rescoring.items()}
            # The first release had one scorer, and did not name it.
            names = list(description.get("scorers", ["lattice-ngram"] if rescoring else []))
            num_paths = max(1, int(description.get("num_paths", Pipeline.num_paths)))
            prefix_beam = max(0, int(description.get("prefix_beam", 0)))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise AsrkitError(
                f"{self._place}: a setting is missing or no number ({error}). Correct it."
            ) from None

        context = ScorerContext(
            self.model,
            graph,
            self.folder,
            lambda: NgramScorer(self.folder / EXPORTED_FOLDER, graph.words),
            lambda: exported_lm(self.folder, self.model.device),
        )
        scorers = build_scorers(names, context)
        joiner = self.model.joiner if is_transducer else None
        return Pipeline(graph, search, scales, scorers, num_paths, prefix_beam, self.model.token_lm, joiner)
