#!/usr/bin/env bash
# Make a second environment with real k2 in it, unless it exists, and print the path of its Python.
#
# The newest k2 on PyPI needs Python 3.9 and torch 1.13.1. asrkit.fsa and asrkit.losses import there
# from the checkout, without being installed. ASRKIT_K2_ENV names the folder (default: .venv-k2).
# Any arguments are further packages, which a benchmark wants as peers.
set -euo pipefail
folder=${ASRKIT_K2_ENV:-$(cd "$(dirname "$0")/.." && pwd)/.venv-k2}
packages=("k2==1.23.4" "numpy<2" numba pyyaml regex tqdm pytest hypothesis)

make_environment() {
  local python conda
  for python in python3.9 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.9*/bin/python; do
    if "$python" --version >/dev/null 2>&1; then
      "$python" -m venv "$folder"
      return
    fi
  done
  for conda in micromamba mamba conda; do
    if command -v "$conda" >/dev/null; then
      "$conda" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge python=3.9 pip
      return
    fi
  done
  echo "error: k2 needs Python 3.9. Install that, or pyenv's 3.9, or micromamba, and run this again."
  return 1
}

if [ "$(cat "$folder/installed" 2>/dev/null)" != "${packages[*]}" ]; then
  {
    echo "Installing k2 into $folder"
    [ -x "$folder/bin/pip" ] || make_environment
    "$folder/bin/python" -m pip install --quiet "${packages[@]}"
  } >&2
  echo "${packages[*]}" >"$folder/installed"
fi
[ $# -eq 0 ] || "$folder/bin/python" -m pip install --quiet "${packages[@]}" "$@" >&2
echo "$folder/bin/python"
