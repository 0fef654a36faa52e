#!/usr/bin/env bash
# Check asrkit on this machine's GPU in under ten minutes, and write a short report. See --help.
#
#   tools/gpu_check.sh AN4_FOLDER [--output-dir D] [--only PART ...] [--cpu]
#
# It installs nothing and needs no network. It runs $PYTHON, or else the active environment's Python, or else
# that of .venv in the checkout, or else python3. Packages may also come from PYTHONPATH.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=python3
if [ -z "${VIRTUAL_ENV:-}" ] && [ "${CONDA_DEFAULT_ENV:-base}" = base ] && [ -x "$root/.venv/bin/python" ]; then
  python=$root/.venv/bin/python
fi
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-$python}" -m tools.gpu_check "$@"
