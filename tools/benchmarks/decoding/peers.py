"""The other decoders, for `worker`, on Python 3.9. Each gets the same outputs, lexicon and LM."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmarks.decoding.ladder import Decode, climb

_MARK = "\N{LOWER ONE EIGHTH BLOCK}"


def _rows(lang_dir: str, name: str) -> list[list[str]]:
    return [line.split() for line in Path(lang_dir, name).read_text(encoding="utf-8").splitlines()]


def symbols(lang_dir: str, name: str) -> list[str]:
    return [row[0] for row in _rows(lang_dir, name)]


def scaled(x: np.ndarray, scales: Sequence[float]) -> np.ndarray:
    """Return outputs that give the same best path at an LM scale of 1."""
    lm_scale, blank_penalty, _ = scales
    penalized = x - blank_penalty * (np.arange(x.shape[1]) == 0)
    return np.maximum(penalized / lm_scale, -1e4).astype(np.float32, "C")


def faster_decoder(graph: str, lang_dir: str, scales: list[float], **ladder: Any) -> dict[str, Any]:
    import kaldi_decoder
    import kaldifst

    hlg = kaldifst.StdVectorFst.read(graph)
    words = symbols(lang_dir, "words.txt")

    def decoder(beam: float) -> Decode:
        options = kaldi_decoder.FasterDecoderOptions(beam / scales[0], min(2000, int(2 ** (beam / 2 + 4))))
        search = kaldi_decoder.FasterDecoder(hlg, options)

        def one(x: np.ndarray) -> list[str]:
            search.decode(kaldi_decoder.DecodableCtc(scaled(x, scales)))
            _, path = search.get_best_path()
            _, _, labels, _ = kaldifst.get_linear_symbol_sequence(path)
            return [words[label] for label in labels]

        return lambda outputs: list(map(one, outputs))

    return climb(decoder, [6, 8, 10, 12, 14, 16, 18, 22, 26], **ladder)


def flashlight(arpa: str, lang_dir: str, scales: list[float], **ladder: Any) -> dict[str, Any]:
    from flashlight.lib.text import decoder as fl
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    tokens = {
        token: i for i, token in enumerate(symbols(lang_dir, "tokens.txt")) if not token.startswith("#")
    }
    silence = tokens[symbols(lang_dir, "optional_silence.txt")[0]]
    words = symbols(lang_dir, "words.txt")
    names = Dictionary(words)
    lm = KenLM(arpa, names)
    trie = fl.Trie(len(tokens), silence)
    for word, *spelling in _rows(lang_dir, "lexicon.txt"):
        if word != "<UNK>":
            if spelling[0] == _MARK:  # it expects the separator after each word
                spelling = spelling[1:] + spelling[:1]
            index = names.get_index(word)
            _, unigram_score = lm.score(lm.start(False), index)
            trie.insert([tokens[token] for token in spelling], index, unigram_score)
    trie.smear(fl.SmearingMode.MAX)

    def decoder(setting: Sequence[int]) -> Decode:
        size, beam = setting
        options = fl.LexiconDecoderOptions(
            size,
            len(tokens),
            beam / scales[0],
            math.log(10),
            0.0,
            -math.inf,
            0.0,
            False,
            fl.CriterionType.CTC,
        )
        search = fl.LexiconDecoder(options, trie, lm, silence, 0, names.get_index("<UNK>"), [], False)

        def one(x: np.ndarray) -> list[str]:
            x = scaled(x, scales)
            return [words[word] for word in search.decode(x.ctypes.data, *x.shape)[0].words if word >= 0]

        return lambda outputs: list(map(one, outputs))

    return climb(decoder, [(25, 10), (100, 14), (400, 18), (1500, 24)], **ladder)


def pyctcdecode(arpa: str, lang_dir: str, tuning: str, **ladder: Any) -> dict[str, Any]:
    """Its two weights are chosen on the tuning set first. A target of 0 gives its best."""
    from pyctcdecode import build_ctcdecoder

    tokens = [token for token in symbols(lang_dir, "tokens.txt") if not token.startswith("#")]
    labels = ["", *(" " if token == _MARK else token for token in tokens[1:])]
    search = build_ctcdecoder(labels, arpa, symbols(lang_dir, "words.txt")[1:-3])

    def decoder(setting: Sequence[float]) -> Decode:
        alpha, beta, width = setting
        search.reset_params(alpha=alpha, beta=beta)
        return lambda outputs: [search.decode(np.maximum(x, -1e4), int(width)).split() for x in outputs]

    grid = [(alpha, beta, 20) for alpha in (0.2, 0.35, 0.5, 0.7, 1.0) for beta in (0.0, 1.5)]
    alpha, beta, _ = climb(decoder, grid, tuning, 0)["setting"]
    return climb(decoder, [(alpha, beta, width) for width in (5, 20, 100)], **ladder)
