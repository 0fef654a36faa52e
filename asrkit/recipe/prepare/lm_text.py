"""Keeping the sentences of the tuning and test sets out of the text that the word LM is estimated from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from asrkit.core.atomic import write_lines
from asrkit.lang.lm.lm_files import LmSource, lm_lines
from asrkit.lang.text.normalization import Normalizer

_FEWEST_WORDS = 4
"""Shorter sentences turn up in any text by chance."""
_FEWEST_WORDS_WITHIN = 8
"""The same for a sentence within a longer line."""
_MOST_COMMANDS = 500
_FEWEST_READINGS = 3
"""Transcripts are a closed set of commands if so few different ones are each read so often, on average."""


class HeldOutSentences:
    """Those that an LM must not learn: all but the short ones, and but the commands of a closed set."""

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

    def are_in(self, line: str) -> bool:
        words = tuple(self._normalizer(line))
        return words in self._sentences or any(
            words[first : first + len(sentence)] == sentence
            for first in range(len(words) - _FEWEST_WORDS_WITHIN + 1)
            for sentence in self._by_start.get(words[first : first + _FEWEST_WORDS_WITHIN], ())
        )

    def write_other_lines(self, source: LmSource, path: Path) -> list[str]:
        """Return the lines of `source` that have such a sentence. If there are any, write the others to `path`."""
        leaked = dict.fromkeys(filter(self.are_in, lm_lines(source)))
        path.unlink(missing_ok=True)
        if leaked:
            write_lines(path, (line for line in lm_lines(source) if line not in leaked))
        return list(leaked)
