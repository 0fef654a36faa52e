"""What one `lang_*/` folder is made from."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.lang import directory
from asrkit.lang.added_words import read_added_words
from asrkit.lang.arpa import is_arpa
from asrkit.lang.directory import Lang
from asrkit.lang.lm_files import lm_lines
from asrkit.lang.normalization import RULES, Normalizer
from asrkit.recipe.data_dir import DataDir
from asrkit.recipe.prepare_config import PrepareConfig


def own_file(path: str | None, flag: str) -> Path | None:
    if path and not Path(path).is_file():
        raise AsrkitError(
            f"{path} does not exist. Run prepare.sh from stage 0, or give your own file as {flag}."
        )
    return Path(path) if path else None


class LangSources:
    def __init__(self, config: PrepareConfig, data: DataDir, tokens: str) -> None:
        self.config, self.data, self.tokens = config, data, tokens
        self.sets, self.folder = data.sets(), data.lang_folder(tokens)

    @functools.cached_property
    def lang(self) -> Lang:
        return Lang.load(self.folder)

    @functools.cached_property
    def transcripts(self) -> list[str]:
        return self.data.texts(self.sets.train)

    @property
    def arpa(self) -> Path | None:
        if self.config.lm_arpa or self.config.lm_text:
            return self.config.lm_arpa
        return own_file(self.sets.lm_arpa, "--lm-arpa or --lm-text")

    @property
    def added_files(self) -> list[Path]:
        return [path for path in (self.config.add_words, self.config.add_text) if path]

    def lang_files(self) -> list[Path]:
        return [self.data.require(self.folder / name, 3) for name in (RULES, *directory.FILES)]

    def lm_lines(self, with_added: bool = True) -> Iterable[str]:
        if self.config.lm_text and is_arpa(self.config.lm_text):
            raise AsrkitError(f"{self.config.lm_text} is an ARPA file, not text. Give it as --lm-arpa.")
        lines = lm_lines(self.config.lm_text or self.transcripts)
        if not with_added:
            return lines
        return itertools.chain(lines, lm_lines(self.config.add_text or ()), self.added_words())

    def added_words(self) -> list[str]:
        path = self.config.add_words
        return list(read_added_words(path, Normalizer.load(self.folder / RULES))) if path else []
