"""prepare.sh: the order of the stages, and those that deal with audio."""

from __future__ import annotations

import dataclasses
import functools
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from asrkit.core.atomic import write_json
from asrkit.core.errors import AsrkitError, reported_errors
from asrkit.core.fingerprint import fingerprint
from asrkit.core.flags import parse_settings
from asrkit.core.machine import available_cores
from asrkit.core.progress import log_to_terminal
from asrkit.core.settings import flatten
from asrkit.data.corpus import Corpus, Transcript, audio_version, write_manifests
from asrkit.data.extraction import extract_features
from asrkit.data.noise import find_noise
from asrkit.recipe import prepare_lang
from asrkit.recipe.data_dir import FORMAT_VERSION, DataDir, Sets
from asrkit.recipe.prepare_config import PrepareConfig

_log = logging.getLogger(__name__)


class CorpusSource(Protocol):
    """What is particular to one corpus. A module with these functions is one."""

    def download(self, config: Any) -> None:
        """Fetch into `config.download_dir` whatever the user has not supplied."""

    def read(self, folder: Path, config: Any) -> Corpus:
        """Describe the corpus that lies in `folder`."""


def _write_set(data: DataDir, name: str, transcripts: Sequence[Transcript]) -> str:
    hours = write_manifests(transcripts, data.recordings_path(name), data.supervisions_path(name))
    return f"{len(transcripts):,} utterances, {len({t.speaker for t in transcripts})} speakers, {hours:.2f} h"


def _manifests(config: PrepareConfig, data: DataDir, source: CorpusSource) -> None:
    folder = config.corpus_dir or config.download_dir
    if not folder.is_dir():
        raise AsrkitError(
            f"{folder}: there is no such folder. Give the corpus as --corpus-dir, or let stage 0 download it."
        )
    corpus = source.read(folder, config)
    roles = {"training": corpus.train, "tuning": corpus.tuning, "test": corpus.test}
    for role, sets in roles.items():
        if not sets or not all(sets.values()):
            raise AsrkitError(
                f"{folder}: the corpus has nothing for a {role} set. Check that it is complete."
            )
    _log.info("  " + "; ".join(f"{role}: {', '.join(sets)}" for role, sets in roles.items()))
    for name, transcripts in (corpus.train | corpus.tuning | corpus.test).items():
        data.refresh(
            f"manifests/{name}",
            fingerprint([(t.id, str(t.audio), t.speaker, t.text, audio_version(t)) for t in transcripts]),
            [data.recordings_path(name), data.supervisions_path(name)],
            functools.partial(_write_set, data, name, transcripts),
        )
    if noise := config.musan_dir or corpus.noise:
        paths = find_noise(noise)
        write_json(data.noise_path, [str(path) for path in paths])
        _log.info(f"  noise: {len(paths):,} files in {noise}")
    own_files = (str(path) if path else None for path in (corpus.lexicon, corpus.phones, corpus.lm_arpa))
    described = Sets(list(corpus.train), list(corpus.tuning), list(corpus.test), *own_files)
    write_json(data.sets_path, {"format_version": FORMAT_VERSION, **described._asdict()})


def _features_of(config: PrepareConfig, data: DataDir, name: str, speeds: Sequence[float]) -> None:
    manifests = (data.require(data.recordings_path(name), 1), data.require(data.supervisions_path(name), 1))
    version = fingerprint(
        data.version(f"manifests/{name}"), flatten(config.features), speeds, config.feature_storage
    )
    outputs = (data.cuts_path(name), data.features_folder(name))

    def build() -> str:
        jobs = config.num_jobs or available_cores()
        extract_features(manifests, *outputs, version, config.features, speeds, config.feature_storage, jobs)
        return (
            f"{config.features.size} × {config.features.feature_type} at speed {', '.join(map(str, speeds))}"
        )

    # The cuts name their features by absolute path, for lhotse. After a move they alone are rewritten.
    data.refresh(f"features/{name}", fingerprint(version, str(data.folder)), outputs, build)


def _features(config: PrepareConfig, data: DataDir) -> None:
    sets, settings = data.sets(), flatten(config.features)
    if data.feature_settings_path.exists() and data.feature_config() != config.features:
        data.feature_settings_path.unlink()  # until every set has the new ones, nothing may train on them
    for name in sets.names:
        _features_of(
            config, data, name, (1.0, 0.9, 1.1) if config.speed_perturb and name in sets.train else (1.0,)
        )
    write_json(data.feature_settings_path, settings)


def prepare(config: PrepareConfig, source: CorpusSource) -> None:
    for name in ("lexicon", "lm_arpa", "lm_text"):
        if (path := getattr(config, name)) and not path.is_file():
            raise AsrkitError(f"{path}: there is no such file. Correct --{name.replace('_', '-')}.")
    if config.corpus_dir and not config.corpus_dir.is_dir():
        raise AsrkitError(
            f"{config.corpus_dir}: there is no such folder. Correct --corpus-dir, or leave it out to download."
        )
    config = dataclasses.replace(config, data_dir=config.data_dir.resolve())
    data = DataDir(config.data_dir)
    stages = [
        ("download", lambda: source.download(config)),
        ("manifests", lambda: _manifests(config, data, source)),
        ("features", lambda: _features(config, data)),
        ("tokens, lexicon and P", lambda: prepare_lang.lexicons(config, data)),
        ("word LM", lambda: prepare_lang.grammars(config, data)),
        ("decoding graph", lambda: prepare_lang.decoding_graphs(config, data)),
    ]
    for number in range(config.stage, config.stop_stage + 1):
        title, run = stages[number]
        _log.info(f"Stage {number}: {title}")
        run()


def prepare_main(
    recipe_dir: Path,
    source: CorpusSource,
    settings: type[PrepareConfig] = PrepareConfig,
    argv: Sequence[str] | None = None,
) -> None:
    """Run prepare.sh for the recipe in `recipe_dir`, whose `conf/prepare.yaml` is the default `--conf`.

    `settings` may be a subclass with settings of the corpus's own, which `source` then receives.
    """
    with reported_errors():
        log_to_terminal()
        defaults = {"data_dir": recipe_dir / "data", "download_dir": recipe_dir / "download"}
        conf = recipe_dir / "conf" / "prepare.yaml"
        prepare(
            parse_settings(
                settings, sys.argv[1:] if argv is None else argv, defaults, conf if conf.exists() else None
            ),
            source,
        )
