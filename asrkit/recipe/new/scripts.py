"""The scripts that `asrkit new` writes. Paths and names go into them shell-quoted."""

from __future__ import annotations

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from asrkit.core.atomic import write_lines

ROUNDS_SCRIPT = "rounds.sh"
_PREPARE = """\
#!/usr/bin/env bash
# Prepare the corpus that conf/prepare.yaml names. --stage and --stop-stage choose the stages, and --help
# lists all flags. Each stage rebuilds only what is stale, so the script is safe to kill and to run again.
#
# data/ stores the flags, so a stage's command also runs by hand, from this folder:
#   python -m asrkit.recipe.prepare . lang
# To add a stage of your own, copy one of the blocks below.
set -euo pipefail
python=@PYTHON@
python=${PYTHON:-$python}
recipe=$(dirname "$(readlink -f "$0")")

log() { echo "$*"; }

# Read the flags and conf/prepare.yaml. This sets $stage, $stop_stage and $data_dir.
declare stage stop_stage
settings=$("$python" -m asrkit.recipe.prepare "$recipe" settings "$@")
eval "$settings"

if [ "$stage" -le 1 ] && [ "$stop_stage" -ge 1 ]; then
  log "Stage 1: manifests"
  # Import and check the corpus, and split it into training, tuning and test sets.
  # data/manifests/ gets lhotse's recordings and supervisions for each set.
  # data/check/report.txt lists what was left out, and why.
  "$python" -m asrkit.recipe.prepare "$recipe" manifests "$@"
fi

if [ "$stage" -le 2 ] && [ "$stop_stage" -ge 2 ]; then
  log "Stage 2: features"
  # data/features/ gets the features, by default 80 log mel filterbanks every 10 ms, and lhotse's cuts.
  "$python" -m asrkit.recipe.prepare "$recipe" features "$@"
fi

if [ "$stage" -le 3 ] && [ "$stop_stage" -ge 3 ]; then
  log "Stage 3: tokens, the lexicon L and the token LM P"
  # data/lang_*/ gets the tokens (characters, BPE or phones), the words, and the lexicon L, after the
  # text is normalised by conf/normalization.yaml. P is a bigram of the tokens in the training
  # transcripts, and makes LF-MMI's denominator.
  "$python" -m asrkit.recipe.prepare "$recipe" lang "$@"
fi

if [ "$stage" -le 4 ] && [ "$stop_stage" -ge 4 ]; then
  log "Stage 4: the word LM G"
  # data/lang_*/lm.arpa is a Kneser-Ney trigram of the training transcripts, without the tuning
  # and test sentences, and G.fst is its FST. --lm-text or --lm-arpa gives another source.
  "$python" -m asrkit.recipe.prepare "$recipe" lm "$@"
fi

if [ "$stage" -le 5 ] && [ "$stop_stage" -ge 5 ]; then
  log "Stage 5: the decoding graph LG"
  # data/lang_*/LG.npz is L composed with G. The search applies the CTC topology H as it
  # goes, so no HLG is stored.
  "$python" -m asrkit.recipe.prepare "$recipe" graph "$@"
fi"""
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
./prepare.sh && torchrun train.py && ./decode.py
```

`conf/` holds the settings that were chosen for this corpus, and the text normalisation rules. After a change, run
the same commands: only what is stale is rebuilt. `data/check/report.txt` lists what was left out, and why."""
_ROUNDS = """\
#!/usr/bin/env bash
# Stage 0 trains on the transcribed speech. Each later stage labels the untranscribed audio with the previous model,
# and fine-tunes that model on both sets. After a kill or a change, run it again. Flags go to train.py.
set -euo pipefail
cd "$(dirname "$0")"
python={python}
export PYTHON=${{PYTHON:-$python}}
unlabelled={unlabelled}
rounds=${{ROUNDS:-2}}
keep=${{KEEP:-0.7}}
weights={weights}
weights=${{WEIGHTS:-$weights}}

asrkit() {{ "$PYTHON" -c 'import asrkit.cli; asrkit.cli.main()' "$@"; }}

# A stage whose inputs have changed is moved aside, and run again.
./prepare.sh --labelled {labelled}
inputs=$(printf '%s\\n' "$@"; cksum conf/*.yaml data/lang_*/G.fst data/features/settings.json
  for stamp in data/.stamps/manifests.*; do [[ $stamp = *.labelled ]] || cut -d - -f 1 "$stamp"; done)

for stage in $(seq 0 "$rounds"); do
  here=exp/round-$stage
  before=exp/round-$((stage - 1))/export
  if [ "$stage" != 0 ]; then
    inputs=$(echo "$inputs" "$keep" "$weights"; find "$before" -name 'model*' -exec cksum {{}} + | sort
      find -L "$unlabelled" -path "$PWD" -prune -o -type f -exec wc -c {{}} + | sort | cksum)
  fi
  if [ -d "$here" ] && [ "$(cat "$here/inputs.txt" 2> /dev/null)" != "$inputs" ]; then
    old=$(mktemp -d "$here.old-XXXX")
    mv "$here" "$old"
    echo "Stage $stage has other inputs now. Its earlier results are in $old"
  fi
  mkdir -p "$here"
  echo "$inputs" > "$here/inputs.txt"
  if [ -d "$here/export" ]; then
    echo "Stage $stage is done: $here/export"
    continue
  fi
  if [ "$stage" = 0 ]; then
    "$PYTHON" train.py --exp-dir "$here/run" "$@"
  else
    asrkit label "$before" "$unlabelled" --output-dir "$here/labels" --keep "$keep"
    ./prepare.sh --labelled "$here/labels"
    "$PYTHON" train.py --exp-dir "$here/run" --init-from "$before" --set-weights "$weights" "$@"
  fi
  "$PYTHON" decode.py --exp-dir "$here/run" --epoch best
  asrkit export "$here/run" "$here/export" --epoch best
done
[ "$rounds" = 0 ] || ./prepare.sh --labelled "exp/round-$rounds/labels" > /dev/null  # restore the last stage's data/\
"""


def write_scripts(folder: Path) -> None:
    """Write prepare.sh, train.py and decode.py. They name this Python by its path unless it is the one on PATH."""
    on_path = shutil.which("python3")
    is_on_path = on_path is not None and Path(on_path).parent == Path(sys.executable).parent
    fits_a_shebang = len(sys.executable.split()) == 1
    shebang = sys.executable if fits_a_shebang and not is_on_path else "/usr/bin/env python3"
    scripts = {
        "prepare.sh": _PREPARE.replace("@PYTHON@", "python3" if is_on_path else shlex.quote(sys.executable)),
        "train.py": _SCRIPT.format(
            python=shebang,
            purpose="Train the model of conf/train.yaml.",
            name="train",
            more=', conf="conf/train.yaml"',
        ),
        "decode.py": _SCRIPT.format(python=shebang, purpose="Decode the test sets.", name="decode", more=""),
    }
    for name, text in scripts.items():
        write_lines(folder / name, [text])
        (folder / name).chmod(0o755)
    write_lines(folder / "README.md", [_README])
    write_lines(folder / ".gitignore", ["/data/", "/exp*/", "/labels/", "/.lock"])


def write_rounds(
    folder: Path, unlabelled: Path, labelled: Path | None, python: str, training_sets: Sequence[str]
) -> None:
    """Write the script that labels audio and trains on it, in rounds."""
    text = _ROUNDS.format(
        python=shlex.quote(python),
        labelled=shlex.quote(str(labelled.absolute())) if labelled else "none",
        weights=shlex.quote(",".join([*(f"{name}=2" for name in training_sets), "labelled=1"])),
        unlabelled=shlex.quote(str(unlabelled.absolute())),
    )
    write_lines(folder / ROUNDS_SCRIPT, [text])
    (folder / ROUNDS_SCRIPT).chmod(0o755)
