#!/usr/bin/env bash
# Run the tests. Installs what they need.
#
#   tools/test.sh [PYTEST ARGUMENTS]   everything that needs neither a GPU nor k2
#   tools/test.sh --quick [...]        those that stay in one process; no compiler or browser is needed
#   tools/test.sh --gpu [...]          everything, with the GPU kernels on a real device
#   tools/test.sh --k2 [...]           the tests against real k2, in the environment of tools/k2_env.sh
set -euo pipefail
tools=$(cd "$(dirname "$0")" && pwd)
if [ "${1:-}" = --k2 ]; then
  python=$("$tools/k2_env.sh")
  cd "$tools/.."
  exec "$python" -m pytest tests/fsa tests/losses "$@"
fi
extras=test,kenlm # pip compiles kenlm
if [[ " $* " == *" --quick "* ]]; then
  extras="test"
fi
# shellcheck source=tools/env.sh
ASRKIT_EXTRAS=$extras . "$tools/env.sh"
cd "$ASRKIT_ROOT"
OMP_NUM_THREADS=1 exec python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
