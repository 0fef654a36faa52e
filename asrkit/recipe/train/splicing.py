"""Splicing: cutting training utterances between words, and shuffling the phrases.

The model in training finds the word boundaries by forced alignment, once, before `splice_start_epoch`.
"""

from __future__ import annotations

import itertools
import logging
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.progress import progress
from asrkit.core.settings import bounded
from asrkit.data.augmentation.splicing import draw_splice
from asrkit.data.batching import BatchConfig, Batches, FeatureLoader, plan_batches
from asrkit.data.speed_copies import original_id
from asrkit.data.utterances import Utterance
from asrkit.decoding.alignment.forced import TokenizedWord, align_words
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.models.acoustic import AcousticModel
from asrkit.recipe.train.examples import Examples, LazySequence
from asrkit.training import Ranks

_ALIGNMENT_BATCHES = BatchConfig(max_duration=100)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SpliceConfig:
    splice_prob: float = bounded(0.0, 0, 1)
    """The share of the training utterances that are cut between words and joined again in a random order. This
    keeps a model from memorising the sentences of a small corpus."""
    splice_words: float = bounded(3.0, 1)
    """The mean number of words in a spliced phrase."""
    splice_start_epoch: int = bounded(2, 2)
    """The first epoch with splicing. The model aligns the training set just before that epoch."""


def _find_word_cuts(log_probs: np.ndarray, words: Sequence[str], tokenizer: Tokenizer) -> np.ndarray:
    """Return the word boundaries, [words − 1], as fractions of the utterance. They are NaN if alignment fails.

    A boundary lies halfway between the start of one word's last token and the start of the next word.
    """
    frame = 1 / len(log_probs)
    aligned = align_words(
        log_probs, [TokenizedWord(word, tokenizer(word)) for word in words], tokenizer, frame
    )
    if aligned is None:
        return np.full(len(words) - 1, np.nan)
    pairs = itertools.pairwise(aligned)
    return np.array([(word.tokens[-1].start + frame + after.start) / 2 for word, after in pairs])


class Splicer:
    """A speed copy shares the cuts of its original. The cuts are saved in exp/, so a resumed run uses the same."""

    def __init__(self, config: SpliceConfig, examples: Examples, exp_dir: Path) -> None:
        self.config = config
        self._examples = examples
        self._path = exp_dir / "word_cuts.npz"
        self._cuts: np.ndarray | None = None

        number_of: dict[str, int] = {}
        self._originals: list[int] = []
        """One utterance's index for each original: the first of it and its speed copies."""
        self._original_of = np.empty(len(examples.utterances), np.int64)
        """[utterances]: each one's position in `_originals`."""
        counts = []
        for index, utterance in enumerate(examples.utterances):
            number = number_of.setdefault(original_id(utterance.id), len(number_of))
            self._original_of[index] = number
            if number == len(self._originals):
                self._originals.append(index)
                counts.append(max(0, len(examples.lang.normalizer(utterance.text)) - 1))
        self._first_cut = np.cumsum([0, *counts])
        self._version = fingerprint(data=examples.description, first_cut=self._first_cut)

    def _cuts_slice(self, number: int) -> slice:
        return slice(self._first_cut[number], self._first_cut[number + 1])

    def _read_or_align(self, model: AcousticModel, loader: FeatureLoader, ranks: Ranks) -> np.ndarray:
        """Return the saved cuts. If any rank has none, find them and save them."""
        if self._cuts is None:
            self._cuts = self._read()
        if ranks.minimum(self._cuts is not None):
            assert self._cuts is not None
            return self._cuts
        _log.info("aligning the training set, to splice it")
        own_cuts = torch.from_numpy(self._align(model, loader, ranks))
        self._cuts = ranks.all_reduce(own_cuts.to(ranks.device)).cpu().numpy()
        if ranks.rank == 0:
            with atomic_path(self._path) as partial, partial.open("wb") as file:
                np.savez(file, version=self._version, cuts=self._cuts)
        return self._cuts

    def _read(self) -> np.ndarray | None:
        if not self._path.exists():
            return None
        try:
            with np.load(self._path) as stored:
                return stored["cuts"] if stored["version"] == self._version else None
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile):
            raise AsrkitError(f"{self._path} is damaged. Delete it, and it will be made again.") from None

    @torch.no_grad()
    def _align(self, model: AcousticModel, loader: FeatureLoader, ranks: Ranks) -> np.ndarray:
        """Return the cuts of this rank's share of the utterances, and zeros in place of the others."""
        lang = self._examples.lang
        tokenizer = Tokenizer(lang.tokens, lang.normalizer, lang.silence, lang.lexicon)
        utterances = LazySequence(
            len(self._originals), lambda number: self._examples.utterances[self._originals[number]]
        )
        groups = plan_batches(self._examples.frames[self._originals], _ALIGNMENT_BATCHES, ranks.world_size)
        batches = Batches(utterances, loader, groups, ranks.rank, ranks.world_size)
        cuts = np.zeros(self._first_cut[-1], np.float32)
        model.eval()
        for batch in progress(batches, "aligning", unit="batches"):
            if not batch.counts:
                continue
            log_probs, lengths = model(batch.features_on(ranks.device), batch.lengths)
            for number, padded, length in zip(
                batch.indices.tolist(), log_probs.cpu().numpy(), lengths.tolist()
            ):
                words = [lang.words[word] for word in lang.encode(utterances[number].text)]
                if len(words) > 1:
                    cuts[self._cuts_slice(number)] = _find_word_cuts(padded[:length], words, tokenizer)
        return cuts

    def splice(
        self, model: AcousticModel, loader: FeatureLoader, ranks: Ranks, seed: Sequence[int]
    ) -> Sequence[Utterance]:
        """Return one epoch's training set, in which `seed` decides what is spliced and how. All ranks must call it."""
        all_cuts = self._read_or_align(model, loader, ranks)

        def draw(index: int) -> Utterance:
            utterance = self._examples.utterances[index]
            cuts = all_cuts[self._cuts_slice(self._original_of[index])]
            rng = np.random.default_rng([*seed, 3, index])
            if rng.random() >= self.config.splice_prob or not len(cuts) or np.isnan(cuts).any():
                return utterance
            return utterance._replace(splice=draw_splice(cuts, self.config.splice_words, rng))

        return LazySequence(len(self._original_of), draw)
