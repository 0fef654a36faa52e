"""prepare.sh: the order of the stages, and those that deal with audio."""

from __future__ import annotations

import dataclasses
import functools
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from asrkit.core.atomic import write_json
from asrkit.core.compute.machine import available_cores
from asrkit.core.errors import AsrkitError, reported_errors
from asrkit.core.fingerprint import fingerprint
from asrkit.core.flags import parse_settings
from asrkit.core.progress import log_to_terminal
from asrkit.core.settings import flatten
from asrkit.data.batches.noise import find_noise
from asrkit.data.corpus import Corpus, Transcript, audio_version, write_manifests
from asrkit.data.data_dir import FORMAT_VERSION, DataDir, Sets
from asrkit.data.extraction import Extraction
from asrkit.recipe.prepare.config import PrepareConfig
from asrkit.recipe.prepare.graphs import build_decoding_graph, build_grammar
from asrkit.recipe.prepare.lang_sources import LangSources
from asrkit.recipe.prepare.lexicon import build_lexicon
from asrkit.recipe.prepare.own_corpus import OwnCorpusConfig, import_corpus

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
    own_files = (str(path) if path else None for path in (corpus.lexicon, corpus.phones, corpus.lm_arpa))
    _describe(
        data,
        Sets(list(corpus.train), list(corpus.tuning), list(corpus.test), *own_files),
        config.musan_dir or corpus.noise,
    )


def _describe(data: DataDir, sets: Sets, noise: Path | None) -> None:
    if noise:
        paths = find_noise(noise)
        write_json(data.noise_path, [str(path) for path in paths])
        _log.info(f"  noise: {len(paths):,} files in {noise}")
    write_json(data.sets_path, {"format_version": FORMAT_VERSION, **sets._asdict()})


def _features_of(config: PrepareConfig, data: DataDir, name: str, speeds: Sequence[float]) -> None:
    manifests = (data.require(data.recordings_path(name), 1), data.require(data.supervisions_path(name), 1))
    # After a dash, an imported set's version says where data/ was, which changes no feature.
    audio, folder = data.version(f"manifests/{name}").partition("-")[0], data.features_folder(name)
    version = fingerprint(audio, flatten(config.features), speeds, config.feature_storage)
    extraction = Extraction(
        manifests, folder, data.conversions, version, config.features, speeds, config.feature_storage
    )
    processes = config.num_jobs or available_cores()
    if config.feature_job:
        _log.info(
            f"  features/{name}: job {config.feature_job} made {extraction.extract(processes, *config.job)} shards"
        )
        return

    def build() -> str:
        extraction.finish(processes, data.cuts_path(name))
        return (
            f"{config.features.size} × {config.features.feature_type} at speed {', '.join(map(str, speeds))}"
        )

    # The cuts name their features by absolute path, for lhotse. After a move they alone are rewritten.
    data.refresh(
        f"features/{name}", fingerprint(version, str(data.folder)), (data.cuts_path(name), folder), build
    )


def _features(config: PrepareConfig, data: DataDir) -> None:
    sets, settings = data.sets(), flatten(config.features)
    if (
        not config.feature_job
        and data.feature_settings_path.exists()
        and data.feature_config() != config.features
    ):
        data.feature_settings_path.unlink()  # until every set has the new ones, nothing may train on them
    for name in sets.names:
        _features_of(
            config, data, name, (1.0, 0.9, 1.1) if config.speed_perturb and name in sets.train else (1.0,)
        )
    if not config.feature_job:
        write_json(data.feature_settings_path, settings)


def _imported_manifests(config: PrepareConfig, data: DataDir) -> None:
    assert isinstance(config, OwnCorpusConfig)
    _describe(data, import_corpus(config, data), config.musan_dir)


def _for_each_lang(config: PrepareConfig, data: DataDir, build: Callable[[LangSources], None]) -> None:
    for tokens in config.tokens:
        build(LangSources(config, data, tokens))


def prepare(config: PrepareConfig, source: CorpusSource | None) -> None:
    for name in ("lexicon", "lm_arpa", "lm_text", "normalization", "add_words", "add_text"):
        if (path := getattr(config, name)) and not path.is_file():
            raise AsrkitError(f"{path}: there is no such file. Correct --{name.replace('_', '-')}.")
    if config.corpus_dir and not config.corpus_dir.is_dir():
        raise AsrkitError(
            f"{config.corpus_dir}: there is no such folder. Correct --corpus-dir, or leave it out to download."
        )
    config = dataclasses.replace(config, data_dir=config.data_dir.resolve())
    data = DataDir(config.data_dir)
    stages = [
        ("download", lambda: source.download(config) if source else None),
        (
            "manifests",
            lambda: _manifests(config, data, source) if source else _imported_manifests(config, data),
        ),
        ("features", lambda: _features(config, data)),
        ("tokens, lexicon and P", lambda: _for_each_lang(config, data, build_lexicon)),
        ("word LM", lambda: _for_each_lang(config, data, build_grammar)),
        ("decoding graph", lambda: _for_each_lang(config, data, build_decoding_graph)),
    ]
    for number in range(config.stage if source else max(1, config.stage), config.stop_stage + 1):
        title, run = stages[number]
        _log.info(f"Stage {number}: {title}")
        run()


def prepare_main(
    recipe_dir: Path,
    source: CorpusSource | None = None,
    settings: type[PrepareConfig] = PrepareConfig,
    argv: Sequence[str] | None = None,
) -> None:
    """Run prepare.sh for the recipe in `recipe_dir`, whose `conf/prepare.yaml` is the default `--conf`.

    `settings` may be a subclass with settings of the corpus's own, which `source` then receives. Without a
    `source`, the setting `corpus` names a corpus in any form that asrkit recognises.
    """
    settings = settings if source or issubclass(settings, OwnCorpusConfig) else OwnCorpusConfig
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
