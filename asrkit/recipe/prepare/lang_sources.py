"""What stages 3 to 5 of prepare.sh share: one lang_*/ folder, and the transcripts and LM text behind it."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.data.data_dir import DataDir
from asrkit.lang import directory
from asrkit.lang.directory import Lang, read_added_words
from asrkit.lang.lm.arpa import is_arpa
from asrkit.lang.lm.lm_files import LmSource, lm_lines, source_name
from asrkit.lang.text.normalization import RULES, Normalizer

LEFT_OUT = ".left_out.txt"
"""The ending of a file that lists the lines of an LM's text with a tuning or test sentence."""
_FEWEST_WORDS = 4
"""A shorter held-out sentence may stay in the LM's text, since it occurs in any text by chance."""
_FEWEST_WORDS_WITHIN = 8
"""The same limit for a held-out sentence inside a longer line."""
_MOST_COMMANDS = 500
_FEWEST_READINGS = 3
"""The transcripts are a closed set of commands if up to _MOST_COMMANDS sentences each occur this often on average."""


class HeldOutSentences:
    """The tuning and test sentences that the LM must not see. Short ones, and a closed set's commands, are exempt."""

    def __init__(self, held_out: Iterable[str], training: Iterable[str], normalizer: Normalizer) -> None:
        self._normalizer = normalizer
        sentences = {words for text in held_out if len(words := tuple(normalizer(text))) >= _FEWEST_WORDS}
        readings: Counter[tuple[str, ...]] = Counter()
        for text in training:
            readings[tuple(normalizer(text))] += 1
            if len(readings) > _MOST_COMMANDS:
                break
        else:
            if readings.total() >= _FEWEST_READINGS * len(readings) or sentences >= readings.keys():
                sentences -= readings.keys()
        self._sentences = sentences
        self._by_start: dict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
        for words in sentences:
            if len(words) >= _FEWEST_WORDS_WITHIN:
                self._by_start[words[:_FEWEST_WORDS_WITHIN]].append(words)

    def occur_in(self, line: str) -> bool:
        words = tuple(self._normalizer(line))
        return words in self._sentences or any(
            words[first : first + len(sentence)] == sentence
            for first in range(len(words) - _FEWEST_WORDS_WITHIN + 1)
            for sentence in self._by_start.get(words[first : first + _FEWEST_WORDS_WITHIN], ())
        )

    def write_other_lines(self, source: LmSource, path: Path) -> list[str]:
        """Return the lines of `source` with a held-out sentence. If there are any, write the rest to `path`."""
        leaked = dict.fromkeys(filter(self.occur_in, lm_lines(source)))
        path.unlink(missing_ok=True)
        if leaked:
            write_lines(path, (line for line in lm_lines(source) if line not in leaked))
        return list(leaked)


def corpus_file(path: str | None, flag: str) -> Path | None:
    """Return the path of a file that came with the corpus, if there is one. `flag` lets the user give another."""
    if not path:
        return None
    if not Path(path).is_file():
        raise AsrkitError(
            f"{path} does not exist. Run prepare.sh from stage 0, or give your own file as {flag}."
        )
    return Path(path)


class LangFolder:
    """data/lang_`tokens`/."""

    def __init__(self, data: DataDir, tokens: str) -> None:
        self.data = data
        self.tokens = tokens
        self.sets = data.sets()
        self.folder = data.lang_folder(tokens)

    @cached_property
    def lang(self) -> Lang:
        return Lang.load(self.folder)

    def lang_files(self) -> dict[str, Path]:
        """Return the files that `lang` is loaded from, by name. They must exist."""
        return {name: self.data.require(self.folder / name, 3) for name in (RULES, *directory.FILES)}

    def tuning_text(self) -> list[str]:
        return self.data.texts(self.sets.tuning)

    def refresh(
        self,
        step: str,
        inputs: Mapping[str, Any],
        outputs: Sequence[Path],
        build: Callable[[], str],
        **options: Any,
    ) -> None:
        """Call `DataDir.refresh` for a step of this folder."""
        self.data.refresh(f"{self.folder.name}/{step}", inputs, outputs, build, **options)

    def remove(self, *names: str) -> None:
        """Delete files that the settings no longer ask for."""
        for path in filter(Path.exists, (self.folder / name for name in names)):
            with self.data.writing(path):
                path.unlink()


@dataclass(frozen=True)
class LmFiles:
    """The settings that name the word LM's sources. Stage 3 takes their words, and stage 4 their n-grams.

    `PrepareConfig` describes each.
    """

    lm_arpa: Path | None
    lm_text: Path | None
    add_words: Path | None
    add_text: Path | None
    lm_keeps_held_out: bool


class LangSources(LangFolder):
    """A lang_*/ folder, with the texts that its lexicon and word LM are built from."""

    def __init__(self, data: DataDir, tokens: str, files: LmFiles) -> None:
        super().__init__(data, tokens)
        self.files = files

    @cached_property
    def transcripts(self) -> list[str]:
        """The transcripts of the training sets."""
        return self.data.texts(self.sets.train)

    @cached_property
    def _human_transcripts(self) -> list[str]:
        """`transcripts` without the model-labelled set, which would teach the LM that model's errors."""
        names = self.sets.transcribed_train
        return self.transcripts if names == self.sets.train else self.data.texts(names)

    def _without_held_out(self, source: LmSource, name: str) -> LmSource:
        """Return `source`, or if it has tuning or test sentences, the file `name`.txt: a copy without them."""
        if self.files.lm_keeps_held_out:
            return source
        path = self.folder / f"{name}.txt"
        left_out = self.folder / f"{name}{LEFT_OUT}"
        held_out = self.data.texts([*self.sets.tuning, *self.sets.test])
        training = self._human_transcripts
        rules = self.data.require(self.folder / RULES, 3)

        def build() -> str:
            sentences = HeldOutSentences(held_out, training, Normalizer.load(rules))
            leaked = sentences.write_other_lines(source, path)
            write_lines(left_out, leaked)
            return (
                f"left out {len(leaked):,} lines of {source_name(source)} that have a tuning or test sentence"
            )

        inputs = {"source": source, "held_out": held_out, "training": training, "rules": rules}
        outputs = [left_out, path] if left_out.exists() and left_out.stat().st_size else [left_out]
        self.refresh(name, inputs, outputs, build, optional=[path])
        return path if path.exists() else source

    @cached_property
    def lm_text(self) -> LmSource:
        """The file or the transcripts that the word LM is estimated from."""
        given = self.files.lm_text
        if given and is_arpa(given):
            raise AsrkitError(f"{given} is an ARPA file, not text. Give it as --lm-arpa.")
        if given:
            return self._without_held_out(given, "lm_text")
        return self._without_held_out(self._human_transcripts, "lm_transcripts")

    @property
    def lm_file(self) -> Path | None:
        """`lm_text`, if the LM is estimated from a file."""
        return self.lm_text if not self.arpa and isinstance(self.lm_text, Path) else None

    @property
    def arpa(self) -> Path | None:
        """The ARPA file that the word LM is read from, or None if the LM is estimated."""
        if self.files.lm_arpa or self.files.lm_text:
            return self.files.lm_arpa
        return corpus_file(self.sets.lm_arpa, "--lm-arpa or --lm-text")

    @property
    def lm_name(self) -> str:
        """The name of the word LM's source in messages."""
        return str(self.arpa or self.files.lm_text or "the training transcripts")

    @cached_property
    def added_text(self) -> LmSource | None:
        return self.files.add_text and self._without_held_out(self.files.add_text, "lm_added_text")

    @cached_property
    def added_words(self) -> list[str]:
        """The words of `--add-words`, normalised."""
        if not self.files.add_words:
            return []
        return list(read_added_words(self.files.add_words, Normalizer.load(self.folder / RULES)))

    @property
    def added_inputs(self) -> dict[str, Any]:
        """The files of added words and added text, as inputs for `refresh`."""
        inputs = {"add_words": self.files.add_words, "add_text": self.added_text}
        return {name: path for name, path in inputs.items() if path}

    def lm_lines(self, with_added: bool = True) -> Iterable[str]:
        """Return the sentences that the word LM is estimated from."""
        lines = lm_lines(self.lm_text)
        if not with_added:
            return lines
        return itertools.chain(lines, lm_lines(self.added_text or ()))
