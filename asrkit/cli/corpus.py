"""`asrkit demo`, `asrkit new` and `asrkit check`."""

from __future__ import annotations

import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from asrkit.core.errors import AsrkitError
from asrkit.core.locking import locked_folder
from asrkit.core.machine import set_num_threads
from asrkit.core.settings import bounded, positional, repeated
from asrkit.corpus.checking.check import ImportConfig, check_corpus
from asrkit.corpus.checking.inventory import LEFT_OUT
from asrkit.corpus.checking.report import report_folder, report_lines, write_report
from asrkit.lang.text.normalization import Normalizer

if TYPE_CHECKING:
    from asrkit.recipe.new.transcript_fit import TranscriptFit


@dataclass(frozen=True)
class DemoCommand:
    """Synthesise a small corpus, then train and decode on it."""

    work_dir: Path = Path("asrkit-demo")
    """Where the corpus, the data and the model go."""
    num_sentences: int = bounded(1000, 1, 10_000)
    """The number of training sentences."""
    num_epochs: int = bounded(10, 1, 10_000)
    """The number of epochs."""

    def run(self) -> None:
        from asrkit.recipe.demo.run import run_demo

        run_demo(self.work_dir, self.num_sentences, self.num_epochs)


@dataclass(frozen=True)
class _CorpusArguments:
    lexicon: Path | None = None
    """Pronunciations, as lines of: WORD PHONE PHONE ..."""
    lm_text: Path | None = None
    """Text for the word LM, one sentence a line."""
    lm_arpa: Path | None = None
    """The word LM, as an ARPA file."""
    importing: ImportConfig = field(default_factory=ImportConfig)
    """Reading the corpus."""

    def __post_init__(self) -> None:
        if self.lm_text and self.lm_arpa:
            raise AsrkitError("--lm-text and --lm-arpa both give the word LM. Keep one.")

    @property
    def lm(self) -> Path | None:
        return self.lm_text or self.lm_arpa


@dataclass(frozen=True)
class NewCommand(_CorpusArguments):
    """Write a recipe for your own corpus."""

    HELP_GROUPS: ClassVar[dict[str, tuple[str, ...]]] = {
        "The recipe": ("from_", "tokens", "init_from", "teacher", "lexicon", "lm_text", "lm_arpa")
    }

    folder: Path = positional("FOLDER")
    """Where the recipe goes."""
    from_: tuple[Path, ...] = repeated(required=True)
    """The corpus: a folder of audio and text, a table, JSON, Parquet, tar shards, a Kaldi directory or lhotse's
    manifests. Repeat the flag for several corpora."""
    tokens: str | None = None
    """char, bpe_N, phone, or pretrained for an open model's own. If unset, it is chosen from the data."""
    bpe_model: Path | None = None
    """A sentencepiece model whose pieces are the tokens."""
    init_from: Path | None = None
    """A checkpoint, an export or a Hugging Face model to fine-tune. auto downloads the open models that fit this
    machine, tries them on the tuning set, and takes the one that suits the corpus."""
    teacher: Path | None = None
    """Any model that transcribes. It cuts and labels the audio that has no transcript, and the recipe trains a small
    streaming model."""
    unlabelled: Path | None = None
    """A folder of audio without transcripts. The recipe's rounds.sh labels it and trains on it, in rounds."""
    labelled: Path | None = None
    """A folder that `asrkit label` wrote, to train on beside the corpus."""

    def run(self) -> None:
        from asrkit.recipe.new.main import Inputs, new_recipe

        inputs = Inputs(
            corpora=self.from_,
            importing=self.importing,
            lexicon=self.lexicon,
            lm=self.lm,
            tokens=self.tokens,
            init_from=self.init_from,
            unlabelled=self.unlabelled,
            labelled=self.labelled,
            bpe_model=self.bpe_model,
            teacher=self.teacher,
        )
        new_recipe(self.folder, inputs)


@dataclass(frozen=True)
class CheckCommand(_CorpusArguments):
    """Report every problem in a corpus, and change nothing. The exit status is 1 if anything would be left out."""

    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {"--model": ("model_language", "worst", "plugin")}

    corpora: tuple[Path, ...] = positional("PATH")
    """A folder of audio and text, a table, JSON, Parquet, tar shards, a Kaldi directory or lhotse's manifests."""
    normalization: Path | None = None
    """A file of text normalisation rules. If unset, they are chosen from the data."""
    model: str | None = None
    """Rank the transcripts by how badly they fit this export, exp/ folder or Hugging Face model."""
    model_language: str | None = None
    """The model's code for the language, such as spa. If unset, a multilingual model is given --language."""
    worst: int | None = bounded(None, 1, 10_000)
    """Show this many transcripts of the ranking. If unset, 4% of all."""
    plugin: tuple[Path, ...] = repeated()
    """A Python file that registers the model's encoder. It may be repeated."""
    output_dir: Path | None = None
    """Write the report, histograms.png and the ranking into this folder."""
    num_threads: int | None = bounded(None, 1, 10_000)
    """CPU threads. If unset, OMP_NUM_THREADS, or one for each core."""

    def _load_fit(self, model: str) -> TranscriptFit:
        from asrkit.inference.locating import OneLanguageError
        from asrkit.recipe.new.transcript_fit import TranscriptFit

        try:
            return TranscriptFit(model, self.model_language or self.importing.language)
        except OneLanguageError:
            if self.model_language:
                raise
            return TranscriptFit(model)  # --language only chooses the corpus's texts

    def run(self) -> None:
        normalizer = Normalizer.load(self.normalization) if self.normalization else None
        set_num_threads(self.num_threads)
        fit = self._load_fit(self.model) if self.model else None

        with ExitStack() as stack:
            output = None
            if self.output_dir:
                output = report_folder(self.output_dir, "--output-dir")
                stack.enter_context(locked_folder(self.output_dir, "--output-dir"))
            work = stack.enter_context(tempfile.TemporaryDirectory())
            inventory = check_corpus(
                self.corpora, self.importing, Path(work), normalizer, self.lexicon, self.lm
            )
            lines = write_report(inventory, output) if output else report_lines(inventory)
            for line in lines:
                print(line)
            if fit:
                for line in fit.ranking(inventory, self.worst, output):
                    print(line)
        if inventory.problems.total(LEFT_OUT):
            sys.exit(1)
