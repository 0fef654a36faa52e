"""For `--dry-run --hours`: a small made-up data folder that stands in for a corpus of any size."""

from __future__ import annotations

import atexit
import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

from asrkit.core.atomic import write_json, write_lines
from asrkit.core.settings import flatten
from asrkit.data.data_dir import FORMAT_VERSION, DataDir, Sets
from asrkit.data.features import FRAME_SHIFT, FeatureConfig
from asrkit.data.speed_copies import passes_per_epoch
from asrkit.lang import symbols
from asrkit.lang.directory import RULES, Lang
from asrkit.lang.graphs.token_lm_files import estimate_token_lm, write_token_lm
from asrkit.lang.lexicon.entries import Lexicon
from asrkit.lang.text.normalization import Normalizer
from asrkit.recipe.train.config import TrainConfig
from asrkit.recipe.train.mixing import MixConfig

_UTTERANCES = 1000
_DURATION_QUANTILES = {0.0: 1.5, 0.2: 9.0, 0.5: 13.8, 0.9: 15.9, 0.999: 17.5, 1.0: 25.0}
"""Quantiles of the utterances' durations in seconds, roughly those of LibriSpeech."""
_CLASSES = {"phone": 42, "char": 30}
_TOKENS_A_SECOND = {"phone": 10, "char": 14, "bpe": 4}


def _write_lang(folder: Path, token_set: str) -> list[str]:
    """Write a language in which each word is one token, and return its words."""
    kind, _, size = token_set.partition("_")
    tokens = [f"T{number}" for number in range(1, int(size or _CLASSES[kind]))]
    lexicon: Lexicon = {token: [(token,)] for token in tokens}
    lexicon[symbols.UNKNOWN] = [(tokens[0],)]
    lang = Lang.create(tokens, lexicon, None, Normalizer())
    lang.save(folder)
    lang.normalizer.save(folder / RULES)
    write_token_lm(folder / "P.fst.txt", estimate_token_lm(lang, [" ".join(tokens)], 2))
    return tokens


def with_made_up_data(config: TrainConfig) -> TrainConfig:
    """Return `config` with a temporary data folder, weighted so that an epoch has `config.hours` of speech."""
    speech = config.speech
    hours = (config.hours or 0) * passes_per_epoch(config.hours_get_copies)
    folder = Path(tempfile.mkdtemp(prefix="asrkit-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    data = DataDir(folder)
    data.write_sets(Sets(["train"], ["train"], [], None, None, None), FORMAT_VERSION)
    write_json(data.feature_settings_path, flatten(FeatureConfig()))
    words = _write_lang(data.lang_folder(speech.tokens), speech.tokens)

    rng = np.random.default_rng(0)
    shares, seconds = zip(*_DURATION_QUANTILES.items())
    durations = np.interp(np.linspace(0, 1, _UTTERANCES), shares, seconds).tolist()
    rate = _TOKENS_A_SECOND[speech.tokens.partition("_")[0]]
    cuts = [
        {
            "id": str(number),
            "duration": duration,
            "features": {
                "num_frames": round(duration / FRAME_SHIFT),
                **dict.fromkeys(["storage_type", "storage_path", "storage_key"], "none"),
            },
            "recording": {},
            "supervisions": [{"text": " ".join(rng.choice(words, int(rate * duration)))}],
        }
        for number, duration in enumerate(durations)
    ]
    write_lines(data.cuts_path("train"), map(json.dumps, cuts))
    speech = dataclasses.replace(
        speech,
        data_dir=folder,
        valid_wer=False,
        noise=dataclasses.replace(speech.noise, enable_musan=False),
        mix=MixConfig((f"train={3600 * hours / sum(durations)}",)),
    )
    return dataclasses.replace(config, speech=speech)
