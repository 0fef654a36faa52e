"""Reading an export: one movable folder with all that a trained system needs."""

from __future__ import annotations

import dataclasses
import math
import zipfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrkit.core.errors import AsrkitError
from asrkit.core.mapped_arrays import map_arrays
from asrkit.core.settings import flatten, restore_settings
from asrkit.core.textfile import read_json
from asrkit.data.features import FeatureConfig
from asrkit.decoding.biasing.boosting import DEFAULT_PHRASE_SCALE
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.scorers.ngram import EXPORTED_FOLDER, NgramScorer
from asrkit.decoding.scorers.scorer import Scorer
from asrkit.decoding.search.graph_search import Scales, SearchConfig
from asrkit.decoding.search.joiner import Joiner
from asrkit.decoding.timed.calibration import WITH_LM
from asrkit.inference.scorers import NGRAM_SCORERS, ScorerContext, build_scorers
from asrkit.inference.vad.segmenter import AudioProfile, profile_by_vocabulary
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.lexicon.speller import Speller

if TYPE_CHECKING:
    from asrkit.inference.loading.trained_model import TrainedModel

FORMAT_VERSION = 2
"""Only an export that is searched as a transducer, or that lacks `CHECKPOINT`, has version 2."""
DESCRIPTION = "export.json"
CHECKPOINT = "model.pt"
GRAPH = "graph.npz"
JOINER = "joiner.npz"
WORD_LM = "lm.npz"
"""The graph's n-gram model, for adapting. Recognition does not read it."""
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
        "calibration": pipeline.fitted_calibration,
        "rescoring": scales if scorer_names else None,
    }


class Export:
    """Each part is loaded when it is first needed. Only `model`, and the scorers that use it, import torch."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._description = read_description(folder)
        self._place = str(folder / DESCRIPTION)

    @property
    def is_8_bit_only(self) -> bool:
        return CHECKPOINT not in self._description.get("files", [CHECKPOINT])

    @cached_property
    def model(self) -> TrainedModel:
        from asrkit.core.checkpoint import load_checkpoint
        from asrkit.inference.loading.trained_model import TrainedModel

        if self.is_8_bit_only:
            raise AsrkitError(
                f"{self.folder} holds only the 8-bit model, to fit its --max-size. Export again without that."
            )
        path = self.folder / CHECKPOINT
        model = TrainedModel(load_checkpoint(path), str(path))
        model.check_tokens(self.speller.tokens, self.folder / "tokens.txt")
        return model

    @cached_property
    def speller(self) -> Speller:
        return Speller.load(self.folder, self._description.get("token_set"))

    @property
    def features(self) -> FeatureConfig:
        return self._settings("features", FeatureConfig)

    @property
    def chunk_multiple(self) -> int:
        """The input frames of which a chunk holds a multiple; 0 if the model cannot stream."""
        return int(self._description.get("chunk_multiple", 0))

    @property
    def scorer_names(self) -> list[str]:
        # The first release had one scorer, and did not name it.
        unnamed = ["lattice-ngram"] if self._description.get("rescoring") else []
        return list(self._description.get("scorers", unnamed))

    def audio_profile(self) -> AudioProfile:
        """Return what the export says of its model's own audio. Those of the first release say nothing."""
        if self._description.get("audio") is None:
            return profile_by_vocabulary(self.speller)
        return self._settings("audio", AudioProfile)

    def phrase_scale(self) -> float:
        scale = self._description.get("phrase_scale", DEFAULT_PHRASE_SCALE)
        if not isinstance(scale, int | float) or not math.isfinite(scale):
            raise AsrkitError(f'{self._place}: "phrase_scale" is no number. Correct it.')
        return scale

    def _settings(self, key: str, kind: Any) -> Any:
        stored = self._description.get(key)
        if not isinstance(stored, dict):
            names = ", ".join(field.name for field in dataclasses.fields(kind))
            raise AsrkitError(f'{self._place}: "{key}" must hold the settings {names}. Correct it.')
        return restore_settings(kind, stored, self._place)

    def _required(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file():
            raise AsrkitError(f"{path} is missing. Copy the whole export.")
        return path

    def pipeline(self) -> Pipeline:
        """Return the export's graph, scales and scorers."""
        graph = DecodingGraph.load(self._required(GRAPH))
        if list(graph.tokens) != list(self.speller.tokens):
            raise AsrkitError(
                f"{self.folder / GRAPH} and the tokens.txt beside it do not belong together. Copy the whole export."
            )

        description = self._description
        try:
            search = restore_settings(SearchConfig, description["search"], self._place)
            scales = {name: float(description["scales"][name]) for name in Scales._fields}
            others = description["scales"] | (description["rescoring"] or {})
            scales |= {name: float(value) for name, value in others.items()}
            names = self.scorer_names
            num_paths = max(1, int(description.get("num_paths", Pipeline.num_paths)))
            prefix_beam = max(0, int(description.get("prefix_beam", 0)))
            calibration = tuple(map(float, description.get("calibration") or ()))
            if len(calibration) not in (0, len(WITH_LM)):
                raise ValueError("calibration")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise AsrkitError(
                f"{self._place}: a setting is missing or no number ({error}). Correct it."
            ) from None

        token_lm = self.model.token_lm if prefix_beam else None
        joiner = self._joiner() if "internal_lm_scale" in scales else None
        return Pipeline(
            graph,
            search,
            scales,
            self._scorers(names, graph),
            num_paths,
            prefix_beam,
            token_lm,
            joiner,
            calibration or None,
        )

    def _joiner(self) -> Joiner:
        path = self._required(JOINER)
        try:
            return Joiner(map_arrays(path))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise AsrkitError(f"{path} is damaged. Export again.") from None

    def _scorers(self, names: Sequence[str], graph: DecodingGraph) -> list[Scorer]:
        def larger_lm() -> NgramScorer:
            return NgramScorer(self.folder / EXPORTED_FOLDER, graph.words, graph.first_piece)

        if NGRAM_SCORERS.keys() >= set(names):
            return [NGRAM_SCORERS[name](larger_lm()) for name in names]
        from asrkit.inference.loading.neural_lms import exported_lm

        model = self.model
        context = ScorerContext(
            model, graph, self.folder, larger_lm, lambda: exported_lm(self.folder, model.device)
        )
        return build_scorers(names, context)
