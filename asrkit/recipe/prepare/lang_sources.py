"""What one `lang_*/` folder is made from."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.data.data_dir import DataDir
from asrkit.lang import directory
from asrkit.lang.directory import Lang
from asrkit.lang.lexicon.added_words import read_added_words
from asrkit.lang.lm.arpa import is_arpa
from asrkit.lang.lm.lm_files import lm_lines
from asrkit.lang.text.normalization import RULES, Normalizer
from asrkit.recipe.prepare.config import PrepareConfig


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

    @cached_property
    def lm_text(self) -> Path | list[str]:
        """What the word LM is estimated from. A model's own labels would teach it that model's errors."""
        if self.config.lm_text:
            return self.config.lm_text
        names = self.sets.transcribed_train
        return self.transcripts if names == self.sets.train else self.data.texts(names)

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
    def added_inputs(self) -> list[Path | str]:
        """The files of added words and text, for a fingerprint. The same file is another input as text."""
        inputs: list[Path | str] = []
        if self.config.add_words:
            inputs.append(self.config.add_words)
        if self.config.add_text:
            inputs += ["add_text", self.config.add_text]
        return inputs

    @cached_property
    def added_words(self) -> list[str]:
        """The words of `--add-words`, normalised."""
        if not self.config.add_words:
            return []
        return list(read_added_words(self.config.add_words, Normalizer.load(self.folder / RULES)))

    def lang_files(self) -> list[Path]:
        """Return the paths of the rules and of `directory.FILES`, which must exist."""
        return [self.data.require(self.folder / name, 3) for name in (RULES, *directory.FILES)]

    def lm_lines(self, with_added: bool = True) -> Iterable[str]:
        """Return the sentences that the word LM is estimated from. An added word is a sentence."""
        if self.config.lm_text and is_arpa(self.config.lm_text):
            raise AsrkitError(f"{self.config.lm_text} is an ARPA file, not text. Give it as --lm-arpa.")
        lines = lm_lines(self.lm_text)
        if not with_added:
            return lines
        return itertools.chain(lines, lm_lines(self.config.add_text or ()), self.added_words)
