#!/usr/bin/env bash
# tools/venv.sh VERSION FOLDER: make an environment with pip and that version of Python, such as 3.9.
# The Python comes from the PATH, from pyenv, or else from conda-forge.
set -euo pipefail
version=$1
folder=$2

for python in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
  if "$python" --version >/dev/null 2>&1; then
    exec "$python" -m venv "$folder"
  fi
done
for conda in micromamba mamba conda; do
  if command -v "$conda" >/dev/null; then
    exec "$conda" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "python=$version" pip
  fi
done
echo "error: Python $version is needed. Install that, or pyenv's $version, or micromamba, and run this again." >&2
exit 1
