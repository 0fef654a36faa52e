"""Reading an export: one movable folder with all that a trained system needs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from asrkit.core.checkpoint import load_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import restore_settings
from asrkit.core.textfile import read_json
from asrkit.decoding.lattice.word_lattice import Weights
from asrkit.decoding.scorers.ngram import Rescorer
from asrkit.decoding.search.graph import DecodingGraph
from asrkit.decoding.search.graph_search import Scales, SearchConfig
from asrkit.decoding.word_finder import WordFinder
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.lang.lexicon.speller import Speller

FORMAT_VERSION = 1
DESCRIPTION = "export.json"
ONNX_FILES = {"onnx": "model.onnx", "onnx-int8": "model.int8.onnx"}


def read_description(folder: Path) -> dict[str, Any]:
    described = read_json(folder / DESCRIPTION)
    if not isinstance(described, dict) or not isinstance(described.get("format_version"), int):
        raise AsrkitError(f"{folder / DESCRIPTION} was not written by asrkit export. Give another folder.")
    if described["format_version"] > FORMAT_VERSION:
        raise AsrkitError(f"{folder} was exported by a newer asrkit. Upgrade, or export it again.")
    return described


class Export:
    def __init__(self, folder: Path) -> None:
        self.folder, self._described = folder, read_description(folder)
        self.model = TrainedModel(load_checkpoint(folder / "model.pt"), str(folder / "model.pt"))
        self.speller = Speller.load(folder, self.model.token_set)
        self.model.check_tokens(self.speller.tokens, folder / "tokens.txt")

    def finder(self) -> WordFinder:
        folder, described, place = self.folder, self._described, str(self.folder / DESCRIPTION)
        if not (folder / "graph.npz").is_file():
            raise AsrkitError(f"{folder / 'graph.npz'} is missing. Copy the whole export.")
        graph = DecodingGraph.load(folder / "graph.npz")
        self.model.check_tokens(graph.tokens, folder / "graph.npz")
        try:
            search = restore_settings(SearchConfig, described["search"], place)
            scales = Scales(*(float(described["scales"][name]) for name in Scales._fields))
            weights = described["rescoring"] and Weights(
                *(float(described["rescoring"][n]) for n in Weights._fields)
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise AsrkitError(f"{place}: a setting is missing or no number ({error}). Correct it.") from None
        rescoring = (Rescorer(folder / "rescoring", graph.words), weights) if weights else None
        return WordFinder(graph, self.speller, search, scales, rescoring)
