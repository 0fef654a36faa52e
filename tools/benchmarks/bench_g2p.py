"""How often the G2P model is wrong on a held-out tenth of a lexicon, and how long it takes to train.

python tools/benchmarks/bench_g2p.py cmudict.dict
"""

from __future__ import annotations

import argparse
import random
import time
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from asrkit.lang.lexicon.entries import read_lexicon
from asrkit.lang.lexicon.g2p import G2p
from asrkit.lang.text.normalization import Normalizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lexicon", type=Path)
    parser.add_argument("--keep-stress", action="store_true")
    arguments = parser.parse_args()

    lexicon = read_lexicon(arguments.lexicon, Normalizer(), arguments.keep_stress)
    words = sorted(lexicon)
    random.Random(0).shuffle(words)
    held_out = words[: len(words) // 10]
    started = time.process_time()
    g2p = G2p.train({word: lexicon[word] for word in words[len(held_out) :]})
    trained = time.process_time()
    guesses = [g2p(word) for word in held_out]
    pronounced = time.process_time()

    wrong_words = 0
    wrong_phones = 0
    phones = 0
    for word, guess in zip(held_out, guesses):
        errors, nearest = min((Levenshtein.distance(each, guess), each) for each in lexicon[word])
        wrong_words += errors > 0
        wrong_phones += errors
        phones += len(nearest)
    print(f"trained on {len(words) - len(held_out):,} words in {trained - started:.0f} CPU s")
    print(f"{len(held_out):,} held-out words in {pronounced - trained:.1f} CPU s")
    print(f"words wrong: {wrong_words / len(held_out):.2%}; phones wrong: {wrong_phones / phones:.2%}")


if __name__ == "__main__":
    main()
