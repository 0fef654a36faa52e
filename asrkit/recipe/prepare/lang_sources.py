"""What one `lang_*/` folder is made from."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import named_fingerprint
from asrkit.data.data_dir import DataDir
from asrkit.lang import directory
from asrkit.lang.directory import Lang
from asrkit.lang.lexicon.added_words import read_added_words
from asrkit.lang.lm.arpa import is_arpa
from asrkit.lang.lm.lm_files import LmSource, lm_lines, source_name
from asrkit.lang.text.normalization import RULES, Normalizer
from asrkit.recipe.prepare.config import PrepareConfig
from asrkit.recipe.prepare.lm_text import HeldOutSentences


def own_file(path: str | None, flag: str) -> Path | None:
    """Return the path of a file that came with the corpus, if one did. `flag` can give another."""
    if not path:
        return None
    if not Path(path).is_file():
        raise AsrkitError(
            f"{path} does not exist. Run prepare.sh from stage 0, or give your own file as {flag}."
        )
    return Path(path)


class LangSources:
    """The settings, transcripts and files behind the folder of the token set `tokens`."""

    def __init__(self, config: PrepareConfig, data: DataDir, tokens: str) -> None:
        self.config = config
        self.data = data
        self.tokens = tokens
        self.sets = data.sets()
        self.folder = data.lang_folder(tokens)

    @cached_property
    def lang(self) -> Lang:
        return Lang.load(self.folder)

    @cached_property
    def transcripts(self) -> list[str]:
        """Those of the training sets."""
        return self.data.texts(self.sets.train)

    def _without_held_out(self, source: LmSource, name: str) -> LmSource:
        """Return `source`; or if it has sentences of the tuning or test sets, a copy without them, `name`.txt."""
        if self.config.lm_keeps_held_out:
            return source
        path = self.folder / f"{name}.txt"
        left_out = self.folder / f"{name}.left_out.txt"
        held_out = self.data.texts([*self.sets.tuning, *self.sets.test])
        training = self._transcribed
        rules = self.data.require(self.folder / RULES, 3)

        def build() -> str:
            sentences = HeldOutSentences(held_out, training, Normalizer.load(rules))
            leaked = sentences.write_other_lines(source, path)
            write_lines(left_out, leaked)
            return (
                f"left out {len(leaked):,} lines of {source_name(source)} that have a tuning or test sentence"
            )

        version = named_fingerprint(source=source, held_out=held_out, training=training, rules=rules)
        outputs = [left_out, path] if left_out.exists() and left_out.stat().st_size else [left_out]
        self.data.refresh(f"{self.folder.name}/{name}", version, outputs, build, optional=[path])
        return path if path.exists() else source

    @cached_property
    def _transcribed(self) -> list[str]:
        """The transcripts that no model wrote. Its own labels would teach the LM that model's errors."""
        names = self.sets.transcribed_train
        return self.transcripts if names == self.sets.train else self.data.texts(names)

    @cached_property
    def lm_text(self) -> LmSource:
        """What the word LM is estimated from."""
        if self.config.lm_text and is_arpa(self.config.lm_text):
            raise AsrkitError(f"{self.config.lm_text} is an ARPA file, not text. Give it as --lm-arpa.")
        if self.config.lm_text:
            return self._without_held_out(self.config.lm_text, "lm_text")
        return self._without_held_out(self._transcribed, "lm_transcripts")

    @property
    def lm_file(self) -> Path | None:
        """`lm_text`, if the LM is estimated from a file."""
        return self.lm_text if not self.arpa and isinstance(self.lm_text, Path) else None

    @cached_property
    def added_text(self) -> LmSource | None:
        return self.config.add_text and self._without_held_out(self.config.add_text, "lm_added_text")

    @property
    def arpa(self) -> Path | None:
        """The ARPA file that the word LM is read from, or None if it is estimated."""
        if self.config.lm_arpa or self.config.lm_text:
            return self.config.lm_arpa
        return own_file(self.sets.lm_arpa, "--lm-arpa or --lm-text")

    @property
    def lm_name(self) -> str:
        """What messages call the source of the word LM."""
        return str(self.arpa or self.config.lm_text or "the training transcripts")

    @property
    def added_inputs(self) -> list[object]:
        """The files of added words and text, for a fingerprint. The same file is another input as text."""
        inputs: list[object] = []
        if self.config.add_words:
            inputs.append(self.config.add_words)
        if self.added_text:
            inputs += ["add_text", self.added_text]
        return inputs

    @cached_property
    def added_words(self) -> list[str]:
        """The words of `--add-words`, normalised."""
        if not self.config.add_words:
            return []
        return list(read_added_words(self.config.add_words, Normalizer.load(self.folder / RULES)))

    def remove(self, *names: str) -> None:
        """Delete files of the folder that the settings no longer ask for."""
        for path in filter(Path.exists, (self.folder / name for name in names)):
            with self.data.writing(path):
                path.unlink()

    def lang_files(self) -> list[Path]:
        """Return the paths of the rules and of `directory.FILES`, which must exist."""
        return [self.data.require(self.folder / name, 3) for name in (RULES, *directory.FILES)]

    def lm_lines(self, with_added: bool = True) -> Iterable[str]:
        """Return the sentences that the word LM is estimated from. An added word is a sentence."""
        lines = lm_lines(self.lm_text)
        if not with_added:
            return lines
        return itertools.chain(lines, lm_lines(self.added_text or ()), self.added_words)
