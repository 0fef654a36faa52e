"""Stage 3 of prepare.sh, for phones: pronouncing the words that the lexicon lacks."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from asrkit.core.atomic import write_lines
from asrkit.core.fingerprint import fingerprint
from asrkit.core.progress import progress
from asrkit.lang.g2p.model import G2P_FILE, G2p
from asrkit.lang.lexicon.entries import Lexicon
from asrkit.recipe.prepare.lang_sources import LangSources

GUESSED_FILE = "guessed.txt"
_FEWEST_WORDS = 1000
"""A smaller lexicon says too little about its language's spelling, unless the user asks."""
_MANY_GUESSED = 0.2
"""The share of the transcripts' running words above which the lexicon may be the wrong one."""
_log = logging.getLogger(__name__)


def build_g2p(sources: LangSources, lexicon: Callable[[], Lexicon], inputs: Sequence[object]) -> Path | None:
    """Return the G2P model's file, if the folder is to have one. `lexicon` is made from `inputs`."""
    path = sources.folder / G2P_FILE
    wanted = sources.config.g2p
    if wanted is None:
        # Its words would change the transcripts of a run that is under way.
        prepared_without = (sources.folder / "words.txt").exists() and not path.exists()
        wanted = path.exists() or (not prepared_without and len(lexicon()) >= _FEWEST_WORDS)
    if not wanted:
        sources.remove(G2P_FILE, GUESSED_FILE)
        return None

    def build() -> str:
        G2p.train(lexicon()).save(path)
        return f"learnt from {len(lexicon()):,} words"

    sources.data.refresh(f"{sources.folder.name}/G2P", fingerprint(*inputs), [path], build)
    return path


def with_guesses(
    lexicon: Lexicon, g2p: G2p, spoken: Counter[str], more_words: Iterable[str], folder: Path
) -> Lexicon:
    """Return `lexicon` with the transcripts' words and `more_words`, and list the new entries in `folder`."""
    commonest_first = [word for word, _ in spoken.most_common()]
    missing = [word for word in dict.fromkeys([*commonest_first, *more_words]) if word not in lexicon]
    guessed = {}
    for word in progress(missing, "pronouncing", unit="words"):
        spelling = g2p(word)
        if spelling:
            guessed[word] = [spelling]
    path = folder / GUESSED_FILE
    write_lines(path, (f"{word} {' '.join(spelling)}" for word, (spelling,) in guessed.items()))

    share = sum(spoken[word] for word in guessed) / spoken.total()
    line = f"{len(guessed):,} pronunciations are guessed, for {share:.2%} of the training words; {path} lists them"
    if share > _MANY_GUESSED:
        _log.warning(f"{line}. Is the lexicon for this language and corpus?")
    else:
        _log.info(f"    {line}")
    return lexicon | guessed
