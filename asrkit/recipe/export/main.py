"""Writing an export."""

from __future__ import annotations

import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from asrkit.core.atomic import atomic_path, write_json, write_lines
from asrkit.core.checkpoint import save_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.core.locking import locked_folder
from asrkit.core.mapped_arrays import save_arrays
from asrkit.core.outputs import RECORD, OutputFolder
from asrkit.core.settings import bounded, flatten
from asrkit.core.textfile import read_json
from asrkit.data.data_dir import LM_SOURCE
from asrkit.inference.audio_profiles import profile_of_data
from asrkit.inference.loading.exported import (
    CHECKPOINT,
    DESCRIPTION,
    FORMAT_VERSION,
    GRAPH,
    JOINER,
    ONNX_FILES,
    WORD_LM,
    describe_pipeline,
    read_description,
)
from asrkit.inference.prepared.evaluation import System, SystemConfig
from asrkit.inference.prepared.leaks import check_not_trained_on
from asrkit.lang import directory
from asrkit.lang.g2p.model import G2P_FILE
from asrkit.lang.lexicon.speller import BPE_MODEL
from asrkit.lang.lm.lm_files import read_normalized_arpa
from asrkit.lang.lm.stored import save_lm
from asrkit.lang.text.normalization import RULES
from asrkit.models.portable import HAS_TORCHSCRIPT
from asrkit.recipe.export import sherpa
from asrkit.recipe.export.model_card import MODEL_CARD, model_card
from asrkit.recipe.export.networks import chunk_frames, write_networks
from asrkit.recipe.export.size_limit import fit_into
from asrkit.recipe.export.wer_loss import check_int8, check_without_lm

_OLD_NAMES = re.compile(
    r"rescoring/(lm\.json|(key|suffix|log_prob|backoff)\.npy)|"
    r"sherpa-onnx/((streaming-)?(model|encoder|decoder|joiner)(\.int8)?\.onnx|"
    r"HLG\.fst|words\.txt|tokens\.txt|settings\.json|transcribe\.py)|"
    r"(?!rescoring/|sherpa-onnx/).*"
)
"""An export without a record lists only its folders. These are the files that it wrote in them."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportConfig(SystemConfig):
    """asrkit export EXP OUT: write a trained model, its graph and its tuned scales to the folder OUT.

    The method may be any but nbest-oracle.
    """

    torchscript: bool = HAS_TORCHSCRIPT
    """Also write the acoustic model as model.script.pt. It is off with a torch that has no TorchScript."""
    onnx: bool = True
    """Also write it as model.onnx and model.int8.onnx, and a streaming one for chunks of chunk_ms, or 320."""
    sherpa_onnx: bool = False
    """Also write OUT/sherpa-onnx/, which sherpa-onnx runs without asrkit."""
    max_size: float | None = bounded(None, 0, above=True)
    """Keep only the 8-bit model, compress the graph and prune the LM, as far as is needed to fit into so many MB.
    sherpa-onnx/ gets the pruned graph, and does not count."""
    max_wer_loss: float = bounded(0.15, 0)
    """Refuse an 8-bit model, or a transducer for sherpa-onnx, whose WER on the tuning set is higher by more than this
    share of the model's own, and by more than a point."""


def export(config: ExportConfig, out: Path) -> None:
    """Write the export to `out`, which must be new or an earlier export."""
    out = out.resolve()
    with locked_folder(out, beside=True):
        _check_replaceable(out)
        system = System(config)
        check_not_trained_on(config.exp_dir, system.data)
        if any(scorer.needs_ref for scorer in system.untuned_pipeline.scorers):
            raise AsrkitError(
                f"{system.method.name} reads the references, which an export has not. Choose another method."
            )
        if config.sherpa_onnx:
            sherpa.check_exportable(system.model, system.untuned_pipeline)
            check_without_lm(system, config.max_wer_loss)
        with atomic_path(out) as folder:
            folder.mkdir()
            _write_export(folder, system, config)
            OutputFolder(folder).record(folder)
            _check_replaceable(out)  # it may have been edited meanwhile
    _log.info(f"exported {system.model.name} to {out}")


def _write_export(folder: Path, system: System, config: ExportConfig) -> None:
    pipeline = system.pipeline
    with_decoder = any(scorer.needs_encoder for scorer in pipeline.scorers)
    save_checkpoint(folder / CHECKPOINT, system.model.exported_checkpoint(with_decoder=with_decoder))
    pipeline.graph.save(folder / GRAPH)
    if pipeline.joiner:
        save_arrays(folder / JOINER, pipeline.joiner.weights)
    lang_files = [RULES, *directory.FILES]
    if system.model.token_set.startswith("bpe"):
        lang_files.append(BPE_MODEL)
    if (system.lang_dir / G2P_FILE).is_file():
        lang_files.append(G2P_FILE)
    for name in lang_files:
        shutil.copyfile(system.lang_dir / name, folder / name)
    if system.method.has_word_graph:
        _write_word_lm(folder / WORD_LM, system)
    for scorer in pipeline.scorers:
        scorer.save(folder)
    with system.model.on_cpu():
        write_networks(folder, system, config.torchscript, config.onnx)
    if (folder / ONNX_FILES["onnx-int8"]).exists():
        check_int8(folder, system, config.max_wer_loss)
    if config.max_size:
        pipeline = fit_into(config.max_size, folder, system)
    pipeline = system.calibrated(pipeline)
    if config.sherpa_onnx:
        with system.model.on_cpu():
            sherpa.write_sherpa_folder(folder / sherpa.FOLDER, system.model, pipeline, chunk_frames(system))

    write_lines(folder / MODEL_CARD, model_card(system))
    profile = profile_of_data(system.data)
    description = {
        "method": system.method.name,
        "features": flatten(system.model.features),
        "token_set": system.model.token_set,
        "chunk_multiple": system.model.chunk_multiple,
        "audio": flatten(profile) if profile else None,
        **describe_pipeline(pipeline, system.method.scorer_names),
        "phrase_scale": system.phrase_scale,
        "files": sorted(path.name for path in folder.iterdir()),
    }
    if not (folder / CHECKPOINT).exists():
        description["format_version"] = FORMAT_VERSION
    write_json(folder / DESCRIPTION, description)


def _write_word_lm(path: Path, system: System) -> None:
    source = system.lang_dir / LM_SOURCE
    recorded = read_json(source) if source.is_file() else {}
    arpa = Path(recorded.get("arpa") or system.lang_dir / "lm.arpa")
    if arpa.is_file():
        save_lm(path, read_normalized_arpa(arpa, system.normalizer, recorded.get("added_words", [])))
    else:
        _log.warning(f"{arpa} is gone, so the export's LM can be neither pruned nor adapted")


def _check_replaceable(out: Path) -> None:
    """Raise if replacing `out` would lose anything but an export as it was written."""
    is_old = (out / DESCRIPTION).is_file() and not (out / RECORD).exists()
    listed = [DESCRIPTION, *read_description(out).get("files", ())] if is_old else []

    def by_earlier_release(path: Path) -> bool:
        name = path.relative_to(out)
        return name.parts[0] in listed and _OLD_NAMES.fullmatch(name.as_posix()) is not None

    OutputFolder(out, by_earlier_release=by_earlier_release).check(out)
