"""asrkit check --model: ranking a corpus's utterances by how badly their transcripts fit their audio."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from asrkit.core.atomic import write_lines
from asrkit.core.outputs import OutputFolder
from asrkit.core.progress import progress
from asrkit.corpus.checking.inventory import CheckedUtterance, Inventory, printable
from asrkit.data.audio.cuts import read_cut
from asrkit.inference.letters import alignment_model
from asrkit.inference.model import Model
from asrkit.lang.graphs.transcript_graphs import Spellings
from asrkit.lang.lexicon.entries import Spelling
from asrkit.lang.symbols import UNKNOWN
from asrkit.losses.sequence import CtcConfig, CtcHead, MmiConfig, MmiHead

_SHOWN_SHARE = 0.04
_SPARE_TOKENS = 3
"""Added to a transcript's length, so that one wrong letter in a word of two does not top the list."""


class TranscriptFit:
    """Scores each transcript by the model's training loss, divided by the number of tokens."""

    def __init__(self, name: str, language: str | None = None) -> None:
        model = alignment_model(Model.load(name, language=language, needs=["alignment"]))
        self._model = model
        self._silence = model.tokenizer.ids[model.tokenizer.silence] if model.tokenizer.silence else 0
        self._head = (
            MmiHead(MmiConfig(ctc_weight=0), len(model.network.table.tokens), model.network.token_lm)
            if model.network.token_lm
            else CtcHead(CtcConfig())
        )

    def _spellings(self, word: str) -> list[Spelling]:
        """Return a word's spellings. Letters that the model lacks are dropped; failing that, the word is <UNK>."""
        tokenizer = self._model.tokenizer
        spellings = tokenizer(word)
        if not spellings and tokenizer.by_pieces:
            known_letters = "".join(letter for letter in word if letter in tokenizer.ids)
            if known_letters:
                spellings = tokenizer(known_letters)
        return spellings or tokenizer.lexicon.get(UNKNOWN, [])

    def _log_probs(self, utterance: CheckedUtterance, inventory: Inventory) -> torch.Tensor:
        """Return the model's output, [frames, tokens]."""
        output = self._model.network.compute_output(*read_cut(inventory.cut(utterance)))
        return torch.from_numpy(self._model.network.table.arrange(output.log_probs))

    @torch.inference_mode()
    def _misfit(self, utterance: CheckedUtterance, inventory: Inventory) -> float:
        """Return the loss per token, in nats, or infinity if the audio is too short for the text."""
        tokenizer = self._model.tokenizer
        encoded_words = []
        for word in tokenizer.normalizer(inventory.normalizer.substitute(utterance.text)):
            spellings = self._spellings(word)
            if spellings:
                encoded_words.append(tokenizer.encode(spellings))
        graphs = Spellings.build(encoded_words, self._silence).graphs([np.arange(len(encoded_words))])

        log_probs = self._log_probs(utterance, inventory)
        lengths = torch.tensor([len(log_probs)])
        loss = self._head(log_probs[None], lengths, graphs).item()
        if not math.isfinite(loss):
            return math.inf
        num_tokens = sum(len(spellings[0]) for spellings in encoded_words)
        return loss / (num_tokens + _SPARE_TOKENS)

    def ranking(self, inventory: Inventory, shown: int | None, output: OutputFolder | None) -> Iterator[str]:
        """Yield lines for the `shown` worst utterances, and write the whole ranking to `output`."""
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
        yield f"the {shown:,} transcripts that fit worst, by their loss per token (the median is {median:.2f}):"
        yield from itertools.islice(lines(), shown)
