"""Peak memory and CPU time of estimating and reading a word LM, by the ways that prepare.sh and decode.py take.

    python tools/benchmarks/bench_lm.py --data-dir egs/librispeech/data --text novels.txt --order 5

Each step is a process of its own, so its figures include starting Python and importing torch. With
--peer, the Python of another asrkit takes the same steps, and the files that both write are compared.
"""

from __future__ import annotations

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from asrkit.core.fingerprint import fingerprint

_STAGE_4 = """
import pathlib, sys
from asrkit.recipe import prepare_main

prepare_main(pathlib.Path.cwd(), argv=["--stage", "4", "--stop-stage", "4", *sys.argv[1:]])
"""
# The rules merge IT'S with ITS, and so on for thousands of words, and also two of the commonest words.
_RESCORING = """
import pathlib, sys
from asrkit.decoding.ngram_rescoring import store_lm
from asrkit.lang.lm.lm_files import word_lm
from asrkit.lang.text.normalization import Normalizer

source, order, rules = sys.argv[1:]
merging = Normalizer(apostrophes="remove", substitutions=("thee -> the", "an -> and"))
normalizer = merging if rules == "merging" else Normalizer()
store_lm(pathlib.Path("rescoring"), word_lm(pathlib.Path(source), normalizer, int(order)))
"""


class Step(NamedTuple):
    name: str
    program: str
    arguments: list[str]
    compared: list[str]
    """The files that it writes, where another version should write the same."""


def steps(text: Path, order: int) -> list[Step]:
    arpa = "data/lang_phone/lm.arpa"
    estimating = ["--lm-text", str(text), "--lm-order", str(order), "--lm-prune", "0"]
    stored = [f"rescoring/{name}.npy" for name in ("key", "suffix")]
    return [
        Step("stage 4 from the text", _STAGE_4, estimating, [arpa, "data/lang_phone/G.fst"]),
        Step("stage 4 from the ARPA file", _STAGE_4, ["--lm-arpa", arpa], []),
        Step("rescoring LM from the text", _RESCORING, [str(text), str(order), "plain"], stored),
        Step("rescoring LM from the ARPA file, merging words", _RESCORING, [arpa, str(order), "merging"], []),
    ]


def run(python: str, step: Step, folder: Path) -> str:
    """Run a step in `folder`, and return its cells of the table."""
    command = [python, "-c", step.program, *step.arguments]
    process = subprocess.Popen(command, cwd=folder, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{step.name} failed under {python}")
    digest = fingerprint(*(folder / name for name in step.compared)) if step.compared else ""
    return f"{usage.ru_utime + usage.ru_stime:.0f} | {usage.ru_maxrss * 1024 / 1e6:,.0f} | {digest}"


def copy_data(source: Path, target: Path) -> None:
    """Copy what stage 4 reads."""
    (target / "lang_phone").mkdir(parents=True)
    lang = source / "lang_phone"
    for path in [source / "corpus.json", *lang.glob("*.txt"), *lang.glob("*.yaml")]:
        shutil.copyfile(path, target / path.relative_to(source))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="prepared to stage 3, with phones")
    parser.add_argument("--text", type=Path, required=True, help="one sentence a line")
    parser.add_argument("--order", type=int, default=5)
    parser.add_argument("--lines", type=int, help="use only the first lines of the text")
    parser.add_argument("--peer", help="the Python of another asrkit")
    args = parser.parse_args()

    pythons = {"this": sys.executable}
    if args.peer:
        pythons["peer"] = os.path.abspath(args.peer)
    print("| Step | asrkit | CPU seconds | Peak MB | Digest of its files |\n|---|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        with args.text.open("rb") as source, text.open("wb") as target:
            target.writelines(itertools.islice(source, args.lines))
        for name in pythons:
            copy_data(args.data_dir, Path(scratch, name, "data"))
        for step in steps(text, args.order):
            for name, python in pythons.items():
                print(f"| {step.name} | {name} | {run(python, step, Path(scratch, name))} |", flush=True)


if __name__ == "__main__":
    main()
