"""Ranking a corpus's utterances by how badly their transcripts fit their audio."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from asrkit.core.atomic import write_lines
from asrkit.core.outputs import OutputFolder
from asrkit.core.progress import progress
from asrkit.corpus.checking.inventory import Checked, Inventory
from asrkit.corpus.checking.manifests import recording_entry, supervision_entry
from asrkit.corpus.checking.problems import printable
from asrkit.data.extraction import cut_of
from asrkit.data.features import load_audio
from asrkit.inference.loading.opening import open_source
from asrkit.lang.graphs.transcript_graphs import Spellings
from asrkit.lang.lexicon.entries import Spelling
from asrkit.lang.symbols import UNKNOWN
from asrkit.losses.sequence import LossConfig, SequenceLoss

_SHOWN_SHARE = 0.04
_SPARE_TOKENS = 3
"""Added to a transcript's length, so that one wrong letter in a word of two does not top the list."""


class TranscriptFit:
    """The misfit is the model's own training loss, for each token of the transcript."""

    def __init__(self, model: str) -> None:
        source = open_source(model)
        self._source = source
        self._silence = source.speller.ids[source.speller.silence] if source.speller.silence else 0
        config = LossConfig(loss="mmi" if source.token_lm else "ctc")
        placeholder = Spellings.build([[[1]]], 0)  # each utterance brings its own
        self._loss = SequenceLoss(config, placeholder, len(source.table.tokens), source.token_lm)

    def _spellings(self, word: str) -> list[Spelling]:
        """Return a word's spellings; or those of its letters that the model has; or the unknown word's."""
        speller = self._source.speller
        spellings = speller(word)
        if not spellings and speller.by_pieces:
            known_letters = "".join(letter for letter in word if letter in speller.ids)
            if known_letters:
                spellings = speller(known_letters)
        return spellings or speller.lexicon.get(UNKNOWN, [])

    def _log_probs(self, utterance: Checked, inventory: Inventory) -> torch.Tensor:
        """Return the model's output, [frames, tokens]."""
        recording = inventory.recording(utterance.recording)
        supervision = supervision_entry(utterance, recording)
        cut = cut_of(recording_entry(recording, inventory.conversions), supervision)
        output = self._source.network(load_audio(cut), cut.sampling_rate)
        return torch.from_numpy(self._source.table.arrange(output.log_probs))

    @torch.inference_mode()
    def _misfit(self, utterance: Checked, inventory: Inventory) -> float:
        """Return the loss for each token, in nats, or infinity if the audio is too short for the text."""
        speller = self._source.speller
        encoded_words = []
        for word in speller.normalizer(inventory.normalizer.substituted(utterance.text)):
            spellings = self._spellings(word)
            if spellings:
                encoded_words.append(speller.encode(spellings))
        self._loss.spellings = Spellings.build(encoded_words, self._silence)

        log_probs = self._log_probs(utterance, inventory)
        lengths = torch.tensor([len(log_probs)])
        loss = self._loss(log_probs[None], lengths, [np.arange(len(encoded_words))]).total.item()
        if not math.isfinite(loss):
            return math.inf
        num_tokens = sum(len(spellings[0]) for spellings in encoded_words)
        return loss / (num_tokens + _SPARE_TOKENS)

    def ranking(self, inventory: Inventory, shown: int | None, output: OutputFolder | None) -> Iterator[str]:
        """Yield lines for the `shown` worst, and write all to `output`."""
        execute = inventory.database.execute
        total = inventory.count()
        execute("CREATE TABLE fits (misfit REAL, id TEXT, place TEXT, text TEXT)")
        for utterance in progress(inventory.utterances(), "scoring", total, "utterances"):
            row = (self._misfit(utterance, inventory), utterance.id, utterance.place, utterance.text)
            execute("INSERT INTO fits VALUES (?, ?, ?, ?)", row)

        def lines() -> Iterator[str]:
            for misfit, key, place, text in execute("SELECT * FROM fits ORDER BY misfit DESC, rowid"):
                yield printable(f"{misfit:8.2f}  {key}  {place}: {text}")

        if output:
            path = output.folder / "ranking.txt"
            with output.writing(path):
                write_lines(path, lines())
        shown = min(total, shown or math.ceil(_SHOWN_SHARE * total))
        median = inventory.value("SELECT misfit FROM fits ORDER BY misfit LIMIT 1 OFFSET ?", total // 2)
        yield f"the {shown:,} transcripts that fit worst, by their loss a token (the median is {median:.2f}):"
        yield from itertools.islice(lines(), shown)
