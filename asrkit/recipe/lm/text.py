"""An LM's training text as word pieces. It is encoded once, and every rank memory-maps the result."""

from __future__ import annotations

import logging
import math
from array import array
from collections.abc import Set
from pathlib import Path

import numpy as np

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.locking import locked_folder
from asrkit.lang.chunks import Column, chunks, expand_ranges
from asrkit.lang.lm.arpa import is_arpa
from asrkit.lang.lm.lm_files import numbered_lm_lines
from asrkit.lang.text.normalization import Normalizer
from asrkit.models.language.pieces import BOUNDARY, Pieces, learn_pieces

_MAX_WORDS = 100
"""A line with more words is split into equal parts, so that no batch is far larger than the others."""
_MAX_LETTERS = 200
_log = logging.getLogger(__name__)


def _read_words(
    path: Path, normalizer: Normalizer, held_out: Set[str]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the distinct words, the text as word indices, [words], and the sentences' bounds, [sentences + 1]."""
    ids: dict[str, int] = {}
    text = array("i")
    bounds = array("q", [0])
    num_divided = 0
    for number, line in numbered_lm_lines(path):
        words = [] if line in held_out else normalizer(line)
        if max(map(len, words), default=0) > _MAX_LETTERS:
            raise AsrkitError(
                f"{path}:{number}: a word has over {_MAX_LETTERS} letters. Remove the line, or for a script "
                "without spaces give a --lang-dir whose rules have unspaced: split."
            )
        parts = math.ceil(len(words) / _MAX_WORDS)
        bounds.extend(len(text) + len(words) * (part + 1) // parts for part in range(parts))
        text.extend(ids.setdefault(word, len(ids)) for word in words)
        num_divided += parts > 1
    if len(bounds) < 3:
        raise AsrkitError(f"{path} has fewer than two sentences. Give text with one sentence a line.")
    if num_divided:
        _log.info(f"{num_divided:,} lines of {path} have over {_MAX_WORDS} words, and are split")
    return list(ids), np.frombuffer(text, np.int32), np.frombuffer(bounds, np.int64)


def _encode(path: Path, normalizer: Normalizer, held_out: Set[str], num_pieces: int, folder: Path) -> None:
    words, text, word_bounds = _read_words(path, normalizer, held_out)
    counts = sum(np.bincount(text[part], minlength=len(words)) for part in chunks(0, len(text)))
    try:
        pieces = Pieces(learn_pieces(dict(zip(words, np.asarray(counts).tolist())), num_pieces))
    except RuntimeError:
        raise AsrkitError(
            f"{path} has too many letters for {num_pieces:,} pieces. Raise --num-pieces."
        ) from None
    spellings = pieces.spell(words)
    sizes = np.array([len(spelling) for spelling in spellings])
    first_piece = sizes.cumsum() - sizes
    every_piece = np.concatenate(spellings)

    encoded = Column(np.uint16)
    sentence_sizes = Column(np.int64)
    for part in chunks(0, len(word_bounds) - 1):
        part_words = text[word_bounds[part.start] : word_bounds[part.stop]]
        _, places = expand_ranges(first_piece[part_words], sizes[part_words])
        encoded.extend(every_piece[places])
        sentence_sizes.extend(np.add.reduceat(sizes[part_words], word_bounds[part] - word_bounds[part.start]))

    (folder / "pieces.model").write_bytes(pieces.model)
    np.save(folder / "text.npy", encoded.take())
    np.save(folder / "bounds.npy", np.append(0, sentence_sizes.take().cumsum()))
    np.save(folder / "num_words.npy", np.diff(word_bounds).astype(np.uint8))


class EncodedText:
    """The lines of `path`, but for those in `held_out`."""

    def __init__(
        self,
        path: Path,
        normalizer: Normalizer,
        num_pieces: int,
        data_dir: Path,
        held_out: Set[str] = frozenset(),
    ) -> None:
        if not path.is_file():
            raise AsrkitError(f"{path}: there is no such file. Correct --text.")
        if is_arpa(path):
            raise AsrkitError(f"{path} is an ARPA file. A neural LM needs the text, one sentence a line.")
        without = {"held_out": sorted(held_out)} if held_out else {}
        self.version = fingerprint(text=path, rules=repr(normalizer), num_pieces=num_pieces, **without)
        folder = data_dir / f"text-{self.version}"
        with locked_folder(folder, wait_seconds=math.inf, beside=True):
            if not folder.is_dir():
                _log.info(f"encoding {path}, once, into {folder}")
                with atomic_path(folder) as partial:
                    partial.mkdir()
                    _encode(path, normalizer, held_out, num_pieces, partial)
        try:
            self.pieces = Pieces((folder / "pieces.model").read_bytes())
            self._text = np.load(folder / "text.npy", "r")
            self._bounds = np.load(folder / "bounds.npy")
            self.num_words = np.load(folder / "num_words.npy")
            """[sentences]."""
        except (FileNotFoundError, ValueError, EOFError, RuntimeError):
            raise AsrkitError(f"{folder} is damaged. Delete it, and it will be made again.") from None
        self.sizes = np.diff(self._bounds)
        """[sentences], in pieces."""

    def piece_counts(self) -> np.ndarray:
        """Return how often each piece occurs, [pieces], counting `BOUNDARY` once for each sentence."""
        counts = np.zeros(len(self.pieces), np.int64)
        for part in chunks(0, len(self._text)):
            counts += np.bincount(self._text[part], minlength=len(counts))
        counts[BOUNDARY] = len(self.sizes)
        return counts

    def sentence(self, index: int) -> np.ndarray:
        return self._text[self._bounds[index] : self._bounds[index + 1]]
