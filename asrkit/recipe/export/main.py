"""asrkit export: writing a model, its graph, its tuned scales and its model card to one movable folder."""

from __future__ import annotations

import dataclasses
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

from asrkit.core.atomic import atomic_path, write_json
from asrkit.core.checkpoint import save_checkpoint
from asrkit.core.chunk_sizes import DEFAULT_CHUNK_MS
from asrkit.core.errors import AsrkitError
from asrkit.core.locking import locked_folder
from asrkit.core.mapped_arrays import save_arrays
from asrkit.core.outputs import OutputFolder
from asrkit.core.settings import flag_name, flatten
from asrkit.core.upgrade import match_unrecorded_export_files
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.exported import (
    CHECKPOINT,
    GRAPH,
    HUGGING_FACE,
    ONNX_FILES,
    SEARCH_WEIGHTS,
    WORD_LM,
    ExportDescription,
    is_open_export,
)
from asrkit.inference.locating import DESCRIPTION, ModelLocation, locate_model
from asrkit.inference.methods import RunLanguage, is_transcripts, read_lm_record
from asrkit.inference.model import Model
from asrkit.lang import directory
from asrkit.lang.lexicon.g2p import G2P_FILE
from asrkit.lang.lexicon.tokenizer import BPE_MODEL
from asrkit.lang.lm.lm_files import LmSource
from asrkit.lang.text.normalization import RULES
from asrkit.models.encoders.huggingface import import_transformers
from asrkit.recipe.decode.initial_model import InitialModel, mix_with_initial
from asrkit.recipe.export import hugging_face, sherpa
from asrkit.recipe.export.card import find_origin, write_card
from asrkit.recipe.export.config import ExportConfig
from asrkit.recipe.export.networks import check_int8, count_tuning_errors, write_networks
from asrkit.recipe.export.size_limit import shrink_export

_STUDENT_MEGABYTES = 40
_OPEN_MODEL_SETTINGS = (
    *("exp_dir", "data_dir", "language", "num_threads", "torchscript", "onnx"),
    *("sherpa_onnx", "hugging_face", "max_size", "max_wer_loss"),
)
_log = logging.getLogger(__name__)


def export(config: ExportConfig, out: Path) -> None:
    """Write the export to `out`, which must be new or an earlier export."""
    out = out.resolve()
    with locked_folder(out, beside=True):
        _check_replaceable(out)
        config.set_threads()
        location = _locate_open_model(config.exp_dir)
        with atomic_path(out) as folder:
            folder.mkdir()
            if location:
                name = _export_open_model(folder, location, config)
            else:
                name = _export_run(folder, config, out)
            OutputFolder(folder).record(folder)
            _check_replaceable(out)  # it may have been edited meanwhile
    _log.info(f"exported {name} to {out}")


def _locate_open_model(path: Path) -> ModelLocation | None:
    location = locate_model(path)
    if location and is_open_export(location):
        raise AsrkitError(
            f"{path} is an export already. Give {path / HUGGING_FACE} to convert its model again."
        )
    return location if location and location.kind == "huggingface" else None


def _export_open_model(folder: Path, location: ModelLocation, config: ExportConfig) -> str:
    """Write the export into `folder`, and return the model's name. The two functions below do likewise."""
    import_transformers(f"{location.name} is no exp/ folder or checkpoint. If it names a Hugging Face model")
    from asrkit.recipe.export.open_model import OpenModelExport  # it needs the extra huggingface

    given = flatten(config)
    for key, default in flatten(ExportConfig()).items():
        if key not in _OPEN_MODEL_SETTINGS and given[key] != default:
            raise AsrkitError(
                f"{flag_name(key)} applies to a run of train.py, and {location.name} is none. Leave it out."
            )
    OpenModelExport(location, config).write(folder)
    return location.name


def _export_initial_model(folder: Path, initial: InitialModel, config: ExportConfig) -> str:
    """Export the model that a run started from, where the run's tokens and head do not suit it."""
    location = initial.location
    if location.kind == "export":
        if config.sherpa_onnx or config.hugging_face or config.max_size:
            raise AsrkitError(
                f"{location.name} is an export already, and can only be copied. Leave out --sherpa-onnx, "
                "--hugging-face and --max-size, or give --trained-share 1."
            )
        shutil.copytree(location.path, folder, dirs_exist_ok=True)
        return f"a copy of {location.name}, without the recipe's LM,"

    from asrkit.recipe.export.open_model import OpenModelExport  # it needs the extra huggingface

    job = OpenModelExport(location, dataclasses.replace(config, language=config.language or initial.language))
    lm = initial.choose_lm()
    job.write(folder, lm)
    return f"{location.name}, {'with' if lm else 'without'} the recipe's LM,"


def _export_run(folder: Path, config: ExportConfig, out: Path) -> str:
    model = _load_run(config)
    if model.prepared_sets.data.teacher() and "streaming" in model.capabilities:
        config = _student_config(config, model)
        model = _load_run(config)
    model.prepared_sets.check_not_trained_on()
    rest = model.prepared_sets.network.initial
    if rest and Path(rest["name"]).resolve().is_relative_to(out):
        raise AsrkitError(
            f"{model.name} holds only the weights that were trained, and takes the others from {out}. Export to "
            "another folder."
        )
    mix = mix_with_initial(model, config.trained_share)
    config = dataclasses.replace(config, trained_share=mix.share, data_dir=model.prepared_sets.data.folder)
    if mix.initial and not (mix.share or mix.initial.can_mix):
        return _export_initial_model(folder, mix.initial, config)
    model = mix.choose_method()
    data = model.prepared_sets
    pipeline = model.build_pipeline()
    if data.language.has_own_pieces:
        from asrkit.recipe.export.fine_tuned import FineTunedExport  # it needs the extra huggingface

        data_lines = list(_describe_data(data.language, mix.share))
        FineTunedExport(model, model.tune(pipeline), data_lines, config).write(folder)
        return model.name
    if config.language:
        raise AsrkitError(f"--language applies to an open model, and {config.exp_dir} is none. Leave it out.")
    if any(scorer.needs_ref for scorer in pipeline.scorers):
        raise AsrkitError(
            f"{data.language.method_name} reads the references, so it cannot be exported. Choose another method."
        )
    if config.sherpa_onnx:
        sherpa.check_exportable(data, pipeline)
    if config.hugging_face:
        hugging_face.check_exportable(data)
    pipeline = model.tune(pipeline)
    if config.sherpa_onnx:
        sherpa.check_wer_without_lm(data, pipeline, config.max_wer_loss)
    _write_export(folder, model, pipeline, config)
    return model.name


def _load_run(config: ExportConfig) -> Model:
    return Model.load(
        config.exp_dir, epoch=config.epoch, avg=config.avg, data_dir=config.data_dir, decoding=config.decoding
    )


def _student_config(config: ExportConfig, model: Model) -> ExportConfig:
    """Return the settings for a model that runs live on a phone: a small export, tuned and measured in chunks."""
    decoding = config.decoding
    if not (decoding.chunk_ms or decoding.prefix_beam or model.language.decoding.scorers):
        decoding = dataclasses.replace(decoding, chunk_ms=DEFAULT_CHUNK_MS)
    if config.max_size is None:
        _log.info(f"a student is for a phone, so --max-size is {_STUDENT_MEGABYTES}")
    return dataclasses.replace(config, decoding=decoding, max_size=config.max_size or _STUDENT_MEGABYTES)


def _check_replaceable(out: Path) -> None:
    """Raise if `out` holds anything but an unchanged export."""
    OutputFolder(out, by_earlier_release=match_unrecorded_export_files(out)).check(out)


def _write_export(folder: Path, model: Model, pipeline: Pipeline, config: ExportConfig) -> None:
    data = model.prepared_sets
    network = data.network
    with_decoder = any(scorer.needs_encoder for scorer in pipeline.scorers)
    save_checkpoint(folder / CHECKPOINT, network.exported_checkpoint(with_decoder))
    if pipeline.search.weights:
        save_arrays(folder / SEARCH_WEIGHTS, pipeline.search.weights)
    _write_language(folder, data.language, pipeline)
    with network.on_cpu():
        write_networks(folder, data, pipeline, config.torchscript, config.onnx)
    errors = {"asrkit": count_tuning_errors(data, pipeline)}
    int8 = ONNX_FILES["onnx-int8"]
    if (folder / int8).exists():
        form = f"{int8}, without the second pass" if pipeline.scorers else int8
        errors[form] = check_int8(folder, data, pipeline, config.max_wer_loss)

    scales = model.tune_phrase_scale(pipeline).scales
    if not pipeline.scorers:
        del scales["rescoring_scale"], scales["rescoring_penalty"]
    of_sherpa = {}
    if config.sherpa_onnx:
        with network.on_cpu():
            of_sherpa = sherpa.write_sherpa_folder(folder, data, pipeline, config.max_size)
    if config.max_size:
        pipeline, shrunk = shrink_export(folder, data, pipeline, config.max_size)
        errors = {"at full size": errors["asrkit"], "asrkit": shrunk}
    errors |= of_sherpa
    calibration = data.calibrate(pipeline).fitted_calibration
    if config.hugging_face:
        hugging_face.write_folder(folder / HUGGING_FACE, network)
        errors[f"{HUGGING_FACE}/, which has no LM"] = hugging_face.count_errors(data, pipeline)

    initial = network.run_settings.get("init_from")
    write_card(
        folder,
        find_origin(Path(initial)) if initial else None,
        list(_describe_data(data.language, config.trained_share)),
        f"Measured on {len(data.tuning_utterances()):,} utterances of {', '.join(data.sets.tuning)}. The scales were "
        "tuned there, so it is optimistic: decode.py measures the test sets.",
        errors,
        "`model.onnx` maps `features` and `lengths` to `log_probs` over `tokens.txt`. "
        "`export.json` describes the features.",
        rate_name=data.data.rate_name(data.sets.tuning),
    )
    description = ExportDescription(
        features=network.features,
        token_set=network.token_set,
        chunk_multiple=network.chunk_multiple,
        audio=data.language.measure_audio_profile(),
        decoding=dataclasses.replace(data.language.decoding, scales=scales, calibration=calibration),
        search_weights=SEARCH_WEIGHTS if pipeline.search.weights else None,
        files=sorted(path.name for path in folder.iterdir()),
    )
    write_json(folder / DESCRIPTION, description.to_json())


def _write_language(folder: Path, language: RunLanguage, pipeline: Pipeline) -> None:
    """Write the graph, the lexicon with what spells new words, the word LM and whatever the scorers read."""
    pipeline.graph.save(folder / GRAPH)
    names = [RULES, *directory.FILES]
    if language.network.token_set.startswith("bpe"):
        names.append(BPE_MODEL)
    if (language.folder / G2P_FILE).is_file():
        names.append(G2P_FILE)
    for name in names:
        shutil.copyfile(language.folder / name, folder / name)
    for scorer in pipeline.scorers:
        scorer.save(folder)
    if language.has_word_graph and (lm := language.convert_word_lm()):
        shutil.copyfile(lm, folder / WORD_LM)


def _origin(source: LmSource) -> str:
    return "the training transcripts" if is_transcripts(source) else Path(str(source)).name


def _describe_data(language: RunLanguage, trained_share: float | None) -> Iterator[str]:
    """Yield the model card's lines on the data that the export was made from. They name no folder of the user's."""
    sets = language.data.sets()
    yield f"- Method: {language.method_name}, over the tokens {language.network.token_set}"
    yield f"- Training sets: {', '.join(sets.train)}"
    yield f"- Tuning sets: {', '.join(sets.tuning)}"
    if trained_share == 0:
        yield "- The weights are those of the initial model, and only the LM and the scales come from these sets"
    elif trained_share != 1:
        yield f"- The weights are the initial model's plus {trained_share:g} of what training changed"
    if teacher := language.data.teacher():
        labeller = find_origin(teacher)
        yield (
            f"- Speech without transcripts was labelled by `{labeller.name}`, whose licence is "
            f"{labeller.licence or 'unknown'}. Its results stand apart from those learnt from transcripts"
        )
    record = read_lm_record(language.folder)
    if language.has_word_graph and record:
        origin = _origin(Path(record["text"]) if record["text"] else ())
        if record.get("base_model"):
            origin += f" and the LM of {Path(record['base_model']).name}"
        elif record["arpa"]:
            origin = Path(record["arpa"]).name
        yield f"- The graph's LM is made from {origin}"
    if source := language.method_lm_source:
        kind = "rescoring" if language.has_word_graph else "token"
        yield f"- The {kind} LM is made from {_origin(source)}"
    if record.get("has_added_text") or record.get("added_words"):
        yield "- The LMs also hold what prepare.sh got as --add-text or --add-words"
    yield "- An LM holds words and word sequences of its text. Share it only where you could share those."
