"""Exporting a run that fine-tunes Parakeet under its own head: as an open model's export, with the run's LM."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.exported import HUGGING_FACE, WORD_LM
from asrkit.inference.locating import ModelLocation, open_family
from asrkit.inference.model import Model
from asrkit.inference.parakeet import BY_TOKEN
from asrkit.inference.torch_network import TorchNetwork
from asrkit.lang.lexicon.pretrained import MODEL_FILES
from asrkit.lang.text.normalization import RULES
from asrkit.recipe.export.card import Provenance, find_origin
from asrkit.recipe.export.config import ExportConfig
from asrkit.recipe.export.forms import forms_of
from asrkit.recipe.export.open_model import OpenModelExport


def _transformers_weights(network: TorchNetwork, order: Sequence[int]) -> dict[str, Tensor]:
    """Return a run's weights under transformers' names, with each token at its id in `order`."""
    rows = torch.from_numpy(np.argsort(order))
    weights = network.module_weights("acoustic.encoder")
    if network.head_search != "tdt":
        layer = network.module_weights("acoustic.output")
        return weights | {
            "ctc_head.weight": layer["weight"][rows, :, None],
            "ctc_head.bias": layer["bias"][rows],
        }
    head = {name: torch.from_numpy(each) for name, each in network.head_weights().items() if "." in name}
    return (
        weights | head | {name: torch.cat([head[name][rows], head[name][len(rows) :]]) for name in BY_TOKEN}
    )


class FineTunedExport(OpenModelExport):
    def __init__(
        self, model: Model, pipeline: Pipeline, data_lines: Sequence[str], config: ExportConfig
    ) -> None:
        """`pipeline` is tuned, and `data_lines` go into the model card."""
        self._run = model.prepared_sets
        folder = model.language.folder  # it has all of the model's files but the weights
        super().__init__(ModelLocation("huggingface", folder, str(folder)), config)
        self._pipeline = pipeline
        self._data_lines = data_lines

    def _write_own_files(self, export: Path) -> None:
        folder = export / HUGGING_FACE
        folder.mkdir()
        for path in filter(Path.is_file, (self._location.path / name for name in MODEL_FILES)):
            shutil.copyfile(path, folder / path.name)
        language = self._config.language
        self._forms = forms_of(
            open_family(ModelLocation("huggingface", folder, str(folder)), language), language
        )
        weights = _transformers_weights(self._run.network, self._forms.network.order)
        save_file(
            {name: each.contiguous() for name, each in weights.items()},
            folder / "model.safetensors",
            {"format": "pt"},
        )
        if self._pipeline and self._pipeline.has_lm and (lm := self._run.language.convert_word_lm()):
            shutil.copyfile(lm, export / WORD_LM)
            shutil.copyfile(self._location.path / RULES, export / RULES)

    def _transcribe(self) -> list[str]:
        assert self._pipeline is not None
        outputs = self._run.compute_outputs(self._utterances, self._pipeline)
        results = self._pipeline.decode_all([output._replace(ref=None) for output in outputs])
        return [" ".join(result.words) for result in results]

    def _find_origin(self) -> Provenance:
        return find_origin(Path(self._run.network.run_settings["init_from"]))
