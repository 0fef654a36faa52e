#!/usr/bin/env python3
"""Count how many of a set's unknown words `--phrases` finds, among 500 rare words that are not said, and time it."""

from __future__ import annotations

import argparse
import random
import time
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from asrkit.decoding.biasing.phrases import with_phrases
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.inference import Model
from asrkit.inference.transcriber import read_grammar
from asrkit.lang.grammars.grammar import read_list_source
from asrkit.scoring.error_rates import GAP, pair_words


def _boosted(model: Model, plain: Pipeline, lines: Sequence[str], scale: float) -> Pipeline:
    grammar = read_grammar(read_list_source(lines, "the list"), model.tokenizer)
    assert grammar is not None
    return with_phrases(plain.with_scales({"phrase_scale": scale}), grammar, model.tokenizer)


def _report(
    title: str,
    pipeline: Pipeline,
    outputs: Sequence[NetworkOutput],
    unknown: Collection[str],
    listed: Collection[str],
) -> None:
    started = time.process_time()
    results = pipeline.decode_all(outputs)
    seconds = time.process_time() - started
    pairs = [
        pair
        for output, result in zip(outputs, results)
        for pair in pair_words(output.ref or [], result.words)
    ]
    said = sum(ref in unknown for ref, _ in pairs)
    found = sum(ref in unknown and ref == hyp for ref, hyp in pairs)
    false = sum(hyp in listed and ref != hyp for ref, hyp in pairs)
    other_errors = sum(ref != hyp and ref not in unknown for ref, hyp in pairs)
    other_words = sum(ref != GAP and ref not in unknown for ref, _ in pairs)
    print(
        f"{title}: found {found} of {said}, {false} false; WER on other words {100 * other_errors / other_words:.2f}; "
        f"search {seconds:.1f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exp_dir", type=Path)
    parser.add_argument("set")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--scales", type=float, nargs="+", help="by default, the tuned one")
    args = parser.parse_args()
    model = Model.load(args.exp_dir, data_dir=args.data_dir)
    prepared = model.prepared_sets
    plain = model.tune(model.build_pipeline())
    outputs = prepared.compute_outputs(prepared.utterances([args.set]), plain)
    lexicon = model.tokenizer.lexicon
    said = {word for output in outputs for word in output.ref or ()}
    unknown = {word for word in said if word not in lexicon}
    counts = Counter(
        word for text in prepared.data.texts(prepared.sets.train) for word in prepared.normalize(text)
    )
    rare = sorted(
        word for word, count in counts.items() if count == 1 and word in lexicon and word not in said
    )
    random.Random(0).shuffle(rare)
    listed = [*sorted(unknown), *rare[:500]]

    plain.decode(outputs[0])
    _report("no list", plain, outputs, unknown, set(listed))
    scales = args.scales or [model.tune_phrase_scale(plain).scales["phrase_scale"]]
    for scale in scales:
        _report(f"scale {scale:g}", _boosted(model, plain, listed, scale), outputs, unknown, set(listed))

    made_up = (first[:4] + second[-4:] for first, second in zip(rare, rare[1:]) if (first + second).isalpha())
    new_words = [word for word in made_up if word not in lexicon][:100]
    thousand = [*new_words, *rare[:600], *map(" ".join, zip(rare[600:900], rare[900:1200]))]
    started = time.process_time()
    pipeline = _boosted(model, plain, thousand, scales[0])
    print(
        f"{len(thousand):,} phrases, {len(new_words)} of them new words: {time.process_time() - started:.2f} s"
    )
    _report("no list", plain, outputs[::4], (), ())
    _report("those phrases", pipeline, outputs[::4], (), set(new_words))


if __name__ == "__main__":
    main()
