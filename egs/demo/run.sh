#!/usr/bin/env bash
# Synthesise a small corpus, then prepare, train and decode it. Installs what it needs. See --help.
set -euo pipefail
# shellcheck source=tools/env.sh
. "$(dirname "$0")/../../tools/env.sh"
exec asrkit demo --work-dir "$ASRKIT_ROOT/egs/demo/work" "$@"
