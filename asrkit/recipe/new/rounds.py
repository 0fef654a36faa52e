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
# before, and goes on from that model with both. After a kill, run it again. Flags go to train.py.
set -euo pipefail
cd "$(dirname "$0")"
python={python}
export PYTHON=${{PYTHON:-$python}}
unlabelled={unlabelled}
rounds=${{ROUNDS:-2}}
keep=${{KEEP:-0.7}}
weights=${{WEIGHTS:-{weights},labelled=1}}

asrkit() {{ "$PYTHON" -c 'import asrkit.cli; asrkit.cli.main()' "$@"; }}

for stage in $(seq 0 "$rounds"); do
  here=exp/round-$stage
  before=exp/round-$((stage - 1))/export
  if [ -d "$here/export" ]; then
    echo "Stage $stage is done: $here/export"
    continue
  fi
  if [ "$stage" = 0 ]; then
    ./prepare.sh
    "$PYTHON" train.py --exp-dir "$here/run" "$@"
  else
    asrkit label "$before" "$unlabelled" --output-dir "$here/labels" --keep "$keep"
    ./prepare.sh --labelled "$here/labels"
    "$PYTHON" train.py --exp-dir "$here/run" --init-from "$before" --set-weights "$weights" "$@"
  fi
  "$PYTHON" decode.py --exp-dir "$here/run" --epoch best
  asrkit export "$here/run" "$here/export" --epoch best
done\
"""


def write_rounds(folder: Path, unlabelled: Path, python: str, training_sets: Sequence[str]) -> None:
    text = _SCRIPT.format(
        python=shlex.quote(python),
        weights=",".join(f"{name}=2" for name in training_sets),
        unlabelled=shlex.quote(str(unlabelled.absolute())),
    )
    write_lines(folder / ROUNDS_SCRIPT, [text])
    (folder / ROUNDS_SCRIPT).chmod(0o755)
