# shellcheck shell=bash
# Source this to get a Python environment with asrkit in it: the active virtual or conda environment,
# or else .venv in the checkout, which it makes. It installs again only when the requirements change.
# It never changes a torch that is installed, and goes without torchaudio if none fits that torch.
# The other packages get the versions that CI has tested.
#
#   ASRKIT_EXTRAS        extras to install besides torchaudio, such as "test"
#   ASRKIT_CONSTRAINTS   pip's constraints file (default: constraints.txt); with /dev/null, pip chooses
#   PYTHON               the interpreter that makes .venv (default: python3)

# shellcheck disable=SC2296  # the second form is zsh's, which bash never evaluates
ASRKIT_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]:-${(%):-%x}}")/.." && pwd)

_asrkit_environment() {
  local extras="torchaudio${ASRKIT_EXTRAS:+,$ASRKIT_EXTRAS}"
  if [ -n "${VIRTUAL_ENV:-}" ]; then
    export PATH="$VIRTUAL_ENV/bin:$PATH"
  elif [ -z "${CONDA_PREFIX:-}" ] || [ "${CONDA_DEFAULT_ENV:-}" = base ]; then
    if [ ! -x "$ASRKIT_ROOT/.venv/bin/pip" ]; then
      echo "Making $ASRKIT_ROOT/.venv" >&2
      "${PYTHON:-python3}" -m venv "$ASRKIT_ROOT/.venv" || return
    fi
    # shellcheck disable=SC1091
    . "$ASRKIT_ROOT/.venv/bin/activate"
  fi
  python "$ASRKIT_ROOT/tools/install.py" "$extras"
}

_asrkit_environment
