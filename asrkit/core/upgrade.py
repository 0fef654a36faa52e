"""Bring what earlier releases stored to today's form. No other module asks how old stored data is.

The code that opens stored data calls one of these functions, and then handles only today's form:

    upgrade_*       returns the data in today's form, or updates a folder in place
    infer_*         works out what an earlier release did not store
    drop_later_*    leaves newer fields out of a fingerprint, so that stored fingerprints stay valid
    *_unrecorded_*  recognises asrkit's own files in a folder from before `.asrkit-files` listed them

tests/releases/ holds what each release stored, and checks that it opens.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from asrkit.core.atomic import write_json, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import checksum, fingerprint, json_blocks
from asrkit.core.outputs import RECORD, OutputFolder
from asrkit.core.scratch import DiskMap
from asrkit.core.textfile import read_json, read_lines, read_text

# Settings: YAML files, hparams.yml, and the settings in checkpoints and exports

_RETIRED_KEYS = ("revision", "defaults_revision", "kept_flags", "init_overrides")
"""Records that earlier releases put into YAML files and into hparams.yml. They are passed over."""
_FEATURE_TEACHER_KEYS = ("teacher", "teacher_layer", "teacher_dims", "teacher_weight")
"""train.py's settings for predicting a teacher's encoder, which a run of release 0.2 stored."""
_PAPER_FORM = {"spectral_channels": 0, "rotary_positions": False, "residual_init": 1.0}
_PAPER_FORM |= {"subsampling": 4, "attention_stride": 1}
_MISSING_KEYS: dict[str, dict[str, Any]] = {
    "conformer": {**_PAPER_FORM, "norm_each_block": True},
    "transformer": {**_PAPER_FORM, "position_kernel_size": 0},
    "contextnet": {"spectral_channels": 0, "identity_shortcuts": False},
    "convnet": {"spectral_channels": 0, "context_every": 0},
    "speech run": {
        "target_updates": None,
        "pause_prob": 0.0,
        "feature_norm": "utterance",
        "regularization": 0.0,
    },
    "data folder": {"lm_keeps_held_out": True, "empty_texts": "drop"},
}
"""The values that held before these settings existed, where today's default or YAML files have another."""


def upgrade_model_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with which today's encoder is built as the stored one was."""
    settings = {**_MISSING_KEYS.get(str(stored.get("model_type")), {}), **stored}
    if settings.get("model_type") in ("conformer", "transformer"):
        # Release 0.2.0 stored values for these that had no effect. In a YAML file, they are still text.
        if str(settings.get("vgg_frontend")).lower() == "true" or settings.get("frontend_channels"):
            settings["spectral_channels"] = 0
        if str(settings.get("is_espnet_structure")).lower() == "true":
            settings |= {"rotary_positions": False, "norm_each_block": True}
    return settings


def upgrade_run_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a run, from hparams.yml or from a checkpoint."""
    if "optimizer" in stored:  # prepare.sh has a setting `teacher` of its own
        stored = {key: value for key, value in stored.items() if key not in _FEATURE_TEACHER_KEYS}
    if "origin" in stored or "optimizer" not in stored:
        return dict(stored)
    is_speech = "loss" in stored and "tokens" in stored
    settings = upgrade_model_settings(_MISSING_KEYS["speech run"] | dict(stored) if is_speech else stored)
    settings = {key: value for key, value in settings.items() if key not in _RETIRED_KEYS}
    if not settings.get("schedule"):
        settings["schedule"] = "noam" if settings["optimizer"] == "noam" else "constant"
    flags = list(stored.get("kept_flags", ()))
    if is_speech and int(stored.get("defaults_revision", 1)) == 1:
        # The recipes' YAML files have changed since 0.1.0. Like flags, its settings win over those files.
        flags = [key for key in settings if key != "num_epochs"]
    return settings | {"origin": {"flags": flags}}


def upgrade_conf(values: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """Return a YAML file's settings, and whether a folder stored them, as it does hparams.yml."""
    is_stored = isinstance(values.get("origin"), dict) or {"local_rank", "max_bad_steps"} <= values.keys()
    if is_stored:
        values = upgrade_run_settings(values)
        del values["origin"]
    return {key: value for key, value in values.items() if key not in _RETIRED_KEYS}, is_stored


def upgrade_feature_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the feature settings of a data folder, a checkpoint or an export in today's form."""
    return {"resampler": "lhotse", **stored}


def drop_later_feature_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that go into the names of feature shards.

    Releases before the `resampler` field always used lhotse's filter. Leaving that value out keeps their shards valid.
    """
    return {key: value for key, value in settings.items() if (key, value) != ("resampler", "lhotse")}


# Checkpoints


def upgrade_checkpoint_settings(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint whose settings have every key that decides its model and its schedule."""
    upgraded = dict(checkpoint)
    if "settings" in checkpoint:
        upgraded["settings"] = upgrade_run_settings(checkpoint["settings"])
    if "model_settings" in checkpoint:
        upgraded["model_settings"] = upgrade_model_settings(checkpoint["model_settings"])
        if "identity" in checkpoint:
            upgraded["identity"] = upgrade_model_settings(checkpoint["identity"])
    return upgraded


def _step_after_epoch(exp_dir: Path, epoch: int) -> int:
    """Return the step at which `epoch` ended, or 0 if `exp_dir` does not record it."""
    try:
        return int(yaml.safe_load((exp_dir / f"epoch-{epoch}-info").read_bytes())["step"])
    except (OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
        return 0


def upgrade_trainer_state(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the checkpoint that was read from `path`, with `plan` and with `best_step` in its `progress`."""
    if "sync" not in checkpoint or "plan" in checkpoint:  # an export's or a rank's file has no "sync"
        return checkpoint
    settings = checkpoint["settings"]
    progress = checkpoint["progress"]
    # Earlier releases planned a run from its first epoch, anew on each start.
    updates = _step_after_epoch(path.parent, 1) or math.ceil(progress["batches"] / settings["accum_grad"])
    return checkpoint | {
        "plan": {"epochs": settings["num_epochs"], "updates_per_epoch": updates},
        "progress": {"best_step": _step_after_epoch(path.parent, progress["best_epoch"])} | progress,
    }


def check_resumable(checkpoint: Mapping[str, Any], path: Path) -> None:
    """Raise if the run had a part that no longer exists, whose state its optimiser holds."""
    if "student.output.weight" in checkpoint["model"]:
        raise AsrkitError(
            f"{path} was trained with train.py --teacher, which no longer exists, so the run cannot continue. It still "
            "decodes and exports. To train it further, give it as --init-from, with another --exp-dir."
        )


def is_unrecorded_run(settings: Path) -> bool:
    """Return whether train.py wrote this hparams.yml, perhaps in a release that kept no record of its files."""
    return settings.is_file() and b"\nexp_dir: " in settings.read_bytes()


def upgrade_speech_checkpoint(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a speech model's checkpoint with the entries that describe its head.

    Earlier releases did not write those entries, so they are worked out from the weights' names.
    """
    weights = stored["model"]
    head: dict[str, Any] = {"search": "ctc", "head_settings": {}}
    if "loss.transducer.embed.weight" in weights:
        predictor_dim = weights["loss.transducer.embed.weight"].shape[1]
        joiner_dim = weights["loss.transducer.output.weight"].shape[1]
        settings = {"loss": "transducer", "predictor_dim": predictor_dim, "joiner_dim": joiner_dim}
        head = {"search": "transducer", "head_settings": settings}
    elif "loss.p_logits" in weights:
        head["head_settings"] = {"learn_p": True}
    features = upgrade_feature_settings(stored["feature_settings"])
    return {"own_features": False, "default_method": "1best", **head, **stored, "feature_settings": features}


# Data folders: their settings, stamps and indexes

_PREPARE_ALTERNATIVES = (("lm_text", "lm_arpa"), ("corpus", "corpora", "corpus_dir"))


def infer_data_settings(folder: Path) -> dict[str, Any]:
    """Return what can be told of the settings of a `data/` from before settings.yml. A new folder has none."""
    if (folder / "settings.yml").is_file():  # it holds no setting if the folder's first run was refused
        return {}
    if (folder / "prepare_flags.json").is_file():
        return _settings_from_flags(read_json(folder / "prepare_flags.json"))
    if not (folder / "corpus.json").is_file():
        return {}
    settings = dict(_MISSING_KEYS["data folder"])
    newest = max(folder.glob("lang_*/lm_source.json"), key=os.path.getmtime, default=None)
    lm = read_json(newest) if newest else {}
    if lm.get("text"):
        settings["lm_text"] = lm["text"]
    elif (
        lm.get("arpa") not in (None, read_json(folder / "corpus.json").get("lm_arpa"))
        and "base_model" not in lm
    ):
        settings["lm_arpa"] = lm["arpa"]
    return settings


def _settings_from_flags(flags: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Each flag has its `value` or its `paths`, and under `conf` what the YAML file said of it and its alternatives."""
    settings = {}
    conf_values: dict[str, Any] = {}
    for key, flag in flags.items():
        settings[key] = flag["value"] if "value" in flag else ",".join(flag["paths"])
        keys = next((keys for keys in _PREPARE_ALTERNATIVES if key in keys), [key])
        conf_values |= {each: value for each, value in zip(keys, flag["conf"]) if value is not None}
    conf = settings.pop("conf", None)
    return settings | {"origin": {"conf": conf, "conf_values": conf_values, "flags": list(settings)}}


def infer_data_choices(folder: Path) -> dict[str, Any]:
    """Return the settings of a data folder that releases up to 0.2 did not store, but read off its files."""
    choices: dict[str, Any] = {}
    features = folder / "features"
    if (features / "settings.json").exists():
        choices["feature_storage"] = "none"
        settings = upgrade_feature_settings(read_json(features / "settings.json"))
        choices |= {key: value for key, value in settings.items() if key == "resampler"}
    # Speed copies follow their originals, so a set's last shard has some if any shard does.
    last_shards = [max(each.glob("[!.]*/cuts.jsonl"), default=None) for each in features.glob("*/")]
    for cuts in filter(None, last_shards):
        choices["feature_storage"] = "lilcom" if cuts.with_name("features.lca").exists() else "numpy"
        if b'"transforms": [{"name": "Speed"' in cuts.read_bytes():
            choices["speed_copies"] = "stored"
    if (folder / "lang_phone" / "words.txt").exists():
        choices["g2p"] = (folder / "lang_phone" / "g2p.npz").exists()
    return choices


def _joined_digest(*values: Any) -> str:
    """Return the fingerprint of releases up to 0.2, which joined the inputs with nothing in between."""

    def blocks() -> Iterator[bytes]:
        for value in values:
            if isinstance(value, Path):
                with value.open("rb") as stream:
                    yield from iter(lambda: stream.read(2**20), b"")
            else:
                yield from json_blocks(value)

    return checksum(blocks())


def _released_stamp(name: str, inputs: Mapping[str, Any]) -> str:
    """Return what releases up to 0.2 wrote to .stamps/`name`. They took the inputs in the same order."""
    values = [value for key, value in inputs.items() if key not in ("add_words", "add_text")]
    added = [inputs["add_words"]] if "add_words" in inputs else []
    added += ["add_text", inputs["add_text"]] if "add_text" in inputs else []
    if name.startswith("features."):
        return _joined_digest(inputs["shards"], inputs["folder"], *inputs["derived_speeds"])
    if name.endswith(".G"):
        return _joined_digest(values[0]) + _joined_digest(*values[1:], *added)
    if name.endswith(".LG_open"):
        return _joined_digest(_joined_digest(*values[:-1]), values[-1])
    return _joined_digest(_joined_digest(*values), *added) if added else _joined_digest(*values)


def upgrade_stamp(stamp: Path, inputs: Mapping[str, Any], version: str) -> None:
    """Write `version` to the stamp of a step of prepare.sh, if a release built that step from the same inputs."""
    stored = stamp.read_text().strip() if stamp.is_file() else version
    if stored != version and stored == _released_stamp(stamp.name, inputs):
        write_lines(stamp, [version])


def upgrade_data_format(description: Path, version: int) -> None:
    """Raise the format in corpus.json to `version`, before feature shards in that format are written."""
    stored = read_json(description) if description.exists() else None
    if stored and stored["format_version"] < version:
        write_json(description, stored | {"format_version": version})


def upgrade_data_folder(folder: Path) -> None:
    """Delete the indexes of releases up to 0.2, and record the files of release 0.1 as written by asrkit."""
    for index in folder.glob("cache/*.index"):
        if not re.search(r"-[0-9a-f]{16}$", index.stem):
            index.unlink(missing_ok=True)
    if (folder / RECORD).exists() or not ((folder / "corpus.json").exists() or (folder / ".stamps").exists()):
        return
    patterns = ("manifests/*.jsonl.gz", "features/cuts_*.jsonl.gz", "noise.json")
    files = [path for pattern in patterns for path in folder.glob(pattern)]
    files += [path for rules in folder.glob("lang_*/normalization.yaml") for path in rules.parent.iterdir()]
    OutputFolder(folder).record(*filter(Path.is_file, files))


# Imported corpora


def _read_json_lines(path: Path) -> Iterator[Any]:
    return (json.loads(line) for _, line in read_lines(path) if line.strip())


def upgrade_split(
    path: Path,
    manifests: Iterable[tuple[str, Path, Path]],
    digests: Iterable[tuple[str, Sequence[str]]],
    normalize: Callable[[str], Sequence[str]],
    origin_of: Callable[[str], str],
) -> Iterator[Sequence[Any]]:
    """Yield the rows of manifests/split.jsonl.gz. A folder from before that file gets them from its manifests.

    Args:
        manifests: each set's split, recordings and supervisions.
        digests: each audio file of the corpus, with the digests of its channels.
        normalize: from a transcript to its words.
        origin_of: from the id of a perturbed copy to that of its original.
    """
    if path.exists():
        yield from _read_json_lines(path)
        return
    digests_of_file = DiskMap()
    for file, channels in digests:
        digests_of_file.add(file, channels)
    for split, recordings, supervisions in manifests:
        if not (recordings.exists() and supervisions.exists()):
            continue
        digests_of_recording = DiskMap()
        for entry in _read_json_lines(recordings):
            digests_of_recording.add(entry["id"], digests_of_file.get(entry["sources"][0]["source"]))
        for entry in _read_json_lines(supervisions):
            digest = dict(enumerate(digests_of_recording.get(entry["recording_id"]) or ())).get(
                entry["channel"], ""
            )
            words = " ".join(normalize(entry.get("text") or ""))
            key, origin = entry["id"], origin_of(entry["id"])
            yield split, key, digest, entry["start"], entry["duration"], origin, origin != key, words


def upgrade_probe(fields: list[Any]) -> list[Any]:
    """Return the fields of a probe in imported/probes.jsonl. "misstated length" was a kind of WAV copy."""
    return ["converted" if field == "misstated length" else field for field in fields]


def is_unrecorded_report(report: Path, histograms: Path, record: Path) -> bool:
    """Return whether a corpus's report is from before asrkit recorded its outputs. It ends in its totals."""
    is_whole = report.exists() and histograms.exists()
    return is_whole and not record.exists() and report.read_bytes().endswith(b" notes\n")


# Text rules and decoding graphs

_FIRST_RULES_TITLE = "# How text is normalised in transcripts, LM text, the lexicon and scoring."
_FIRST_RULES = {
    "case",
    "punctuation",
    "substitutions",
    "marks",
    "turkish",
    "apostrophes",
    "digits",
    "unspaced",
}
_LATER_RULES = {"characters": (), "word_boundaries": "punctuation", "language": "en"}
"""The text rules that the first release lacked, with the values that reproduce its behaviour."""


def infer_text_rules(path: Path, given: Collection[str]) -> dict[str, Any]:
    """Return the rules that a normalization.yaml means without naming them. `given` are those that it names.

    The first release split words at all punctuation. Its files have its title line, or name all of its rules.
    """
    if "word_boundaries" not in given and (
        _FIRST_RULES.issubset(given) or _FIRST_RULES_TITLE in read_text(path)
    ):
        return {"word_boundaries": "punctuation"}
    return {}


def drop_later_text_rules(rules: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text rules that stored fingerprints cover: a later rule counts only where it changes something."""
    return {name: value for name, value in rules.items() if (name, value) not in _LATER_RULES.items()}


def upgrade_graph_arrays(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arrays of a decoding graph's file. The first release's graphs had no pieces among their words."""
    return {"first_piece": 0, **stored}


# Exports

_UNRECORDED_EXPORT_FILES = re.compile(
    r"rescoring/(lm\.json|(key|suffix|log_prob|backoff)\.npy)|"
    r"sherpa-onnx/((streaming-)?(model|encoder|decoder|joiner)(\.int8)?\.onnx|"
    r"HLG\.fst|words\.txt|tokens\.txt|settings\.json|transcribe\.py)|"
    r"(?!rescoring/|sherpa-onnx/).*"
)
"""export.json lists an export's subfolders, but not the files in them."""


def upgrade_export(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of an export.json in format 3."""
    if stored["format_version"] >= 3:
        return dict(stored)
    rescoring = stored.get("rescoring") or {}
    description = {
        "token_set": None,
        "chunk_multiple": 0,
        "audio": None,
        "scorers": ["lattice-ngram"] if rescoring else [],  # release 0.1.0 had this one scorer
        "num_paths": 100,
        "prefix_beam": 0,
        "calibration": None,
        "files": ["model.pt"],
        **stored,
    }
    is_transducer = "internal_lm_scale" in stored["scales"]
    return description | {
        "features": upgrade_feature_settings(stored["features"]),
        "scales": {**stored["scales"], **rescoring, "phrase_scale": stored.get("phrase_scale", 0.6)},
        "head_search": "transducer" if is_transducer else "ctc",
        "search_weights": "joiner.npz" if is_transducer else None,
    }


def match_unrecorded_export_files(folder: Path) -> Callable[[Path], bool]:
    """Return a test for whether a file in `folder` belongs to an export from before `.asrkit-files` existed."""
    listed = []
    if (folder / "export.json").is_file() and not (folder / RECORD).exists():
        description = read_json(folder / "export.json")
        if isinstance(description, dict) and "format_version" in description:
            listed = ["export.json", *description.get("files", ())]

    def belongs(path: Path) -> bool:
        name = path.relative_to(folder)
        return name.parts[0] in listed and _UNRECORDED_EXPORT_FILES.fullmatch(name.as_posix()) is not None

    return belongs


# Results of decode.py, `asrkit segment` and `asrkit label`

_UNRECORDED_RESULTS = re.compile(r"settings\.json|(ref|hyp|errors|summary|report|audio|lattices|conditions)-")


def upgrade_decoding_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of a settings.json of decode.py. Release 0.1.0 wrote no "version"."""
    return {**stored, "version": stored.get("version") or fingerprint(stored)}


def upgrade_decoding_folder(folder: Path) -> None:
    """Record as asrkit's own the results that decode.py wrote into `folder` before `.asrkit-files` existed."""
    if (folder / RECORD).exists() or not (folder / "settings.json").is_file():
        return
    settings = read_json(folder / "settings.json")
    if isinstance(settings, dict) and "method" in settings:
        OutputFolder(folder).record(
            *(path for path in folder.iterdir() if _UNRECORDED_RESULTS.match(path.name))
        )


def upgrade_tuned_scales(folder: Path) -> None:
    """Split a decoding folder's tuned.json, which held all results by fingerprint, into the files of `cached`.

    The search's scales become tuned-FINGERPRINT.json, and the phrase scale tuned-phrases-FINGERPRINT.json.
    If the file is damaged or the folder is read-only, the scales are tuned again.
    """
    with suppress(OSError, ValueError, AttributeError):
        for key, scales in json.loads((folder / "tuned.json").read_bytes()).items():
            if re.fullmatch(r"(phrases )?[0-9a-f]{16}", key):
                write_json(folder / f"tuned-{key.replace(' ', '-')}.json", scales)
        (folder / "tuned.json").unlink()


def is_unrecorded_labelling_output(log: Path) -> bool:
    """Return whether `segment` or `label` wrote this left-out.log, in a release that kept no record of its files."""
    if (log.parent / RECORD).exists() or not log.is_file():
        return False
    return re.match(rb"kept [\d,]+ utterances: ", log.read_bytes()) is not None
