"""Exporting an open model: its own files, its ONNX graphs, sherpa-onnx's folder and its model card."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asrkit.core.atomic import write_json
from asrkit.core.errors import AsrkitError
from asrkit.core.machine import onnx_session
from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import Utterance
from asrkit.decoding.ctc_decoder import with_lm
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.exported import HUGGING_FACE, ONNX_FILES
from asrkit.inference.locating import DESCRIPTION, ModelLocation, open_family
from asrkit.inference.model import Model
from asrkit.inference.model_parts import Language
from asrkit.inference.open_exports import OpenExport, save_decoding
from asrkit.inference.transcriber import Transcriber
from asrkit.models import portable
from asrkit.recipe.decode.open_model import score_normalized, thin_out, transcribe_utterances
from asrkit.recipe.export import ctc_forms, parakeet_forms, whisper_forms  # noqa: F401 (they register themselves)
from asrkit.recipe.export.card import SHERPA_ONNX, Provenance, find_origin, write_card
from asrkit.recipe.export.config import ExportConfig
from asrkit.recipe.export.forms import OnnxGraph, SherpaCall, forms_of
from asrkit.recipe.export.networks import check_wer_loss
from asrkit.recipe.export.sherpa import write_script
from asrkit.recipe.export.size_limit import DESCRIPTION_BYTES, MEGABYTE, folder_bytes, leave_out
from asrkit.scoring.error_rates import ErrorCounts

_TRACED_SIZE, _CHECKED_SIZE = 2, 7
_TOLERANCE = 2e-3
"""The most that a float32 graph's outputs may differ from eager mode's, absolutely plus relatively."""
_log = logging.getLogger(__name__)


def _trace(graph: OnnxGraph, folder: Path) -> tuple[Path, dict[str, np.ndarray], list[np.ndarray]]:
    """Write the float32 graph. Return its file, and inputs of another size with eager mode's outputs for them."""
    path = folder / f"{graph.name}.onnx"
    _log.info(f"writing {path.name}")
    inputs = graph.inputs(_CHECKED_SIZE)
    with torch.no_grad():
        expected = graph.module.eval()(*inputs.values())
    portable.trace_onnx(
        path, graph.module, graph.inputs(_TRACED_SIZE), graph.outputs, graph.axes, graph.metadata
    )
    return path, {name: each.numpy() for name, each in inputs.items()}, [each.numpy() for each in expected]


def _check_graph(path: Path, inputs: dict[str, np.ndarray], expected: Sequence[np.ndarray]) -> None:
    for found, own in zip(onnx_session(path).run(None, inputs), expected):
        if found.shape != own.shape or not np.allclose(found, own, _TOLERANCE, _TOLERANCE):
            raise AsrkitError(f"{path.name} does not compute what the model does. Export with --onnx false.")


class OpenModelExport:
    """Creating it refuses what cannot be written, before any weights are read."""

    def __init__(self, location: ModelLocation, config: ExportConfig) -> None:
        self._location = location
        self._config = config
        network = open_family(location, config.language)
        self._model = Model(network, Language(network))
        self._model.require("transcription")
        self._forms = forms_of(network, config.language)
        self._sherpa_call = self._forms.sherpa_call() if config.sherpa_onnx else None
        self._pipeline: Pipeline | None = None
        """How the export decodes, if not as the model does by itself."""
        self._data_lines: Sequence[str] = ()
        self._lm: Path | None = None
        self._sets = ""
        self._rate_name = "WER"
        self._utterances: Sequence[Utterance] = ()
        if config.data_dir:
            data = DataDir(config.data_dir)
            self._sets = ", ".join(data.sets().tuning)
            self._rate_name = data.rate_name(data.sets().tuning)
            whole = data.utterances(data.sets().tuning, with_audio=True)
            self._utterances = thin_out(whole)

    def _write_own_files(self, export: Path) -> None:
        self._forms.network.load_weights()
        self._model.require("transcription")
        self._forms.write_hugging_face(export / HUGGING_FACE)

    def _transcribe(self) -> list[str]:
        return transcribe_utterances(Transcriber(self._model, self._lm, vad=False), self._utterances)

    def _find_origin(self) -> Provenance:
        return find_origin(self._location.path)

    def write(self, folder: Path, lm: Path | None = None) -> None:
        """With `lm`, an ARPA file, the export decodes through that LM. The model must then have frame scores."""
        self._write_own_files(folder)
        config = self._config
        forms = self._forms
        self._lm = lm
        if lm:
            self._pipeline = with_lm(self._model.build_pipeline(), lm, self._model.tokenizer)
        settings: dict[str, Any] = {}
        if config.onnx or self._sherpa_call:
            # All are traced first, so that a large module is freed before its graph is loaded.
            for path, inputs, expected in [_trace(graph, folder) for graph in forms.graphs()]:
                _check_graph(path, inputs, expected)
                portable.quantize_onnx(path, path.with_suffix(".int8.onnx"))
            settings = forms.write_tokens(folder)
        decoding = save_decoding(folder, self._pipeline) if self._pipeline else None
        write_json(
            folder / DESCRIPTION,
            OpenExport(config.language, forms.onnx_network, settings, decoding).to_json(),
        )
        errors = self._measure(folder)
        sherpa_bytes = _write_sherpa_folder(folder, self._sherpa_call) if self._sherpa_call else 0
        if config.max_size:
            self._shrink(folder, config.max_size, sherpa_bytes)

        measured_on = (
            f"Measured on {len(self._utterances):,} utterances of {self._sets}, as `asrkit score --normalize` scores."
            if errors
            else "None was measured. Export with `--data-dir`, or run a recipe's `decode.py --model` on this folder."
        )
        if self._pipeline and self._pipeline.has_lm:
            measured_on += (
                " asrkit decodes through the LM in graph.npz, which holds word sequences of its text. sherpa-onnx and "
                "transformers do not."
            )
        write_card(
            folder,
            self._find_origin(),
            self._data_lines,
            measured_on,
            errors,
            forms.onnx_interface,
            forms.onnx_network is not None,
            forms.pipeline_arguments(),
            self._rate_name,
        )

    def _measure(self, folder: Path) -> dict[str, ErrorCounts]:
        utterances = self._utterances
        if not utterances:
            _log.info(
                "no WER is measured, and the 8-bit model is not checked. --data-dir gives a tuning set for both"
            )
            return {}

        def count(texts: Sequence[str]) -> ErrorCounts:
            return score_normalized(self._sets, utterances, texts, self._config.language).total()

        errors = {"asrkit": count(self._transcribe())}
        int8 = ONNX_FILES["onnx-int8"]
        if (folder / int8).exists():
            errors[int8] = count(self._forms.transcribe_int8(folder, utterances))
            max_loss = self._config.max_wer_loss
            check_wer_loss(int8, errors[int8], errors["asrkit"], self._sets, self._rate_name, max_loss)
        return errors

    def _shrink(self, folder: Path, max_size: float, sherpa_bytes: int) -> None:
        """Leave out the float32 graphs, and then the model's own weights if asrkit runs the 8-bit graph."""

        def megabytes() -> float:
            return (folder_bytes(folder) - sherpa_bytes + DESCRIPTION_BYTES) / MEGABYTE

        groups = [[path for path in folder.glob("*.onnx*") if ".int8." not in path.name]]
        if self._forms.onnx_network and (folder / ONNX_FILES["onnx-int8"]).exists():
            groups.append(list((folder / HUGGING_FACE).glob("*.safetensors*")))
        for paths in groups:
            if megabytes() > max_size:
                leave_out(sorted(paths))
        if megabytes() > max_size:
            raise AsrkitError(f"the smallest export takes {megabytes():.4g} MB. Raise --max-size.")


def _write_sherpa_folder(export: Path, call: SherpaCall) -> int:
    """Copy the graphs under the names that they have in sherpa-onnx, and return the folder's bytes."""
    folder = export / SHERPA_ONNX
    folder.mkdir()
    for argument, name in call.graphs.items():
        for ending in (".onnx", ".int8.onnx"):
            shutil.copyfile(export / (name + ending), folder / (argument + ending))
    for path in (export / "tokens.txt", *export.glob(f"*{portable.EXTERNAL_WEIGHTS}")):
        shutil.copyfile(path, folder / path.name)
    write_script(
        folder, {"constructor": call.constructor, "graphs": list(call.graphs), "options": call.options}
    )
    return folder_bytes(folder)
