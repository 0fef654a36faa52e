#!/usr/bin/env bash
# Measure the error rates of docs/results.md, and write its tables. See --help.
#
#   tools/results.sh            decode with the weights in egs/librispeech/results/
#   tools/results.sh --train    also train every model
set -euo pipefail
# shellcheck source=tools/env.sh
. "$(dirname "$0")/env.sh"
PYTHONPATH="$ASRKIT_ROOT${PYTHONPATH:+:$PYTHONPATH}" exec python -m tools.results "$@"
