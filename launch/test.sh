#!/usr/bin/env bash
# Sets up .venv, and runs the tests on two cores.   usage: launch/test.sh [PYTEST ARGUMENT ...]
set -euo pipefail
cd "$(dirname "$0")/.."
bash launch/setup.sh test
PATH=$PWD/.venv/bin:$PATH exec .venv/bin/python -m pytest -q -n 2 --dist worksteal "$@"
