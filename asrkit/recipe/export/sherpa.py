"""export --sherpa-onnx: a folder that sherpa-onnx runs by itself."""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np

from asrkit.core.atomic import write_json
from asrkit.core.errors import AsrkitError
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.lang.graphs.building import compose
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.symbols import write_symbols
from asrkit.models import sherpa_forms
from asrkit.models.heads.transducer import transducer_of
from asrkit.models.portable import quantize_onnx

FOLDER = "sherpa-onnx"
_SCRIPT = Path(__file__).with_name("sherpa_transcribe.py")


def check_exportable(model: TrainedModel, pipeline: Pipeline) -> None:
    """Refuse what sherpa-onnx cannot run."""
    if model.network.takes_waveform or model.features.feature_type != "fbank":
        raise AsrkitError(
            f"sherpa-onnx computes only a filterbank for it, and {model.name} takes {model.features.feature_type}. "
            "Leave out --sherpa-onnx, or train on fbank features."
        )
    if pipeline.scorers or pipeline.prefix_beam:
        raise AsrkitError("sherpa-onnx has no second pass and no prefix search. Export with --method 1best.")
    if pipeline.joiner and model.token_set == "phone":
        raise AsrkitError(
            f"sherpa-onnx searches a transducer without a lexicon, so the phones of {model.name} would make no words. "
            "Train on characters or BPE, or export its CTC layer with --method ctc-decoding."
        )


def _ctc_topology(num_tokens: int) -> Fst:
    """Return H. State i has just read token i, and its input label is i + 1, since 0 is epsilon."""
    source, target = np.divmod(np.arange(num_tokens**2), num_tokens)
    output = np.where(source == target, 0, target)
    return Fst.build(source, target, target + 1, output, np.zeros(len(source)), np.zeros(num_tokens))


def _hlg(pipeline: Pipeline) -> Fst:
    """Return H∘L∘G, with the LM scale and the word penalty in its costs."""
    graph = pipeline.graph
    scales = pipeline.scales
    arcs = graph.arcs
    cost = scales["lm_scale"] * arcs.cost + scales["word_penalty"] * graph.starts_word(arcs.output)
    final_cost = arcs.final_cost.copy()
    final_cost[final_cost < np.inf] *= scales["lm_scale"]
    scaled = arcs._replace(cost=cost.astype(np.float32), final_cost=final_cost)
    return compose(_ctc_topology(len(graph.tokens)), scaled)


def _write_ctc(folder: Path, model: TrainedModel, pipeline: Pipeline, chunk_frames: int) -> None:
    top = sherpa_forms.CtcTop(model.network, pipeline.scales["blank_penalty"])
    sherpa_forms.save_whole(folder / "model.onnx", model.network, top)
    if chunk_frames:
        sherpa_forms.save_ctc_chunk(folder / "streaming-model.onnx", model.network, top, chunk_frames)
    graph = pipeline.graph
    if pipeline.has_lm or not graph.first_piece:
        _hlg(pipeline).save(folder / "HLG.fst")
    if not graph.first_piece:
        write_symbols(folder / "words.txt", graph.words)


def _write_transducer(folder: Path, model: TrainedModel, pipeline: Pipeline, chunk_frames: int) -> None:
    assert pipeline.joiner is not None
    transducer = transducer_of(pipeline.joiner.weights)
    sherpa_forms.save_whole(folder / "encoder.onnx", model.network, transducer.from_encoder)
    if chunk_frames:
        sherpa_forms.save_transducer_chunk(
            folder / "streaming-encoder.onnx", model.network, transducer, chunk_frames
        )
    sherpa_forms.save_predictor(folder / "decoder.onnx", transducer)
    blank_penalty = 0.0 if pipeline.has_lm else pipeline.scales["blank_penalty"]
    sherpa_forms.save_joiner(folder / "joiner.onnx", transducer, blank_penalty)


def write_sherpa_folder(folder: Path, model: TrainedModel, pipeline: Pipeline, chunk_frames: int) -> None:
    """`chunk_frames` is 0 for a model that cannot stream."""
    folder.mkdir()
    write = _write_transducer if pipeline.joiner else _write_ctc
    write(folder, model, pipeline, chunk_frames)
    for path in sorted(folder.glob("*.onnx")):
        quantize_onnx(path, path.with_suffix(".int8.onnx"))
    write_symbols(folder / "tokens.txt", ["<blk>", *model.tokens[1:]])
    settings = {
        "sample_rate": model.features.sampling_rate,
        "feature_dim": model.features.size,
        "chunk_frames": chunk_frames,
        "max_active": pipeline.config.max_active,
    }
    write_json(folder / "settings.json", settings)
    shutil.copyfile(_SCRIPT, folder / "transcribe.py")
