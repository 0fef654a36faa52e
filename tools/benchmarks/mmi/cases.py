"""The inputs of the benchmark."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sentencepiece
import torch

from asrkit.core.checkpoint import load_checkpoint
from asrkit.data.batching import BatchConfig, collate
from asrkit.data.data_dir import DataDir
from asrkit.fsa.token_lm import TokenLm
from asrkit.inference.torch_network import TorchNetwork
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.token_lm_files import estimate_token_lm, from_ngram
from asrkit.lang.lm import kneser_ney
from tools.benchmarks.mmi.systems import LM_ARRAYS

BATCH = 16
FRAMES = 300
_K2 = ("k2 beam 10", "k2 pruned")
_BEAMS = ("asrkit beam 8", "asrkit beam 12", "asrkit beam 16")


class Case(NamedTuple):
    name: str
    arrays: Callable[[], dict[str, np.ndarray]]
    peers: Sequence[str]


def _noise(*shape: int) -> np.ndarray:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).log_softmax(-1).numpy()


def _arrays(
    x: np.ndarray, lengths: Sequence[int], targets: Sequence[Sequence[int]], p: TokenLm | np.ndarray
) -> dict[str, np.ndarray]:
    bigram = p.as_bigram() if isinstance(p, TokenLm) else p
    weights = {name: getattr(p, name) for name in LM_ARRAYS} if bigram is None else {"bigram": bigram}
    counts = np.array([len(target) for target in targets])
    return {
        "x": x,
        "lengths": np.array(lengths),
        "targets": np.concatenate(targets),
        "target_lengths": counts,
        **weights,
    }


def _random(classes: int, tokens: int, frames: int = FRAMES) -> dict[str, np.ndarray]:
    targets = np.random.default_rng(0).integers(1, classes, (BATCH, tokens)).tolist()
    return _arrays(_noise(BATCH, frames, classes), [frames] * BATCH, targets, _noise(classes, classes))


def _random_trigram(classes: int = 72) -> dict[str, np.ndarray]:
    """Estimate P from as many phones as five hours of speech hold, in made-up words with Zipf's frequencies."""
    rng = np.random.default_rng(0)
    names = [str(c) for c in range(classes)]
    phones = 1 / np.arange(1, classes)
    words = 1 / np.arange(1, 8001)
    lexicon = [rng.choice(classes - 1, rng.integers(2, 9), p=phones / phones.sum()) for _ in words]
    text = [
        np.concatenate([lexicon[word] for word in line])
        for line in rng.choice(len(words), (1000, 40), p=words / words.sum())
    ]
    lm = from_ngram(kneser_ney.estimate(text, names[1:], 3, (0, 0, 1)), names)
    return _arrays(
        _noise(BATCH, FRAMES, classes),
        [FRAMES] * BATCH,
        [(line[:100] + 1).tolist() for line in text[:BATCH]],
        lm,
    )


def text_cases(path: Path) -> Iterator[Case]:
    """Use random outputs, with BPE pieces and their bigram from a text that has a sentence on each line."""

    def arrays(classes: int) -> dict[str, np.ndarray]:
        lines = path.read_text().splitlines()
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=classes - 1,
            minloglevel=2,
        )
        text = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(lines)
        names = [str(c) for c in range(classes)]
        lm = from_ngram(kneser_ney.estimate(text, names[1:], 2, (0, 0)), names)
        targets = np.concatenate(text[:1000]).astype(int)[: BATCH * 60].reshape(BATCH, 60) + 1
        return _arrays(_noise(BATCH, FRAMES, classes), [FRAMES] * BATCH, targets.tolist(), lm)

    for classes in (500, 5000):
        yield Case(
            f"{classes:,} BPE tokens, estimated bigram", functools.partial(arrays, classes), ("ctc_loss",)
        )


def random_cases() -> Iterator[Case]:
    yield Case("72 phones, bigram", lambda: _random(72, 100), ("ctc_loss", *_K2))
    yield Case("500 tokens, dense bigram", lambda: _random(500, 60), ("ctc_loss", *_K2[::-1]))
    yield Case("72 phones, trigram", _random_trigram, (*_BEAMS, *_K2[::-1]))
    yield Case("5,000 tokens, dense bigram", lambda: _random(5000, 60), ("ctc_loss",))
    yield Case("72 phones, bigram, 3,000 frames", lambda: _random(72, 100, 3000), ("ctc_loss",))
    yield Case(
        "72 phones, bigram, 3,000 frames, 1,000 tokens", lambda: _random(72, 1000, 3000), ("ctc_loss",)
    )


def trained_cases(checkpoint: Path) -> Iterator[Case]:
    """Use a model's outputs for the held-out utterances nearest 300 frames, with their own transcripts.

    Each case has a twin that differs only in having random outputs.
    """
    contents = load_checkpoint(checkpoint)
    model = TorchNetwork(contents, str(checkpoint))
    data = DataDir(Path(contents["settings"]["data_dir"]))
    lang = Lang.load(data.lang_folder(model.token_set))
    sets = data.sets()
    utterances = data.utterances([*sets.tuning, *sets.test])
    frames = (
        torch.tensor([utterance.frames for utterance in utterances]) // model.acoustic.encoder.subsampling
    )
    chosen = [utterances[i] for i in (frames - FRAMES).abs().argsort(stable=True)[:BATCH]]
    outputs, lengths = collate(
        [output.log_probs for output in model.run_utterances(chosen, BatchConfig(batch_size=BATCH))]
    )
    targets = [lang.spellings.first(lang.encode(utterance.text)).tolist() for utterance in chosen]
    orders = {2: "bigram", 3: "trigram"} if model.token_set == "phone" else {2: "bigram"}
    for order, name in orders.items():
        p = estimate_token_lm(lang, data.texts(sets.train), order)
        title = f"{len(lang.tokens)} tokens of {model.token_set}, {name}"
        peers = (*(_BEAMS if order > 2 else ["ctc_loss"]), *_K2[::-1])
        for kind, x, others in (("trained", outputs.numpy(), peers), ("random", _noise(*outputs.shape), ())):
            yield Case(
                f"{title}, {kind} outputs",
                functools.partial(_arrays, x, lengths.tolist(), targets, p),
                others,
            )
