"""asrkit new --init-from auto: trying open models on a few minutes of the tuning set, and choosing one and its head."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import readable_size
from asrkit.corpus.checking.inventory import Inventory
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance
from asrkit.inference.downloads import fetch_config
from asrkit.inference.model import Model
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.recipe.decode.open_model import score_normalized, transcribe_quickly
from asrkit.recipe.new.fine_tuning import EncoderSize, Machine, estimate_cost, plan_fine_tuning, readable_time
from asrkit.recipe.new.suggestions import Facts
from asrkit.scoring.error_rates import first_among_best
from asrkit.scoring.report import Report

OPEN_MODELS = (
    "nvidia/parakeet-tdt-0.6b-v3",
    "nvidia/parakeet-ctc-0.6b",
    "openai/whisper-large-v3-turbo",
    "openai/whisper-small",
    "openai/whisper-base",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
)
"""Of models that are about equally good, the first is chosen."""
_ENGLISH_ONLY = ("nvidia/parakeet-ctc-0.6b", "facebook/wav2vec2-base-960h")
_MOST_OTHER_LETTERS = 0.005
"""A text with a larger share of letters outside ASCII is not English."""
_TRIAL_SECONDS = 180
_KNOWN_CER = 30
"""A model knows the language if its character error rate is at most this, in percent."""
_FIRST_SECONDS = 25
_HOPELESS_CER = 40
"""A trial ends if its first seconds are this bad. Whisper loops on a language that it does not know, and is slow."""
_MOST_TRAINING_SECONDS = 12 * 3600
_MARGIN = 2
"""A later model must be better by this many standard errors."""
_RECOVERABLE = 3
_FEW_ERRORS = 5
"""A head that can be trained is preferred while it has at most so many times the fewest errors, and a few more."""
_log = logging.getLogger(__name__)


class Trial(NamedTuple):
    name: str
    report: Report
    has_trainable_head: bool

    @property
    def knows_language(self) -> bool:
        return self.report.total("CER").rate <= _KNOWN_CER

    @property
    def keeps_head(self) -> bool:
        return self.has_trainable_head and self.knows_language

    def describe_head(self) -> str:
        if self.keeps_head:
            return "its own head, since it knows the language"
        cause = "its own cannot be trained" if self.knows_language else "it does not know the language"
        return f"a new head, since {cause}"


def has_trainable_head(model: Model | None) -> bool:
    """Return whether this is an open model that can be trained under its own head, with the token set pretrained."""
    return model is not None and model.network.token_set == PRETRAINED


def sample_tuning_set(inventory: Inventory) -> list[Utterance]:
    """Return evenly spaced utterances of the tuning set, a few minutes in all."""
    seconds = inventory.value("SELECT TOTAL(duration) FROM utterances WHERE split = 'tuning'")
    step = max(1, math.ceil(seconds / _TRIAL_SECONDS))
    sample = []
    for index, each in enumerate(inventory.utterances("split = 'tuning'")):
        if index % step == 0:
            cut = json.dumps(inventory.cut(each))
            frames = round(each.duration / FRAME_SHIFT)
            sample.append(Utterance(each.id, each.speaker, each.words, frames, "", "", "", cut))
    return sample


def try_model(model: Model, utterances: Sequence[Utterance], language: str) -> Trial:
    """Transcribe `utterances`. `language` is that in which numbers are read."""
    step = max(1, round(sum(each.frames for each in utterances) * FRAME_SHIFT / _FIRST_SECONDS))
    first = list(utterances[::step])
    texts = transcribe_quickly(model, first)
    report = score_normalized(model.name, first, texts, language)
    if step > 1 and report.total("CER").rate <= _HOPELESS_CER:
        rest = [each for index, each in enumerate(utterances) if index % step]
        report = score_normalized(model.name, first + rest, texts + transcribe_quickly(model, rest), language)
    return Trial(model.name, report, has_trainable_head(model))


def _require_fit(name: str, facts: Facts, machine: Machine, most_seconds: float) -> float:
    """Return the seconds of the model's training under its cheaper head, or raise if the machine is too small."""
    size = EncoderSize.from_config(fetch_config(name))
    plans = (plan_fine_tuning(facts, size, own_head, machine) for own_head in (True, False))
    cost = min(estimate_cost(plan, facts, size, machine) for plan in plans)
    if cost.memory > machine.memory:
        raise AsrkitError(f"its training needs {readable_size(cost.memory)} of memory")
    if cost.seconds > most_seconds:
        raise AsrkitError(f"its training would take {readable_time(cost.seconds)}")
    return cost.seconds


def _may_be_english(utterances: Sequence[Utterance]) -> bool:
    letters = [letter for each in utterances for letter in each.text if letter.isalpha()]
    return sum(not letter.isascii() for letter in letters) <= _MOST_OTHER_LETTERS * len(letters)


def _table(outcomes: dict[str, Trial | str]) -> Iterator[str]:
    width = max(map(len, outcomes))
    yield f"  {'model':{width}}   words     WER     CER"
    for name, outcome in outcomes.items():
        if isinstance(outcome, str):
            yield f"  {name:{width}}  not tried: {outcome}"
        else:
            words, letters = outcome.report.total(), outcome.report.total("CER")
            note = "" if outcome.knows_language else "  does not know the language"
            yield f"  {name:{width}}{words.words:8}{words.rate:8.1f}{letters.rate:8.1f}{note}"


def choose_open_model(inventory: Inventory, facts: Facts, machine: Machine) -> Trial:
    """Try each of `OPEN_MODELS` that fits the machine, print the table, and return the one to start from.

    That is the best that knows the language, if possible with a head that can be trained. If none knows it, the
    errors say nothing about the encoders, and the first is taken.
    """
    utterances = sample_tuning_set(inventory)
    language = inventory.normalizer.language
    outcomes: dict[str, Trial | str] = {}
    most_seconds = math.inf
    for name in OPEN_MODELS:
        if name in _ENGLISH_ONLY and not _may_be_english(utterances):
            outcomes[name] = "it knows only English"
            continue
        try:
            seconds = _require_fit(name, facts, machine, most_seconds)
            _log.info(f"trying {name}")
            outcomes[name] = try_model(
                Model.load(name, needs=["transcription", "training"]), utterances, language
            )
            if math.isinf(most_seconds):  # a large corpus takes long with any model
                most_seconds = max(_MOST_TRAINING_SECONDS, seconds)
        except AsrkitError as error:
            outcomes[name] = str(error).replace(name, "it")

    minutes = sum(each.frames for each in utterances) * FRAME_SHIFT / 60
    title = f"open models on up to {len(utterances)} utterances of the tuning set ({minutes:.1f} minutes), untrained:"
    _log.info("\n".join([title, *_table(outcomes)]))
    trials = [each for each in outcomes.values() if isinstance(each, Trial)]
    if not trials:
        raise AsrkitError(
            "no open model could be tried. Mend what the table says, give a model's folder as --init-from, or leave "
            "out the flag to train from scratch."
        )
    known = [each for each in trials if each.knows_language]
    if not known:
        return trials[0]
    most_errors = _RECOVERABLE * min(each.report.total().errors for each in known) + _FEW_ERRORS
    suited = [
        each for each in known if each.keeps_head and each.report.total().errors <= most_errors
    ] or known
    chosen = suited[first_among_best([each.report.counts.values() for each in suited], _MARGIN)]
    best = min(known, key=lambda each: each.report.total().errors)
    if first_among_best([chosen.report.counts.values(), best.report.counts.values()], _MARGIN):
        _log.info(
            f"{best.name} is better untrained, but its head cannot be trained. After training, compare with "
            f"decode.py --model {best.name}"
        )
    return chosen
