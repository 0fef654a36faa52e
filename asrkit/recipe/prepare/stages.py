"""The commands behind prepare.sh: one for each stage, and `settings`, which parses the flags for the script.

A stage's module is imported when the stage runs, since prepare.sh starts a process for each stage.
"""

from __future__ import annotations

import dataclasses
import io
import json
import logging
import os
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from asrkit.core.errors import AsrkitError, reported_errors
from asrkit.core.flags import parse_settings
from asrkit.core.locking import locked_folder, shared_folder
from asrkit.core.machine import available_cores, exit_with_parent
from asrkit.core.progress import log_to_terminal
from asrkit.core.resuming import storing, write_stored
from asrkit.core.upgrade import upgrade_data_folder
from asrkit.data.data_dir import DataDir
from asrkit.recipe.prepare.config import PrepareConfig

if TYPE_CHECKING:
    from asrkit.corpus.transcripts import Corpus

T = TypeVar("T")
_INPUT_FILES = ("bpe_model", "lexicon", "lm_arpa", "lm_text", "normalization", "add_words", "add_text")
"""The settings that name a file."""
_NOT_REPEATABLE = (
    *_INPUT_FILES,
    "corpus_dir",
    "labelled",
    "musan_dir",
    "conf",
    "tokens",
    "columns",
    "language",
    "tiers",
)
"""The flags that a user might repeat in the belief that their values add up."""
_SCRIPT_STATE = "ASRKIT_PREPARE_STATE"
"""Exported by prepare.sh to its stages: the path of data/settings.yml, and its settings before the first stage."""
_log = logging.getLogger(__name__)


class CorpusSource(Protocol):
    """The code that is particular to one corpus. A module with these two functions will do."""

    def download(self, config: Any) -> None:
        """Download into `config.download_dir` whatever the user has not supplied."""

    def read(self, folder: Path, config: Any) -> Corpus:
        """Return the sets of the corpus in `folder`."""


@dataclasses.dataclass
class _Job:
    config: PrepareConfig
    source: CorpusSource | None
    """None for a user's own corpus, which the importers read."""
    data: DataDir

    def select(self, cls: type[T]) -> T:
        """Return the dataclass `cls` with the settings of the same names, so that a stage gets only its own."""
        return cls(**{each.name: getattr(self.config, each.name) for each in dataclasses.fields(cls)})  # type: ignore[arg-type]

    def keep(self, **choices: Any) -> None:
        """Store settings that a stage has chosen from the data, so that later runs do not choose again."""
        self.config = dataclasses.replace(self.config, **choices)
        if not self.config.job:
            write_stored(self.config, self.data.settings_path)

    def token_sets(self) -> Sequence[str]:
        """Return `config.tokens`, and the token set of `config.bpe_model`."""
        if not self.config.bpe_model:
            return self.config.tokens
        from asrkit.lang.lexicon.subwords import BpeModel

        name = BpeModel(self.config.bpe_model).require_token_set(*self.config.tokens)
        return list(dict.fromkeys([*self.config.tokens, name]))


def _download(job: _Job) -> None:
    if job.source:
        job.source.download(job.config)


def _make_manifests(job: _Job) -> None:
    from asrkit.recipe.prepare.manifests import build_manifests, write_description

    config, data = job.config, job.data
    noise = config.musan_dir
    if job.source:
        folder = config.corpus_dir or config.download_dir
        if not folder.is_dir():
            raise AsrkitError(
                f"{folder}: there is no such folder. Give the corpus as --corpus-dir, or let stage 0 download it."
            )
        corpus = job.source.read(folder, config)
        sets = build_manifests(corpus, folder, data)
        noise = noise or corpus.noise
    else:
        from asrkit.recipe.prepare.own_corpus import ImportStage, import_corpus

        sets = import_corpus(job.select(ImportStage), data)
    if config.labelled:
        from asrkit.recipe.prepare.own_corpus import add_labelled_set

        sets = add_labelled_set(sets, config.labelled, data)
    write_description(sets, noise, data)


def _make_features(job: _Job) -> None:
    from asrkit.recipe.prepare.features import (
        FeatureStage,
        build_features,
        choose_storage,
        count_training_hours,
    )

    if job.config.feature_storage == "auto":
        job.keep(feature_storage=choose_storage(count_training_hours(job.data)))
        _log.info(f"  --feature-storage is {job.config.feature_storage}")
    build_features(job.select(FeatureStage), job.data, job.config.num_jobs or available_cores())


def _make_lang(job: _Job) -> None:
    from asrkit.lang.lexicon.g2p import G2P_FILE
    from asrkit.recipe.prepare.lang_sources import LangSources, LmFiles
    from asrkit.recipe.prepare.lexicon import LexiconStage, build_indexes, build_lexicon

    for tokens in job.token_sets():
        sources = LangSources(job.data, tokens, job.select(LmFiles))
        build_lexicon(job.select(LexiconStage), sources)
        if tokens == "phone" and job.config.g2p is None and not job.config.base_model:
            job.keep(g2p=(sources.folder / G2P_FILE).exists())
    build_indexes(job.data, job.token_sets())


def _make_word_lm(job: _Job) -> None:
    from asrkit.recipe.prepare.graphs import WordLmStage, build_word_lm
    from asrkit.recipe.prepare.lang_sources import LangSources, LmFiles

    for tokens in job.token_sets():
        build_word_lm(job.select(WordLmStage), LangSources(job.data, tokens, job.select(LmFiles)))


def _make_decoding_graph(job: _Job) -> None:
    from asrkit.recipe.prepare.graphs import build_decoding_graph
    from asrkit.recipe.prepare.lang_sources import LangFolder

    if job.config.open_vocabulary and set(job.token_sets()) == {"phone"}:
        _log.warning("open_vocabulary has no effect: it needs characters or BPE, since phones spell no words")
    for tokens in job.token_sets():
        build_decoding_graph(LangFolder(job.data, tokens), job.config.open_vocabulary)


class Stage(NamedTuple):
    number: int
    command: str
    title: str
    run: Callable[[_Job], None]


STAGES = (
    Stage(0, "download", "download", _download),
    Stage(1, "manifests", "manifests", _make_manifests),
    Stage(2, "features", "features", _make_features),
    Stage(3, "lang", "tokens, the lexicon L and the token LM P", _make_lang),
    Stage(4, "lm", "the word LM G", _make_word_lm),
    Stage(5, "graph", "the decoding graph LG", _make_decoding_graph),
)


def _chosen_stages(config: PrepareConfig, source: CorpusSource | None) -> list[Stage]:
    first = config.stage if source else max(1, config.stage)
    return [stage for stage in STAGES if first <= stage.number <= config.stop_stage]


def _check_inputs(job: _Job, stages: Sequence[Stage]) -> None:
    """Refuse a wrong path or a newer folder before any stage has changed anything."""
    config = job.config
    numbers = {stage.number for stage in stages}
    for name in _INPUT_FILES:
        path = getattr(config, name)
        if path and not path.is_file():
            raise AsrkitError(f"{path}: there is no such file. Correct --{name.replace('_', '-')}.")
    if config.corpus_dir and numbers & {0, 1} and not config.corpus_dir.is_dir():
        raise AsrkitError(
            f"{config.corpus_dir}: there is no such folder. Correct --corpus-dir, or give none to download."
        )
    if config.job and numbers != {2}:
        raise AsrkitError("feature_job needs --stage 2 --stop-stage 2.")
    job.token_sets()  # raises if tokens does not fit bpe_model
    job.data.format_version()


def _open_job(config: PrepareConfig, source: CorpusSource | None, stages: Sequence[Stage]) -> _Job:
    config = dataclasses.replace(config, data_dir=config.data_dir.resolve())
    if config.feature_storage == "auto":
        stored = config.read_stored(config.data_dir, {})
        config = dataclasses.replace(config, feature_storage=stored.get("feature_storage", "auto"))
    job = _Job(config, source, DataDir(config.data_dir))
    _check_inputs(job, stages)
    return job


@contextmanager
def _writing(job: _Job, stored_before: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Lock data/ and store the settings. The tasks of a job array share the lock, and store nothing."""
    lock = shared_folder if job.config.job else locked_folder
    with lock(job.data.folder, "--data-dir"):
        upgrade_data_folder(job.data.folder)
        with nullcontext() if job.config.job else storing(job.config, job.data.settings_path, stored_before):
            yield


def prepare(config: PrepareConfig, source: CorpusSource | None) -> None:
    """Run the stages from `config.stage` to `config.stop_stage`, in this process."""
    if config.stage > STAGES[-1].number:
        raise AsrkitError(f"--stage must be from 0 to {STAGES[-1].number}.")
    stages = _chosen_stages(config, source)
    job = _open_job(config, source, stages)
    with _writing(job):
        for stage in stages:
            _log.info(f"Stage {stage.number}: {stage.title}")
            stage.run(job)


def _run_stage(stage: Stage, parse: Callable[[], PrepareConfig], source: CorpusSource | None) -> None:
    """Run one stage, by hand or as a part of prepare.sh."""
    path, stored_before = json.loads(os.environ.get(_SCRIPT_STATE, "[null, null]"))
    if path:
        exit_with_parent(os.getppid())  # killing prepare.sh stops its stage
        logging.disable(logging.WARNING)  # `settings` has shown the parser's messages
    config = parse()
    logging.disable(logging.NOTSET)
    job = _open_job(config, source, [stage])
    # A refused run stores nothing, and that includes what the script's earlier stages have stored.
    with _writing(job, stored_before if path == str(job.data.settings_path) else None):
        stage.run(job)


def _shell_variables(config: PrepareConfig, source: CorpusSource | None) -> list[str]:
    if config.origin.conf and Path(config.origin.conf).is_fifo():
        raise AsrkitError("--conf is a pipe, but each stage reads it anew. Give a file.")
    job = _open_job(config, source, _chosen_stages(config, source))
    if config.stage > STAGES[-1].number:
        _log.warning(f"asrkit's last stage is {STAGES[-1].number}, so only stages that you added will run")
    state = json.dumps([str(job.data.settings_path), config.read_stored(job.data.folder, {})], default=str)
    names = ("stage", "stop_stage", "data_dir", "download_dir")
    lines = [f"{name}={shlex.quote(str(getattr(job.config, name)))}" for name in names]
    return [*lines, f"export {_SCRIPT_STATE}={shlex.quote(state)}"]


def _print_shell_code(parse: Callable[[], PrepareConfig], source: CorpusSource | None) -> None:
    """Print code for prepare.sh to evaluate: it shows the parser's messages, and sets the variables or exits."""
    messages = io.StringIO()
    lines = ["exit 0"]
    with redirect_stdout(messages), suppress(SystemExit):  # the parser exits after --help
        lines = _shell_variables(parse(), source)
    code = "\n".join([f"printf %s {shlex.quote(messages.getvalue())}", *lines, ""])
    sys.stdout.buffer.write(os.fsencode(code))


def _check_repeated_flags(keys: Counter[str]) -> None:
    """Warn if an input is given twice. It is no error, so that a wrapper script's flags can be overridden."""
    if keys["corpus"] + keys["corpora"] > 1:
        raise AsrkitError("--corpus takes one corpus. Give several as --corpora A,B, or list them in --conf.")
    for key in _NOT_REPEATABLE:
        if keys[key] > 1:
            _log.warning(f"--{key.replace('_', '-')} is given {keys[key]} times, and only the last is used")


def prepare_main(
    recipe_dir: Path,
    source: CorpusSource | None = None,
    settings: type[PrepareConfig] = PrepareConfig,
    argv: Sequence[str] | None = None,
) -> None:
    """Prepare the data of the recipe in `recipe_dir`, whose `conf/prepare.yaml` is the default `--conf`.

    If `argv` begins with a stage's command, such as `features`, only that stage runs. With flags alone, all stages
    from `--stage` to `--stop-stage` run. `settings` may be a subclass with more settings, which `source` then
    receives. Without a `source`, the setting `corpus` names a corpus in any format that asrkit can import.
    """
    if source is None:
        from asrkit.recipe.prepare.own_corpus import OwnCorpusConfig

        settings = settings if issubclass(settings, OwnCorpusConfig) else OwnCorpusConfig
    flags = list(sys.argv[1:] if argv is None else argv)
    command = flags.pop(0) if flags and not flags[0].startswith("-") else None
    stages = {stage.command: stage for stage in STAGES}

    def parse() -> PrepareConfig:
        keys = Counter(
            word[2:].partition("=")[0].replace("-", "_") for word in flags if word.startswith("--")
        )
        _check_repeated_flags(keys)
        defaults = {"data_dir": recipe_dir / "data", "download_dir": recipe_dir / "download"}
        conf = recipe_dir / "conf" / "prepare.yaml"
        config = parse_settings(settings, flags, defaults, conf if conf.exists() else None)
        if set(config.origin.flags) - keys.keys() or (config.origin.conf and not keys["conf"]):
            _log.info(f"flags in effect, with those of earlier runs: {config.describe_flags()}")
        return config

    with reported_errors():
        log_to_terminal()
        if command is None:
            prepare(parse(), source)
        elif command == "settings":
            _print_shell_code(parse, source)
        elif command in stages:
            _run_stage(stages[command], parse, source)
        else:
            raise AsrkitError(
                f'unexpected argument "{command}". Write each setting as --name value. '
                f"The commands for single stages are: {', '.join(stages)}."
            )
