"""CTC scores over letters, by which a transducer, or a model of cased pieces, aligns and segments as any other does.

The network's own words are spelt out as one spike for each letter, between the word's start and its end. Any other
letter, or none, is possible at a cost that grows with the word's confidence. The aligner then finds the cheapest edit
from what was heard to the text, whatever the case, the punctuation and the pieces in which either is written.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from asrkit.decoding.alignment.forced import WORD_TAIL_SECONDS
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.timed.words import Word
from asrkit.inference.model import Model
from asrkit.inference.model_parts import Language, Network, audio_cues
from asrkit.lang.graphs.lm_graphs import is_special
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.symbols import BLANK, WORD_START
from asrkit.lang.text.numbers import spoken_readings

_HIGHEST_CONFIDENCE = 0.99
_RIVALS = 10
"""Each other class has a word's probability of being wrong, divided by this."""


class LetterNetwork(Network):
    capabilities = frozenset({"transcription", "frame scores", "alignment"})
    frame_seconds = 0.02

    def __init__(self, model: Model) -> None:
        super().__init__(model.name)
        self._model = model
        self._pipeline = model.build_pipeline()
        written = "".join(token for token in model.tokens if not is_special(token)).lower()
        self.tokens = [BLANK, WORD_START, "'", *sorted(set(filter(str.isalpha, written)))]
        self._tokenizer = self.table.tokenizer()

    def _recognize(self, samples: np.ndarray, rate: int) -> list[Word]:
        network = self._model.network
        output = network.compute_output(samples, rate)
        words = network.time_words(
            self._pipeline.decode(output), output, self._pipeline, self._model.tokenizer
        )
        return network.refine_times(words, audio_cues(samples, rate), self._model.tokenizer)

    def _spell(self, written: str) -> list[int]:
        """Return the classes of a recognised word. A number is spelt as it is most often read."""
        try:
            reading = spoken_readings(written, self._model.network.language or "en")[0]
        except NotImplementedError:  # num2words lacks the language
            reading = written
        spelt = "".join(WORD_START + word for word in self._tokenizer.normalizer(reading))
        return [self._tokenizer.ids[letter] for letter in spelt if letter in self._tokenizer.ids]

    def compute_output(self, samples: np.ndarray, rate: int) -> NetworkOutput:
        frames = max(1, math.ceil(len(samples) / rate / self.frame_seconds))
        return NetworkOutput(self.score_letters(self._recognize(samples, rate), frames))

    def score_letters(self, words: Sequence[Word], frames: int) -> np.ndarray:
        """Return the log probabilities, [frames, tokens], that show these timed words."""
        confidences = np.full(frames, _HIGHEST_CONFIDENCE)
        classes: list[int] = []
        wanted: list[float] = []
        for word in words:
            if spelt := self._spell(word.text):
                first = round(word.start / self.frame_seconds)
                last = max(first, (word.end - WORD_TAIL_SECONDS) / self.frame_seconds - 1)
                classes += spelt
                wanted += [first - 1, *np.linspace(first, last, len(spelt) - 1)]
                confidences[first : round(word.end / self.frame_seconds)] = min(
                    word.confidence, _HIGHEST_CONFIDENCE
                )
        # Each spike needs a frame, and two of one letter need a blank between them. Crowded spikes move later.
        earliest = np.cumsum(1 + (np.diff(classes, prepend=0) == 0)) - 1
        delays = np.maximum.accumulate(np.round(wanted) - earliest)
        spikes = (earliest + delays.clip(0, max(0, frames - 1 - earliest.max(initial=0)))).astype(int)
        heard = np.zeros(frames, int)
        heard[spikes[spikes < frames]] = np.array(classes, int)[spikes < frames]

        log_probs = np.repeat(
            np.log((1 - confidences[:, None]) / _RIVALS, dtype=np.float32), len(self.tokens), 1
        )
        log_probs[np.arange(frames), heard] = 0
        return log_probs

    def refine_times(self, words: list[Word], cues: np.ndarray, tokenizer: Tokenizer) -> list[Word]:
        """The spikes were placed by times that are already refined."""
        return words


def alignment_model(model: Model) -> Model:
    """Return the model whose CTC layer aligns texts for `model`: itself, or one that spells out what it hears."""
    model.require("alignment")
    if not model.network.aligns_by_letters:
        return model
    network = LetterNetwork(model)
    return Model(network, Language(network))
