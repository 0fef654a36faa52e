#!/usr/bin/env python3
"""Parakeet with an LM, with phrases and with a grammar, each beside its plain search on the same encoder outputs.

CORPORA holds speechocean/, mini_librispeech/ and lm_text/. The encoder's outputs are kept in OUTPUTS, which must be
a folder of its own for each model. Times are CPU time, and the encoder is timed on 40 clips of each set.
"""

from __future__ import annotations

import argparse
import random
import time
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import soundfile
from rapidfuzz.distance import Levenshtein

from asrkit.decoding.biasing.grammar_decoder import DEFAULT_MIN_CONFIDENCE, accepted_matches
from asrkit.decoding.biasing.phrases import with_phrases
from asrkit.decoding.biasing.written import build_grammar_decoder
from asrkit.decoding.ctc_decoder import with_lm
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.inference.model import Model
from asrkit.lang.grammars.grammar import Grammar, ListSource
from asrkit.lang.grammars.phrase_lists import phrase_grammar, read_phrases
from asrkit.lang.text.normalization import Normalizer

_NORMALIZE = Normalizer(digits="spell", substitutions=("Mr. -> mister", "Mrs. -> missus"))
_COMMON_WORDS = 5000
"""A word is rare unless it is among this many commonest words of the novels."""
_UNSAID_WORDS = 500
_TIMED_CLIPS = 40


def _read_table(path: Path) -> dict[str, str]:
    return dict(line.split(maxsplit=1) for line in path.read_text().splitlines())


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.model = Model.load(args.model)
        self.plain = self.model.build_pipeline()

    def encode(self, name: str, clips: Sequence[tuple[Path, str]]) -> list[NetworkOutput]:
        """Return the outputs of evenly spaced clips, with their references, and print the encoder's time."""
        network = self.model.network
        clips = clips[:: self.args.step]
        outputs = []
        for path, text in clips:
            stored = self.args.outputs / name / f"{path.stem}.npy"
            if not stored.exists():
                stored.parent.mkdir(parents=True, exist_ok=True)
                output = network.compute_output(*soundfile.read(path, dtype="float32"))
                np.save(stored, self.plain.searched_frames(output))
            frames = np.load(stored)
            outputs.append(NetworkOutput(frames, frames, _NORMALIZE(text)))
        timed = [
            soundfile.read(path, dtype="float32") for path, _ in clips[:: -(-len(clips) // _TIMED_CLIPS)]
        ]
        network.compute_outputs(timed[:1])
        start = time.process_time()
        network.compute_outputs(timed)
        self.encoder_time = (time.process_time() - start) / sum(
            len(samples) / rate for samples, rate in timed
        )
        print(f"\n{name}: {len(clips)} clips. The encoder takes {1000 * self.encoder_time:.1f} ms a second.")
        return outputs

    def report(
        self, name: str, pipeline: Pipeline, outputs: Sequence[NetworkOutput], listed: Collection[str] = ()
    ) -> list[str]:
        """Print a pipeline's errors and time, and return the words of the references that it misses."""
        pipeline.decode(outputs[0])
        start = time.process_time()
        results = pipeline.decode_all(outputs)
        seconds = sum(len(output.log_probs) for output in outputs) * self.model.network.frame_seconds
        taken = (time.process_time() - start) / seconds
        missed = []
        errors = 0
        for output, result in zip(outputs, results):
            ref = output.ref or ()
            edits = Levenshtein.editops(ref, _NORMALIZE(" ".join(result.words)))
            errors += len(edits)
            missed += [ref[edit.src_pos] for edit in edits if edit.tag != "insert"]
        words = sum(len(output.ref or ()) for output in outputs)
        print(
            f"{name}: WER {100 * errors / words:.2f} ({errors} of {words}; {sum(word in listed for word in missed)} "
            f"on listed words). Search {1000 * taken:.1f}, whole {1000 * (taken + self.encoder_time):.1f} ms a second.",
            flush=True,
        )
        return missed

    def grammar(self, lines: Collection[str]) -> Grammar:
        return phrase_grammar(read_phrases(ListSource("list", tuple(lines)), self.model.tokenizer))

    def biased(self, words: Collection[str]) -> Pipeline:
        return with_phrases(self.plain, self.grammar(words), self.model.tokenizer)

    def speechocean(self, unsaid: Sequence[str]) -> None:
        root = self.args.corpora / "speechocean"
        texts, paths = _read_table(root / "test/text"), _read_table(root / "test/wav.scp")
        outputs = self.encode("speechocean", [(root / paths[key], text) for key, text in texts.items()])
        in_test = set(texts.values())
        lm = self.args.outputs / "lm.txt"
        lm.write_text(
            "".join(f"{text}\n" for text in _read_table(root / "train/text").values() if text not in in_test)
        )
        self.report("plain", self.plain, outputs)
        self.report("LM", with_lm(self.plain, lm, self.model.tokenizer), outputs)
        self.report("a third, plain", self.plain, outputs[::3])
        self.report("a third, unsaid phrases", self.biased(unsaid), outputs[::3])

        sentences = {" ".join(output.ref or ()) for output in outputs[::2]}
        network = self.model.network
        decoder = build_grammar_decoder(
            self.grammar(sorted(sentences)),
            self.plain,
            self.model.tokenizer,
            network.frame_seconds,
            DEFAULT_MIN_CONFIDENCE,
            network.time_words,
        )
        counts: Counter[str] = Counter()
        for output in outputs[::11]:
            said = " ".join(output.ref or ())
            found = [match.text for match in accepted_matches(decoder.decode(output))]
            outcome = "right" if found == [said] else "wrong" if found else "rejected"
            counts[f"{'in' if said in sentences else 'out'}, {outcome}"] += 1
        print(f"a grammar of {len(sentences)} sentences: {dict(sorted(counts.items()))}")

    def librispeech(
        self, clips: Sequence[tuple[Path, str]], common: Collection[str], unsaid: Sequence[str]
    ) -> None:
        outputs = self.encode("dev-clean-2", clips)
        missed = self.report("plain", self.plain, outputs)
        rare = sorted({word for word in missed if word not in common})
        print(f"it misses {len(rare)} rare words, {sum(word in rare for word in missed)} times in all")
        self.report("phrases", self.biased([*rare, *unsaid]), outputs, rare)
        self.report("a fifth, plain", self.plain, outputs[::5])
        self.report("a fifth, unsaid phrases", self.biased(unsaid), outputs[::5])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("outputs", type=Path)
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3")
    parser.add_argument("--step", type=int, default=2, help="use one clip in this many")
    args = parser.parse_args()

    clips = [
        (path.with_name(f"{key}.flac"), text)
        for path in sorted(args.corpora.glob("mini_librispeech/LibriSpeech/dev-clean-2/*/*/*.trans.txt"))
        for key, text in _read_table(path).items()
    ]
    with (args.corpora / "lm_text/novels.txt").open() as lines:
        counts = Counter(word for line in lines for word in line.split())
    common = {word for word, _ in counts.most_common(_COMMON_WORDS)}
    texts = [*(text for _, text in clips), *_read_table(args.corpora / "speechocean/test/text").values()]
    excluded = common | {word for text in texts for word in text.split()}
    pool = sorted(
        word for word, count in counts.items() if count > 2 and word.isalpha() and word not in excluded
    )
    unsaid = random.Random(1).sample(pool, _UNSAID_WORDS)

    bench = Bench(args)
    bench.speechocean(unsaid)
    bench.librispeech(clips, common, unsaid)


if __name__ == "__main__":
    main()
