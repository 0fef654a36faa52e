"""Ranking a corpus's utterances by how badly their transcripts fit their audio."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from asrkit.core.atomic import write_lines
from asrkit.core.progress import progress
from asrkit.data.checking.inventory import Checked, Inventory
from asrkit.data.checking.manifests import recording_entry, supervision_entry
from asrkit.data.checking.problems import printable
from asrkit.data.extraction import cut_of
from asrkit.data.features import load_audio
from asrkit.inference.loading.sources import open_source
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
        self._source = source = open_source(model, None, None, 1, None, "torch")
        self._silence = source.speller.ids[source.speller.silence] if source.speller.silence else 0
        config, nothing = LossConfig("mmi" if source.token_lm else "ctc"), Spellings.build([[[1]]], 0)
        self._loss = SequenceLoss(config, nothing, len(source.table.tokens), source.token_lm)

    def _spelt(self, word: str) -> list[Spelling]:
        speller = self._source.speller
        known = "".join(letter for letter in word if letter in speller.ids) if speller.by_pieces else ""
        return speller(word) or (known and speller(known)) or speller.lexicon.get(UNKNOWN, [])

    @torch.inference_mode()
    def _misfit(self, utterance: Checked, inventory: Inventory) -> float:
        source, recording = self._source, inventory.recording(utterance.recording)
        cut = cut_of(
            recording_entry(recording, inventory.conversions), supervision_entry(utterance, recording)
        )
        x = torch.from_numpy(source.table.arrange(source.network(load_audio(cut), cut.sampling_rate)))
        text = inventory.normalizer.substituted(utterance.text)
        spellings = [
            source.speller.encode(each) for each in map(self._spelt, source.speller.normalizer(text)) if each
        ]
        self._loss.spellings = Spellings.build(spellings, self._silence)
        loss = self._loss(x[None], torch.tensor([len(x)]), [np.arange(len(spellings))]).total.item()
        tokens = sum(len(each[0]) for each in spellings)
        return loss / (tokens + _SPARE_TOKENS) if math.isfinite(loss) else math.inf

    def ranking(self, inventory: Inventory, shown: int | None, folder: Path | None) -> Iterator[str]:
        """Yield lines for the worst, and write all to `folder`."""
        execute, total = inventory.database.execute, inventory.count()
        execute("CREATE TABLE fits (misfit REAL, id TEXT, place TEXT, text TEXT)")
        for each in progress(inventory.utterances(), "scoring", total, "utterances"):
            execute(
                "INSERT INTO fits VALUES (?, ?, ?, ?)",
                (self._misfit(each, inventory), each.id, each.place, each.text),
            )

        def lines() -> Iterator[str]:
            for misfit, key, place, text in execute("SELECT * FROM fits ORDER BY misfit DESC, rowid"):
                yield printable(f"{misfit:8.2f}  {key}  {place}: {text}")

        if folder:
            write_lines(folder / "ranking.txt", lines())
        shown = min(total, shown or math.ceil(_SHOWN_SHARE * total))
        usual = inventory.value("SELECT misfit FROM fits ORDER BY misfit LIMIT 1 OFFSET ?", total // 2)
        yield f"the {shown:,} transcripts that fit worst, by their loss a token (the median is {usual:.2f}):"
        yield from itertools.islice(lines(), shown)
