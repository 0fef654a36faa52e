"""Measure the error rates of docs/results.md, and write its tables.

It decodes with the weights in egs/librispeech/results/, and leaves the tables that need training as they are.
After a kill the same command continues. To measure anew, give another --work-dir.
"""

from __future__ import annotations

import argparse
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from asrkit.core import AsrkitError
from asrkit.core.atomic import write_lines
from asrkit.core.errors import reported_errors
from asrkit.core.textfile import read_text
from tools.results.inputs import Inputs
from tools.results.running import ROOT, Runner
from tools.results.tables import TABLES


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/results.sh", description=__doc__)
    parser.add_argument(
        "--train", action="store_true", help="train every model; that takes over three CPU hours"
    )
    parser.add_argument("--only", nargs="+", choices=list(TABLES), help="write only these tables")
    parser.add_argument(
        "--inputs",
        type=Path,
        default=ROOT / "results-work" / "inputs",
        help="what this folder lacks is downloaded into it: LibriSpeech/, an4/, waves_yesno/, novels.txt, "
        "cmudict.dict, librispeech-vocab.txt, rooms/ and music/",
    )
    parser.add_argument(
        "--opus", action="store_true", help="say that the speech in --inputs went through Opus"
    )
    parser.add_argument("--mirror", help="a site that has every download, under its publisher's path")
    parser.add_argument(
        "--work-dir", type=Path, default=ROOT / "results-work", help="for data, runs and logs"
    )
    parser.add_argument(
        "--page", type=Path, default=ROOT / "docs" / "results.md", help="the page to write into"
    )
    arguments = parser.parse_args(argv)
    possible = [name for name, table in TABLES.items() if arguments.train or not table.needs_training]
    if lacking := set(arguments.only or ()).difference(possible):
        parser.error(f"{min(lacking)} needs --train")
    arguments.only = arguments.only or possible
    return arguments


def split_page(page: Path, name: str) -> tuple[str, str, str]:
    """Return the text before the table `name`, the table, and the text after it."""
    opening = f"<!-- tools/results.sh writes this: {name} -->"
    match = re.fullmatch(rf"(.*{opening})(.*?)(<!-- end -->.*)", read_text(page), re.S)
    if not match:
        raise AsrkitError(
            f"{page} lacks the lines {opening} and <!-- end -->. Give a copy of docs/results.md."
        )
    return match[1], match[2].strip(), match[3].rstrip()


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse_arguments(argv)
    run = Runner(arguments.work_dir.absolute(), Inputs(arguments.inputs.absolute(), arguments.mirror))
    speech = "This speech went through Opus." if arguments.opus else "The speech is as published."
    for name in arguments.only:
        split_page(arguments.page, name)  # a wrong page is refused before anything is measured
        lines = list(TABLES[name].write(run, arguments.train))
        before, _, after = split_page(arguments.page, name)
        write_lines(arguments.page, [before, *lines, "", speech, after])


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with reported_errors():
        main()
