"""asrkit new --unlabelled: the script that labels audio and trains on it, in rounds."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from asrkit.core.atomic import write_lines

ROUNDS_SCRIPT = "rounds.sh"
_SCRIPT = """\
#!/usr/bin/env bash
# Stage 0 trains on the transcribed speech. Each later stage labels the other audio with the model of the stage
# before, and goes on from that model with both. After a kill or a change, run it again. Flags go to train.py.
set -euo pipefail
cd "$(dirname "$0")"
python={python}
export PYTHON=${{PYTHON:-$python}}
unlabelled={unlabelled}
rounds=${{ROUNDS:-2}}
keep=${{KEEP:-0.7}}
weights=${{WEIGHTS:-{weights},labelled=1}}

asrkit() {{ "$PYTHON" -c 'import asrkit.cli; asrkit.cli.main()' "$@"; }}

# A stage whose inputs have changed is moved aside, and done again.
./prepare.sh --labelled {labelled}
inputs=$(printf '%s\\n' "$@"; cksum conf/*.yaml data/lang_*/G.fst data/features/settings.json
  for stamp in data/.stamps/manifests.*; do [[ $stamp = *.labelled ]] || cut -d - -f 1 "$stamp"; done)

for stage in $(seq 0 "$rounds"); do
  here=exp/round-$stage
  before=exp/round-$((stage - 1))/export
  if [ "$stage" != 0 ]; then
    inputs=$(echo "$inputs" "$keep" "$weights"; cat "$before"/model* | cksum
      find -L "$unlabelled" -path "$PWD" -prune -o -type f -exec wc -c {{}} + | sort | cksum)
  fi
  if [ -d "$here" ] && [ "$(cat "$here/inputs.txt" 2> /dev/null)" != "$inputs" ]; then
    old=$(mktemp -d "$here.old-XXXX")
    mv "$here" "$old"
    echo "Stage $stage has other inputs now. What it had made is in $old"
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
[ "$rounds" = 0 ] || ./prepare.sh --labelled "exp/round-$rounds/labels" > /dev/null  # data/ as the last stage had it\
"""


def write_rounds(
    folder: Path, unlabelled: Path, labelled: Path | None, python: str, training_sets: Sequence[str]
) -> None:
    text = _SCRIPT.format(
        python=shlex.quote(python),
        labelled=shlex.quote(str(labelled.absolute())) if labelled else "none",
        weights=",".join(f"{name}=2" for name in training_sets),
        unlabelled=shlex.quote(str(unlabelled.absolute())),
    )
    write_lines(folder / ROUNDS_SCRIPT, [text])
    (folder / ROUNDS_SCRIPT).chmod(0o755)
