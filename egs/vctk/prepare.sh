#!/usr/bin/env bash
# Download the corpus, and make its features, lexicon and graphs. See --help.
set -euo pipefail
# shellcheck source=tools/env.sh
. "$(dirname "$0")/../../tools/env.sh"
PYTHONPATH="$ASRKIT_ROOT${PYTHONPATH:+:$PYTHONPATH}" exec python -m local vctk "$@"
