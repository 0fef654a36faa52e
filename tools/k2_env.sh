#!/usr/bin/env bash
# Make a second environment with real k2 in it, unless it exists, and print the path of its Python.
#
# The newest k2 on PyPI needs Python 3.9 and torch 1.13.1. asrkit.fsa and asrkit.losses import there
# from the checkout, without being installed. ASRKIT_K2_ENV names the folder (default: .venv-k2).
# Any arguments are further packages, which a benchmark wants as peers.
set -euo pipefail
tools=$(cd "$(dirname "$0")" && pwd)
folder=${ASRKIT_K2_ENV:-${tools%/*}/.venv-k2}
packages=("k2==1.23.4" "numpy<2" numba pyyaml num2words regex tqdm pytest hypothesis)

if [ "$(cat "$folder/installed" 2>/dev/null)" != "${packages[*]}" ]; then
  {
    echo "Installing k2 into $folder"
    [ -x "$folder/bin/pip" ] || "$tools/venv.sh" 3.9 "$folder"
    "$folder/bin/python" -m pip install --quiet --no-compile "${packages[@]}"
  } >&2
  echo "${packages[*]}" >"$folder/installed"
fi
[ $# -eq 0 ] || "$folder/bin/python" -m pip install --quiet "${packages[@]}" "$@" >&2
echo "$folder/bin/python"
