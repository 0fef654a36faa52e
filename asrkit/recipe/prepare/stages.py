"""prepare.sh: the order of the stages, and what each is given."""

from __future__ import annotations

import dataclasses
import logging
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Protocol

from asrkit.core.compute.machine import available_cores
from asrkit.core.errors import AsrkitError, reported_errors
from asrkit.core.flags import parse_settings
from asrkit.core.locking import locked_folder, shared_folder
from asrkit.core.progress import log_to_terminal
from asrkit.corpus.transcripts import Corpus
from asrkit.data.data_dir import DataDir, Sets
from asrkit.lang.lexicon.subwords import BpeModel
from asrkit.recipe.prepare.config import PrepareConfig
from asrkit.recipe.prepare.features import FeatureStage, build_features, build_indexes
from asrkit.recipe.prepare.graphs import build_decoding_graph, build_grammar
from asrkit.recipe.prepare.kept_flags import KeptFlags, flag_keys
from asrkit.recipe.prepare.labelled import with_labelled_set
from asrkit.recipe.prepare.lang_sources import LangSources
from asrkit.recipe.prepare.lexicon import build_lexicon
from asrkit.recipe.prepare.manifests import build_manifests, describe_corpus
from asrkit.recipe.prepare.own_corpus import OwnCorpusConfig, import_corpus

_INPUT_FILES = ("bpe_model", "lexicon", "lm_arpa", "lm_text", "normalization", "add_words", "add_text")
"""The settings that name a file."""
_log = logging.getLogger(__name__)


class CorpusSource(Protocol):
    """What is particular to one corpus. A module with these functions is one."""

    def download(self, config: Any) -> None:
        """Fetch into `config.download_dir` whatever the user has not supplied."""

    def read(self, folder: Path, config: Any) -> Corpus:
        """Describe the corpus that lies in `folder`."""


@dataclasses.dataclass(frozen=True)
class _Stages:
    """Each method hands one stage its own settings and the paths of its inputs."""

    config: PrepareConfig
    source: CorpusSource | None
    data: DataDir

    def download(self) -> None:
        assert self.source is not None
        self.source.download(self.config)

    def manifests(self) -> None:
        config = self.config
        if self.source is None:
            assert isinstance(config, OwnCorpusConfig)
            describe_corpus(
                self._with_labelled(import_corpus(config, self.data)), config.musan_dir, self.data
            )
            return
        folder = config.corpus_dir or config.download_dir
        if not folder.is_dir():
            raise AsrkitError(
                f"{folder}: there is no such folder. Give the corpus as --corpus-dir, or let stage 0 download it."
            )
        corpus = self.source.read(folder, config)
        sets = build_manifests(corpus, folder, self.data)
        describe_corpus(self._with_labelled(sets), config.musan_dir or corpus.noise, self.data)

    def features(self) -> None:
        config = self.config
        stage = FeatureStage(
            features=config.features,
            storage=config.feature_storage,
            speed_perturb=config.speed_perturb,
            speed_copies=config.speed_copies,
            processes=config.num_jobs or available_cores(),
            job=config.job if config.feature_job else None,
            check_disk=config.check_disk,
        )
        build_features(stage, self.data)

    def lexicons(self) -> None:
        for tokens in self.config.tokens:
            build_lexicon(self._lang_sources(tokens))
        build_indexes(self.config.tokens, self.data)

    def word_lms(self) -> None:
        for tokens in self.config.tokens:
            build_grammar(self._lang_sources(tokens))

    def decoding_graphs(self) -> None:
        if self.config.open_vocabulary and set(self.config.tokens) == {"phone"}:
            _log.warning(
                "open_vocabulary has no effect: it needs characters or BPE, since phones spell no words"
            )
        for tokens in self.config.tokens:
            build_decoding_graph(self._lang_sources(tokens))

    def _with_labelled(self, sets: Sets) -> Sets:
        return with_labelled_set(sets, self.config.labelled, self.data) if self.config.labelled else sets

    def _lang_sources(self, tokens: str) -> LangSources:
        return LangSources(self.config, self.data, tokens)


_STAGES = (
    ("download", _Stages.download),
    ("manifests", _Stages.manifests),
    ("features", _Stages.features),
    ("tokens, lexicon and P", _Stages.lexicons),
    ("word LM", _Stages.word_lms),
    ("decoding graph", _Stages.decoding_graphs),
)


def _check_inputs(config: PrepareConfig) -> None:
    for name in _INPUT_FILES:
        path = getattr(config, name)
        if path and not path.is_file():
            raise AsrkitError(f"{path}: there is no such file. Correct --{name.replace('_', '-')}.")
    if config.corpus_dir and config.stage <= 1 and not config.corpus_dir.is_dir():
        raise AsrkitError(
            f"{config.corpus_dir}: there is no such folder. Correct --corpus-dir, or give none to download."
        )


def _token_sets(config: PrepareConfig) -> tuple[str, ...]:
    """Return `config.tokens`, with the set of a BPE model that is given."""
    if not config.bpe_model:
        return config.tokens
    name = BpeModel(config.bpe_model).require_token_set(*config.tokens)
    return tuple(dict.fromkeys([*config.tokens, name]))


def prepare(config: PrepareConfig, source: CorpusSource | None, kept: KeptFlags | None = None) -> None:
    """Run the stages that `config` asks for. Without a `source` there is nothing to download."""
    _check_inputs(config)
    storing = kept.storing(config) if kept else nullcontext()
    config = dataclasses.replace(config, data_dir=config.data_dir.resolve(), tokens=_token_sets(config))
    data = DataDir(config.data_dir)
    data.format_version()  # a newer folder is refused before anything in it is changed
    stages = _Stages(config, source, data)
    first = config.stage if source else max(1, config.stage)
    # The tasks of a job array write side by side, each to shards of its own.
    lock = shared_folder if config.feature_job else locked_folder
    with lock(data.folder, "--data-dir"), storing:
        data.record_earlier_files()
        for number in range(first, config.stop_stage + 1):
            title, run = _STAGES[number]
            _log.info(f"Stage {number}: {title}")
            run(stages)


def _check_repeated_flags(argv: Sequence[str]) -> None:
    """Say so if an input is given twice. The last one holds, so that a script's own flags can be overridden."""
    keys = Counter(flag_keys(argv))
    if keys["corpus"] + keys["corpora"] > 1:
        raise AsrkitError("--corpus takes one corpus. Give several as --corpora A,B, or list them in --conf.")
    for key in (
        *_INPUT_FILES,
        "corpus_dir",
        "labelled",
        "musan_dir",
        "conf",
        "tokens",
        "columns",
        "language",
        "tiers",
    ):
        if keys[key] > 1:
            _log.warning(f"--{key.replace('_', '-')} is given {keys[key]} times, and only the last is used")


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
    if source is None and not issubclass(settings, OwnCorpusConfig):
        settings = OwnCorpusConfig
    if argv is None:
        argv = sys.argv[1:]
    with reported_errors():
        log_to_terminal()
        _check_repeated_flags(argv)
        defaults = {"data_dir": recipe_dir / "data", "download_dir": recipe_dir / "download"}
        conf = recipe_dir / "conf" / "prepare.yaml"
        default_conf = conf if conf.exists() else None
        kept = KeptFlags(argv, settings, recipe_dir, default_conf)
        kept.show()
        prepare(parse_settings(settings, [*argv, *kept.argv], defaults, default_conf), source, kept)
