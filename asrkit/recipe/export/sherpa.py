"""export --sherpa-onnx: a folder that sherpa-onnx runs by itself."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.atomic import write_json, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.exported import WORD_LM
from asrkit.inference.prepared_sets import PreparedSets
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.lm_graphs import build_hlg
from asrkit.lang.lm.ngram import load_lm
from asrkit.lang.symbols import write_symbols
from asrkit.models import sherpa_forms
from asrkit.models.acoustic import AcousticModel
from asrkit.models.encoders.huggingface import ignores_level
from asrkit.models.heads.transducer import Transducer
from asrkit.models.portable import EXTERNAL_WEIGHTS, quantize_onnx
from asrkit.recipe.export.card import SHERPA_ONNX
from asrkit.recipe.export.networks import check_wer_loss, count_tuning_errors, exported_chunk_frames
from asrkit.recipe.export.size_limit import MEGABYTE, fit_graph, folder_bytes
from asrkit.scoring.error_rates import ErrorCounts

_SCRIPT = Path(__file__).with_name("sherpa_transcribe.py")
_HLG_BYTES_PER_ARC = 90
"""Roughly what HLG.fst takes for each arc of LG."""
_log = logging.getLogger(__name__)


def _write_ctc(folder: Path, acoustic: AcousticModel, pipeline: Pipeline, chunk_frames: int) -> None:
    top = sherpa_forms.CtcTop(acoustic, pipeline.scales["blank_penalty"])
    save = sherpa_forms.save_waveform_ctc if acoustic.takes_waveform else sherpa_forms.save_whole
    save(folder / "model.onnx", acoustic, top)
    if chunk_frames:
        sherpa_forms.save_ctc_chunk(folder / "streaming-model.onnx", acoustic, top, chunk_frames)


def _write_transducer(folder: Path, acoustic: AcousticModel, pipeline: Pipeline, chunk_frames: int) -> None:
    transducer = Transducer.from_weights(pipeline.search.weights)
    sherpa_forms.save_whole(folder / "encoder.onnx", acoustic, transducer.from_encoder)
    if chunk_frames:
        sherpa_forms.save_transducer_chunk(
            folder / "streaming-encoder.onnx", acoustic, transducer, chunk_frames
        )
    sherpa_forms.save_predictor(folder / "decoder.onnx", transducer)
    blank_penalty = 0.0 if pipeline.has_lm else pipeline.scales["blank_penalty"]
    sherpa_forms.save_joiner(folder / "joiner.onnx", transducer, blank_penalty)


class _Form(NamedTuple):
    write: Callable[[Path, AcousticModel, Pipeline, int], None]
    takes_graph: bool
    """Whether sherpa-onnx searches it through the lexicon and the LM."""


_FORMS = {
    "ctc": _Form(_write_ctc, takes_graph=True),
    "transducer": _Form(_write_transducer, takes_graph=False),
}
"""The searches that sherpa-onnx has too."""


def check_exportable(data: PreparedSets, pipeline: Pipeline) -> None:
    """Refuse what sherpa-onnx cannot run."""
    network = data.network
    search = data.language.decoding.head_search
    feature_type = network.features.feature_type
    if feature_type == "waveform":
        architecture = network.config.encoder.description
        is_wav2vec2 = architecture["model_type"] != "whisper" and network.features.sampling_rate == 16000
        if not (is_wav2vec2 and ignores_level(architecture) and search == "ctc"):
            raise AsrkitError(
                "sherpa-onnx takes a pretrained encoder only if it is a wav2vec2 for normalised audio at 16 kHz, "
                f"with a CTC search, and {network.name} is not. Leave out --sherpa-onnx."
            )
    elif feature_type != "fbank":
        raise AsrkitError(
            f"sherpa-onnx computes only fbank features, and {network.name} takes {feature_type}. "
            "Leave out --sherpa-onnx, or train on fbank features."
        )
    if pipeline.scorers or pipeline.prefix_beam:
        raise AsrkitError("sherpa-onnx has no second pass and no prefix search. Export with --method 1best.")
    if search not in _FORMS:
        raise AsrkitError(
            f'sherpa-onnx lacks the search "{search}". Export the CTC layer with --method ctc-decoding.'
        )
    if not _FORMS[search].takes_graph and network.token_set == "phone":
        raise AsrkitError(
            f"sherpa-onnx searches a {search} without a lexicon, so the phones of {network.name} would make no words. "
            "Train on characters or BPE, or export its CTC layer with --method ctc-decoding."
        )


def check_wer_without_lm(data: PreparedSets, pipeline: Pipeline, max_loss: float) -> None:
    """Refuse a model that sherpa-onnx searches without its LM, if that costs too much."""
    search = data.language.decoding.head_search
    if pipeline.has_lm and not _FORMS[search].takes_graph:
        form = f"without its LM, which sherpa-onnx cannot use, the {search}"
        way_out = "Export its CTC layer with --method ctc-decoding"
        without_lm = Pipeline(data.language.build_graph_without_lm(), pipeline.config, search=pipeline.search)
        found, own = (count_tuning_errors(data, each) for each in (without_lm, pipeline))
        sets = data.sets.tuning
        check_wer_loss(form, found, own, ", ".join(sets), data.data.rate_name(sets), max_loss, way_out)


def _write_graph(folder: Path, pipeline: Pipeline, graph: DecodingGraph) -> int:
    """Write HLG.fst and words.txt, and return their bytes. A pruned graph's table has only its own words."""
    paths = [folder / "HLG.fst"]
    build_hlg(graph, pipeline.scales["lm_scale"], pipeline.scales["word_penalty"]).save(paths[0])
    if not graph.first_piece:
        paths.append(folder / "words.txt")
        ids = range(len(graph.words)) if graph is pipeline.graph else np.unique(graph.arcs.output).tolist()
        write_lines(paths[1], (f"{graph.words[index]} {index}" for index in ids))
    return sum(path.stat().st_size for path in paths)


def _fit_graph(
    folder: Path, lm_path: Path, data: PreparedSets, pipeline: Pipeline, room: float
) -> dict[str, ErrorCounts]:
    """Write the graph, with its LM pruned if it needs more than `room` bytes. If so, return its errors."""
    write = functools.partial(_write_graph, folder, pipeline)
    full_bytes = _HLG_BYTES_PER_ARC * len(pipeline.graph.arcs.target)
    can_prune = data.language.has_word_graph and lm_path.exists()
    if full_bytes <= 2 * room or not can_prune:
        full_bytes = write(pipeline.graph)
    if full_bytes <= room or not can_prune:
        return {}
    graph = fit_graph(load_lm(lm_path), data, write, room, full_bytes)
    errors = count_tuning_errors(data, dataclasses.replace(pipeline, graph=graph))
    sets = data.sets.tuning
    _log.info(
        f"{SHERPA_ONNX}/: {data.data.rate_name(sets)} {errors.rate:.2f} on {', '.join(sets)} with its LM"
    )
    return {f"asrkit, with the LM of {SHERPA_ONNX}/": errors}


def write_sherpa_folder(
    export: Path, data: PreparedSets, pipeline: Pipeline, max_size: float | None
) -> dict[str, ErrorCounts]:
    """Write an export's sherpa-onnx/, in up to `max_size` MB. Return the errors, by name, if that took pruning."""
    folder = export / SHERPA_ONNX
    form = _FORMS[data.language.decoding.head_search]
    network = data.network
    chunk_frames = exported_chunk_frames(data)
    folder.mkdir()
    form.write(folder, network.acoustic, pipeline, chunk_frames)
    float_paths = sorted(folder.glob("*.onnx"))
    for path in float_paths:
        quantize_onnx(path, path.with_suffix(".int8.onnx"))
    write_symbols(folder / "tokens.txt", ["<blk>", *network.tokens[1:]])
    settings: dict[str, Any] = {
        "sample_rate": network.features.sampling_rate,
        "feature_dim": network.features.size,
        "chunk_frames": chunk_frames,
        "max_active": pipeline.config.max_active,
    }
    if network.acoustic.takes_waveform:
        settings |= {"constructor": "from_omnilingual_asr_ctc", "graphs": ["model"], "options": {}}
    write_script(folder, settings)

    limit = (max_size or math.inf) * MEGABYTE
    has_graph = form.takes_graph and (pipeline.has_lm or not pipeline.graph.first_piece)
    if folder_bytes(folder) + has_graph * _HLG_BYTES_PER_ARC * len(pipeline.graph.arcs.target) > limit:
        for path in float_paths:
            path.unlink()
            path.with_suffix(EXTERNAL_WEIGHTS).unlink(missing_ok=True)
    errors = (
        _fit_graph(folder, export / WORD_LM, data, pipeline, limit - folder_bytes(folder))
        if has_graph
        else {}
    )
    if folder_bytes(folder) > limit:
        _log.warning(f"{SHERPA_ONNX}/ cannot be made smaller than {folder_bytes(folder) / MEGABYTE:.3g} MB")
    return errors


def write_script(folder: Path, settings: dict[str, Any]) -> None:
    write_json(folder / "settings.json", {"chunk_frames": 0} | settings)
    shutil.copyfile(_SCRIPT, folder / "transcribe.py")
