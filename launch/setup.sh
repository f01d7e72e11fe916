#!/usr/bin/env bash
# Makes .venv and installs dfl_dist there, with the given extras. Does nothing if that was done already.
#   usage: launch/setup.sh [EXTRA]      PYTHON names the interpreter, by default python3
set -euo pipefail
cd "$(dirname "$0")/.."
extra=${1:-}
stamp=.venv/installed-${extra:-base}
cmp -s setup.cfg "$stamp" && exit
python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
  echo "error: dfl_dist needs Python 3.11 or later. Name one, as in: PYTHON=python3.12 $0" >&2
  exit 2
}
[[ -x .venv/bin/pip ]] || "$python" -m venv .venv
echo "Installing into .venv. torch is large, so the first time takes a few minutes."
.venv/bin/python -m pip install --quiet --no-compile --editable ".${extra:+[$extra]}"
# pip would compile on one core. Some packages ship files for other Pythons, which fail here and are never imported.
.venv/bin/python -m compileall -qq -j 4 .venv/lib >/dev/null 2>&1 || true
cp setup.cfg "$stamp"
