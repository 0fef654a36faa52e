#!/usr/bin/env bash
# Write constraints.txt again, with the newest packages that setup.py allows. Needs uv (pip install uv).
# Run .ci/run before you commit the result.
set -euo pipefail
cd "$(dirname "$0")/.."

# Users choose torch for their driver, and torch chooses triton and limits sympy and setuptools.
resolve() {
  uv pip compile --quiet setup.py --extra test --extra kenlm --extra kenlm --universal --no-header --no-annotate \
    --excludes <(printf '%s\n' torch triton sympy setuptools) "$@"
}

# The whole test suite runs on Python 3.11, so later Pythons get the versions of 3.11.
tested=$(resolve --python-version 3.11 --fork-strategy fewest | sed -E "s/( ;.*)?$/ ; python_version >= '3.11'/")
pins=$(resolve --python-version 3.10 --constraints <(echo "$tested"))
cat >constraints.txt <<END
# The versions that tools/env.sh installs and CI tests. Written by tools/pin.sh.
# torch, torchaudio and the packages that torch chooses are left out.
$pins
END
