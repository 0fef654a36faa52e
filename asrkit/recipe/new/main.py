"""asrkit new: a recipe's folder for a corpus."""

from __future__ import annotations

import json
import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import flatten
from asrkit.data.checking.check import ImportConfig, check_corpus, short_lines
from asrkit.data.data_dir import DataDir
from asrkit.lang.lm.arpa import is_arpa
from asrkit.lang.text.normalization import RULES
from asrkit.recipe.new import suggestions
from asrkit.recipe.new.suggestions import Choice, Facts
from asrkit.recipe.prepare.config import check_token_set
from asrkit.recipe.prepare.own_corpus import require_sets
from asrkit.recipe.train.adapting import Origin, open_origin

_PREPARE = """\
#!/usr/bin/env bash
# Check the corpus, and make its features, lexicon and graphs, as conf/prepare.yaml says. See --help.
set -euo pipefail
python={python}
exec "${{PYTHON:-$python}}" -c 'import pathlib, sys, asrkit.recipe
asrkit.recipe.prepare_main(pathlib.Path(sys.argv.pop(1)).resolve().parent)' "$0" "$@"\
"""
_SCRIPT = """\
#!{python}
\"\"\"{purpose} See --help.\"\"\"

from pathlib import Path

from asrkit.recipe import {name}_main

if __name__ == "__main__":
    {name}_main(Path(__file__).resolve().parent{more})"""
_README = """\
# A recipe

```bash
./prepare.sh && torchrun train.py && ./decode.py --epoch best
```

`conf/` holds the settings that were chosen for this corpus, and the rules for its text. After a change, run
the same commands: only what is stale is rebuilt. `data/check/report.txt` lists what was left out, and why."""
_log = logging.getLogger(__name__)


class Inputs(NamedTuple):
    corpus: Path
    importing: ImportConfig
    lexicon: Path | None
    lm: Path | None
    tokens: str | None
    init_from: Path | None


def _yaml(value: Any) -> str:
    """JSON's quoting is YAML's too."""
    text = json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)
    return text.strip('"') if re.fullmatch(r'"(?!null")[\w./][\w./-]*"', text, re.I) else text


def _settings(title: str, paragraphs: Iterable[Sequence[Choice]]) -> list[str]:
    lines = [f"# {title}"]
    for choices in filter(None, paragraphs):
        lines += [
            "",
            *(f"{key}: {_yaml(value)}" + f"  # {reason}" * bool(reason) for key, value, reason in choices),
        ]
    return lines


def _write_scripts(folder: Path) -> None:
    """They name this Python by its path only if it is not the one on PATH."""
    found = shutil.which("python3")
    usual = found is not None and Path(found).parent == Path(sys.executable).parent
    shebang = "/usr/bin/env python3" if usual or len(sys.executable.split()) > 1 else sys.executable
    scripts = {
        "prepare.sh": _PREPARE.format(python="python3" if usual else shlex.quote(sys.executable)),
        "train.py": _SCRIPT.format(
            python=shebang,
            purpose="Train the model of conf/train.yaml.",
            name="train",
            more=', conf="conf/train.yaml"',
        ),
        "decode.py": _SCRIPT.format(python=shebang, purpose="Decode the test set.", name="decode", more=""),
    }
    for name, text in scripts.items():
        write_lines(folder / name, [text])
        (folder / name).chmod(0o755)
    write_lines(folder / "README.md", [_README])
    write_lines(folder / ".gitignore", ["/data/", "/exp*/"])


def _write_settings(conf: Path, inputs: Inputs, facts: Facts, origin: Origin | None) -> None:
    tokens = (
        Choice("tokens", inputs.tokens) if inputs.tokens else suggestions.choose_tokens(facts, inputs.lexicon)
    )
    files = [Choice("corpus", inputs.corpus.absolute()), Choice("normalization", RULES)]
    usual = flatten(ImportConfig())
    files += [Choice(key, value) for key, value in flatten(inputs.importing).items() if value != usual[key]]
    files += [Choice("lexicon", inputs.lexicon.absolute())] if inputs.lexicon else []
    files += (
        [Choice("lm_arpa" if is_arpa(inputs.lm) else "lm_text", inputs.lm.absolute())] if inputs.lm else []
    )
    start = (
        [Choice("init_from", origin.name if not os.path.exists(origin.name) else inputs.init_from)]
        if origin
        else []
    )
    prepare = _settings(
        "The settings of prepare.sh.", [files, [tokens, *suggestions.preparing(facts, origin)]]
    )
    train = _settings(
        "The settings of train.py.", [[*start, tokens], *suggestions.training(facts, tokens.value, origin)]
    )
    write_lines(conf / "prepare.yaml", prepare)
    write_lines(conf / "train.yaml", train)


def new_recipe(folder: Path, inputs: Inputs) -> None:
    if folder.exists() and (
        not folder.is_dir() or any(not p.name.startswith(".partial.") for p in folder.iterdir())
    ):
        raise AsrkitError(f"{folder} exists already. Give a new folder.")
    if inputs.tokens:
        check_token_set(inputs.tokens)
    if inputs.tokens == "phone" and not inputs.lexicon:
        raise AsrkitError("phones need pronunciations. Give --lexicon, or choose --tokens char.")
    inputs = inputs._replace(init_from=inputs.init_from and inputs.init_from.absolute())
    origin = open_origin(inputs.init_from) if inputs.init_from else None
    folder.mkdir(parents=True, exist_ok=True)
    # Hidden, so that a recipe within its corpus is not read as part of it.
    with tempfile.TemporaryDirectory(prefix=".partial.", dir=folder) as name:
        partial = Path(name)
        work = DataDir(partial / "data").conversions
        inventory = check_corpus(
            inputs.corpus.absolute(), inputs.importing, work, None, inputs.lexicon, inputs.lm
        )
        _log.info("\n".join(short_lines(inventory)))
        require_sets(inventory, inputs.corpus)
        _write_settings(partial / "conf", inputs, Facts.of(inventory), origin)
        inventory.normalizer.save(partial / "conf" / RULES)
        _write_scripts(partial)
        for path in partial.iterdir():
            path.rename(folder / path.name)
    prepare, train, decode = (
        shlex.quote(os.path.join(folder, name)) for name in ("prepare.sh", "train.py", "decode.py")
    )
    _log.info(
        f"wrote {folder}, with its settings in conf/. Next:\n  {prepare} && torchrun {train} && {decode} --epoch best"
    )
