"""Measuring on the tuning set what an export's cheaper forms lose, and refusing a large loss."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from asrkit.core.compute.onnx_sessions import onnx_session
from asrkit.core.errors import AsrkitError
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.inference.loading.exported import ONNX_FILES
from asrkit.inference.loading.onnx_sources import onnx_forward
from asrkit.inference.prepared.evaluation import System
from asrkit.inference.prepared.method_models import graph_without_word_lm
from asrkit.scoring.error_rates import ErrorCounts, count_pairs

_SMALL_LOSS = 0.01
"""A loss of this share of the words is never large, however low the WER was."""
_FEW_ERRORS = 3
"""Nor is one of so many words, which on a small tuning set is chance."""
_log = logging.getLogger(__name__)


def tuning_errors(system: System, pipeline: Pipeline, outputs: Sequence[NetworkOutput]) -> ErrorCounts:
    refs = [output.ref or [] for output in system.tuning_outputs]
    return count_pairs(refs, [result.words for result in pipeline.decode_all(outputs)])


def int8_outputs(folder: Path, system: System) -> list[NetworkOutput]:
    session = onnx_session(folder / ONNX_FILES["onnx-int8"])
    loader = system.model.loader
    return [onnx_forward(session, loader(utterance)) for utterance in system.tuning_utterances]


def _check_loss(form: str, found: ErrorCounts, system: System, max_loss: float, way_out: str) -> None:
    """Compare the errors of a form with those of the model's own first pass."""
    own = tuning_errors(system, dataclasses.replace(system.pipeline, scorers=()), system.tuning_outputs)
    line = f"{form} has a WER of {found.rate:.2f} on {', '.join(system.sets.tuning)}, and the model {own.rate:.2f}"
    added = found.errors - own.errors
    own_errors = max(own.errors, 1)
    if added > max(max_loss * own_errors, _SMALL_LOSS * own.words, _FEW_ERRORS):
        loss = math.floor(100 * added / own_errors + 1) / 100
        raise AsrkitError(f"{line}. {way_out}, or accept that with --max-wer-loss {loss:.2f}.")
    _log.info(line)


def check_int8(folder: Path, system: System, max_loss: float) -> None:
    first_pass = dataclasses.replace(system.pipeline, scorers=())
    found = tuning_errors(system, first_pass, int8_outputs(folder, system))
    _check_loss(ONNX_FILES["onnx-int8"], found, system, max_loss, "Export with --onnx false")


def check_without_lm(system: System, max_loss: float) -> None:
    """sherpa-onnx searches a transducer without its LM."""
    pipeline = system.pipeline
    if pipeline.joiner and pipeline.has_lm:
        graph = graph_without_word_lm(system.model, system.lang_dir)
        without_lm = Pipeline(graph, pipeline.config, joiner=pipeline.joiner)
        found = tuning_errors(system, without_lm, system.tuning_outputs)
        form = "without its LM, which sherpa-onnx cannot use, the transducer"
        _check_loss(form, found, system, max_loss, "Export its CTC layer with --method ctc-decoding")
